"""A remedy, the places in a model where one goes, and the `Repair` that the user holds."""

import re
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from ..runtime.call import Call
from .arguments import BoundaryMarks
from .axes import Axes
from .module_shapes import ModuleShapes, trace_shapes
from .patches import EntryPoint, Handover, Part, apply_patch, remove_patch
from .per_example import PerExample
from .trusted_batches import TrustedBatches

RemedyLevel = Literal["nothing", "arguments", "modules", "layers", "backbone"]
#: What the "backbone" remedy costs.
RUNS_UNPACKED = "The whole model now runs unpacked, so most of packing's speed is lost."


@dataclass(frozen=True)
class Remedy:
    level: RemedyLevel
    marks: BoundaryMarks
    #: The modules that run an example at a time, and why.
    per_example: dict[nn.Module, str] = field(default_factory=dict)
    pads: bool = False
    short_chunks: bool = False
    trust: TrustedBatches = TrustedBatches()
    #: By setting, the lengths past which no trial confirmed it.
    limits: dict[str, int] = field(default_factory=dict)
    #: The remedy for prefix trees, if one was confirmed.
    for_trees: "Remedy | None" = None

    @property
    def is_unpacking(self) -> bool:
        """Whether each example goes through the backbone by itself, so that its length can make no difference."""
        return self.level == "backbone" and not self.pads


@dataclass(frozen=True)
class Site:
    """One model's parts, as a plain forward pass shows them."""

    model: nn.Module
    causal: bool | None
    #: From the model itself down to the module that holds the embedding and the layers.
    entries: list[nn.Module]
    backbone: nn.Module
    #: Each module that was called.
    shapes: dict[nn.Module, ModuleShapes]

    @classmethod
    def of(cls, call: Call) -> "Site":
        """Run the model once, and find its parts. `call` is as for `trace_shapes`."""
        from transformers import PreTrainedModel

        shapes = trace_shapes(call)
        pretrained = [module for module in call.model.modules() if isinstance(module, PreTrainedModel)]
        holders = [module for module in pretrained if module is call.core or call.embedding in set(module.modules())]
        in_base_model = set() if call.core is None else set(call.core.base_model.modules())
        backbones = (module for module in holders if module in in_base_model and module in shapes)
        backbone = next(backbones, call.core or call.model)
        entries = list(dict.fromkeys([call.model, *holders]))
        return cls(call.model, call.causal, entries, backbone, shapes)

    def stored_by(self, module: nn.Module) -> dict[str, Axes]:
        """Return the totals that `module` and its parts leave in attributes, by the path from it."""
        stored = {}
        for path, part in module.named_modules():
            for name, axes in self._shapes_of(part).stored.items():
                stored[f"{path}.{name}".lstrip(".")] = axes
        return stored

    def minds_padding(self, module: nn.Module) -> bool:
        """Return whether padding could change what `module` computes, in a way that a trial may miss.

        Padding counts towards a total, and a top-k breaks ties by the row's length.
        """
        shapes = self._shapes_of(module)
        return shapes.selects or shapes.returns_totals or bool(self.stored_by(module))

    def apply(self, remedy: Remedy) -> None:
        """Patch the model with `remedy`, in place of any earlier repair."""
        from transformers import PreTrainedModel

        tree = remedy if remedy.marks.for_trees else remedy.for_trees
        in_backbone = set(self.backbone.modules())

        def per_example(module: nn.Module, how: Remedy) -> PerExample:
            return PerExample(how.pads, how.short_chunks, self._shapes_of(module), self.stored_by(module))

        def as_a_part(module: nn.Module, how: Remedy | None) -> PerExample | None:
            return per_example(module, how) if how is not None and module in how.per_example else None

        def handover(module: nn.Module, how: Remedy) -> Handover:
            if module not in in_backbone:
                return Handover(None, None, how.limits)
            return Handover(how.marks, per_example(module, how) if how.level == "backbone" else None, how.limits)

        remove_from(self.model)
        changed = {*remedy.per_example, *(tree.per_example if tree else ())}.difference(self.entries)
        jobs = {module: Part(as_a_part(module, remedy), as_a_part(module, tree)) for module in changed}
        for module, job in jobs.items():
            apply_patch(module, job)
        for module in self.entries:
            entry = EntryPoint(
                causal=self.causal,
                is_transformers=isinstance(module, PreTrainedModel),
                flat=handover(module, remedy),
                tree=handover(module, tree) if tree else None,
                parts={path: jobs[part] for path, part in module.named_modules() if part in jobs},
                trust=remedy.trust,
            )
            apply_patch(module, entry)

    def _shapes_of(self, module: nn.Module) -> ModuleShapes:
        return self.shapes.get(module, ModuleShapes())


@dataclass(frozen=True, eq=False)
class Repair:
    """What `probes.isolate` did to a model."""

    model: nn.Module
    #: The lightest that the probes confirmed: "nothing", "arguments", "modules", "layers" or "backbone".
    remedy: RemedyLevel
    #: Why each module was changed, by its name in `named_modules()`. Empty where the remedy is "nothing".
    modules: dict[str, str]
    #: What the remedy was not tried on. `probes.check` on a batch of yours can tell.
    not_tried: tuple[str, ...] = ()
    #: The remedy for a prefix tree. None where none was confirmed, so that a tree is refused.
    tree_remedy: RemedyLevel | None = None

    def remove(self) -> None:
        """Leave the model as it was before."""
        remove_from(self.model)

    def __repr__(self) -> str:
        lines = self._changes()
        if self.not_tried:
            lines.append(f"Not tried on {' or '.join(self.not_tried)}: check a batch that has them.")
        return "\n".join(lines)

    def _changes(self) -> list[str]:
        """Return a line for each change. Modules that differ only by their layer's number share one."""
        if not self.modules:
            return [
                "No module was changed: position_ids that restart are enough, and masks or offsets are turned into "
                "those."
            ]
        alike: dict[tuple[str, str], list[str]] = {}
        for name, why in self.modules.items():
            pattern = re.sub(r"(?<=\.)\d+\b", "*", name)
            alike.setdefault((pattern, why), []).append(name)
        lines = []
        for (pattern, why), names in alike.items():
            if len(names) > 1:
                lines.append(f"{pattern} ({len(names)} modules): {why}")
            else:
                lines.append(f"{names[0] or 'The model'}: {why}")
        return lines


def remove_from(model: nn.Module) -> None:
    for module in model.modules():
        remove_patch(module)

"""A remedy, the places in a model where one goes, and the `Repair` that the user holds."""

import re
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from ..runtime.call import Call
from .apart import Apart
from .arguments import BoundaryMarks
from .axes import Axes
from .patches import Entry, put_on, take_off
from .trust import Trust
from .watching import Seen, watch

RemedyLevel = Literal["nothing", "arguments", "modules", "layers", "backbone"]
#: What the "backbone" remedy costs.
RUNS_UNPACKED = "The whole model now runs unpacked, so most of packing's speed is lost."


@dataclass(frozen=True)
class Remedy:
    level: RemedyLevel
    marks: BoundaryMarks
    #: The modules that run an example at a time, and why.
    apart: dict[nn.Module, str] = field(default_factory=dict)
    pads: bool = False
    short_chunks: bool = False
    trust: Trust = Trust()
    #: By setting, the lengths past which no trial confirmed it.
    limits: dict[str, int] = field(default_factory=dict)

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
    seen: dict[nn.Module, Seen]

    @classmethod
    def of(cls, call: Call) -> "Site":
        """`call` is as for `watch`."""
        from transformers import PreTrainedModel

        seen = watch(call)
        inner = [each for each in call.model.modules() if isinstance(each, PreTrainedModel)]
        holders = [each for each in inner if each is call.core or call.embedding in set(each.modules())]
        below = set(call.core.base_model.modules()) if call.core is not None else set()
        backbone = next((each for each in holders if each in below and each in seen), call.core or call.model)
        return cls(call.model, call.causal, list(dict.fromkeys([call.model, *holders])), backbone, seen)

    def stored_by(self, module: nn.Module) -> dict[str, Axes]:
        parts = [(path, self.seen[part]) for path, part in module.named_modules() if part in self.seen]
        return {f"{path}.{name}".lstrip("."): axes for path, seen in parts for name, axes in seen.stored.items()}

    def minds_padding(self, module: nn.Module) -> bool:
        """Padding counts towards a total, and a top-k breaks ties by the row's length. A trial may miss both."""
        seen = self.seen.get(module, Seen())
        return seen.selects or seen.returns_totals or bool(self.stored_by(module))

    def apply(self, remedy: Remedy) -> None:
        """In place of any earlier repair."""
        from transformers import PreTrainedModel

        def apart(module: nn.Module) -> Apart:
            return Apart(remedy.pads, remedy.short_chunks, self.seen.get(module, Seen()), self.stored_by(module))

        remove_from(self.model)
        below, parts = set(self.backbone.modules()), {each: apart(each) for each in remedy.apart.keys() - self.entries}
        for module, job in parts.items():
            put_on(module, job)
        for module in self.entries:
            marks = remedy.marks if module in below else None
            whole = apart(module) if remedy.level == "backbone" and module in below else None
            own = {path: parts[each] for path, each in module.named_modules() if each in parts}
            is_transformers = isinstance(module, PreTrainedModel)
            put_on(module, Entry(self.causal, is_transformers, marks, whole, own, remedy.trust, remedy.limits))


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

    def remove(self) -> None:
        """Leave the model as it was before."""
        remove_from(self.model)

    def __repr__(self) -> str:
        gaps = f"\nNot tried on {' or '.join(self.not_tried)}: check a batch that has them." if self.not_tried else ""
        return self._changes() + gaps

    def _changes(self) -> str:
        if not self.modules:
            return "No module was changed: restarting positions are enough, and other marks are turned into those."
        alike: dict[tuple[str, str], list[str]] = {}
        for name, why in self.modules.items():
            alike.setdefault((re.sub(r"(?<=\.)\d+\b", "*", name), why), []).append(name)
        return "\n".join(
            f"{pattern} ({len(names)} modules): {why}" if len(names) > 1 else f"{names[0] or 'The model'}: {why}"
            for (pattern, why), names in alike.items()
        )


def remove_from(model: nn.Module) -> None:
    for module in model.modules():
        take_off(module)

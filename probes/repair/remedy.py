"""A remedy, the places in a model where one goes, and the `Repair` that the user holds."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from ..models.call import Call
from ..models.lockstep import together
from ..models.state import preserved
from .apart import Apart, Known, learn
from .arguments import Marks, Signature
from .patches import Entry, put_on, take_off

Level = Literal["nothing", "arguments", "modules", "layers", "backbone"]


@dataclass(frozen=True)
class Remedy:
    level: Level
    marks: Marks
    #: The modules that run an example at a time, and why.
    apart: dict[nn.Module, str] = field(default_factory=dict)
    pads: bool = False
    short_chunks: bool = False


@dataclass(frozen=True)
class Site:
    """One model's parts, as a plain forward pass shows them."""

    model: nn.Module
    causal: bool | None
    #: From the model itself down to the module that holds the embedding and the layers.
    entries: list[nn.Module]
    backbone: nn.Module
    #: For each module that was called, the axes of its tensors.
    known: dict[nn.Module, Known]

    @classmethod
    def of(cls, call: Call) -> "Site":
        """Call inside `call.borrowing`. The batch is unpacked, with sizes that no other axis is likely to have."""
        from transformers import PreTrainedModel

        known: dict[nn.Module, Known] = {}

        def note(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            found = learn((args, kwargs), "in", call.layout.shape) | learn(output, "out", call.layout.shape)
            known.setdefault(module, found)

        with preserved(call.model), together("a plain call"):
            for module in call.model.modules():
                module.register_forward_hook(note, with_kwargs=True)
            args, kwargs = Signature(call.model.forward, (), {}).arguments(call.batch)
            call.model(*args, **kwargs)
        inner = [each for each in call.model.modules() if isinstance(each, PreTrainedModel)]
        holders = [each for each in inner if each is call.core or call.embedding in set(each.modules())]
        below = set(call.core.base_model.modules()) if call.core is not None else set()
        backbone = next((each for each in holders if each in below and each in known), call.core or call.model)
        return cls(call.model, call.causal, list(dict.fromkeys([call.model, *holders])), backbone, known)

    def apply(self, remedy: Remedy) -> None:
        """In place of any earlier repair."""
        from transformers import PreTrainedModel

        def apart(module: nn.Module) -> Apart:
            return Apart(remedy.apart[module], remedy.pads, remedy.short_chunks, self.known.get(module, {}))

        remove_from(self.model)
        below = set(self.backbone.modules())
        for module in self.entries:
            marks = remedy.marks if module in below else None
            whole = apart(self.backbone) if remedy.level == "backbone" and module in below else None
            put_on(module, Entry(self.causal, isinstance(module, PreTrainedModel), marks, whole))
        for module in remedy.apart.keys() - self.entries:
            put_on(module, apart(module))


@dataclass(frozen=True, eq=False)
class Repair:
    """What `probes.isolate` did to a model."""

    model: nn.Module
    #: The lightest that the probes confirmed: "nothing", "arguments", "modules", "layers" or "backbone".
    remedy: Level
    #: Why each module was changed, by its name in `named_modules()`. Empty where the remedy is "nothing".
    modules: dict[str, str]

    def remove(self) -> None:
        """Leave the model as it was before."""
        remove_from(self.model)

    def __repr__(self) -> str:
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

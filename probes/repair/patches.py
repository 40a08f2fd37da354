"""What stands in place of a repaired module's `forward`.

A hook would not do: trainers and PEFT may call `forward` itself. Each patch holds all that it needs, so a copy of the
model, or of one module, is repaired too.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from types import MethodType
from typing import Any

import torch
from torch import nn

from ..errors import RepairError
from .apart import Apart
from .arguments import BoundaryMarks, Signature, for_the_head
from .boundaries import Spans, read_spans, shape_of
from .current import CurrentBatch, Running, current_spans, reading
from .rope import reset_dynamic_rope
from .trust import Trust
from .wrappers import passed_on, with_outer_marks

_ATTRIBUTE = "_probes_patch"
_numbers = count()
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Entry:
    """A module by which a batch may enter the model. The first to see it reads its boundaries."""

    causal: bool | None
    is_transformers: bool
    #: What it hands on, if it is the backbone or part of it.
    marks: BoundaryMarks | None
    #: How it is run, if the whole backbone goes an example at a time.
    apart: Apart | None
    #: How its repaired parts are run, by their paths.
    parts: dict[str, Apart]
    trust: Trust
    #: By setting, the lengths past which no trial confirmed the remedy.
    limits: dict[str, int]


class Patch:
    """Passes for a bound method, which Accelerate and TRL take apart and wrap."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, job: Entry | Apart) -> None:
        self.__self__ = module
        self.job = job
        self._own_forward = vars(module).get("forward")
        #: Shared with its copies.
        self._number = next(_numbers)

    @property
    def inner(self) -> Callable[..., Any]:
        return self._own_forward or MethodType(type(self.__self__).forward, self.__self__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner)

    @property
    def __func__(self) -> Callable[..., Any]:
        own = self._own_forward
        number = self._number

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            """`module` may be a copy, and the repair may have been removed."""
            patch = patch_of(module)
            if patch is not None and patch._number == number:
                return patch(*args, **kwargs)
            return own(*args, **kwargs) if own else type(module).forward(module, *args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        signature = self.__signature__
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
        return forward

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and args[0] is self.__self__:  # Accelerate's `unwrap_model` binds whatever it finds.
            args = args[1:]
        now, forward, (args, kwargs) = self._prepared((args, kwargs))
        if now is None:
            return forward(*args, **kwargs)
        with now:
            output = forward(*args, **kwargs)
        now.live_with(output)
        return output

    @torch.compiler.disable
    def _prepared(self, arguments: Arguments) -> tuple[Running | None, Callable[..., Any], Arguments]:
        module = self.__self__
        job = self.job
        if patch_of(module) is not self:  # It was taken off, and lives on in another library's wrapper.
            return None, self.inner, arguments
        if isinstance(job, Apart):
            spans = current_spans()
            if spans is None:
                return None, self.inner, arguments
            return None, _run_apart, ((job, module, self.inner, spans, arguments), {})

        signature = Signature(self.inner, *arguments)
        batch = signature.batch
        now = _read(module, job, batch)
        if now.spans is None or now.handed_over:
            return Running(now), self.inner, signature.arguments(batch)
        _require_within(job.limits, now.spans)
        _renew_patches(module, job)
        if job.marks is None:
            return Running(now), self.inner, signature.arguments(for_the_head(batch) if job.is_transformers else batch)
        arguments = signature.arguments(job.marks.handed_over(module, batch, now.spans))
        running = Running(replace(now, handed_over=True))
        if job.apart is None:
            return running, self.inner, arguments
        masks = {"masks_padding": job.apart.pads and not job.causal}
        return running, _run_apart, ((job.apart, module, self.inner, now.spans, arguments), masks)


_run_apart = torch.compiler.disable(Apart.run)


def _read(module: nn.Module, entry: Entry, batch: dict[str, Any]) -> CurrentBatch:
    above = reading.get()
    shape = shape_of(batch)
    is_same_batch = above is not None and above.spans is not None and above.spans.shape == shape
    if above is not None and above.settled:
        if above.spans is not None and not is_same_batch:
            raise RepairError(f"The model changed the batch's shape {list(above.spans.shape)} before its backbone.")
        return above
    spans = read_spans(batch, entry.causal)
    if above is None:
        spans = with_outer_marks(spans, batch, entry.causal, entry.trust)
    elif above.spans is not None:
        spans = passed_on(above.reader, above.spans, spans, batch)
    if spans is not None:
        reset_dynamic_rope(module)
        if entry.trust.covers(batch, spans):
            spans = None
    return CurrentBatch(spans, settled=entry.is_transformers, reader=type(module).__name__)


def _require_within(limits: dict[str, int], spans: Spans) -> None:
    for name, limit in limits.items():
        goes_by_position = name.endswith("position_embeddings")
        size = max(spans.lengths) if goes_by_position else spans.shape[1]
        if size > limit:
            part = "example" if goes_by_position else "row"
            raise RepairError(
                f"The batch's longest {part} has {size:,} tokens. The model changes its behaviour past {name}={limit}, "
                f"and the repair could not be tried there. Keep each {part} within that, or, if the model is sharded, "
                "call probes.isolate before sharding it."
            )


def _renew_patches(model: nn.Module, entry: Entry) -> None:
    """Kernel libraries give a module a new `forward`, and adding or merging an adapter puts another in its place."""
    modules = dict(model.named_modules())
    for module in list(modules.values())[1:]:
        patch = patch_of(module)
        if patch is not None and vars(module).get("forward") is not patch:
            put_on(module, patch.job)
    for path in entry.parts.keys() & modules.keys():
        module = modules[path]
        if _has_unrepaired_part(module):
            for part in module.modules():
                take_off(part)
            put_on(module, entry.parts[path])


def _has_unrepaired_part(module: nn.Module) -> bool:
    """Return whether anything in it computes outside a patch. An adapter does, and a wrapper that shards does not."""
    if patch_of(module) is not None:
        return False
    if not any(map(patch_of, module.modules())):
        return True
    return any(_has_unrepaired_part(child) for child in module.children() if list(child.parameters()))


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(_ATTRIBUTE)


def put_on(module: nn.Module, job: Entry | Apart) -> None:
    vars(module)["forward"] = vars(module)[_ATTRIBUTE] = Patch(module, job)


def take_off(module: nn.Module) -> None:
    """Another library may have wrapped the patch, or kept it under a name of its own."""
    attributes = vars(module)
    patch = attributes.pop(_ATTRIBUTE, None)
    if patch is None:
        return
    for name in [name for name, value in attributes.items() if value is patch]:
        attributes[name] = patch.inner
        if name == "forward" and patch._own_forward is None:
            del attributes[name]

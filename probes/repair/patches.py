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
from .arguments import Marks, Signature, for_the_head
from .boundaries import read_spans, shape_of
from .current import Reading, Running, current_spans, reading

_ATTRIBUTE = "_probes_patch"
_numbers = count()
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Entry:
    """A module by which a batch may enter the model. The first to see it reads its boundaries."""

    causal: bool | None
    is_transformers: bool
    #: What it hands on, if it is the backbone or part of it.
    marks: Marks | None
    #: How it is run, if the whole backbone goes an example at a time.
    apart: Apart | None
    #: How its repaired parts are run, by their paths.
    parts: dict[str, Apart]


class Patch:
    """Passes for a bound method, which Accelerate and TRL take apart and wrap."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, job: Entry | Apart) -> None:
        self.__self__, self.job = module, job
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
        own, number = self._own_forward, self._number

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            """`module` may be a copy, and the repair may have been removed."""
            if (patch := patch_of(module)) is not None and patch._number == number:
                return patch(*args, **kwargs)
            return own(*args, **kwargs) if own else type(module).forward(module, *args, **kwargs)

        first, signature = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), self.__signature__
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
        module, job = self.__self__, self.job
        if patch_of(module) is not self:  # It was taken off, and lives on in another library's wrapper.
            return None, self.inner, arguments
        if isinstance(job, Apart):
            spans = current_spans()
            if spans is None:
                return None, self.inner, arguments
            return None, _run_apart, ((job, module, self.inner, spans, arguments), {})

        signature = Signature(self.inner, *arguments)
        now, batch = _read(job, signature.batch), signature.batch
        if now.spans is None or now.handed_over:
            return Running(now), self.inner, signature.arguments(batch)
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


def _read(entry: Entry, batch: dict[str, Any]) -> Reading:
    above, shape = reading.get(), shape_of(batch)
    is_same_batch = above is not None and above.spans is not None and above.spans.shape == shape
    if above is not None and above.settled:
        if above.spans is not None and not is_same_batch:
            raise RepairError(f"The model changed the batch's shape {list(above.spans.shape)} before its backbone.")
        return above
    spans = read_spans(batch, entry.causal)
    if spans is None and above is not None and is_same_batch:  # A wrapper of the user's did not pass the marks on.
        spans = above.spans
    return Reading(spans, settled=entry.is_transformers)


def _renew_patches(model: nn.Module, entry: Entry) -> None:
    """Kernel libraries give a module a new `forward`, and merging an adapter puts another module in its place."""
    modules = dict(model.named_modules())
    for module in list(modules.values())[1:]:
        if (patch := patch_of(module)) is not None and vars(module).get("forward") is not patch:
            put_on(module, patch.job)
    for path in entry.parts.keys() & modules.keys():
        if not any(map(patch_of, modules[path].modules())):
            put_on(modules[path], entry.parts[path])


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(_ATTRIBUTE)


def put_on(module: nn.Module, job: Entry | Apart) -> None:
    vars(module)["forward"] = vars(module)[_ATTRIBUTE] = Patch(module, job)


def take_off(module: nn.Module) -> None:
    """Another library may have wrapped the patch, or kept it under a name of its own."""
    attributes = vars(module)
    if (patch := attributes.pop(_ATTRIBUTE, None)) is None:
        return
    for name in [name for name, value in attributes.items() if value is patch]:
        attributes[name] = patch.inner
        if name == "forward" and patch._own_forward is None:
            del attributes[name]

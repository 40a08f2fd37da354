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
from ..layout.modes import Batch
from .arguments import BoundaryMarks, BoundForward, for_the_head
from .boundaries import read_spans, shape_of
from .current_batch import BatchScope, CurrentBatch, current_batch, current_spans
from .per_example import Arguments, PerExample
from .rope import reset_dynamic_rope
from .spans import Spans, TreeSpans
from .trusted_batches import TrustedBatches
from .wrappers import passed_on, with_outer_marks

_ATTRIBUTE = "_probes_patch"
_numbers = count()


@dataclass(frozen=True)
class Part:
    """How a module is run on a flat pack, and on a tree. None where it takes the batch as it is."""

    flat: PerExample | None
    tree: PerExample | None


@dataclass(frozen=True)
class Handover:
    """What an entry point does with one kind of batch."""

    #: What it hands on, if it is the backbone or part of it.
    marks: BoundaryMarks | None
    #: How it is run, if the whole backbone goes an example at a time.
    per_example: PerExample | None
    #: By setting, the lengths past which no trial confirmed the remedy.
    limits: dict[str, int]


@dataclass(frozen=True)
class EntryPoint:
    """A module by which a batch may enter the model. The first to see it reads its boundaries."""

    causal: bool | None
    is_transformers: bool
    flat: Handover
    #: None where no remedy makes a tree exact.
    tree: Handover | None
    #: How its repaired parts are run, by their paths.
    parts: dict[str, Part]
    trust: TrustedBatches

    def handover(self, spans: Spans) -> Handover:
        if not isinstance(spans, TreeSpans):
            return self.flat
        if self.tree is None:
            raise RepairError(
                "The batch is a prefix tree, and no repair made a tree exact on this model. Give each example its "
                "whole prefix, in a flat pack."
            )
        return self.tree


class Patch:
    """A repaired `forward`. It passes for a bound method, which Accelerate and TRL take apart and wrap."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, job: EntryPoint | Part) -> None:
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
            """Run the patch of `module`, which may be a copy. If the repair was removed, run the plain forward."""
            patch = patch_of(module)
            if patch is not None and patch._number == number:
                return patch(*args, **kwargs)
            if own:
                return own(*args, **kwargs)
            return type(module).forward(module, *args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        signature = self.__signature__
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
        return forward

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and args[0] is self.__self__:  # Accelerate's `unwrap_model` binds whatever it finds.
            args = args[1:]
        scope, forward, (args, kwargs) = self._prepare((args, kwargs))
        if scope is None:
            return forward(*args, **kwargs)
        with scope:
            output = forward(*args, **kwargs)
        scope.live_with(output)
        return output

    @torch.compiler.disable
    def _prepare(self, arguments: Arguments) -> tuple[BatchScope | None, Callable[..., Any], Arguments]:
        """Return the scope to run in, the function to call, and its arguments."""
        module = self.__self__
        job = self.job
        if patch_of(module) is not self:  # It was taken off, and lives on in another library's wrapper.
            return None, self.inner, arguments
        if isinstance(job, Part):
            spans = current_spans()
            per_example = job.tree if isinstance(spans, TreeSpans) else job.flat
            if spans is None or per_example is None:
                return None, self.inner, arguments
            return None, _run_per_example, ((per_example, module, self.inner, spans, arguments), {})

        bound = BoundForward(self.inner, *arguments)
        batch = bound.batch
        current = _read(module, job, batch)
        if current.spans is None or current.is_handed_over:
            return BatchScope(current), self.inner, bound.arguments(batch)
        handover = job.handover(current.spans)
        _require_within(handover.limits, current.spans)
        _renew_patches(module, job)
        if handover.marks is None:
            if job.is_transformers:
                batch = for_the_head(batch)
            return BatchScope(current), self.inner, bound.arguments(batch)
        arguments = bound.arguments(handover.marks.rewrite(module, batch, current.spans))
        scope = BatchScope(replace(current, is_handed_over=True))
        per_example = handover.per_example
        if per_example is None:
            return scope, self.inner, arguments
        options = {"masks_padding": per_example.pads and not job.causal}
        return scope, _run_per_example, ((per_example, module, self.inner, current.spans, arguments), options)


_run_per_example = torch.compiler.disable(PerExample.run)


def _read(module: nn.Module, entry: EntryPoint, batch: Batch) -> CurrentBatch:
    """Find the examples of `batch`, from its own marks and from what the modules above have read."""
    above = current_batch.get()
    shape = shape_of(batch)
    is_same_batch = above is not None and above.spans is not None and above.spans.shape == shape
    if above is not None and above.is_settled:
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
    return CurrentBatch(spans, is_settled=entry.is_transformers, reader=type(module).__name__)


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


def _renew_patches(model: nn.Module, entry: EntryPoint) -> None:
    """Patch again whatever has lost its patch.

    Kernel libraries give a module a new `forward`, and adding or merging an adapter puts another module in its place.
    """
    modules = dict(model.named_modules())
    for module in list(modules.values())[1:]:
        patch = patch_of(module)
        if patch is not None and vars(module).get("forward") is not patch:
            apply_patch(module, patch.job)
    for path in entry.parts.keys() & modules.keys():
        module = modules[path]
        if _has_unrepaired_part(module):
            for part in module.modules():
                remove_patch(part)
            apply_patch(module, entry.parts[path])


def _has_unrepaired_part(module: nn.Module) -> bool:
    """Return whether anything in it computes outside a patch. An adapter does, and a wrapper that shards does not."""
    if patch_of(module) is not None:
        return False
    if not any(map(patch_of, module.modules())):
        return True
    return any(_has_unrepaired_part(child) for child in module.children() if list(child.parameters()))


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(_ATTRIBUTE)


def apply_patch(module: nn.Module, job: EntryPoint | Part) -> None:
    patch = Patch(module, job)
    vars(module)["forward"] = patch
    vars(module)[_ATTRIBUTE] = patch


def remove_patch(module: nn.Module) -> None:
    """Give a module its own `forward` back, also where another library keeps the patch under a name of its own."""
    attributes = vars(module)
    patch = attributes.pop(_ATTRIBUTE, None)
    if patch is None:
        return
    for name in [name for name, value in attributes.items() if value is patch]:
        attributes[name] = patch.inner
        if name == "forward" and patch._own_forward is None:
            del attributes[name]

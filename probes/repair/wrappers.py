"""Keeping a batch's boundaries where a wrapper, such as PEFT's prompt tuning, does not pass its marks on.

A wrapper that was put on after the repair carries no patch, so its arguments are read from the call stack.

A wrapper that changes the rows' length is refused, unless its marks give the same examples, it unpacks them, or it
passes new marks and was itself given to `isolate`. PEFT erases `position_ids` inside its `forward`. So where that is
called directly under prompt, p- or prefix tuning, any batch that had them is refused.
"""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType

from torch import nn

from ..errors import RepairError
from ..layout.modes import SEPARATION_KEYS, Batch
from ..layout.roles import has_tokens, token_key
from ..runtime.forward_args import named_arguments
from .boundaries import has_cache, has_square_mask, read_spans, shape_of
from .spans import Spans
from .trusted_batches import TrustedBatches

_MODULE_CALL = nn.Module.__call__.__code__
_UNPACK = "Give it one example per row, or use an adapter that adds no tokens, such as LoRA."


def with_outer_marks(spans: Spans | None, batch: Batch, causal: bool | None, trust: TrustedBatches) -> Spans | None:
    """Return the examples of `batch`, going also by the batches that the modules on the call stack were given."""
    for wrapper, outer in _outer_batches(batch):
        is_same_shape = shape_of(outer) == shape_of(batch)
        if is_same_shape and spans is not None and spans.is_packed:
            continue
        if is_same_shape and all(outer.get(key) is batch.get(key) for key in SEPARATION_KEYS):
            continue
        outer_spans = read_spans(outer, causal)
        if outer_spans is None or trust.covers(outer, outer_spans):
            continue
        name = type(wrapper).__name__
        if not is_same_shape and spans is not None and spans.is_packed:
            _require_same_lengths(name, outer_spans, spans)
        return passed_on(name, outer_spans, spans, batch)
    return spans


def passed_on(wrapper: str, outer: Spans, inner: Spans | None, batch: Batch) -> Spans | None:
    """Return the examples of the `batch` that a wrapper made of its own. `inner` is what that batch says itself."""
    shape = shape_of(batch)
    if shape is None or (inner is not None and inner.is_packed):
        return inner
    if shape != outer.shape:
        if outer.is_packed and shape[1] > max(outer.lengths):
            raise RepairError(
                f"{wrapper} turned packed rows of {outer.shape[1]} tokens into rows of {shape[1]} and dropped their "
                f"boundaries, as prompt tuning does, so the examples would see each other. {_UNPACK}"
            )
        return inner
    if has_cache(batch):
        raise RepairError(
            f"{wrapper} added a cache to a packed batch, as prefix tuning does, and the repair cannot give each "
            f"example its own. {_UNPACK}"
        )
    if inner is None and has_square_mask(batch):
        raise RepairError(f"{wrapper} put a mask of its own in place of the batch's boundaries. Pass them on instead.")
    return outer


def _require_same_lengths(wrapper: str, outer: Spans, inner: Spans) -> None:
    if sorted(inner.lengths) != sorted(outer.lengths):
        raise RepairError(
            f"{wrapper} changed the batch's shape from {list(outer.shape)} to {list(inner.shape)}, and its positions "
            f"and masks no longer give the same examples. {_UNPACK} If the new ones are right, call probes.isolate on "
            "the wrapper."
        )


def _outer_batches(batch: Batch) -> Iterator[tuple[nn.Module, Batch]]:
    """Yield each module that is being called, outermost first, with its tokens and marks."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    visited: set[nn.Module] = set()
    for frame in reversed(frames):
        is_call = frame.f_code is _MODULE_CALL
        if not is_call and frame.f_code.co_name != "forward":
            continue
        module = frame.f_locals.get("self")
        if not isinstance(module, nn.Module) or module in visited:
            continue
        visited.add(module)
        if is_call:
            arguments = named_arguments(module, frame.f_locals["args"], frame.f_locals["kwargs"])
        else:
            arguments = _arguments_of_forward(frame, batch)
        mappings = [value for value in arguments.values() if isinstance(value, Mapping)]
        for outer in (arguments, *mappings):
            # Only the standard names: no trial has shown what this wrapper means by any other.
            marks = {key: outer[key] for key in SEPARATION_KEYS if outer.get(key) is not None}
            if not marks:
                continue
            named = {key: value for key, value in outer.items() if isinstance(key, str)}
            if has_tokens(named):
                key = token_key(named)
                yield module, {key: named[key], **marks}


def _arguments_of_forward(frame: FrameType, batch: Batch) -> Batch:
    """Return the arguments of a `forward` that was called directly. It may have overwritten them by now."""
    names, _, keywords, variables = inspect.getargvalues(frame)
    others = variables.get(keywords, {}) if keywords else {}
    arguments = {name: variables.get(name) for name in names} | others
    is_erased = "position_ids" in others and others["position_ids"] is None
    if not is_erased or not has_tokens(arguments):
        return arguments
    adds_a_cache = has_cache(others) and batch.get("use_cache") is not True  # Generation asks for its own.
    if shape_of(arguments) != shape_of(batch) or adds_a_cache:
        raise RepairError(
            f"{type(variables['self']).__name__}.forward added tokens to the batch and erased its position_ids, so "
            "the repair cannot tell whether it was packed. Call the module itself, as in model(**batch)."
        )
    return arguments

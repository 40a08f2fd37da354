"""Doubts about a batch's positions, offsets and masks. They may be harmless, so a probe of that batch decides."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from ...layout.masks import BLOCKED
from ...layout.roles import named_role
from .spans import ExampleSpans

#: A mask is read about this many cells at a time.
_CELLS = 1 << 22
_role_of = cache(named_role)


def marks_in(inputs: Mapping[str, Any], spans: ExampleSpans) -> Iterator[tuple[str, Any]]:
    """Yield the role and the value of each argument that says where the examples are, in a form that is known."""
    width = spans.width
    for name, value in inputs.items():
        if isinstance(value, Mapping) and "mask" in name:  # One for each kind of layer.
            yield from marks_in({f"mask {key}": mask for key, mask in value.items()}, spans)
            continue
        role = _role_of(name)
        shape = tuple(value.shape) if isinstance(value, Tensor) else None
        if role == "longest" and (type(value) is int or shape in ((), (1,))):
            yield role, int(value)
        elif role in ("offsets", "lengths") and (shape is not None or _is_list_of_numbers(value)):
            yield role, value if shape is None else value.cpu().numpy().ravel().tolist()
        elif shape is None:
            continue
        elif role == "positions" and shape[-2:] in ((width,), (1, width), spans.ids.shape):
            yield role, value
        elif role == "segments" and shape == spans.ids.shape:
            yield role, value.cpu().numpy()
        elif name == "attention_mask" and shape == spans.ids.shape and not value.is_floating_point():
            numbers = value.cpu().numpy()
            if numbers.max() > 1:
                yield "segments", numbers
        elif "mask" in name and shape[-2:] == (width, width) and shape != spans.ids.shape:
            yield "square-mask", value


def _is_list_of_numbers(value: object) -> bool:
    return isinstance(value, list | tuple) and all(type(item) is int for item in value)


def mark_doubts(marks: list[tuple[str, Any]], spans: ExampleSpans, *, causal: bool) -> Iterator[str]:
    """Yield how the marks disagree with the true examples, in words that complete "The batch has ..."."""
    for role, value in marks:
        if role == "positions":
            yield from _positions(value, spans)
        elif role == "offsets":
            yield from _offsets(value, spans)
        elif role == "lengths" and Counter(spans.lengths) - Counter(value):
            yield "lengths that are not its examples'"
        elif role == "longest" and value < max(spans.lengths):
            yield "a maximum length below its longest example's"
        elif role == "segments":
            yield from _segments(value.ravel(), spans)
        elif role == "square-mask":
            yield from _square_mask(value, spans, causal=causal)


def _positions(given: Tensor, spans: ExampleSpans) -> Iterator[str]:
    positions = (given.float() if given.is_floating_point() else given).cpu().numpy()
    positions = positions[(0,) * (positions.ndim - 2)]
    first_positions = (positions - spans.offset.reshape(spans.ids.shape)).ravel()
    of_examples = first_positions[spans.starts]
    if not first_positions[spans.real].any():
        return
    if (of_examples != of_examples[0]).any():
        yield "positions that do not restart at each example"
    elif of_examples[0]:
        yield "positions that do not start at 0"
    if (first_positions[1:] != first_positions[:-1])[spans.inside[1:]].any():
        yield "positions that jump or restart inside an example"


def _offsets(offsets: list[int], spans: ExampleSpans) -> Iterator[str]:
    given = set(offsets)
    if given == {0, *accumulate(spans.lengths)}:  # They leave the padding out.
        return
    last = max(given, default=0)
    if not given.issuperset(spans.starts) or not spans.ends[-1] <= last <= spans.ids.size:
        yield "offsets that miss an example's start or end"
    if any(0 <= offset < spans.ids.size and spans.inside[offset] for offset in given.difference(spans.starts)):
        yield "offsets inside an example"


def _segments(numbers: np.ndarray, spans: ExampleSpans) -> Iterator[str]:
    changes = numbers[1:] != numbers[:-1]
    if changes[spans.inside[1:]].any():
        yield "example numbers that change inside an example"
    if spans.has_repeats(numbers):
        yield "one example number for several examples"


def _square_mask(mask: Tensor, spans: ExampleSpans, *, causal: bool) -> set[str]:
    rows, width = spans.ids.shape
    has_rows = mask.ndim > 2 and len(mask) % rows == 0
    mask = mask.detach().cpu().reshape(rows if has_rows else 1, -1, width, width)
    doubts = set()
    step = max(1, _CELLS // (width * mask.shape[1]))
    for start, end in zip(spans.starts, spans.ends, strict=True):
        row, first = divmod(start, width)
        stop = first + end - start
        for query in range(first, stop, step):
            values = mask[row if has_rows else 0, :, query : min(query + step, stop)]
            cells = (values >= BLOCKED if values.is_floating_point() else values).numpy().astype(bool, copy=False)
            if not cells[0, 0, query]:  # A token sees itself, so here True blocks.
                doubts.add("a mask in which True or 1 blocks")
                cells = ~cells
            doubts.update(_wrong_cells(cells, first, stop, query, causal=causal))
    return doubts


def _wrong_cells(cells: np.ndarray, first: int, stop: int, query: int, *, causal: bool) -> Iterator[str]:
    """Check the [heads, queries, keys] cells that are open to one example's tokens from `query` on."""
    own = cells[:, :, first:stop]
    if np.count_nonzero(cells) != np.count_nonzero(own):
        yield "a mask that lets an example see other tokens"
    wanted = np.tri(own.shape[1], stop - first, query - first, dtype=bool) if causal else np.True_
    if (own == wanted).all():
        return
    if (own & ~wanted).any():
        yield "a mask that lets tokens see later tokens"
    if (wanted & ~own).any():
        yield "a mask that hides tokens from their own example"

"""Examples of special tokens alone, which a packer makes of empty text. Their tokens do not say whose they are."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from .examples import Examples
from .marks import BoundaryHints
from .padding import listed, marked_span


def packer_edges(feature: Mapping[str, Any]) -> list[int]:
    """Where the packer says that the row's examples start, and the row's end. Empty if it says nothing."""
    size = len(listed(feature.get("input_ids")))
    lengths = listed(feature.get("seq_lengths"))
    positions = listed(feature.get("position_ids"))
    if lengths and sum(lengths) == size:
        return [0, *accumulate(lengths)]
    if positions and len(positions) == size:
        return [0, *(at for at in range(1, size) if positions[at] <= positions[at - 1]), size]
    return []


def may_mark_boundaries(batch: Any) -> bool:
    if not isinstance(batch, Mapping) or batch.keys() - {"input_ids", "labels", "attention_mask"}:
        return True
    mask = batch.get("attention_mask")
    return mask is not None and (not isinstance(mask, Tensor) or mask.ndim > 2 or bool(mask.max() > 1))


def is_blank_example(tokens: list[int], marks: BoundaryHints) -> bool:
    return len(tokens) <= 2 and set(tokens) <= marks.bos | marks.ends


def _leaves_neighbours_whole(row: list[int], start: int, end: int, marks: BoundaryHints) -> bool:
    """Whether the example before keeps its EOS, and the one after its BOS. One token may serve as both."""
    takes_eos = start > 0 and row[start] in marks.ends and row[start - 1] not in marks.ends
    opens = row[end - 1] in marks.bos and (row[end - 1] not in marks.ends or row[0] in marks.bos)
    takes_bos = opens and end < len(row) and row[end] not in marks.bos
    return not takes_eos and not takes_bos


def with_blank_examples(
    numbers: Tensor, feature: Mapping[str, Any], marks: BoundaryHints, source: Examples | None
) -> Tensor:
    """Take the packer's word for these, unless the source has none or a neighbour would lose a token."""
    row = listed(feature["input_ids"])
    (first, last) = marked_span(feature, marks.pad)
    blanks = [
        (start, end)
        for start, end in pairwise(packer_edges(feature))
        if first <= start < end <= last
        and is_blank_example(row[start:end], marks)
        and _leaves_neighbours_whole(row, start, end, marks)
        and (source is None or source.has_blanks or source.whole_rows(tuple(row[start:end])))
    ]
    if not blanks:
        return numbers
    for count, (start, end) in enumerate(blanks, len(row)):
        numbers[start:end] = count
    numbers[numbers >= 0] = numbers[numbers >= 0].unique_consecutive(return_inverse=True)[1]
    return numbers

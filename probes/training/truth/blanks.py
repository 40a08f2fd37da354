"""Examples of special tokens alone, which a packer makes of empty text. Their tokens do not say whose they are."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from .marks import Marks
from .padding import listed, marked_span


def packer_edges(feature: Mapping[str, Any]) -> list[int]:
    """Where the packer says that the row's examples start, and the row's end. Empty if it says nothing."""
    size = len(listed(feature.get("input_ids")))
    lengths, positions = listed(feature.get("seq_lengths")), listed(feature.get("position_ids"))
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


def is_blank_example(tokens: list[int], marks: Marks) -> bool:
    return len(tokens) <= 2 and set(tokens) <= marks.bos | marks.ends


def with_blank_examples(numbers: Tensor, feature: Mapping[str, Any], marks: Marks) -> Tensor:
    """Take the packer's word for these, unless that would leave the example before without its own last token."""
    row, (first, last) = listed(feature["input_ids"]), marked_span(feature, marks.pad)
    blanks = [
        (start, end)
        for start, end in pairwise(packer_edges(feature))
        if first <= start < end <= last
        and is_blank_example(row[start:end], marks)
        and (not start or row[start - 1] in marks.ends or row[start] not in marks.ends)
    ]
    if not blanks:
        return numbers
    for count, (start, end) in enumerate(blanks, len(row)):
        numbers[start:end] = count
    numbers[numbers >= 0] = numbers[numbers >= 0].unique_consecutive(return_inverse=True)[1]
    return numbers

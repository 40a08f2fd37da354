"""Examples of special tokens alone, which a packer makes of empty text. Their tokens do not say whose they are."""

from collections.abc import Collection, Mapping
from itertools import pairwise

import numpy as np
from torch import Tensor

from .columns import DatasetRow, flat_list
from .facts import DatasetFacts
from .hints import BoundaryHints
from .padding import marked_span


def may_mark_boundaries(batch: object) -> bool:
    """Return whether the batch holds anything but ids, labels and a plain padding mask."""
    if not isinstance(batch, Mapping) or batch.keys() - {"input_ids", "labels", "attention_mask"}:
        return True
    mask = batch.get("attention_mask")
    if mask is None:
        return False
    return not isinstance(mask, Tensor) or mask.ndim > 2 or bool(mask.max() > 1)


def is_blank_example(ids: list[int], hints: BoundaryHints) -> bool:
    return len(ids) <= 2 and set(ids) <= hints.bos | hints.ends


def is_spare(ids: list[int], column: int, closers: Collection[int]) -> bool:
    """Return whether a token that the packer added is one more than the examples around it need."""
    neighbours = ids[max(column - 1, 0) : column] + ids[column + 1 : column + 2]
    opens_nothing = column == len(ids) - 1 and ids[column] not in closers
    return ids[column] in neighbours or opens_nothing


def with_blank_examples(owner: np.ndarray, row: DatasetRow, edges: list[int], facts: DatasetFacts) -> np.ndarray:
    """Make an example of each span between the packer's `edges` that holds only BOS or EOS.

    A span is left as it is if the source has no such example, or if a neighbour would lose its own BOS or EOS.
    """
    short_spans = [(start, end) for start, end in pairwise(edges) if end - start <= 2]
    if not short_spans:
        return owner
    ids = flat_list(row["input_ids"])
    marked = marked_span(row, facts.hints.pad)
    source = facts.source
    blanks = []
    for start, end in short_spans:
        if not marked.start <= start < end <= marked.stop or not is_blank_example(ids[start:end], facts.hints):
            continue
        source_allows = source is None or source.has_blanks or source.rows_holding(tuple(ids[start:end]))
        if source_allows and _leaves_neighbours_whole(ids, start, end, facts.hints):
            blanks.append(slice(start, end))
    if not blanks:
        return owner
    first = owner[owner >= 0].min()
    for unused_number, blank in enumerate(blanks, owner.max() + 1):
        owner[blank] = unused_number
    real = owner >= 0
    owner[real] = (np.diff(owner[real], prepend=-1) != 0).cumsum() - 1 + first
    return owner


def _leaves_neighbours_whole(ids: list[int], start: int, end: int, hints: BoundaryHints) -> bool:
    """Return whether the example before keeps its EOS, and the one after its BOS. One token may serve as both."""
    takes_eos = start > 0 and ids[start] in hints.ends and ids[start - 1] not in hints.ends
    last = ids[end - 1]
    ends_with_bos = last in hints.bos and (last not in hints.ends or ids[0] in hints.bos)
    takes_bos = ends_with_bos and end < len(ids) and ids[end] not in hints.bos
    return not takes_eos and not takes_bos

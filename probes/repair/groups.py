"""Dealing a batch's examples into groups, each of which goes through a module as rows of its own."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .spans import Spans

#: One call an example; rows of like length, padded on the right; or all of them in one call.
Grouping = Literal["singly", "by length", "all at once"]
#: What one more call of a module costs, in tokens. On a CPU, LFM2 in `benchmarks/repair.py` is fastest from 64 to 256.
#: The other is an estimate, from a millisecond of kernel launches.
_CALL_ON_A_CPU = 96
_CALL_ON_AN_ACCELERATOR = 2048
#: No example is padded to more than this many times its length, however cheap that is.
_MOST_STRETCHED = 8


@dataclass(frozen=True)
class RowGroups:
    """A batch's examples as rows, in groups. Padding repeats an example's last token.

    For lengths [2, 5, 4] in one row:

    tokens[0]   2 3 4 5 6
                7 8 9 10 10
    tokens[1]   0 1
    """

    spans: Spans
    #: For each group, its [rows, tokens] as indices into the flattened batch, and which of them are no padding.
    tokens: list[Tensor]
    real: list[Tensor]
    #: For each group, how many real tokens it has.
    counts: list[int]
    #: All groups' `tokens`, end to end.
    gather_index: Tensor
    #: For each token of the batch, its place in `gather_index`. Padding has the place after the last.
    #: A token that several paths share has the place of one of its copies.
    scatter_index: Tensor
    #: For each row of the batch, the place of its first example among all groups' rows, or the place after the last.
    first_examples: Tensor

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(len(tokens), tokens.shape[1]) for tokens in self.tokens]


@lru_cache(maxsize=8)
def groups_of(spans: Spans, grouping: Grouping, device: torch.device) -> RowGroups:
    """Group the examples, and build the indices that cut and join their tensors on the device."""
    rows, width = spans.shape
    starts = np.array(spans.starts)
    lengths = np.array(spans.lengths)
    call_cost = _CALL_ON_A_CPU if device.type == "cpu" else _CALL_ON_AN_ACCELERATOR
    members = _members(lengths, grouping, call_cost)
    tokens = []
    real = []
    for examples in members:
        columns = np.arange(lengths[examples].max())
        tokens.append(spans.tokens(examples, np.minimum(columns, lengths[examples, None] - 1)))
        real.append(columns < lengths[examples, None])
    gather_index = np.concatenate([group.ravel() for group in tokens])
    is_real = np.concatenate([group.ravel() for group in real])
    scatter_index = np.full(rows * width, len(gather_index))
    scatter_index[gather_index[is_real]] = np.flatnonzero(is_real)
    first_examples = np.full(rows, len(lengths))
    filled_rows, firsts = np.unique(starts // width, return_index=True)
    first_examples[filled_rows] = np.concatenate(members).argsort()[firsts]

    def on_device(values: np.ndarray) -> Tensor:
        with torch.inference_mode(False):  # They are kept, and a later pass may have a graph.
            return torch.from_numpy(values).to(device)

    return RowGroups(
        spans,
        tokens=[on_device(group) for group in tokens],
        real=[on_device(group) for group in real],
        counts=[int(group.sum()) for group in real],
        gather_index=on_device(gather_index),
        scatter_index=on_device(scatter_index),
        first_examples=on_device(first_examples),
    )


def _members(lengths: np.ndarray, grouping: Grouping, call_cost: int) -> list[np.ndarray]:
    """Return the examples of each group."""
    examples = np.arange(len(lengths))
    if grouping == "singly":
        return list(examples[:, None])
    if grouping == "all at once":
        return [examples]
    return [examples[(lengths >= low) & (lengths <= high)] for low, high in _cheapest_ranges(lengths, call_cost)]


def _cheapest_ranges(lengths: np.ndarray, call_cost: int) -> list[tuple[int, int]]:
    """Return the ranges of lengths, longest first, for which calls and padded tokens together cost least."""
    sizes, counts = np.unique(lengths, return_counts=True)
    shorter = np.concatenate([[0], counts.cumsum()])
    least_cost = np.zeros(len(sizes) + 1)
    opens_at = np.zeros(len(sizes), dtype=int)
    for last, size in enumerate(sizes):
        # By the index of the shortest size that shares a group with this one.
        group_rows = shorter[last + 1] - shorter[: last + 1]
        costs = least_cost[: last + 1] + call_cost + group_rows * size
        costs[sizes[: last + 1] * _MOST_STRETCHED < size] = np.inf
        opens_at[last] = costs.argmin()
        least_cost[last + 1] = costs.min()
    ranges = []
    last = len(sizes) - 1
    while last >= 0:
        ranges.append((int(sizes[opens_at[last]]), int(sizes[last])))
        last = opens_at[last] - 1
    return ranges

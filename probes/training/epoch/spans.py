"""Where the examples lie in a batch, in NumPy. This runs on every batch, so only a tree builds a `Layout`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ...layout.layout import Layout, Lengths
from ...layout.paths import Paths
from ...layout.token_search import WIDTH, as_key


@dataclass(frozen=True, eq=False)
class ExampleSpans:
    """The runs of tokens that belong to one example. Places index the flattened batch."""

    #: [rows, tokens] ids, and their example numbers with -1 for padding.
    ids: np.ndarray
    owner: np.ndarray
    starts: list[int]
    ends: list[int]
    #: One entry for each place: whether it is an example's, and how far into its run it lies.
    real: np.ndarray
    offset: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray, owner: np.ndarray) -> "ExampleSpans":
        flat = owner.ravel()
        is_edge = np.ones(len(flat) + 1, dtype=bool)
        is_edge[1:-1] = flat[1:] != flat[:-1]
        is_edge[:: ids.shape[1]] = True
        edges = is_edge.nonzero()[0]
        firsts = edges[:-1]
        offset = np.arange(len(flat)) - firsts.repeat(edges[1:] - firsts)
        real = flat >= 0
        is_example = real[firsts]
        return cls(ids, owner, firsts[is_example].tolist(), edges[1:][is_example].tolist(), real, offset)

    @property
    def as_lengths(self) -> Lengths:
        return torch.from_numpy(self.owner)

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    @cached_property
    def lengths(self) -> list[int]:
        return [end - start for start, end in zip(self.starts, self.ends, strict=True)]

    @cached_property
    def examples_by_row(self) -> list[int]:
        counts = [0] * len(self.ids)
        width = self.width
        for start in self.starts:
            counts[start // width] += 1
        return counts

    @property
    def is_packed(self) -> bool:
        return max(self.examples_by_row) > 1

    @cached_property
    def inside(self) -> np.ndarray:
        """True at each token of an example but its first."""
        return self.real & (self.offset > 0)

    def has_repeats(self, numbers: np.ndarray) -> bool:
        """Return whether two runs in one row begin with the same one of these numbers, which has one for each place."""
        rows = [start // self.width for start in self.starts]
        return len(set(zip(rows, numbers[self.starts].tolist(), strict=True))) < len(rows)

    @cached_property
    def pieces(self) -> list[bytes]:
        """Each run's tokens, as a key."""
        key = as_key(self.ids)
        return [key[start * WIDTH : end * WIDTH] for start, end in zip(self.starts, self.ends, strict=True)]


@dataclass(frozen=True, eq=False)
class PathSpans(ExampleSpans):
    """The examples of a tree. `starts` and `ends` are those of the paths, and `offset` is each token's depth."""

    layout: Layout

    @property
    def as_lengths(self) -> Lengths:
        return self.layout.as_lengths

    @cached_property
    def lengths(self) -> list[int]:
        return self.layout.lengths

    @cached_property
    def pieces(self) -> list[bytes]:
        return [as_key(self.ids.ravel()[tokens.numpy()]) for tokens in self.layout.tokens]


def spans_of(ids: np.ndarray, lengths: Lengths) -> ExampleSpans:
    """Return the spans for [rows, tokens] example numbers, or for `Paths`."""
    if not isinstance(lengths, Paths):
        return ExampleSpans.of(ids, np.asarray(lengths))
    layout = Layout.parse(lengths, ids.shape)
    starts = layout.first_tokens.tolist()
    ends = (layout.last_tokens + 1).tolist()
    real = layout.real.flatten().numpy()
    return PathSpans(ids, layout.owner.numpy(), starts, ends, real, layout.offset.flatten().numpy(), layout)

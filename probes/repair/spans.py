"""Where the examples of a batch are, in a form that is small and hashable, so that many can be remembered."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..layout.layout import Layout
from ..layout.tree import layout_of_paths, paths_of


@dataclass(frozen=True)
class Spans:
    """The examples of a batch, in reading order."""

    shape: tuple[int, int]
    #: Indices into the flattened batch.
    starts: tuple[int, ...]
    lengths: tuple[int, ...]

    @property
    def is_packed(self) -> bool:
        """Whether any row holds several examples."""
        return len({start // self.shape[1] for start in self.starts}) < len(self.starts)

    def owner(self) -> Tensor:
        """Return [rows, tokens] example numbers, with -1 for padding."""
        owner = np.full(self.shape[0] * self.shape[1], -1)
        for number, (start, length) in enumerate(zip(self.starts, self.lengths, strict=True)):
            owner[start : start + length] = number
        return torch.from_numpy(owner.reshape(self.shape))

    def layout(self) -> Layout:
        return Layout(self.owner())

    def tokens(self, examples: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the tokens at these [example, offset] places, as indices into the flattened batch."""
        return np.array(self.starts)[examples, None] + offsets


@dataclass(frozen=True)
class TreeSpans(Spans):
    """The paths from each root to each leaf. `starts` are their roots."""

    #: Each unbroken run of tokens as (its first token, its length, the column of that token's parent or -1).
    runs: tuple[tuple[int, int, int], ...]
    #: How many tokens of its path the batch's mask lets a token see, where that is not all.
    window: int | None

    @classmethod
    def of(cls, layout: Layout, window: int | None) -> "TreeSpans":
        edges = layout.starts.flatten().nonzero()[:, 0]
        sizes = edges.diff(append=torch.tensor([layout.size]))
        parents = layout.parent.flatten()[edges]
        columns = torch.where(parents < 0, -1, parents % layout.shape[1])
        runs = torch.stack([edges, sizes, columns], 1)[layout.real.flatten()[edges]].tolist()
        roots = tuple(layout.first_tokens.tolist())
        return cls(layout.shape, roots, tuple(layout.lengths), tuple(map(tuple, runs)), window)

    def owner(self) -> Tensor:
        return self.layout().owner

    def layout(self) -> Layout:
        return _tree_layout(self)

    def tokens(self, examples: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        paths = self.layout().tokens
        return np.stack([paths[example].numpy()[own] for example, own in zip(examples, offsets, strict=True)])


@lru_cache(maxsize=4)
def _tree_layout(spans: TreeSpans) -> Layout:
    rows, width = spans.shape
    parent = np.tile(np.arange(width) - 1, rows)
    real = np.zeros(rows * width, dtype=bool)
    for first, length, column in spans.runs:
        parent[first] = column
        real[first : first + length] = True
    with torch.inference_mode(False):  # It is kept, and a later pass may have a graph.
        paths = paths_of(torch.from_numpy(parent).view(rows, width), torch.from_numpy(real).view(rows, width))
        return layout_of_paths(paths, spans.shape)

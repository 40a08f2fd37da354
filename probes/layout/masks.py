"""Reading a tokens-by-tokens mask in any convention, a few queries at a time so that it is never copied whole."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from .layout import Layout

#: exp() of anything below this is 0 in every float type, whatever score it is added to.
BLOCKED = -1e3
#: The most cells that are looked at together. Counting them takes 8 bytes each.
_CELLS = 1 << 21


def query_slices(shape: torch.Size) -> Iterator[slice]:
    """Split the query axis of a [..., query, key] tensor into slices of at most `_CELLS` cells."""
    step = max(1, _CELLS * shape[-2] // shape.numel())
    return (slice(start, start + step) for start in range(0, shape[-2], step))


class SquareMask:
    """A mask, and its convention. Every query may see itself, so the diagonal tells which value means "attend"."""

    def __init__(self, mask: Tensor, layout: Layout) -> None:
        rows, width = layout.shape
        self.layout = layout
        has_rows = mask.ndim > 2 and len(mask) % rows == 0
        #: [rows or 1, heads, query, key]
        self.values = mask.detach().reshape(rows if has_rows else 1, -1, width, width)
        diagonals = self.values[:, 0].diagonal(dim1=1, dim2=2).cpu()
        diagonal = diagonals.expand(rows, width)[layout.real].double()
        self.kind: Literal["boolean", "zero-one", "additive"] = "boolean"
        self.inverted = bool(diagonal.mean() < 0.5)
        self.weak = False
        if mask.dtype == torch.bool:
            return
        lowest = float(self.values.min())
        highest = float(self.values.max())
        if not mask.is_floating_point() or (lowest >= 0 and highest == 1):
            self.kind = "zero-one"
            return
        self.kind = "additive"
        self.inverted = bool(diagonal.median() < BLOCKED)
        # A weak mask blocks with a single value, its minimum; a bias such as ALiBi has many.
        if BLOCKED <= lowest < 0:
            self.weak = all(((values == lowest) | (values == 0)).all() for _, values in self.slices())

    @property
    def convention(self) -> str:
        return f"inverted {self.kind}" if self.inverted else self.kind

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield (queries, their values as [rows, heads, query, key]), on the CPU."""
        shape = torch.Size((self.layout.shape[0], *self.values.shape[1:]))
        for queries in query_slices(shape):
            yield queries, self.values[:, :, queries].cpu().expand(shape[0], -1, -1, -1)

    def open_cells(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield (queries, the cells that the mask means to open to any head, as [rows, query, key])."""
        for queries, values in self.slices():
            if self.kind != "additive":
                cells = (values == 0) if self.inverted else (values != 0)
            elif self.weak:
                cells = values == 0
            else:
                cells = (values < BLOCKED) if self.inverted else (values >= BLOCKED)
            yield queries, cells.any(1)

    def marks_only_boundaries(self) -> bool:
        """Return whether it leaves each example whole or causal, with no window, bias or pattern of its own."""
        if self.kind == "additive":
            has_bias = any(((values != 0) & (values >= BLOCKED)).any() for _, values in self.slices())
            if has_bias:
                return False
        return any(self._is_inside_examples(causal=causal) for causal in (True, False))

    def _is_inside_examples(self, *, causal: bool) -> bool:
        for queries, cells in self.open_cells():
            own = self.layout.allowed(causal=False, queries=queries) & self.layout.real[:, queries, None]
            expected = self.layout.allowed(causal=causal, queries=queries)
            if (own & (cells != expected)).any():
                return False
        return True

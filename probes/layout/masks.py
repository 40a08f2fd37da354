"""Reading a tokens-by-tokens mask in any convention, a few queries at a time so that it is never copied whole."""

from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from .layout import Layout

#: exp() of anything below this is 0 in every float type, whatever score it is added to.
BLOCKED = -1e3
#: The most cells that are looked at together. Counting them takes 8 bytes each.
_CELLS = 1 << 21
#: Takes one example's tokens, and yields (the first query, the open cells as [heads, query, key]) among them.
OwnCells = Callable[[Tensor], Iterator[tuple[int, Tensor]]]


def query_slices(shape: torch.Size) -> Iterator[slice]:
    """Split the query axis of a [..., query, key] tensor into slices of at most `_CELLS` cells."""
    step = max(1, _CELLS * shape[-2] // shape.numel())
    return (slice(start, start + step) for start in range(0, shape[-2], step))


def stray_cut(layout: Layout, own_cells: OwnCells) -> tuple[int, int] | None:
    """Return the first boundary that a mask has inside an example, as (the example, the offset in it).

    Chunked attention has such cuts on purpose, but at even steps from the start of every example.
    """
    cuts = [_cuts(own_cells(tokens)) for tokens in layout.tokens]
    places = [(example, offset) for example, offsets in enumerate(cuts) for offset in offsets]
    if not places:
        return None
    chunk = min(offset for _, offset in places)
    is_chunked = len(places) > 1 and cuts == [list(range(chunk, length, chunk)) for length in layout.lengths]
    return None if is_chunked else places[0]


def _cuts(slices: Iterator[tuple[int, Tensor]]) -> list[int]:
    """Return the offsets in an example across which no cell is open, in either direction."""
    firsts = []
    lasts = []
    for _, cells in slices:
        seen = cells.any(0).byte()
        size = seen.shape[1]
        # A query that sees nothing is no boundary. It gets the first and the last key.
        firsts.append(seen.argmax(1))
        lasts.append(size - 1 - seen.flip(1).argmax(1))
    first_read_from_here = torch.cat(firsts).flip(0).cummin(0).values.flip(0)
    last_read_until_here = torch.cat(lasts).cummax(0).values
    offsets = torch.arange(1, size)
    return offsets[(first_read_from_here[1:] >= offsets) & (last_read_until_here[:-1] < offsets)].tolist()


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
            yield queries, self._is_open(values).any(1)

    def _is_open(self, values: Tensor) -> Tensor:
        if self.kind != "additive":
            return (values == 0) if self.inverted else (values != 0)
        if self.weak:
            return values == 0
        return (values < BLOCKED) if self.inverted else (values >= BLOCKED)

    def own_cells(self, tokens: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield (the first query, [heads, query, key]) over one example's own tokens."""
        rows, width = self.layout.shape
        values = self.values.expand(rows, -1, -1, -1)[int(tokens[0]) // width]
        columns = tokens % width
        for queries in query_slices(torch.Size((len(values), len(tokens), len(tokens)))):
            yield queries.start, self._is_open(values[:, columns[queries, None], columns].cpu())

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

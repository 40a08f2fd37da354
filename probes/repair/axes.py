"""Cutting one tensor into groups of examples, and joining the groups' tensors again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .groups import Groups

Shape = Sequence[int]
AxisKind = Literal["grid", "square", "flat", "pairs", "columns", "rows", "none", "mean", "sum"]
_WITHOUT_A_GRID: tuple[AxisKind, ...] = ("pairs", "columns", "rows", "none")


@dataclass(frozen=True)
class Axes:
    """Where a tensor has the batch's rows and tokens. One row may stand for all of them.

    grid     [rows, tokens, ...], on any two axes     columns  [tokens, ...], the same for every row
    square   [rows, heads, tokens, tokens]            rows     [rows, ...]
    flat     [rows × tokens, ...]                     none     neither
    pairs    [tokens, tokens], such as distances      mean, sum  a total over the tokens, such as a loss
    """

    kind: AxisKind
    rows: int = 0
    tokens: int = 0

    @property
    def is_total(self) -> bool:
        return self.kind in ("mean", "sum")

    def fits(self, shape: Shape, batch: tuple[int, int], *, shared_row: bool = True) -> bool:
        rows, width = batch
        if self.kind == "none" or self.is_total:
            return True
        if len(shape) <= max(self.rows, self.tokens):
            return False
        has_rows = shape[self.rows] == rows or (shared_row and shape[self.rows] == 1)
        if self.kind == "square":
            return has_rows and len(shape) == 4 and shape[2] == shape[3] == width
        if self.kind == "grid":
            return has_rows and shape[self.tokens] == width
        if self.kind == "pairs":
            return tuple(shape) == (width, width)
        return shape[0] == {"flat": rows * width, "columns": width, "rows": rows}[self.kind]


def guess(shapes: Sequence[Shape], batches: Sequence[tuple[int, int]]) -> Axes:
    """The most usual axes that fit a tensor's shape in each of these batches."""

    def fitting(axes: Axes, shared_row: bool) -> bool:
        return all(axes.fits(*pair, shared_row=shared_row) for pair in zip(shapes, batches, strict=True))

    by_token = [Axes("square"), *_grids(len(shapes[0])), Axes("flat")]
    ways = [*((axes, False) for axes in by_token), *((axes, True) for axes in by_token)]
    ways += [(Axes(kind), False) for kind in _WITHOUT_A_GRID]
    return next(axes for axes, shared_row in ways if fitting(axes, shared_row))


def _grids(count: int) -> Iterator[Axes]:
    return (Axes("grid", rows, tokens) for rows in range(count) for tokens in range(count) if rows != tokens)


def cut(tensor: Tensor, axes: Axes, groups: Groups) -> list[Tensor]:
    (rows, width) = groups.spans.shape
    shapes = groups.shapes
    if axes.kind == "none":
        return [tensor] * len(shapes)
    if axes.kind == "columns":
        return [tensor[:length] for _, length in shapes]
    if axes.kind == "pairs":
        return [tensor[:length, :length] for _, length in shapes]
    if axes.kind == "rows":
        return [tensor[tokens[:, 0].to(tensor.device) // width] for tokens in groups.tokens]
    if axes.kind == "square":
        return [
            _blocks(tensor.expand(rows, -1, -1, -1), *each) for each in zip(groups.tokens, groups.real, strict=True)
        ]
    entries = tensor
    if axes.kind == "grid":
        entries = tensor.movedim((axes.rows, axes.tokens), (0, 1))
        entries = entries.expand(rows, *entries.shape[1:]).flatten(0, 1)
    # One gather for all groups: the backward pass of each would fill a tensor of the whole batch's size.
    parts = entries.index_select(0, groups.forth.to(tensor.device)).split([count * length for count, length in shapes])
    if axes.kind == "grid":
        grids = (part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True))
        parts = tuple(grid.movedim((0, 1), (axes.rows, axes.tokens)) for grid in grids)
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]  # A module may write to its input.


def _blocks(square: Tensor, tokens: Tensor, real: Tensor) -> Tensor:
    """Each example's own cells. A padded key takes the top right cell, which a causal mask blocks."""
    width = square.shape[-1]
    tokens = tokens.to(square.device)
    real = real.to(square.device)
    rows = tokens[:, :1, None] // width
    columns = tokens % width
    queries = torch.where(real[:, None], columns[:, :, None], 0)
    keys = torch.where(real, columns, width - 1)[:, None]
    return square[rows, :, queries, keys].movedim(-1, 1).contiguous()


def join(parts: Sequence[Tensor], axes: Axes, groups: Groups) -> Tensor:
    """The tensor of the whole batch, with zeros at its padding."""
    first = parts[0]
    if axes.kind == "sum":
        return torch.stack(list(parts)).sum(0)
    if axes.kind == "mean" or (axes.kind == "none" and first.is_floating_point() and not first.ndim):
        shares = [part * (count / sum(groups.counts)) for part, count in zip(parts, groups.counts, strict=True)]
        return torch.stack(shares).sum(0)
    if axes.kind in ("none", "columns", "pairs"):
        return first
    if axes.kind == "rows":  # A pooled vector, which the model takes from a row's first example.
        return _picked(parts, groups.leaders)
    if axes.kind == "square":
        return _block_diagonal(parts, groups)
    if axes.kind == "flat":
        return _picked(parts, groups.back)
    grids = [part.movedim((axes.rows, axes.tokens), (0, 1)) for part in parts]
    entries = [
        grid.expand(len(each), *grid.shape[1:]).flatten(0, 1) for grid, each in zip(grids, groups.tokens, strict=True)
    ]
    whole = _picked(entries, groups.back).unflatten(0, groups.spans.shape)
    return whole.movedim((0, 1), (axes.rows, axes.tokens)).contiguous()


def _picked(parts: Sequence[Tensor], places: Tensor) -> Tensor:
    nothing = parts[0].new_zeros(1, *parts[0].shape[1:])
    return torch.cat([*parts, nothing]).index_select(0, places.to(nothing.device))


def _block_diagonal(parts: Sequence[Tensor], groups: Groups) -> Tensor:
    rows, width = groups.spans.shape
    whole = parts[0].new_zeros(rows, width, width, parts[0].shape[1])
    for part, tokens, real in zip(parts, groups.tokens, groups.real, strict=True):
        tokens = tokens.to(part.device)
        real = real.to(part.device)
        cells = part.movedim(1, -1) * (real[:, :, None] & real[:, None])[..., None]
        place = (tokens[:, :1, None] // width, tokens[:, :, None] % width, tokens[:, None] % width)
        whole.index_put_(place, cells, accumulate=True)
    return whole.movedim(-1, 1)

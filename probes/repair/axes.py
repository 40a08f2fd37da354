"""Cutting one tensor into groups of examples, and joining the groups' tensors again."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Literal

import torch
from torch import Tensor

from .groups import RowGroups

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
        """Return whether a tensor of this shape can have these axes, in a batch of [rows, width]."""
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


def guess_axes(shapes: Sequence[Shape], batches: Sequence[tuple[int, int]]) -> Axes:
    """Return the most usual axes that fit a tensor's shape in each of these batches."""

    def fits_all(axes: Axes, shared_row: bool) -> bool:
        pairs = zip(shapes, batches, strict=True)
        return all(axes.fits(shape, batch, shared_row=shared_row) for shape, batch in pairs)

    grids = [Axes("grid", rows, tokens) for rows, tokens in permutations(range(len(shapes[0])), 2)]
    for shared_row in (False, True):
        for axes in (Axes("square"), *grids, Axes("flat")):
            if fits_all(axes, shared_row):
                return axes
    return next(Axes(kind) for kind in _WITHOUT_A_GRID if fits_all(Axes(kind), shared_row=False))


def cut(tensor: Tensor, axes: Axes, groups: RowGroups) -> list[Tensor]:
    """Return each group's part of a tensor of the whole batch."""
    rows, width = groups.spans.shape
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
        square = tensor.expand(rows, -1, -1, -1)
        return [_blocks(square, tokens, real) for tokens, real in zip(groups.tokens, groups.real, strict=True)]
    entries = tensor
    if axes.kind == "grid":
        entries = _flattened(tensor, axes, rows)
    # One gather for all groups: the backward pass of each would fill a tensor of the whole batch's size.
    gathered = entries.index_select(0, groups.gather_index.to(tensor.device))
    parts = gathered.split([count * length for count, length in shapes])
    if axes.kind == "grid":
        parts = tuple(_unflattened(part, axes, shape) for part, shape in zip(parts, shapes, strict=True))
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]  # A module may write to its input.


def _flattened(tensor: Tensor, axes: Axes, rows: int) -> Tensor:
    """Turn a grid into [rows × tokens, ...]. Its one row may stand for all."""
    grid = tensor.movedim((axes.rows, axes.tokens), (0, 1))
    return grid.expand(rows, *grid.shape[1:]).flatten(0, 1)


def _unflattened(entries: Tensor, axes: Axes, shape: tuple[int, int]) -> Tensor:
    return entries.unflatten(0, shape).movedim((0, 1), (axes.rows, axes.tokens))


def _blocks(square: Tensor, tokens: Tensor, real: Tensor) -> Tensor:
    """Return each example's own cells. A padded key takes the top right cell, which a causal mask blocks."""
    width = square.shape[-1]
    tokens = tokens.to(square.device)
    real = real.to(square.device)
    rows = tokens[:, :1, None] // width
    columns = tokens % width
    queries = torch.where(real[:, None], columns[:, :, None], 0)
    keys = torch.where(real, columns, width - 1)[:, None]
    return square[rows, :, queries, keys].movedim(-1, 1).contiguous()


def join(parts: Sequence[Tensor], axes: Axes, groups: RowGroups) -> Tensor:
    """Return the tensor of the whole batch, with zeros at its padding."""
    first = parts[0]
    if axes.kind == "sum":
        return torch.stack(list(parts)).sum(0)
    if axes.kind == "mean" or (axes.kind == "none" and first.is_floating_point() and not first.ndim):
        shares = [part * (count / sum(groups.counts)) for part, count in zip(parts, groups.counts, strict=True)]
        return torch.stack(shares).sum(0)
    if axes.kind in ("none", "columns", "pairs"):
        return first
    if axes.kind == "rows":  # A pooled vector, which the model takes from a row's first example.
        return _picked(parts, groups.first_examples)
    if axes.kind == "square":
        return _block_diagonal(parts, groups)
    if axes.kind == "flat":
        return _picked(parts, groups.scatter_index)
    entries = [_flattened(part, axes, rows) for part, (rows, _) in zip(parts, groups.shapes, strict=True)]
    whole = _picked(entries, groups.scatter_index)
    return _unflattened(whole, axes, groups.spans.shape).contiguous()


def _picked(parts: Sequence[Tensor], index: Tensor) -> Tensor:
    """Index the parts, laid end to end. The index after the last gives zeros."""
    zeros = parts[0].new_zeros(1, *parts[0].shape[1:])
    return torch.cat([*parts, zeros]).index_select(0, index.to(zeros.device))


def _block_diagonal(parts: Sequence[Tensor], groups: RowGroups) -> Tensor:
    rows, width = groups.spans.shape
    whole = parts[0].new_zeros(rows, width, width, parts[0].shape[1])
    places = torch.arange(len(groups.gather_index), device=groups.gather_index.device)
    is_kept = (groups.scatter_index[groups.gather_index] == places).split([tokens.numel() for tokens in groups.tokens])
    for part, tokens, real, kept in zip(parts, groups.tokens, groups.real, is_kept, strict=True):
        tokens = tokens.to(part.device)
        real = real.to(part.device)
        queries = kept.view_as(real).to(part.device)
        cells = part.movedim(1, -1) * (queries[:, :, None] & real[:, None])[..., None]
        place = (tokens[:, :1, None] // width, tokens[:, :, None] % width, tokens[:, None] % width)
        whole.index_put_(place, cells, accumulate=True)
    return whole.movedim(-1, 1)

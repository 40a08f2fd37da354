"""What a batch's own positions and mask say of a tree: whether it looks like one, and whether all paths are alike."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .block_masks import BlockMaskReader, block_masks_in
from .layout import Layout
from .masks import SquareMask, stray_cut
from .paths import Paths
from .pytrees import tensors_in
from .roles import role
from .tree import layout_of_paths, paths_of

#: With no mask to agree, positions mark a tree only if so many tokens are shared. Fewer may be a miscount.
_LEAST_SHARED = 3
AnyMask = SquareMask | BlockMaskReader


def first_mask_in(batch: Mapping[str, Any], layout: Layout) -> AnyMask | None:
    """Return the batch's first mask of every token by every token, if it has one."""
    masks: list[AnyMask] = []
    for key, value in batch.items():
        masks += [BlockMaskReader(mask, layout) for mask in block_masks_in(value, layout)]
        tensors = tensors_in(value).values()
        masks += [SquareMask(tensor, layout) for tensor in tensors if role(key, tensor, layout) == "square-mask"]
    return next(iter(masks), None)


def suggested_paths(layout: Layout, positions: Tensor | None, mask: AnyMask | None) -> Paths | None:
    """Return the tree that the marks describe, if they describe one. `layout` is the flat one that was claimed."""
    by_positions = None if positions is None else _parents_by_depth(positions, layout)
    if mask is None:
        parent = by_positions
    else:
        parent = parents_by_mask(mask, layout)
        if positions is not None and _are_depths(positions, parent, layout):
            by_positions = parent  # Depths alone give the parents only where each branch stands in one piece.
        agrees = by_positions is not None and torch.equal(by_positions[layout.real], parent[layout.real])
        if positions is not None and not agrees and not bool((positions.diff() == 1).all()):
            parent = by_positions  # The positions may be a tree's under a mask that is none.
            mask = None
    if parent is None or (mask is None and positions is not None and not _fall_to_a_fork(positions)):
        return None
    real = _with_ancestors(layout.real, parent)
    paths = paths_of(parent, real)
    tree = layout_of_paths(paths, layout.shape)
    if not tree.is_tree:
        return None
    shared = int(tree.offset[tree.paths_through > 1].max()) + 1
    is_described = mask is not None and all(
        not (cells & ~tree.allowed(queries=queries) & tree.real[:, queries, None]).any()
        for queries, cells in mask.open_cells()
    )
    has_both = is_described and by_positions is not None and torch.equal(by_positions[real], parent[real])
    return paths if has_both or (shared >= _LEAST_SHARED and (is_described or mask is None)) else None


def _fall_to_a_fork(positions: Tensor) -> bool:
    """Return whether some position falls, and not to the lowest. Those that only repeat may have been rounded."""
    return bool(((positions.diff() < 0) & (positions[:, 1:] > positions.min())).any())


def _are_depths(positions: Tensor, parent: Tensor, layout: Layout) -> bool:
    """Return whether each token that has a parent stands one position after it, and each other at 0."""
    expected = torch.where(parent >= 0, positions.gather(1, parent.clamp(min=0)) + 1, 0)
    return torch.equal(positions[layout.real], expected[layout.real])


def _with_ancestors(real: Tensor, parent: Tensor) -> Tensor:
    """Add the tokens that were called padding, and that an example hangs from."""
    rows = real.tolist()
    for row, parents in zip(rows, parent.tolist(), strict=True):
        for column in reversed(range(len(row))):
            if row[column] and parents[column] >= 0:
                row[parents[column]] = True
    return torch.tensor(rows)


def _parents_by_depth(positions: Tensor, layout: Layout) -> Tensor:
    """Return the last earlier column of each token whose position is one lower, or -1."""
    rows = []
    for row in positions.tolist():
        latest: dict[int, int] = {}
        parents = []
        for column, depth in enumerate(row):
            parents.append(latest.get(depth - 1, -1))
            latest[depth] = column
        rows.append(parents)
    return torch.tensor(rows)


def parents_by_mask(mask: AnyMask, layout: Layout) -> Tensor:
    """Return the last earlier column that each token may see, or -1."""
    columns = torch.arange(layout.shape[1])
    parts = []
    for queries, cells in mask.open_cells():
        earlier = cells & (columns < columns[queries, None])
        parts.append(torch.where(earlier, columns.int(), -1).amax(-1))
    return torch.cat(parts, 1).long()


def hidden_ancestor(mask: AnyMask, layout: Layout) -> tuple[int, int] | None:
    """Return a (token, ancestor) that the mask closes, though it is open that far back elsewhere.

    A window closes every cell from some distance on, and chunks close the same cells on every path. Neither counts.
    """
    if _is_alike_on_all_paths(mask, layout):
        return None
    reach = max(int((cells.any(0) * distance).max()) for _, distance, cells in _cells_by_path(mask, layout))
    for (queries, keys), distance, cells in _cells_by_path(mask, layout):
        closed = (~cells.any(0) & (distance >= 0) & (distance <= reach)).nonzero()
        if len(closed):
            return int(queries[closed[0, 0]]), int(keys[closed[0, 1]])
    return None


def _cells_by_path(mask: AnyMask, layout: Layout) -> Iterator[tuple[tuple[Tensor, Tensor], Tensor, Tensor]]:
    """Yield some of a path's queries and its keys, how far back on the path each key is, and which cells are open."""
    for tokens in layout.tokens:
        for first, cells in mask.own_cells(tokens):
            depths = torch.arange(first, first + cells.shape[1])
            yield (tokens[depths], tokens), depths[:, None] - torch.arange(len(tokens)), cells


def _is_alike_on_all_paths(mask: AnyMask, layout: Layout) -> bool:
    """Return whether each token sees as many ancestors as every other of its depth, and no path is cut in two."""
    seen = torch.full((max(layout.lengths),), -1)
    for tokens in layout.tokens:
        counts = torch.cat([cells.any(0).tril(first).sum(1) for first, cells in mask.own_cells(tokens)])
        known = seen[: len(tokens)]
        if ((known >= 0) & (known != counts)).any():
            return False
        seen[: len(tokens)] = counts
    return stray_cut(layout, mask.own_cells) is None


def by_depth(mask: SquareMask, layout: Layout) -> Tensor:
    """Return the mask's values with each ancestor's cell as it is at that distance where no fork lies between.

    That opens a hidden prefix, and makes a window or a bias count along the path, and not in columns.
    """
    rows, width = layout.shape
    values = mask.values.expand(rows, -1, -1, -1)
    opened = values[..., 0, 0][0]
    # The token that is furthest into an unbroken stretch shows the cells for the most distances.
    columns = torch.arange(width).expand(rows, width)
    run = (columns - (columns * layout.starts).cummax(1).values) * layout.real
    row, column = layout.place(int(run.argmax()))
    known = values[row, :, column, column - int(run.max()) : column + 1].flip(-1)
    distances = torch.arange(max(layout.lengths), device=values.device)
    table = known[:, distances.clamp(max=known.shape[1] - 1)]
    if mask.kind == "additive" and known.shape[1] > 1 and not mask.inverted:
        slope = (known[:, 1] - opened)[:, None]
        is_a_slope = (slope != 0) & (slope > -1) & (table[:, -1:] > -1e3)
        table = torch.where(is_a_slope, table + slope * (distances - known.shape[1] + 1).clamp(min=0), table)
    depth = layout.offset.to(values.device)
    along_path = table[:, (depth[:, :, None] - depth[:, None]).clamp(min=0)].movedim(0, 1)
    tokens = torch.arange(layout.size).view(layout.shape)
    is_ancestor = layout.may_read(tokens, tokens, causal=True, device=values.device)[:, None]
    return torch.where(is_ancestor, along_path, values)


def counts_columns(mask: SquareMask, layout: Layout) -> bool:
    """Return whether the mask hides an ancestor, or gives one another bias than it has on an unbroken stretch."""
    if hidden_ancestor(mask, layout) is not None:
        return True
    if mask.kind != "additive" or mask.weak or not _is_alike_on_all_paths(mask, layout):
        return False
    given = mask.values.expand(layout.shape[0], -1, -1, -1).clamp(min=-1e3)
    even = by_depth(mask, layout).clamp(min=-1e3)
    is_open = (given > -1e3) & (even > -1e3)
    return not torch.allclose(given[is_open], even[is_open], rtol=1e-2, atol=1e-4)

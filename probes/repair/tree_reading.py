"""Reading a prefix tree from a batch's mask. Its positions alone would pass for a flat pack's."""

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, RepairError
from ..layout.layout import Layout
from ..layout.tree import layout_of_paths, paths_of
from .spans import TreeSpans

_TREE_MARKS = "Pass depths as position_ids, and a 4D attention_mask that lets each token see just its ancestors"


def read_tree(cells: Tensor, real: np.ndarray, positions: np.ndarray | None) -> TreeSpans | None:
    """Return the tree in which each token's parent is the last earlier one that it sees. None if that has no fork.

    `cells` are [rows, heads, query, key] Booleans, and `positions` are [axes, rows × columns].
    """
    is_real = torch.from_numpy(real).to(cells.device)
    columns = torch.arange(real.shape[1], dtype=torch.int32, device=cells.device)
    earlier = cells[:, 0].tril(-1) & is_real[:, None]
    parent = torch.where(earlier, columns, -1).amax(-1).cpu()
    try:
        layout = layout_of_paths(paths_of(parent, torch.from_numpy(real)), real.shape)
    except InputError as error:
        raise RepairError(f"attention_mask describes a tree that is too large to repair. {error}") from error
    if not layout.is_tree:
        return None

    tokens = torch.arange(layout.size).view(layout.shape)
    ancestors = layout.may_read(tokens, tokens, causal=True, device=cells.device)
    depth = layout.offset.to(cells.device, torch.int32)
    distance = depth[:, :, None] - depth[:, None]
    window = int((distance * (cells[:, 0] & ancestors)).max()) + 1
    if ((cells != (ancestors & (distance < window))[:, None]) & is_real[:, None, :, None]).any():
        return None
    if positions is not None and not _count_along_paths(positions, layout):
        raise RepairError(f"attention_mask describes a prefix tree, and position_ids disagree with it. {_TREE_MARKS}.")
    return TreeSpans.of(layout, window if window < max(layout.lengths) else None)


def _count_along_paths(positions: np.ndarray, layout: Layout) -> bool:
    """Return whether each token's position is one past its parent's. Those that only count the columns say nothing."""
    parent = layout.parent.flatten().numpy()
    children = np.flatnonzero(parent >= 0)
    steps = positions[:, children] - positions[:, parent[children]]
    return bool((steps == 1).all() or (steps == children - parent[children]).all())


def refuse_a_tree_of_positions(positions: np.ndarray, real: np.ndarray, parted: np.ndarray) -> None:
    """Raise if a position falls back into the example before it, as a branch's does, and no other mark parts the two.

        positions   0 1 2 3 2 3      The second 2 may hang from the 1.

    `parted` is True at each token that starts an example by some other mark.
    """
    tokens = np.flatnonzero(real)
    depths = positions[tokens]
    is_parted = parted.ravel()[tokens]
    root = 0.0
    for place in np.flatnonzero(is_parted | (np.diff(depths, prepend=0) < 0)):
        if not is_parted[place] and depths[place] > root:
            row, column = divmod(int(tokens[place]), real.shape[1])
            raise RepairError(
                f"At row {row}, token {column}, position_ids fall back to {depths[place]:g}, as in a prefix tree. "
                f"Read as a new example, that branch would lose its prefix. {_TREE_MARKS}. If the examples share "
                "nothing, start each one's positions at the same number."
            )
        root = depths[place]

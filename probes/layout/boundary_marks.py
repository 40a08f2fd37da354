"""Reading where examples start from a packer's marks: positions, offsets and example numbers.

The repair, the data formats and the trainer check all read marks here. It must import without torch.
"""

from collections.abc import Iterable

import numpy as np


def example_starts(
    real: np.ndarray,
    *,
    positions: Iterable[np.ndarray] = (),
    offsets: Iterable[np.ndarray] = (),
    numbers: Iterable[np.ndarray] = (),
) -> np.ndarray:
    """Return True at each token that starts an example: the first of a row, and wherever any mark says so.

    These all mark examples of 3, 1 and 2 tokens:

        positions   0 1 2 0 0 1
        offsets     0 3 4 6
        numbers     1 1 1 2 3 3

    Positions that skip or repeat mark nothing. So `0 1 2 2 2 3 4` is one example, as it is with an image inside.

    Args:
        real: [rows, columns] Booleans, False at padding. Marks at padding are not read.
        positions: each is [columns], [rows, columns], or [axes, rows, columns] as under M-RoPE.
        offsets: each counts through the flattened batch, with its padding or without.
        numbers: each is [rows, columns], as `seq_idx` or a mask of example numbers is.
    """
    tokens = np.flatnonzero(real)
    is_start = np.diff(tokens // max(real.shape[1], 1), prepend=-1) != 0
    for mark in positions:
        is_start[1:] |= _restarts(position_axes(mark, real.shape)[:, tokens])
    for mark in offsets:
        is_start |= _at_offsets(mark, tokens)
    for mark in numbers:
        is_start[1:] |= np.diff(mark.ravel()[tokens]) != 0
    starts = np.zeros(real.shape, dtype=bool)
    starts.flat[tokens] = is_start
    return starts


def position_axes(positions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the positions of a batch of this shape as [axes, rows × columns]."""
    per_row = np.broadcast_to(positions, (*positions.shape[:-2], *shape))
    return per_row.reshape(int(np.prod(positions.shape[:-2])), shape[0] * shape[1])


def _restarts(axes: np.ndarray) -> np.ndarray:
    """Return, for each token after the first, whether its position falls or stays at the lowest.

    An image's tokens fall back on some of several axes, so there all must be at the lowest.
    """
    if not axes.size:
        return np.zeros(0, dtype=bool)
    is_lowest = (axes[:, 1:] == axes.min()).all(0)
    if len(axes) > 1:
        return is_lowest
    return is_lowest | (np.diff(axes[0]) < 0)


def _at_offsets(offsets: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Return, for each real token, whether it is the first at or after an offset."""
    skips_padding = offsets.max(initial=0) == len(tokens)
    places = offsets if skips_padding else np.searchsorted(tokens, offsets)
    return np.isin(np.arange(len(tokens)), places)

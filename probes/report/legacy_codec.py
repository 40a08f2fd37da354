"""Decoding the per-head maps of earlier records, which were stored under the codec `predicted-1`.

A cell's level was predicted as a weighted sum of its neighbours: in its own map, in the heads before it, and in the
same head under similar modes. Such a record holds the weights and the errors. Saved records depend on every
constant here.
"""

import base64
import zlib
from collections.abc import Sequence
from itertools import product
from math import ceil

import numpy as np

CODEC = "predicted-1"
#: A cell is 0, a level from 1 to _LEVELS, or _CROSSED plus that.
_LEVELS = 51
_CROSSED = 64
#: The furthest that a prediction looks back along any axis.
_REACH = 2
#: Weights are whole numbers of 1 / _UNIT.
_UNIT = 64
#: Heads share their weights until they have about this many cells.
_GROUP_CELLS = 2000
#: Steps back along (query, key): the cell itself, and the three that touch it from above and the left.
_CORNER = [(0, 0), (0, 1), (1, 0), (1, 1)]


def decode(parts: dict[str, str], shape: Sequence[int], similar: Sequence[np.ndarray]) -> np.ndarray:
    """Return the [head, query, key] cells. `similar` are the maps of the results that the record names."""
    # 0 for exactly zero, 1 for allowed and 2 for forbidden, stored as the change from the head before.
    kinds = np.bitwise_xor.accumulate(_unpack(parts["kinds"], "u1").reshape(shape))
    present = kinds > 0

    # All that a prediction may read: the levels so far, where cells are not 0, and the similar maps' levels.
    similar_levels = [cells % _CROSSED * present for cells in similar]
    planes = np.stack([np.zeros_like(kinds), present, *similar_levels]).astype(np.uint8)
    planes = np.pad(planes, [(0, 0), (_REACH, 0), (_REACH, 0), (_REACH, 0)])
    values = planes.reshape(-1)
    offsets = np.array(_steps_back(len(planes))) @ np.array(planes.strides)

    heads, queries, keys = np.nonzero(present)
    places = np.ravel_multi_index((heads + _REACH, queries + _REACH, keys + _REACH), planes.shape[1:])
    groups = heads // ceil(_GROUP_CELLS * len(present) / max(len(heads), 1))
    weights = _unpack(parts["weights"], "<i2").reshape(len(offsets), -1).T
    errors = _unpack(parts["errors"], "i1")

    # A cell depends only on cells of earlier diagonals, so a whole diagonal is restored at once.
    diagonals = heads + queries + keys
    order = np.argsort(diagonals, kind="stable")
    for diagonal in np.split(order, np.flatnonzero(np.diff(diagonals[order])) + 1):
        neighbours = values.take(places[diagonal, None] - offsets)
        total = np.einsum("ci,ci->c", neighbours, weights[groups[diagonal]], dtype=np.int32)
        predicted = ((total + _UNIT // 2) // _UNIT).clip(1, _LEVELS)
        values[places[diagonal]] = predicted + errors[diagonal]

    cells = np.where(kinds == 2, _CROSSED, 0).astype(np.uint8)
    cells[present] += values[places]
    return cells


def _steps_back(planes: int) -> list[tuple[int, int, int, int]]:
    """Return where each neighbour is, as steps back along (plane, head, query, key), in the order of the weights."""
    steps = [(0, 0, query, key) for query, key in product(range(_REACH + 1), repeat=2) if query or key]
    for head in range(1, _REACH + 1):
        steps += [(0, head, query, key) for query, key in _CORNER]
    steps += [(-1, 0, query, key) for query, key in _CORNER[:3]]
    for plane in range(2, planes):
        steps += [(-plane, 0, query, key) for query, key in _CORNER]
    return steps


def _unpack(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b85decode(text)), dtype)

"""Lossless compression for the [head, query, key] maps, which are most of a record.

zlib needs 6.5 bits a cell for a real model's attention; this needs about 4. A cell's level is predicted as a
weighted sum of its neighbours: in its own map, in the heads before it, and in the same head under similar modes.
What is stored is the weights and the errors. Predictions are made in integers, so they agree on every machine.
"""

import base64
import zlib
from collections.abc import Sequence
from itertools import product
from math import ceil

import numpy as np

from ..diagnosis.explain.maps import CROSSED, LEVELS

# Stored records depend on each of these four. A change needs a new `storage.CODEC`.
#: The furthest that a prediction looks back along any axis.
_REACH = 2
#: Weights are whole numbers of 1 / _UNIT.
_UNIT = 64
#: Heads share their weights until they have about this many cells, so that the weights cost little.
_GROUP_CELLS = 2000
#: Steps back along (head, query, key): the cell itself, and the three that touch it from above and the left.
_CORNER = [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1)]


class _Grid:
    """All that a prediction may read, in one flat array: the levels, where cells are not 0, and the similar maps."""

    def __init__(self, present: np.ndarray, levels: np.ndarray, similar: Sequence[np.ndarray]) -> None:
        planes = np.stack([levels, present, *(cells % CROSSED * present for cells in similar)]).astype(np.uint8)
        planes = np.pad(planes, [(0, 0)] + [(_REACH, 0)] * 3)
        self.values = planes.reshape(-1)
        steps = [(0, 0, *step) for step in product(range(_REACH + 1), repeat=2) if any(step)]
        steps += [(0, head, query, key) for head in range(1, _REACH + 1) for _, query, key in _CORNER]
        steps += [(-1, *step) for step in _CORNER[:3]]
        steps += [(-plane, *step) for plane in range(2, len(planes)) for step in _CORNER]
        self.offsets = np.array(steps) @ np.array(planes.strides)

        heads, queries, keys = np.nonzero(present)
        #: For each cell that is not 0: its place in `values`, and which weights predict it.
        self.places = np.ravel_multi_index((heads + _REACH, queries + _REACH, keys + _REACH), planes.shape[1:])
        self.groups = heads // ceil(_GROUP_CELLS * len(present) / max(len(heads), 1))
        #: A cell depends only on cells of earlier waves, so a whole wave can be restored at once.
        self.waves = heads + queries + keys

    def neighbours(self, cells: np.ndarray) -> np.ndarray:
        return self.values.take(self.places[cells, None] - self.offsets)


def _predict(neighbours: np.ndarray, weights: np.ndarray) -> np.ndarray:
    total = np.einsum("...i,...i->...", neighbours, weights, dtype=np.int32)
    return ((total + _UNIT // 2) // _UNIT).clip(1, LEVELS)


def _fit(neighbours: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Least squares, with a ridge for neighbours that are alike."""
    given = neighbours.astype(float)
    weights = np.linalg.solve(given.T @ given + np.eye(given.shape[1]), given.T @ levels)
    return (weights * _UNIT).round().clip(-(2**15), 2**15 - 1).astype("<i2")


def _batches(labels: np.ndarray) -> list[np.ndarray]:
    """The indices that share each label, in the order of the labels."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def _to_text(values: np.ndarray, strategy: int = zlib.Z_DEFAULT_STRATEGY) -> str:
    packer = zlib.compressobj(strategy=strategy)
    return base64.b85encode(packer.compress(values.tobytes()) + packer.flush()).decode()


def _from_text(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b85decode(text)), dtype)


def compress(cells: np.ndarray, similar: Sequence[np.ndarray]) -> dict[str, str]:
    """`similar` are maps of the same shape, which `decompress` must be given again."""
    grid = _Grid(cells > 0, cells % CROSSED, similar)
    weights = np.zeros((grid.groups.max(initial=0) + 1, len(grid.offsets)), "<i2")
    errors = np.zeros(len(grid.places), np.int8)
    for batch in _batches(grid.groups) if cells.any() else ():
        neighbours = grid.neighbours(batch)
        levels = grid.values[grid.places[batch]]
        group = grid.groups[batch[0]]
        weights[group] = _fit(neighbours, levels)
        errors[batch] = levels - _predict(neighbours, weights[group])
    kinds = (cells > 0).astype(np.uint8) + (cells > CROSSED)  # 0 for exactly zero, 1 allowed, 2 forbidden.
    return {
        "kinds": _to_text(kinds ^ np.concatenate([np.zeros_like(kinds[:1]), kinds[:-1]])),
        "weights": _to_text(weights.T),
        "errors": _to_text(errors, zlib.Z_RLE),  # They are noise, in which a search for repeats only wastes bits.
    }


def decompress(parts: dict[str, str], shape: Sequence[int], similar: Sequence[np.ndarray]) -> np.ndarray:
    kinds = np.bitwise_xor.accumulate(_from_text(parts["kinds"], "u1").reshape(shape))
    grid = _Grid(kinds > 0, np.zeros_like(kinds), similar)
    weights = _from_text(parts["weights"], "<i2").reshape(len(grid.offsets), -1).T
    errors = _from_text(parts["errors"], "i1")
    for wave in _batches(grid.waves):
        grid.values[grid.places[wave]] = _predict(grid.neighbours(wave), weights[grid.groups[wave]]) + errors[wave]
    cells = np.where(kinds == 2, CROSSED, 0).astype(np.uint8)
    cells[kinds > 0] += grid.values[grid.places]
    return cells

"""Token-by-token maps, shrunk so that a single leaking cell survives, and packed for JSON.

A cell is one byte: 0 for exactly zero, 1 to LEVELS for an allowed weight, and CROSSED plus that for a
forbidden one. Levels are logarithmic, and shrinking takes the maximum, so forbidden weight always wins.
This file needs no torch, so that a record opens quickly.
"""

import base64
import zlib
from typing import Any

import numpy as np

LEVELS = 51
CROSSED = 64
#: Level LEVELS is a weight of 1; each level below is a factor of 10 ** (1 / PER_DECADE) less.
PER_DECADE = 10


def to_json(cells: np.ndarray, step: int) -> dict[str, Any]:
    data = base64.b64encode(zlib.compress(np.ascontiguousarray(cells).tobytes())).decode()
    return {"shape": list(cells.shape), "step": step, "data": data}


def from_json(stored: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(stored["data"])), np.uint8).reshape(stored["shape"])

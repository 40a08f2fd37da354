"""Token-by-token maps, shrunk so that a single leaking cell survives, and packed for JSON.

A cell is one byte: 0 for exactly zero, 1 to LEVELS for an allowed weight, and CROSSED plus that for a
forbidden one. Levels are logarithmic, and shrinking takes the maximum, so forbidden weight always wins.
"""

import base64
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

LEVELS, CROSSED = 51, 64
#: Level LEVELS is a weight of 1; each level below is a factor of 10 ** (1 / PER_DECADE) less.
PER_DECADE = 10


def encode(allowed: Tensor, forbidden: Tensor) -> np.ndarray:
    def level(weight: Tensor) -> Tensor:
        return (weight.log10() * PER_DECADE + LEVELS).round().clamp(1, LEVELS) * (weight > 0)

    return torch.where(forbidden > 0, level(forbidden) + CROSSED, level(allowed)).to(torch.uint8).numpy()


def pool_into(target: Tensor, values: Tensor, queries: Tensor, keys: Tensor, step: int) -> None:
    """Max-pool [..., query, key] values into `target`, whose cells span `step` tokens."""
    across = values.new_zeros(*values.shape[:-1], target.shape[-1])
    across.scatter_reduce_(-1, (keys // step).expand_as(values), values, "amax")
    target.scatter_reduce_(-2, (queries // step)[:, None].expand_as(across), across, "amax")


def to_json(cells: np.ndarray, step: int) -> dict[str, Any]:
    data = base64.b64encode(zlib.compress(np.ascontiguousarray(cells).tobytes())).decode()
    return {"shape": list(cells.shape), "step": step, "data": data}


def from_json(stored: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(stored["data"])), np.uint8).reshape(stored["shape"])

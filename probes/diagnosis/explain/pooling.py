"""Turning attention weights into the cells of a map."""

import numpy as np
import torch
from torch import Tensor

from .maps import CROSSED, LEVELS, PER_DECADE


def encode(allowed: Tensor, forbidden: Tensor) -> np.ndarray:
    def level(weight: Tensor) -> Tensor:
        return (weight.log10() * PER_DECADE + LEVELS).round().clamp(1, LEVELS) * (weight > 0)

    return torch.where(forbidden > 0, level(forbidden) + CROSSED, level(allowed)).to(torch.uint8).numpy()


def pool_into(target: Tensor, values: Tensor, queries: Tensor, keys: Tensor, step: int) -> None:
    """Max-pool [..., query, key] values into `target`, whose cells span `step` tokens."""
    # Queries first: a slice of them spans few cells, which leaves little to scatter along the keys.
    cells, counts = (queries // step).unique_consecutive(return_counts=True)
    down = torch.stack([part.amax(-2) for part in values.split(counts.tolist(), -2)], -2)
    rows = target.index_select(-2, cells).scatter_reduce_(-1, (keys // step).expand_as(down), down, "amax")
    target.index_copy_(-2, cells, rows)

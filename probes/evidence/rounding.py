"""How far rounding alone moves this model's outputs."""

import torch
from torch import Tensor

from ..models.subject import Subject
from ..packing.modes import Batch

#: A difference of up to CLEAN floors is rounding; above DIFFERENT it is real; between, there is no answer.
CLEAN = 8.0
DIFFERENT = 32.0
#: With a floor this high, a real difference would pass for rounding.
BLIND = 0.02


def change(output: Tensor, reference: Tensor) -> Tensor:
    """How far each token's vector moved, relative to its length. Exactly 0 where it is bit-identical."""
    parts = []
    for new, old in zip(output.split(256, -2), reference.split(256, -2), strict=True):
        new, old = new.detach().cpu().double(), old.detach().cpu().double()
        parts.append((new - old).norm(dim=-1) / torch.maximum(new.norm(dim=-1), old.norm(dim=-1)).clamp(min=1e-300))
    return torch.cat(parts, -1)


def rounding_floor(
    subject: Subject, batch: Batch, reference: Tensor, draws: range, *, wide: bool, at: Tensor | None = None
) -> float:
    """The largest change in any token's output when the embeddings move by one rounding step."""
    changes = [change(subject.run(batch, nudge=draw, wide=wide).output, reference) for draw in draws]
    return max(float((moved if at is None else moved[at]).nan_to_num(0).max()) for moved in changes)

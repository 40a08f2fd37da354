"""Making one padded batch, with an example in each row, out of batches of one example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .layout import Layout
from .modes import Batch
from .roles import IGNORED, role, token_key


def stacked(singles: Sequence[Batch], pad: int) -> Batch:
    """Offsets are left out, since a padded batch has none."""
    key = token_key(singles[0])
    sizes = [single[key].shape[1] for single in singles]
    longest = singles[sizes.index(max(sizes))]
    layout, batch = Layout.single(max(sizes)), dict[str, Any]()
    for name, value in longest.items():
        kind = role(name, value, layout)
        if kind in ("offsets", "longest", "lengths", "switch") or name == "seq_idx":
            continue
        if kind == "square-mask" and name == "attention_mask":
            batch[name] = (torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]).long().to(value.device)
        elif kind == "square-mask":  # Padding comes last, so the longest example's mask serves a causal model.
            batch[name] = value if value.ndim == 2 else torch.cat([value] * len(singles))
        elif isinstance(value, Tensor) and value.ndim:
            values = [single[name] for single in singles]
            batch[name] = torch.cat([_widened(name, each, value, kind, pad if name == key else 0) for each in values])
        else:
            batch[name] = value
    return batch


def _widened(name: str, value: Tensor, longest: Tensor, kind: str | None, pad: int) -> Tensor:
    if value.ndim < 2 or value.shape[1] == longest.shape[1]:
        return value
    holds_targets = not value.is_floating_point() and ("label" in name or "target" in name) and "mask" not in name
    fill = torch.full_like(longest[:, value.shape[1] :], IGNORED if holds_targets else pad)
    return torch.cat([value, longest[:, value.shape[1] :] if kind == "positions" else fill], 1)

"""Making one padded batch, with an example in each row, out of batches of one example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .layout import Layout
from .modes import Batch
from .roles import IGNORED, holds_targets, role, token_key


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
            fill = pad if name == key else 0
            if holds_targets(name) and not value.is_floating_point():
                fill = _ignored(name, singles, key)
            batch[name] = torch.cat([_widened(single[name], value, kind, fill) for single in singles])
        else:
            batch[name] = value
    return batch


def _ignored(name: str, singles: Sequence[Batch], key: str) -> int:
    """What these targets hold where they name no token: -100, or whatever else this model ignores."""
    others = []
    for single in singles:
        targets, ids = single[name], single[key]
        if targets.shape == ids.shape:
            others += targets[(targets != ids) & (targets != ids.roll(-1, 1))].tolist()
    return min(others) if others and (min(others) < 0 or len(set(others)) == 1) else IGNORED


def _widened(value: Tensor, longest: Tensor, kind: str | None, fill: int) -> Tensor:
    if value.ndim < 2 or value.shape[1] == longest.shape[1]:
        return value
    rest = longest[:, value.shape[1] :]
    return torch.cat([value, rest if kind == "positions" else torch.full_like(rest, fill)], 1)

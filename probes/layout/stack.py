"""Making one padded batch, with an example in each row, out of batches of one example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad as padded

from .layout import Layout
from .media.encoder_source import has_decoder, is_the_decoders, source_key, source_shape
from .media.placeholders import groups_of, items_of
from .modes import Batch
from .roles import IGNORED, holds_targets, role, token_key


def stacked(singles: Sequence[Batch], pad: int) -> Batch:
    """Offsets are left out, since a padded batch has none."""
    key = token_key(singles[0])
    sizes = [single[key].shape[1] for single in singles]
    longest = singles[sizes.index(max(sizes))]
    layout = Layout.single(max(sizes))
    media = joined_media(singles)
    batch = media | (_sources(singles, pad) if has_decoder(longest) else {})
    for name, value in longest.items():
        kind = role(name, value, layout)
        if name in batch or kind in ("offsets", "longest", "lengths", "switch") or name == "seq_idx":
            continue
        if isinstance(value, dict) and name == "attention_mask":  # One for each kind of layer.
            batch[name] = _real(sizes).to(longest[key].device)
        elif kind == "square-mask" and name == "attention_mask":
            batch[name] = _real(sizes).to(value.device)
        elif kind == "square-mask":  # Padding comes last, so the longest example's mask serves a causal model.
            batch[name] = value if value.ndim == 2 else torch.cat([value] * len(singles))
        elif kind == "positions" and getattr(value, "ndim", 0) == 3:  # M-RoPE puts its sections before the rows.
            rows = [_widened(single[name].movedim(0, 2), value.movedim(0, 2), kind, 0) for single in singles]
            batch[name] = torch.cat(rows).movedim(2, 0)
        elif isinstance(value, Tensor) and value.ndim:
            fill = pad if name == key else 0
            if holds_targets(name) and not value.is_floating_point():
                fill = IGNORED if has_decoder(longest) else _ignored(name, singles, key)
            batch[name] = torch.cat([_widened(_own(single, name, value), value, kind, fill) for single in singles])
        else:
            batch[name] = value
    if media and "token_type_ids" in batch and batch.get("attention_mask") is None:
        batch["attention_mask"] = _real(sizes).to(longest[key].device)  # Its type may let others see the padding.
    return batch


def _real(sizes: list[int]) -> Tensor:
    return (torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]).long()


def _own(single: Batch, name: str, like: Tensor) -> Tensor:
    """An example with no image may have no token types."""
    return like[:, :0] if "token_type" in name and name not in single else single[name]


def joined_media(singles: Sequence[Batch]) -> Batch:
    """Their images and clips one after another, padded with zeros to the largest, as processors pad them."""
    parts: dict[str, list[Any]] = {}
    axes: dict[str, int] = {}
    for single in singles:
        shape = tuple(single[token_key(single)].shape[:2])
        for medium, group in groups_of(single, shape).items():
            axes |= items_of(medium, group, shape).axes
            for name, value in group.items():
                parts.setdefault(name, []).append(value)

    def joined(name: str, each: list[Any]) -> Any:
        if isinstance(each[0], list):
            return sum(each, [])
        return torch.cat(each, axes[name]) if name in axes else _joined(each, 0)

    return {name: joined(name, each) for name, each in parts.items()}


def _joined(tensors: list[Tensor], fill: float) -> Tensor:
    largest = [max(sizes) for sizes in zip(*(each.shape[1:] for each in tensors), strict=True)]

    def widened(tensor: Tensor) -> Tensor:
        ends = [(0, wanted - size) for wanted, size in zip(largest, tensor.shape[1:], strict=True)]
        return padded(tensor, [amount for pair in reversed(ends) for amount in pair], value=fill)

    return torch.cat(list(map(widened, tensors)))


def _sources(singles: Sequence[Batch], pad: int) -> Batch:
    """What an encoder reads, and its masks."""
    key = source_key(singles[0])
    shapes = [source_shape(single) for single in singles]
    if key is None:
        return {}
    if not isinstance(singles[0][key], Tensor):
        raise ValueError(f"{key} cannot be padded")
    batch = {"attention_mask": _real([shape[1] for shape in shapes if shape]).to(singles[0][key].device)}
    for name, value in singles[0].items():
        if is_the_decoders(name) or not isinstance(value, Tensor) or value.ndim < 2:
            continue
        parts = [single[name] for single in singles]
        if "mask" in name and value.ndim > 2:
            batch[name] = _joined_masks(parts)
        elif value.shape[:2] == shapes[0]:
            batch[name] = _joined(parts, pad if name == "input_ids" else 0)
    return batch


def _joined_masks(masks: list[Tensor]) -> Tensor:
    """Padding is hidden from every query, and itself sees what its example's last token sees."""
    queries = max(mask.shape[-2] for mask in masks)
    is_additive = masks[0].is_floating_point() and masks[0].max() <= 0
    taller = [mask[..., torch.arange(queries).clamp(max=mask.shape[-2] - 1), :] for mask in masks]
    return _joined(taller, torch.finfo(masks[0].dtype).min if is_additive else 0)


def _ignored(name: str, singles: Sequence[Batch], key: str) -> int:
    """What these targets hold where they name no token: -100, or whatever else this model ignores."""
    others = []
    for single in singles:
        targets = single[name]
        ids = single[key]
        if targets.shape == ids.shape:
            others += targets[(targets != ids) & (targets != ids.roll(-1, 1))].tolist()
    return min(others) if others and (min(others) < 0 or len(set(others)) == 1) else IGNORED


def _widened(value: Tensor, longest: Tensor, kind: str | None, fill: int) -> Tensor:
    if value.ndim < 2 or value.shape[1] == longest.shape[1]:
        return value
    rest = longest[:, value.shape[1] :]
    return torch.cat([value, rest if kind == "positions" else torch.full_like(rest, fill)], 1)

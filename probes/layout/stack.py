"""Making one padded batch, with an example in each row, out of batches of one example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .layout import Layout
from .masks import BLOCKED
from .media.encoder_source import has_decoder, is_the_decoders, source_key, source_shape
from .media.placeholders import groups_of, items_of
from .modes import Batch
from .roles import IGNORED, PACKING_ROLES, Role, holds_targets, role, token_key


def stacked(singles: Sequence[Batch], pad: int) -> Batch:
    """Return one right-padded batch with an example in each row. Offsets are left out, since it needs none."""
    key = token_key(singles[0])
    sizes = [single[key].shape[1] for single in singles]
    longest = singles[sizes.index(max(sizes))]
    layout = Layout.single(max(sizes))
    media = joined_media(singles)
    batch = dict(media)
    if has_decoder(longest):
        batch |= _stacked_sources(singles, pad)
    for name, value in longest.items():
        kind = role(name, value, layout)
        if name in batch or kind in PACKING_ROLES or name == "seq_idx":
            continue
        if isinstance(value, dict) and name == "attention_mask":  # One for each kind of layer.
            batch[name] = _padding_mask(sizes).to(longest[key].device)
        elif kind == "square-mask" and name == "attention_mask":
            firsts = torch.tensor([_left_padding(single[key], single[name]) for single in singles])
            is_real = _padding_mask(sizes) * (torch.arange(max(sizes)) >= firsts[:, None])
            batch[name] = is_real.to(value.device)
        elif kind == "square-mask":  # Padding comes last, so the longest example's mask serves a causal model.
            batch[name] = value if value.ndim == 2 else torch.cat([value] * len(singles))
        elif kind == "positions" and getattr(value, "ndim", 0) == 3:  # M-RoPE puts its sections before the rows.
            rows = [_padded_row(single[name].movedim(0, 2), value.movedim(0, 2), kind, 0) for single in singles]
            batch[name] = torch.cat(rows).movedim(2, 0)
        elif isinstance(value, Tensor) and value.ndim:
            fill = pad if name == key else 0
            if holds_targets(name) and not value.is_floating_point():
                fill = IGNORED if has_decoder(longest) else _ignore_index(name, singles, key)
            rows = [_padded_row(_value_or_empty(single, name, value), value, kind, fill) for single in singles]
            batch[name] = torch.cat(rows)
        else:
            batch[name] = value
    if media and "token_type_ids" in batch and batch.get("attention_mask") is None:
        # The padding's token type may let others see it.
        batch["attention_mask"] = _padding_mask(sizes).to(longest[key].device)
    return batch


def _padding_mask(sizes: list[int]) -> Tensor:
    return (torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]).long()


def _left_padding(ids: Tensor, mask: Tensor) -> int:
    """Return how many equal tokens open the row, if its square mask hides them from the token after them."""
    count = int((ids[0] == ids[0, :1]).cumprod(0).sum()) if ids.ndim == 2 else 0
    if not 0 < count < ids.shape[1]:
        return 0
    before, itself = mask[..., count, count - 1 : count + 1].reshape(-1, 2)[0].tolist()
    is_hidden = before < BLOCKED if mask.is_floating_point() else before != itself
    return count if is_hidden else 0


def _value_or_empty(single: Batch, name: str, like: Tensor) -> Tensor:
    """Return the example's argument. One with no image may have no token types, and gets an empty row."""
    return like[:, :0] if "token_type" in name and name not in single else single[name]


def joined_media(singles: Sequence[Batch]) -> Batch:
    """Join the examples' images and clips, padded with zeros to the largest, as processors pad them."""
    parts: dict[str, list[Any]] = {}
    axes: dict[str, int] = {}
    for single in singles:
        shape = tuple(single[token_key(single)].shape[:2])
        for medium, group in groups_of(single, shape).items():
            axes |= items_of(medium, group, shape).axes
            for name, value in group.items():
                parts.setdefault(name, []).append(value)

    def joined(name: str, values: list[Any]) -> Any:
        if isinstance(values[0], list):
            return sum(values, [])
        return torch.cat(values, axes[name]) if name in axes else _padded_cat(values, 0)

    return {name: joined(name, values) for name, values in parts.items()}


def _padded_cat(tensors: list[Tensor], fill: float) -> Tensor:
    """Concatenate along the first axis, after padding the end of every other axis to the largest."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        amounts: list[int] = []
        for wanted, size in zip(largest, tensor.shape[1:], strict=True):
            amounts = [0, wanted - size, *amounts]  # `pad` takes the last axis first.
        padded.append(functional.pad(tensor, amounts, value=fill))
    return torch.cat(padded)


def _stacked_sources(singles: Sequence[Batch], pad: int) -> Batch:
    """Stack what an encoder reads, and its masks."""
    key = source_key(singles[0])
    shapes = [source_shape(single) for single in singles]
    if key is None:
        return {}
    if not isinstance(singles[0][key], Tensor):
        raise ValueError(f"{key} cannot be padded")
    lengths = [shape[1] for shape in shapes if shape]
    batch = {"attention_mask": _padding_mask(lengths).to(singles[0][key].device)}
    for name, value in singles[0].items():
        if is_the_decoders(name) or not isinstance(value, Tensor) or value.ndim < 2:
            continue
        parts = [single[name] for single in singles]
        if "mask" in name and value.ndim > 2:
            batch[name] = _stacked_masks(parts)
        elif value.shape[:2] == shapes[0]:
            batch[name] = _padded_cat(parts, pad if name == "input_ids" else 0)
    return batch


def _stacked_masks(masks: list[Tensor]) -> Tensor:
    """Stack attention masks. Padding is hidden from every query, and sees what its example's last token sees."""
    queries = max(mask.shape[-2] for mask in masks)
    is_additive = masks[0].is_floating_point() and masks[0].max() <= 0
    taller = [mask[..., torch.arange(queries).clamp(max=mask.shape[-2] - 1), :] for mask in masks]
    return _padded_cat(taller, torch.finfo(masks[0].dtype).min if is_additive else 0)


def _ignore_index(name: str, singles: Sequence[Batch], key: str) -> int:
    """Return what these targets hold where they name no token: -100, or whatever else this model ignores."""
    alike = [(single[name], single[key]) for single in singles if single[name].shape == single[key].shape]
    others = []
    if alike:
        targets = torch.cat([targets.flatten() for targets, _ in alike])
        names_no_token = [((targets != ids) & (targets != ids.roll(-1, 1))).flatten() for targets, ids in alike]
        others = targets[torch.cat(names_no_token)].tolist()
    if others and (min(others) < 0 or len(set(others)) == 1):
        return min(others)
    return IGNORED


def _padded_row(value: Tensor, longest: Tensor, kind: Role | None, fill: int) -> Tensor:
    """Pad a row to the width of `longest`. Positions go on as its own do."""
    if value.ndim < 2 or value.shape[1] == longest.shape[1]:
        return value
    rest = longest[:, value.shape[1] :]
    return torch.cat([value, rest if kind == "positions" else torch.full_like(rest, fill)], 1)

"""What each argument of a batch is for, under the names that frameworks give them."""

import re
from copy import copy
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .layout import Layout
from .modes import SEPARATION_KEYS, Batch

_BY_NAME = {
    "positions": r"(^|_)pos(ition)?s?(_ids?)?$",
    "offsets": r"cu_?seq",
    "longest": r"^max_(length|seq_?len)",
    "lengths": r"seq_?len(gth)?s$|^lengths$",
    "segments": r"^seq_idx$|^(doc|document|segment|sequence|example)(s|_ids?)?$",
    "labels": r"^(shift_)?labels$",
}


def role(key: str, value: Any, shape: tuple[int, int]) -> str | None:
    """One of positions, offsets, longest, lengths, segments, labels, square-mask and padding-mask."""
    if value is None:
        return None
    for name, pattern in _BY_NAME.items():
        if re.search(pattern, key):
            return name
    if isinstance(value, Tensor) and re.search("mask|bias", key):
        if tuple(value.shape) == shape:
            return "padding-mask"
        if tuple(value.shape[-2:]) == (shape[1], shape[1]):
            return "square-mask"
    return None


def with_role(batch: Batch, name: str, shape: tuple[int, int]) -> dict[str, Tensor]:
    return {k: v for k, v in batch.items() if isinstance(v, Tensor) and role(k, v, shape) == name}


def token_key(batch: Batch) -> str:
    """The argument that carries the tokens, as ids or as embeddings."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    named = [key for key in ("input_ids", "tokens", "inputs_embeds") if key in tensors]
    others = [
        key
        for key, value in tensors.items()
        if value.ndim in (2, 3) and "mask" not in key and role(key, value, (0, 0)) is None
    ]
    for key in named + sorted(others, key=lambda key: tensors[key].is_floating_point()):
        if tensors[key].ndim != 2 + tensors[key].is_floating_point() or not tensors[key].numel():
            raise InputError(
                f"batch[{key!r}] has shape {list(tensors[key].shape)} and dtype {tensors[key].dtype}; "
                "expected whole ids as [rows, tokens], or embeddings as [rows, tokens, width]."
            )
        return key
    raise InputError(f"The batch has no tensor of tokens, such as input_ids. Its keys are {list(batch)}.")


def alone(batch: Batch, layout: Layout, example: int, *, drop: bool) -> Batch:
    """The batch of one example by itself.

    With `drop`, transformers' own packing arguments are left out, so that the model falls back on its
    defaults. Any others are rebuilt, since an unknown model may need them even for one example.
    """
    rows, width = layout.shape
    row, columns = int(layout.tokens[example][0]) // width, layout.tokens[example] % width
    size = len(columns)
    single: Batch = {}
    for key, value in batch.items():
        if drop and key in SEPARATION_KEYS:
            continue
        kind = role(key, value, layout.shape)
        if kind == "longest":
            value = size
        elif kind in ("offsets", "lengths"):
            numbers = [0, size] if kind == "offsets" else [size]
            value = value.new_tensor(numbers) if isinstance(value, Tensor) else numbers
        elif any(role(name, item, layout.shape) == "offsets" for name, item in _fields(value).items()):
            value = copy(value)  # Offsets bundled in an object, as Megatron passes them.
            _fields(value).update(alone(_fields(value), layout, example, drop=False))
        elif not isinstance(value, Tensor):
            pass
        elif kind == "positions":
            ramp = torch.arange(size, device=value.device, dtype=value.dtype) + value.min()
            value = ramp.expand(*value.shape[:-2], 1, size) if value.ndim > 1 else ramp
        elif kind == "square-mask":
            if value.ndim > 2 and len(value) % rows == 0:
                value = value.chunk(rows)[row]
            value = value[..., columns, :][..., columns]
        elif tuple(value.shape[:2]) == layout.shape:
            value = value[row : row + 1, columns]
        elif rows > 1 and value.ndim and len(value) == rows:
            value = value[row : row + 1]
        single[key] = value
    return single


def _fields(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})

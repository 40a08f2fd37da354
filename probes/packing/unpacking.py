"""Taking one example out of a packed batch."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .layout import Layout
from .masks import SquareMask
from .modes import Batch
from .ports import input_port
from .roles import role


@dataclass(frozen=True)
class PackingArguments:
    """The keys of a batch that are there only because it is packed, in groups that go together."""

    marks: frozenset[str]
    positions: frozenset[str]
    masks: frozenset[str]

    @property
    def all(self) -> frozenset[str]:
        return self.marks | self.positions | self.masks


def packing_arguments(batch: Batch, layout: Layout) -> PackingArguments:
    marks, positions, masks = set(), set(), set()
    for key, value in batch.items():
        kind = role(key, value, layout)
        numbers_examples = kind == "segments" and (key == "seq_idx" or _numbers_examples(value, layout))
        if kind in ("offsets", "longest", "lengths", "switch") or numbers_examples or _bundles_offsets(value, layout):
            marks.add(key)
        elif kind == "positions":
            positions.add(key)
        elif kind == "square-mask":
            if SquareMask(value, layout).marks_only_boundaries():
                masks.add(key)
        elif key == "attention_mask":
            masks.add(key)
    return PackingArguments(frozenset(marks), frozenset(positions), frozenset(masks))


def _numbers_examples(value: Any, layout: Layout) -> bool:
    """Whether it changes at the boundaries and only there. BERT's segments change inside an example."""
    if not isinstance(value, Tensor) or value.numel() != layout.owner.numel():
        return False
    neighbours = layout.real[:, 1:] & layout.real[:, :-1]
    changes = value.cpu().reshape(layout.shape).diff() != 0
    return bool(changes[neighbours].any()) and torch.equal(changes[neighbours], layout.starts[:, 1:][neighbours])


def _bundles_offsets(value: Any, layout: Layout) -> bool:
    """Whether it is an object or a dict that holds offsets, as Megatron passes them."""
    return any(role(str(name), item, layout) == "offsets" for name, item in _fields(value).items())


def _fields(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def alone(batch: Batch, layout: Layout, tokens: Tensor, *, without: Collection[str] = ()) -> Batch:
    """The batch of one example by itself, given its `tokens` as indices into the flattened batch.

    The keys in `without` are left out. Other arguments that describe the boundaries are rebuilt.
    """
    return {key: _argument(key, value, layout, tokens) for key, value in batch.items() if key not in without}


def _argument(key: str, value: Any, layout: Layout, tokens: Tensor) -> Any:
    kind, size = role(key, value, layout), len(tokens)
    numbers = {"offsets": [0, size], "lengths": [size], "ends": [size], "first-tokens": [0], "last-tokens": [size - 1]}
    if kind == "longest":
        return size
    if kind in numbers and isinstance(value, Tensor):
        return value.new_tensor(numbers[kind]).view(*[1] * (value.ndim - 1), -1)
    if kind in numbers:
        nested = isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple)
        return [numbers[kind]] if nested else numbers[kind]
    if _bundles_offsets(value, layout):
        single = copy(value)
        _fields(single).update(alone(_fields(value), layout, tokens))
        return single
    return tree_map_only(Tensor, lambda tensor: _tensor(key, tensor, layout, tokens), value)


def _tensor(key: str, value: Tensor, layout: Layout, tokens: Tensor) -> Tensor:
    rows, width = layout.shape
    kind, row, columns = role(key, value, layout), int(tokens[0]) // width, tokens % width
    if kind == "positions" and value.shape[-1:] == (width,):
        ramp = torch.arange(len(tokens), device=value.device, dtype=value.dtype) + value.min()
        return ramp.expand(*value.shape[:-2], 1, -1) if value.ndim > 1 else ramp
    if kind == "square-mask":
        if value.ndim > 2 and len(value) % rows == 0:
            value = value.chunk(rows)[row]
        return value[..., columns[:, None], columns]
    port = input_port(key, value, layout)
    if port.unit == "row":
        return value[row : row + 1]
    if not port.has_owners:
        return value
    if port.unit == "example":
        tokens = layout.last_tokens[layout.owner.flatten()[tokens[:1]]]
    else:
        tokens = tokens[: len(tokens) + port.extra]
    entries = value[torch.isin(port.tokens(layout), tokens)]
    return entries[None] if len(port.axes) == 2 else entries

"""Taking examples out of a packed batch."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .layout import Layout
from .masks import SquareMask
from .modes import Batch
from .ports import input_port
from .roles import PACKING_ROLES, role, token_key


@dataclass(frozen=True)
class PackingArguments:
    """The keys of a batch that are there only because it is packed, in groups that go together."""

    marks: frozenset[str]
    positions: frozenset[str]
    masks: frozenset[str]
    #: Whole numbers of no known use that belong to no example. They may describe the pack too.
    unknown: frozenset[str]

    @property
    def all(self) -> frozenset[str]:
        return self.marks | self.positions | self.masks


def packing_arguments(batch: Batch, layout: Layout) -> PackingArguments:
    """Sort out the arguments that are there only because the batch is packed."""
    marks = set()
    positions = set()
    masks = set()
    unknown = set()
    for key, value in batch.items():
        kind = role(key, value, layout)
        numbers_examples = kind == "segments" and (key == "seq_idx" or _numbers_examples(value, layout))
        if kind in PACKING_ROLES or numbers_examples or _bundles_offsets(value, layout):
            marks.add(key)
        elif kind == "positions":
            positions.add(key)
        elif kind == "square-mask":
            if SquareMask(value, layout).marks_only_boundaries():
                masks.add(key)
        elif key in ("attention_mask", "decoder_attention_mask") or (kind == "aux" and layout.aux_inputs[key].is_mask):
            masks.add(key)
        elif kind is None and _is_undivided(key, value, layout):
            unknown.add(key)
    return PackingArguments(frozenset(marks), frozenset(positions), frozenset(masks), frozenset(unknown))


def _is_undivided(key: str, value: Any, layout: Layout) -> bool:
    """Return whether the argument holds several whole numbers that cannot be shared out among the examples."""
    if isinstance(value, Tensor):
        return not value.is_floating_point() and value.numel() > 1 and not input_port(key, value, layout).has_owners
    return isinstance(value, list | tuple) and sum(type(leaf) is int for leaf in tree_leaves(value)) > 1


def _numbers_examples(value: Any, layout: Layout) -> bool:
    """Return whether it changes at the boundaries and only there. BERT's segments change inside an example."""
    if not isinstance(value, Tensor) or value.numel() != layout.size:
        return False
    neighbours = layout.real[:, 1:] & layout.real[:, :-1]
    changes = value.cpu().reshape(layout.shape).diff() != 0
    return bool(changes[neighbours].any()) and torch.equal(changes[neighbours], layout.starts[:, 1:][neighbours])


def _bundles_offsets(value: Any, layout: Layout) -> bool:
    """Return whether it is an object or a dict that holds offsets, as Megatron passes them."""
    return any(role(str(name), item, layout) == "offsets" for name, item in _fields(value).items())


def _fields(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def alone(batch: Batch, layout: Layout, tokens: Tensor, *, without: Collection[str] = ()) -> Batch:
    """Return the batch of one example by itself, given its `tokens` as indices into the flattened batch.

    The keys in `without` are left out. Other arguments that describe the boundaries are rebuilt.
    """
    kept = {key: value for key, value in batch.items() if key not in without}
    single = _arguments(kept, layout, [tokens])
    if not _runs_on(batch[token_key(batch)], layout):  # Positions that run on are plain to see under any name.
        for key in single:
            if key not in layout.aux_inputs and _runs_on(batch[key], layout):
                single[key] = _ramp(batch[key], len(tokens))
    return single


def repacked(batch: Batch, layout: Layout, examples: Sequence[int]) -> tuple[Batch, Layout]:
    """Pack these examples of one row, in this order, marked in the way that the batch marks its own."""
    parts = [layout.tokens[example] for example in examples]
    packed = alone(batch, layout, parts[0]) if len(parts) == 1 else _arguments(batch, layout, parts)
    return packed, layout.repacked(examples)


def _arguments(batch: Batch, layout: Layout, parts: list[Tensor]) -> Batch:
    """Return the batch of one row that holds `parts`, each the tokens of one example.

    An input of which these examples own nothing is left out, as a processor leaves it out for plain text.
    """
    examples = [layout.example_at(part[0]) for part in parts]
    rows, width = layout.shape
    tokens = torch.cat(parts)
    row = int(tokens[0]) // width

    def own_row(tensor: Tensor) -> Tensor:
        return tensor[row : row + 1] if tensor.shape[:1] == (rows,) else tensor

    arguments = {}
    for key, value in batch.items():
        aux = None if value is None else layout.aux_inputs.get(key)
        if aux is None:
            arguments[key] = _argument(key, value, layout, parts)
        elif aux.form == "shared":
            arguments[key] = tree_map_only(Tensor, own_row, value)
        else:
            entries = aux.entries(examples)
            if len(entries):
                arguments[key] = aux.take(value, entries, row, tokens % width)
    return arguments


def _runs_on(value: Any, layout: Layout) -> bool:
    """Return whether it holds one whole number per token, each 1 more than the last along the whole row."""
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64) or layout.shape[1] < 3:
        return False
    return tuple(value.shape) == layout.shape and bool((value.diff() == 1).all())


def _ramp(positions: Tensor, size: int) -> Tensor:
    """Return `size` positions that count up from the lowest of `positions`, for one row."""
    ramp = torch.arange(size, device=positions.device, dtype=positions.dtype) + positions.min()
    return ramp.expand(*positions.shape[:-2], 1, -1) if positions.ndim > 1 else ramp


def _argument(key: str, value: Any, layout: Layout, parts: list[Tensor]) -> Any:
    """Return one argument for the row that holds `parts`. A list of boundaries is written anew."""
    kind = role(key, value, layout)
    sizes = [len(part) for part in parts]
    ends = list(accumulate(sizes))
    numbers = {
        "offsets": [0, *ends],
        "lengths": sizes,
        "ends": ends,
        "first-tokens": [0, *ends[:-1]],
        "last-tokens": [end - 1 for end in ends],
    }
    if kind == "longest":
        return max(sizes)
    if kind in numbers and isinstance(value, Tensor):
        return value.new_tensor(numbers[kind]).view(*[1] * (value.ndim - 1), -1)
    if kind in numbers:
        by_row = isinstance(value, list | tuple) and value and hasattr(value[0], "__len__")
        return [_argument(key, value[0], layout, parts)] if by_row else numbers[kind]
    if _bundles_offsets(value, layout):
        bundle = copy(value)
        for name, item in _fields(value).items():
            _fields(bundle)[name] = _argument(name, item, layout, parts)
        return bundle
    return tree_map_only(Tensor, lambda tensor: _tensor(key, tensor, layout, parts), value)


def _tensor(key: str, value: Tensor, layout: Layout, parts: list[Tensor]) -> Tensor:
    """Return one tensor of an argument for the row that holds `parts`."""
    rows, width = layout.shape
    tokens = torch.cat(parts)
    kind = role(key, value, layout)
    row = int(tokens[0]) // width
    columns = tokens % width
    if kind == "positions" and value.shape[-1:] == (width,):
        if len(parts) == 1 and value.ndim == 3 and layout.modality.any():  # An image's positions are no ramp.
            own = value.expand(-1, rows, -1)[:, row : row + 1, columns]
            return own - own[..., :1]
        if len(parts) == 1 or _runs_on(value, layout):
            return _ramp(value, len(tokens))
        return value[..., row : row + 1, columns] if value.shape[-2:] == layout.shape else value[..., columns]
    if kind == "square-mask":
        if value.ndim > 2 and len(value) % rows == 0:
            value = value.chunk(rows)[row]
        return value[..., columns[:, None], columns]
    port = input_port(key, value, layout)
    if port.unit == "row":
        return value[row : row + 1]
    if not port.has_owners:
        return value
    if kind == "segments" and _numbers_examples(value, layout):
        first = int(value.flatten()[layout.tokens[0][0]])
        value = value.contiguous().clone()
        for number, part in enumerate(parts, first):  # They are numbered afresh.
            value.view(-1)[part] = number
    if port.unit == "example":
        parts = [layout.last_tokens[layout.example_numbers(part[:1])] for part in parts]
    else:
        parts = [*parts[:-1], parts[-1][: len(parts[-1]) + port.extra]]
    entries = torch.cat([value[torch.isin(port.tokens(layout), part)] for part in parts])
    return entries[None] if len(port.axes) == 2 else entries

"""Taking examples out of a packed batch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..errors import CannotProbe
from .block_masks import BlockMaskReader, block_masks_in, is_block_mask, is_over_tokens
from .layout import Layout
from .mark_objects import fields_of, with_fields
from .masks import SquareMask
from .memo import once_a_tensor
from .modes import Batch
from .ports import input_port
from .roles import PACKING_ROLES, named_role, role, token_key
from .trl_tree import tree_keys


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
        block_masks = block_masks_in(value, layout)
        if block_masks:
            if all(BlockMaskReader(mask, layout).marks_only_boundaries() for mask in block_masks):
                masks.add(key)
        elif kind in PACKING_ROLES or numbers_examples or offsets_inside(value, layout):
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


def offsets_inside(value: Any, layout: Layout) -> dict[str, Any]:
    """Return the offsets that an object or a dict holds, by name. A dict may hold one for each kind of layer."""
    offsets = {}
    for name, item in fields_of(value).items():
        if role(str(name), item, layout) == "offsets":
            offsets[str(name)] = item
        elif isinstance(value, dict):
            offsets |= {f"{name}.{inner}": held for inner, held in offsets_inside(item, layout).items()}
    return offsets


def alone(batch: Batch, layout: Layout, tokens: Tensor, *, without: Collection[str] = ()) -> Batch:
    """Return the batch of one example by itself, given its `tokens` as indices into the flattened batch.

    The keys in `without` are left out. Other arguments that describe the boundaries are rebuilt.
    """
    left_out = {*without, *tree_keys(batch)}
    kept = {key: value for key, value in batch.items() if key not in left_out}
    single = _arguments(kept, layout, [tokens])
    if not _runs_on(batch[token_key(batch)], layout):  # Positions that run on are plain to see under any name.
        for key in single:
            if key not in layout.aux_inputs and _runs_on(batch[key], layout):
                single[key] = _ramp(batch[key], len(tokens))
    return single


def repacked(batch: Batch, layout: Layout, examples: Sequence[int]) -> tuple[Batch, Layout]:
    """Pack these examples of one row, in this order, marked in the way that the batch marks its own."""
    if len(examples) > 1 and tree_keys(batch):
        raise CannotProbe("The examples of a tree cannot be packed again.")
    new_layout = layout.repacked(examples)
    parts = [layout.tokens[example] for example in examples]
    packed = alone(batch, layout, parts[0]) if len(parts) == 1 else _arguments(batch, layout, parts)
    return packed, new_layout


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
    return tuple(value.shape) == layout.shape and _counts_up(value)


@once_a_tensor
def _counts_up(value: Tensor) -> bool:
    return bool((value.diff() == 1).all())


@once_a_tensor
def _lowest(positions: Tensor) -> Tensor:
    return positions.min()


def _ramp(positions: Tensor, size: int) -> Tensor:
    """Return `size` positions that count up from the lowest of `positions`, for one row."""
    ramp = torch.arange(size, device=positions.device, dtype=positions.dtype) + _lowest(positions)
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
        if by_row:
            return [_argument(key, value[0], layout, parts)]
        return tuple(numbers[kind]) if isinstance(value, tuple) else numbers[kind]
    if offsets_inside(value, layout):
        fields = {name: _field(str(name), item, layout, parts) for name, item in fields_of(value).items()}
        return with_fields(value, fields)

    def part_of(leaf: Any) -> Any:
        if is_over_tokens(leaf, layout):
            return BlockMaskReader(leaf, layout).repacked(parts)
        return _tensor(key, leaf, layout, parts) if isinstance(leaf, Tensor) else leaf

    return tree_map(part_of, value, is_leaf=is_block_mask)


def _field(name: str, value: Any, layout: Layout, parts: list[Tensor]) -> Any:
    """Return one field of an object of offsets. Beside offsets, short names such as `max_q` are plain enough."""
    if type(value) is int and _names_longest(name):
        return max(map(len, parts))
    if type(value) is int and name.startswith("total_") and value == layout.size:
        return sum(map(len, parts))
    return _argument(name, value, layout, parts)


def _names_longest(name: str) -> bool:
    return named_role(name) == "longest" or name in ("max_q", "max_k", "max_kv")


def with_true_offsets(value: Any, layout: Layout) -> Any:
    """Return an object of offsets as it would be with the true boundaries. Padding is a segment of its own."""
    edges = layout.starts.clone()
    edges[:, 1:] |= layout.real[:, 1:] != layout.real[:, :-1]
    edges[:, 0] = True
    offsets = [*edges.flatten().nonzero()[:, 0].tolist(), layout.size]
    fields: dict[str, Any] = {}
    for name, item in fields_of(value).items():
        if role(str(name), item, layout) == "offsets":
            fields[name] = item.new_tensor(offsets) if isinstance(item, Tensor) else tuple(offsets)
        elif type(item) is int and _names_longest(str(name)):
            fields[name] = max(end - start for start, end in pairwise(offsets))
        elif isinstance(value, dict) and offsets_inside(item, layout):
            fields[name] = with_true_offsets(item, layout)
    return with_fields(value, fields)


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
    if layout.is_tree and port.unit == "example":
        example = layout.examples_at(layout.marked(tokens))[0]
        entries = value[port.tokens(layout) >= 0][example : example + 1]
        return entries[None] if len(port.axes) == 2 else entries
    if port.is_plain:
        entries = port.view(value).flatten(0, len(port.axes) - 1)[tokens]
        return entries[None] if len(port.axes) == 2 else entries
    if port.unit == "example":
        parts = [layout.last_tokens[layout.example_numbers(part[:1])] for part in parts]
    else:
        parts = [*parts[:-1], parts[-1][: len(parts[-1]) + port.extra]]
    entries = torch.cat([value[torch.isin(port.tokens(layout), part)] for part in parts])
    return entries[None] if len(port.axes) == 2 else entries

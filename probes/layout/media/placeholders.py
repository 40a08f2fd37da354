"""Which example owns each image, video and clip of audio: the one whose placeholder tokens it fills.

Models fill placeholders in reading order, so all that has to be found is how many tokens each item takes.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..layout import Layout
from ..ports import input_port
from ..pytrees import tensors_in
from ..roles import holds_targets, role
from .aux_inputs import MEDIA, AuxForm, AuxInput

#: The first match counts.
_NAMES = {
    "video": r"video|second_per_grid",
    "audio": r"audio|input_features|input_values|feature_attention_mask|^padding_mask$|chunk_sample",
    "image": r"pixel|image|img|patch|spatial_shapes|target_sizes|aspect_ratio|^cross_attention_mask$|^qformer_",
}
_DESCRIBES = r"mask|size|shape|grid|position|ratio|length|_ids$"
#: An item's end may be this share of the item away from an example's end, where sizes are only roughly known.
_NEAR = 0.25


def medium_of(key: str) -> str | None:
    return next((medium for medium, pattern in _NAMES.items() if re.search(pattern, key)), None)


def is_content(key: str, value: Any) -> bool:
    """Return whether the argument holds values such as pixels, and does not describe them as a mask or a grid does."""
    if isinstance(value, list):
        return bool(value) and all(is_content(key, item) for item in value)
    holds_values = isinstance(value, Tensor) and (value.is_floating_point() or value.dtype == torch.uint8)
    return holds_values and value.ndim > 1 and value.numel() > 0 and not re.search(_DESCRIBES, key)


def has_media(batch: object) -> bool:
    return isinstance(batch, Mapping) and any(medium_of(key) and is_content(key, batch[key]) for key in batch)


def loose_inputs(batch: Mapping[str, Any], layout: Layout) -> list[str]:
    """Return the arguments, under any name, that the model may read and that are not laid out as the tokens are."""

    def is_loose(key: str, tensor: Tensor) -> bool:
        return is_content(key, tensor) and not input_port(key, tensor, layout).by_token

    keys = []
    for key, value in batch.items():
        if holds_targets(key) or role(key, value, layout) not in (None, "aux"):
            continue
        if any(is_loose(key, tensor) for tensor in tensors_in(value).values()):
            keys.append(key)
    return keys


def groups_of(batch: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, dict[str, Any]]:
    """Return, by medium, the arguments that hold it or describe it. Those with one mark per token are left out."""
    groups: dict[str, dict[str, Any]] = {}
    for key, value in batch.items():
        has_entries = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
        if not has_entries or getattr(value, "shape", None) == shape:
            continue
        medium = medium_of(key)
        if medium:
            groups.setdefault(medium, {})[key] = value
    return {medium: group for medium, group in groups.items() if has_media(group)}


@dataclass(frozen=True)
class Items:
    """The images, tiles, videos or clips of one medium."""

    count: int
    #: For each argument, the item of each of its entries, or -1; and the first axis that counts them.
    numbers: dict[str, Tensor]
    axes: dict[str, int]
    #: How large each item is. None where all are alike.
    sizes: Tensor | None


def items_of(medium: str, group: Mapping[str, Any], shape: tuple[int, ...]) -> Items:
    """Count the items in one medium's arguments, and say which item each of their entries belongs to."""
    content = next(value for key, value in group.items() if is_content(key, value))
    descriptions = {
        key: value.cpu() for key, value in group.items() if isinstance(value, Tensor) and not is_content(key, value)
    }
    grids = [value for key, value in descriptions.items() if re.search("grid|sizes|shapes", key) and value.ndim == 2]
    if not grids and medium == "image" and getattr(content, "ndim", 0) > 4:
        return _by_row(group, content, shape)
    count = len(grids[0]) if grids else len(content)
    cells = _cells(grids[0].long()) if grids else None

    # An item may have several entries: a patch for each cell of its grid, or as many crops as some argument says.
    repeats = [torch.ones(count, dtype=torch.long)]
    if cells is not None:
        repeats.append(cells)
    repeats += [value for value in descriptions.values() if value.shape == (count,) and not value.is_floating_point()]
    repeats += [torch.tensor(value) for value in group.values() if _lists_counts(value, count)]

    numbers = {}
    axes = {}
    for key, value in group.items():
        if cells is not None and _is_one_strip(key, value, cells):
            numbers[key] = torch.arange(count).repeat_interleave(cells * value.shape[2])
            axes[key] = 3
            continue
        fitting = next((times for times in repeats if int(times.sum()) == len(value)), None)
        if fitting is not None:
            numbers[key] = torch.arange(count).repeat_interleave(fitting)
    sizes = _sizes_without_grid(content, descriptions, count) if cells is None else cells
    return Items(count, numbers, axes, sizes)


def _sizes_without_grid(content: Tensor | list[Any], descriptions: Mapping[str, Tensor], count: int) -> Tensor | None:
    """Return each item's size, by its padding mask or by its own tensors. None where all are alike."""
    masks = [value for key, value in descriptions.items() if "mask" in key and len(value) == count]
    if masks:
        return (masks[0] != 0).reshape(count, -1).sum(1)
    if isinstance(content, list):
        return torch.tensor([sum(map(Tensor.numel, tensors_in(item).values())) for item in content])
    return None


def _cells(grid: Tensor) -> Tensor:
    """Return the number of cells in each item's grid."""
    if grid.shape[1] == 4:  # Two grids: one of an overview, and one of its crops.
        return grid.unflatten(1, (2, 2)).prod(-1).sum(-1)
    return grid.prod(-1)


def _lists_counts(value: object, count: int) -> bool:
    return isinstance(value, list) and len(value) == count and all(type(item) is int for item in value)


def _is_one_strip(key: str, value: Any, cells: Tensor) -> bool:
    """Return whether all patches lie side by side, as [1, channels, patch, patches × patch]."""
    is_flat = is_content(key, value) and getattr(value, "ndim", 0) == 4 and len(value) == 1
    return is_flat and value.shape[3] == value.shape[2] * int(cells.sum())


def _by_row(group: Mapping[str, Any], content: Tensor, shape: tuple[int, ...]) -> Items:
    """Return the items of a [rows, images, ...] tensor, in which images of zeros pad the shorter rows."""
    is_real = content.detach().flatten(2).any(-1).cpu()
    running_count = is_real.flatten().cumsum(0).view_as(is_real)
    item_numbers = (running_count - 1).masked_fill(~is_real, -1)
    numbers = {}
    for key, value in group.items():
        if not isinstance(value, Tensor):
            continue
        if value.shape[:2] == is_real.shape or value.shape[:3] == (*shape, is_real.shape[1]):
            numbers[key] = item_numbers
    return Items(int(is_real.sum()), numbers, {}, None)


def placeholders_of(medium: str, layout: Layout, present: list[str]) -> Tensor:
    """Mark the placeholders of a medium, as [rows, tokens] Booleans.

    One that has none takes those of the media that are not `present`, as a video may take an image's.
    """
    own = layout.modality == MEDIA.index(medium) + 1
    if own.any():
        return own
    taken = torch.tensor([MEDIA.index(other) + 1 for other in present])
    return (layout.modality > 0) & ~torch.isin(layout.modality, taken)


def unfilled(batch: Mapping[str, Any], layout: Layout) -> Tensor:
    """Mark the placeholders for which the batch holds nothing, as [rows, tokens] Booleans."""
    groups = groups_of(batch, layout.shape)
    empty = (layout.modality > 0) & layout.real
    if set(loose_inputs(batch, layout)) - {key for group in groups.values() for key in group}:
        return torch.zeros_like(empty)  # It may be images under another name.
    for medium in groups:
        empty &= ~placeholders_of(medium, layout, list(groups))
    return empty


def first_tokens(items: Items, filled: Tensor, layout: Layout, *, by_length: bool) -> Tensor | None:
    """Return each item's first placeholder, as an index into the flattened batch. None if nothing settles that.

    `by_length` says that an item's tokens go by its size but for rounding, as a clip's do.
    """
    places = filled.flatten().nonzero()[:, 0]
    if not 0 < items.count <= len(places):
        return None
    runs = _runs(filled, layout)
    if len(runs) == items.count:
        return places[_starts(runs)]
    sizes = torch.ones(items.count, dtype=torch.long) if items.sizes is None else items.sizes.clamp(min=1)
    divide_evenly = not (sizes * len(places) % sizes.sum()).any()
    if divide_evenly:
        return places[_starts(sizes) * len(places) // sizes.sum()]
    _, per_example = layout.example_numbers(places).unique_consecutive(return_counts=True)
    if len(per_example) in (1, items.count):
        return places[_starts(per_example)].expand(items.count)
    if not by_length:
        return None
    starts = _snapped(sizes * len(places) / sizes.sum(), _starts(per_example))
    return None if starts is None else places[starts]


def _starts(sizes: Tensor) -> Tensor:
    """Return where each of these sizes begins, when they are laid end to end."""
    return sizes.cumsum(0) - sizes


def _runs(filled: Tensor, layout: Layout) -> Tensor:
    """Return the length of each stretch of placeholders."""
    opens = filled & (layout.starts | ~filled.roll(1, 1))
    return torch.bincount(opens.flatten().cumsum(0)[filled.flatten()] - 1)


def _snapped(sizes: Tensor, boundaries: Tensor) -> Tensor | None:
    """Return where items of about these sizes begin, if one begins near each of the boundaries."""
    starts = _starts(sizes)
    nearest = (starts - boundaries[:, None]).abs().argmin(1)
    room = _NEAR * torch.minimum(sizes[nearest], sizes[nearest - 1]) + 1
    too_far = ((starts[nearest] - boundaries).abs() > room).any()
    if too_far or len(nearest.unique()) < len(nearest):
        return None
    return torch.zeros(len(sizes), dtype=torch.long).index_copy(0, nearest, boundaries).cummax(0).values


def order_by_size(items: Items, filled: Tensor, layout: Layout) -> Tensor | None:
    """Return the order in which the items fit their placeholders, if a larger one has fewer than a smaller one."""
    runs = _runs(filled, layout)
    sizes = items.sizes
    if len(runs) != items.count:  # Text parts the frames of one video, so only whole examples can be compared.
        _, runs = layout.owner[filled].unique_consecutive(return_counts=True)
    if sizes is None or len(runs) != items.count:
        return None
    larger_with_fewer = (sizes[:, None] > sizes) & (runs[:, None] < runs)
    if not larger_with_fewer.any():
        return None
    return torch.empty_like(runs).index_copy(0, runs.argsort(stable=True), sizes.argsort(stable=True))


def aux_inputs_of(
    medium: str,
    group: Mapping[str, Any],
    items: Items,
    tokens: Tensor,
    layout: Layout,
    *,
    order: Tensor | None = None,
    stated_against: Tensor | None = None,
) -> dict[str, AuxInput]:
    """Return each argument's `AuxInput`, given each item's token.

    `stated_against` is where the items land, if their owners were stated.
    """

    def by_entry(values: Tensor, numbers: Tensor) -> Tensor:
        return torch.where(numbers >= 0, values[numbers], -1)

    owner = torch.where(tokens >= 0, layout.example_numbers(tokens), -1)
    aux_inputs = {}
    for key, numbers in items.numbers.items():
        aux_inputs[key] = AuxInput(
            medium,
            _form(key, group[key], numbers, layout),
            by_entry(owner, numbers),
            by_entry(tokens, numbers),
            items.axes.get(key, 0),
            is_stated=stated_against is not None,
            order=None if order is None else _entries_in(order, numbers.flatten()),
            lands=None if stated_against is None else by_entry(stated_against, numbers),
        )
    return aux_inputs


def _form(key: str, value: Any, numbers: Tensor, layout: Layout) -> AuxForm:
    if is_content(key, value):
        return "values"
    by_token = numbers.ndim == 2 and "mask" in key and value.shape[:3] == (*layout.shape, numbers.shape[1])
    return "reach" if by_token else "marks"


def _entries_in(order: Tensor, numbers: Tensor) -> Tensor:
    """Return the order of the entries, given that of the items. Those of no item stay where they are."""
    entries = torch.arange(len(numbers))
    used = numbers >= 0
    item_ranks = order.argsort()[numbers[used]]
    return entries.masked_scatter(used, entries[used][item_ranks.argsort(stable=True)])

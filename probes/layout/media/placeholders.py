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
    """Whether the model reads this, rather than learns from it how to read something else."""
    if isinstance(value, list):
        return bool(value) and all(is_content(key, each) for each in value)
    holds_values = isinstance(value, Tensor) and (value.is_floating_point() or value.dtype == torch.uint8)
    return holds_values and value.ndim > 1 and value.numel() > 0 and not re.search(_DESCRIBES, key)


def has_media(batch: Any) -> bool:
    return isinstance(batch, Mapping) and any(medium_of(key) and is_content(key, batch[key]) for key in batch)


def loose_inputs(batch: Mapping[str, Any], layout: Layout) -> list[str]:
    """The arguments, under any name, that the model may read and that are not laid out as the tokens are."""

    def is_loose(key: str, value: Tensor) -> bool:
        return is_content(key, value) and not input_port(key, value, layout).by_token

    others = [key for key in batch if not holds_targets(key) and role(key, batch[key], layout) in (None, "aux")]
    return [key for key in others if any(is_loose(key, each) for each in tensors_in(batch[key]).values())]


def groups_of(batch: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, dict[str, Any]]:
    """By medium, the arguments that hold it or describe it. Those with one mark for each token are left out."""
    groups: dict[str, dict[str, Any]] = {}
    for key, value in batch.items():
        has_entries = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
        if has_entries and getattr(value, "shape", None) != shape and (medium := medium_of(key)):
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
    content = next(value for key, value in group.items() if is_content(key, value))
    whole = {k: v.cpu() for k, v in group.items() if isinstance(v, Tensor) and not is_content(k, v)}
    grid = next((v for k, v in whole.items() if re.search("grid|sizes|shapes", k) and v.ndim == 2), None)
    if grid is None and medium == "image" and getattr(content, "ndim", 0) > 4:
        return _by_row(group, content, shape)
    count = len(content) if grid is None else len(grid)
    cells = None if grid is None else _cells(grid.long())
    # An item may have several entries: a patch for each cell of its grid, or as many crops as some argument says.
    repeats = [torch.ones(count, dtype=torch.long), *([] if cells is None else [cells])]
    repeats += [each for each in whole.values() if each.shape == (count,) and not each.is_floating_point()]
    repeats += [torch.tensor(each) for each in group.values() if _lists_counts(each, count)]
    numbers = {}
    axes = {}
    for key, value in group.items():
        if cells is not None and _is_one_strip(key, value, cells):
            numbers[key] = torch.arange(count).repeat_interleave(cells * value.shape[2])
            axes[key] = 3
        elif (times := next((each for each in repeats if int(each.sum()) == len(value)), None)) is not None:
            numbers[key] = torch.arange(count).repeat_interleave(times)
    masks = [each for key, each in whole.items() if "mask" in key and len(each) == count]
    if cells is None and masks:
        cells = (masks[0] != 0).reshape(count, -1).sum(1)
    elif cells is None and isinstance(content, list):
        cells = torch.tensor([sum(map(Tensor.numel, tensors_in(each).values())) for each in content])
    return Items(count, numbers, axes, cells)


def _cells(grid: Tensor) -> Tensor:
    """Four numbers are two grids: one of an overview, and one of its crops."""
    return grid.unflatten(1, (2, 2)).prod(-1).sum(-1) if grid.shape[1] == 4 else grid.prod(-1)


def _lists_counts(value: Any, count: int) -> bool:
    return isinstance(value, list) and len(value) == count and all(type(each) is int for each in value)


def _is_one_strip(key: str, value: Any, cells: Tensor) -> bool:
    """Whether all patches lie side by side, as [1, channels, patch, patches × patch]."""
    is_flat = is_content(key, value) and getattr(value, "ndim", 0) == 4 and len(value) == 1
    return is_flat and value.shape[3] == value.shape[2] * int(cells.sum())


def _by_row(group: Mapping[str, Any], content: Tensor, shape: tuple[int, ...]) -> Items:
    """[rows, images, ...], in which images of zeros fill the shorter rows."""
    kept = content.detach().flatten(2).any(-1).cpu()
    number = (kept.flatten().cumsum(0) - 1).view_as(kept).masked_fill(~kept, -1)
    shapes = {key: tuple(value.shape) for key, value in group.items() if isinstance(value, Tensor)}
    fitting = [key for key, each in shapes.items() if each[:2] == kept.shape or each[:3] == (*shape, kept.shape[1])]
    return Items(int(kept.sum()), dict.fromkeys(fitting, number), {}, None)


def placeholders_of(medium: str, layout: Layout, present: list[str]) -> Tensor:
    """[rows, tokens] Booleans. A video may take an image's placeholders, where the batch has no image."""
    own = layout.modality == MEDIA.index(medium) + 1
    others = torch.tensor([MEDIA.index(each) + 1 for each in present])
    return own if own.any() else (layout.modality > 0) & ~torch.isin(layout.modality, others)


def unfilled(batch: Mapping[str, Any], layout: Layout) -> Tensor:
    """[rows, tokens] Booleans: the placeholders for which the batch holds nothing."""
    groups = groups_of(batch, layout.shape)
    empty = (layout.modality > 0) & layout.real
    if set(loose_inputs(batch, layout)) - {key for group in groups.values() for key in group}:
        return torch.zeros_like(empty)  # It may be pictures under another name.
    for medium in groups:
        empty &= ~placeholders_of(medium, layout, list(groups))
    return empty


def first_tokens(items: Items, filled: Tensor, layout: Layout, *, by_length: bool) -> Tensor | None:
    """Each item's first placeholder, as an index into the flattened batch. None if nothing settles that.

    `by_length` says that an item's tokens go by its size but for rounding, as a clip's do.
    """
    places = filled.flatten().nonzero()[:, 0]
    if not 0 < items.count <= len(places):
        return None
    runs = _runs(filled, layout)
    if len(runs) == items.count:
        return places[runs.cumsum(0) - runs]
    sizes = torch.ones(items.count, dtype=torch.long) if items.sizes is None else items.sizes.clamp(min=1)
    if not (sizes * len(places) % sizes.sum()).any():
        return places[(sizes.cumsum(0) - sizes) * len(places) // sizes.sum()]
    held = layout.owner.flatten()[places].unique_consecutive(return_counts=True)[1]
    if len(held) in (1, items.count):
        return places[held.cumsum(0) - held].expand(items.count)
    starts = _snapped(sizes * len(places) / sizes.sum(), held.cumsum(0) - held) if by_length else None
    return None if starts is None else places[starts]


def _runs(filled: Tensor, layout: Layout) -> Tensor:
    """The length of each stretch of placeholders."""
    opens = filled & (layout.starts | ~filled.roll(1, 1))
    return torch.bincount(opens.flatten().cumsum(0)[filled.flatten()] - 1)


def _snapped(sizes: Tensor, boundaries: Tensor) -> Tensor | None:
    """Where items of about these sizes begin, if one begins near each of the boundaries."""
    starts = sizes.cumsum(0) - sizes
    nearest = (starts - boundaries[:, None]).abs().argmin(1)
    room = _NEAR * torch.minimum(sizes[nearest], sizes[nearest - 1]) + 1
    if ((starts[nearest] - boundaries).abs() > room).any() or len(nearest.unique()) < len(nearest):
        return None
    return torch.zeros(len(sizes), dtype=torch.long).index_copy(0, nearest, boundaries).cummax(0).values


def order_by_size(items: Items, filled: Tensor, layout: Layout) -> Tensor | None:
    """The order in which the items fit their placeholders, where a larger one has fewer than a smaller one."""
    runs = _runs(filled, layout)
    sizes = items.sizes
    if len(runs) != items.count:  # Text parts the frames of one video, so only whole examples can be compared.
        runs = layout.owner[filled].unique_consecutive(return_counts=True)[1]
    if sizes is None or len(runs) != items.count or not ((sizes[:, None] > sizes) & (runs[:, None] < runs)).any():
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
    """Each argument's side, given each item's token. `stated_against` is where the items land, if they were stated."""

    def by_entry(values: Tensor, numbers: Tensor) -> Tensor:
        return torch.where(numbers >= 0, values[numbers], -1)

    owner = torch.where(tokens >= 0, layout.owner.flatten()[tokens], -1)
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
    """The order of the entries, given that of the items. Those of no item stay where they are."""
    entries = torch.arange(len(numbers))
    used = numbers >= 0
    return entries.masked_scatter(used, entries[used][order.argsort()[numbers[used]].argsort(stable=True)])

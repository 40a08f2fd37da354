"""Matching the images and clips of a batch with those that its examples have by themselves."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...layout.align import Tokens, examples_of, unmasked
from ...layout.layout import Layout
from ...layout.media.aux_inputs import MEDIA, AuxInput
from ...layout.media.placeholders import medium_of
from ...layout.modes import Batch
from ...layout.pytrees import tensors_in
from ...layout.unpack import alone
from ...runtime.build_layout import build_layout
from ...runtime.call import Call

#: Two items are the same up to the first share of their size. Up to the second, padding may have changed an edge.
SAME = 1e-3
_ALIKE = 0.1


@dataclass(frozen=True)
class ExampleMedia:
    """One example as it is by itself."""

    tokens: Tokens
    batch: Batch
    #: For each argument that holds content, its images or clips.
    items: dict[str, list[Tensor]]


class _MediaItem(NamedTuple):
    """One image or clip in a batch."""

    #: Its entries in the argument that holds it.
    entries: Tensor
    values: Tensor


class MediaMismatch(NamedTuple):
    """An item that an example lacks, or that is no example's."""

    example: int
    argument: str
    #: False where the shapes differ, so that the values say nothing.
    is_comparable: bool = True


@dataclass
class MediaMatch:
    """The batch's items, compared with one account of the examples."""

    #: For each example of the batch, the one in that account that has its tokens.
    examples: list[ExampleMedia]
    #: By argument, the owner of each entry.
    owners: dict[str, Tensor]
    mismatches: list[MediaMismatch] = field(default_factory=list)
    #: Those that no processing explains: the item is blank, or another of the example's own.
    spoilt: list[MediaMismatch] = field(default_factory=list)


def examples_in_batch(collated: Mapping[str, Any], call: Call) -> Iterator[ExampleMedia]:
    """Yield the examples in the batch of one dataset row. A preference pair takes two rows of it."""
    batch = dict(collated)
    ids = collated["input_ids"].cpu()
    owner = torch.where(unmasked(batch, ids), torch.arange(len(ids))[:, None], -1)
    layout = build_layout(batch, owner, call.placeholders, {})
    for example, tokens in enumerate(layout.tokens):
        items = {key: [item.values for item in own] for key, own in _items_of(example, batch, layout).items()}
        own_batch = batch if layout.count == 1 else alone(batch, layout, tokens)
        yield ExampleMedia(tuple(ids.flatten()[tokens].tolist()), own_batch, items)


def examples_in_rows(rows: Iterable[object], call: Call) -> Iterator[ExampleMedia]:
    """Yield those dataset rows that already hold their tokens, and their pixels or features in the model's own form."""
    for row in rows:
        if not isinstance(row, Mapping) or "input_ids" not in row:
            continue
        with suppress(TypeError, ValueError, RuntimeError):  # It holds files or PIL images.
            batch = {"input_ids": torch.as_tensor(row["input_ids"]).view(1, -1)}
            for key, value in row.items():
                if medium_of(key) and value is not None:
                    batch[key] = _with_axes_of(call.batch.get(key), torch.as_tensor(value))
            yield from examples_in_batch(batch, call)


def _with_axes_of(argument: object, value: Tensor) -> Tensor:
    missing = getattr(argument, "ndim", value.ndim) - value.ndim
    return value[(None,) * missing] if missing >= 0 else value.flatten(0, -missing)


def content_inputs(layout: Layout) -> dict[str, AuxInput]:
    """Return the arguments that hold pixels or features, and not their sizes or masks."""
    return {key: aux for key, aux in layout.aux_inputs.items() if aux.is_content and aux.medium in (*MEDIA, "input")}


def _items_of(example: int, batch: Batch, layout: Layout) -> dict[str, list[_MediaItem]]:
    """Return the example's items by argument. The entries of one item enter at one token."""
    items: dict[str, list[_MediaItem]] = {}
    for key, aux in content_inputs(layout).items():
        items[key] = []
        own = aux.entries([example])
        if not len(own):
            continue
        _, sizes = aux.tokens.flatten()[own].unique_consecutive(return_counts=True)
        for entries in own.split(sizes.tolist()):
            items[key].append(_MediaItem(entries, _as_tensor(aux.take(batch[key], entries, 0, entries))))
    return items


def _as_tensor(item: Tensor | list[Any]) -> Tensor:
    """Return one tensor for a list of images, or of lists of them."""
    if isinstance(item, Tensor):
        return item
    parts = list(tensors_in(item).values())
    if len(parts) == 1:
        return parts[0][None]
    return torch.cat([part.flatten() for part in parts])[None]


def distance(given: Tensor, expected: Tensor) -> float:
    """Return how far apart two items are, as a share of their size. A collator may have padded the given one."""
    if given.ndim != expected.ndim or len(given) != len(expected):
        return float("inf")
    if any(size < needed for size, needed in zip(given.shape, expected.shape, strict=True)):
        return float("inf")
    unpadded = given[tuple(map(slice, expected.shape))].double()
    expected = expected.to(given).double()
    return float((unpadded - expected).norm() / expected.norm().clamp(min=1e-30))


def match_media(call: Call, known: list[ExampleMedia], *, once: bool) -> MediaMatch | None:
    """Compare the call's items with those of the `known` examples. Return None unless each of its own is among them.

    With `once`, examples of equal text are matched with different ones.
    """
    given = [_items_of(example, call.batch, call.layout) for example in range(call.layout.count)]
    candidates = []
    for items, alignment in zip(given, examples_of(call.tokens, call.layout), strict=True):
        alike = [number for number, other in enumerate(known) if _is_cut_of(alignment.example, other.tokens)]
        if not alike:
            return None
        candidates.append(sorted((_largest_distance(items, known[number]), number) for number in alike))
    aux_inputs = content_inputs(call.layout)
    examples = [known[number] for number in _nearest(candidates, once=once)]
    match = MediaMatch(examples, {key: aux.owner.clone() for key, aux in aux_inputs.items()})
    for number, example in enumerate(examples):
        for key in dict.fromkeys([*aux_inputs, *example.items]):
            _match_items(match, number, key, given[number].get(key, []))
    return match


def _nearest(candidates: list[list[tuple[float, int]]], *, once: bool) -> list[int]:
    """Choose one of each example's (distance, number) pairs, which are sorted. The nearest example chooses first."""
    chosen: dict[int, int] = {}
    for example in sorted(range(len(candidates)), key=lambda example: candidates[example]):
        numbers = [number for _, number in candidates[example]]
        free = [number for number in numbers if not once or number not in chosen.values()]
        chosen[example] = (free or numbers)[0]
    return [chosen[example] for example in range(len(candidates))]


def _is_cut_of(example: Tokens, whole: Tokens) -> bool:
    """Return whether a packer made `example` of `whole`. It may cut it short, or close it with one more token."""
    return whole[: len(example)] == example or whole == example[:-1]


def _largest_distance(given: dict[str, list[_MediaItem]], example: ExampleMedia) -> float:
    distances = []
    for key, items in given.items():
        pairs = zip(items, example.items.get(key, []), strict=False)
        distances += [distance(item.values, expected) for item, expected in pairs]
    return max(distances, default=0.0)


def _match_items(match: MediaMatch, example: int, key: str, given: list[_MediaItem]) -> None:
    """Record in `match` each of an example's items that is another example's, or nobody's."""
    expected = match.examples[example].items.get(key, [])
    if expected and not given:
        match.mismatches.append(MediaMismatch(example, key))
    for place, (entries, item) in enumerate(given):
        apart = distance(item, expected[place]) if place < len(expected) else float("inf")
        if apart <= SAME:
            continue
        near = max(SAME, min(_ALIKE, apart * _ALIKE))  # Noise may have been added.
        owner = _other_owner(match, example, key, item, near)
        if owner is not None:
            match.owners[key].view(-1)[entries] = owner
        elif apart > _ALIKE:
            is_comparable = place < len(expected) and item.shape == expected[place].shape
            match.mismatches.append(MediaMismatch(example, key, is_comparable))
            is_blank = item.min() == item.max() and all(own.min() < own.max() for own in expected)
            is_out_of_order = any(distance(item, own) <= SAME for own in expected)
            if expected and (is_blank or is_out_of_order):
                match.spoilt.append(MediaMismatch(example, key))


def _other_owner(match: MediaMatch, example: int, key: str, item: Tensor, near: float) -> int | None:
    for number, other in enumerate(match.examples):
        if number != example and any(distance(item, theirs) <= near for theirs in other.items.get(key, [])):
            return number
    return None

"""Whose pictures and clips a trainer's batch holds, going by the dataset's rows and not by the batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...codes import finding
from ...evidence.record import Evidence, numbered, weighed
from ...measures import not_covered, probed
from ...models.call import Call
from ...models.owning import owned
from ...packing.layout import Layout
from ...packing.media import medium_of
from ...packing.modes import Batch
from ...packing.sides import MEDIA, Side
from ...packing.stacking import joined_media
from ...packing.tracking import Tokens, examples_of, unmasked

_PART = "whether each example gets its own images and audio"
#: Two items are the same up to the first share of their size. Up to the second, padding may have changed an edge.
_SAME, _ALIKE = 1e-3, 0.1


@dataclass(frozen=True)
class Single:
    """One example as it is by itself."""

    tokens: Tokens
    batch: Batch
    #: For each argument that holds content, its images or clips.
    items: dict[str, list[Tensor]]


def single_of(batch: Mapping[str, Any], call: Call) -> Single:
    """From a batch of one example."""
    ids = batch["input_ids"]
    real = unmasked(dict(batch), ids)
    layout = owned(dict(batch), real.long() - 1, call.placeholders, {})
    items = {key: [item for _, item in _items(batch[key], side, 0)] for key, side in _contents(layout).items()}
    return Single(tuple(ids.cpu()[real].tolist()), dict(batch), items)


def singles_in(rows: Iterable[Any], call: Call) -> Iterator[Single]:
    """Those rows that already hold their tokens, and their pixels or features in the model's own form."""
    for row in rows:
        if isinstance(row, Mapping) and "input_ids" in row:
            with suppress(TypeError, ValueError, RuntimeError):  # It holds files or PIL images.
                batch = {"input_ids": torch.as_tensor(row["input_ids"]).view(1, -1)}
                for key in (key for key in row if medium_of(key) and row[key] is not None):
                    batch[key] = _with_axes(torch.as_tensor(row[key]), call.batch.get(key))
                yield single_of(batch, call)


def _with_axes(value: Tensor, like: Any) -> Tensor:
    missing = getattr(like, "ndim", value.ndim) - value.ndim
    return value[(None,) * missing] if missing >= 0 else value.flatten(0, -missing)


def _contents(layout: Layout) -> dict[str, Side]:
    return {key: side for key, side in layout.sides.items() if side.is_content and side.medium in (*MEDIA, "input")}


def _items(value: Tensor, side: Side, example: int) -> list[tuple[Tensor, Tensor]]:
    """(entries, values) of each item of the example. Those of one item enter at one token."""
    own, tokens = side.entries([example]), side.tokens.flatten()
    groups = own.split(tokens[own].unique_consecutive(return_counts=True)[1].tolist()) if len(own) else ()
    return [(entries, side.take(value, entries, 0, entries)) for entries in groups]


def _distance(given: Tensor, wanted: Tensor) -> float:
    """As a share of their size. A collator may have padded the given one."""
    if given.ndim != wanted.ndim or len(given) != len(wanted) or any(map(int.__lt__, given.shape, wanted.shape)):
        return float("inf")
    cut, wanted = given[tuple(map(slice, wanted.shape))].double(), wanted.to(given).double()
    return float((cut - wanted).norm() / wanted.norm().clamp(min=1e-30))


@dataclass
class _Match:
    """The batch's items, held against one account of the examples."""

    #: For each example, the single that has its tokens.
    own: list[Single]
    #: By argument, the owner of each entry.
    owners: dict[str, Tensor]
    #: (example, argument, whether the shapes agree) wherever an item is missing, or nobody's.
    unexplained: list[tuple[int, str, bool]]


def _match(call: Call, singles: list[Single]) -> _Match | None:
    """None unless every example is among the singles."""
    sides, own = _contents(call.layout), []
    given = [
        {key: _items(call.batch[key], side, example) for key, side in sides.items()}
        for example in range(call.layout.count)
    ]
    for items, placed in zip(given, examples_of(call.tokens, call.layout), strict=True):
        alike = [each for each in singles if _is_cut_of(placed.example, each.tokens)]
        if not alike:
            return None
        own.append(min(alike, key=lambda single: _worst(items, single)))
    found = _Match(own, {key: side.owner.clone() for key, side in sides.items()}, [])
    for example, single in enumerate(own):
        for key in dict.fromkeys([*sides, *single.items]):
            _match_items(found, example, key, given[example].get(key, []))
    return found


def _is_cut_of(example: Tokens, whole: Tokens) -> bool:
    """A packer may cut an example short, or close it with one more token."""
    return whole[: len(example)] == example or whole == example[:-1]


def _worst(items: dict[str, list[tuple[Tensor, Tensor]]], single: Single) -> float:
    pairs = [zip(items[key], single.items.get(key, []), strict=False) for key in items]
    return max((_distance(given, wanted) for each in pairs for (_, given), wanted in each), default=0.0)


def _match_items(found: _Match, example: int, key: str, given: list[tuple[Tensor, Tensor]]) -> None:
    wanted = found.own[example].items.get(key, [])
    if wanted and not given:
        found.unexplained.append((example, key, True))
    for place, (entries, item) in enumerate(given):
        distance = _distance(item, wanted[place]) if place < len(wanted) else float("inf")
        if distance <= _SAME:
            continue
        others = (
            number
            for number, single in enumerate(found.own)
            if number != example and any(_distance(item, each) <= _SAME for each in single.items.get(key, []))
        )
        if (owner := next(others, None)) is not None:
            found.owners[key].view(-1)[entries] = owner
        elif distance > _ALIKE:
            found.unexplained.append((example, key, place < len(wanted) and item.shape == wanted[place].shape))


def with_true_owners(call: Call, ready: list[Single], collated: Callable[[int], list[Single]]) -> tuple[Call, Evidence]:
    """`ready` are rows in the model's form. `collated` gives, under a seed, what the collator makes of each alone."""
    found = _match(call, ready) if any(single.items for single in ready) else None
    if found is None or (found.unexplained and _contents(call.layout)):
        found = _match(call, first := collated(0))
        if found is not None and found.unexplained and _is_random(first, collated(1)):
            note = "The collator changes them at random, so they cannot be held against the dataset's."
            return call, weighed("media", coverage=[not_covered(_PART, note)])
    if found is None:
        note = "The dataset's rows are packed already. Pass the examples, with their pixel_values, as source=."
        return call, weighed("media", coverage=[not_covered(_PART, note)])
    if any(not torch.equal(owner, call.layout.sides[key].owner) for key, owner in found.owners.items()):
        return _restated(call, found), weighed("media")
    if wrong := [(example, key) for example, key, is_comparable in found.unexplained if is_comparable]:
        who = numbered(sorted({example for example, _ in wrong}))
        message = f"In {who}, {wrong[0][1]} is missing, or is not what the same row of the dataset gets by itself."
        fix = "Have the collator pass on each row's own images and audio, in their order."
        return call, weighed("media", [finding("input-unlike-source", message, fix=fix)])
    if found.unexplained:
        note = "The collator gives them other shapes in a batch, so they cannot be held against the dataset's."
        return call, weighed("media", coverage=[not_covered(_PART, note)])
    return call, weighed("media", coverage=[probed(_PART, "Each was held against its row of the dataset.")])


def _is_random(first: list[Single], second: list[Single]) -> bool:
    pairs = [(a.items[key], b.items.get(key, [])) for a, b in zip(first, second, strict=False) for key in a.items]
    return any(
        len(ours) != len(theirs) or max(map(_distance, ours, theirs), default=0) > _SAME for ours, theirs in pairs
    )


def _restated(call: Call, found: _Match) -> Call:
    """The call with each item owned as the dataset says, and with what the batch should have held."""
    call = call.owned_afresh(call.batch, stated=found.owners)
    truth = joined_media([single.batch for single in found.own])
    sides = {
        key: replace(side, truth=truth[key].to(call.batch[key]) if torch.is_tensor(truth[key]) else truth[key])
        for key, side in call.layout.sides.items()
        if key in truth
    }
    return replace(call, layout=Layout(call.layout.owner, call.layout.sides | sides, call.layout.filled))

"""Matching the pictures and clips of a batch with those that its examples have by themselves."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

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
class Single:
    """One example as it is by itself."""

    tokens: Tokens
    batch: Batch
    #: For each argument that holds content, its images or clips.
    items: dict[str, list[Tensor]]


def singles_of(made: Mapping[str, Any], call: Call) -> Iterator[Single]:
    """From the batch of one row of the dataset. A preference pair takes two rows of it."""
    batch = dict(made)
    ids = made["input_ids"].cpu()
    owner = torch.where(unmasked(batch, ids), torch.arange(len(ids))[:, None], -1)
    layout = build_layout(batch, owner, call.placeholders, {})
    for example, tokens in enumerate(layout.tokens):
        items = {key: [item for _, item in _items(batch[key], aux, example)] for key, aux in contents(layout).items()}
        own = batch if layout.count == 1 else alone(batch, layout, tokens)
        yield Single(tuple(ids.flatten()[tokens].tolist()), own, items)


def singles_in(rows: Iterable[Any], call: Call) -> Iterator[Single]:
    """Those rows that already hold their tokens, and their pixels or features in the model's own form."""
    for row in rows:
        if isinstance(row, Mapping) and "input_ids" in row:
            with suppress(TypeError, ValueError, RuntimeError):  # It holds files or PIL images.
                batch = {"input_ids": torch.as_tensor(row["input_ids"]).view(1, -1)}
                for key in (key for key in row if medium_of(key) and row[key] is not None):
                    batch[key] = _with_axes(torch.as_tensor(row[key]), call.batch.get(key))
                yield from singles_of(batch, call)


def _with_axes(value: Tensor, like: Any) -> Tensor:
    missing = getattr(like, "ndim", value.ndim) - value.ndim
    return value[(None,) * missing] if missing >= 0 else value.flatten(0, -missing)


def contents(layout: Layout) -> dict[str, AuxInput]:
    return {key: aux for key, aux in layout.aux_inputs.items() if aux.is_content and aux.medium in (*MEDIA, "input")}


def _items(value: Tensor, aux: AuxInput, example: int) -> list[tuple[Tensor, Tensor]]:
    """(entries, values) of each item of the example. Those of one item enter at one token."""
    own = aux.entries([example])
    tokens = aux.tokens.flatten()
    groups = own.split(tokens[own].unique_consecutive(return_counts=True)[1].tolist()) if len(own) else ()
    taken = [aux.take(value, entries, 0, entries) for entries in groups]
    return [(entries, _flat(each)) for entries, each in zip(groups, taken, strict=True)]


def _flat(item: Tensor | list[Any]) -> Tensor:
    """From a list of pictures, or of lists of them."""
    if isinstance(item, Tensor):
        return item
    parts = list(tensors_in(item).values())
    return parts[0][None] if len(parts) == 1 else torch.cat([part.flatten() for part in parts])[None]


def distance(given: Tensor, wanted: Tensor) -> float:
    """As a share of their size. A collator may have padded the given one."""
    if given.ndim != wanted.ndim or len(given) != len(wanted) or any(map(int.__lt__, given.shape, wanted.shape)):
        return float("inf")
    cut = given[tuple(map(slice, wanted.shape))].double()
    wanted = wanted.to(given).double()
    return float((cut - wanted).norm() / wanted.norm().clamp(min=1e-30))


@dataclass
class Match:
    """The batch's items, held against one account of the examples."""

    #: For each example, the single that has its tokens.
    own: list[Single]
    #: By argument, the owner of each entry.
    owners: dict[str, Tensor]
    #: (example, argument, whether the shapes agree) wherever an item is missing, or nobody's.
    unexplained: list[tuple[int, str, bool]] = field(default_factory=list)
    #: (example, argument) where no processing explains an item: it is blank, or another of the example's own.
    spoilt: list[tuple[int, str]] = field(default_factory=list)


def match(call: Call, singles: list[Single], *, once: bool) -> Match | None:
    """None unless every example is among the singles. With `once`, examples of equal text take different ones."""
    aux_inputs = contents(call.layout)
    candidates = []
    given = [
        {key: _items(call.batch[key], aux, example) for key, aux in aux_inputs.items()}
        for example in range(call.layout.count)
    ]
    for items, placed in zip(given, examples_of(call.tokens, call.layout), strict=True):
        alike = [number for number, each in enumerate(singles) if _is_cut_of(placed.example, each.tokens)]
        if not alike:
            return None
        candidates.append(sorted((_worst(items, singles[number]), number) for number in alike))
    own = [singles[number] for number in _nearest(candidates, once=once)]
    found = Match(own, {key: aux.owner.clone() for key, aux in aux_inputs.items()})
    for example, single in enumerate(own):
        for key in dict.fromkeys([*aux_inputs, *single.items]):
            _match_items(found, example, key, given[example].get(key, []))
    return found


def _nearest(candidates: list[list[tuple[float, int]]], *, once: bool) -> list[int]:
    """Each example has (distance, single) pairs, nearest first. The example with the nearest chooses first."""
    chosen: dict[int, int] = {}
    for example in sorted(range(len(candidates)), key=candidates.__getitem__):
        numbers = [number for _, number in candidates[example]]
        chosen[example] = next((each for each in numbers if not once or each not in chosen.values()), numbers[0])
    return [chosen[example] for example in range(len(candidates))]


def _is_cut_of(example: Tokens, whole: Tokens) -> bool:
    """A packer may cut an example short, or close it with one more token."""
    return whole[: len(example)] == example or whole == example[:-1]


def _worst(items: dict[str, list[tuple[Tensor, Tensor]]], single: Single) -> float:
    pairs = [zip(items[key], single.items.get(key, []), strict=False) for key in items]
    return max((distance(given, wanted) for each in pairs for (_, given), wanted in each), default=0.0)


def _match_items(found: Match, example: int, key: str, given: list[tuple[Tensor, Tensor]]) -> None:
    wanted = found.own[example].items.get(key, [])
    if wanted and not given:
        found.unexplained.append((example, key, True))
    for place, (entries, item) in enumerate(given):
        apart = distance(item, wanted[place]) if place < len(wanted) else float("inf")
        if apart <= SAME:
            continue
        near = max(SAME, min(_ALIKE, apart * _ALIKE))  # Noise may have been added.
        others = (
            number
            for number, single in enumerate(found.own)
            if number != example and any(distance(item, each) <= near for each in single.items.get(key, []))
        )
        owner = next(others, None)
        if owner is not None:
            found.owners[key].view(-1)[entries] = owner
        elif apart > _ALIKE:
            found.unexplained.append((example, key, place < len(wanted) and item.shape == wanted[place].shape))
            is_blank = item.min() == item.max() and all(each.min() < each.max() for each in wanted)
            if wanted and (is_blank or any(distance(item, each) <= SAME for each in wanted)):
                found.spoilt.append((example, key))

"""Whose pictures and clips a batch holds, going by the dataset's rows and not by the batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch

from ...codes import finding
from ...evidence import Evidence, numbered
from ...layout.layout import Layout
from ...layout.stack import joined_media
from ...measures import not_covered, probed
from ...runtime.call import Call
from .matching import SAME, Match, Single, contents, distance, match, singles_in, singles_of

_PART = "whether each example gets its own images and audio"
#: A collator may change few pictures at random, so before a fault is named, each row is collated this often.
_DRAWS = 24


def with_true_owners(
    call: Call, rows: Sequence[Any], alone: Iterator[list[Any]], *, source: Sequence[Any] = ()
) -> tuple[Call, Evidence]:
    """`rows` are what the collator was given, `alone` what it makes of each, and `source` what they were packed of."""
    ready = list(singles_in(rows, call))
    held = match(call, ready, once=True) if any(single.items for single in ready) else None
    ready = [*singles_in(source, call), *ready]
    if held is None and any(single.items for single in ready):
        held = match(call, ready, once=False)
    if held is not None and not (held.unexplained and contents(call.layout)):
        return _judged(call, held, "its row of the dataset")

    draws = ([single for batch in each for single in singles_of(batch, call)] for each in islice(alone, _DRAWS))
    found = match(call, first := next(draws), once=True)
    if found is None:
        return call, _left_out("The rows are packed already, and no source holds each example's own pixel_values.")
    found.unexplained += [(example, key, True) for example, key in held.spoilt] if held is not None else []
    is_suspect = found.unexplained or _is_mixed_up(call, found)
    if is_suspect and (other := next((each for each in draws if _differ(first, each)), None)) is not None:
        found = match(call, [*first, *other, *chain.from_iterable(draws)], once=False)
        if found is None or not _is_mixed_up(call, found):
            return call, _left_out("The collator changes them at random, so they cannot be held against the dataset's.")
    return _judged(call, found, "what the collator makes of its row alone")


def _judged(call: Call, found: Match, truth: str) -> tuple[Call, Evidence]:
    if _is_mixed_up(call, found):
        return _restated(call, found), Evidence.from_findings("media")
    wrong = [(example, key) for example, key, is_comparable in found.unexplained if is_comparable]
    if wrong:
        who = numbered(sorted({example for example, _ in wrong}))
        message = f"In {who}, {wrong[0][1]} is missing, out of order, or not what its row of the dataset has."
        fix = "Have the collator pass on each row's own images and audio, in their order."
        return call, Evidence.from_findings("media", [finding("input-unlike-source", message, fix=fix)])
    if found.unexplained:
        return call, _left_out("The collator gives them other shapes in a batch, so they cannot be compared.")
    return call, Evidence.from_findings("media", coverage=[probed(_PART, f"Each was held against {truth}.")])


def _left_out(note: str) -> Evidence:
    return Evidence.from_findings("media", coverage=[not_covered(_PART, note)])


def _is_mixed_up(call: Call, found: Match) -> bool:
    return any(not torch.equal(owner, call.layout.aux_inputs[key].owner) for key, owner in found.owners.items())


def _differ(first: list[Single], second: list[Single]) -> bool:
    pairs = [(a.items[key], b.items.get(key, [])) for a, b in zip(first, second, strict=False) for key in a.items]
    return any(len(ours) != len(theirs) or max(map(distance, ours, theirs), default=0) > SAME for ours, theirs in pairs)


def _restated(call: Call, found: Match) -> Call:
    """The call with each item owned as the dataset says, and with what the batch should have held."""
    call = call.with_rebuilt_layout(call.batch, stated=found.owners)
    truth = joined_media([single.batch for single in found.own])
    for key in truth.keys() & call.batch.keys():
        if torch.is_tensor(truth[key]):
            truth[key] = truth[key].to(call.batch[key]) if torch.is_tensor(call.batch[key]) else list(truth[key])
    aux_inputs = {key: replace(aux, truth=truth[key]) for key, aux in call.layout.aux_inputs.items() if key in truth}
    return replace(call, layout=Layout(call.layout.owner, call.layout.aux_inputs | aux_inputs, call.layout.modality))

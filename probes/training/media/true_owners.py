"""Whose images and clips a batch holds, going by the dataset's rows and not by the batch.

An image of another example in the batch `leaks`. One that is missing, blank or out of order `differs`. Each row is
collated up to 24 times, to tell whether the collator changes images at random.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import torch

from ...codes import finding
from ...evidence import Evidence, numbered
from ...layout.align import examples_of
from ...layout.layout import Layout
from ...layout.media.placeholders import has_media
from ...layout.modes import Batch
from ...layout.stack import joined_media
from ...measures import not_covered, probed
from ...runtime.call import Call
from ..batches import SampledBatch, collated_alone
from ..calls import PlacedCall
from ..loop import TrainingLoop
from ..provenance.columns import DatasetRow
from ..provenance.source import SourceExamples
from .matching import (
    SAME,
    ExampleMedia,
    MediaMatch,
    content_inputs,
    distance,
    examples_in_batch,
    examples_in_rows,
    match_media,
)

_PART = "whether each example gets its own images and audio"
#: A collator may change few images at random, so before a fault is named, each row is collated this often.
_DRAWS = 24


def with_source_media(
    placed: list[PlacedCall], batch: SampledBatch, loop: TrainingLoop, source: SourceExamples | None
) -> tuple[list[PlacedCall], list[Evidence]]:
    """Apply `with_true_owners` to each call of a step on `batch` that has images or audio."""
    calls = []
    evidence = []
    for placed_call in placed:
        call = placed_call.call
        if call is not None and _has_media_to_compare(call):
            alone = collated_alone(loop.repacker(batch), batch.separate_rows)
            call, of_call = with_true_owners(call, batch.features, alone, source=_source_rows(call, source))
            evidence.append(of_call)
        calls.append(replace(placed_call, call=call))
    return calls, evidence


def _has_media_to_compare(call: Call) -> bool:
    return (has_media(call.batch) or bool(call.layout.modality.any())) and not call.tokens.is_floating_point()


def _source_rows(call: Call, source: SourceExamples | None) -> list[DatasetRow]:
    if source is None:
        return []
    alignments = examples_of(call.tokens, call.layout)
    return [row for alignment in alignments for row in source.rows_holding(alignment.example)]


def with_true_owners(
    call: Call, rows: Sequence[object], alone: Iterator[list[Batch]], *, source: Sequence[object] = ()
) -> tuple[Call, Evidence]:
    """Return the call with each image owned by the example whose row it came from, and what the comparison showed.

    `rows` are what the collator was given, `alone` what it makes of each, and `source` what they were packed of.
    """
    by_rows = _match_with_rows(call, rows, source)
    if by_rows is not None and not (by_rows.mismatches and content_inputs(call.layout)):
        return _conclude(call, by_rows, "its row of the dataset")

    draws = (_examples_in(batches, call) for batches in islice(alone, _DRAWS))
    first = next(draws)
    match = match_media(call, first, once=True)
    if match is None:
        return call, _left_out("The rows are packed already, and no source holds each example's own pixel_values.")
    if by_rows is not None:
        match.mismatches += by_rows.spoilt
    if match.mismatches or _is_mixed_up(call, match):
        different = next((draw for draw in draws if _differ(first, draw)), None)
        if different is not None:
            match = match_media(call, [*first, *different, *chain.from_iterable(draws)], once=False)
            if match is None or not _is_mixed_up(call, match):
                note = "The collator changes them at random, so they cannot be compared with the dataset's."
                return call, _left_out(note)
    return _conclude(call, match, "what the collator makes of its row alone")


def _match_with_rows(call: Call, rows: Sequence[object], source: Sequence[object]) -> MediaMatch | None:
    """Compare with the dataset's rows, or else with the source's too, where they hold their pixels or features."""
    known = list(examples_in_rows(rows, call))
    if any(example.items for example in known):
        match = match_media(call, known, once=True)
        if match is not None:
            return match
    known = [*examples_in_rows(source, call), *known]
    return match_media(call, known, once=False) if any(example.items for example in known) else None


def _examples_in(batches: list[Batch], call: Call) -> list[ExampleMedia]:
    return [example for batch in batches for example in examples_in_batch(batch, call)]


def _conclude(call: Call, match: MediaMatch, reference: str) -> tuple[Call, Evidence]:
    if _is_mixed_up(call, match):
        return _with_owners(call, match), Evidence.from_findings("media")
    wrong = [mismatch for mismatch in match.mismatches if mismatch.is_comparable]
    if wrong:
        who = numbered(sorted({mismatch.example for mismatch in wrong}))
        message = f"In {who}, {wrong[0].argument} is missing, out of order, or not what its row of the dataset has."
        fix = "Have the collator pass on each row's own images and audio, in their order."
        return call, Evidence.from_findings("media", [finding("input-unlike-source", message, fix=fix)])
    if match.mismatches:
        return call, _left_out("The collator gives them other shapes in a batch, so they cannot be compared.")
    return call, Evidence.from_findings("media", coverage=[probed(_PART, f"Each was compared with {reference}.")])


def _left_out(note: str) -> Evidence:
    return Evidence.from_findings("media", coverage=[not_covered(_PART, note)])


def _is_mixed_up(call: Call, match: MediaMatch) -> bool:
    """Return whether some example was handed another's item."""
    return any(not torch.equal(owner, call.layout.aux_inputs[key].owner) for key, owner in match.owners.items())


def _differ(first: list[ExampleMedia], second: list[ExampleMedia]) -> bool:
    """Return whether two runs of the collator gave any example other items."""
    for example, again in zip(first, second, strict=False):
        for key, items in example.items.items():
            others = again.items.get(key, [])
            if len(items) != len(others) or max(map(distance, items, others), default=0) > SAME:
                return True
    return False


def _with_owners(call: Call, match: MediaMatch) -> Call:
    """Return the call with each item owned as the dataset says, and with what the batch should have held."""
    call = call.with_rebuilt_layout(call.batch, stated=match.owners)
    truth = joined_media([example.batch for example in match.examples])
    for key in truth.keys() & call.batch.keys():
        if torch.is_tensor(truth[key]):
            truth[key] = truth[key].to(call.batch[key]) if torch.is_tensor(call.batch[key]) else list(truth[key])
    aux_inputs = {key: replace(aux, truth=truth[key]) for key, aux in call.layout.aux_inputs.items() if key in truth}
    return replace(call, layout=Layout(call.layout.owner, call.layout.aux_inputs | aux_inputs, call.layout.modality))

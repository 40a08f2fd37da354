"""Holding the images and audio of a step's calls against the dataset."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...evidence import Evidence
from ...layout.align import examples_of
from ...layout.media.placeholders import has_media
from ...runtime.call import Call
from ..calls import PlacedCall
from ..provenance.boundaries import Boundaries
from ..provenance.media import with_true_owners
from .sampling import SampledBatch, each_alone


def with_source_media(
    trainer: Any, placed: list[PlacedCall], entry: SampledBatch, boundaries: Boundaries
) -> tuple[list[PlacedCall], list[Evidence]]:
    """The calls, with each image owned by the example whose row it came from."""
    calls = []
    evidence = []
    for each in placed:
        call = each.call
        has_any = call is not None and (has_media(call.batch) or call.layout.modality.any())
        if call is not None and has_any and not call.tokens.is_floating_point():
            rows = [*_source_rows(call, boundaries)]
            call, found = with_true_owners(call, entry.features, each_alone(trainer, entry), source=rows)
            evidence.append(found)
        calls.append(replace(each, call=call))
    return calls, evidence


def _source_rows(call: Call, boundaries: Boundaries) -> Iterator[Any]:
    if boundaries.examples is not None:
        for each in examples_of(call.tokens, call.layout):
            yield from boundaries.examples.whole_rows(each.example)

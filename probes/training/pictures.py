"""Holding the images and audio of a step's calls against the dataset."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..evidence.record import Evidence
from ..models.call import Call
from ..packing.media import has_media
from ..packing.tracking import examples_of
from .calls import Placed
from .drawing import Drawn, each_alone
from .truth.boundaries import Boundaries
from .truth.media import with_true_owners


def with_source_media(
    trainer: Any, placed: list[Placed], entry: Drawn, boundaries: Boundaries
) -> tuple[list[Placed], list[Evidence]]:
    """The calls, with each image owned by the example whose row it came from."""
    calls, evidence = [], []
    for each in placed:
        call = each.call
        has_any = call is not None and (has_media(call.batch) or call.layout.filled.any())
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

"""A sharded trainer's ranks probe one rank's batches at a time, together."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...runtime.distributed.lockstep import from_every_rank, from_leader
from ..provenance.boundaries import Boundaries
from .sampling import SampledBatch

#: Every rank waits through every turn, so only this many ranks with batches of one form get one.
_MOST_ALIKE = 2


def leaders(window: list[SampledBatch]) -> list[int]:
    """The ranks whose batches are probed: the first of each form, and the last."""
    forms = from_every_rank(tuple(_form(window[0].inputs)))
    ranks = [[rank for rank, each in enumerate(forms) if each == form] for form in dict.fromkeys(forms)]
    return sorted({rank for alike in ranks for rank in (*alike[: _MOST_ALIKE - 1], alike[-1])})


def _form(inputs: Any) -> Iterator[Any]:
    for key, value in sorted(inputs.items()) if isinstance(inputs, Mapping) else ():
        yield key, value.ndim if isinstance(value, Tensor) else type(value).__name__
        if key == "attention_mask" and isinstance(value, Tensor):
            yield bool(value.all())


def leaders_batches(
    window: list[SampledBatch], boundaries: Boundaries, device: torch.device
) -> tuple[list[SampledBatch], Boundaries]:
    """The leader's batches, and its account of their examples. Each rank keeps its own collator."""
    sent = from_leader([(entry.inputs, entry.given, entry.collator is not None) for entry in window], device)
    collator = next((entry.collator for entry in window if entry.collator is not None), None)
    examples = boundaries.examples
    if len(set(from_every_rank(examples and (len(examples.tokens), int(examples.tokens.sum()))))) > 1:
        examples = from_leader(examples, device)
    marks, failed = from_leader((boundaries.marks, boundaries.source_failed), device)
    theirs = replace(boundaries.aside(), examples=examples, marks=marks, source_failed=failed)
    return [SampledBatch(inputs, given, collator if watched else None) for inputs, given, watched in sent], theirs

"""A sharded trainer's ranks probe one rank's batches at a time, together."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..runtime.distributed.lockstep import from_every_rank, from_leader
from ..runtime.state import entries_kept
from .batches import SampledBatch
from .provenance.facts import DatasetFacts


def leaders(window: list[SampledBatch]) -> list[int]:
    """Return the ranks whose batches are probed.

    Every rank waits through every turn, so of the ranks with batches of one form only the first and the last get one.
    """
    ranks_by_form = defaultdict(list)
    for rank, form in enumerate(from_every_rank(_form(window[0].inputs))):
        ranks_by_form[form].append(rank)
    return sorted({rank for ranks in ranks_by_form.values() for rank in (ranks[0], ranks[-1])})


def _form(inputs: object) -> Hashable:
    """Return the batch's keys, the kind of each value, and whether its mask hides anything."""
    if not isinstance(inputs, Mapping):
        return ()
    form: list[Hashable] = []
    for key, value in sorted(inputs.items()):
        form.append((key, value.ndim if isinstance(value, Tensor) else type(value).__name__))
        if key == "attention_mask" and isinstance(value, Tensor):
            form.append(bool(value.all()))
    return tuple(form)


def leaders_batches(window: list[SampledBatch], facts: DatasetFacts) -> tuple[list[SampledBatch], DatasetFacts]:
    """Return the leader's batches, and what it knows of their examples. Each rank keeps its own collator."""
    device = facts.phase.device
    sent = from_leader([(batch.inputs, batch.given, batch.collator is not None) for batch in window], device)
    collator = next((batch.collator for batch in window if batch.collator is not None), None)
    batches = [SampledBatch(inputs, given, collator if has_collator else None) for inputs, given, has_collator in sent]

    source = facts.source
    checksum = None if source is None else (len(source.index.tokens), int(source.index.tokens.sum()))
    if len(set(from_every_rank(checksum))) > 1:  # A source may be large, so it is sent only if the ranks' differ.
        source = from_leader(source, device)
    hints, source_failed = from_leader((facts.hints, facts.source_failed), device)
    return batches, replace(facts, source=source, hints=hints, source_failed=source_failed)


@contextmanager
def leaders_settings(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Give the model's configs the leader's switches for the block. A callback may have set them on one rank only."""
    configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
    holders = [vars(config) for config in configs.values() if hasattr(config, "__dict__")]
    own = [{name: value for name, value in holder.items() if type(value) in (bool, str)} for holder in holders]
    with entries_kept(*holders):
        for holder, switches in zip(holders, from_leader(own, device), strict=True):
            holder.update(switches)
        yield

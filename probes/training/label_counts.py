"""The label audit of a trainer's step, whose labels may never reach the model, and span batches and ranks."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..checks.label_audit import audit_labels, token_count
from ..layout.roles import IGNORED
from ..results import Finding
from ..runtime.call import Call
from ..runtime.distributed.lockstep import from_every_rank
from .batches import SampledBatch
from .provenance.batch_examples import batch_layout, count_examples
from .provenance.columns import ids_in
from .provenance.facts import DatasetFacts
from .recording import RecordedStep


class LabelCounts(NamedTuple):
    """Sums over all the batches that share a `num_items_in_batch`."""

    labels: int = 0
    #: Those that are not first in their row, and those that are not first in their example.
    shifted: int = 0
    within_examples: int = 0
    examples: int = 0


def count_labels(window: list[SampledBatch], facts: DatasetFacts) -> LabelCounts:
    """Count the labels of one update. Every rank must call this."""
    counts = [_count_batch(batch, facts) for batch in window]
    if facts.phase.counts_tokens_across_ranks:
        counts = [count for of_rank in from_every_rank(counts) for count in of_rank]
    return LabelCounts(*map(sum, zip(*counts, strict=True)))


def _count_batch(batch: SampledBatch, facts: DatasetFacts) -> LabelCounts:
    labels = _unshifted_labels(batch)
    if labels is None:
        return LabelCounts()
    is_label = labels.cpu() != IGNORED
    shifted = int(is_label[:, 1:].sum())
    within_examples = shifted
    layout, _ = batch_layout(batch, facts)
    if layout is not None and layout.shape == is_label.shape:
        within_examples = int((is_label & (layout.offset > 0)).sum())
    return LabelCounts(int(is_label.sum()), shifted, within_examples, count_examples(batch, layout))


def _unshifted_labels(batch: SampledBatch) -> Tensor | None:
    if not isinstance(batch.inputs, Mapping) or "shift_labels" in batch.inputs:
        return None
    labels = batch.inputs.get("labels")
    return labels if isinstance(labels, Tensor) and labels.ndim == 2 else None


def audit_step_labels(step: RecordedStep, call: Call, batch: SampledBatch, counts: LabelCounts) -> Iterator[Finding]:
    """Audit the labels that the trainer kept from the model, and the token count that it divides the loss by."""
    labels = _unshifted_labels(batch)
    if labels is None or step.recorder.generated:
        return
    ids = ids_in(batch.inputs)
    if call.batch.get("labels") is None and ids is not None and torch.equal(ids, call.tokens.cpu()):
        yield from audit_labels(call.with_batch({**call.batch, "labels": labels}))
    if not call.causal or step.num_items_in_batch is None:
        return
    given = call.batch.get("num_items_in_batch", step.num_items_in_batch)
    if given is None:
        return
    claimed = float(torch.as_tensor(given).flatten()[0])
    if claimed != counts.within_examples:
        yield from token_count(claimed, counts.shifted, counts.labels, counts.examples)

"""The label audit of a trainer's step, whose labels may never reach the model, and span batches and ranks."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks.label_audit import audit_labels, token_count
from ...layout.layout import Layout
from ...layout.roles import IGNORED
from ...results import Finding
from ...runtime.call import Call
from ...runtime.distributed.lockstep import from_every_rank
from ..provenance.boundaries import Boundaries
from ..provenance.rows import answered
from .sampling import SampledBatch
from .steps import RecordedStep


class Counts(NamedTuple):
    """Over all the batches that share a `num_items_in_batch`."""

    labels: int = 0
    #: Those that are not first in their row, and those that are not first in their example.
    shifted: int = 0
    within_examples: int = 0
    examples: int = 0


def layout_of(boundaries: Boundaries, entry: SampledBatch) -> Layout | None:
    """None where the rows hold no `input_ids`, or on a failure that the step's own batch will report."""
    if any(answered(feature) and "input_ids" not in feature for feature in entry.features[:1]):
        return None
    try:
        owner = boundaries.owner(entry.inputs, entry.features)
        return Layout.parse(owner, owner.shape)
    except Exception:
        return None


def count_examples(boundaries: Boundaries, entry: SampledBatch) -> int:
    layout = layout_of(boundaries, entry)
    return sum(len(answered(feature)) or 1 for feature in entry.features) if layout is None else layout.count


def tally(trainer: Any, window: list[SampledBatch], boundaries: Boundaries) -> Counts:
    """Every rank must call this."""
    counts = [Counts()]
    for entry in window:
        labels = _labels(entry)
        if labels is not None:
            counted = labels.cpu() != IGNORED
            layout = layout_of(boundaries, entry)
            within = counted & (layout.offset > 0) if layout and layout.shape == counted.shape else counted[..., 1:]
            sums = [int(each.sum()) for each in (counted, counted[..., 1:], within)]
            counts.append(Counts._make([*sums, count_examples(boundaries, entry)]))
    if trainer.args.average_tokens_across_devices:
        counts = [each for rank in from_every_rank(counts) for each in rank]
    return Counts(*map(sum, zip(*counts, strict=True)))


def _labels(entry: SampledBatch) -> Tensor | None:
    is_plain = isinstance(entry.inputs, Mapping) and "shift_labels" not in entry.inputs
    labels = entry.inputs.get("labels") if is_plain else None
    return labels if isinstance(labels, Tensor) and labels.ndim == 2 else None


def audit_step_labels(step: RecordedStep, call: Call, first: SampledBatch, counts: Counts) -> Iterator[Finding]:
    labels = _labels(first)
    if labels is None or step.recorder.generated:
        return
    ids = first.inputs.get("input_ids")
    if call.batch.get("labels") is None and isinstance(ids, Tensor) and torch.equal(ids.cpu(), call.tokens.cpu()):
        yield from audit_labels(call.with_batch({**call.batch, "labels": labels}))
    claimed = call.batch.get("num_items_in_batch", step.claimed) if step.claimed is not None else None
    if call.causal and claimed is not None:
        number = float(torch.as_tensor(claimed).flatten()[0])
        if number != counts.within_examples:
            yield from token_count(number, counts.shifted, counts.labels, counts.examples)

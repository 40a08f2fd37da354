"""A trainer's step on an encoder-decoder, whose examples each have a source and a target."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...checks.media.decoder_labels import audit_targets
from ...errors import CannotProbe
from ...evidence import Evidence
from ...layout.layout import Layout
from ...layout.media.encoder_source import has_decoder, source_key
from ...layout.roles import token_key
from ...measures import THE_LOSS, not_covered
from ...runtime import introspect
from ...runtime.build_layout import one_target_per_row, with_decoder_inputs
from ...runtime.call import Call
from ..provenance.boundaries import Boundaries, places_of
from ..provenance.padding import listed
from ..provenance.pairs import check_pairs
from ..recording import Recorded
from .sampling import SampledBatch


def has_source_and_target(recorded: Recorded) -> bool:
    return has_decoder(with_decoder_inputs(introspect.find_core(recorded.model), recorded.batch))


def _labels(recorded: Recorded, drawn: SampledBatch) -> Any:
    """A trainer that smooths the labels keeps them from the model."""
    collated = drawn.inputs.get("labels") if isinstance(drawn.inputs, Mapping) else None
    return recorded.batch.get("labels", collated)


def source_and_target(recorded: Recorded, drawn: SampledBatch, boundaries: Boundaries, tokenizer: Any) -> Call:
    features = drawn.features
    labelled = recorded.batch | {"labels": _labels(recorded, drawn)}
    batch = with_decoder_inputs(introspect.find_core(recorded.model), labelled)
    if source_key(batch) is None and len(batch[token_key(batch)]) == len(features):  # A clip or picture fills its row.
        return recorded.as_call(one_target_per_row(batch), tokenizer=tokenizer)
    source = boundaries.owner(recorded.batch, features)
    if Layout.parse(source, source.shape).is_packed:
        targets = _targets(batch, features)
    else:
        targets = one_target_per_row(batch, source if source.shape == batch[token_key(batch)].shape[:2] else None)
    return recorded.as_call(source, decoder_lengths=targets, tokenizer=tokenizer)


def _places(batch: Mapping[str, Any], features: list[Any], key: str) -> list[tuple[int, int]] | None:
    rows = [listed(each.get(key)) if isinstance(each, Mapping) else [] for each in features]
    return places_of(rows, batch[key].cpu()) if rows and all(rows) and isinstance(batch.get(key), Tensor) else None


def _targets(batch: Mapping[str, Any], features: list[Any]) -> Tensor:
    """The decoder's example numbers: where each row's labels went."""
    places = _places(batch, features, "labels")
    if places is None:
        raise CannotProbe("The rows' labels are not in the batch. Use probes.capture with decoder_lengths=.")
    owner = torch.full(batch["labels"].shape, -1)
    for number, (start, size) in enumerate(places):
        owner.view(-1)[start : start + size] = number
    return owner


def rest_of_step(call: Call, recorded: Recorded, drawn: SampledBatch, others: int) -> list[Evidence]:
    """Return what is known of the step, apart from the call and the loss that it returns."""
    note = "On an encoder-decoder, only the model's first trained call is probed, with the loss that it returns."
    gaps = [not_covered("the step's other model calls", note)] if others else []
    labels = _labels(recorded, drawn)
    has_loss = call.batch.get("labels") is not None
    if call.layout.is_packed or not has_loss:
        gaps.append(not_covered("what the trainer does with the model's loss" if has_loss else THE_LOSS, note))
    audited = [] if has_loss else audit_targets(call, labels)
    return [check_pairs(call, labels, drawn.features), Evidence.from_findings("step", audited, coverage=gaps)]

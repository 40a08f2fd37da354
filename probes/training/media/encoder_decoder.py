"""A trainer's step on an encoder-decoder, whose examples each have a source and a target."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...checks.media.decoder_labels import audit_targets
from ...codes import finding
from ...errors import CannotProbe
from ...evidence import Evidence, numbered
from ...layout.align import ExampleIndex, find_rows
from ...layout.layout import Layout
from ...layout.media.encoder_source import has_decoder, source_key
from ...layout.roles import IGNORED, token_key
from ...measures import THE_LOSS, not_covered, probed
from ...runtime import introspect
from ...runtime.build_layout import one_target_per_row, with_decoder_inputs
from ...runtime.call import Call
from ..batches import SampledBatch
from ..provenance.basis import Basis
from ..provenance.batch_examples import batch_owner
from ..provenance.columns import DatasetRow, flat_list
from ..provenance.facts import DatasetFacts
from ..recording import RecordedCall
from .matching import SAME, distance

_PAIRING = "whether each target gets its own source"


def has_source_and_target(recorded: RecordedCall) -> bool:
    return has_decoder(with_decoder_inputs(introspect.find_core(recorded.model), recorded.batch))


def _labels(recorded: RecordedCall, batch: SampledBatch) -> Tensor | None:
    """Return the call's labels, or else the batch's. A trainer that smooths them keeps them from the model."""
    collated = batch.inputs.get("labels") if isinstance(batch.inputs, Mapping) else None
    return recorded.batch.get("labels", collated)


def encoder_decoder_call(recorded: RecordedCall, batch: SampledBatch, facts: DatasetFacts) -> tuple[Call, Basis]:
    """Return the recorded call with the examples of both its sides found."""
    tokenizer = facts.phase.tokenizer
    labelled = recorded.batch | {"labels": _labels(recorded, batch)}
    inputs = with_decoder_inputs(introspect.find_core(recorded.model), labelled)
    target_shape = inputs[token_key(inputs)].shape[:2]
    if source_key(inputs) is None and target_shape[0] == len(batch.features):  # A clip or an image fills its row.
        return recorded.as_call(one_target_per_row(inputs), tokenizer=tokenizer), Basis()
    source_owner, basis = batch_owner(recorded.batch, batch, facts)
    if Layout.parse(source_owner, source_owner.shape).is_packed:
        target_owner = _packed_targets(inputs.get("labels"), batch)
    else:
        target_owner = one_target_per_row(inputs, source_owner if source_owner.shape == target_shape else None)
    return recorded.as_call(source_owner, decoder_lengths=target_owner, tokenizer=tokenizer), basis


def _packed_targets(labels: Tensor | None, batch: SampledBatch) -> Tensor:
    """Return the decoder's example numbers, from where each row's labels went."""
    spans = find_rows(batch.column("labels"), labels) if isinstance(labels, Tensor) else None
    if labels is None or spans is None:
        raise CannotProbe("The rows' labels are not in the batch. Use probes.capture with decoder_lengths=.")
    owner = torch.full(labels.shape, -1)
    for number, span in enumerate(spans):
        owner.view(-1)[span] = number
    return owner


def rest_of_step(call: Call, recorded: RecordedCall, batch: SampledBatch, other_calls: int) -> list[Evidence]:
    """Return what is known of the step, apart from the call and the loss that it returns."""
    note = "On an encoder-decoder, only the model's first trained call is probed, with the loss that it returns."
    labels = _labels(recorded, batch)
    gaps = []
    findings = []
    if other_calls:
        gaps.append(not_covered("the step's other model calls", note))
    if call.batch.get("labels") is None:
        gaps.append(not_covered(THE_LOSS, note))
        findings = list(audit_targets(call, labels))
    elif call.layout.is_packed:
        gaps.append(not_covered("what the trainer does with the model's loss", note))
    rows = [row for row in batch.features if isinstance(row, Mapping)]
    return [_check_pairing(call, labels, rows), Evidence.from_findings("step", findings, coverage=gaps)]


def _check_pairing(call: Call, labels: Tensor | None, rows: list[DatasetRow]) -> Evidence:
    """Check that each target has the source that it has in the dataset. Equal rows may stand for each other.

    The probes take a row's n-th target to go with its n-th source.
    """
    mispaired = []
    are_all_found = True
    for example in range(call.layout.count):
        with_source = _rows_with_source(rows, call, example)
        with_target = _rows_with_target(rows, call, labels, example)
        if not with_source or not with_target:
            are_all_found = False
        elif not with_source & with_target:
            mispaired.append(example)
    if mispaired:
        message = f"In {numbered(mispaired)}, the source is that of another row of the dataset than the target."
        fault = finding("crosses-boundary", message, fix="Keep each target with its own source.")
        return Evidence.from_findings("step", [fault])
    if are_all_found:
        coverage = probed(_PAIRING, "Each pair was compared with the dataset's rows.")
    else:
        coverage = not_covered(_PAIRING, "The dataset holds them in another form.")
    return Evidence.from_findings("step", coverage=[coverage])


def _rows_with_source(rows: list[DatasetRow], call: Call, example: int) -> set[int]:
    ids = call.batch.get("input_ids")
    if call.source is not None and isinstance(ids, Tensor):
        tokens = ids.cpu()[call.source == example].tolist()
        return _rows_holding(tokens, [flat_list(row.get("input_ids")) for row in rows])
    given = {}
    for key, aux in call.layout.aux_inputs.items():
        if aux.form == "values" and aux.owner.ndim == 1:
            given[key] = call.batch[key][aux.owner == example]

    def holds(row: DatasetRow, key: str) -> bool:
        return row.get(key) is not None and distance(given[key], torch.as_tensor(row[key])[None]) <= SAME

    return {number for number, row in enumerate(rows) if given and all(holds(row, key) for key in given)}


def _rows_with_target(rows: list[DatasetRow], call: Call, labels: Tensor | None, example: int) -> set[int]:
    if not isinstance(labels, Tensor) or labels.shape != call.layout.shape:
        return set()
    target = _trained_tokens(labels.cpu()[call.layout.of([example])])
    return _rows_holding(target, [_trained_tokens(row.get("labels")) for row in rows])


def _trained_tokens(labels: object) -> list[int]:
    return [token for token in flat_list(labels) if token != IGNORED]


def _rows_holding(tokens: list[int], rows: list[list[int]]) -> set[int]:
    """Return the rows that are these tokens. Failing that, a collator may have padded one, or cut it at either end."""
    equal = {number for number, row in enumerate(rows) if tokens and row == tokens}
    return equal or {number for number, row in enumerate(rows) if _is_within(row, tokens) or _is_within(tokens, row)}


def _is_within(part: list[int], whole: list[int]) -> bool:
    return bool(part) and len(ExampleIndex([whole]).places_of(tuple(part), whole=False)) > 0

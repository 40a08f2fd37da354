"""A trainer's step on an encoder-decoder, whose examples each have a source and a target."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..codes import finding
from ..diagnosis.examine import examine
from ..diagnosis.options import Options
from ..diagnosis.step import Examined, judge_returned_loss
from ..errors import CannotProbe
from ..evidence.record import Evidence, numbered, weighed
from ..evidence.replay import check_replay
from ..loss.judged import Judged
from ..measures import not_covered, probed
from ..models import anatomy
from ..models.call import Call
from ..models.owning import one_target_a_row, with_decoder_inputs
from ..packing.layout import Layout
from ..packing.roles import IGNORED, token_key
from ..packing.sources import has_decoder, source_key
from .recording import Recorded
from .truth.boundaries import Boundaries, places_of
from .truth.matching import SAME, distance
from .truth.padding import listed

_PAIRING = "whether each target gets its own source"


def has_source_and_target(recorded: Recorded) -> bool:
    return has_decoder(with_decoder_inputs(anatomy.find_core(recorded.model), recorded.batch))


def source_and_target(recorded: Recorded, features: list[Any], boundaries: Boundaries, tokenizer: Any) -> Call:
    if source_key(recorded.batch) is None:  # A clip or a picture fills its row, so no two examples can share one.
        batch = with_decoder_inputs(anatomy.find_core(recorded.model), recorded.batch)
        if len(batch[token_key(batch)]) == len(features):
            return recorded.as_call(one_target_a_row(batch), tokenizer=tokenizer)
    source = boundaries.owner(recorded.batch, features)
    is_packed = Layout.parse(source, source.shape).is_packed
    targets = _targets(recorded.batch, features) if is_packed else None
    return recorded.as_call(source, decoder_lengths=targets, tokenizer=tokenizer)


def _places(batch: Mapping[str, Any], features: list[Any], key: str) -> list[tuple[int, int]] | None:
    rows = [listed(each.get(key)) if isinstance(each, Mapping) else [] for each in features]
    return places_of(rows, batch[key].cpu()) if rows and all(rows) and isinstance(batch.get(key), Tensor) else None


def _targets(batch: Mapping[str, Any], features: list[Any]) -> Tensor:
    """The decoder's example numbers: where each row's labels went."""
    if (places := _places(batch, features, "labels")) is None:
        raise CannotProbe("The rows' labels are not in the batch. Use probes.capture with decoder_lengths=.")
    owner = torch.full(batch["labels"].shape, -1)
    for number, (start, size) in enumerate(places):
        owner.view(-1)[start : start + size] = number
    return owner


def examine_both(
    call: Call, recorded: Recorded, features: list[Any], others: int, options: Options
) -> tuple[Examined, Judged | None, list[Evidence]]:
    """The call, the loss that it returns, and what is known of the rest of the step."""
    replay = [] if recorded.output is None else [check_replay(call, recorded.start, recorded.output)]
    result = examine(call, "", options, known=replay)
    note = "On an encoder-decoder, only the model's first trained call is probed, with the loss that it returns."
    gaps = [not_covered("the step's other model calls", note)] if others else []
    gaps += [not_covered("what the trainer does with the model's loss", note)] if call.layout.is_packed else []
    known = [_pairing(call, features), weighed("step", coverage=gaps)]
    return Examined(None, result), judge_returned_loss(call, result, options), known


def _pairing(call: Call, features: list[Any]) -> Evidence:
    """The probes take a row's n-th target to go with its n-th source. Equal rows may stand for each other."""
    rows, wrong, unknown = [each for each in features if isinstance(each, Mapping)], [], False
    for example in range(call.layout.count):
        with_source = {number for number, row in enumerate(rows) if _has_source(row, call, example)}
        with_target = {number for number, row in enumerate(rows) if _has_target(row, call, example)}
        if not with_source or not with_target:
            unknown = True
        elif not with_source & with_target:
            wrong.append(example)
    if wrong:
        message = f"In {numbered(wrong)}, the source is that of another row of the dataset than the target."
        return weighed("step", [finding("crosses-boundary", message, fix="Keep each target with its own source.")])
    if unknown:
        return weighed("step", coverage=[not_covered(_PAIRING, "The dataset holds them in another form.")])
    return weighed("step", coverage=[probed(_PAIRING, "Each pair was held against the dataset's rows.")])


def _has_source(row: Mapping[str, Any], call: Call, example: int) -> bool:
    if call.source is not None and isinstance(ids := call.batch.get("input_ids"), Tensor):
        return _overlap(ids.cpu()[call.source == example].tolist(), listed(row.get("input_ids")))
    keys = [key for key, side in call.layout.sides.items() if side.is_content and row.get(key) is not None]
    given = {key: call.batch[key][call.layout.sides[key].owner == example] for key in keys}
    return bool(keys) and all(distance(given[key], torch.as_tensor(row[key])[None]) <= SAME for key in keys)


def _has_target(row: Mapping[str, Any], call: Call, example: int) -> bool:
    labels = call.batch.get("labels")
    if not isinstance(labels, Tensor) or labels.shape != call.layout.shape:
        return False
    given = labels.cpu()[call.layout.owner == example].tolist()
    return _overlap(*([token for token in each if token != IGNORED] for each in (given, listed(row.get("labels")))))


def _overlap(first: list[int], second: list[int]) -> bool:
    """Whether one lies within the other. A collator may pad a row, cut it short, or drop its start token."""
    short, long = sorted((first, second), key=len)
    return bool(short) and any(long[at : at + len(short)] == short for at in range(len(long) - len(short) + 1))

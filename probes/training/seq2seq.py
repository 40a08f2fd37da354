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
from ..evidence.record import Evidence, weighed
from ..evidence.replay import check_replay
from ..loss.judged import Judged
from ..measures import not_covered
from ..models import anatomy
from ..models.call import Call
from ..models.owning import with_decoder_inputs
from ..packing.layout import Layout
from ..packing.sources import has_decoder
from .recording import Recorded
from .truth.boundaries import Boundaries, places_of
from .truth.padding import listed


def has_source_and_target(recorded: Recorded) -> bool:
    return has_decoder(with_decoder_inputs(anatomy.find_core(recorded.model), recorded.batch))


def source_and_target(recorded: Recorded, features: list[Any], boundaries: Boundaries, tokenizer: Any) -> Call:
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
        raise CannotProbe("The rows' labels are not in the batch as they are. Use probes.check with decoder_lengths=.")
    owner = torch.full(batch["labels"].shape, -1)
    for number, (start, size) in enumerate(places):
        owner.view(-1)[start : start + size] = number
    return owner


def examine_both(
    call: Call, recorded: Recorded, features: list[Any], others: int, options: Options
) -> tuple[Examined, Judged | None, Evidence]:
    """The call, the loss that it returns, and what is known of the rest of the step."""
    replay = [] if recorded.output is None else [check_replay(call, recorded.start, recorded.output)]
    result = examine(call, "", options, known=replay)
    note = "On an encoder-decoder, only the model's first trained call is probed, with the loss that it returns."
    gaps = [not_covered("the step's other model calls", note)] if others else []
    gaps += [not_covered("what the trainer does with the model's loss", note)] if call.layout.is_packed else []
    known = weighed("step", _mispaired(recorded.batch, features) if call.layout.is_packed else [], coverage=gaps)
    return Examined(None, result), judge_returned_loss(call, result, options), known


def _mispaired(batch: Mapping[str, Any], features: list[Any]) -> list[Any]:
    """The probes take a row's n-th target to go with its n-th source. Equal rows may stand for each other."""
    found = [_places(batch, features, key) for key in ("input_ids", "labels")]
    if found[0] is None or found[1] is None:
        return []
    sources, targets = (
        [features[n] for n in sorted(range(len(features)), key=each.__getitem__)] for each in found if each
    )
    given = [(listed(a["input_ids"]), listed(b["labels"])) for a, b in zip(sources, targets, strict=True)]
    if sorted(given) == sorted((listed(each["input_ids"]), listed(each["labels"])) for each in features):
        return []
    message = "The targets are packed in another order than their sources, so examples read each other's source."
    return [finding("crosses-boundary", message, fix="Pack sources and targets in the same order.")]

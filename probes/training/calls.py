"""Probing each recorded call of a step, with the boundaries following the tokens."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..checks.options import Options
from ..checks.replay import check_replay
from ..codes import finding
from ..diagnosis.examine import examine
from ..diagnosis.step import Examined
from ..evidence import Evidence
from ..layout.media.encoder_source import has_decoder
from ..loss.result import LossResult
from ..measures import not_covered, stand_in
from ..results import Result
from ..runtime import introspect
from ..runtime.call import FEW, Call
from ..runtime.distributed.replicas import fingerprint
from ..runtime.distributed.sharding import is_sharded, whole_size
from ..runtime.last_hidden_state import up_to_top
from ..runtime.lm_head import likely_head
from .provenance.following import Known
from .recording import MOST_ALIKE, Recorded, Recorder

_TRUSTED = "Its tokens are not those of the known examples, so its own rows and positions were taken on trust."


@dataclass(frozen=True)
class PlacedCall:
    """A recorded call, and the same with its examples found. `call` is None if they could not be."""

    recorded: Recorded
    call: Call | None
    on_trust: bool = False


def place(recorder: Recorder, known: Known, tokenizer: Any, given: Mapping[Recorded, Call]) -> list[PlacedCall]:
    """`given` holds the calls whose layout is known already."""
    placed = []
    for recorded in recorder.calls:
        if recorded in given:
            placed.append(PlacedCall(recorded, given[recorded]))
        elif has_decoder(recorded.batch):  # Its targets alone do not say where its sources end.
            placed.append(PlacedCall(recorded, None))
        elif (owner := known.follow(recorded.batch)) is not None:
            placed.append(PlacedCall(recorded, recorded.as_call(owner, tokenizer=tokenizer)))
        else:
            rows = sum(len(each.tokens) for each in recorder.calls if each.model is recorded.model)
            claimed = known.claimed(recorded.batch, rows)
            placed.append(PlacedCall(recorded, None if claimed is None else recorded.as_call(claimed), on_trust=True))
    return placed


def with_direction(placed: PlacedCall, model: nn.Module, causal: bool | None) -> PlacedCall:
    """What the caller says of the trained model's direction also holds for others that declare none."""
    call = placed.call
    if call is None or causal is None or (placed.recorded.model is not model and call.causal is not None):
        return placed
    return replace(placed, call=replace(call, causal=causal))


def examine_calls(
    placed: list[PlacedCall], judged: LossResult | None, options: Options, *, replay: bool = True
) -> list[Examined]:
    """`options.known_unpacked` is for the trained calls. Another may well take the examples one at a time."""
    examined = []
    results = dict[Any, Result]()
    for number, each in enumerate(placed, 1):
        recorded = each.recorded
        same = (recorded.module, recorded.state.signature, fingerprint(recorded.batch) if len(placed) > 1 else None)
        if same not in results:
            first_of_its_kind = not any(result.evidence for result in results.values())
            asked = replace(options, leaves_strict=True, known_unpacked=options.known_unpacked or len(placed) > 1)
            results[same] = _examine(
                each, judged, replace(asked, explain=options.explain and first_of_its_kind), replay
            )
            if options.explain and not first_of_its_kind and results[same].status:
                results[same] = _examine(each, judged, asked, replay)
        examined.append(Examined(_name(number, recorded), results[same], recorded.state.grad))
    return examined


def _examine(placed: PlacedCall, judged: LossResult | None, options: Options, replay: bool) -> Result:
    call = placed.call
    recorded = placed.recorded
    known = list[Evidence]()
    if call is None:
        message = "Its tokens are not those of the known examples, and nothing shows where its own examples end."
        fix = "Check that call with probes.check, and give it the lengths."
        return Result("", "inconclusive", [finding("boundaries-unknown", message, fix=fix)])
    if placed.on_trust:
        severity: Any = "warning" if call.layout.is_packed else "info"
        gaps = [not_covered("the true boundaries of a call on other tokens", _TRUSTED)] if call.layout.is_packed else []
        known.append(
            Evidence.from_findings(
                "boundaries", [finding("boundaries-trusted", _TRUSTED, severity=severity)], coverage=gaps
            )
        )
    if replay and recorded.output is not None:
        known.append(check_replay(call, recorded.start, recorded.output))
    options = replace(options, pooled_elsewhere=_is_pooled_elsewhere(call, judged))
    if _can_stop_at_top(call, recorded, judged, options):
        used = f"the loss probe on the whole batch, and the other probes on {FEW} neighbours"
        call = up_to_top(call)
        known = [*known, Evidence.from_findings("outputs", coverage=[stand_in("the fused head", used)])]
    return examine(call, "", options, known=known)


def _can_stop_at_top(call: Call, recorded: Recorded, judged: LossResult | None, options: Options) -> bool:
    """A fused head cannot be skipped as a plain one is, and more than doubles the cost of a backward pass."""
    if is_sharded(call.model):  # Its forward must not be broken off.
        return False
    if not call.is_large or options.strict or "logits" in (recorded.output or {}):
        return False
    if judged is None or judged.reference is None or judged.reference.wrong:
        return False
    if not any(visit.call.model is call.model and visit.top is not None for visit in judged.reference.run.visits):
        return False
    try:
        return bool(examine(call.on_a_few(), "", replace(options, quick=True, diagnose=False, explain=False)))
    except Exception:  # The model may refuse a batch that it did not collate.
        return False


def _is_pooled_elsewhere(call: Call, judged: LossResult | None) -> bool:
    """Whether the step takes each example's result from the hidden states, and not from the model's own output."""
    if judged is None or judged.run is None:
        return False
    visits = [visit for visit in judged.run.visits if visit.call.model is call.model]
    if not any(visit.top is not None for visit in visits):
        return bool(call.batch.get("output_hidden_states"))
    lessons = [judged.run.lessons.get(key) for visit in visits for row in visit.rows for key in row[:-1]]
    return any(lesson.trained.any() for lesson in lessons if lesson is not None)


def _name(number: int, recorded: Recorded) -> str:
    parts = [recorded.name]
    if any(values.get("_disable_adapters") for _, values in recorded.state.switches):
        parts.append("adapter off")
    if not recorded.state.grad:
        parts.append("no gradient")
    return f"call {number} ({', '.join(parts)})"


def left_out(recorder: Recorder) -> Iterator[Evidence]:
    if recorder.generated:
        note = "It takes one prompt a row, and only what is done with its tokens is probed."
        yield Evidence.from_findings("step", coverage=[not_covered("generation", note)])
    names = list(dict.fromkeys(name for each in recorder.calls for name in each.made_by))
    if names:
        more = f" and {len(names) - 1} more" if names[1:] else ""
        note = f"{names[0]}{more} ran before the model's call. Use probes.check, with a call= that includes that."
        yield Evidence.from_findings("step", coverage=[not_covered("what makes the model's inputs", note)])
    yield from _outside_the_calls(recorder)
    if recorder.dropped:
        note = f"{recorder.dropped} more were like {MOST_ALIKE} that were probed, in model, state and arguments."
        yield Evidence.from_findings("step", coverage=[not_covered("repeated model calls", note)])


def _outside_the_calls(recorder: Recorder) -> Iterator[Evidence]:
    """Where only a part of a model was seen to be called, account for the weights that ran outside that part."""
    for model in dict.fromkeys(each.model for each in recorder.calls):
        parts = [each.module for each in recorder.calls if each.model is model]
        if any(part is introspect.unwrap(model) for part in parts):
            continue
        inside = {module for part in parts for module in part.modules()}
        head = likely_head(model)
        covered = inside | set(() if head is None else head.modules())
        outside = {module: name for name, module in model.named_modules() if module in recorder.ran_outside - covered}
        if not outside:
            continue
        first = next(iter(outside.values()))
        seen = f"Only the model's {type(parts[0]).__name__} was seen to be called, and {first} ran outside it."
        fix = "Call model(...), not model.forward(...). Or use probes.check, with a call= that runs the whole model."
        if _weights_past_embeddings(outside) > _weights_past_embeddings(inside):
            yield Evidence.from_findings("step", [finding("cannot-probe", seen, fix=fix)])
        else:
            yield Evidence.from_findings(
                "step", coverage=[not_covered("the modules outside the model's call", f"{seen} {fix}")]
            )


def _weights_past_embeddings(modules: Iterable[nn.Module]) -> int:
    layers = [module for module in modules if not isinstance(module, nn.Embedding)]
    return sum(whole_size(weight) for module in layers for weight in module.parameters(recurse=False))

"""Probing each recorded call of a step, with the boundaries following the tokens.

A call that gets other tokens, as a reward model with its own tokenizer does, is taken by its own rows and positions. If
it has too few rows and no restarting positions, it is `inconclusive`.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..checks.replay import check_replay
from ..codes import finding
from ..diagnosis.step import StepCall
from ..evidence import Evidence
from ..layout.media.encoder_source import has_decoder
from ..layout.pytrees import fingerprint
from ..measures import not_covered
from ..runtime import introspect
from ..runtime.call import Call
from ..runtime.distributed.sharding import whole_size
from ..runtime.lm_head import likely_head
from .provenance.provenance import Provenance
from .recording import MOST_ALIKE, RecordedCall, Recorder

_TRUSTED = "Its tokens are not those of the known examples, so its own rows and positions were taken on trust."


@dataclass(frozen=True)
class PlacedCall:
    """A recorded call, and the same with its examples found. `call` is None if they could not be."""

    recorded: RecordedCall
    call: Call | None
    on_trust: bool = False


def place(
    recorder: Recorder, provenance: Provenance, tokenizer: Any, given: Mapping[RecordedCall, Call]
) -> list[PlacedCall]:
    """Find the examples in each recorded call. `given` holds the calls whose layout is known already."""
    placed = []
    for recorded in recorder.calls:
        if recorded in given:
            placed.append(PlacedCall(recorded, given[recorded]))
        else:
            placed.append(_place_call(recorded, recorder, provenance, tokenizer))
    return placed


def _place_call(recorded: RecordedCall, recorder: Recorder, provenance: Provenance, tokenizer: Any) -> PlacedCall:
    if has_decoder(recorded.batch):  # Its targets alone do not say where its sources end.
        return PlacedCall(recorded, None)
    lengths = provenance.lengths_in(recorded.batch)
    if lengths is not None:
        return PlacedCall(recorded, recorded.as_call(lengths, tokenizer=tokenizer))
    rows_in_step = sum(len(other.tokens) for other in recorder.calls if other.model is recorded.model)
    owner = provenance.claimed_owner(recorded.batch, rows_in_step)
    return PlacedCall(recorded, None if owner is None else recorded.as_call(owner), on_trust=True)


def with_direction(placed: PlacedCall, model: nn.Module, causal: bool | None) -> PlacedCall:
    """Apply what the caller says of the trained model's direction, also to other models that declare none."""
    call = placed.call
    if call is None or causal is None or (placed.recorded.model is not model and call.causal is not None):
        return placed
    return replace(placed, call=replace(call, causal=causal))


def step_calls(placed: list[PlacedCall], *, replay: bool = True) -> list[StepCall]:
    """Describe each recorded call for `judge_step`. None is taken to train on the loss that its model returns."""
    calls = []
    known_by_key: dict[Hashable, list[Evidence]] = {}
    for number, placed_call in enumerate(placed, 1):
        recorded = placed_call.recorded
        batch_key = fingerprint(recorded.batch) if len(placed) > 1 else None
        key = (recorded.module, recorded.state.signature, batch_key)
        if key not in known_by_key:
            known_by_key[key] = list(_controls(placed_call, replay))
        call = StepCall(
            placed_call.call,
            name=_name(number, recorded),
            known=known_by_key[key],
            trained=recorded.state.grad,
            trains_returned_loss=False,
            got_gradient=recorded.top is not None,
            has_logits="logits" in (recorded.output or {}),
            repeat_key=key,
        )
        calls.append(call)
    return calls


def _controls(placed: PlacedCall, replay: bool) -> Iterator[Evidence]:
    """Yield how far the call's boundaries can be trusted, and whether it gives the same outputs when made again."""
    call = placed.call
    recorded = placed.recorded
    if call is None:
        return
    if placed.on_trust and call.layout.is_packed:
        gap = not_covered("the true boundaries of a call on other tokens", _TRUSTED)
        yield Evidence.from_findings("boundaries", [finding("boundaries-trusted", _TRUSTED)], coverage=[gap])
    elif placed.on_trust:
        yield Evidence.from_findings("boundaries", [finding("boundaries-trusted", _TRUSTED, severity="info")])
    if replay and recorded.output is not None:
        yield check_replay(call, recorded.start, recorded.output)


def _name(number: int, recorded: RecordedCall) -> str:
    parts = [recorded.name]
    if any(values.get("_disable_adapters") for _, values in recorded.state.switches):
        parts.append("adapter off")
    if not recorded.state.grad:
        parts.append("no gradient")
    return f"call {number} ({', '.join(parts)})"


def left_out(recorder: Recorder) -> Iterator[Evidence]:
    """Yield what ran in the step and is in none of its recorded calls."""
    if recorder.generated:
        note = "It takes one prompt per row, and only what is done with its tokens is probed."
        yield Evidence.from_findings("step", coverage=[not_covered("generation", note)])
    names = list(dict.fromkeys(name for call in recorder.calls for name in call.made_by))
    if names:
        more = f" and {len(names) - 1} more" if names[1:] else ""
        note = f"{names[0]}{more} ran before the model's call. Use probes.check, with a call= that includes that."
        yield Evidence.from_findings("step", coverage=[not_covered("what makes the model's inputs", note)])
    yield from _outside_the_calls(recorder)
    if recorder.dropped:
        note = (
            f"{recorder.dropped} more calls had the same model, state and arguments as {MOST_ALIKE} that were probed."
        )
        yield Evidence.from_findings("step", coverage=[not_covered("repeated model calls", note)])


def _outside_the_calls(recorder: Recorder) -> Iterator[Evidence]:
    """Where only a part of a model was seen to be called, account for the weights that ran outside that part."""
    for model in dict.fromkeys(call.model for call in recorder.calls):
        parts = [call.module for call in recorder.calls if call.model is model]
        if any(part is introspect.unwrap(model) for part in parts):
            continue
        inside = {module for part in parts for module in part.modules()}
        head = likely_head(model)
        covered = inside if head is None else inside | set(head.modules())
        outside = {module: name for name, module in model.named_modules() if module in recorder.ran_outside - covered}
        if not outside:
            continue
        first = next(iter(outside.values()))
        message = f"Only the model's {type(parts[0]).__name__} was seen to be called, and {first} ran outside it."
        fix = "Call model(...), not model.forward(...). Or use probes.check, with a call= that runs the whole model."
        if weights_past_embeddings(outside) > weights_past_embeddings(inside):
            yield Evidence.from_findings("step", [finding("cannot-probe", message, fix=fix)])
        else:
            gap = not_covered("the modules outside the model's call", f"{message} {fix}")
            yield Evidence.from_findings("step", coverage=[gap])


def weights_past_embeddings(modules: Iterable[nn.Module]) -> int:
    layers = [module for module in modules if not introspect.is_table(module)]
    return sum(whole_size(weight) for module in layers for weight in module.parameters(recurse=False))

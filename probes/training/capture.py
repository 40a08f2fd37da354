"""`capture`: probing the model calls, and the loss, of a training loop of one's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ..checks.label_audit import audit_token_count
from ..checks.options import Options
from ..diagnosis.step import Step, all_ranks_together, judge_step
from ..errors import InputError
from ..evidence import Evidence
from ..layout.align import examples_of
from ..layout.layout import Lengths
from ..loss.probe import read_loss
from ..loss.result import LossResult
from ..loss.tap import ids_of
from ..loss.token_grads import ForwardRecord, LossRun
from ..measures import not_covered
from ..results import Result, warn_of_gaps
from ..runtime.call import Call
from ..runtime.distributed.lockstep import callable_head
from ..runtime.distributed.sharding import is_sharded
from ..runtime.last_hidden_state import backbone_of
from ..runtime.lm_head import likely_head, vocabulary_head
from .calls import PlacedCall, left_out, place, step_calls
from .provenance.provenance import Provenance
from .recording import RecordedCall, Recorder


class Capture:
    """The calls of a block. The lengths describe the model's first call with gradients on, or else its first."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        self.model = model
        self.result: Result | None = None
        self._recorder = Recorder({"model": model}, reads_gradients=True)

    @property
    def _main(self) -> RecordedCall | None:
        own = [call for call in self._recorder.calls if call.model is self.model]
        trained = [call for call in own if call.state.grad]
        return next(iter(trained or own), None)

    @property
    def batch(self) -> dict[str, Any]:
        """The arguments of the call that the lengths describe."""
        return {} if self._main is None else self._main.batch

    def check(
        self,
        lengths: Lengths,
        *,
        quick: bool = False,
        strict: bool = False,
        diagnose: bool = True,
        explain: bool = False,
        seed: int = 0,
        name: str = "captured",
        **options: Any,
    ) -> Result:
        """Probe the captured calls. Takes the options of `probes.check`."""
        probe_options = Options(quick=quick, strict=strict, diagnose=diagnose, explain=explain, seed=seed)
        main = self._main
        if main is None:
            raise InputError("The model was not called. Call model(...), not model.forward(...), in the block.")
        call = main.as_call(lengths, **options)
        probe = partial(self._probe, main, call, name, probe_options, options)
        self.result = all_ranks_together(self.model, name, probe)
        warn_of_gaps([self.result])
        return self.result

    def _probe(
        self, main: RecordedCall, call: Call, name: str, probe_options: Options, options: dict[str, Any]
    ) -> Result:
        placed = place(self._recorder, Provenance.of_call(call), call.tokenizer, {main: call})
        shared = {key: value for key, value in options.items() if key not in ("call", "owners", "decoder_lengths")}
        placed = [other if other.recorded is main else self._with_options(other, shared) for other in placed]
        token_count = Evidence.from_findings("step", audit_token_count(call, whole_step=False))
        loss = watched_loss(self.model, placed)
        step = step_of(
            name, self.model, self._recorder, placed, loss, [token_count], replay=options.get("call") is None
        )
        return judge_step(replace(step, expects_loss=main.state.grad and _was_training(main)), probe_options)

    def _with_options(self, placed: PlacedCall, options: dict[str, Any]) -> PlacedCall:
        """Apply what the caller says of the model to its other calls. To other models, only the direction."""
        if placed.call is None:
            return placed
        if placed.recorded.model is not self.model:
            options = {"causal": options.get("causal")} if placed.call.causal is None else {}
        call = placed.recorded.as_call(placed.call.layout.as_lengths, **{"tokenizer": placed.call.tokenizer, **options})
        return PlacedCall(placed.recorded, call, placed.on_trust)


def step_of(
    name: str,
    model: nn.Module,
    recorder: Recorder,
    placed: list[PlacedCall],
    loss: LossResult | None,
    known: list[Evidence],
    *,
    replay: bool = True,
) -> Step:
    """Return the step that these recorded calls make up, with the `loss` that was watched as they ran."""
    gaps = []
    if is_sharded(model):
        replay = False
        note = "The ranks' calls differ, so no rank can repeat its own and compare the outputs."
        gaps.append(not_covered("whether the probes repeat the real call exactly", note))
    calls = [
        replace(step_call, trains_returned_loss=loss is None or placed_call.recorded.own_loss_is_trained)
        for step_call, placed_call in zip(step_calls(placed, replay=replay), placed, strict=True)
    ]
    return Step(name, calls, [*known, Evidence.from_findings("step", coverage=gaps), *left_out(recorder)], loss)


def _was_training(recorded: RecordedCall) -> bool:
    with recorded.state.applied():
        return recorded.model.training


def _was_head_guessed_right(call: Call) -> bool:
    """Return whether the recorder hooked the true head. It had to guess, before any pass could show that."""
    return backbone_of(call.model) is not None or vocabulary_head(call) is likely_head(call.model)


def watched_loss(model: nn.Module, placed: list[PlacedCall]) -> LossResult | None:
    """Read the loss from the gradient that the block's own backward pass sent back, if there was one."""
    forwards = watched_forwards(model, placed)
    if not forwards:
        return None
    return forwards[0].call.run_preserving_state(lambda: read_loss(LossRun(forwards=forwards)))


def watched_forwards(model: nn.Module, placed: list[PlacedCall]) -> list[ForwardRecord]:
    """Return the calls that the block's own backward pass came back to, each with its gradient."""
    head = likely_head(model) if is_sharded(model) else None
    if head is not None:
        callable_head(head)  # Each rank goes on to read its own loss, and they cannot gather it then.
    forwards = []
    for placed_call in placed:
        call = placed_call.call
        recorded = placed_call.recorded
        if call is not None and recorded.top is not None and _was_head_guessed_right(call):
            ids = ids_of(call.batch)
            role = (id(call.model), call.state.signature)
            examples = examples_of(ids, call.layout)
            forwards.append(ForwardRecord(role, call, True, ids, examples, recorded.hidden, recorded.top))
    return forwards


@contextmanager
def capture(model: nn.Module, lengths: Lengths | None = None, **options: Any) -> Iterator[Capture]:
    """Capture every model call made in the block, which runs as usual, and probe them afterwards.

        with probes.capture(model, lengths) as seen:
            training_step(batch).backward()
        print(seen.result)

    Without `lengths`, call `seen.check(lengths)` later.

    Other calls are matched with the first by their tokens. Each is made again as a control, and must give the same
    outputs, unless the weights have changed since or the model is sharded. If the step calls only the backbone, other
    weights that ran, apart from the head, are not covered; if most ran outside it, the verdict is `inconclusive`. A
    term that is added to the model's loss is only read at the boundaries.
    """
    captured = Capture(model)
    with captured._recorder.listening():
        yield captured
    if lengths is not None:
        captured.check(lengths, **options)

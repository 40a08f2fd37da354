"""`capture`: probing the model calls, and the loss, of a training loop of one's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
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
from .provenance.following import Known
from .recording import Recorded, Recorder


class Capture:
    """The calls of a block. The lengths describe the model's first call with gradients on, or else its first."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        self.model = model
        self.result: Result | None = None
        self._recorder = Recorder({"model": model}, reads_gradients=True)

    @property
    def _main(self) -> Recorded | None:
        own = [each for each in self._recorder.calls if each.model is self.model]
        return next((each for each in own if each.state.grad), next(iter(own), None))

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
        asked = Options(quick=quick, strict=strict, diagnose=diagnose, explain=explain, seed=seed)
        main = self._main
        if main is None:
            raise InputError("The model was not called. Call model(...), not model.forward(...), in the block.")
        call = main.as_call(lengths, **options)
        self.result = all_ranks_together(self.model, name, lambda: self._probe(main, call, name, asked, options))
        warn_of_gaps([self.result])
        return self.result

    def _probe(self, main: Recorded, call: Call, name: str, asked: Options, options: dict[str, Any]) -> Result:
        if is_sharded(self.model) and (head := likely_head(self.model)) is not None:
            callable_head(head)  # Each rank goes on to read its own loss, and they cannot gather it then.
        placed = place(self._recorder, Known.from_call(call), call.tokenizer, {main: call})
        shared = {key: value for key, value in options.items() if key not in ("call", "owners", "decoder_lengths")}
        placed = [each if each.recorded is main else self._with_options(each, shared) for each in placed]
        read = _read(placed)
        replay = options.get("call") is None and not is_sharded(self.model)
        calls = [
            replace(step_call, trains_returned_loss=read is None or placed_call.recorded.own_loss_is_trained)
            for step_call, placed_call in zip(step_calls(placed, replay=replay), placed, strict=True)
        ]
        gaps = []
        if is_sharded(self.model):
            note = "The ranks' calls differ, so no rank can repeat its own and compare the outputs."
            gaps.append(not_covered("whether the probes repeat the real call exactly", note))
        token_count = Evidence.from_findings("step", audit_token_count(call, whole_step=False), coverage=gaps)
        step = Step(
            name,
            calls,
            known=[token_count, *left_out(self._recorder)],
            loss=read,
            expects_loss=main.state.grad and _was_training(main),
        )
        return judge_step(step, asked)

    def _with_options(self, placed: PlacedCall, options: dict[str, Any]) -> PlacedCall:
        """What the caller says of the model holds for its other calls too. Of other models, only the direction."""
        if placed.call is None:
            return placed
        if placed.recorded.model is not self.model:
            options = {"causal": options.get("causal")} if placed.call.causal is None else {}
        call = placed.recorded.as_call(placed.call.layout.owner, **{"tokenizer": placed.call.tokenizer, **options})
        return PlacedCall(placed.recorded, call, placed.on_trust)


def _was_training(recorded: Recorded) -> bool:
    with recorded.state.applied():
        return recorded.model.training


def _was_read_at_the_top(call: Call) -> bool:
    """The block ran before any pass could show which layer is the head."""
    return backbone_of(call.model) is not None or vocabulary_head(call) is likely_head(call.model)


def _read(placed: list[PlacedCall]) -> LossResult | None:
    """The loss that the block's own backward pass sent back, if there was one."""
    visits = []
    for each in placed:
        call = each.call
        if call is not None and each.recorded.top is not None and _was_read_at_the_top(call):
            ids = ids_of(call.batch)
            role = (id(call.model), call.state.signature)
            examples = examples_of(ids, call.layout)
            visits.append(ForwardRecord(role, call, True, ids, examples, each.recorded.hidden, each.recorded.top))
    return visits[0].call.run_preserving_state(lambda: read_loss(LossRun(forwards=visits))) if visits else None


@contextmanager
def capture(model: nn.Module, lengths: Lengths | None = None, **options: Any) -> Iterator[Capture]:
    """Capture every model call made in the block, which runs as usual, and probe them afterwards.

        with probes.capture(model, lengths) as seen:
            training_step(batch).backward()
        print(seen.result)

    Without `lengths`, call `seen.check(lengths)` later.
    """
    seen = Capture(model)
    with seen._recorder.listening():
        yield seen
    if lengths is not None:
        seen.check(lengths, **options)

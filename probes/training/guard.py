"""A Trainer callback that checks the packing before the first update, and watches every step after it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from ..checks.options import Options
from ..errors import InputError, require_flags, require_share
from ..results import Report, Result
from ..runtime.distributed.lockstep import from_every_rank
from .adapters.lookup import callers_variables
from .audit import PhaseAudit, failed_audit
from .batches import SampledBatch
from .guard_record import GuardRecord, logs_of
from .guard_verdict import GuardVerdict, PackingError
from .hf.callbacks import wait_for_the_others
from .hf.rollout_loop import trains_on_rollouts
from .hf.run_taps import RunTaps
from .hf.trainer_check import TrainerCheck
from .hf.trainer_state import models_of
from .loops.plain import PlainLoop, watch_loop
from .repairing import check_and_repair
from .watch.model_changes import ModelChanges
from .watch.watch import Watch


def calling_trainer() -> Any:
    """Return the Trainer that is calling back. Callbacks are not handed it, but it is on the call stack."""
    for variables in callers_variables():
        if isinstance(variables.get("self"), Trainer):
            return variables["self"]
    raise InputError("PackingGuard works only as a callback of a transformers Trainer.")


def check_trainer_and_repair(check: TrainerCheck) -> Report:
    obstacle = ""
    if getattr(check.trainer.args, "n_gpu", 1) > 1:
        obstacle = (
            "The Trainer uses nn.DataParallel, whose replicas cannot carry it. Launch with torchrun, or use one GPU."
        )
    return check_and_repair(check.run, models_of(check.trainer), prefix="trainer.", obstacle=obstacle)


class PackingGuard(TrainerCallback):
    """Stops the run on a leak, a difference or another error, and where the data leaves the answer in doubt.

    It makes the check of `check_trainer` before the first update. Then it audits each step's batches, and probes again
    when they, the model's arguments or the model itself are not as they were probed. It raises `PackingError` before
    the update of the step in which it finds a fault. Where a probe failed, it warns.

    The record goes to OUTPUT_DIR/probes, and the headline figures to the trainer's logs. That folder may be pushed
    to the Hub, so the record there never quotes the examples.

    It moves itself behind the trainer's other callbacks. Its limits:

    - In half precision, a spot check sees only differences above that type's rounding. A trainer that generates gets no
      spot checks, and a probe after a change generates once more.
    - Examples are counted, and evaluation batches audited, only before the run.
    - One row with a stray EOS inside is named as not covered. Three such steps in a row stop the run, as one does under
      `strict`.
    - The model's own arguments are not seen under `torch.compile` or `nn.DataParallel`, or where the step calls only
      its backbone. They are audited after the backward pass, in which DeepSpeed has already made its update.
    - A number held by a module, a float in a config, and a setting that has had five values are not watched.
    - It waits for the device only if a batch arrives there, as under `dispatch_batches`, or the ranks have no gloo
      group.

    Args:
        warn: warn instead of stopping.
        strict: also stop when a probe failed, or when any part of the step is not covered.
        repair: where the first step leaks, differs or is refused, call `probes.isolate` on the trainer's models and
            check again. If that mends it, say what was changed and train on. If not, take the repair off.
        budget: the share of the run's time for spot checks, which compare each example of a batch with itself alone.
            With 0 there are none. A change or a doubt is probed whatever the budget.
        options: those of `check_trainer`: `source`, `quick`, `explain`, `causal` and `audit_all`.
    """

    def __init__(
        self,
        *,
        warn: bool = False,
        source: Any = None,
        quick: bool = False,
        strict: bool = False,
        explain: bool = False,
        repair: bool = False,
        causal: bool | None = None,
        budget: float = 0.02,
        audit_all: bool = False,
    ) -> None:
        require_flags(warn=warn, repair=repair, audit_all=audit_all)
        self.options = Options(quick=quick, strict=strict, explain=explain, causal=causal)
        self.source = source
        self.repair = repair
        self.warn = warn
        self.budget = require_share("budget", budget)
        self.audit_all = audit_all
        self._verdict: GuardVerdict | None = None
        self._loop: PlainLoop | None = None
        self._audits: list[PhaseAudit] = []
        self._logs: dict[str, Any] = {}
        self._watch: Watch | None = None
        self._taps: RunTaps | None = None
        #: Until the first step begins, how the models stood when they were checked.
        self._checked: tuple[ModelChanges, object] | None = None
        #: Whether the check waits for the first step's rollouts, and those batches once they have come.
        self._waits_for_rollouts = False
        self._first_rollouts: list[SampledBatch] = []

    @property
    def report(self) -> Report | None:
        """The verdict so far, with all that has been watched. None before `train()`."""
        if self._loop is not None:
            return self._loop.report
        return None if self._verdict is None else self._verdict.report

    def watch(
        self, model: nn.Module, *optimizers: Any, tokenizer: Any = None, output_dir: str | Path | None = None
    ) -> "PackingGuard":
        """Guard a loop of your own, which trains this model with these optimizers. Call it before the first step.

            guard = probes.PackingGuard(source=examples).watch(model, optimizer)

        An optimizer's `step` then raises `PackingError` before a faulty update. `tokenizer` is for a source that is
        text. The record goes to OUTPUT_DIR/probes, or else to ./probes-guard.

        The verdict is `inconclusive` until a step has a row of two examples. With `repair`, the first step's gradients
        come from the unrepaired model, so they are dropped. After the first step, a call from inside compiled code is
        not seen, though a call of what `torch.compile(model)` returns is. If the batch has no positions, offsets or
        mask that can be read, only spot checks see a later fault.
        """
        settings = {name: getattr(self.options, name) for name in ("quick", "strict", "explain", "causal")}
        settings |= {"warn": self.warn, "source": self.source, "repair": self.repair, "budget": self.budget}
        self.close()
        self._loop = watch_loop(model, optimizers, **settings, tokenizer=tokenizer, output_dir=output_dir)
        return self

    def close(self) -> None:
        """End `watch`: take its hooks off, and write the last record. Otherwise that is written as Python exits."""
        if self._loop is not None:
            self._loop.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            trainer = calling_trainer()
        except InputError as error:
            if not self.warn:
                raise
            warnings.warn(f"The packing was not checked. {error}", stacklevel=2)
            return
        self._take_taps_off()
        self._watch = None
        self._checked = None
        if not wait_for_the_others(self, trainer.callback_handler):
            self._waits_for_rollouts = self.source is None and trains_on_rollouts(trainer)
            if not self._waits_for_rollouts:
                self._check_before_the_run(trainer, args)
            self._taps = RunTaps(trainer, self._note_call)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        taps = self._taps
        if taps is None:
            return
        with taps.paused():
            batches = taps.take_batches()
            if self._waits_for_rollouts:
                self._waits_for_rollouts = False
                self._first_rollouts = [batch for _, batch in batches]
                self._check_before_the_run(calling_trainer(), args)
            if self._checked is not None:
                self._begin_watch(args, state.global_step + 1)
            self._log()
            if self._watch is not None:
                self._act_on(self._watch.before_step(state.global_step + 1, batches), state)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._taps is not None and self._watch is not None:
            with self._taps.paused():
                self._act_on(self._watch.before_update(), state)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._verdict is not None and self._verdict.record.is_stale:
            self._keep_record_current()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._keep_record_current()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._take_taps_off()
        self._keep_record_current(whole=True)

    def _check_before_the_run(self, trainer: Any, args: Any) -> None:
        """Check the trainer. A failure of the check itself gives `inconclusive`."""
        record = GuardRecord(Path(args.output_dir, "probes"), writes=args.process_index == 0)
        try:
            fetched = self._first_rollouts
            check = TrainerCheck(
                trainer, self.source, self.options, audit_all=self.audit_all, is_watched=True, fetched=fetched
            )
            with record.showing_progress():
                report = check_trainer_and_repair(check) if self.repair else check.run()
            self._audits = check.audits
        except Exception as error:
            if isinstance(error, InputError) and not self.warn:
                raise
            report = Report({}, [failed_audit("train", error)], "trainer")
            self._audits = []
        self._verdict = GuardVerdict(report, record, warn=self.warn, strict=self.options.strict)
        changes = ModelChanges(models_of(trainer))
        self._checked = (changes, changes.setup())
        with self._logged_if_stopped():
            self._verdict.announce_first()
        self._logs = logs_of(report)

    def _begin_watch(self, args: Any, step: int) -> None:
        """Check again if a callback has changed the model, as one may when the epoch or the step begins. Then watch."""
        assert self._checked is not None
        changes, setup = self._checked
        if any(from_every_rank(changes.setup() != setup)):
            self._check_before_the_run(calling_trainer(), args)
        self._checked = None
        training = [audit for audit in self._audits if audit.facts.phase.training]
        if not training or self._verdict is None:
            return
        evaluations = [audit for audit in self._audits if not audit.facts.phase.training]
        self._watch = Watch(training[0], evaluations, self.budget, step, self._verdict.latest["train"])
        self._verdict.watch = self._watch
        if self._taps is not None and not self._taps.sees_calls:
            note = "Under torch.compile and DataParallel the batches are audited, but not what the step makes of them."
            self._watch.timeline.gaps["the model's own arguments during the run"] = note

    def _note_call(self, arguments: Mapping[str, Any], batch_number: int) -> None:
        if self._watch is not None:
            self._watch.note_call(arguments, batch_number)

    def _act_on(self, results: list[Result], state: Any) -> None:
        """Take in the results of a later probe that are no pass."""
        if not results or self._verdict is None:
            return
        with self._logged_if_stopped():
            if self._verdict.take_in(results, state.global_step + 1):
                self._logs = logs_of(self._verdict.report)

    @contextmanager
    def _logged_if_stopped(self) -> Iterator[None]:
        try:
            yield
        except PackingError as error:
            assert error.report is not None
            self._take_taps_off()
            self._logs = logs_of(error.report)
            self._log()
            raise

    def _keep_record_current(self, *, whole: bool = False) -> None:
        if self._verdict is not None:
            self._verdict.keep_record_current(whole=whole)

    def _take_taps_off(self) -> None:
        if self._taps is not None:
            self._taps.close()
        self._taps = None

    def _log(self) -> None:
        logs = self._logs
        self._logs = {}
        if logs:
            with suppress(Exception):  # A framework's logger may expect a loss, or a step. The record has it all.
                calling_trainer().log(logs)

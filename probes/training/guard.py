"""A Trainer callback that checks the packing before the first update."""

import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from ..codes import finding
from ..errors import InputError, quote_without_data, require_flags
from ..report.quoting import without_text
from ..report.text import gaps, printable, verdict_words
from ..results import Report, Result
from ..runtime.distributed.lockstep import from_every_rank
from .adapters.lookup import callers_variables
from .hf.callbacks import model_setup, wait_for_the_others
from .hf.repairing import check_and_repair
from .hf.trainer_check import check_trainer
from .provenance.doubts import has_doubt_about_data

_LOGGED = ("examples", "gradient_share", "gradient_gap", "tokens_lost")


class PackingError(RuntimeError):
    """The guard stopped the run. `report` says why."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


def calling_trainer() -> Any:
    """Return the Trainer that is calling back. Callbacks are not handed it, but it is on the call stack."""
    for variables in callers_variables():
        if isinstance(variables.get("self"), Trainer):
            return variables["self"]
    raise InputError("PackingGuard works only as a callback of a transformers Trainer.")


class PackingGuard(TrainerCallback):
    """Stops the run on a leak, a difference or another error, and where the data leaves the answer in doubt.

    Where a probe failed, it warns. It prints every warning among the findings, such as a loss that weights examples
    otherwise than unpacked. It runs after the trainer's other callbacks, wherever it is listed.

    The record goes to OUTPUT_DIR/probes, and the headline figures to the trainer's logs. That folder may be pushed
    to the Hub, so the record there never quotes the examples.

    Args:
        warn: warn instead of stopping.
        strict: also stop when a probe failed, or when any part of the step is not covered.
        repair: where the step leaks, differs or is refused, call `probes.isolate` on the trainer's models and check
            again. If that mends it, say what was changed and train on. If not, take the repair off.
        options: those of `check_trainer`: `source`, `quick`, `explain` and `causal`.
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
    ) -> None:
        require_flags(warn=warn, quick=quick, strict=strict, explain=explain, repair=repair, causal=causal)
        self.repair = repair
        self.warn = warn
        self.options = {"source": source, "quick": quick, "strict": strict, "explain": explain, "causal": causal}
        self.report: Report | None = None
        self._logs: dict[str, Any] = {}
        self._is_before_first_step = False
        #: How the models stood when they were checked.
        self._checked_setup: list[Any] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            trainer = calling_trainer()
        except InputError as error:
            if not self.warn:
                raise
            warnings.warn(f"The packing was not checked. {error}", stacklevel=2)
            return
        self._is_before_first_step = True
        self._checked_setup = None
        if not wait_for_the_others(self, trainer.callback_handler):
            self._guard(args)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Check again if a callback has changed the model since, as one may when the epoch or the step begins."""
        if self._is_before_first_step:
            self._is_before_first_step = False
            if any(from_every_rank(model_setup(calling_trainer()) != self._checked_setup)):
                self._guard(args)
        self._log()

    def _guard(self, args: Any) -> None:
        report = self._check()
        self.report = report
        self._checked_setup = model_setup(calling_trainer())
        folder = Path(args.output_dir, "probes")
        if args.process_index == 0:
            try:
                without_text(report).save(folder)
            except Exception as error:  # The verdict must reach every rank all the same.
                warnings.warn(f"The packing record was not written. {error}", stacklevel=2)
        from_every_rank(None)  # A launcher kills every rank when one exits, so wait for the record.
        self._logs = _logs_of(report)
        shown = repr(without_text(report))  # A tracker may upload what is printed.
        if self._stops(report):
            self._log()
            raise PackingError(f"Stopped before the first update. The record is in {folder}.\n\n{shown}", report)
        if report.status:
            warnings.warn(f"Packed examples are not shown to be isolated.\n\n{shown}", stacklevel=2)
        if args.process_index == 0:  # Training scripts often silence Python's warnings.
            for result in report:
                _print_result(result)

    def _stops(self, report: Report) -> bool:
        if self.warn or not report.status:
            return False
        return report.status == 1 or self.options["strict"] or any(map(has_doubt_about_data, report))

    def _check(self) -> Report:
        """Check the calling trainer. A failure of the check itself gives `inconclusive`."""
        try:
            trainer = calling_trainer()
            return check_and_repair(trainer, self.options) if self.repair else check_trainer(trainer, **self.options)
        except Exception as error:
            if isinstance(error, InputError) and not self.warn:
                raise
            failed = finding("cannot-probe", f"The audit failed. {quote_without_data(error)}")
            return Report({}, [Result("train", "inconclusive", [failed])], "trainer")

    def _log(self) -> None:
        logs = self._logs
        self._logs = {}
        if logs:
            with suppress(Exception):  # A framework's logger may expect a loss, or a step. The record has it all.
                calling_trainer().log(logs)


def _logs_of(report: Report) -> dict[str, Any]:
    """Return the figures for the trainer's logs."""
    logs: dict[str, Any] = {f"probes/{result.name}_isolated": float(not result.status) for result in report}
    for result in report:
        for key in _LOGGED:
            if key in result.measures:
                logs[f"probes/{result.name}_{key}"] = result.measures.get(key)
    return logs


def _print_result(result: Result) -> None:
    verdict = "error" if result.verdict == "isolated" and result.status else verdict_words(result)
    lines = [f"{verdict}. {gaps(result)}".strip()]
    lines += [f"{item.message} [{item.code}]" for item in result.findings if item.severity != "info"]
    for line in lines:
        print(printable(f"probes, {result.name}: {line}"), file=sys.stderr)

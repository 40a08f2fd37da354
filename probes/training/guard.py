"""A Trainer callback that checks the packing before the first update."""

import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from ..codes import finding
from ..errors import InputError, quote, require_flags
from ..models.lockstep import from_every_rank
from ..report.text import gaps, printable
from ..results import Report, Result
from .adapters.answers import on_the_stack
from .repairing import check_and_repair
from .trainer_check import check_trainer

_LOGGED = ("examples", "gradient_share", "gradient_gap", "tokens_lost")


class PackingError(RuntimeError):
    """The guard stopped the run. `report` says why."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


def calling_trainer() -> Any:
    """Callbacks are not handed their trainer, but it is on the call stack."""
    for variables in on_the_stack():
        if isinstance(variables.get("self"), Trainer):
            return variables["self"]
    raise InputError("PackingGuard works only as a callback of a transformers Trainer.")


class PackingGuard(TrainerCallback):
    """Stops the run on a leak, a difference or another error, and warns when there is no answer.

    It prints every warning among the findings, such as a loss that weights examples otherwise than unpacked.

    The record goes to OUTPUT_DIR/probes, and the headline figures to the trainer's logs.

    Args:
        warn: warn instead of stopping.
        strict: also stop when there is no answer, or when any part of the step is not covered.
        repair: where the step leaks, differs or is refused, call `probes.isolate` on the trainer's models and check
            again. If that mends it, say what was changed and train on. If not, take the repair off.
        options: those of `check_trainer`: `source`, `quick` and `explain`.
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
    ) -> None:
        require_flags(warn=warn, quick=quick, strict=strict, explain=explain, repair=repair)
        self.repair = repair
        self.warn, self.options = warn, {"source": source, "quick": quick, "strict": strict, "explain": explain}
        self.report: Report | None = None
        self._logs: dict[str, Any] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.report = report = self._check()
        folder = Path(args.output_dir, "probes")
        if args.process_index == 0:
            try:
                report.save(folder)
            except Exception as error:  # The verdict must reach every rank all the same.
                warnings.warn(f"The packing record was not written. {error}", stacklevel=2)
        from_every_rank(None)  # A launcher kills every rank when one exits, so wait for the record.
        self._logs = {f"probes/{result.name}_isolated": float(not result.status) for result in report}
        self._logs |= {
            f"probes/{r.name}_{key}": r.measures[key] for r in report for key in _LOGGED if key in r.measures
        }
        stops = report.status == 1 or (report.status and self.options["strict"])
        if stops and not self.warn:
            self._log()
            raise PackingError(f"Stopped before the first update. The record is in {folder}.\n\n{report!r}", report)
        if report.status:
            warnings.warn(f"Packed examples are not shown to be isolated.\n\n{report!r}", stacklevel=2)
        if args.process_index == 0:  # Training scripts often silence Python's warnings.
            for result in report:
                lines = [f"{each.message} [{each.code}]" for each in result.findings if each.severity != "info"]
                verdict = "error" if result.verdict == "isolated" and result.status else result.verdict
                for line in (f"{verdict}. {gaps(result)}".strip(), *lines):
                    print(printable(f"probes, {result.name}: {line}"), file=sys.stderr)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Only now have all the callbacks that read a log begun."""
        self._log()

    def _check(self) -> Report:
        try:
            trainer = calling_trainer()
            return check_and_repair(trainer, self.options) if self.repair else check_trainer(trainer, **self.options)
        except Exception as error:
            if isinstance(error, InputError) and not self.warn:
                raise
            failed = finding("cannot-probe", f"The audit failed. {quote(error)}")
            return Report({}, [Result("train", "inconclusive", [failed])], "trainer")

    def _log(self) -> None:
        logs, self._logs = self._logs, {}
        if logs:
            with suppress(Exception):  # A framework's logger may expect a loss, or a step. The record has it all.
                calling_trainer().log(logs)

"""A Trainer callback that checks the packing before the first update."""

import inspect
import sys
import warnings
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from ..errors import InputError, require_flags
from ..models.sharding import from_every_rank
from ..report.text import printable
from ..results import Report
from .trainer_check import check_trainer

_LOGGED = ("examples", "gradient_share", "gradient_gap", "tokens_lost")


class PackingError(RuntimeError):
    """The guard stopped the run. `report` says why."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


def calling_trainer() -> Any:
    """Callbacks are not handed their trainer, but it is on the call stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer):
            return frame.f_locals["self"]
        frame = frame.f_back
    raise InputError("PackingGuard works only as a callback of a transformers Trainer.")


class PackingGuard(TrainerCallback):
    """Stops the run on a leak, a difference or another error, and warns when there is no answer.

    It prints every warning among the findings, such as a loss that weights examples otherwise than unpacked.

    The record goes to OUTPUT_DIR/probes, and the headline figures to the trainer's logs.

    Args:
        warn: warn instead of stopping.
        strict: also stop when there is no answer, or when any part of the step is not covered.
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
    ) -> None:
        require_flags(warn=warn, quick=quick, strict=strict, explain=explain)
        self.warn, self.options = warn, {"source": source, "quick": quick, "strict": strict, "explain": explain}
        self.report: Report | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = calling_trainer()
        self.report = report = check_trainer(trainer, **self.options)
        folder = Path(args.output_dir, "probes")
        if args.process_index == 0:
            try:
                report.save(folder)
            except Exception as error:  # The verdict must reach every rank all the same.
                warnings.warn(f"The packing record was not written. {error}", stacklevel=2)
        from_every_rank(None)  # A launcher kills every rank when one exits, so wait for the record.
        logs = {f"probes/{result.name}_isolated": float(not result.status) for result in report}
        logs |= {f"probes/{r.name}_{key}": value for r in report for key, value in r.measures.items() if key in _LOGGED}
        trainer.log(logs)
        stops = report.status == 1 or (report.status and self.options["strict"])
        if stops and not self.warn:
            raise PackingError(f"Stopped before the first update. The record is in {folder}.\n\n{report!r}", report)
        if report.status:
            warnings.warn(f"Packed examples are not shown to be isolated.\n\n{report!r}", stacklevel=2)
        if args.process_index == 0:  # Training scripts often silence Python's warnings.
            for result in report:
                for each in result.findings:
                    if each.severity != "info":
                        print(printable(f"probes, {result.name}: {each.message} [{each.code}]"), file=sys.stderr)

"""The trainer command's stand-in for the guard: it judges the first step, and ends the run with the record."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from ...checks.decide import apply_strict
from ...diagnosis.merge import with_evidence
from ...evidence import Evidence
from ...measures import not_covered
from ...results import Report
from ..launch import dry_run
from ..launch.config import LaunchConfig
from .guard import GuardSettings, LoopGuard
from .step import LoopRun, LoopStep


class FirstStepCheck(LoopGuard):
    def __init__(
        self, run: LoopRun, settings: GuardSettings, config: LaunchConfig, changed_unseen: Callable[[], list[str]]
    ) -> None:
        super().__init__(run, settings)
        self._config = config
        self._changed_unseen = changed_unseen

    def _begin(self, step: LoopStep) -> None:
        warnings.simplefilter("ignore")
        dry_run.end_with(self._config, lambda: self._whole_report(step))

    def _whole_report(self, step: LoopStep) -> Report:
        report = self._first_report(step)
        dry_run.note_old_data(self._changed_unseen())
        gaps = self._gaps | dry_run.LEFT_OUT
        gaps["later batches"] = "Only the first step was judged. `probes guard` audits every step."
        gaps["evaluation"] = "Only a training step was judged. Put an evaluation batch under probes.capture."
        coverage = [not_covered(part, note) for part, note in gaps.items()]
        result = with_evidence(report["train"], [Evidence.from_findings("run", coverage=coverage)])
        return replace(report, results=[apply_strict(result) if self.settings.strict else result])

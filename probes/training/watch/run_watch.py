"""What the watch of any run keeps: its ranks, its models' set-up, its budget and its timeline."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import IntEnum

from torch import nn

from ...checks.decide import apply_strict, worst_first
from ...codes import finding
from ...diagnosis.merge import with_evidence
from ...evidence import Evidence
from ...measures import Coverage, Measures, not_covered
from ...results import Result
from ...runtime.distributed.host_group import HostGroup
from ...runtime.distributed.lockstep import from_every_rank
from ..audit import failed_audit
from .model_changes import ModelChanges
from .spot_checks import SpotChecks
from .timeline import Timeline

#: One text with a stray EOS in it must not end a long run. So many steps in a row with such a doubt do.
_STEPS_IN_DOUBT = 3
AFTER_A_SPOT_CHECK = "a spot check saw an example differ from itself alone"


class Need(IntEnum):
    """What a step calls for. The ranks do the most that any of them needs."""

    NOTHING = 0
    SPOT_CHECK = 1
    NEW_TRAITS = 2
    NEW_SETUP = 3
    NO_BOUNDARIES = 4
    ALL_COVERED = 5


class RunWatch:
    """Follows a run from `step` on, whose check gave `first`. Every rank must make the same calls."""

    def __init__(self, models: Mapping[str, nn.Module], budget: float, step: int, first: Result, strict: bool) -> None:
        self._strict = strict
        self._ranks = HostGroup()
        self._changes = ModelChanges(models)
        self._setup = self._changes.setup()
        self._spot_checks = SpotChecks(budget)
        self.timeline = Timeline(step)
        self.timeline.add_event(step, "check", verdict_word(first))
        self._first_counts = first.measures.get("batches", {"audited": 0, "total": None})
        self._has_told_of_gaps = False
        self._steps_checked = 0
        self._steps_in_doubt = 0
        #: After a fault that the run was allowed to go on from, or where no step can be run, nothing more is probed.
        self._has_fault = first.status == 1 or "batches" not in first.measures
        self._start = time.perf_counter()

    def _count_probes(self) -> tuple[int, int]:
        """Return how many batches have been probed in all, and how many of them since the first check."""
        raise NotImplementedError

    def _doubt_has_lasted(self, is_in_doubt: bool) -> bool:
        """Note whether this step's boundaries are in doubt, and return whether the run must now hear of it."""
        self._steps_in_doubt = self._steps_in_doubt + 1 if is_in_doubt else 0
        return self._steps_in_doubt == (1 if self._strict else _STEPS_IN_DOUBT)

    def _need_of_the_run(self) -> Need:
        """Return what is called for, whatever the step's batches are."""
        if self._strict and not self._has_told_of_gaps and self._coverage():
            return Need.ALL_COVERED
        return Need.NEW_SETUP if self._has_changed() else Need.NOTHING

    def _has_changed(self) -> bool:
        setup = self._changes.setup()
        if setup is not self._setup and setup != self._setup:
            return True
        self._setup = setup
        return False

    def _timed(self, probe: Callable[[], list[Result | None]]) -> list[Result]:
        """Run a probe on every rank. Return each phase's worst result, if that is no pass."""
        start = time.perf_counter()
        try:
            own = [result for result in probe() if result is not None and result.status]
        except Exception as error:  # Whatever the user's step raises, every rank must arrive at the exchange below.
            own = [failed_audit("train", error)]
            self._has_fault = True
        worst: dict[str, Result] = {}
        for result in sorted((result for of_rank in from_every_rank(own) for result in of_rank), key=worst_first):
            worst.setdefault(result.name, result)
        self._has_fault = any(from_every_rank(self._has_fault)) or any(result.status == 1 for result in worst.values())
        self._spot_checks.probing += time.perf_counter() - start
        return list(worst.values())

    def _not_covered(self) -> list[Result | None]:
        self._has_told_of_gaps = True
        return [apply_strict(Result("train", "isolated", [], Measures(coverage=self._coverage())))]

    def charge(self, seconds: float) -> None:
        """Count time that went to the watch, and not to probing."""
        self._spot_checks.auditing += seconds

    def described(self, result: Result) -> Result:
        """Return a result of training with all that was watched."""
        timeline = self.timeline
        spot_checks = self._spot_checks
        batches = dict(self._first_counts)
        audited = max(batches["audited"] or 0, timeline.audited * self._ranks.size)
        batches["audited"] = min(audited, batches["total"] or audited)
        batches["probed"], later_probes = self._count_probes()
        watched = {
            "steps": timeline.steps,
            "last_step": timeline.step,
            "batches": timeline.audited * self._ranks.size,
            "spot_checks": spot_checks.count,
            "probes": later_probes,
            "budget": spot_checks.budget,
            "seconds": time.perf_counter() - self._start,
            "seconds_probing": spot_checks.probing,
            "seconds_auditing": spot_checks.auditing,
        }
        evidence = Evidence("watch", "clean", (), Measures(batches=batches, watched=watched), self._coverage())
        result = with_evidence(result, [evidence])
        return replace(result, evidence={**result.evidence, "watch": timeline.figure_data()})

    def _coverage(self) -> list[Coverage]:
        gaps = dict(self.timeline.gaps)
        if self._changes.restless:
            names = ", ".join(sorted(self._changes.restless)[:3])
            gaps[f"later changes to {names}"] = "That changes all the time, so it is no longer watched."
        if self._has_fault and self.timeline.steps > self._steps_checked:
            gaps["the steps after the first finding"] = "They were counted, and not checked."
        return [not_covered(part, note) for part, note in gaps.items()]


def noted(timeline: Timeline, reason: str, result: Result | None) -> Result | None:
    """Put a probe on the timeline, and have its result say why it was made. Every rank must call this."""
    own = "isolated" if result is None else verdict_word(result)
    worst = next((word for word in from_every_rank(own) if word != "isolated"), own)
    timeline.add_event(timeline.step, "probe", worst, reason)
    if result is None:
        return None
    why = finding("which-batch", f"This was found at step {timeline.step:,}, where {reason}.")
    return with_evidence(result, [Evidence.from_findings("watch", [why])])


def verdict_word(result: Result) -> str:
    return "error" if result.verdict == "isolated" and result.status else result.verdict

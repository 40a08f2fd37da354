"""Auditing each step of a run, and probing again when anything is not as it was probed."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import Any

from ...checks.decide import apply_strict, worst_first
from ...diagnosis.merge import with_evidence
from ...evidence import Evidence
from ...measures import Coverage, Measures, not_covered
from ...results import Result
from ...runtime.distributed.host_group import HostGroup
from ...runtime.distributed.lockstep import from_every_rank
from ..audit import PhaseAudit, failed_audit
from ..batches import SampledBatch
from ..epoch.reading import Reading, read_batch
from .calls import LiveCall, StepBatch
from .later_probes import LaterProbes, first_with_a_loss, verdict_word
from .model_changes import ModelChanges
from .spot_checks import SpotChecks
from .timeline import Timeline

#: One text with a stray EOS in it must not end a long run. So many steps in a row with such a doubt do.
_STEPS_IN_DOUBT = 3
#: At most this many calls of the model are audited in one step.
_MOST_CALLS = 256


class _Need(IntEnum):
    """What a step calls for. The ranks do the most that any of them needs."""

    NOTHING = 0
    SPOT_CHECK = 1
    NEW_TRAITS = 2
    NEW_SETUP = 3
    NO_BOUNDARIES = 4
    ALL_COVERED = 5


class Watch:
    """Follows a run whose phases have been checked. Every rank must make the same calls.

    `before_step` and `before_update` return the results that are no pass, the same on every rank.
    """

    def __init__(
        self, training: PhaseAudit, evaluations: Sequence[PhaseAudit], budget: float, step: int, first: Result
    ) -> None:
        self._audit = training
        self._ranks = HostGroup()
        self._changes = ModelChanges(training.loop.models())
        self._setup = self._changes.setup()
        self._first_probes = training.probes
        self._spot_checks = SpotChecks(budget)
        self.timeline = Timeline()
        self.timeline.add_event(step, "check", verdict_word(first))
        self._first_counts = first.measures.get("batches", {"audited": 0, "total": None})
        self._probes = LaterProbes(training, evaluations, self._setup, self.timeline, step)
        self._batches: list[StepBatch] = []
        self._calls: list[LiveCall] = []
        self._has_told_of_gaps = False
        self._steps_checked = 0
        self._steps_in_doubt = 0
        #: After a fault that the run was allowed to go on from, or where no step can be run, nothing more is probed.
        self._has_fault = first.status == 1 or "batches" not in first.measures
        self._start = time.perf_counter()

    def before_step(self, step: int, batches: Sequence[tuple[Any, SampledBatch]]) -> list[Result]:
        """Audit the batches of an update, each as the step will get it and as its twin on the host."""
        start = time.perf_counter()
        self._probes.step = step
        self._batches = [StepBatch(inputs, read_batch(twin, self._audit.facts)) for inputs, twin in batches]
        self._calls = []
        readings = [batch.reading for batch in self._batches]
        spans = [reading.spans for reading in readings if reading.spans is not None]
        self.timeline.add_step(step, len(readings), len(spans), sum(len(one.starts) for one in spans))
        if not readings:
            self._probes.gaps["the batches of some steps"] = "The trainer did not fetch them through get_batch_samples."
        if self._has_fault:
            return []
        self._steps_checked += 1
        own_need, chosen = self._need(readings)
        need, leader = self._ranks.largest(own_need)
        self.charge(time.perf_counter() - start)
        if need == _Need.ALL_COVERED:
            return self._timed(self._not_covered)
        if need == _Need.NO_BOUNDARIES:
            return self._timed(self._probes.no_boundaries)
        if need == _Need.NEW_SETUP:
            return self._timed(partial(self._new_setup, readings, leader))
        if need == _Need.NEW_TRAITS:
            return self._timed(partial(self._probes.new_traits, readings))
        if need == _Need.SPOT_CHECK:
            return self._timed(partial(self._spot_check, chosen or first_with_a_loss(readings, self._audit), leader))
        return []

    def _need(self, readings: list[Reading]) -> tuple[_Need, Reading | None]:
        """Return what this rank's batches call for, and which one to spot-check."""
        audit = self._audit
        is_in_doubt = any(audit.facts.weighed(reading.basis).is_ambiguous for reading in readings)
        self._steps_in_doubt = self._steps_in_doubt + 1 if is_in_doubt else 0
        if is_in_doubt:
            self.timeline.add_event(self._probes.step, "doubt", "inconclusive", "a row may hold examples joined by EOS")
            self._probes.gaps["some rows with an EOS inside"] = (
                "Each was taken as one example. To be sure, pass source=."
            )
            if self._steps_in_doubt == (1 if audit.options.strict else _STEPS_IN_DOUBT):
                return _Need.NO_BOUNDARIES, None
        if audit.options.strict and not self._has_told_of_gaps and self._coverage():
            return _Need.ALL_COVERED, None
        if self._has_changed():
            return _Need.NEW_SETUP, None
        if any(audit.probed.lacks(reading.traits) for reading in readings):
            return _Need.NEW_TRAITS, None
        elapsed = time.perf_counter() - self._start
        if audit.facts.phase.generates:  # A spot check would generate, and call the reward functions.
            return _Need.NOTHING, None
        for reading in readings:
            if reading.traits and self._spot_checks.is_due(reading.spans, elapsed, self.timeline.batches):
                return _Need.SPOT_CHECK, reading
        return _Need.NOTHING, None

    def _has_changed(self) -> bool:
        setup = self._changes.setup()
        if setup is not self._setup and setup != self._setup:
            return True
        self._setup = setup
        return False

    def note_call(self, arguments: Mapping[str, Any], batch_number: int) -> None:
        """Note a call of the trained model, made for this one of the step's batches."""
        if batch_number < len(self._batches) and len(self._calls) < _MOST_CALLS and not self._has_fault:
            start = time.perf_counter()
            self._calls.append(LiveCall(arguments, self._batches[batch_number], self._audit.facts))
            self.charge(time.perf_counter() - start)

    def before_update(self) -> list[Result]:
        """Probe again if the step changed the model, or gave it a call that is unlike all that were probed."""
        calls = self._calls
        readings = [batch.reading for batch in self._batches]
        self._calls = []
        self._batches = []
        results: list[Result] = []
        while not results and not self._has_fault:
            start = time.perf_counter()
            new = next((call for call in calls if self._probes.lacks(call)), None)
            own_need = _Need.NOTHING if new is None else _Need.NEW_TRAITS
            need, leader = self._ranks.largest(_Need.NEW_SETUP if self._has_changed() else own_need)
            self.charge(time.perf_counter() - start)
            if need == _Need.NOTHING:
                break
            if need == _Need.NEW_SETUP:
                results = self._timed(partial(self._new_setup, readings, leader))
            else:
                results = self._timed(partial(self._probes.new_call, new, calls, leader))
                calls = [call for call in calls if call is not new]
        return results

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

    def _new_setup(self, readings: list[Reading], leader: int) -> list[Result | None]:
        self._setup = self._changes.setup()
        return self._probes.new_setup(self._setup, self._changes.last_change, readings, leader)

    def _spot_check(self, reading: Reading, leader: int) -> list[Result | None]:
        start = time.perf_counter()
        differs = self._probes.spot_check(reading, leader)
        self._spot_checks.note(reading.spans, time.perf_counter() - start)
        return self._probes.after_spot_check(reading, leader) if differs else []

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
        batches["probed"] = self._audit.probes
        watched = {
            "steps": timeline.steps,
            "last_step": self._probes.step,
            "batches": timeline.audited * self._ranks.size,
            "spot_checks": spot_checks.count,
            "probes": self._audit.probes - self._first_probes,
            "budget": spot_checks.budget,
            "seconds": time.perf_counter() - self._start,
            "seconds_probing": spot_checks.probing,
            "seconds_auditing": spot_checks.auditing,
        }
        evidence = Evidence("watch", "clean", (), Measures(batches=batches, watched=watched), self._coverage())
        result = with_evidence(result, [evidence])
        return replace(result, evidence={**result.evidence, "watch": timeline.figure_data()})

    def _coverage(self) -> list[Coverage]:
        gaps = dict(self._probes.gaps)
        if self._changes.restless:
            names = ", ".join(sorted(self._changes.restless)[:3])
            gaps[f"later changes to {names}"] = "That changes all the time, so it is no longer watched."
        if self._has_fault and self.timeline.steps > self._steps_checked:
            gaps["the steps after the first finding"] = "They were counted, and not checked."
        return [not_covered(part, note) for part, note in gaps.items()]

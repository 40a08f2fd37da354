"""Auditing each step of a run, and probing again when anything is not as it was probed."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ...results import Result
from ..audit import PhaseAudit
from ..batches import SampledBatch
from ..epoch.reading import Reading, read_batch
from .calls import LiveCall, StepBatch
from .later_probes import LaterProbes, first_with_a_loss
from .run_watch import Need, RunWatch

#: At most this many calls of the model are audited in one step.
_MOST_CALLS = 256


class Watch(RunWatch):
    """Follows a Trainer's run whose phases have been checked. Every rank must make the same calls.

    `before_step` and `before_update` return the results that are no pass, the same on every rank.
    """

    def __init__(
        self, training: PhaseAudit, evaluations: Sequence[PhaseAudit], budget: float, step: int, first: Result
    ) -> None:
        super().__init__(training.loop.models(), budget, step, first, training.options.strict)
        self._audit = training
        self._first_probes = training.probes
        self._probes = LaterProbes(training, evaluations, self._setup, self.timeline)
        self._batches: list[StepBatch] = []
        self._calls: list[LiveCall] = []

    def before_step(self, step: int, batches: Sequence[tuple[Any, SampledBatch]]) -> list[Result]:
        """Audit the batches of an update, each as the step will get it and as its twin on the host."""
        start = time.perf_counter()
        self._batches = [StepBatch(inputs, read_batch(twin, self._audit.facts)) for inputs, twin in batches]
        self._calls = []
        readings = [batch.reading for batch in self._batches]
        spans = [reading.spans for reading in readings if reading.spans is not None]
        self.timeline.add_step(step, len(readings), len(spans), sum(len(one.starts) for one in spans))
        if not readings:
            self.timeline.gaps["the batches of some steps"] = "They were not fetched whole through get_batch_samples."
        elif len(spans) < len(readings) and self._audit.first.spans is not None:
            self.timeline.gaps["some batches during the run"] = "Their examples could not be found."
        if self._has_fault:
            return []
        self._steps_checked += 1
        own_need, chosen = self._need(readings)
        need, leader = self._ranks.largest(own_need)
        self.charge(time.perf_counter() - start)
        if need == Need.ALL_COVERED:
            return self._timed(self._not_covered)
        if need == Need.NO_BOUNDARIES:
            return self._timed(self._probes.no_boundaries)
        if need == Need.NEW_SETUP:
            return self._timed(partial(self._new_setup, readings, leader))
        if need == Need.NEW_TRAITS:
            return self._timed(partial(self._probes.new_traits, readings))
        if need == Need.SPOT_CHECK:
            return self._timed(partial(self._spot_check, chosen or first_with_a_loss(readings, self._audit), leader))
        return []

    def _need(self, readings: list[Reading]) -> tuple[Need, Reading | None]:
        """Return what this rank's batches call for, and which one to spot-check."""
        audit = self._audit
        is_in_doubt = any(audit.facts.weighed(reading.basis).is_ambiguous for reading in readings)
        if is_in_doubt:
            self.timeline.add_event(
                self.timeline.step, "doubt", "inconclusive", "a row may hold examples joined by EOS"
            )
            self.timeline.gaps["some rows with an EOS inside"] = (
                "Each was taken as one example. To be sure, pass source=."
            )
        if self._doubt_has_lasted(is_in_doubt):
            return Need.NO_BOUNDARIES, None
        need = self._need_of_the_run()
        if need != Need.NOTHING:
            return need, None
        if any(audit.probed.lacks(reading.traits) for reading in readings):
            return Need.NEW_TRAITS, None
        elapsed = time.perf_counter() - self._start
        if audit.facts.phase.generates:  # A spot check would generate, and call the reward functions.
            return Need.NOTHING, None
        for reading in readings:
            if reading.traits and self._spot_checks.is_due(reading.spans, elapsed, self.timeline.batches):
                return Need.SPOT_CHECK, reading
        return Need.NOTHING, None

    def note_call(self, arguments: Mapping[str, Any], batch_number: int) -> None:
        """Note a call of the trained model, made for this one of the step's batches."""
        if self._audit.loop.is_judged_from_outside:
            return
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
            own_need = Need.NOTHING if new is None else Need.NEW_TRAITS
            need, leader = self._ranks.largest(Need.NEW_SETUP if self._has_changed() else own_need)
            self.charge(time.perf_counter() - start)
            if need == Need.NOTHING:
                break
            if need == Need.NEW_SETUP:
                results = self._timed(partial(self._new_setup, readings, leader))
            else:
                results = self._timed(partial(self._probes.new_call, new, calls, leader))
                calls = [call for call in calls if call is not new]
        return results

    def _new_setup(self, readings: list[Reading], leader: int) -> list[Result | None]:
        self._setup = self._changes.setup()
        return self._probes.new_setup(self._setup, self._changes.last_change, readings, leader)

    def _spot_check(self, reading: Reading, leader: int) -> list[Result | None]:
        start = time.perf_counter()
        differs = self._probes.spot_check(reading, leader)
        self._spot_checks.note(reading.spans, time.perf_counter() - start)
        return self._probes.after_spot_check(reading, leader) if differs else []

    def _count_probes(self) -> tuple[int, int]:
        return self._audit.probes, self._audit.probes - self._first_probes

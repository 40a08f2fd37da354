"""Auditing each step of a run, and probing again when anything is not as it was probed."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import Any

from ...checks.decide import apply_strict, worst_first
from ...codes import finding
from ...diagnosis.merge import with_evidence
from ...diagnosis.step import Step, StepCall, judge_step
from ...evidence import Evidence
from ...measures import Coverage, Measures, not_covered
from ...results import Result
from ...runtime.build_call import new_call
from ...runtime.distributed.host_group import HostGroup
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.media.find_placeholders import with_placeholders
from ..audit import PhaseAudit, failed_audit
from ..batches import SampledBatch
from ..epoch.kinds import Probed, Trait
from ..epoch.reading import Reading, read_batch
from ..provenance.basis import Basis
from ..provenance.doubts import boundary_findings
from ..recording import running_here
from .calls import LiveCall, StepBatch
from .model_changes import ModelChanges
from .spot_checks import SpotChecks
from .timeline import EventKind, Timeline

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
        self._evaluations = evaluations
        self._ranks = HostGroup()
        self._changes = ModelChanges(training.loop.models())
        self._setup = self._changes.setup()
        self._probed_by_setup = {self._setup: training.probed}
        self._first_probes = training.probes
        self._spot_checks = SpotChecks(budget)
        self.timeline = Timeline()
        self.timeline.add_event(step, "check", _verdict_word(first))
        self._first_counts = first.measures.get("batches", {"audited": 0, "total": None})
        self._step = step
        self._batches: list[StepBatch] = []
        self._calls: list[LiveCall] = []
        self._has_told_of_gaps = False
        self._steps_checked = 0
        self._steps_in_doubt = 0
        #: What could not be watched, by part.
        self._gaps: dict[str, str] = {}
        #: After a fault that the run was allowed to go on from, or where no step can be run, nothing more is probed.
        self._has_fault = first.status == 1 or "batches" not in first.measures
        self._start = time.perf_counter()

    def before_step(self, step: int, batches: Sequence[tuple[Any, SampledBatch]]) -> list[Result]:
        """Audit the batches of an update, each as the step will get it and as its twin on the host."""
        start = time.perf_counter()
        self._step = step
        self._batches = [StepBatch(inputs, read_batch(twin, self._audit.facts)) for inputs, twin in batches]
        self._calls = []
        readings = [batch.reading for batch in self._batches]
        spans = [reading.spans for reading in readings if reading.spans is not None]
        self.timeline.add_step(step, len(readings), len(spans), sum(len(one.starts) for one in spans))
        if not readings:
            self._gaps["the batches of some steps"] = "The trainer did not fetch them through get_batch_samples."
        if self._has_fault:
            return []
        self._steps_checked += 1
        own_need, chosen = self._need(readings)
        need, leader = self._ranks.largest(own_need)
        self.charge(time.perf_counter() - start)
        if need == _Need.ALL_COVERED:
            return self._timed(lambda: [self._not_covered()])
        if need == _Need.NO_BOUNDARIES:
            return self._timed(lambda: [self._no_boundaries()])
        if need == _Need.NEW_SETUP:
            return self._timed(lambda: self._probe_new_setup(readings, leader))
        if need == _Need.NEW_TRAITS:
            return self._timed(lambda: self._probe_new_traits(readings))
        if need == _Need.SPOT_CHECK:
            return self._timed(lambda: self._spot_check(chosen or _first_with_a_loss(readings, self._audit), leader))
        return []

    def _need(self, readings: list[Reading]) -> tuple[_Need, Reading | None]:
        """Return what this rank's batches call for, and which one to spot-check."""
        audit = self._audit
        is_in_doubt = any(audit.facts.weighed(reading.basis).is_ambiguous for reading in readings)
        self._steps_in_doubt = self._steps_in_doubt + 1 if is_in_doubt else 0
        if is_in_doubt:
            self.timeline.add_event(self._step, "doubt", "inconclusive", "a row may hold examples joined by EOS")
            self._gaps["some rows with an EOS inside"] = "Each was taken as one example. To be sure, pass source=."
            if self._steps_in_doubt == (1 if audit.options.strict else _STEPS_IN_DOUBT):
                return _Need.NO_BOUNDARIES, None
        if audit.options.strict and not self._has_told_of_gaps and self._coverage():
            return _Need.ALL_COVERED, None
        if self._has_changed():
            return _Need.NEW_SETUP, None
        if any(audit.probed.lacks(reading.traits) for reading in readings):
            return _Need.NEW_TRAITS, None
        elapsed = time.perf_counter() - self._start
        for reading in readings if not audit.facts.phase.generates else ():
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
            new = next((call for call in calls if self._lacks(call)), None)
            own_need = _Need.NOTHING if new is None else _Need.NEW_TRAITS
            need, leader = self._ranks.largest(_Need.NEW_SETUP if self._has_changed() else own_need)
            self.charge(time.perf_counter() - start)
            if need == _Need.NOTHING:
                break
            if need == _Need.NEW_SETUP:
                results = self._timed(partial(self._probe_new_setup, readings, leader))
            else:
                results = self._timed(partial(self._probe_call, new, calls, leader))
                calls = [call for call in calls if call is not new]
        return results

    def _lacks(self, call: LiveCall) -> list[Trait]:
        try:
            return self._audit.probed.lacks(call.traits)
        except Exception:  # A call may hold anything under a familiar name.
            self._gaps["the arguments of some model calls"] = "They could not be read."
            return []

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

    def _noted(self, kind: EventKind, reason: str, result: Result | None) -> Result | None:
        """Put a probe on the timeline, and have its result say why it was made."""
        own = "isolated" if result is None else _verdict_word(result)
        verdicts = from_every_rank(own)
        self.timeline.add_event(self._step, kind, next((word for word in verdicts if word != "isolated"), own), reason)
        if result is None:
            return None
        why = finding("which-batch", f"This was found at step {self._step:,}, where {reason}.")
        return with_evidence(result, [Evidence.from_findings("watch", [why])])

    def _no_boundaries(self) -> Result | None:
        findings = boundary_findings(Basis(is_ambiguous=True), self._audit.facts, packed=True, known_unpacked=False)
        return self._noted("probe", "rows may hold several examples", Result("train", "inconclusive", list(findings)))

    def _not_covered(self) -> Result:
        self._has_told_of_gaps = True
        return apply_strict(Result("train", "isolated", [], Measures(coverage=self._coverage())))

    def _probe_new_setup(self, readings: list[Reading], leader: int) -> list[Result | None]:
        """Probe training and evaluation afresh, unless the models have stood so before."""
        audit = self._audit
        self._setup = self._changes.setup()
        is_new = any(from_every_rank(self._setup not in self._probed_by_setup))
        audit.probed = Probed(audit.probed.usual) if is_new else self._probed_by_setup[self._setup]
        self._probed_by_setup[self._setup] = audit.probed
        if not is_new:
            return self._probe_new_traits(readings)
        reason = from_every_rank(self._changes.last_change)[leader]
        # The first window is packed, which this step's batches need not be.
        results = [self._probe_in_full(phase, leader) for phase in (audit, *self._evaluations)]
        results = [self._noted("probe", reason, result) for result in results]
        if any(from_every_rank(results[0] is not None and results[0].status == 1)):
            return results
        return [*results, *self._probe_new_traits(readings)]

    def _probe_in_full(self, phase: PhaseAudit, leader: int) -> Result | None:
        with phase.set_up():
            return phase.probe_batch(phase.first, leader, in_full=True)

    def _probe_new_traits(self, readings: list[Reading]) -> list[Result | None]:
        audit = self._audit
        lacking = audit.probed.lacks({trait for reading in readings for trait in reading.traits})
        phrases = [phrase for phrase in from_every_rank(lacking[0].phrase if lacking else None) if phrase]
        if not phrases:
            return []
        with audit.set_up():
            failure = audit.probe_new_traits(readings)
        return [self._noted("probe", f"a batch had {phrases[0]}", None if failure is None else failure[0])]

    def _spot_check(self, reading: Reading, leader: int) -> list[Result | None]:
        audit = self._audit
        start = time.perf_counter()
        with audit.set_up():
            differs = audit.differs_from_solo(reading, leader)
        self._spot_checks.note(reading.spans, time.perf_counter() - start)
        self.timeline.add_event(self._step, "spot check", "inconclusive" if differs else "isolated")
        if not differs:
            return []
        with audit.set_up():
            result = audit.probe_batch(reading, leader, in_full=True)
        return [self._noted("probe", "a spot check saw an example differ from itself alone", result)]

    def _probe_call(self, new: LiveCall | None, calls: list[LiveCall], leader: int) -> list[Result | None]:
        """Probe the step again, and if that makes no such call, the call itself. Ranks with no new one join in."""
        audit = self._audit
        lacking = [] if new is None else self._lacks(new)
        doubt = from_every_rank(lacking[0].phrase if lacking and lacking[0].is_doubt else None)[leader]
        reason = f"the step gave the model {doubt or 'other arguments than before'}"
        call = new or next(iter(calls), None)
        counts = audit.probed.counts.copy()
        with audit.set_up():
            result = audit.probe_batch(
                _first_with_a_loss([] if call is None else [call.reading], audit), leader, in_full=True
            )
        missed = [trait for trait in lacking if audit.probed.counts[trait] == counts[trait]]
        all_missed = [trait for traits in from_every_rank(missed) for trait in traits]
        audit.probed.counts.update(all_missed)
        if all_missed and not any(from_every_rank(result is not None and result.status == 1)):
            as_made = self._probe_as_made(call)
            result = result if as_made is None else as_made
        return [self._noted("probe", reason, result)]

    def _probe_as_made(self, call: LiveCall | None) -> Result | None:
        """Return the result of a real call, if that is no pass."""
        audit = self._audit
        spans = None if call is None else call.spans
        if not all(from_every_rank(spans is not None)) or call is None or spans is None:
            self._gaps["a new kind of model call"] = "Its tokens are not those of the batch's examples."
            return None
        options = replace(audit.options, known_unpacked=not spans.is_packed)
        model = audit.loop.models()["model"]
        tokenizer = audit.facts.phase.tokenizer
        with audit.set_up(), running_here([model]):
            probed = new_call(model, call.arguments, spans.owner, causal=options.causal, tokenizer=tokenizer)
            result = judge_step(Step("train", [StepCall(with_placeholders(probed))]), options)
        return result if result.status else None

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
            "last_step": self._step,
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
        gaps = dict(self._gaps)
        if self._changes.restless:
            names = ", ".join(sorted(self._changes.restless)[:3])
            gaps[f"later changes to {names}"] = "That changes all the time, so it is no longer watched."
        if self._has_fault and self.timeline.steps > self._steps_checked:
            gaps["the steps after the first finding"] = "They were counted, and not checked."
        return [not_covered(part, note) for part, note in gaps.items()]


def _first_with_a_loss(readings: list[Reading], audit: PhaseAudit) -> Reading:
    return next((reading for reading in readings if reading.traits), audit.first)


def _verdict_word(result: Result) -> str:
    return "error" if result.verdict == "isolated" and result.status else result.verdict

"""The probes that a watch makes during a run, one for each thing that can call for one."""

from collections.abc import Sequence
from dataclasses import replace

from ...diagnosis.step import Step, StepCall, judge_step
from ...results import Result
from ...runtime import build_call
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.media.find_placeholders import with_placeholders
from ..audit import PhaseAudit
from ..epoch.kinds import Probed, Trait
from ..epoch.reading import Reading
from ..provenance.basis import Basis
from ..provenance.doubts import boundary_findings
from ..recording import running_here
from .calls import LiveCall
from .model_changes import ModelSetup
from .run_watch import AFTER_A_SPOT_CHECK, noted
from .timeline import Timeline


class LaterProbes:
    """Every rank must make the same calls. A result is None on a rank whose batch got no turn.

    `setup` is how the models stood when the phases were checked, and `leader` the rank that asked for a probe.
    """

    def __init__(
        self, training: PhaseAudit, evaluations: Sequence[PhaseAudit], setup: ModelSetup, timeline: Timeline
    ) -> None:
        self._audit = training
        self._evaluations = evaluations
        self._timeline = timeline
        self._probed_by_setup = {setup: training.probed}

    def lacks(self, call: LiveCall) -> list[Trait]:
        """Return the traits of a call that still call for a probe."""
        try:
            return self._audit.probed.lacks(call.traits)
        except Exception:  # A call may hold anything under a familiar name.
            self._timeline.gaps["the arguments of some model calls"] = "They could not be read."
            return []

    def no_boundaries(self) -> list[Result | None]:
        findings = boundary_findings(Basis(is_ambiguous=True), self._audit.facts, packed=True, known_unpacked=False)
        result = Result("train", "inconclusive", list(findings))
        return [noted(self._timeline, "rows may hold several examples", result)]

    def new_setup(self, setup: ModelSetup, change: str, readings: list[Reading], leader: int) -> list[Result | None]:
        """Probe training and evaluation afresh, unless the models have stood so before."""
        audit = self._audit
        is_new = any(from_every_rank(setup not in self._probed_by_setup))
        audit.probed = Probed(audit.probed.usual) if is_new else self._probed_by_setup[setup]
        self._probed_by_setup[setup] = audit.probed
        if not is_new:
            return self.new_traits(readings)
        reason = from_every_rank(change)[leader]
        # The first batch is packed, which this step's batches need not be.
        results = [self._probe_in_full(phase, leader) for phase in (audit, *self._evaluations)]
        results = [noted(self._timeline, reason, result) for result in results]
        if any(from_every_rank(results[0] is not None and results[0].status == 1)):
            return results
        return [*results, *self.new_traits(readings)]

    def _probe_in_full(self, phase: PhaseAudit, leader: int) -> Result | None:
        with phase.set_up():
            return phase.probe_batch(phase.first, leader, in_full=True)

    def new_traits(self, readings: list[Reading]) -> list[Result | None]:
        audit = self._audit
        lacking = audit.probed.lacks({trait for reading in readings for trait in reading.traits})
        phrases = [phrase for phrase in from_every_rank(lacking[0].phrase if lacking else None) if phrase]
        if not phrases:
            return []
        with audit.set_up():
            failure = audit.probe_new_traits(readings)
        return [noted(self._timeline, f"a batch had {phrases[0]}", None if failure is None else failure[0])]

    def spot_check(self, reading: Reading, leader: int) -> bool:
        """Return whether some example of the batch may differ from itself alone."""
        with self._audit.set_up():
            differs = self._audit.differs_from_solo(reading, leader)
        self._timeline.add_event(self._timeline.step, "spot check", "inconclusive" if differs else "isolated")
        return differs

    def after_spot_check(self, reading: Reading, leader: int) -> list[Result | None]:
        with self._audit.set_up():
            result = self._audit.probe_batch(reading, leader, in_full=True)
        return [noted(self._timeline, AFTER_A_SPOT_CHECK, result)]

    def new_call(self, new: LiveCall | None, calls: list[LiveCall], leader: int) -> list[Result | None]:
        """Probe the step again, and if that makes no such call, the call itself. Ranks with no new one join in."""
        audit = self._audit
        lacking = [] if new is None else self.lacks(new)
        doubt = from_every_rank(lacking[0].phrase if lacking and lacking[0].is_doubt else None)[leader]
        reason = f"the step gave the model {doubt or 'other arguments than before'}"
        call = new or next(iter(calls), None)
        counts = audit.probed.counts.copy()
        with audit.set_up():
            result = audit.probe_batch(
                first_with_a_loss([] if call is None else [call.reading], audit), leader, in_full=True
            )
        missed = [trait for trait in lacking if audit.probed.counts[trait] == counts[trait]]
        all_missed = [trait for traits in from_every_rank(missed) for trait in traits]
        audit.probed.counts.update(all_missed)
        if all_missed and not any(from_every_rank(result is not None and result.status == 1)):
            as_made = self._probe_as_made(call)
            result = result if as_made is None else as_made
        return [noted(self._timeline, reason, result)]

    def _probe_as_made(self, call: LiveCall | None) -> Result | None:
        """Return the result of a real call, if that is no pass."""
        audit = self._audit
        spans = None if call is None else call.spans
        if not all(from_every_rank(spans is not None)) or call is None or spans is None:
            self._timeline.gaps["a new kind of model call"] = "Its tokens are not those of the batch's examples."
            return None
        options = replace(audit.options, known_unpacked=not spans.is_packed)
        model = audit.loop.models()["model"]
        tokenizer = audit.facts.phase.tokenizer
        with audit.set_up(), running_here([model]):
            lengths = spans.as_lengths
            probed = build_call.new_call(model, call.arguments, lengths, causal=options.causal, tokenizer=tokenizer)
            result = judge_step(Step("train", [StepCall(with_placeholders(probed))]), options)
        return result if result.status else None


def first_with_a_loss(readings: list[Reading], audit: PhaseAudit) -> Reading:
    return next((reading for reading in readings if reading.traits), audit.first)

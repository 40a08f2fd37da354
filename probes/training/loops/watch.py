"""Auditing each step of a loop with no Trainer, and judging it when anything is not as it was probed."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import nn

from ...checks.options import Options
from ...results import Result
from ...runtime.distributed.lockstep import from_every_rank
from ..epoch.kinds import Probed, Trait
from ..watch.run_watch import AFTER_A_SPOT_CHECK, Need, RunWatch, noted
from .step import AuditedBatch, LoopStep

Judge = Callable[[LoopStep, Options], Result]


class LoopWatch(RunWatch):
    """Follows a run whose first step has been judged. Every rank must make the same calls."""

    def __init__(
        self, models: Mapping[str, nn.Module], judge: Judge, options: Options, budget: float, step: int, first: Result
    ) -> None:
        super().__init__(models, budget, step, first, options.strict)
        self._judge = judge
        self._options = replace(options, known_unpacked=True)
        self._probed = Probed()
        self._probed_by_setup = {self._setup: self._probed}
        self._later_probes = 0

    def note_first(self, step: LoopStep, seconds: float) -> None:
        """Count the step that was judged first, in so many seconds. Its doubts did no harm, or have been reported."""
        traits = _of_all_ranks(step.batches)
        self._probed.usual = frozenset(traits)
        self._probed.counts.update(traits)
        self._spot_checks.expect(seconds)
        self._count(self.timeline.step, step.batches)

    def before_update(self, number: int, step: LoopStep) -> list[Result]:
        """Audit a later step, and probe it if need be. Return its result if that is no pass, the same on every rank."""
        start = time.perf_counter()
        batches = step.batches
        self._count(number, batches)
        if self._has_fault:
            return []
        need, leader = self._ranks.largest(self._need(batches))
        self.charge(time.perf_counter() - start)
        if need == Need.NOTHING:
            return []
        if need == Need.ALL_COVERED:
            return self._timed(self._not_covered)
        return self._timed(partial(self._probe, step, Need(need), leader))

    def _count(self, number: int, batches: Sequence[AuditedBatch]) -> None:
        spans = [batch.spans for batch in batches if batch.spans is not None]
        self.timeline.add_step(number, len(batches), len(spans), sum(len(one.starts) for one in spans))
        if not self._has_fault:
            self._steps_checked += 1

    def _need(self, batches: Sequence[AuditedBatch]) -> Need:
        is_in_doubt = any(batch.spans is None for batch in batches)
        if is_in_doubt:
            self.timeline.add_event(self.timeline.step, "doubt", "inconclusive", "a batch's boundaries are not known")
            self.timeline.gaps["some batches whose boundaries are not known"] = "They were counted, and not checked."
        if self._doubt_has_lasted(is_in_doubt):
            return Need.NO_BOUNDARIES
        if is_in_doubt or not batches:
            return Need.ALL_COVERED if self._need_of_the_run() == Need.ALL_COVERED else Need.NOTHING
        need = self._need_of_the_run()
        if need != Need.NOTHING:
            return need
        if any(self._probed.lacks(batch.traits) for batch in batches):
            return Need.NEW_TRAITS
        elapsed = time.perf_counter() - self._start
        is_due = self._spot_checks.is_due(batches[0].spans, elapsed, self.timeline.batches)
        return Need.SPOT_CHECK if is_due else Need.NOTHING

    def _probe(self, step: LoopStep, need: Need, leader: int) -> list[Result | None]:
        if need == Need.NO_BOUNDARIES:
            return [noted(self.timeline, "the boundaries are not known", self._judge(step, self._options))]
        can_be_judged = bool(step.batches) and all(batch.spans is not None for batch in step.batches)
        if not all(from_every_rank(can_be_judged)):  # Some rank's cannot. A later step will call for the same.
            self.timeline.gaps["some steps that called for a probe"] = "Another rank's batches could not be judged."
            return []
        if need == Need.SPOT_CHECK:
            return self._spot_check(step)
        if need == Need.NEW_SETUP and self._enter_setup():
            return self._probe_traits(step, from_every_rank(self._changes.last_change)[leader], in_full=True)
        lacking = self._probed.lacks(_of_all_ranks(step.batches))
        if not lacking:
            return []
        return self._probe_traits(step, f"a batch had {lacking[0].phrase}", in_full=lacking[0].is_doubt)

    def _enter_setup(self) -> bool:
        """Take up the count of what was probed with the models as they now stand. Return whether that is new."""
        self._setup = self._changes.setup()
        is_new = any(from_every_rank(self._setup not in self._probed_by_setup))
        self._probed = Probed(self._probed.usual) if is_new else self._probed_by_setup[self._setup]
        self._probed_by_setup[self._setup] = self._probed
        return is_new

    def _probe_traits(self, step: LoopStep, reason: str, *, in_full: bool) -> list[Result | None]:
        self._later_probes += self._ranks.size
        self._probed.counts.update(_of_all_ranks(step.batches))
        passes = not (in_full or self._strict) and self._passes_quickly(step)
        return [noted(self.timeline, reason, None if passes else self._judge(step, self._options))]

    def _spot_check(self, step: LoopStep) -> list[Result | None]:
        start = time.perf_counter()
        passes = self._passes_quickly(step)
        self._spot_checks.note(step.batches[0].spans, time.perf_counter() - start)
        self.timeline.add_event(self.timeline.step, "spot check", "isolated" if passes else "inconclusive")
        return [] if passes else self._probe_traits(step, AFTER_A_SPOT_CHECK, in_full=True)

    def _passes_quickly(self, step: LoopStep) -> bool:
        options = replace(self._options, quick=True, strict=False, diagnose=False, explain=False)
        start = time.perf_counter()
        passes = not self._judge(step, options).status
        self._spot_checks.expect(time.perf_counter() - start)
        return passes

    def _count_probes(self) -> tuple[int, int]:
        return (self._first_counts.get("probed") or 0) + self._later_probes, self._later_probes


def _of_all_ranks(batches: Sequence[AuditedBatch]) -> set[Trait]:
    own = {trait for batch in batches for trait in batch.traits}
    return set().union(*from_every_rank(own))

"""The check of one phase of a training loop, on one rank: audit an epoch, and probe each kind of batch in it."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from operator import or_

from torch import nn

from ..checks.decide import apply_strict, worst_first
from ..checks.options import Options
from ..codes import finding
from ..diagnosis.merge import with_evidence
from ..errors import CannotProbe, quote_without_data
from ..evidence import Evidence
from ..progress import Agenda
from ..report.wording import inputs_in_words
from ..results import Result
from ..runtime.distributed.lockstep import from_every_rank, in_step
from .batches import Epoch
from .epoch.choosing import first_window, usual_doubts
from .epoch.counting import count_examples_of
from .epoch.kinds import Probed, Trait, past
from .epoch.reach import reach_of, which_batch
from .epoch.reading import Reading
from .epoch.sweep import SECONDS, Sweep, Totals
from .loop import TrainingLoop
from .provenance.basis import Basis
from .provenance.facts import DatasetFacts
from .provenance.gathering import gather
from .window import Window

#: After the first batch, at most this many are probed in one go.
_MOST_PROBES = 12
#: Counting the examples in a dataset's rows may take this many times as long as the audit.
_COUNTING_TIME = 3
_FIRST_BATCH = "probing a batch in full"
_OTHER_BATCHES = "probing batches of other kinds"


class PhaseAudit:
    """Judges a phase. After `run`, it can probe later batches. Every rank must make the same calls.

    Args:
        source: the caller's examples before packing, or None.
        audit_all: read every batch of an epoch, however long that takes.
        is_watched: whether a guard will audit each batch before it is trained on.
    """

    def __init__(
        self, loop: TrainingLoop, source: object, options: Options, *, audit_all: bool = False, is_watched: bool = False
    ) -> None:
        self.loop = loop
        self.options = options
        self._source = source
        self._audit_all = audit_all
        self._is_watched = is_watched
        self.probed = Probed()
        #: How many batches have been probed, on all ranks together.
        self.probes = 0
        #: What the probes of later batches left out or warned of, though they passed.
        self._remarks: list[Evidence] = []
        self.facts: DatasetFacts
        #: The batch that was probed first. It is packed, if any is.
        self.first: Reading

    @contextmanager
    def set_up(self) -> Iterator[None]:
        """Have the loop ready to be probed for the block, and leave it as it was."""
        with in_step(nn.ModuleList(self.loop.models().values())), self.loop.preserved():
            yield

    def run(self) -> Result | None:
        """Return the verdict. It is None where the model is sharded, and this rank's batches got no turn."""
        with self.set_up(), Agenda({_FIRST_BATCH: 1, _OTHER_BATCHES: 0.3}) as agenda:
            agenda.begin("reading the source")
            with gather(self.loop, self._source, causal=self.options.causal) as (epoch, self.facts, notes):
                seconds = self._seconds(epoch)
                agenda.begin("auditing the batches" if seconds is None else f"auditing batches for up to {seconds:g} s")
                sweep = Sweep(self.facts)
                sweep.read(epoch, seconds)
            totals = Totals.of_all(from_every_rank(sweep.totals))
            result = self._probe_kinds(sweep, totals, agenda)
            if self.loop.is_judged_from_outside:
                self._note_shared_batches(sweep)
            agenda.begin("counting the examples")
            data = count_examples_of(sweep, totals, self.facts, seconds and seconds * _COUNTING_TIME)
        if result is None or "separation" not in result.measures:  # The step could not be run.
            return result
        reach = reach_of(result, totals, self.probed, self.probes, self.facts, self._is_watched)
        separation = finding("separation", f"Inputs: {inputs_in_words(result.measures['separation'])}.")
        remarks = Evidence.from_findings("source", [*notes, separation])
        result = with_evidence(result, [*self._remarks, data, reach, remarks])
        return apply_strict(result) if self.options.strict else result

    def _note_shared_batches(self, sweep: Sweep) -> None:
        """Ranks that split a row among them draw the same batches, and those are trained once."""
        drawn = from_every_rank(hashlib.sha256(b"".join(sorted(sweep.pieces))).digest())
        phase = replace(self.facts.phase, ranks_per_batch=len(drawn) // len(set(drawn)))
        self.facts = replace(self.facts, phase=phase)

    def _seconds(self, epoch: Epoch) -> float | None:
        """Return how long the audit may take. None for as long as it needs."""
        has_an_end = bool(epoch.total or epoch.trained)
        must_cover_all = self.options.strict and not self._is_watched and has_an_end
        return None if self._audit_all or must_cover_all else SECONDS

    def _probe_kinds(self, sweep: Sweep, totals: Totals, agenda: Agenda) -> Result | None:
        """Probe the most telling update in full, and then a batch for each trait that it lacks."""
        phrases = {trait.phrase for trait in totals.traits}
        is_known = totals.is_whole_run and totals.audited == totals.drawn
        settled = [name for name in self.facts.thresholds if is_known or past(name) in phrases]
        self.options = replace(self.options, settled_thresholds=frozenset(settled))
        self.probed = Probed(frozenset(usual_doubts(totals.traits)))
        window = first_window(sweep, self.facts.phase.batches_per_update)
        self.first = window[0]
        basis = reduce(or_, from_every_rank(sweep.basis))

        agenda.begin(_FIRST_BATCH)
        first = self._probe(window, self.options, basis=basis)
        self.probed.usual |= {trait for trait in self.probed.counts if trait not in totals.traits}
        statuses = _statuses(first)
        if 1 in statuses:
            return None if first is None else _placed(first, self.first, totals, others_passed=False)
        agenda.begin(_OTHER_BATCHES)
        candidates = [reading for reading in sweep.kept if reading is not self.first]
        failure = self.probe_new_traits(candidates, only_doubts=3 in statuses)
        if failure is None or (first is not None and worst_first(first) <= worst_first(failure[0])):
            return first
        result = _placed(*failure, totals, others_passed=True)
        if first is not None:
            result.findings += [item for item in first.findings if item.code == "boundaries-trusted"]
            result.measures["boundaries"] = first.measures.get("boundaries", [])
        return result

    def probe_new_traits(
        self, readings: Sequence[Reading], *, only_doubts: bool = False
    ) -> tuple[Result, Reading] | None:
        """Probe as few of these batches as show all their traits that are new. Call inside `set_up`.

        Return this rank's worst result that is no pass, with its batch. A batch that raises no doubt gets the quick
        check.
        """
        waiting = list(readings)
        failures = []
        for _ in range(_MOST_PROBES):
            reading = max(waiting, key=lambda reading: _urgency(self.probed.lacks(reading.traits)), default=None)
            doubts, traits = _urgency([] if reading is None else self.probed.lacks(reading.traits))
            urgencies = from_every_rank((doubts, 0 if only_doubts else traits))
            if max(urgencies) == (0, 0):
                break
            if reading is not None:
                waiting.remove(reading)
            reading = reading or self.first
            leader = urgencies.index(max(urgencies))
            result = self.probe_batch(reading, leader, in_full=max(urgencies)[0] > 0)
            if result is not None and result.status:
                failures.append((result, reading))
            if 1 in _statuses(result):
                break
        return min(failures, key=lambda failure: worst_first(failure[0]), default=None)

    def probe_batch(self, reading: Reading, leader: int, *, in_full: bool) -> Result | None:
        """Probe one batch a rank, or the `leader`'s where the model is sharded. Call inside `set_up`."""
        is_quick = self.options.quick or not (in_full or self.options.strict)
        result = self._probe([reading], replace(self.options, quick=is_quick, diagnose=False, explain=False), leader)
        if _statuses(result) != {0}:
            result = _judged(self._window([reading], self.options), leader)
        elif result is not None and not is_quick:
            warnings = [item for item in result.findings if item.severity == "warning"]
            gaps = [entry for entry in result.measures["coverage"] if entry["state"] == "not-covered"]
            self._remarks.append(Evidence("later batch", "clean", warnings, coverage=gaps))
        return result

    def differs_from_solo(self, reading: Reading, leader: int) -> bool:
        """Return whether some example of the batch may compute otherwise than alone. Call inside `set_up`."""
        try:
            differs = self._window([reading], self.options).differs_from_solo(leader)
        except Exception:  # The full check meets the same failure, and reports it.
            differs = True
        return any(from_every_rank(differs))

    def _window(self, readings: list[Reading], options: Options, basis: Basis | None = None) -> Window:
        return Window(self.loop, [reading.batch for reading in readings], self.facts, basis, options)

    def _probe(
        self, readings: list[Reading], options: Options, leader: int | None = None, basis: Basis | None = None
    ) -> Result | None:
        """Probe the first of these batches, and note its traits on every rank."""
        window = self._window(readings, options, basis)
        result = _judged(window, leader)
        own = None if result is None else readings[0].traits | window.call_traits
        for traits in from_every_rank(own):
            if traits is not None:
                self.probed.counts.update(traits)
                self.probes += 1
        return result


def failed_audit(name: str, error: Exception) -> Result:
    """Return the result of a phase whose check raised."""
    reason = str(error) if isinstance(error, CannotProbe) else f"The audit failed. {quote_without_data(error)}"
    return Result(name, "inconclusive", [finding("cannot-probe", reason)])


def _judged(window: Window, leader: int | None) -> Result | None:
    try:
        return window.judge(leader)
    except Exception as error:  # Whatever the user's step raises on one rank, all must go on together.
        return failed_audit(window.name, error)


def _statuses(result: Result | None) -> set[int]:
    """Return the statuses of all ranks' results."""
    return set(from_every_rank(0 if result is None else result.status))


def _urgency(lacking: list[Trait]) -> tuple[int, int]:
    return sum(trait.is_doubt for trait in lacking), len(lacking)


def _placed(result: Result, reading: Reading, totals: Totals, *, others_passed: bool) -> Result:
    """Say which batch a result is of, and how many others are like it."""
    findings = which_batch(reading, totals, others_passed=others_passed)
    return with_evidence(result, [Evidence.from_findings("batches", findings)])

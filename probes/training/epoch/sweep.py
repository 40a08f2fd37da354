"""Reading all of an epoch's batches, or as many as the time allows.

A sample lies evenly over the epoch, and includes its first 64 and its last 4 batches. The dataloader's workers are
started only for an `IterableDataset` of the user's own, whose examples depend on them. Under `dispatch_batches` on
several ranks, a large epoch is read as a stream is.
"""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any

from ...errors import quote_without_data
from ...layout.token_search import as_key
from ...runtime.distributed.lockstep import from_every_rank
from ..batches import Epoch, SampledBatch
from ..provenance.basis import CLAIMS, Basis
from ..provenance.facts import DatasetFacts
from .kinds import PROBES_OF_A_DOUBT, Trait
from .reading import Reading, read_batch
from .spans import ExampleSpans

#: The seconds that the audit of one phase may take, unless all is asked for.
SECONDS = 10.0
#: The last batches are often odd, so a sample includes this many.
_LAST = 4
#: A stream may never end. It is read as far as the run goes, or for this many batches if that is further.
_LEAST_OF_A_STREAM = 1000
#: Up to this many batches are kept just because their traits come together in a new way.
_MOST_KINDS = 32


@dataclass
class Totals:
    """What is known of the batches that one rank drew, or that all did."""

    ranks: int = 1
    drawn: int = 0
    #: Those in which the examples were found.
    audited: int = 0
    #: None for a stream.
    total: int | None = None
    #: Whether every batch of the epoch was drawn; and whether every one that the run trains on was.
    is_whole_epoch: bool = False
    is_whole_run: bool = False
    #: Whether each batch was made of examples that can be counted.
    can_count: bool = True
    drops_last: bool = False
    draws_with_replacement: bool = False
    #: The batches that a sampler which packs may leave out, since it only estimates how many it has.
    uncounted: int = 0
    #: The examples, and the rows that the packer made of them.
    examples: int = 0
    rows: int = 0
    #: The most that one batch, or one row of the dataset, holds.
    most_examples: int = 0
    most_tokens: int = 0
    longest_row: int = 0
    traits: Counter[Trait] = field(default_factory=Counter)
    #: Why the dataloader stopped early, if it did.
    failure: str | None = None

    @classmethod
    def of_all(cls, parts: list["Totals"]) -> "Totals":
        """Add up the totals of the ranks."""

        def of_each(name: str) -> list[Any]:
            return [getattr(part, name) for part in parts]

        totals = cls(failure=next(filter(None, of_each("failure")), None))
        for name in ("ranks", "drawn", "audited", "uncounted", "examples", "rows"):
            setattr(totals, name, sum(of_each(name)))
        for name in ("is_whole_epoch", "is_whole_run", "can_count"):
            setattr(totals, name, all(of_each(name)))
        for name in ("drops_last", "draws_with_replacement", "most_examples", "most_tokens", "longest_row"):
            setattr(totals, name, max(of_each(name)))
        totals.total = None if None in of_each("total") else sum(of_each("total"))
        totals.traits = sum(of_each("traits"), Counter())
        return totals


class Sweep:
    """What one rank's batches showed."""

    def __init__(self, facts: DatasetFacts) -> None:
        self._facts = facts
        self.totals = Totals()
        self.basis = Basis()
        #: The examples that came, or the dataset's rows where there is no whole source to compare those with.
        self.pieces: Counter[bytes] = Counter()
        #: The readings of the first batches; and of batches that between them show every trait.
        self.first: list[Reading] = []
        self.kept: list[Reading] = []
        self._most_given = 0
        self._kinds: set[frozenset[Trait]] = set()

    def read(self, epoch: Epoch, seconds: float | None) -> None:
        """Read the epoch. With `seconds`, sample it evenly if it would take longer. Every rank must call this."""
        totals = Totals(
            total=epoch.total,
            drops_last=epoch.drops_last,
            draws_with_replacement=epoch.draws_with_replacement,
            uncounted=ceil(self._facts.phase.setup.unsampled_share * (epoch.total or 0)),
        )
        self.totals = totals
        self.first = [self._add(batch) for batch in epoch.first]
        clock = _Clock(seconds, epoch.total)
        try:
            has_ended = not self._facts.phase.generates and self._read_rest(epoch, clock)
        except Exception as error:  # It is the user's code, and the other ranks must not be left waiting.
            totals.failure = f"The dataloader failed after {totals.drawn:,} batches. {quote_without_data(error)}"
            return
        totals.is_whole_epoch = (has_ended and not clock.has_skipped) or totals.drawn == epoch.total
        totals.is_whole_run = totals.is_whole_epoch
        if epoch.total is None and epoch.trained:
            totals.is_whole_run |= totals.drawn >= epoch.trained
        elif totals.is_whole_epoch and epoch.total is not None:
            totals.total = totals.drawn  # A sampler that packs only estimates its length.

    def _read_rest(self, epoch: Epoch, clock: "_Clock") -> bool:
        """Read on until the epoch ends, or the time is up. Return whether it ended."""
        most = max(epoch.trained or 0, _LEAST_OF_A_STREAM) if epoch.total is None else None
        if epoch.skipper is not None:
            epoch.skipper.wants = clock.wants
        for batch in epoch.rest:
            self._add(batch)
            clock.count()
            if epoch.skipper is None:
                stops = clock.is_up() or self.totals.drawn == most
                if any(from_every_rank(stops)) if epoch.is_shared else stops:
                    return False
        return True

    def _add(self, batch: SampledBatch) -> Reading:
        reading = read_batch(batch, self._facts)
        totals = self.totals
        totals.drawn += 1
        self._most_given = max(self._most_given, len(batch.given))
        is_last = totals.total is not None and batch.number == totals.total - 1
        if is_last and reading.traits and 0 < len(batch.given) < self._most_given:
            reading = replace(
                reading, traits=reading.traits | {Trait("fewer rows than the others, being the last", None)}
            )
        is_new_kind = reading.traits not in self._kinds and len(self._kinds) < _MOST_KINDS
        if is_new_kind or any(totals.traits[trait] < _wanted(trait) for trait in reading.traits):
            self._kinds.add(reading.traits)
            self.kept.append(reading)
        totals.traits.update(reading.traits)
        totals.can_count &= reading.spans is not None and not reading.is_of_answers
        if reading.spans is not None:
            self._count(reading, reading.spans)
        return reading

    def _count(self, reading: Reading, spans: ExampleSpans) -> None:
        totals = self.totals
        rows = [row for row in reading.batch.row_tokens if row]
        totals.audited += 1
        totals.examples += len(spans.starts)
        totals.rows += len(spans.ids) if self._facts.phase.packs_trees else len(reading.batch.given) or len(spans.ids)
        totals.most_examples = max(totals.most_examples, len(spans.starts))
        totals.most_tokens = max(totals.most_tokens, spans.ids.size)
        totals.longest_row = max(totals.longest_row, max(map(len, rows), default=spans.width))
        self.basis |= self._facts.weighed(reading.basis)
        source = self._facts.source
        counts_rows = (source is None or not source.whole) and rows and CLAIMS not in reading.basis.origins
        self.pieces.update(map(as_key, rows) if counts_rows else spans.pieces)


def _wanted(trait: Trait) -> int:
    return PROBES_OF_A_DOUBT if trait.is_doubt else 1


class _Clock:
    """Chooses which batches to draw, so that they lie evenly over the epoch and take no more than `seconds`."""

    def __init__(self, seconds: float | None, total: int | None) -> None:
        self._seconds = seconds
        self._total = total
        self._start = time.perf_counter()
        self._read = 0
        self._next = 0.0
        self.has_skipped = False

    def count(self) -> None:
        self._read += 1

    def is_up(self) -> bool:
        return self._seconds is not None and time.perf_counter() - self._start > self._seconds

    def wants(self, number: int) -> bool:
        """Return whether to draw the batch of this number. They are asked about in order."""
        if self._seconds is None or self._total is None or number >= self._total - _LAST:
            return True
        if number < int(self._next):
            self.has_skipped = True
            return False
        spent = time.perf_counter() - self._start
        affordable = (self._seconds - spent) * max(self._read, 1) / spent
        stride = (self._total - number) / max(affordable, 1)
        has_a_rate = spent > self._seconds / 50
        self._next = max(self._next, number) + (max(stride, 1) if has_a_rate else 1)
        return True

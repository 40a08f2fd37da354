"""`Lineup`: some of the examples in some order, as the step packs them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...errors import CannotProbe
from .placing import PlacedVisit, Stretch, TagIndex, stretches_of
from .stepper import REAL, Arithmetic, Observation, UserStep
from .subject import Subject
from .tables import Compared, Differences, Tables
from .tap import CHANNELS, FORWARD, SKETCH, Visit

#: Runs with other tokens that it takes to tag a lineup by itself.
_TAGGING_RUNS = 2
#: All the examples' ids in a run, and what that run showed.
TaggedRun = tuple[np.ndarray, Observation]


class LayoutMoved(CannotProbe):
    def __init__(self) -> None:
        super().__init__(
            "With other tokens of the same lengths, the step lays the examples out differently, so its runs cannot be "
            "compared. Pass the ids that it looks for as keep_tokens=, and let it shuffle only with the global "
            "generators of Python, NumPy or torch."
        )


class Lineup:
    """Runs the step on these examples once. All ranks make the same calls, and get the same answers."""

    def __init__(
        self,
        subject: Subject,
        members: Sequence[int],
        arithmetic: Arithmetic = REAL,
        *,
        step: UserStep | None = None,
        keeps_vectors: bool = False,
    ) -> None:
        self.subject = subject
        self.members = list(members)
        self.arithmetic = arithmetic
        self._step = step or subject.step
        self._peers = subject.stepper.peers
        self.first = self.observe(subject.examples.ids, keeps_vectors=keeps_vectors)
        self.is_tagged = False
        #: This rank's visits that have ids, each with its places.
        self.placed: list[PlacedVisit] = []

    def observe(self, ids: np.ndarray, **how: Any) -> Observation:
        examples = self.subject.examples.built(self.members, ids)
        return self.subject.stepper.run(self._step, examples, self.arithmetic, **how)

    def in_arithmetic(self, arithmetic: Arithmetic) -> "Lineup":
        """Return the same lineup, run again. It keeps this one's places if it gave the model the same ids."""
        other = Lineup(self.subject, self.members, arithmetic, step=self._step)
        own_ids = [ids for _, ids in self.visits_of(self.first)]
        other_ids = [ids for _, ids in self.visits_of(other.first)]
        is_same = len(own_ids) == len(other_ids) and all(map(np.array_equal, own_ids, other_ids))
        if not self._peers.any(not is_same):
            other.is_tagged = self.is_tagged
            other.placed = self.placed
        elif self.is_tagged and not other.first.failure:
            other.tag()
        else:
            other.place([])
        return other

    def visits_of(self, observation: Observation) -> list[tuple[Visit, np.ndarray]]:
        """Return this rank's visits with their ids. A later stage of a pipeline goes by those of the first."""
        if self.subject.stepper.last_stage is None:
            return [(visit, visit.ids.numpy()) for visit in observation.visits if visit.ids is not None]
        lent = [] if self.subject.ids_from is None else observation.ids_by_rank[self.subject.ids_from]
        visits = [visit for visit in observation.visits if visit.trained]
        if [visit.size for visit in visits] != [ids.size for ids in lent]:
            return []
        return list(zip(visits, lent, strict=True))

    def tag(self) -> None:
        """Place the tokens beyond doubt, by running the step with other tokens."""
        examples = self.subject.examples
        seed = int(self.subject.options.seed)
        changes = [examples.swapped(examples.of(self.members), seed + 101 + run) for run in range(_TAGGING_RUNS)]
        self.place([(ids, self.observe(ids)) for ids in changes])

    def place(self, runs: Sequence[TaggedRun]) -> None:
        """Find the tokens by their ids in the first run and in these."""
        self._require_same_shapes([observation for _, observation in runs])
        runs = [(self.subject.examples.ids, self.first), *runs]
        index = TagIndex(self.subject.examples, self.members, [ids for ids, _ in runs])
        by_run = [[ids for _, ids in self.visits_of(observation)] for _, observation in runs]
        placed = [index.place(ids_by_run) for ids_by_run in zip(*by_run, strict=True)]
        if self._peers.any(any(visit.strays for visit in placed)):
            raise LayoutMoved
        self.placed = placed
        self.is_tagged = len(runs) > 1
        self.forget_tables()

    def forget_tables(self) -> None:
        for name in ("stretches", "tables", "_watched", "floors"):
            vars(self).pop(name, None)

    def has_same_shapes(self, observations: Sequence[Observation]) -> bool:
        def shapes(observation: Observation) -> list[object]:
            return [(visit.shape, visit.trained) for visit in observation.visits]

        return not self._peers.any(any(shapes(observation) != shapes(self.first) for observation in observations))

    def _require_same_shapes(self, observations: Sequence[Observation]) -> None:
        for observation in observations:
            if observation.failure and not self.first.failure:
                advice = "If it looks for certain ids, pass those as keep_tokens=."
                raise CannotProbe(f"The step failed when it was run again. {observation.failure} {advice}")
        if not self.has_same_shapes(observations):
            raise LayoutMoved

    def own_stretches(self) -> list[Stretch]:
        stretches = []
        for number, ((visit, _), placed) in enumerate(zip(self.visits_of(self.first), self.placed, strict=True)):
            stretches += stretches_of(placed, self.subject.examples, self._peers.rank, number, trained=visit.trained)
        return stretches

    @cached_property
    def stretches(self) -> dict[int, list[Stretch]]:
        """By example, where its tokens were embedded, in their own order."""
        own = self.own_stretches() if self.subject.stepper.last_stage is None else []
        by_example = defaultdict(list)
        for of_rank in self._peers.gather(own):
            for stretch in of_rank:
                by_example[stretch.example].append(stretch)
        return {example: sorted(found, key=lambda stretch: stretch.token) for example, found in by_example.items()}

    @property
    def is_placed(self) -> np.ndarray:
        placed = np.zeros(len(self.subject.examples.ids), dtype=bool)
        for stretches in self.stretches.values():
            for stretch in stretches:
                placed[stretch.tokens] = True
        return placed

    @cached_property
    def tables(self) -> Tables:
        return self.tables_of(self.first)

    @property
    def is_live(self) -> np.ndarray:
        """For each example, whether any gradient reaches it."""
        return self.subject.examples.total(self.tables.nonzero("gradient")) > 0

    def count_entries(self, chosen: Sequence[np.ndarray]) -> np.ndarray:
        """Return how many of each token's entries are chosen, on all ranks. `chosen` is by visit."""
        counts = np.zeros(len(self.subject.examples.ids))
        for placed, of_visit in zip(self.placed, chosen, strict=True):
            np.add.at(counts, placed.tokens[of_visit & (placed.tokens >= 0)], 1)
        return self._peers.summed(counts)

    def entries_with_gradient(self) -> list[np.ndarray]:
        gradients = [(visit.values("gradient"), visit.size) for visit, _ in self.visits_of(self.first)]
        return [np.zeros(size, dtype=bool) if values is None else _nonzero(values) for values, size in gradients]

    @property
    def trained_outside(self) -> int:
        """How many entries the loss reads that are no example's tokens, on all ranks."""
        count = 0
        for (visit, _), placed in zip(self.visits_of(self.first), self.placed, strict=True):
            top = visit.values("top")
            if top is not None and self.subject.trusts_hidden and self.subject.stepper.holds_the_loss:
                count += int((_nonzero(top) & (placed.tokens < 0)).sum())
        return sum(self._peers.gather(count))

    @cached_property
    def _watched(self) -> list[np.ndarray]:
        """By visit, the entries whose hidden states count.

        Where an example is trained, those are the ones that get a gradient. An entry that gets none may only look like
        its token, as padding does like EOS.
        """
        examples = self.subject.examples
        with_gradient = self.entries_with_gradient()
        is_live = self.count_entries(with_gradient) > 0
        is_in_live_example = (examples.total(is_live) > 0)[examples.owner]
        counts = np.where(is_in_live_example, is_live, examples.changeable)
        watched = []
        for placed, live_entries in zip(self.placed, with_gradient, strict=True):
            entries = (placed.tokens >= 0) & counts[placed.tokens]
            if live_entries.any():
                entries &= live_entries | ~is_in_live_example[placed.tokens]
            watched.append(entries)
        return watched

    def tables_of(self, observation: Observation) -> Tables:
        """Return what a run of this lineup showed at each token."""
        self._require_same_shapes([observation])
        subject = self.subject
        shown = {"gradient"}
        if subject.trusts_hidden:
            shown |= {*FORWARD, "top"} if subject.stepper.holds_the_loss else set(FORWARD)
        sums = np.zeros((len(CHANNELS), len(subject.examples.ids), SKETCH + 1))
        for (visit, _), placed, watched in zip(self.visits_of(observation), self.placed, self._watched, strict=True):
            for of_channel, channel in zip(sums, CHANNELS, strict=True):
                values = visit.values(channel) if channel in shown else None
                if values is not None:
                    entries = watched if channel in FORWARD else placed.tokens >= 0
                    _add_rows(of_channel, placed.tokens[entries], values[entries])
        self._peers.summed(sums)
        values_by_channel = {}
        for of_channel, channel in zip(sums, CHANNELS, strict=True):
            copies = of_channel[:, -1:].clip(1) if channel in FORWARD else 1
            values_by_channel[channel] = of_channel[:, :-1] / copies
        return Tables(values_by_channel, dict(zip(CHANNELS, sums[..., -1] > 0, strict=True)))

    def moved_in(self, observation: Observation) -> Differences:
        return Differences.between(self.tables, self.tables_of(observation), self.subject.examples)

    @cached_property
    def floors(self) -> dict[Compared, float]:
        """How far each reading moves when the embeddings move by one rounding step."""
        nudged = self.observe(self.subject.examples.ids, nudged=True)
        least = self.subject.stepper.epsilon(self.arithmetic)
        return {name: max(size, least) for name, size in self.moved_in(nudged).sizes.items()}


def _nonzero(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.any(1))


def _add_rows(sums: np.ndarray, tokens: np.ndarray, values: np.ndarray) -> None:
    """Add each row of `values` to its token's, and count it in the last column."""
    rows = np.concatenate([values, np.ones((len(values), 1))], 1)
    if len(np.unique(tokens)) == len(tokens):
        sums[tokens] += rows
    else:
        np.add.at(sums, tokens, rows)

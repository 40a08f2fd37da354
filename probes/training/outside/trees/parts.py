"""A tree must compute each path as its parts do, and its gradient must be the sum of theirs.

Two parts take the examples in turn, so every token that two examples share is in both.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ....codes import finding
from ....evidence import Evidence
from ....measures import Coverage, Measures, not_covered, percent, stand_in
from ....runtime.rounding import CLEAN, DIFFERENT
from ..comparing import LEAST_FLOOR, Contrasts
from ..lineup import LayoutMoved, Lineup
from ..pieces import Pieces
from ..stepper import UserStep
from ..subject import Subject
from ..tables import Compared, Differences
from ..tap import FORWARD, Channel
from .branches import Branches

SHARED_WEIGHTS = "the loss on shared tokens"
_BACKWARD: tuple[Channel, ...] = ("top", "gradient")
_PASS_UNPACKED = "Pass unpacked=, the same step with each example in a row of its own."
#: A shared branch's error is measured against its own gradient, or against this share of the typical one if larger.
_LEAST_SIZE = 0.1


@dataclass(frozen=True)
class _Run:
    """Some examples, in this order. `words` completes "than it is ..."."""

    examples: list[int]
    words: str
    step: UserStep
    #: Whether it is one of the runs that together hold each example once, and each group whole.
    is_part: bool = False


def compare_parts(subject: Subject, contrasts: Contrasts, pieces: Pieces) -> Evidence:
    """`subject` has the caller's examples, and `contrasts` their branches."""
    runs = _runs(subject, pieces)
    packed = contrasts.packed
    comparison = None if packed is None else _Comparison(packed, runs, contrasts.ignored, pieces)
    if comparison is None or not comparison.lineups:
        message = "No path of the tree could be compared with itself alone, or at another place."
        return Evidence.from_findings("parts", [finding("solo-failed", message, fix=_PASS_UNPACKED)])
    finer = contrasts.finer_than(comparison.packed) if comparison.fault(CLEAN) else None
    if finer is not None:
        confirmation = _Comparison(finer, runs, contrasts.ignored, pieces)
        comparison = confirmation if len(confirmation.lineups) == len(comparison.lineups) else comparison
    fault = comparison.fault(DIFFERENT)
    if fault is not None:
        return fault
    findings = []
    if comparison.fault(CLEAN):
        message = (
            "An example of the tree differs from itself alone by too much for rounding, but too little to be sure of "
            "a fault."
        )
        findings.append(finding("solo-unclear", message, fix=_PASS_UNPACKED))
    if comparison.has_uneven_weights:
        severity = "error" if subject.unpacked is not None else None
        message = f"The loss weights the examples differently than {comparison.parts[0][0].words}."
        findings.append(finding("loss-weights", message, severity=severity))  # type: ignore[arg-type]
    coverage = comparison.coverage(subject)
    evidence = Evidence.from_findings("parts", findings, measures=comparison.measures(), coverage=coverage)
    return replace(evidence, outcome="differs") if any(item.severity == "error" for item in findings) else evidence


def _runs(subject: Subject, pieces: Pieces) -> list[_Run]:
    branches = pieces.examples
    assert isinstance(branches, Branches)
    if subject.unpacked is not None:
        return [_Run(subject.everyone, "in the unpacked step", subject.unpacked, is_part=True)]
    if subject.takes == "as given":
        return []
    seats = subject.stepper.peers.size if pieces.seats > 1 else 1
    groups = sorted(subject.groups, key=lambda group: branches.paths[group[0]])
    runs = []
    if subject.takes == "any" and len(groups) >= 2 * seats:
        for half in (groups[::2], groups[1::2]):
            examples = subject.in_reverse(sorted(half))
            runs.append(_Run(examples, "alone" if len(examples) == 1 else "in a smaller tree", subject.step, True))
    if len(groups) < subject.examples.count or not runs:
        runs.append(_Run(subject.everyone[::-1], "in another order", subject.step))
    if subject.takes == "any" and seats == 1:
        ends = [int(subject.examples.lengths.argmax()), subject.everyone[-1]]
        singles = [[example] for example in (subject.everyone if subject.options.strict else sorted(set(ends)))]
        done = [run.examples for run in runs]
        runs += [_Run(examples, "alone", subject.step) for examples in singles if examples not in done]
    return runs


class _Comparison:
    """The tree against some runs, in one arithmetic."""

    def __init__(self, packed: Lineup, runs: list[_Run], ignored: frozenset[Compared], pieces: Pieces) -> None:
        assert isinstance(pieces.examples, Branches)
        self.packed = packed
        self._branches = pieces.examples
        self._pieces = pieces
        self._channels = [channel for channel in _BACKWARD if channel not in ignored]
        tried = [(run, self._lineup(run)) for run in runs]
        self.lineups = [(run, lineup) for run, lineup in tried if lineup is not None]
        #: The runs whose gradients add up to the tree's. There are none if one of them failed.
        self.parts = [(run, lineup) for run, lineup in self.lineups if run.is_part and not lineup.first.failure]
        if len(self.parts) < sum(run.is_part for run in runs) or not self._channels:
            self.parts = []

    def _lineup(self, run: _Run) -> Lineup | None:
        step = self._branches.step_on(run.step, run.examples)
        lineup = Lineup(self.packed.subject, self._branches.on_paths(run.examples), self.packed.arithmetic, step=step)
        try:
            lineup.tag()
        except LayoutMoved:
            return None
        return lineup if lineup.tables.is_finite and lineup.tables.has_forward else None

    def _limit(self, reading: Compared, floors: float) -> float:
        return floors * max(self.packed.floors[reading], LEAST_FLOOR)

    def _moved(self, lineup: Lineup) -> Differences:
        return Differences.between(lineup.tables, self.packed.tables, self._branches)

    def _own(self, lineup: Lineup) -> np.ndarray:
        """Return the branches of one example that are trained both in the tree and in this part of it."""
        return (self._branches.shares == 1) & lineup.is_live & self.packed.is_live

    def fault(self, floors: float) -> Evidence | None:
        for run, lineup in self.lineups:
            for channel in FORWARD:
                moved = self._moved(lineup).by_token[channel]
                if moved.max() > self._limit(channel, floors):
                    words = f"is computed differently than it is {run.words}: its hidden states are"
                    return self._evidence("differs-from-solo", words, moved)
        for run, lineup in self.parts:
            for channel in self._channels:
                moved = self._moved(lineup).by_token[channel] * self._own(lineup)[self._branches.owner]
                if moved.max() > self._limit(channel, floors):
                    words = f"is trained differently than it is {run.words}: its gradients are"
                    return self._evidence("gradients-differ", words, moved)
        channels = self._channels if self.parts and not self.has_uneven_weights else ()
        for channel in channels:
            moved = self._off_the_sum(channel)
            if moved.max() > self._limit(channel, floors):
                return self._sum_evidence(channel, moved)
        return None

    @cached_property
    def _factors(self) -> list[np.ndarray]:
        """For each part, how many times as much gradient each of its own branches gets in the tree."""
        return [self._moved(lineup).factors[self._own(lineup)] for _, lineup in self.parts]

    @property
    def has_uneven_weights(self) -> bool:
        spreads = [np.ptp(factors) / np.abs(factors).max() for factors in self._factors if len(factors)]
        return max(spreads, default=0) > self._limit("gradient", DIFFERENT)

    @cached_property
    def _is_everywhere(self) -> np.ndarray:
        """The tokens that were placed in each run that has them. A copy of a special token may have been missed."""
        branches = self._branches
        is_placed = self.packed.is_placed
        for _, lineup in self.parts:
            is_placed &= lineup.is_placed | ~branches.of(lineup.members)
        ends_a_fork = np.isin(np.arange(len(branches.ids)), branches.ends[~branches.is_leaf] - 1)
        has_strays = any(lineup.trained_outside for lineup in (self.packed, *(part for _, part in self.parts)))
        return is_placed & ~(ends_a_fork & ~branches.changeable & has_strays)

    def _off_the_sum(self, channel: Channel) -> np.ndarray:
        """Return how far each token's gradient is from the weighted sum of the parts'."""
        branches = self._branches
        whole = self.packed.tables.values[channel] * self._is_everywhere[:, None]
        parts = np.stack([lineup.tables.values[channel] for _, lineup in self.parts], -1)
        parts = parts * self._is_everywhere[:, None, None]
        if all(map(len, self._factors)):
            factors = np.array([np.median(of_part) for of_part in self._factors])
        else:
            factors = np.linalg.lstsq(parts.reshape(-1, len(self.parts)), whole.ravel(), rcond=None)[0]
        squares = np.square(parts * factors).sum((1, 2)) + np.square(whole).sum(1)
        if not squares.any():
            return squares
        sizes = np.sqrt(branches.total(squares) / branches.lengths)[branches.owner]
        sizes = sizes.clip(_LEAST_SIZE * np.sqrt(squares[squares > 0].mean()))
        return np.linalg.norm(whole - parts @ factors, axis=1) / sizes

    def _sum_evidence(self, channel: Channel, moved: np.ndarray) -> Evidence:
        if self._branches.shares[self._branches.owner[moved.argmax()]] == 1:
            return self._evidence("examples-lost", "is trained only in the tree, or only without it: that is", moved)
        if channel == "top":
            words = "shares tokens that are not trained once for each example: their gradient and the examples' sum are"
            fix = "Score each token from its parent, and weight it by the number of examples that train it."
            return self._evidence("loss-trains-other-tokens", words, moved, fix)
        words = "has a prefix that does not get the gradients of all its branches: its gradient and their sum are"
        return self._evidence("gradients-differ", words, moved, "Keep the prefix's keys and values in the graph.")

    def _evidence(self, code: str, words: str, moved: np.ndarray, fix: str | None = None) -> Evidence:
        branch = int(self._branches.owner[moved.argmax()])
        tokens = moved > moved.max() / 10
        message = f"{self._pieces.named(branch, tokens)} {words} up to {percent(moved.max())} apart."
        measures: Measures = self._pieces.fault(branch, tokens)
        return Evidence.from_findings("parts", [finding(code, message, fix=fix)], measures=measures)

    def measures(self) -> Measures:
        sizes = [self._moved(lineup).sizes["hidden"] for _, lineup in self.lineups]
        measures = Measures(solo_difference=max(sizes), solo_floor=self._limit("hidden", 1))
        if self.parts and not self.has_uneven_weights:
            measures["gradient_gap"] = float(self._off_the_sum("gradient").max())
            measures["gradient_floor"] = self._limit("gradient", 1)
        return measures

    def coverage(self, subject: Subject) -> Iterator[Coverage]:
        branches = self._branches
        in_parts = np.sum([np.isin(range(branches.count), lineup.members) for _, lineup in self.parts], axis=0)
        is_unsplit = (branches.shares > 1) & (in_parts < 2) & (branches.total(self.packed.tables.nonzero("top")) > 0)
        has_weights = all(lineup.is_live.any() for _, lineup in self.parts) and not self.has_uneven_weights
        if not self.parts or not has_weights:
            yield not_covered("the gradients of the tree against its paths", _PASS_UNPACKED)
        elif subject.unpacked is None and is_unsplit.any():
            yield not_covered(SHARED_WEIGHTS, f"A group shares them, and cannot be run in parts. {_PASS_UNPACKED}")
        if self.packed.arithmetic.dtype is not None:
            yield stand_in("the dtype", "a more precise dtype in the comparison of the tree with its parts")
        if self.packed.arithmetic.frozen_rng:
            yield stand_in("random draws", "dropout frozen in the comparison of the tree with its parts")

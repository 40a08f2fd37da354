"""Running a lineup with some tokens changed, and telling whether the others moved or were only rounded otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...checks.swap import MatrixShapes
from ...errors import CannotProbe
from ...runtime.rounding import BLIND, CLEAN, DIFFERENT
from .lineup import Lineup
from .stepper import Arithmetic, Observation
from .tables import BACKWARD, Compared, Differences, Sizes, Tables

_REPEAT_DIFFERS = "a repeated run differs"


@dataclass(frozen=True, eq=False)
class TokenChange:
    """Other ids for some tokens, and the tokens whose hidden states and gradients must not move for that."""

    ids: np.ndarray
    forward: np.ndarray
    backward: np.ndarray


@dataclass(frozen=True, eq=False)
class ChangedRuns:
    """What some changes moved, in one arithmetic."""

    lineup: Lineup
    changes: Sequence[TokenChange]
    differences: Sequence[Differences]

    @classmethod
    def of(
        cls, lineup: Lineup, changes: Sequence[TokenChange], observations: Sequence[Observation] = ()
    ) -> "ChangedRuns":
        """Make the changes, unless their `observations` are given."""
        observations = observations or [lineup.observe(change.ids) for change in changes]
        differences = []
        for change, observation in zip(changes, observations, strict=True):
            tables = lineup.tables_of(observation)
            if not tables.is_finite:
                raise CannotProbe("With other tokens, the step gives NaN or infinity.")
            moved = Differences.between(lineup.tables, tables, lineup.subject.examples)
            if _trained_tokens(tables) != _trained_tokens(lineup.tables):  # Then a mean over them is bound to change.
                moved = moved.without("weight")
            differences.append(moved.within(change.forward, change.backward))
        return cls(lineup, changes, differences)

    @property
    def sizes(self) -> dict[Compared, float]:
        by_change = [moved.sizes for moved in self.differences]
        return {name: max(sizes[name] for sizes in by_change) for name in by_change[0]}

    def above(self, floors: float) -> set[Compared]:
        """Return the readings that moved by more than so many rounding floors."""
        return {name for name, size in self.sizes.items() if size and size > floors * self.lineup.floors[name]}

    def worst(self, reading: Compared) -> tuple[TokenChange, np.ndarray]:
        """Return the change that moved this reading most, and how far it moved each token."""
        pairs = [
            (change, moved.by_token[reading]) for change, moved in zip(self.changes, self.differences, strict=True)
        ]
        return max(pairs, key=lambda pair: pair[1].max())


@dataclass(frozen=True, eq=False)
class Settled:
    """The readings that moved, and those of which that cannot be told, with the runs that show it."""

    runs: ChangedRuns
    moved: set[Compared] = field(default_factory=set)
    unclear: set[Compared] = field(default_factory=set)
    #: Why the runs do not agree to the last bit, where that is no fault.
    noise: str | None = None
    #: For each reading, a token has moved if it did by more than this.
    thresholds: Sizes = field(default_factory=dict)


def settle(real: ChangedRuns) -> Settled:
    """Decide what moved. Where the step is noisy, or the movement faint, make the changes again in a finer type."""
    faint = real.above(0)
    if not faint:
        return Settled(real)
    noise = _noise(real)
    gross = real.above(DIFFERENT)
    if not noise and (gross - set(BACKWARD) or (gross and faint <= set(BACKWARD))):
        return _against_floors(real, None)
    if noise == _REPEAT_DIFFERS and faint <= {"gradient", "weight"} and not real.above(CLEAN):
        return Settled(real, noise=noise)  # As under flash attention, whose backward pass adds up in any order.
    quiet = _quieter(real)
    if not noise and quiet is not real:
        gone = faint - quiet.above(0) - set(BACKWARD)  # Rounding would have left a trace.
        if gone:
            return Settled(real, gone, thresholds=dict.fromkeys(gone, 0.0))
    settled = _against_floors(quiet, noise or "rounding crosses the boundaries")
    if quiet.lineup.first.met_native_code:  # That kernel rounds as coarsely as before.
        return replace(settled, moved=settled.moved & gross, unclear=settled.unclear | (settled.moved - gross))
    return settled


def _against_floors(runs: ChangedRuns, noise: str | None) -> Settled:
    if not runs.above(0):
        return Settled(runs, noise=noise)
    floors = runs.lineup.floors
    moved = runs.above(DIFFERENT)
    blind = {name for name in runs.above(0) if floors[name] > BLIND}
    thresholds = {name: DIFFERENT * floor if noise else 0.0 for name, floor in floors.items()}
    return Settled(runs, moved, (runs.above(CLEAN) | blind) - moved, noise, thresholds)


def _trained_tokens(tables: Tables) -> int:
    return int(tables.nonzero("top").sum() or tables.nonzero("gradient").sum())


def _noise(runs: ChangedRuns) -> str | None:
    """Return why equal tokens may get unequal results in this step, if they may."""
    lineup = runs.lineup
    ids = lineup.subject.examples.ids
    if any(lineup.moved_in(lineup.observe(ids)).sizes.values()):
        return _REPEAT_DIFFERS
    sizes = runs.sizes
    change, _ = runs.worst(max(sizes, key=lambda name: (sizes[name] > 0, name not in BACKWARD, sizes[name])))
    before = MatrixShapes()
    after = MatrixShapes()
    lineup.observe(ids, watcher=before)
    lineup.observe(change.ids, watcher=after)
    if lineup.subject.stepper.peers.any(before.shapes != after.shapes):
        return "routing changes the shapes of matrix products"
    return None


def _quieter(real: ChangedRuns) -> ChangedRuns:
    """Return the same changes with the random draws frozen and in a finer type, as far as the step runs so."""
    stepper = real.lineup.subject.stepper
    frozen = Arithmetic(frozen_rng=stepper.draws)
    for arithmetic in (stepper.finer(frozen), frozen):
        if arithmetic is None or arithmetic == real.lineup.arithmetic:
            continue
        lineup = real.lineup.in_arithmetic(arithmetic)
        if not lineup.first.failure and lineup.tables.is_finite:
            return ChangedRuns.of(lineup, real.changes)
    return real

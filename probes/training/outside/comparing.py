"""Comparing the packed examples with the same examples in another lineup: alone, in another order, or unpacked."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from ...runtime.rounding import CLEAN, DIFFERENT
from .lineup import LayoutMoved, Lineup
from .pieces import Pieces
from .stepper import Arithmetic, UserStep
from .tables import Compared, Differences, Sizes

#: The rounding floor of a float32 step is never lower than this, so a difference under it needs none measured.
LEAST_FLOOR = 16 * torch.finfo(torch.float32).eps


@dataclass(frozen=True, eq=False)
class Contrast:
    """Two lineups in one arithmetic. `ignored` are the readings that may differ without a fault."""

    packed: Lineup
    other: Lineup
    ignored: frozenset[Compared]
    #: The floors that another lineup has shown in this arithmetic. A difference within those needs none measured.
    known_floors: Sizes = field(default_factory=dict)

    @cached_property
    def pieces(self) -> tuple[Pieces, Pieces]:
        return Pieces(self.packed), Pieces(self.other)

    @cached_property
    def comparable(self) -> np.ndarray:
        """For each example, whether both lineups were meant to compute the same of it."""
        subject = self.packed.subject
        examples = subject.examples
        first, second = self.pieces
        comparable = (examples.total(first.is_placed) > 0) & (examples.total(second.is_placed) > 0)
        comparable[[*first.cut, *second.cut]] = False
        has_other_tokens = examples.total(first.is_placed != second.is_placed) > 0
        may_have = np.isin(np.arange(examples.count), [*first.truncated, *second.truncated])
        if subject.stepper.draws:  # The step may mask tokens at random.
            is_inside = (examples.offset > 0) & (np.roll(examples.offset, -1) > 0)
            may_have |= examples.total((first.is_placed != second.is_placed) & is_inside & examples.changeable) > 0
        return comparable & ~(has_other_tokens & may_have)

    @cached_property
    def trained_in_both(self) -> np.ndarray:
        """For each example, whether its gradients can be compared. That takes its whole group."""
        subject = self.packed.subject
        if self.other.first.failure or not self.other.tables.is_finite:
            return np.zeros(subject.examples.count, dtype=bool)
        is_spoilt = np.isin(subject.group_of, subject.group_of[~self.comparable])
        return ~is_spoilt & self.packed.is_live & self.other.is_live

    @cached_property
    def differences(self) -> Differences:
        examples = self.packed.subject.examples
        moved = Differences.between(self.other.tables, self.packed.tables, examples)
        moved = moved.within(self.comparable[examples.owner], self.trained_in_both[examples.owner])
        return moved.without("weight", *self.ignored)

    @property
    def weights(self) -> dict[int, float]:
        """By example, how many times as much gradient it gets packed."""
        if "weight" in self.ignored:
            return {}
        return {example: self.differences.factors[example] for example in np.flatnonzero(self.trained_in_both).tolist()}

    @property
    def weight_spread(self) -> float:
        weights = np.array(list(self.weights.values()))
        return float(np.ptp(weights) / np.abs(weights).max()) if len(weights) else 0.0

    @cached_property
    def floors(self) -> Sizes:
        sizes = self.differences.sizes
        sizes["weight"] = self.weight_spread
        floors = {name: max(self.known_floors.get(name, 0.0), LEAST_FLOOR) for name in sizes}
        floors["weight"] = floors["gradient"]
        if all(size <= CLEAN * floors[name] for name, size in sizes.items()):
            return floors
        return {name: max(floor, LEAST_FLOOR) for name, floor in self.other.floors.items()}

    def floor(self, reading: Compared) -> float:
        return self.floors[reading]

    def above(self, floors: float) -> set[Compared]:
        """Return the readings that differ by more than so many rounding floors."""
        return {name for name, size in self.differences.sizes.items() if size > floors * self.floor(name)}

    @property
    def has_uneven_weights(self) -> bool:
        return self.weight_spread > DIFFERENT * self.floor("gradient")

    @property
    def needs_tags(self) -> bool:
        """Whether a token that was found by its id alone may be missing or out of place."""
        examples = self.packed.subject.examples
        first, second = self.pieces
        missing = first.is_placed & ~second.is_placed & examples.changeable & examples.of(self.other.members)
        return not self.other.is_tagged and bool(missing.any() or self.above(CLEAN) or self.has_uneven_weights)


class Contrasts:
    """Makes the comparisons of one check, with dropout held still and in float32 at least, where the step runs so."""

    def __init__(self, real: Lineup, ignored: frozenset[Compared], *, like: Contrast | None = None) -> None:
        self.subject = real.subject
        self.ignored = ignored
        self._real = real
        self._by_arithmetic: dict[Arithmetic, Lineup | None] = {real.arithmetic: real}
        if like is not None:
            self._by_arithmetic[like.packed.arithmetic] = like.packed
        stepper = self.subject.stepper
        frozen = Arithmetic(frozen_rng=stepper.draws)
        is_coarse = stepper.epsilon(frozen) > torch.finfo(torch.float32).eps
        wanted = [stepper.finer(frozen), frozen] if is_coarse else [frozen]
        self.packed = next(filter(None, map(self._packed_in, wanted)), None)
        self._floors: Sizes = {}
        #: Why the step last failed in another lineup.
        self.failure: str | None = None

    def _packed_in(self, arithmetic: Arithmetic | None) -> Lineup | None:
        if arithmetic is None:
            return None
        if arithmetic not in self._by_arithmetic:
            lineup = self._real.in_arithmetic(arithmetic)
            runs = not lineup.first.failure and lineup.tables.is_finite
            self._by_arithmetic[arithmetic] = lineup if runs else None
        return self._by_arithmetic[arithmetic]

    def against(self, members: list[int], step: UserStep | None = None) -> Contrast | None:
        """Compare with these examples in this order. A difference is confirmed with tags, and then in a finer type.

        None if the step did not get as far as the model. If it failed later, the hidden states are still compared.
        """
        if self.packed is None:
            return None
        other = Lineup(self.subject, members, self.packed.arithmetic, step=step)
        self.failure = other.first.failure or self.failure
        other.place([])
        contrast = Contrast(self.packed, other, self.ignored, self._floors)
        if contrast.needs_tags:
            try:
                other.tag()
            except LayoutMoved:
                return None
            contrast = replace(contrast)  # It has kept what it worked out from the old places.
        if not contrast.comparable.any() or not (other.tables.has_forward or contrast.trained_in_both.any()):
            return None
        self._floors = contrast.floors
        return self._confirmed(contrast) if contrast.above(CLEAN) else contrast

    def finer_than(self, packed: Lineup) -> Lineup | None:
        return self._packed_in(self.subject.stepper.finer(packed.arithmetic))

    def _confirmed(self, contrast: Contrast) -> Contrast:
        packed = self.finer_than(contrast.packed)
        if packed is None:
            return contrast
        other = contrast.other.in_arithmetic(packed.arithmetic)
        if bool(other.first.failure) != bool(contrast.other.first.failure):
            return contrast
        return Contrast(packed, other, self.ignored)

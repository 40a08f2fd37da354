"""`Subject`: a step, its examples, and what is known of how they may be handed to it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from ...checks.options import Options
from .examples import StepExamples
from .stepper import Stepper, UserStep

#: A step takes any of the examples; or all of them in any order; or all of them as they stand.
Takes = Literal["any", "any order", "as given"]


@dataclass(eq=False)
class Subject:
    stepper: Stepper
    step: UserStep
    examples: StepExamples
    options: Options
    #: The examples that the loss may couple. Most groups hold one.
    groups: list[list[int]]
    has_stated_groups: bool = False
    #: The same step without packing.
    unpacked: UserStep | None = None
    takes: Takes = "any"
    #: On this rank: whether the hidden states are in the order of the ids, and whose ids a later stage goes by.
    trusts_hidden: bool = True
    ids_from: int | None = None

    @property
    def everyone(self) -> list[int]:
        return list(range(self.examples.count))

    @cached_property
    def group_of(self) -> np.ndarray:
        numbers = np.zeros(self.examples.count, dtype=np.int64)
        for number, group in enumerate(self.groups):
            numbers[group] = number
        return numbers

    def with_their_groups(self, examples: list[int]) -> list[int]:
        return np.flatnonzero(np.isin(self.group_of, self.group_of[examples])).tolist()

    def in_reverse(self, groups: list[list[int]]) -> list[int]:
        """Return the examples of these groups, the last group first.

        Groups of one size trade their places in the list, since a step may know its pairs by those.
        """
        if len(set(map(len, groups))) > 1:
            return [example for group in reversed(groups) for example in group]
        by_place = dict(zip(np.ravel(groups).tolist(), np.ravel(groups[::-1]).tolist(), strict=True))
        return [by_place[place] for place in sorted(by_place)]

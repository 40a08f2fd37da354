"""The unpacked side: the same loss, on the same examples, with none of them packed.

A padded batch is the true thing. A loss that can take only one row gets its examples one at a time, or a few
at a time where they are meant to meet in it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from ..layout.modes import Batch
from ..layout.roles import has_tokens, token_key
from ..layout.stack import stacked
from .comparing import Comparison, compare
from .floor import Floor
from .running import LossRunner
from .token_grads import Key, LossRun

#: For each batch, its groups, as numbers of its units.
ExampleGroups = list[list[list[int]]]
#: The largest group that is looked for, such as the completions of one prompt.
_LARGEST_GROUP = 16
#: Unless passes are costly, a padded batch may have this many times the tokens of the packed one.
_PADDING_ALLOWED = 8


@dataclass(frozen=True)
class Reference:
    kind: Literal["padded", "padded in parts", "stock", "alone"]
    run: LossRun
    comparison: Comparison
    #: The tokens that are taught something else in the pack.
    wrong: dict[Key, Tensor]
    groups: ExampleGroups

    def clears(self, packed: LossRun) -> bool:
        """Whether all that the pack is taught is taught alike with one example a row."""
        agrees = not self.wrong and not self.comparison.ends and packed.roles_with_grad <= self.run.roles_with_grad
        return agrees and not self.run.is_packed


def _is_unpacked(run: LossRun) -> bool:
    """Whether each row held one example, and no padding was trained."""
    padded = [forward for forward in run.forwards if forward.padding.any()]
    return not run.is_packed and not any((forward.trained & forward.padding).any() for forward in padded)


class Unpacked:
    def __init__(self, runner: LossRunner, floor: Floor) -> None:
        self.runner = runner
        self.floor = floor
        self.objective = runner.objective
        self._singly: ExampleGroups = [[[number] for number in range(len(units))] for units in self.objective.units]
        #: What went wrong with the last arrangement that could not be run.
        self.failure: Exception | None = None

    @cached_property
    def best(self) -> Reference | None:
        """The first that agrees with the pack; failing that, the examples alone."""
        if self.objective.stock is None:
            padded = self.in_rows
            if padded is not None and self._agrees(padded):
                return padded
            # A loss that was not written for a padded batch may misread it, so that alone cannot fault the pack.
            if padded is None or self.alone is None or self.floor.wrong(compare(padded.run, self.alone.run)):
                return self.alone
            return padded if padded.kind == "padded" and padded.wrong else self.alone
        stock = self.stock if self.stock is not None and self._agrees(self.stock) else None
        if stock is not None and not self.floor.exceeds(stock.comparison.spread):
            return stock
        return self.alone if stock is None or self._is_even(self.alone) else stock

    @cached_property
    def alone(self) -> Reference | None:
        """Larger groups are tried only while examples go untaught, or are taught the reverse, by themselves.

        A pair from the dataset is whole as it is. A larger group might be just the one that a fault makes.
        """
        first = None
        for groups in self._groupings():
            found = self._attempt("alone", groups, partial(self.collated, groups))
            if found is None:
                continue
            first = first or found
            if groups is self._singly and (found.wrong or found.run.is_packed):
                return found
            if not found.wrong and found.comparison.spread < float("inf"):
                return found
        return first

    def reordered(self, groups: ExampleGroups | None) -> Reference | None:
        """The pack with its groups reversed; or, if that changes nothing, rotated. None if there is one group."""
        groups = groups or self._singly
        found = None
        turns = [lambda each: each[::-1], lambda each: each[1:] + each[:1]]
        for turn in turns[: max(map(len, groups)) - 1]:
            found = self._attempt("alone", groups, partial(self._turned, groups, turn))
            if found is None or found.wrong or self.floor.exceeds(found.comparison.spread):
                break
        return found

    def collated(self, groups: ExampleGroups) -> list[Any]:
        pairs = zip(self.objective.units, groups, strict=False)
        return [self.objective.collate([units[i] for i in group]) for units, each in pairs for group in each]

    def padded(self, singles: list[Batch]) -> Batch:
        return stacked(singles, self.runner.follower.pad)

    def _turned(self, groups: ExampleGroups, turn: Callable[[list[list[int]]], list[list[int]]]) -> list[Any]:
        batches = []
        for units, each in zip(self.objective.units, groups, strict=True):
            order = list(units)
            for place, member in zip(chain(*each), chain(*turn(each)), strict=True):
                order[place] = units[member]
            batches.append(self.objective.collate(order))
        return batches

    def _is_even(self, found: Reference | None) -> bool:
        return found is not None and not found.wrong and not self.floor.exceeds(found.comparison.spread)

    @cached_property
    def stock(self) -> Reference | None:
        """A subclass may mean to have another loss than its library's, so this can clear it but not fault it."""
        if self.objective.stock is None:
            return None
        found = self._attempt("stock", self._singly, lambda: self.objective.batches)
        return found if found is not None and _is_unpacked(found.run) else None

    @property
    def departs_from_stock(self) -> bool:
        if self.stock is None:
            return False
        ratios = self.stock.comparison.ratios.values()
        allowed = (1, len(self.objective.batches), 1 / len(self.objective.batches))
        scaled = all(any(self.floor.exceeds(abs(ratio / n - 1)) for ratio in ratios) for n in allowed)
        return scaled or not self._agrees(self.stock)

    def to_show(self, reference: Reference, *, faulty: bool) -> Reference:
        """A pair by itself is still packed, and may have the fault too."""
        return self.stock if faulty and reference.run.is_packed and self.stock is not None else reference

    @cached_property
    def in_rows(self) -> Reference | None:
        try:
            pools = self.pools(self._singly)
            parts = [part for pool in pools for part in self._within_budget(pool)]
        except Exception as error:
            self.failure = error
            return None
        kind: Any = "padded" if len(parts) == len(pools) else "padded in parts"
        found = self._attempt(kind, self._singly, lambda: list(map(self.padded, parts)))
        return found if found is not None and _is_unpacked(found.run) else None

    def pools(self, groups: ExampleGroups) -> list[list[Batch]]:
        """Batches of one example, as they would share a batch. Unpacked batches hold equally many."""
        singles = iter(self.collated(groups))
        pools = [[next(singles) for _ in each] for each in groups]
        if not all(isinstance(single, Mapping) and has_tokens(dict(single)) for pool in pools for single in pool):
            raise ValueError("the batch names no tokens")
        return pools if len(set(map(len, pools))) == 1 else [[single for pool in pools for single in pool]]

    def _within_budget(self, singles: list[Batch]) -> list[list[Batch]]:
        """Split by length, where one padded batch would take too much memory."""
        call = self.objective.calls[0]
        budget = call.layout.size * (1 if call.is_large else _PADDING_ALLOWED * len(self.objective.batches))

        def length(single: Batch) -> int:
            return int(single[token_key(single)].shape[1])

        if len(singles) * max(map(length, singles)) <= budget:
            return [singles]
        parts: list[list[Batch]] = [[]]
        for single in sorted(singles, key=length, reverse=True):
            if parts[-1] and (len(parts[-1]) + 1) * length(parts[-1][0]) > budget:
                parts.append([])
            parts[-1].append(single)
        return parts

    def _agrees(self, found: Reference) -> bool:
        return not found.wrong and not found.comparison.ends and found.comparison.spread < float("inf")

    def _attempt(self, kind: Any, groups: ExampleGroups, batches: Callable[[], list[Any]]) -> Reference | None:
        packed = self.runner.packed
        try:
            run = self.runner.pinned(batches(), step=self.objective.stock if kind == "stock" else None)
        except Exception as error:
            self.failure = error
            return None
        if not self._needed <= run.grads.keys() or not run.roles_with_grad or not run.is_finite:
            return None
        comparison = compare(packed, run)
        return Reference(kind, run, comparison, self.floor.wrong(comparison), groups)

    @cached_property
    def _needed(self) -> set[Key]:
        """The examples that a reference must hold. One of a single token has no target, and may pass for padding."""
        packed = self.runner.packed
        keys = {key for forward in packed.forwards if forward.grad for key in forward.keys} & packed.grads.keys()
        return {key for key in keys if len(key.example) > 1 or packed.grads[key].trained.any()}

    def _groupings(self) -> Iterator[ExampleGroups]:
        """Each unit by itself; then runs of neighbours; then pairs from the two halves of a batch."""
        yield self._singly
        counts = list(map(len, self.objective.units))
        for size in range(2, min(_LARGEST_GROUP + 1, max(counts))):
            if not any(count % size for count in counts):
                yield [torch.arange(count).view(-1, size).tolist() for count in counts]
        if max(counts) > 2 and not any(count % 2 for count in counts):
            yield [torch.arange(count).view(2, -1).T.tolist() for count in counts]

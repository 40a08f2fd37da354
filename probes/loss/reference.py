"""The unpacked side: the same loss, on the same examples, with none of them packed.

That is the library's own trainer where a subclass packs inside the loss, and otherwise a padded batch. Where that
cannot be run, or the loss misreads it, each group of examples gets a batch of its own.

A collator that draws at random gets the batch's own examples, and not the source's. A step in which nothing is packed
is its own unpacked form, so its loss is only read at the edges of its rows.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import torch

from ..layout.modes import Batch
from ..layout.roles import has_tokens, token_key
from ..layout.stack import stacked
from .compare import GradComparison, compare
from .rerun import LossRunner
from .token_grads import ExampleKey, LossRun, TokenMasks

ReferenceKind = Literal["padded", "padded in parts", "stock", "alone"]
#: The groups of one batch, as numbers of its units.
BatchGroups = list[list[int]]
#: The groups of each batch of the step.
StepGroups = list[BatchGroups]

_DESCRIPTIONS: dict[ReferenceKind, str] = {
    "padded": "in a padded batch",
    "padded in parts": "in padded batches",
    "stock": "under the library's own trainer",
    "alone": "one at a time",
}
#: The largest group that is tried for a loss of the user's own, such as the completions of one prompt.
_LARGEST_GROUP = 16
#: Unless passes are costly, a padded batch may have this many times the tokens of the packed one.
_PADDING_ALLOWED = 8


@dataclass(frozen=True)
class LossReference:
    """A run of the loss on another arrangement of the examples, and how the packed run compares with it."""

    kind: ReferenceKind
    run: LossRun
    comparison: GradComparison
    #: The tokens whose gradient differs in the pack, beyond one factor per example.
    wrong: TokenMasks
    groups: StepGroups

    @property
    def description(self) -> str:
        """Completes "compared with the examples ..."."""
        return _DESCRIPTIONS[self.kind]

    @property
    def trains_same_tokens(self) -> bool:
        return not self.wrong and not self.comparison.extra_last_tokens

    @property
    def agrees(self) -> bool:
        """Whether the pack differs at most by a positive weight for each example."""
        return self.trains_same_tokens and self.comparison.keeps_signs

    def clears(self, packed: LossRun) -> bool:
        """Return whether every gradient of the packed run is matched here, with one example per row."""
        reaches_every_model = packed.roles_with_grad <= self.run.roles_with_grad
        return self.trains_same_tokens and reaches_every_model and not self.run.is_packed


class UnpackedRuns:
    """The references for one packed run. Each is run when first asked for, and is None if it cannot be had."""

    def __init__(self, runner: LossRunner) -> None:
        self.runner = runner
        self.objective = runner.objective
        #: What the last arrangement that could not be run raised.
        self.failure: Exception | None = None
        self._single_units: StepGroups = [[[unit] for unit in range(len(units))] for units in self.objective.units]

    @cached_property
    def best(self) -> LossReference | None:
        """The reference to judge the pack by."""
        return self._padded_or_alone() if self.objective.stock is None else self._stock_or_alone()

    def _stock_or_alone(self) -> LossReference | None:
        """Return the stock run only if it agrees. A subclass may mean to have another loss than its library's."""
        stock = self.stock
        if stock is None or not stock.agrees:
            return self.alone
        if self.matches(stock):
            return stock
        if self.alone is not None and self.matches(self.alone):
            return self.alone
        return stock

    def _padded_or_alone(self) -> LossReference | None:
        """Return the padded run if it agrees with the pack, or with the examples alone. A loss may misread it."""
        padded = self.padded
        if padded is not None and padded.agrees:
            return padded
        alone = self.alone
        if padded is None or alone is None:
            return alone
        is_misread = bool(self.runner.wrong_tokens(compare(padded.run, alone.run)))
        if not is_misread and padded.kind == "padded" and padded.wrong:
            return padded
        return alone

    def matches(self, reference: LossReference) -> bool:
        """Return whether the pack differs from this reference at most by one factor for all examples."""
        return not reference.wrong and not self.runner.exceeds_rounding(reference.comparison.spread)

    @cached_property
    def stock(self) -> LossReference | None:
        """The same batches under the library's own trainer."""
        if self.objective.stock is None:
            return None
        return _if_unpacked(self._try("stock", self._single_units, lambda: self.objective.batches))

    @cached_property
    def padded(self) -> LossReference | None:
        """One example per row, in one batch or, where that would take too much memory, in several."""
        if self.objective.group == "pair":  # Stacking pairs would mix the chosen rows with the rejected ones.
            return None
        if self.objective.on_rollouts:
            return None
        try:
            pools = self.pools(self._single_units)
            parts = [part for pool in pools for part in self._split_to_fit(pool)]
        except Exception as error:  # The user's collator may raise anything.
            self.failure = error
            return None
        kind: ReferenceKind = "padded" if len(parts) == len(pools) else "padded in parts"
        return _if_unpacked(self._try(kind, self._single_units, lambda: [self.stack(part) for part in parts]))

    @cached_property
    def alone(self) -> LossReference | None:
        """Each group as a batch by itself.

        A unit is a group if the trainer declares so, if it holds several examples, or if it keeps its sign alone.
        One whose tokens differ alone is taken as a group too: a larger one might be just the one that a fault makes.
        """
        single = self._run_groups(self._single_units)
        if single is not None:
            is_declared = self.objective.group is not None
            if is_declared or single.run.is_packed or single.comparison.keeps_signs or single.wrong:
                return single
        first = single
        for groups in _common_groupings([len(units) for units in self.objective.units]):
            grouped = self._run_groups(groups)
            if grouped is not None and not grouped.wrong and grouped.comparison.keeps_signs:
                return grouped
            first = first or grouped
        return first

    def reordered(self, groups: StepGroups | None = None) -> LossReference | None:
        """Run the pack with its groups reversed and, if that changes nothing, rotated. None if there is one group."""
        groups = groups or self._single_units
        most_groups = max(len(batch_groups) for batch_groups in groups)
        if most_groups < 2:
            return None
        reversed_groups = [batch_groups[::-1] for batch_groups in groups]
        in_reverse = self._try("alone", groups, lambda: self._repacked(groups, reversed_groups))
        if most_groups == 2 or in_reverse is None or not self.matches(in_reverse):
            return in_reverse
        rotated_groups = [batch_groups[1:] + batch_groups[:1] for batch_groups in groups]
        return self._try("alone", groups, lambda: self._repacked(groups, rotated_groups))

    @property
    def departs_from_stock(self) -> bool:
        """Whether a subclass's loss differs from its library's, other than by dividing by the number of batches."""
        if self.stock is None:
            return False
        ratios = self.stock.comparison.ratios.values()
        batches = len(self.objective.batches)
        for factor in (1, batches, 1 / batches):
            if not any(self.runner.exceeds_rounding(abs(ratio / factor - 1)) for ratio in ratios):
                return not self.stock.agrees
        return True

    def collate(self, groups: StepGroups) -> list[Any]:
        """Return one batch for each group. `groups` may leave out the later batches of the step."""
        batches = []
        for units, batch_groups in zip(self.objective.units, groups, strict=False):
            for group in batch_groups:
                batches.append(self.objective.collate([units[unit] for unit in group]))
        return batches

    def pools(self, groups: StepGroups) -> list[list[Batch]]:
        """Return the groups' batches, in the lists that would be padded together. Those hold equally many."""
        singles = self.collate(groups)
        if not all(isinstance(single, Mapping) and has_tokens(dict(single)) for single in singles):
            raise ValueError("the batch names no tokens")
        sizes = {len(batch_groups) for batch_groups in groups}
        if len(sizes) > 1:
            return [singles]
        size = sizes.pop()
        return [singles[number * size : (number + 1) * size] for number in range(len(groups))]

    def stack(self, singles: list[Batch]) -> Batch:
        """Pad batches of one example each into one batch."""
        return stacked(singles, self.objective.calls[0].pad_id)

    def _split_to_fit(self, singles: list[Batch]) -> list[list[Batch]]:
        """Split these by length, where one padded batch would take too much memory."""
        call = self.objective.calls[0]
        budget = call.layout.size
        if not self.objective.is_costly:
            budget *= _PADDING_ALLOWED * len(self.objective.batches)
        if len(singles) * max(map(_length, singles)) <= budget:
            return [singles]
        parts: list[list[Batch]] = [[]]
        for single in sorted(singles, key=_length, reverse=True):
            part = parts[-1]
            if part and (len(part) + 1) * _length(part[0]) > budget:
                parts.append([])
            parts[-1].append(single)
        return parts

    def _repacked(self, groups: StepGroups, new_order: StepGroups) -> list[Any]:
        """Return the step's batches with the groups of `new_order` in the places of `groups`."""
        batches = []
        for units, old_groups, new_groups in zip(self.objective.units, groups, new_order, strict=True):
            moved = list(units)
            for place, unit in zip(chain(*old_groups), chain(*new_groups), strict=True):
                moved[place] = units[unit]
            batches.append(self.objective.collate(moved))
        return batches

    def _run_groups(self, groups: StepGroups) -> LossReference | None:
        return self._try("alone", groups, lambda: self.collate(groups))

    def _try(
        self, kind: ReferenceKind, groups: StepGroups, make_batches: Callable[[], list[Any]]
    ) -> LossReference | None:
        """Run the loss on these batches. None if that fails, loses an example, or gives no finite gradient."""
        packed = self.runner.packed
        step = self.objective.stock if kind == "stock" else self.objective.step
        try:
            run = self.runner.run_pinned(make_batches(), step=step)
        except Exception as error:  # The user's collator or loss may raise anything on a batch that it did not expect.
            self.failure = error
            return None
        if not self._required_examples <= run.grads.keys() or not run.roles_with_grad or not run.is_finite:
            return None
        comparison = compare(packed, run)
        return LossReference(kind, run, comparison, self.runner.wrong_tokens(comparison), groups)

    @cached_property
    def _required_examples(self) -> set[ExampleKey]:
        """The examples that a reference must hold. One of a single token has no target, and may pass for padding."""
        packed = self.runner.packed
        keys = {key for forward in packed.forwards if forward.grad_enabled for key in forward.keys}
        keys &= packed.grads.keys()
        return {key for key in keys if len(key.example) > 1 or packed.grads[key].trained.any()}


def _common_groupings(counts: list[int]) -> Iterator[StepGroups]:
    """Yield the groups that a user's own loss may have in batches of so many units.

    Neighbours come first, as in `0 1 | 2 3 | 4 5`. Pairs from the two halves, as in `0 3 | 1 4 | 2 5`, come last.
    """
    for size in range(2, min(_LARGEST_GROUP + 1, max(counts))):
        if all(count % size == 0 for count in counts):
            yield [torch.arange(count).view(-1, size).tolist() for count in counts]
    if max(counts) > 2 and all(count % 2 == 0 for count in counts):
        yield [torch.arange(count).view(2, -1).T.tolist() for count in counts]


def _if_unpacked(reference: LossReference | None) -> LossReference | None:
    """Return the reference if each of its rows held one example, and no padding was trained."""
    if reference is None or reference.run.is_packed:
        return None
    with_padding = [forward for forward in reference.run.forwards if forward.padding.any()]
    if any((forward.trained & forward.padding).any() for forward in with_padding):
        return None
    return reference


def _length(single: Batch) -> int:
    return int(single[token_key(single)].shape[1])

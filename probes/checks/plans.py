"""Which tokens take part in each pass, so that few passes cover every pair."""

import random
from collections.abc import Sequence
from itertools import combinations, count, islice
from math import comb

import torch
from torch import Tensor

from ..layout.layout import Layout
from ..layout.tree import TreeLayout

#: Four passes separate six colours. Avoiding the last four of them still leaves a choice.
_FOUR_PASSES = 6
NEAR = 4
_MOST_IN_A_TREE = 20


def separating_codes(examples: int) -> Tensor:
    """Return [examples, passes] Booleans in which, for every i and j, some pass has i in it and j out of it.

    Each example gets its own half-sized subset of the passes, and no such subset contains another.
    8 passes cover 70 examples, and 12 cover 924.

    Four examples:   x x . .
                     x . x .
                     x . . x
                     . x x .
    """
    passes = next(k for k in count(2) if comb(k, k // 2) >= examples)
    codes = torch.zeros(examples, passes, dtype=torch.bool)
    for example, subset in enumerate(islice(combinations(range(passes), passes // 2), examples)):
        codes[example, list(subset)] = True
    return codes


class Plan:
    """Passes that separate every two examples of different colours."""

    def __init__(self, layout: Layout, colours: Tensor) -> None:
        self.layout = layout
        self.colours = colours
        self.codes = separating_codes(int(colours.max()) + 1)[colours]
        self.codes = self.codes[:, self.codes.any(0)]
        #: For each pass, its tokens as [rows, tokens] Booleans.
        self.sets = [layout.of(column.nonzero()[:, 0].tolist()) for column in self.codes.T]

    def pairs(self, blind: Sequence[int] = ()) -> int:
        """Return the ordered pairs that the passes test, without those that start from a `blind` example."""
        partners = self.layout.count - torch.bincount(self.colours)[self.colours]
        return int(partners.sum() - partners[list(blind)].sum())

    @property
    def is_complete(self) -> bool:
        return self.pairs() == self.layout.pairs


class TreePlan(Plan):
    """Passes that separate every two branches of each fork. A pass takes whole branches, without their prefixes.

    All forks with equally many forks above them share their passes, so those grow with the tree's depth, and with the
    logarithm of its widest fork. Past `most` passes, the levels that are left share a few.
    """

    def __init__(self, layout: TreeLayout, most: int, colours: int | None = None) -> None:
        self.layout = layout
        firsts, levels, places = layout.branches
        places = places % colours if colours else places
        self.sets = []
        self._is_complete = colours is None or int(layout.branches[2].max()) < colours
        for level in levels.unique().tolist():
            if len(self.sets) >= most:
                self.sets += self._by_leaf(layout)
                self._is_complete = False
                break
            codes = separating_codes(int(places[levels == level].max()) + 1)[places[levels == level]]
            chosen = [firsts[levels == level][column] for column in codes.T if column.any()]
            self.sets += [layout.readers_of(layout.marked(tokens)) for tokens in chosen]
        self.codes = torch.stack([tokens.flatten()[layout.last_tokens] for tokens in self.sets], 1)

    def _by_leaf(self, layout: TreeLayout) -> list[Tensor]:
        """Return passes that separate the last branches of every two examples, however deep they are."""
        codes = separating_codes(layout.count)
        sets = [layout.real & ~layout.of((~column).nonzero()[:, 0].tolist()) for column in codes.T]
        return [tokens for tokens in sets if tokens.any()]

    def pairs(self, blind: Sequence[int] = ()) -> int:
        return self.layout.pairs - len(blind) * (self.layout.count - 1)

    @property
    def is_complete(self) -> bool:
        return self._is_complete


def every_pair(layout: Layout, *, strict: bool = False) -> Plan:
    if isinstance(layout, TreeLayout):
        return TreePlan(layout, layout.size if strict else _MOST_IN_A_TREE)
    return Plan(layout, torch.arange(layout.count))


def neighbours(layout: Layout) -> Plan:
    if isinstance(layout, TreeLayout):
        return TreePlan(layout, _FOUR_PASSES, colours=2)
    return Plan(layout, torch.arange(layout.count) % 2)


def near_pairs(layout: Layout, seed: int) -> Plan:
    """Plan four passes for every pair up to NEAR places apart, and most others.

    The colours follow no period, so that a leak over a fixed distance cannot fall only on the pairs left out.
    """
    if layout.is_tree:
        return every_pair(layout)
    draw = random.Random(seed)
    colours = list[int]()
    for _ in range(layout.count):
        colours.append(draw.choice([colour for colour in range(_FOUR_PASSES) if colour not in colours[-NEAR:]]))
    return Plan(layout, torch.tensor(colours))

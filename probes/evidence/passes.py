"""Which tokens take part in each pass, so that few passes cover every pair."""

from itertools import combinations, count, islice
from math import comb

import torch
from torch import Tensor

from ..packing.layout import Layout


def separating_codes(examples: int) -> Tensor:
    """[examples, passes] Booleans. For every i and j, some pass has i in it and j out of it.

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
    """Passes that separate examples. With `colours`, examples that far apart share a code."""

    def __init__(self, layout: Layout, colours: int | None = None) -> None:
        total = layout.count
        self.layout, self.colours = layout, min(colours or total, total)
        self.codes = separating_codes(self.colours)[torch.arange(total) % self.colours]
        self.sets = [layout.of(column.nonzero()[:, 0].tolist()) for column in self.codes.T if column.any()]
        shared = torch.bincount(torch.arange(total) % self.colours)
        #: Ordered pairs that some pass separates.
        self.pairs = total * total - int((shared * shared).sum())


def prefixes(layout: Layout, passes: int, seed: int) -> list[Tensor]:
    """For each pass, the tokens of every example up to a cut. No example is cut twice in one place."""
    generator = torch.Generator().manual_seed(seed)
    cuts = torch.tensor(layout.lengths)[:, None].repeat(1, passes)
    for example, length in enumerate(layout.lengths):
        places = torch.randperm(length - 1, generator=generator)[:passes]
        cuts[example, : len(places)] = places
    kept = [layout.real & (layout.offset <= cut[layout.owner]) for cut in cuts.T]
    return [prefix for prefix in kept if not torch.equal(prefix, layout.real)]


def prefixes_ending_at(layout: Layout, cells: Tensor) -> Tensor:
    """Every example's tokens up to the first that `cells` marks in it; whole where it marks none."""
    whole = layout.shape[1]
    cut = layout.per_example(torch.where(cells, layout.offset, whole), "amin")
    return layout.real & (layout.offset <= cut[layout.owner])

"""Where to cut each example when looking for a leak of the future.

A pass tests one cut in each example: nothing after it may reach what comes before. A token that reads only
its successor is found only by a cut between the two, so cuts go first where kernels go wrong, at chunk edges.

The order is:

1. Any cell that a mask leaves open to the future: in the batch, an sdpa call or an eager softmax.
2. The edge of the largest power of two, counted from the example's start and from the row's. Then inside a chunk.
3. The model's own windows and chunks, the first and last token, either side of an edge, and other round sizes.
4. Random places.

No cut falls inside an image, and the first go just before one. An image's tokens may see each other both ways, if they
do in the example alone.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..layout.layout import Layout
from ..layout.masks import SquareMask
from ..layout.roles import with_role
from ..layout.tree import TreeLayout
from ..runtime import introspect
from ..runtime.distributed.lockstep import largest_on_any_rank
from ..runtime.runner import Runner
from .attention_calls import FutureCells
from .options import Effort

#: Chunk sizes that are no power of two, the likelier first. A cut at the edge of one also serves its divisors.
_OTHER_SIZES = (192, 96, 48, 24, 200, 100, 50, *range(256, 8, -8), *range(250, 0, -10))


def cuts_for(runner: Runner, effort: Effort, future_cells: FutureCells) -> list[Tensor]:
    """Return the prefixes to test for leaks of the future, first of all at any cell that a mask leaves open."""
    call = runner.call
    layout = call.layout
    if not call.causal:
        return []
    every_token = torch.arange(layout.size).view(layout.shape)
    for mask in with_role(call.batch, "square-mask", layout).values():
        future_cells.add(SquareMask(mask, layout).open_cells(), every_token)
    queries = largest_on_any_rank(future_cells.queries)  # Each rank may hold other heads.
    aimed = [prefixes_ending_at(layout, queries)] if queries.any() else []
    sizes = introspect.thresholds(call.config).values()
    if isinstance(layout, TreeLayout):
        return aimed + _cuts_in_a_tree(layout, effort.cuts, runner.seed)
    return aimed + choose_cuts(layout, effort.cuts, spare=effort.spare_cuts, sizes=sizes, seed=runner.seed)


def _cuts_in_a_tree(layout: TreeLayout, passes: int, seed: int) -> list[Tensor]:
    """Return prefixes that end at the first forks, inside the stretches before a fork, and inside the last branches.

    A cut hides all that lies below it, so each kind needs passes of its own.
    """
    segments = layout.segments
    is_inner = layout.context_of(layout.children > 1)
    cuts = [prefixes_ending_at(layout, layout.children > 1)]
    for number, kept in enumerate(choose_cuts(segments, max(passes, 2), spare=0, sizes=(), seed=seed)):
        last_kept = kept & ~kept.roll(-1, 1) & ~segments.marked(segments.last_tokens)
        cuts.append(prefixes_ending_at(layout, last_kept & (is_inner if number % 2 else ~is_inner)))
    return [prefix for prefix in cuts if not torch.equal(prefix, layout.real)]


def choose_cuts(layout: Layout, passes: int, *, spare: int, sizes: Iterable[int], seed: int) -> list[Tensor]:
    """Return, for each pass, the tokens of every example up to its cut.

    Up to `spare` more passes are added if the first few wishes all fall in one example. `sizes` are the windows
    and chunks that the model declares.
    """
    cuts = _Cuts(layout, seed)
    # A kernel may count from the example's start, from the row's, or through all rows. These count from 1.
    counts = [layout.offset + 1, torch.arange(layout.shape[1]).expand(layout.shape) + 1]
    if layout.shape[0] > 1:
        counts.append(torch.arange(layout.size).view(layout.shape) + 1)

    if layout.modality.any():
        before_an_image = (layout.modality == 0) & (layout.modality.roll(-1, 1) > 0)
        for example in range(layout.count):
            cuts.add(layout.of([example]) & before_an_image, passes + spare)
    for count in counts:
        cuts.add(cuts.roundest(count), passes + spare)
        cuts.add(cuts.roundest(count * (layout.per_token(cuts.used) == 0)), 1)  # Swap may repeat only the first pass.
    cuts.add(layout.offset % 2 == 0, passes + spare)  # Inside a chunk, which may be open in both directions.
    for wish in _lesser_wishes(cuts, counts, list(sizes)):
        cuts.add(wish, passes)
    cuts.fill(passes)
    return cuts.prefixes()


def _lesser_wishes(cuts: "_Cuts", counts: list[Tensor], sizes: list[int]) -> Iterator[Tensor]:
    layout = cuts.layout
    yield from (count % size == 0 for size in sizes for count in counts)
    yield layout.offset == 0
    yield layout.marked(layout.last_tokens - 1)
    yield from (cuts.roundest(count + off) for off in (-1, 1) for count in counts)  # Either side of an edge.
    yield from (count % size == 0 for size in _OTHER_SIZES[:7] for count in counts)
    yield from (count % (2 << power) == 1 << power for power in range(12, 0, -1) for count in counts)
    yield from (count % size == 0 for size in _OTHER_SIZES[7:] for count in counts)


class _Cuts:
    def __init__(self, layout: Layout, seed: int) -> None:
        self.layout = layout
        self.generator = torch.Generator().manual_seed(seed)
        #: A cut comes after a token, and needs one behind it. The tokens of one image may see each other.
        self.possible = (
            layout.real & ~layout.marked(layout.last_tokens) & (layout.horizon == torch.arange(layout.shape[1]))
        )
        #: For each token, the pass that cuts after it, or -1.
        self.passes = torch.full(layout.shape, -1)
        self.used = torch.zeros(layout.count, dtype=torch.long)

    def roundest(self, count: Tensor) -> Tensor:
        """Return the places whose count has the largest power of two in it. They are an edge for smaller ones too."""
        power = (count & -count) * self.possible
        return (power == power.max()) & (power > 0)

    def add(self, wanted: Tensor, limit: int) -> None:
        """Cut at one of the `wanted` places, in the earliest pass that is free, unless one is cut already."""
        wanted = wanted & self.possible
        if not wanted.any() or (self.passes[wanted] >= 0).any():
            return
        used = self.layout.per_token(self.used)
        earliest = int(used[wanted].min())
        if earliest < limit:
            places = (wanted & (used == earliest)).nonzero()
            row, column = places[int(torch.randint(len(places), (), generator=self.generator))].tolist()
            self.passes[row, column] = earliest
            self.used[self.layout.example_at(row * self.layout.shape[1] + column)] += 1

    def fill(self, passes: int) -> None:
        """Give every example a cut in every pass, at random, as far as it has places."""
        total = max(passes, int(self.used.max()))
        flat = self.passes.view(-1)
        for tokens, used in zip(self.layout.tokens, self.used.tolist(), strict=True):
            free = tokens[(flat[tokens] < 0) & self.possible.flatten()[tokens]]
            drawn = free[torch.randperm(len(free), generator=self.generator)[: total - used]]
            flat[drawn] = torch.arange(used, used + len(drawn))

    def prefixes(self) -> list[Tensor]:
        return [prefixes_ending_at(self.layout, self.passes == index) for index in range(int(self.passes.max()) + 1)]


def prefixes_ending_at(layout: Layout, cells: Tensor) -> Tensor:
    """Return every example's tokens up to the first that `cells` marks in it; whole where it marks none."""
    if layout.is_tree:
        is_after_one = cells.flatten()[layout.parent] & (layout.parent >= 0)
        return layout.real & ~layout.readers_of(is_after_one, causal=True)
    whole = layout.shape[1]
    cut = layout.per_example(torch.where(cells, layout.offset, whole), "amin")
    return layout.real & (layout.offset <= layout.per_token(cut))

"""Who reads whom: the leaking pairs of examples, the worst pair of tokens, and the reach."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..evidence.gradient import Graph
from ..evidence.rounding import DIFFERENT, change
from ..evidence.swap import Swapper
from ..models.subject import Subject
from .verdict import Judgement

#: The most examples that get a pass of their own, so that passes stay few in a large batch.
MOST = 12


@dataclass
class Pairs:
    #: For each measured reader, how much it draws on each example. 0 is exact.
    draws: dict[int, Tensor] = field(default_factory=dict)
    #: For each measured reader, the size of its gradient at every token.
    by_token: dict[int, Tensor] = field(default_factory=dict)
    complete: bool = True
    reader: int = 0
    source: int = 0
    #: The share of the worst reader's gradient that lands on other examples.
    share: float | None = None
    #: The worst (reading token, read token), as indices into the flattened batch.
    tokens: tuple[int, int] | None = None
    #: How far each token of the reader moves when the source is swapped.
    profile: Tensor | None = None

    @property
    def leaking(self) -> list[tuple[int, int]]:
        found = [(reader, int(j)) for reader, row in sorted(self.draws.items()) for j in row.nonzero()]
        return [(reader, source) for reader, source in found if reader != source]


def find_pairs(subject: Subject, found: Judgement) -> Pairs:
    layout, pairs, swapper = subject.layout, Pairs(), Swapper(subject)
    wide, noise = found.swap.wide, DIFFERENT * found.swap.floor
    baseline = subject.run(wide=wide).output

    def moved_by(tokens: Tensor) -> Tensor:
        moved = change(subject.run(swapper.batch(tokens), wide=wide).output, baseline).nan_to_num(0)
        return moved * (moved > noise)

    def worst_source() -> int:
        return int(pairs.draws[pairs.reader].index_fill(0, torch.tensor(pairs.reader), 0).argmax())

    if found.gradient.crossed:
        graph = Graph(subject, subject.run(leaf=True))
        candidates = _candidate_readers(found)
        pairs.complete = len(candidates) <= MOST

        def reads_another(reader: int) -> bool:
            pairs.by_token[reader] = graph.pull(layout.of([reader])).nan_to_num(0, 0)
            drawn = layout.per_example(pairs.by_token[reader])
            pairs.draws[reader] = drawn / drawn.sum().clamp(min=1e-300)
            return int(drawn.count_nonzero()) > bool(drawn[reader])

        chosen = candidates if pairs.complete else _spread(candidates, 3 if subject.is_large else MOST // 2)
        if not sum(map(reads_another, chosen)):
            reads_another(_bisect(graph, found.gradient.crossed[0]))
        shares = {i: float(row.index_fill(0, torch.tensor(i), 0).sum()) for i, row in pairs.draws.items()}
        pairs.reader = max(shares, key=shares.__getitem__)
        pairs.share, pairs.source = shares[pairs.reader], worst_source()
        source, own = layout.of([pairs.source]), layout.tokens[pairs.reader]
        pairs.profile = moved_by(source).flatten()[own]
        reading = own[int(pairs.profile.argmax())].view(1)
        size = graph.pull(_marked(subject, reading)) * source
        if not size.any():  # Too faint to move an output, or in the backward pass alone.
            reading = own
            while len(reading) > 1:
                early, late = reading.tensor_split(2)
                reading = early if graph.pull(_marked(subject, early))[source].any() else late
            size = graph.pull(_marked(subject, reading)) * source
        pairs.tokens = (int(reading), int(size.argmax()))
        return pairs

    swapped, moved = max(found.swap.crossed, key=lambda entry: float(entry[1].max()))
    token = int(moved.argmax())
    pairs.reader, read = (
        int(layout.owner.flatten()[token]),
        (swapped & swapper.movable).flatten().nonzero()[:, 0],
    )
    while len(read) > 1:
        read = max(read.tensor_split(2), key=lambda part: float(moved_by(_marked(subject, part)).flatten()[token]))
    pairs.source, pairs.tokens = int(layout.owner.flatten()[read]), (token, int(read))
    pairs.complete = layout.count <= MOST
    sources = range(layout.count) if pairs.complete else {pairs.source, *_spread(list(range(layout.count)), 6)}
    pairs.draws = {reader: torch.zeros(layout.count, dtype=torch.double) for reader in range(layout.count)}
    for example in sources:
        moved = moved_by(layout.of([example]))
        for reader, size in enumerate(layout.per_example(moved, "amax")):
            pairs.draws[reader][example] = size
        if example == pairs.source:
            pairs.profile = moved.flatten()[layout.tokens[pairs.reader]]
    return pairs


def _candidate_readers(found: Judgement) -> list[int]:
    """Examples that may read some j: every pass that has them in and j out did reach j."""
    assert found.plan is not None
    reached = torch.stack(found.gradient.reached, 1)
    codes = found.plan.codes[:, : reached.shape[1]]
    sources = reached.any(1)
    clean = (~codes & ~reached)[sources].unique(dim=0).float()
    return ((codes.float() @ clean.T) == 0).any(1).nonzero()[:, 0].tolist()


def _bisect(graph: Graph, tokens: Tensor) -> int:
    """One example among `tokens` that surely reads an example outside them."""
    layout = graph.subject.layout
    examples, outside = layout.owner[tokens].unique(), layout.real & ~tokens
    while len(examples) > 1:
        early, late = examples.tensor_split(2)
        examples = late if graph.pull(layout.of(late.tolist()))[outside].any() else early
    return int(examples)


def _spread(items: list[int], count: int) -> list[int]:
    return [items[round(step * (len(items) - 1) / (count - 1))] for step in range(count)]


def _marked(subject: Subject, tokens: Tensor) -> Tensor:
    marks = torch.zeros(subject.layout.shape, dtype=torch.bool)
    marks.view(-1)[tokens] = True
    return marks

"""Who reads whom: the leaking pairs of examples, the worst pair of tokens, and the reach."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checks.plans import Plan
from ..checks.probe import ProbeState
from ..checks.swap import worst_of
from ..evidence import Violation, numbered
from ..layout.layout import Layout
from ..measures import Measures, percent
from ..runtime.passes import Pass
from ..runtime.rounding import DIFFERENT
from ..runtime.runner import Runner
from .explain.attention import rounded

#: The most examples that get a pass of their own. Past that a sample does, and in a large job a smaller one.
MOST = 12
_SAMPLE = 6
_SMALL_SAMPLE = 3


@dataclass(frozen=True)
class Pairs:
    #: For each measured reader, how much it draws on each example. 0 is exact.
    draws: dict[int, Tensor]
    complete: bool
    reader: int
    source: int
    #: The worst (reading token, read token), as indices into the flattened batch.
    tokens: tuple[int, int]
    #: How far each token of the reader moves when the source is swapped.
    profile: Tensor
    #: For each measured reader, the size of its gradient at every token. Empty if the leak has no gradient.
    by_token: dict[int, Tensor]
    #: The share of the worst reader's gradient that lands on other examples.
    share: float | None = None

    @property
    def leaking(self) -> list[tuple[int, int]]:
        pairs = [(reader, int(j)) for reader, row in sorted(self.draws.items()) for j in row.nonzero()]
        return [(reader, source) for reader, source in pairs if reader != source]

    def sentence(self) -> str:
        sources = numbered([source for reader, source in self.leaking if reader == self.reader] or [self.source])
        size = f"swapping their tokens changes its outputs by up to {percent(float(self.profile.max()))}"
        if self.share is not None:
            size = f"{percent(self.share)} of its input gradient is on their tokens"
        return f"Example {self.reader + 1} depends on {sources}: {size}. It should be 0."

    def measures(self, layout: Layout) -> Measures:
        measures = Measures(
            leaking_pairs=[[reader + 1, source + 1] for reader, source in self.leaking],
            leaking_pairs_complete=self.complete,
            worst_pair=[self.reader + 1, self.source + 1],
            worst_tokens={"reader": layout.place(self.tokens[0]), "source": layout.place(self.tokens[1])},
        )
        if self.share is not None:
            measures["gradient_share"] = self.share
        if self.profile.any():
            measures["reach"] = int(self.profile.nonzero()[-1]) + 1
        return measures

    def evidence(self) -> dict[str, Any]:
        evidence: dict[str, Any] = {"reach": rounded(self.profile)} if self.profile.any() else {}
        if self.by_token:
            shares = {str(reader + 1): rounded(size.flatten() / size.sum()) for reader, size in self.by_token.items()}
            evidence["gradient_by_token"] = shares
        examples = list(range(len(self.draws[self.reader])))
        if not self.complete or len(examples) > 32:
            examples = sorted(examples, key=lambda e: (e not in (self.reader, self.source), abs(e - self.reader)))[:8]
        examples.sort()
        unmeasured = {i: [0.0 if self.complete and i != j else None for j in examples] for i in examples}
        evidence["pairs"] = {
            "examples": [example + 1 for example in examples],
            "probe": "gradient" if self.by_token else "swap",
            "matrix": [rounded(self.draws[i][examples]) if i in self.draws else unmeasured[i] for i in examples],
        }
        return evidence


def find_pairs(state: ProbeState) -> Pairs | None:
    """Measure which examples read which. None where nothing crossed a boundary."""
    crossed = state.violations("gradient", "crossed")
    if crossed:
        return _by_gradient(state.runner, crossed, state.effort.gradient)
    crossed = state.violations("swap", "crossed")
    if crossed:
        return _by_swap(state.runner, worst_of(crossed))
    return None


def _moved_by(runner: Runner, tokens: Tensor, baseline: Pass, floor: float = 0.0) -> Tensor:
    swapped = runner.forward(runner.swaps.batch(tokens), conditions=baseline.conditions)
    moved = runner.output_diff(swapped, baseline).nan_to_num(0)
    return moved * (moved > DIFFERENT * floor)


def _by_gradient(runner: Runner, crossed: list[Violation], plan: Plan) -> Pairs:
    layout = runner.call.layout
    conditions = crossed[0].conditions
    graph = runner.forward(conditions=conditions, graph=True)
    candidates = _candidate_readers(plan, crossed)
    complete = len(candidates) <= MOST and plan.is_complete
    by_token = dict[int, Tensor]()
    draws = dict[int, Tensor]()
    shares = dict[int, float]()

    def measure(reader: int) -> None:
        by_token[reader] = runner.input_grad_norms(graph, layout.of([reader])).nan_to_num(0, 0)
        drawn = layout.shares_of(by_token[reader], reader)
        draws[reader] = drawn / drawn.sum().clamp(min=1e-300)
        shares[reader] = float(_without(draws[reader], reader).sum())

    if len(candidates) > MOST:
        candidates = _spread(candidates, _SMALL_SAMPLE if runner.call.is_large else _SAMPLE)
    for reader in candidates:
        measure(reader)
    if not any(shares.values()):
        measure(_bisect(runner, graph, crossed[0]))
    # A piece of one token has no loss, so the figures could show nothing of it.
    reader = max(shares, key=lambda example: (shares[example] > 0, layout.lengths[example] > 1, shares[example]))
    source = int(_without(draws[reader], reader).argmax())

    read = layout.of([source]) & ~layout.of([reader])
    own = layout.tokens[reader]
    profile = _moved_by(runner, read, runner.baseline(conditions)).flatten()[own]
    reading = own[int(profile.argmax())].view(1)
    size = runner.input_grad_norms(graph, layout.marked(reading)) * read
    if not size.any():  # Too faint to move an output, or in the backward pass alone.
        reading = own
        while len(reading) > 1:
            early, late = reading.tensor_split(2)
            reading = early if runner.input_grad_norms(graph, layout.marked(early))[read].any() else late
        size = runner.input_grad_norms(graph, layout.marked(reading)) * read
    return Pairs(draws, complete, reader, source, (int(reading), int(size.argmax())), profile, by_token, shares[reader])


def _by_swap(runner: Runner, violation: Violation) -> Pairs:
    layout = runner.call.layout
    baseline = runner.baseline(violation.conditions)
    token = int(violation.size.argmax())
    read = violation.tokens.flatten().nonzero()[:, 0]

    def moves_token(tokens: Tensor) -> float:
        return float(_moved_by(runner, layout.marked(tokens), baseline, violation.floor).flatten()[token])

    while len(read) > 1:
        read = max(read.tensor_split(2), key=moves_token)
    reader = layout.example_at(token)
    source = layout.example_at(read)
    complete = layout.count <= MOST
    everyone = list(range(layout.count))
    sources = everyone if complete else {source, *_spread(everyone, _SAMPLE)}
    swapped = {example: layout.only_of([example]) for example in sources}
    swapped[source] = layout.readers_of(layout.marked(read), causal=False)
    moved = {example: _moved_by(runner, tokens, baseline, violation.floor) for example, tokens in swapped.items()}
    matrix = torch.zeros(layout.count, layout.count, dtype=torch.double)
    for example, size in moved.items():
        matrix[:, example] = layout.per_example(size, "amax")
    profile = moved[source].flatten()[layout.tokens[reader]]
    return Pairs(dict(enumerate(matrix)), complete, reader, source, (token, int(read)), profile, {})


def _without(row: Tensor, example: int) -> Tensor:
    return row.index_fill(0, torch.tensor(example), 0)


def _candidate_readers(plan: Plan, crossed: list[Violation]) -> list[int]:
    """Return the examples that may read some j: every pass that has them in and j out did reach j."""
    if plan.layout.is_tree:
        return list(range(plan.layout.count))
    reached = torch.zeros_like(plan.codes)
    for index, tokens in enumerate(plan.sets):
        for violation in crossed:
            if torch.equal(violation.tokens, tokens):
                reached[:, index] = plan.layout.per_example(violation.size) > 0
    clean = (~plan.codes & ~reached)[reached.any(1)].float()
    if not len(clean):
        return []
    return ((plan.codes.float() @ clean.unique(dim=0).T) == 0).any(1).nonzero()[:, 0].tolist()


def _bisect(runner: Runner, graph: Pass, violation: Violation) -> int:
    """Return one example, among those that sent the cotangent, which surely reads another."""
    layout = runner.call.layout
    examples = torch.tensor(layout.examples_at(violation.tokens))
    while len(examples) > 1:
        early, late = examples.tensor_split(2)
        senders = layout.of(late.tolist()) & violation.tokens
        examples = late if runner.input_grad_norms(graph, senders)[violation.size > 0].any() else early
    return int(examples)


def _spread(items: list[int], count: int) -> list[int]:
    return [items[round(step * (len(items) - 1) / (count - 1))] for step in range(count)]

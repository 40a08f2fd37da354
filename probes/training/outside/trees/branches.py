"""`Branches`: the stretches between the forks of the examples' prefix tree. They take the place of the examples."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from ....layout.tree import tree_of
from ..examples import StepExamples
from ..lineup import Lineup
from ..stepper import UserStep


class Branches(StepExamples):
    """A branch ends where the examples part, or where one of them ends. A shared token stands here once.

    With `keeps_order`, changed branches still sort as they did, for a step that orders them by their tokens.
    """

    def __init__(self, whole: StepExamples, *, keeps_order: bool = False) -> None:
        self.whole = whole
        self._keeps_order = keeps_order
        row, paths = tree_of([whole.ids[whole.span(example)].tolist() for example in range(whole.count)])
        nodes = np.concatenate([np.array(path) for path in paths])
        through = np.bincount(nodes)
        parents = np.full(len(row), -1)
        parents[nodes] = np.where(whole.offset > 0, np.roll(nodes, 1), -1)
        firsts = np.flatnonzero((parents < 0) | (through[parents] != through))
        special = np.unique(whole.ids[~whole.changeable]).tolist()
        super().__init__(np.split(np.array(row), firsts[1:]), special, whole.vocabulary)
        self.changeable = ~np.isin(self.ids, special)
        self.pool = whole.pool
        self.depth = np.zeros(len(row), dtype=np.int64)
        self.depth[nodes] = whole.offset
        #: Whether some example's labels train each token on its next.
        self.is_labelled = np.bincount(nodes, whole.targets >= 0) > 0
        #: Each branch's parent, or -1; and how many examples it is in.
        self.parent = np.where(parents[firsts] < 0, -1, self.owner[parents[firsts]])
        self.shares = through[firsts]
        #: Each example's branches, from its root.
        self.paths = [list(dict.fromkeys(self.owner[path].tolist())) for path in paths]
        self.level = np.zeros(self.count, dtype=np.int64)
        for example, path in reversed(list(enumerate(self.paths))):
            self.level[path] = np.arange(len(path))
            self.names[path] = example

    @cached_property
    def forks(self) -> list[list[int]]:
        """The branches that have one parent. The roots are among them."""
        by_parent = defaultdict(list)
        for branch, parent in enumerate(self.parent.tolist()):
            by_parent[parent].append(branch)
        return list(by_parent.values())

    @property
    def is_leaf(self) -> np.ndarray:
        return ~np.isin(np.arange(self.count), self.parent)

    def on_paths(self, examples: Iterable[int]) -> list[int]:
        return sorted({branch for example in examples for branch in self.paths[example]})

    def examples_with(self, branches: Iterable[int]) -> list[int]:
        wanted = set(branches)
        return [example for example, path in enumerate(self.paths) if wanted.intersection(path)]

    def below(self, branches: Iterable[int]) -> np.ndarray:
        """Return True at the tokens of these branches' descendants."""
        chosen = np.isin(np.arange(self.count), list(branches))
        is_below = np.zeros(self.count, dtype=bool)
        for branch, parent in enumerate(self.parent.tolist()):
            is_below[branch] = parent >= 0 and (chosen[parent] or is_below[parent])
        return is_below[self.owner]

    def swapped(self, tokens: np.ndarray, seed: int) -> np.ndarray:
        """No two branches of a fork get the same first token, whichever of these changes are made."""
        ids = super().swapped(tokens, seed)
        draw = np.random.default_rng(abs(seed))
        for fork in self.forks:
            firsts = self.starts[fork]
            changed = firsts[ids[firsts] != self.ids[firsts]]
            if not len(changed):
                continue
            ids[changed] = self.ids[changed]
            if self._keeps_order:
                ids[changed] = [draw.choice(self._alike_in_order(token, firsts) or [ids[token]]) for token in changed]
                continue
            free = draw.permutation(np.setdiff1d(self.pool, self.ids[firsts]))[: len(changed)]
            ids[changed[: len(free)]] = free
        return ids

    def _alike_in_order(self, token: int, firsts: np.ndarray) -> list[int]:
        """Return the other ids that are nearer to this first token's than to any of its siblings'."""
        distances = np.abs(self.pool[:, None] - self.ids[firsts])
        own = np.abs(self.pool - self.ids[token])
        is_nearest = (distances <= own[:, None]).sum(1) == 1
        return self.pool[is_nearest & (own > 0)].tolist()

    @property
    def with_a_fixed_first_token(self) -> list[int]:
        """The branches whose first token cannot be changed without changing their order."""
        if not self._keeps_order:
            return []
        in_forks = [(branch, self.starts[fork]) for fork in self.forks for branch in fork]
        return [branch for branch, firsts in in_forks if not self._alike_in_order(self.starts[branch], firsts)]

    def step_on(self, step: UserStep, examples: list[int]) -> UserStep:
        """Return a step that takes the branches of these examples, and hands `step` the examples."""

        def on_branches(parts: list[Any]) -> Any:
            by_branch = dict(zip(self.on_paths(examples), parts, strict=True))
            ids = self.whole.ids.copy()
            for example in examples:
                ids[self.whole.span(example)] = np.concatenate([by_branch[branch] for branch in self.paths[example]])
            return step(self.whole.built(examples, ids))

        return on_branches


def shared_lengths(examples: StepExamples) -> np.ndarray:
    """Return how many of each example's first tokens another example has too."""
    rows = [examples.ids[examples.span(example)].tolist() for example in range(examples.count)]
    order = sorted(range(examples.count), key=rows.__getitem__)
    shared = np.zeros(examples.count, dtype=np.int64)
    for first, second in zip(order, order[1:], strict=False):
        size = min(len(rows[first]), len(rows[second]))
        common = np.append(np.equal(rows[first][:size], rows[second][:size]), False).argmin()
        shared[[first, second]] = np.maximum(shared[[first, second]], common)
    return shared


def feeds_prefixes_once(first: Lineup) -> bool:
    """Return whether the model gets shared tokens less often than the examples hold them, and lacks some start."""
    examples = first.subject.examples
    stepper = first.subject.stepper
    shared = shared_lengths(examples)
    wanted = np.unique(examples.ids[examples.offset < shared[examples.owner]])
    visits = first.visits_of(first.first) if stepper.last_stage is None else []
    trained = [ids for visit, ids in visits if visit.trained] or [ids for _, ids in visits]
    counts = [int(np.isin(ids, wanted).sum()) for ids in trained]
    fed = stepper.peers.summed(np.array([sum(counts)]))[0]
    is_last = np.roll(examples.offset, -1) == 0
    if fed >= (np.isin(examples.ids, wanted) & ~is_last).sum():
        return False
    first.place([])
    begins = [first.stretches[example][0].token if example in first.stretches else None for example in first.members]
    return any(
        shared[example] == examples.lengths[example] if token is None else 0 < examples.offset[token] <= shared[example]
        for example, token in enumerate(begins)
    )

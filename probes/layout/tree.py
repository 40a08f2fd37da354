"""The layout of a batch in which examples share their prefixes. An example is a path from a root.

    column    0 1 2 3 4 5 6          p - p - a - a          example 1
    token     p p a a b b c               \\
    parent    . 0 1 2 1 4 4                b - b            example 2
    offset    0 1 2 3 2 3 3                 \\
    owner     0 0 0 0 1 1 2                  c              example 3
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..errors import CannotProbe, InputError
from .layout import MAX_TOKENS, Layout, within_limits
from .paths import Paths

#: The most tokens that the paths of one batch may have, each counted once for every path that it is on.
_MOST_ON_PATHS = 32 * MAX_TOKENS
_UNSET = -2


def layout_of_paths(paths: Paths, shape: Sequence[int]) -> Layout:
    """Return the layout of these paths. Where none share a token, it is a flat one."""
    rows, width = shape
    if len(paths.rows) != rows:
        raise InputError(f"Paths describes {len(paths.rows)} row(s), but the batch has {rows}.")
    count = sum(map(len, paths.rows))
    within_limits(examples=count)
    if not count:
        raise InputError("Paths names no example: every token is padding.")
    if sum(len(path) for row in paths.rows for path in row) > _MOST_ON_PATHS:
        raise InputError(f"The paths hold over {_MOST_ON_PATHS:,} tokens together. Check fewer examples.")
    parent = np.full(rows * width, _UNSET)
    tokens = []
    for row, of_row in enumerate(paths.rows):
        for path in of_row:
            if max(path) >= width:
                raise InputError(f"Paths names token {max(path)} in row {row}, which has {width} tokens.")
            own = np.array(path) + row * width
            before = np.append(-1, own[:-1])
            conflicts = np.flatnonzero((parent[own] != _UNSET) & (parent[own] != before))
            if len(conflicts) or len(set(path)) < len(path):
                column = path[conflicts[0]] if len(conflicts) else max(path, key=path.count)
                raise InputError(
                    f"Paths reaches token {column} of row {row} in two ways. Examples can share only a prefix."
                )
            parent[own] = before
            tokens.append(torch.from_numpy(own))
    tree = TreeLayout(tokens, torch.from_numpy(parent.clip(-1)).view(rows, width))
    is_flat = sum(tree.lengths) == tree.real.sum() and all(bool((own.diff() > 0).all()) for own in tokens)
    return Layout.parse(tree.owner, shape) if is_flat else tree


class TreeLayout(Layout):
    """A token may read its ancestors. Its `owner` is the first example whose path it is on."""

    is_tree = True

    def __init__(self, tokens: list[Tensor], parent: Tensor) -> None:
        owner = torch.full((parent.numel(),), -1)
        for example in reversed(range(len(tokens))):
            owner[tokens[example]] = example
        super().__init__(owner.view_as(parent))
        self.tokens = tokens
        self.lengths = [len(path) for path in tokens]
        self.count = len(tokens)
        self.parent = parent
        #: Every path's tokens, end to end, and the example of each.
        self._on_paths = torch.cat(tokens)
        self._examples = torch.arange(self.count).repeat_interleave(torch.tensor(self.lengths))

    @property
    def as_lengths(self) -> Paths:
        width = self.shape[1]
        rows = range(self.shape[0])
        return Paths(
            [[(self.tokens[example] % width).tolist() for example in self.examples_in_row(row)] for row in rows]
        )

    @cached_property
    def paths_through(self) -> Tensor:
        return torch.bincount(self._on_paths, minlength=self.size).view(self.shape)

    @cached_property
    def children(self) -> Tensor:
        """How many tokens have each token as their parent."""
        return torch.bincount(self.parent[self.parent >= 0], minlength=self.size).view(self.shape)

    @cached_property
    def starts(self) -> Tensor:
        """True where a row, a root, a stretch of padding, or a branch that does not follow its parent begins."""
        is_edge = self.real.diff(prepend=~self.real[:, :1])
        return is_edge | (self.real & (self.parent != torch.arange(self.size).view(self.shape) - 1))

    @cached_property
    def _subtrees(self) -> Tensor:
        """[2, tokens]: a numbering in which each token's descendants are those from its first number to its second."""
        paths = sorted(self.tokens, key=lambda path: path.tolist())
        enters = torch.full((self.size,), -1)
        leaves = torch.full((self.size,), -2)
        count = 0
        for path in paths:
            new = path[enters[path] < 0]
            enters[new] = torch.arange(count, count + len(new))
            count += len(new)
            leaves[path] = count - 1
        return torch.stack([enters, leaves])

    def of(self, examples: Iterable[int]) -> Tensor:
        return self.marked(torch.cat([self._on_paths[:0], *(self.tokens[example] for example in examples)]))

    def examples_at(self, tokens: Tensor) -> list[int]:
        """Return the examples that end among these tokens, the longest first; or else their owners."""
        ending = tokens.flatten()[self.last_tokens].nonzero()[:, 0].tolist()
        return sorted(ending, key=lambda example: -self.lengths[example]) or super().examples_at(tokens)

    def examples_in_row(self, row: int) -> list[int]:
        return (self.last_tokens // self.shape[1] == row).nonzero()[:, 0].tolist()

    def per_example(self, values: Tensor, reduce: str = "sum") -> Tensor:
        on_paths = values.flatten()[self._on_paths]
        return values.new_zeros(self.count).scatter_reduce(0, self._examples, on_paths, reduce, include_self=False)

    def may_read(
        self, queries: Tensor, keys: Tensor, *, causal: bool, two_way: bool = True, device: torch.device | str = "cpu"
    ) -> Tensor:
        """Return whether each key is its query or an ancestor of it. Without `causal`, a descendant counts too."""
        sent = torch.cat([self._subtrees[:, queries], self._subtrees[:, keys]], -1).to(device)
        by_query, by_key = sent.split([queries.shape[-1], keys.shape[-1]], -1)
        query_first, query_last = by_query[..., None]
        key_first, key_last = by_key[..., None, :]
        readable = (key_first <= query_first) & (query_first <= key_last)
        return readable if causal else readable | ((query_first <= key_first) & (key_first <= query_last))

    def context_of(self, tokens: Tensor, *, causal: bool = True) -> Tensor:
        """Return these tokens and their ancestors."""
        first, last = self._subtrees
        below = self._counts_before(first[(tokens & self.real).flatten()])
        return (below[last.clamp(min=-1) + 1] > below[first.clamp(min=0)]).view(self.shape) & self.real

    def readers_of(self, tokens: Tensor, *, causal: bool = True) -> Tensor:
        """Return these tokens and their descendants."""
        first, last = self._subtrees
        chosen = (tokens & self.real).flatten()
        above = self._counts_before(first[chosen]) - self._counts_before(last[chosen] + 1)
        return (above[first + 1] > 0).view(self.shape) & self.real

    def _counts_before(self, numbers: Tensor) -> Tensor:
        """Return, for each number from 0, how many of these are lower."""
        return torch.bincount(numbers + 1, minlength=self.size + 2).cumsum(0)

    @cached_property
    def branches(self) -> tuple[Tensor, Tensor, Tensor]:
        """The first token of each tree and branch; how many forks lie above it; and its place among its siblings."""
        parents = self.parent.flatten()
        opens = self.real.flatten() & ((parents < 0) | (self.children.flatten()[parents] > 1))
        level = torch.zeros(self.size, dtype=torch.long)
        for path in self.tokens:
            level[path] = opens[path].cumsum(0) - 1
        firsts = opens.nonzero()[:, 0]
        seen: dict[int, int] = {}
        places = []
        for parent in parents[firsts].tolist():
            places.append(seen.get(parent, 0))
            seen[parent] = places[-1] + 1
        return firsts, level[firsts], torch.tensor(places)

    @cached_property
    def segments(self) -> Layout:
        """A flat layout with one example for each stretch between two forks."""
        opens = self.starts | self.marked(self.branches[0])
        numbers = opens.flatten().cumsum(0).view(self.shape).masked_fill(~self.real, -1)
        return Layout(numbers.unique(return_inverse=True)[1] - int(not self.real.all()))

    def repacked(self, examples: Sequence[int]) -> Layout:
        if len(examples) > 1:
            raise CannotProbe("The examples of a tree cannot be packed again.")
        return Layout.single(self.lengths[examples[0]])


def tree_of(examples: Sequence[Sequence[int]]) -> tuple[list[int], Paths]:
    """Return one row in which each shared prefix stands once, and the examples' paths through it."""
    row: list[int] = []
    columns: dict[tuple[int, int], int] = {}
    paths = []
    for example in examples:
        path = []
        column = -1
        for token in map(int, example):
            column = columns.setdefault((column, token), len(row))
            if column == len(row):
                row.append(token)
            path.append(column)
        paths.append(path)
    return row, Paths(paths)


def paths_of(parent: Tensor, real: Tensor) -> Paths:
    """Return the path to each leaf, given the column of each token's parent, or -1."""
    rows = []
    for parents, is_real in zip(parent.tolist(), real.tolist(), strict=True):
        inner = {before for before, counts in zip(parents, is_real, strict=True) if counts}
        paths = []
        for leaf in (column for column, counts in enumerate(is_real) if counts and column not in inner):
            path = [leaf]
            while parents[path[-1]] >= 0:
                path.append(parents[path[-1]])
            paths.append(path[::-1])
        rows.append(paths)
    return Paths(rows)

"""Finding known examples in a row that holds each shared prefix once.

A branch may repeat the last tokens of its prefix, as TRL's do, so the forks are not taken from the examples.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .align import unmasked
from .layout import Layout
from .paths import Paths
from .tree_marks import first_mask_in, parents_by_mask
from .trl_tree import depths_by_chains

_ROOT = 0
#: A column, and the node of the examples' trie that it holds.
_Place = tuple[int, int]
#: A row's ids, with None where it is masked.
_Row = list[int | None]


@dataclass
class _Placed:
    """One row, as nodes of the examples' trie."""

    #: By column, its parent's and its node. By node, its columns.
    parents: dict[int, int] = field(default_factory=dict)
    nodes: dict[int, int] = field(default_factory=dict)
    columns: dict[int, list[int]] = field(default_factory=dict)
    #: The columns that have a child.
    inner: set[int] = field(default_factory=set)

    def add(self, column: int, node: int, parent: int) -> None:
        self.parents[column] = parent
        self.nodes[column] = node
        self.columns.setdefault(node, []).append(column)
        self.inner.add(parent)

    @property
    def leaves(self) -> list[int]:
        return [column for column in self.parents if column not in self.inner]

    def has_child(self, parent: int, node: int) -> bool:
        return any(self.parents[column] == parent for column in self.columns.get(node, ()))

    def path_to(self, column: int) -> list[int]:
        path = [column]
        while self.parents[path[-1]] >= 0:
            path.append(self.parents[path[-1]])
        return path[::-1]


class TreeFinder:
    """`fillers` are the ids that may stand in a row without being on a path, such as padding."""

    def __init__(self, examples: Sequence[Sequence[int]], fillers: Collection[int] = ()) -> None:
        self._fillers = fillers
        self._children: list[dict[int, int]] = [{}]
        #: The nodes of each example's tokens.
        self._nodes = [self._add(example) for example in examples]
        #: By node, the examples that end there, and those that end one token later.
        self._ending: dict[int, list[int]] = defaultdict(list)
        self._nearly_ending: dict[int, list[int]] = defaultdict(list)
        for example, nodes in enumerate(self._nodes):
            for table, node in zip((self._ending, self._nearly_ending), reversed(nodes), strict=False):
                table[node].append(example)

    def _add(self, example: Sequence[int]) -> list[int]:
        nodes = [_ROOT]
        for token in example:
            child = self._children[nodes[-1]].setdefault(token, len(self._children))
            if child == len(self._children):
                self._children.append({})
            nodes.append(child)
        return nodes[1:]

    def layout_in(self, batch: Mapping[str, Any], ids: Tensor, *, holds_all: bool) -> Layout | None:
        """Return the batch's layout, which is flat where nothing is shared. None if it is not made of the examples.

        Unless it `holds_all` the examples, only those are taken that end at a leaf. Any other may be another batch's.
        """
        marks = (batch.get("position_ids"), depths_by_chains(batch))
        depths = [mark for mark in marks if isinstance(mark, Tensor) and mark.shape == ids.shape]
        rows = Layout(torch.zeros_like(ids))
        mask = first_mask_in(batch, rows)
        parents = None if mask is None else parents_by_mask(mask, rows).cpu()
        found = self.find(ids, unmasked(dict(batch), ids), depths, parents, leaves_only=not holds_all)
        if found is None or (holds_all and len(found[1]) < len(self._nodes)):
            return None
        return Layout.parse(found[0], ids.shape)

    def find(
        self,
        ids: Tensor,
        real: Tensor,
        depths: Sequence[Tensor] = (),
        parents: Tensor | None = None,
        *,
        leaves_only: bool = False,
    ) -> tuple[Paths, list[int]] | None:
        """Return the paths, and the example of each. None if the `real` tokens are not made of the examples.

        Where the tokens can be read in several ways, these `parents` decide if they spell the examples, and otherwise
        the first of these `depths` that fits.
        """
        rows: list[_Row] = []
        for row_ids, kept in zip(ids.tolist(), real.tolist(), strict=True):
            rows.append([token if counts else None for token, counts in zip(row_ids, kept, strict=True)])
        placed_rows = []
        for number, row in enumerate(rows):
            placed = None if parents is None else self._by_parents(row, parents[number].tolist())
            placed = placed or self._best_reading(row, [hint[number].tolist() for hint in depths])
            if placed is None:
                return None
            placed_rows.append(placed)
        ends = self._ends_at_leaves(placed_rows)
        if not leaves_only:
            ends = self._other_ends(placed_rows) | ends
        paths: list[list[list[int]]] = []
        numbers: list[int] = []
        for number, (row, placed) in enumerate(zip(rows, placed_rows, strict=True)):
            own = sorted((placed.path_to(end), example) for example, (at, end) in ends.items() if at == number)
            covered = {column for path, _ in own for column in path}
            if any(row[column] not in self._fillers for column in placed.parents.keys() - covered):
                return None
            paths.append([path for path, _ in own])
            numbers += [example for _, example in own]
        return (Paths(paths), numbers) if numbers else None

    def _by_parents(self, row: _Row, parents: list[int]) -> _Placed | None:
        """Return the reading in which each token hangs from its parent, in whatever order the branches stand.

        What leads to no example's end must be padding: fillers, or one id at the row's ends.
        """
        nodes = {-1: _ROOT}
        for column, (token, parent) in enumerate(zip(row, parents, strict=True)):
            if parent in nodes and token in self._children[nodes[parent]]:
                nodes[column] = self._children[nodes[parent]][token]  # type: ignore[index]
        ends = {column for column, node in nodes.items() if node in self._ending}
        kept: set[int] = set()
        for column in reversed(nodes):
            if column >= 0 and (column in ends or column in kept):
                kept.update((column, parents[column]))
        kept.discard(-1)
        padding = {token for column, token in enumerate(row) if column not in kept} - {None, *self._fillers}
        if not kept or len(padding) > 1 or not padding <= {row[0], row[-1]}:
            return None
        placed = _Placed()
        for column in sorted(kept):
            placed.add(column, nodes[column], parents[column])
        return placed

    def _best_reading(self, row: _Row, hints: list[list[int]]) -> _Placed | None:
        """Return the reading that places the most tokens, of those in which every branch ends as an example does."""
        for depths in [*hints, None]:
            attempts = (self._place(row, depths, may_repeat=may_repeat) for may_repeat in (False, True))
            readings = [placed for placed in attempts if placed is not None and self._ends_well(row, placed)]
            if readings:
                return max(readings, key=lambda placed: len(placed.parents))
        return None

    def _ends_well(self, row: _Row, placed: _Placed) -> bool:
        leaves = [placed.nodes[leaf] for leaf in placed.leaves if row[leaf] not in self._fillers]
        return all(node in self._ending or node in self._nearly_ending for node in leaves)

    def _place(self, row: _Row, depths: list[int] | None, *, may_repeat: bool) -> _Placed | None:
        """Read the row from its start, taking the longest chain each time."""
        placed = _Placed()
        #: By id, and by depth if that is given, the places that such a token could follow.
        followers: dict[tuple[int | None, int], list[_Place]] = defaultdict(list)
        for token in self._children[_ROOT]:
            followers[token, 0].append((-1, _ROOT))
        column = 0
        while column < len(row):
            places = followers.get((row[column], depths[column] if depths else 0), ())
            chains = [(self._chain(node, row, depths, column), parent) for parent, node in places]
            chains = [(chain, parent) for chain, parent in chains if parent < 0 or self._adds_an_end(chain, placed)]
            chains = [(chain, parent) for chain, parent in chains if may_repeat or chain[0] not in placed.columns]
            if not chains:
                if row[column] is not None and row[column] not in self._fillers:
                    return None
                column += 1
                continue
            # Of two copies of a parent, a repeated token hangs from the one that has it as a child already.
            chain, parent = max(chains, key=lambda way: (len(way[0]), placed.has_child(way[1], way[0][0]), way[1]))
            for node in chain:
                placed.add(column, node, parent)
                for token in self._children[node]:
                    followers[token, depths[column] + 1 if depths else 0].append((column, node))
                parent = column
                column += 1
        return placed

    def _chain(self, node: int, row: _Row, depths: list[int] | None, column: int) -> list[int]:
        chain: list[int] = []
        while column < len(row) and row[column] in self._children[node]:
            if chain and depths and depths[column] != depths[column - 1] + 1:
                break
            node = self._children[node][row[column]]  # type: ignore[index]
            chain.append(node)
            column += 1
        return chain

    def _adds_an_end(self, chain: list[int], placed: _Placed) -> bool:
        """Return whether the chain reaches a new node, or gives a leaf to an example that is another's prefix."""
        copies = placed.columns.get(chain[-1])
        return copies is None or (chain[-1] in self._ending and placed.inner.issuperset(copies))

    def _ends_at_leaves(self, rows: list[_Placed]) -> dict[int, tuple[int, int]]:
        """Give each leaf an example, and return their rows and last columns. One may lack its last token."""
        ends: dict[int, tuple[int, int]] = {}
        free = [(number, leaf) for number, placed in enumerate(rows) for leaf in placed.leaves]
        for table in (self._ending, self._nearly_ending):
            for number, leaf in free:
                example = next((other for other in table.get(rows[number].nodes[leaf], ()) if other not in ends), None)
                if example is not None:
                    ends[example] = (number, leaf)
            free = sorted(set(free) - set(ends.values()))
        return ends

    def _other_ends(self, rows: list[_Placed]) -> dict[int, tuple[int, int]]:
        """Return the first place at which each example could end, as another's twin or prefix."""
        ends: dict[int, tuple[int, int]] = {}
        for number, placed in enumerate(rows):
            for column in [*placed.leaves, *placed.parents]:
                for example in self._ending.get(placed.nodes[column], ()):
                    ends.setdefault(example, (number, column))
        for number, placed in enumerate(rows):
            for leaf in placed.leaves:
                for example in self._nearly_ending.get(placed.nodes[leaf], ()):
                    ends.setdefault(example, (number, leaf))
        return ends

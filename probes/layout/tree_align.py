"""Finding known examples in a row that holds each shared prefix once.

A branch may repeat the last tokens of its prefix, as TRL's do, so the forks are not taken from the examples.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from torch import Tensor

from .paths import Paths

_ROOT = 0
#: A column, and the node of the examples' trie that it holds.
_Place = tuple[int, int]


class TreeFinder:
    """`fillers` are the ids that may stand in a row without being on a path, such as padding."""

    def __init__(self, examples: Sequence[Sequence[int]], fillers: Collection[int] = ()) -> None:
        self._fillers = fillers
        self._children: list[dict[int, int]] = [{}]
        #: The nodes of each example's tokens.
        self._nodes = [self._add(example) for example in examples]

    def _add(self, example: Sequence[int]) -> list[int]:
        nodes = [_ROOT]
        for token in example:
            child = self._children[nodes[-1]].setdefault(token, len(self._children))
            if child == len(self._children):
                self._children.append({})
            nodes.append(child)
        return nodes[1:]

    def find(self, ids: Tensor, real: Tensor) -> tuple[Paths, list[int]] | None:
        """Return the paths, and the example of each. None if the `real` tokens are not made of the examples."""
        rows = []
        numbers: list[int] = []
        unused = list(range(len(self._nodes)))
        for row, kept in zip(ids.tolist(), real.tolist(), strict=True):
            tokens = [token if counts else None for token, counts in zip(row, kept, strict=True)]
            attempts = [self._place(tokens, may_repeat=may_repeat) for may_repeat in (False, True)]
            placed = max(filter(None, attempts), key=lambda found: len(found[0]), default=None)
            if placed is None:
                return None
            paths = self._paths(*placed, unused)
            covered = {column for path in paths.values() for column in path}
            if any(tokens[column] not in self._fillers for column in placed[0].keys() - covered):
                return None
            unused = [example for example in unused if example not in paths]
            in_order = sorted(paths, key=paths.__getitem__)
            rows.append([paths[example] for example in in_order])
            numbers += in_order
        return (Paths(rows), numbers) if numbers else None

    def _place(self, row: list[int | None], *, may_repeat: bool) -> tuple[dict[int, int], dict[int, list[int]]] | None:
        """Return each column's parent, and each node's columns. The longest chain is taken each time."""
        parents: dict[int, int] = {}
        columns: dict[int, list[int]] = defaultdict(list)
        #: By id, the places that such a token could follow.
        followers: dict[int | None, list[_Place]] = defaultdict(list)
        for token in self._children[_ROOT]:
            followers[token].append((-1, _ROOT))
        column = 0
        while column < len(row):
            chains = [(self._chain(node, row, column), parent) for parent, node in followers.get(row[column], ())]
            chains = [(chain, parent) for chain, parent in chains if not parent + 1 or chain[-1] not in columns]
            chains = [(chain, parent) for chain, parent in chains if may_repeat or chain[0] not in columns]
            if not chains:
                if row[column] is not None and row[column] not in self._fillers:
                    return None
                column += 1
                continue
            # Of two copies of a parent, a repeated token hangs from the one that has it as a child already.
            chain, parent = max(
                chains, key=lambda found: (len(found[0]), _has_child(found, parents, columns), found[1])
            )
            for node in chain:
                parents[column] = parent
                columns[node].append(column)
                for token in self._children[node]:
                    followers[token].append((column, node))
                parent = column
                column += 1
        return parents, columns

    def _chain(self, node: int, row: list[int | None], column: int) -> list[int]:
        chain = []
        while column < len(row) and row[column] in self._children[node]:
            node = self._children[node][row[column]]  # type: ignore[index]
            chain.append(node)
            column += 1
        return chain

    def _paths(
        self, parents: dict[int, int], columns: dict[int, list[int]], examples: list[int]
    ) -> dict[int, list[int]]:
        """Return the path of each of these examples that ends in the row. One at a leaf may lack its last token."""
        inner = set(parents.values())
        paths = {}
        taken: set[int] = set()
        for example in examples:
            nodes = self._nodes[example]
            ends = columns.get(nodes[-1]) or [end for end in columns.get(nodes[-2:][0], ()) if end not in inner]
            if ends:
                path = [min(ends, key=lambda end: (end in taken, end in inner))]
                taken.add(path[0])
                while parents[path[-1]] >= 0:
                    path.append(parents[path[-1]])
                paths[example] = path[::-1]
        return paths


def _has_child(found: tuple[list[int], int], parents: dict[int, int], columns: dict[int, list[int]]) -> bool:
    chain, parent = found
    return any(parents[column] == parent for column in columns.get(chain[0], ()))

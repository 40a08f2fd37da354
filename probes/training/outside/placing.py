"""Finding the examples' tokens among the ids that reached the embedding, in whatever pieces and on whatever rank.

A token's tag is the ids that it had in several runs with other tokens. An entry with the same tag is that token:

    token of example 2    7  7 31 12        run 1 has the real tokens
    entry on rank 1       7  7 31 12

Tokens that are never changed, such as EOS, get their places from their neighbours.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...layout.align import ExampleIndex
from .examples import StepExamples

_NO_TOKEN = -1


class Stretch(NamedTuple):
    """Consecutive tokens of one example, side by side in one row."""

    rank: int
    visit: int
    row: int
    column: int
    size: int
    #: Its first token.
    token: int
    example: int
    #: Whether its row ends with it, and whether the call had gradients on.
    ends_row: bool
    trained: bool

    @property
    def tokens(self) -> slice:
        return slice(self.token, self.token + self.size)


@dataclass(frozen=True, eq=False)
class PlacedVisit:
    #: [rows, columns]: the entry at each place, with the rows in reading order.
    grid: np.ndarray
    #: The token at each entry, or -1.
    tokens: np.ndarray
    #: How many entries changed from run to run, and yet are no token.
    strays: int


class TagIndex:
    """The tags of some examples' tokens. `runs` holds all the examples' ids in each run."""

    def __init__(self, examples: StepExamples, members: Sequence[int], runs: Sequence[np.ndarray]) -> None:
        members = sorted(members)
        self._tokens = np.flatnonzero(examples.of(members))
        self._is_tagged = len(runs) > 1
        self._tags, codes = np.unique(hashed([ids[self._tokens] for ids in runs]), return_inverse=True)
        self._index = ExampleIndex.of_flat(codes, examples.lengths[members])
        self._by_code = np.argsort(codes, kind="stable")
        self._first_of_code = np.searchsorted(codes[self._by_code], np.arange(len(self._tags) + 1))
        self._offset = examples.offset[self._tokens]
        self._pairs = np.unique(hashed([codes[:-1], codes[1:]]))

    def place(self, runs: Sequence[np.ndarray]) -> PlacedVisit:
        """Place the entries of one visit, given the ids that it had in each run."""
        flat = [ids.ravel() for ids in runs]
        tags = hashed(flat)
        codes = np.searchsorted(self._tags, tags).clip(max=len(self._tags) - 1)
        codes[self._tags[codes] != tags] = _NO_TOKEN
        changed = np.any([ids != flat[0] for ids in flat], axis=0)
        grid = self._reading_order(codes, runs[0].shape)
        tokens = np.full(len(codes), _NO_TOKEN)
        for entries in grid:
            places = self._place_row(codes[entries], changed[entries])
            tokens[entries] = np.where(places >= 0, self._tokens[places], _NO_TOKEN)
        return PlacedVisit(grid, tokens, int((changed & (codes < 0)).sum()))

    def _reading_order(self, codes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return the entries as rows. A model may take its ids with time as the first axis."""
        grid = np.arange(len(codes)).reshape(-1, shape[-1] if shape else 1)

        def known_pairs(rows: np.ndarray) -> int:
            return int(np.isin(hashed([codes[rows[:, :-1]].ravel(), codes[rows[:, 1:]].ravel()]), self._pairs).sum())

        return grid.T if known_pairs(grid.T) > 1.5 * known_pairs(grid) else grid

    def _place_row(self, codes: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """Return each column's place in the index, or -1. The longest match that has no rival is taken each time."""
        places = np.full(len(codes), _NO_TOKEN)
        is_padding = ~changed & (codes == np.roll(codes, 1)) & (codes == np.roll(codes, -1))
        is_padding[[0, -1]] = False
        done = 0
        for column in np.flatnonzero((codes >= 0) & ~is_padding).tolist():
            if column < done:
                continue
            place, size = self._longest_match(codes[column:])
            done = column + size
            has_tag = changed[column:done].any() if self._is_tagged else size > 1
            is_whole = place is not None and not self._offset[place] and self._room(place) == size
            if place is not None and (has_tag or (is_whole and size > 1)):
                self._claim(places, codes, column, place, size)
        return places

    def _room(self, place: int) -> int:
        return int(self._index.room_at(np.array(place)))

    def _longest_match(self, codes: np.ndarray) -> tuple[int | None, int]:
        """Return the place at which these entries match furthest, or None if several tie; and how far that is."""
        candidates = self._by_code[self._first_of_code[codes[0]] : self._first_of_code[codes[0] + 1]]
        places, sizes = self._index.match(codes, candidates)
        size = int(sizes.max())
        places = places[sizes == size]
        if len(places) > 1:
            places = places[(self._offset[places] == 0) & (self._index.room_at(places) == size)]
        return int(places[0]) if len(places) == 1 else None, size

    def _claim(self, places: np.ndarray, codes: np.ndarray, column: int, place: int, size: int) -> None:
        """Note a match, with the entries before it that it matches too.

        The match before may have run on into those, as where BOS and EOS are one id. They go to this example if it
        begins with them, and otherwise to neither.
        """
        back = 0
        most = min(column, int(self._offset[place]))
        while back < most and codes[column - back - 1] == self._index.tokens[place - back - 1]:
            back += 1
        contested = places[column - back : column] >= 0
        places[column - back : column + size] = np.arange(place - back, place + size)
        if back < self._offset[place]:
            places[column - back : column][contested] = _NO_TOKEN


def hashed(runs: Sequence[np.ndarray]) -> np.ndarray:
    """Hash the ids that each place had in all the runs into one number."""
    multipliers = np.random.default_rng(0).integers(1 << 62, size=len(runs)) * 2 + 1
    return (np.stack(runs).astype(np.int64) * multipliers[:, None]).sum(0)


def stretches_of(placed: PlacedVisit, examples: StepExamples, rank: int, visit: int, *, trained: bool) -> list[Stretch]:
    stretches = []
    for row, tokens in enumerate(placed.tokens[placed.grid]):
        continues = (np.diff(tokens) == 1) & (tokens[:-1] >= 0) & (examples.offset[tokens[1:]] > 0)
        edges = [0, *(np.flatnonzero(~continues) + 1).tolist(), len(tokens)]
        for start, stop in zip(edges, edges[1:], strict=False):
            token = int(tokens[start])
            if token >= 0:
                example = int(examples.owner[token])
                ends_row = stop == len(tokens)
                stretches.append(Stretch(rank, visit, row, start, stop - start, token, example, ends_row, trained))
    return stretches

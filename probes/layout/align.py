"""The aligner: finding known examples by their tokens, however they were joined, reordered, cut or padded.

It answers a question for each stage that data goes through:

    source examples --packer--> dataset rows --collator--> batch --step--> model calls
                   `split_row`               `find_rows`         `Tracker`
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .layout import Layout
from .media.encoder_source import has_decoder
from .modes import Batch
from .token_search import WIDTH, Anchors, Prefixes, as_key, tokens_of

Tokens = tuple[int, ...]
#: About how many tokens are compared at once.
_BLOCK = 1 << 12


@dataclass(frozen=True)
class Alignment:
    """An example in a batch."""

    example: Tokens
    #: Indices into the flattened batch. There are fewer than the example has tokens where it was cut.
    tokens: Tensor
    #: Which of the example's tokens comes first.
    start: int = 0

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.tokens))


def examples_of(ids: Tensor, layout: Layout) -> list[Alignment]:
    """Return the examples of a batch whose layout is known."""
    flat = ids.cpu().flatten()
    return [Alignment(tuple(flat[tokens].tolist()), tokens) for tokens in layout.tokens]


def owner_of(alignments: Iterable[Alignment], shape: tuple[int, ...]) -> Tensor:
    """Return [rows, tokens] example numbers, with -1 for padding."""
    owner = torch.full(shape, -1)
    for number, alignment in enumerate(alignments):
        owner.view(-1)[alignment.tokens] = number
    return owner


def unmasked(batch: Batch, ids: Tensor) -> Tensor:
    """Return True at the tokens that a 2D mask does not call padding."""
    mask = batch.get("decoder_attention_mask" if has_decoder(batch) else "attention_mask")
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        return mask.cpu() != 0
    return torch.ones(ids.shape, dtype=torch.bool)


class ExampleIndex:
    """Examples, none of them empty, end to end in one array. A place is an index into that array."""

    def __init__(self, examples: Iterable[Sequence[int] | np.ndarray]) -> None:
        arrays = [np.asarray(example, dtype=np.int32) for example in examples]
        self.lengths = np.array([len(array) for array in arrays], dtype=np.int64)
        self.tokens = np.concatenate(arrays) if arrays else np.zeros(0, np.int32)
        self._pieces: dict[int | None, tuple[Prefixes, dict[bytes, int]]] = {}

    @classmethod
    def of_flat(cls, tokens: np.ndarray, lengths: np.ndarray) -> "ExampleIndex":
        """Return the index of examples that lie end to end already."""
        index = cls([])
        index.tokens = tokens.astype(np.int32, copy=False)
        index.lengths = lengths[lengths > 0].astype(np.int64)
        return index

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def ends(self) -> np.ndarray:
        return self.lengths.cumsum()

    @cached_property
    def starts(self) -> np.ndarray:
        return self.ends - self.lengths

    @cached_property
    def copies(self) -> dict[bytes, list[int]]:
        """For each distinct example, by its key, the places at which it begins."""
        copies: dict[bytes, list[int]] = {}
        for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True):
            copies.setdefault(self.tokens[start:end].tobytes(), []).append(start)
        return copies

    @cached_property
    def anchors(self) -> Anchors:
        return Anchors(self.tokens, self.ends)

    def pieces(self, limit: int | None) -> tuple[Prefixes, dict[bytes, int]]:
        """Return the keys of the examples and of their chunks of `limit` tokens; and the place of each chunk."""
        if limit not in self._pieces:
            chunks = dict(self._chunks(limit)) if limit else {}
            self._pieces[limit] = (Prefixes([*self.copies, *chunks]), chunks)
        return self._pieces[limit]

    def _chunks(self, limit: int) -> Iterator[tuple[bytes, int]]:
        is_long = self.lengths > limit
        for start, end in zip(self.starts[is_long].tolist(), self.ends[is_long].tolist(), strict=True):
            for place in range(start, end, limit):
                yield self.tokens[place : min(place + limit, end)].tobytes(), place

    def example_at(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.ends, places, side="right")

    def room_at(self, places: np.ndarray) -> np.ndarray:
        """Return how many tokens there are from each place to the end of its example."""
        return self.ends[self.example_at(places)] - places

    def match(self, row: np.ndarray, places: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the places at which `row` begins, and for how many tokens it agrees with the example there.

        Only `places` are tried, if they are given.
        """
        if places is None:
            places = np.flatnonzero(self.tokens == row[0])
        places = places[self.tokens[places] == row[0]]
        most = np.minimum(self.room_at(places), len(row))
        sizes = np.ones(len(places), dtype=np.int64)
        growing = np.flatnonzero(most > 1)
        compared = 1
        while len(growing):
            stop = min(compared + max(1, _BLOCK // len(growing)), int(most[growing].max()))
            columns = np.arange(compared, stop)
            agrees = self.tokens.take(places[growing, None] + columns, mode="clip") == row[columns]
            agrees &= columns < most[growing, None]
            sizes[growing] += np.logical_and.accumulate(agrees, axis=1).sum(1)
            growing = growing[(sizes[growing] == stop) & (most[growing] > stop)]
            compared = stop
        return places, sizes

    def places_of(self, piece: Tokens, *, whole: bool) -> np.ndarray:
        """Return the places that hold all these tokens: as a whole example, or else anywhere inside one."""
        if whole:
            return np.array(self.copies.get(as_key(piece), ()), dtype=np.int64)
        places, sizes = self.match(np.array(piece))
        return places[sizes == len(piece)]


class RowSplit(NamedTuple):
    #: The length of each example in the row, with the tokens that the packer added to it.
    lengths: list[int]
    #: The columns of the added tokens.
    added: list[int]


def split_row(
    index: ExampleIndex,
    row: Sequence[int],
    *,
    limit: int | None = None,
    closers: Collection[int] = (),
    openers: Collection[int] = (),
) -> RowSplit | None:
    """Split a packed row into pieces of the index's examples. Return None if it is not made of them.

    A piece runs to the end of its example or of the row. It begins where its example does, at a multiple of `limit`
    into it (a split example), or, for the row's first piece, anywhere. A packer may add `closers`, which go with the
    piece before, and `openers`, which go with the one after.
    """
    if not len(row) or not len(index):
        return None
    key = as_key(row)
    if key in index.copies:
        return RowSplit([len(row)], [])
    prefixes, _ = index.pieces(limit)
    split = _split_after(0, row, key, prefixes, closers, openers)
    if split is not None and split.added[:1] != [0]:
        return split
    tokens = tokens_of(key)
    for column in range(len(row)):
        places, sizes = index.match(tokens[column:], index.anchors.candidates(tokens[column:]))
        fits = (sizes == index.room_at(places)) | (column + sizes == len(row))
        if fits.any():
            return _split_after(column + int(sizes[fits].max()), row, key, prefixes, closers, openers) or split
        if split is not None or row[column] not in openers:
            break
    return split


def _split_after(
    column: int, row: Sequence[int], key: bytes, prefixes: Prefixes, closers: Collection[int], openers: Collection[int]
) -> RowSplit | None:
    """Split the row from `column` on, taking the longest piece each time. What comes before is one piece."""
    ends = [column] if column else []
    added = []
    while column < len(row):
        start = column * WIDTH
        rest = key[start : start + prefixes.longest + WIDTH]
        may_run_to_the_end = len(rest) <= prefixes.longest
        piece = rest if may_run_to_the_end and prefixes.continuing(rest) else next(prefixes.opening(rest), None)
        if piece:
            column += len(piece) // WIDTH
            ends.append(column)
            continue
        follows_an_example = column == (ends[-1] if ends else 0)
        if row[column] in closers and follows_an_example:
            ends[-1:] = [column + 1]
        elif row[column] not in openers:
            return None
        added.append(column)
        column += 1
    if not ends:
        return None
    edges = [0, *ends[:-1], len(row)]
    return RowSplit([end - start for start, end in pairwise(edges)], added)


def find_rows(rows: Sequence[Sequence[int]], ids: Tensor) -> list[slice] | None:
    """Return where each dataset row lies in the flattened batch, or None if some row is not there in one piece.

    A collator may reorder the rows, put any tokens around them, and cut one at the batch's last column.
    """
    if not rows or not all(rows):
        return None
    width = ids.shape[1]
    unclaimed = bytearray(as_key(ids.cpu().numpy()))
    spans = {}
    for number in sorted(range(len(rows)), key=lambda number: -len(rows[number])):
        span = _find_row(as_key(rows[number]), unclaimed, width)
        if span is None:
            return None
        spans[number] = span
        unclaimed[span.start * WIDTH : span.stop * WIDTH] = b"\xff" * ((span.stop - span.start) * WIDTH)
    return [spans[number] for number in range(len(rows))]


def _find_row(row: bytes, batch: bytearray, width: int) -> slice | None:
    """Return the first place in a batch that holds the whole row, or else the most of it before a last column."""
    size = len(row) // WIDTH
    found = batch.find(row)
    while found >= 0:
        start, stray_bytes = divmod(found, WIDTH)
        if not stray_bytes and start % width + size <= width:
            return slice(start, start + size)
        found = batch.find(row, found + 1)
    index = ExampleIndex(tokens_of(bytes(batch)).reshape(-1, width))
    places, sizes = index.match(tokens_of(row))
    size = int(sizes.max(initial=0))
    places = places[(sizes == size) & (index.room_at(places) == size)]
    return slice(int(places[0]), int(places[0]) + size) if len(places) else None


class _Piece(NamedTuple):
    """So many tokens of a row, and their place in the index. That is None for a token of no example."""

    size: int
    place: int | None = None


def _tile(end: int, choices: Callable[[int], Iterator[_Piece]]) -> list[tuple[int, _Piece]] | None:
    """Return (column, piece) for pieces that cover a row up to `end`, or None if none do.

    `choices` yields what may begin at a column, the likeliest first. A dead end is backed out of.
    """
    path: list[tuple[int, _Piece]] = []
    untried = [choices(0)]
    dead_ends = set()
    column = 0
    while column < end:
        piece = next(untried[-1], None)
        if piece is None:
            if not path:
                return None
            dead_ends.add(column)
            untried.pop()
            column, _ = path.pop()
        elif column + piece.size not in dead_ends:
            path.append((column, piece))
            column += piece.size
            untried.append(choices(column))
    return path


class Tracker:
    """Finds a step's examples in any of its batches.

    `fillers` are the ids that may stand between examples without belonging to one, such as padding.
    """

    def __init__(self, examples: Iterable[Tokens], fillers: Iterable[int] = ()) -> None:
        distinct = dict.fromkeys(example for example in examples if example)
        #: The longest first.
        self.examples = sorted(distinct, key=len, reverse=True)
        self.fillers = frozenset(fillers)
        self._index = ExampleIndex(self.examples)

    def find(self, ids: Tensor, real: Tensor) -> list[Alignment] | None:
        """Return the examples that make up the `real` tokens, in reading order. None if these examples do not."""
        alignments = self._align(ids.cpu(), real, dropped=0)
        if alignments is None:  # Code that shifts the targets itself feeds no example its last token.
            alignments = self._align(ids.cpu(), real, dropped=1)
        return alignments or None

    def opens(self, ids: Tensor, real: Tensor) -> bool:
        """Return whether some row begins with a whole example."""
        rows = [row[kept].numpy() for row, kept in zip(ids.cpu(), real, strict=True)]
        return any(self._whole_examples(row) for row in rows if len(row))

    def _align(self, ids: Tensor, real: Tensor, *, dropped: int) -> list[Alignment] | None:
        alignments = []
        for number, (row, kept) in enumerate(zip(ids, real, strict=True)):
            columns = kept.nonzero()[:, 0]
            path = self._tile_row(row[columns].numpy(), dropped)
            if path is None:
                return None
            tokens = columns + number * ids.shape[1]
            for column, (size, place) in path:
                if place is not None:
                    example = int(self._index.example_at(np.array(place)))
                    start = place - int(self._index.starts[example])
                    alignments.append(Alignment(self.examples[example], tokens[column : column + size], start))
        return alignments

    def _tile_row(self, row: np.ndarray, dropped: int) -> list[tuple[int, _Piece]] | None:
        end = len(row)
        while end and row[end - 1] in self.fillers:
            end -= 1
        if len(row) and not end:  # An example may be EOS alone, as a blank text becomes.
            return [(0, piece) for piece in self._whole_examples(row)[:1]]
        return _tile(end, lambda column: self._choices(row, column, end, dropped))

    def _whole_examples(self, row: np.ndarray, dropped: int = 0) -> list[_Piece]:
        """Return the examples that `row` begins with, the longest first, each without its `dropped` last tokens."""
        places, sizes = self._index.match(row, self._index.starts)
        needed = self._index.room_at(places) - dropped
        fits = (sizes >= needed) & (needed > 0)
        return list(map(_Piece, needed[fits].tolist(), places[fits].tolist()))

    def _choices(self, row: np.ndarray, column: int, end: int, dropped: int) -> Iterator[_Piece]:
        """Yield whatever can begin at this column, the likeliest first. Only fillers come after `end`."""
        index = self._index
        yield from self._whole_examples(row[column:], dropped)
        if column == 0 or end == len(row):  # An example that is cut at the end of the row.
            places, sizes = index.match(row[column:end], index.starts)
            for place in places[sizes == end - column].tolist():
                yield _Piece(end - column, place)
        if row[column] in self.fillers:
            yield _Piece(1)
        if column == 0:  # An example that is cut at its start.
            places, sizes = index.match(row)
            fits = (sizes == index.room_at(places)) & (sizes > 1) & ((sizes == len(row)) | (sizes == end))
            fits &= ~np.isin(places, index.starts)
            yield from map(_Piece, sizes[fits].tolist(), places[fits].tolist())

"""Whose the tokens are that a packer adds to the source's examples: an EOS, a BOS and padding.

A packer may add up to three ids that no source example holds. Each is taken to end the example before it, unless the
marks or the rows show that it opens the next. One id may do all three jobs, as GPT-2's does, so a run of them is
divided by where it stands:

    E E E a b c E E d e f E E E E
    . . 1 1 1 1 1 2 2 2 2 2 . . .
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ...layout.align import ExampleIndex, RowSplit, split_row
from ..provenance.hints import BoundaryHints

_MOST_ADDED = 3
_OPENS = "open the example after it"
_CLOSES = "end the example before it, or to be padding"
#: An id that ends a row so many times over is padding.
_PADDING_RUN = 3


class _Row(NamedTuple):
    tokens: list[int]
    #: True where an example begins, by the source; and by the call's own marks, if it has any.
    starts: np.ndarray
    marks: np.ndarray | None
    #: The runs of columns that hold no example's text.
    runs: list[range]


class AddedTokens:
    """What one run's packer adds. `own_end` holds the token that ends every source example, if one does."""

    def __init__(self, hints: BoundaryHints, own_end: set[int]) -> None:
        self._hints = hints
        self._own_end = own_end
        self.closers = hints.ends | hints.pad
        self.openers = hints.bos - hints.ends
        #: The ids that no example holds and no tokenizer explains, and which way each was taken.
        self.guessed: dict[int, str] = {}
        #: Those of them that no mark decided.
        self.in_doubt: set[int] = set()
        #: The added ids that were seen to end an example which another follows. None until a row has held two.
        self._separators: set[int] | None = None
        #: The ids that were seen to pad a row. Just one at a row's end is padding too, though a text may begin so.
        self._pads: set[int] = set()

    def guess(
        self, ids: np.ndarray, is_added: np.ndarray, real: np.ndarray, marks: np.ndarray | None, *, has_no_bos: bool
    ) -> bool:
        """Take the few ids that no example holds for a packer's. Return whether they are few enough.

        With `has_no_bos` none opens an example, whatever the marks say: they may be off by one.
        """
        added = set(ids[is_added].tolist())
        if len(added | self.guessed.keys()) > _MOST_ADDED:
            return False
        follows_another = np.zeros_like(real)
        follows_another[:, 1:] = is_added[:, :-1] & (ids[:, 1:] != ids[:, :-1])
        precedes_text = np.roll(real & ~is_added, -1, axis=1)
        precedes_text[:, -1] = False
        for token in added - self.guessed.keys():
            is_known = token in self.closers | self.openers
            if is_known and not (token in self._hints.bos and token in self._hints.ends):
                continue
            places = (ids == token) & precedes_text
            if has_no_bos:
                opens = False
            elif marks is not None and marks[:, 1:].any() and places[:, 1:].any():
                opens = (marks & ~np.roll(marks, -1, axis=1))[places].all()
            else:
                opens = (ids[:, 0] == token).all() or follows_another[places].any()
                if marks is None and places[:, 1:].any():
                    self.in_doubt.add(token)
            self._take(token, opens=bool(opens))
        return True

    def reverse_doubts(self) -> None:
        """Take each id that is in doubt the other way."""
        for token in self.in_doubt:
            self._take(token, opens=token not in self.openers)
        self._separators = None

    def _take(self, token: int, *, opens: bool) -> None:
        self.closers = self.closers - {token} if opens else self.closers | {token}
        self.openers = self.openers | {token} if opens else self.openers - {token}
        self.guessed[token] = _OPENS if opens else _CLOSES

    def owners(
        self, index: ExampleIndex, ids: np.ndarray, real: np.ndarray, marks: np.ndarray | None
    ) -> np.ndarray | None:
        """Return each token's example in its row, and -1 for padding. None unless the rows are made of the examples."""
        tails = ids[:, -_PADDING_RUN:]
        if ids.shape[1] > _PADDING_RUN:
            self._pads.update(tails[(tails == tails[:, :1]).all(1), 0].tolist())
        rows = {}
        for number in np.flatnonzero(real.any(1)):
            kept = real[number]
            row = self._row(
                index, ids[number, kept].tolist(), None if marks is None else marks[number, kept], len(kept)
            )
            if row is None:
                return None
            self._divide_joins(row)
            rows[number] = row
        owner = np.full(ids.shape, -1)
        for number, row in rows.items():
            first = self._start_of_text(row)
            end = self._end_of_text(row)
            row.starts[first] = True
            owner[number, np.flatnonzero(real[number])[first:end]] = row.starts[first:end].cumsum() - 1
        return owner

    def _row(self, index: ExampleIndex, tokens: list[int], marks: np.ndarray | None, width: int) -> _Row | None:
        edges = _runs_at_the_edges(tokens)
        if self._ends_in_a_pad(tokens, marks):
            edges.append(range(len(tokens) - 1, len(tokens)))
        fillers = self.closers | self.openers | self._own_end | self._pads
        split = split_row(index, tokens, limit=width, closers=self.closers, openers=self.openers)
        if split is None:  # The pad id may be one that some text holds too.
            pads = {tokens[edge.start] for edge in edges} - self.openers
            fillers |= pads
            split = split_row(index, tokens, limit=width, closers=self.closers | pads, openers=self.openers)
        if split is None:
            return None
        starts = np.zeros(len(tokens), dtype=bool)
        starts[np.cumsum(split.lengths) - split.lengths] = True
        spare = {*split.added, *_pieces_within(split, [edge for edge in edges if tokens[edge.start] in fillers])}
        runs = [] if len(spare) == len(tokens) else list(_runs(sorted(spare)))
        return _Row(tokens, starts, marks, runs)

    def _ends_in_a_pad(self, tokens: list[int], marks: np.ndarray | None) -> bool:
        return tokens[-1] in self._pads and (marks is None or not marks[-1])

    def _divide_joins(self, row: _Row) -> None:
        """Divide each run between two texts: an EOS and a BOS, or the EOS of an empty text, may be one id."""
        joins = [run for run in row.runs if run.start and run.stop < len(row.tokens)]
        for run in (run for run in joins if len(run) > 1):
            inside = slice(run.start + 1, run.stop + 1)
            if row.marks is None:
                row.starts[run.start + 1 : run.stop] |= np.diff(row.tokens[run.start : run.stop]) == 0
            elif row.marks[inside].any() and (row.marks[run.stop] or row.tokens[run.stop - 1] in self.openers):
                row.starts[inside] = row.marks[inside]
                row.starts[run.start] &= row.marks[run.start]

        at_edges = {column for run in row.runs if run not in joins for column in run}
        texts = [column for column in np.flatnonzero(row.starts).tolist() if column not in at_edges]
        if len(texts) > 1 or joins:
            self._separators = self._separators or set()
            for run in joins:
                self._separators.update(row.tokens[column] for column in _until_a_start(row, run))

    def _start_of_text(self, row: _Row) -> int:
        """Return where the padding on a row's left ends. A single added token may end the row before's last example."""
        if not row.runs or row.runs[0].start:
            return 0
        first = row.runs[0].stop
        if row.tokens[first - 1] in self.openers:
            row.starts[first] = False
            first -= 1
        is_padding = first > 1 or row.tokens[0] in self._hints.pad - self._hints.ends
        row.starts[first] = True
        return first if is_padding else 0

    def _end_of_text(self, row: _Row) -> int:
        """Return where the padding on a row's right begins. What was first added after its text may be an EOS."""
        size = len(row.tokens)
        if not row.runs or row.runs[-1].stop < size:
            return size
        run = row.runs[-1]
        end = run.start
        while end < size and self._closes(row, end, run):
            row.starts[end] = False
            end += 1
        is_cut_after_a_bos = end == size - 1 and row.tokens[end] in self.openers
        if is_cut_after_a_bos and not self._ends_in_a_pad(row.tokens, row.marks):
            row.starts[end] = True
            return size
        return end

    def _closes(self, row: _Row, column: int, run: range) -> bool:
        """Return whether this token of the row's last run belongs to the example before it."""
        token = row.tokens[column]
        is_set_apart = row.marks is not None and row.marks[column]
        if is_set_apart or token in row.tokens[run.start : column] or token in self._hints.pad - self._hints.ends:
            return False
        if self._separators is not None:
            return token in self._separators
        # Every text may end in a full stop, and get an EOS all the same.
        last = row.tokens[run.start - 1]
        has_its_eos = last in self._own_end and (last in self._hints.ends or token not in self._hints.ends)
        return column == run.start and token in self.closers and not has_its_eos


def _runs_at_the_edges(tokens: list[int]) -> list[range]:
    """Return the runs of two or more equal tokens with which the row begins or ends."""
    size = len(tokens)
    leading = len(list(next(groupby(tokens))[1]))
    trailing = len(list(next(groupby(reversed(tokens)))[1]))
    return [run for run in (range(leading), range(size - trailing, size)) if len(run) > 1]


def _pieces_within(split: RowSplit, runs: list[range]) -> Iterator[int]:
    """Yield the columns of the pieces that lie in these runs. Padding with EOS looks like many empty texts."""
    start = 0
    for length in split.lengths:
        if any(start in run and start + length <= run.stop for run in runs):
            yield from range(start, start + length)
        start += length


def _runs(columns: Sequence[int]) -> Iterator[range]:
    for _, group in groupby(enumerate(columns), key=lambda pair: pair[1] - pair[0]):
        own = [column for _, column in group]
        yield range(own[0], own[-1] + 1)


def _until_a_start(row: _Row, run: range) -> Iterator[int]:
    for column in run:
        if row.starts[column]:
            return
        yield column

"""Source examples, and how a packed row is made up of them."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ...layout.align import Tokens
from ..adapters.answers import DatasetKind
from .rows import answered, per_token

#: Equal examples may have unequal labels. This many are looked at.
_MOST_PLACES = 64


class Examples:
    """Tokenized source examples, end to end in one array."""

    def __init__(
        self,
        rows: Any,
        *,
        kind: DatasetKind = "tokens",
        whole: bool = True,
        labelled: bool = True,
        has_blanks: bool = False,
    ) -> None:
        self._rows = rows if hasattr(rows, "__getitem__") else list(rows)
        #: For each example, the row that holds it.
        self._row_numbers = list[int]()
        arrays = []
        for number, row in enumerate(self._rows):
            held = [row["input_ids"]] if "input_ids" in row else [example for example, _ in answered(row)]
            has_blanks |= not all(map(len, held))
            arrays += [np.asarray(example, dtype=np.int32) for example in held if len(example)]
            self._row_numbers += [number] * (len(arrays) - len(self._row_numbers))
        #: Whether the source says which tokens are trained. Bare token lists do not.
        self.labelled = labelled
        #: Whether blank rows were left out. A packer may have made each an example of special tokens alone.
        self.has_blanks = has_blanks
        #: Whether these are all of them, and how far each is known to be one example.
        self.whole = whole
        self.kind = kind
        self.lengths = np.array([len(array) for array in arrays], dtype=np.int64)
        self.ends = self.lengths.cumsum()
        self.starts = self.ends - self.lengths
        self.tokens = np.concatenate(arrays) if arrays else np.zeros(0, np.int32)

    def rows_of(self, piece: Tokens) -> list[dict[str, list[Any]]]:
        """The source's columns at each place that holds these tokens. Whole examples are looked at first."""
        whole = self.starts[self.lengths == len(piece)]
        for anywhere in (False, True) if self.labelled else ():
            places = np.flatnonzero(self.tokens == piece[0]) if anywhere else whole
            places = places[places + len(piece) <= self.ends[np.searchsorted(self.ends, places, side="right")]]
            for offset, token in enumerate(piece):
                places = places[self.tokens[places + offset] == token]
            found = []
            for place in places[:_MOST_PLACES].tolist():
                example = int(np.searchsorted(self.ends, place, side="right"))
                row = self._rows[self._row_numbers[example]]
                start = place - self.starts[example]
                columns = {name: per_token(value, self.lengths[example]) for name, value in row.items()}
                found.append({name: each[start : start + len(piece)] for name, each in columns.items() if each})
            if found:
                return found
        return []

    def whole_rows(self, example: Tokens) -> list[Any]:
        """The source's rows that hold just these tokens."""
        alike = np.flatnonzero(self.lengths == len(example))
        for offset, token in enumerate(example):
            alike = alike[self.tokens[self.starts[alike] + offset] == token]
        return [self._rows[self._row_numbers[number]] for number in alike[:_MOST_PLACES].tolist()]

    def split(
        self,
        row: list[int],
        limit: int | None,
        *,
        closers: Collection[int] = (),
        openers: Collection[int] = (),
        doubts_blanks: bool = True,
    ) -> list[int] | None:
        """The lengths of the pieces of examples that make up `row`, or None if these examples do not.

        A piece runs to the end of its example or of the row. It begins where its example does, at a
        multiple of `limit` into it (a split example), or, for the row's first piece, anywhere. A packer may add
        `closers`, which go with the piece before, and `openers`, which go with the one after. Spare ones may be a
        blank example, which gives None if it `doubts_blanks`.
        """
        steps = range(0, int(self.lengths.max(initial=1)), limit or 1 << 62)
        starts = np.concatenate([self.starts[self.lengths > at] + at for at in steps])
        pieces = list[int]()
        done = 0
        has_spare = False
        while done < len(row):
            places = starts if pieces else np.flatnonzero(self.tokens == row[done])
            size = self._longest(row[done:], places)
            if size:
                pieces.append(done + size - sum(pieces))
            elif row[done] in closers and sum(pieces) == done:
                pieces = [*pieces[:-1], sum(pieces[-1:]) + 1]
            elif row[done] not in openers:
                return None
            has_spare |= not size and _may_be_blank_example(row, done, closers)
            done += size or 1
        if self.has_blanks and has_spare and doubts_blanks and len(pieces) > 1:
            return None
        return [*pieces[:-1], len(row) - sum(pieces[:-1])] if pieces else None

    def _longest(self, row: list[int], places: np.ndarray) -> int:
        """The longest start of `row` that stands at one of these places, and ends its example or the row."""
        ends = self.ends[np.searchsorted(self.ends, places, side="right")]
        best = 0
        for size, token in enumerate(row, 1):
            fits = self.tokens[places + size - 1] == token
            places = places[fits]
            ends = ends[fits]
            finished = places + size == ends
            if finished.any() or (len(places) and size == len(row)):
                best = size
            places = places[~finished]
            ends = ends[~finished]
            if not len(places):
                break
        return best


def _may_be_blank_example(row: list[int], at: int, closers: Collection[int]) -> bool:
    """Whether a token that the packer added is one more than the examples around it need."""
    is_doubled = row[at] in row[max(at - 1, 0) : at] + row[at + 1 : at + 2]
    return is_doubled or (at == len(row) - 1 and row[at] not in closers)

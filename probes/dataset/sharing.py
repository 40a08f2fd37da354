"""How many tokens prefix trees would save. It reads the examples once, and holds one row of them.

Sorting the data by prefix can save more. This counts tokens, and not time: a tree's mask may rule out the fastest
kernel.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

_TOKEN_TYPE = "Q"
_TOKEN_BYTES = array(_TOKEN_TYPE).itemsize


class _TreeRow:
    """A row in which each shared prefix stands once. In sorted order, an example shares most with a neighbour."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self.tokens = 0

    def add(self, example: bytes) -> None:
        place = bisect_left(self._sorted, example)
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        shared = max((_common_tokens(example, other) for other in neighbours), default=0)
        new = len(example) // _TOKEN_BYTES - shared
        if new:
            self._sorted.insert(place, example)
            self.tokens += new


def _common_tokens(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // _TOKEN_BYTES
    differs = np.frombuffer(first, _TOKEN_TYPE, count) != np.frombuffer(second, _TOKEN_TYPE, count)
    return int(differs.argmax()) if differs.any() else count


class _TreeRows:
    """Fills rows of at most `limit` tokens, one after another."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._row = _TreeRow()
        self.tokens = 0

    def next_row(self) -> None:
        self._row = _TreeRow()

    def add(self, examples: list[bytes]) -> None:
        """Put the examples in the present row if all fit, and else in the next. They part only if that overflows."""
        if self._take(examples):
            return
        for example in examples:
            if not self._take([example]):
                self._take([example])

    def _take(self, examples: list[bytes]) -> bool:
        """Add the examples to the present row. If they do not fit, start an empty one instead."""
        before = self._row.tokens
        for example in examples:
            self._row.add(example)
            if self._row.tokens > self._limit:
                self.next_row()
                return False
        self.tokens += self._row.tokens - before
        return True


class SharingCount:
    """Counts the tokens with no sharing, with sharing inside each record, and with sharing across a full row.

    A record is one row of the data, such as a preference pair. Each example is first cut to `limit`.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._tokens = 0
        self._by_record = _TreeRows(limit)
        self._in_order = _TreeRows(limit)

    def add(self, record: Sequence[list[int]]) -> None:
        examples = [array(_TOKEN_TYPE, ids[: self._limit]).tobytes() for ids in record]
        self._tokens += sum(map(len, examples)) // _TOKEN_BYTES
        self._by_record.next_row()
        self._by_record.add(examples)
        self._in_order.add(examples)

    def entry(self) -> dict[str, Any]:
        """Return what the audit's record holds of it."""
        return {
            "tokens": self._tokens,
            "saved_within_records": self._tokens - self._by_record.tokens,
            "saved_in_full_rows": self._tokens - self._in_order.tokens,
        }

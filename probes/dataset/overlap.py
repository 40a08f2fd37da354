"""How much of each example could be copied from the examples before it in its row.

It reads the examples once, and holds two samples of a fixed size: rows in the data's order, and single examples.
In benchmarks/harm.py the share goes with how far a leak lowers the training loss, but not with the held-out loss.
"""

import heapq
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from .examples import Example

#: A token can be copied if it ends a run of this many tokens that an earlier example has too.
NGRAM = 4
_SAMPLE_TOKENS = 100_000
#: Longer rows are measured as rows of this length, so that a sample holds several.
_LONGEST_ROW = 16_384
PackedExamples = list[Example]


def copyable_share(rows: Iterable[PackedExamples]) -> float:
    """Return the share of the trained tokens whose n-gram is new to their example, but not to their row."""
    trained_tokens = 0
    copyable = 0
    for row in rows:
        earlier: set[tuple[int, ...]] = set()
        for example in row:
            trained = example.trained().tolist()
            trained_tokens += sum(trained[1:])
            own = set()
            for end in range(NGRAM, len(example.ids) + 1):
                ngram = tuple(example.ids[end - NGRAM : end])
                if trained[end - 1] and ngram in earlier and ngram not in own:
                    copyable += 1
                own.add(ngram)
            earlier |= own
    return copyable / trained_tokens if trained_tokens else 0.0


class _Sample:
    """A uniform sample of a stream of rows, of a fixed number of tokens: those that drew the highest numbers."""

    def __init__(self) -> None:
        self._rng = random.Random(0)
        self._heap: list[tuple[float, int, PackedExamples]] = []
        self._tokens = 0
        self._highest_dropped = 0.0

    def offer(self, row: PackedExamples, tokens: int) -> None:
        draw = self._rng.random()
        if draw < self._highest_dropped:
            return
        heapq.heappush(self._heap, (draw, tokens, row))
        self._tokens += tokens
        while self._tokens > _SAMPLE_TOKENS:
            self._highest_dropped, dropped_tokens, _ = heapq.heappop(self._heap)
            self._tokens -= dropped_tokens

    def rows(self) -> list[PackedExamples]:
        """Return the sample, in random order."""
        return [row for _, _, row in sorted(self._heap)]


class _RowFiller:
    """Fills one row after another with whole examples, and offers each full row to a sample."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._full_rows = _Sample()
        self._row: PackedExamples = []
        self._tokens = 0

    def add(self, example: Example) -> None:
        if self._tokens + len(example.ids) > self._limit:
            self._full_rows.offer(self._row, self._tokens)
            self._row = []
            self._tokens = 0
        self._row.append(example)
        self._tokens += len(example.ids)

    def rows(self) -> Iterator[PackedExamples]:
        yield from self._full_rows.rows()
        yield self._row


class OverlapCount:
    """Measures `copyable_share` on rows of `limit` tokens, filled in the data's order and in a random one."""

    def __init__(self, limit: int) -> None:
        self._limit = min(limit, _LONGEST_ROW)
        self._in_order = _RowFiller(self._limit)
        self._examples = _Sample()

    def add(self, example: Example) -> None:
        if len(example.ids) > self._limit:
            example = replace(example, ids=example.ids[: self._limit])
        self._in_order.add(example)
        self._examples.offer([example], len(example.ids))

    def entry(self) -> dict[str, Any]:
        """Return what the audit's record holds of it."""
        shuffled = _RowFiller(self._limit)
        for (example,) in self._examples.rows():
            shuffled.add(example)
        return {
            "ngram": NGRAM,
            "length": self._limit,
            "in_order": copyable_share(self._in_order.rows()),
            "shuffled": copyable_share(shuffled.rows()),
        }

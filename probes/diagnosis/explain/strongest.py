"""The strongest forbidden attention weights at their exact tokens, which a shrunken map no longer tells."""

from collections import Counter
from math import floor, log10
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: How many pairs of tokens are kept for the model as a whole.
KEPT = 200


def _three_digits(weight: float) -> float:
    return float(f"{weight:.3g}")


class _Cell(NamedTuple):
    query: int
    key: int
    weight: float
    layer: int
    head: int

    def to_json(self) -> list[Any]:
        return [self.query, self.key, _three_digits(self.weight), self.layer, self.head]


class Strongest:
    """Takes a layer's weights a few queries at a time."""

    def __init__(self) -> None:
        self._layer = -1
        self._by_head: list[_Cell | None] = []
        self._ties: list[Counter[float]] = []
        self._overall: list[_Cell] = []

    def begin_layer(self, heads: int) -> None:
        self._layer += 1
        self._by_head = [None] * heads
        self._ties = [Counter() for _ in range(heads)]

    def add(self, forbidden: Tensor, queries: Tensor, keys: Tensor) -> None:
        """Note the strongest of `forbidden`, which is [head, query, key], and 0 wherever attention is allowed."""
        weights, rows = forbidden.amax(2).max(1)
        if not weights.any():
            return
        columns = forbidden[torch.arange(len(rows)), rows].argmax(1)
        strongest = zip(queries[rows].tolist(), keys[columns].tolist(), weights.tolist(), strict=True)
        for head, (query, key, weight) in enumerate(strongest):
            known = self._by_head[head]
            if weight > (known.weight if known else 0):
                self._by_head[head] = _Cell(query, key, weight, self._layer, head)
            if weight > 0 and _three_digits(weight) >= _three_digits(known.weight if known else 0):
                self._count_ties(head, forbidden[head], weight)
        least = self._overall[-1].weight if len(self._overall) == KEPT else 0
        if weights.max() > least:
            self._add_overall(forbidden, queries, keys, least)

    def _count_ties(self, head: int, weights: Tensor, largest: float) -> None:
        """Count the weights that equal the largest to three digits."""
        rounded = _three_digits(largest)
        # Just below a power of ten, the digits are ten times as fine.
        half_a_digit = 0.005 * 10 ** floor(log10(rounded * 0.9999))
        lowest = min(largest, rounded - half_a_digit)
        self._ties[head][rounded] += int(((weights >= lowest) & (weights > 0)).sum())

    def _add_overall(self, forbidden: Tensor, queries: Tensor, keys: Tensor, least: float) -> None:
        largest = forbidden.amax(0).flatten()
        weights, places = largest.topk(min(KEPT, len(largest)))
        places = places[weights > least]
        weights = weights[weights > least]
        rows = places // len(keys)
        columns = places % len(keys)
        heads = forbidden[:, rows, columns].argmax(0)
        strongest = zip(queries[rows].tolist(), keys[columns].tolist(), weights.tolist(), heads.tolist(), strict=True)
        cells = [_Cell(query, key, weight, self._layer, head) for query, key, weight, head in strongest]
        by_tokens: dict[tuple[int, int], _Cell] = {}
        for cell in sorted(self._overall + cells, key=lambda cell: -cell.weight):
            by_tokens.setdefault((cell.query, cell.key), cell)
        self._overall = list(by_tokens.values())[:KEPT]

    def of_each_head(self) -> list[list[Any] | None]:
        """Return [query, key, weight] for each head of the present layer; None for one that keeps to its example."""
        return [cell.to_json()[:3] if cell else None for cell in self._by_head]

    def ties_of_each_head(self) -> list[int]:
        """Return how many other cells of each head are as strong as its strongest, to three digits."""
        return [counts[max(counts)] - 1 if counts else 0 for counts in self._ties]

    def overall(self) -> list[list[Any]]:
        """List [query, key, weight, layer, head], strongest first. A pair of tokens stands once, at its strongest."""
        return [cell.to_json() for cell in self._overall]

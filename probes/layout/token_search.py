"""Looking tokens up among many examples, in a time that hardly grows with their number."""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

#: The bytes of a token in a key.
WIDTH = 4
#: The tokens in an anchor.
_ANCHOR = 8
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 62, size=_ANCHOR) * 2 + 1


def as_key(tokens: Sequence[int] | np.ndarray) -> bytes:
    """Return the tokens as bytes, which hash, sort and compare quickly."""
    if isinstance(tokens, np.ndarray):
        return tokens.astype(np.int32, copy=False).tobytes()
    return struct.pack(f"{len(tokens)}i", *tokens)


def tokens_of(key: bytes) -> np.ndarray:
    return np.frombuffer(key, dtype=np.int32)


class Prefixes:
    """Sorted keys, for finding those that some tokens begin with."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        self._keys = sorted(keys)
        self.longest = max(map(len, self._keys), default=0)

    def opening(self, row: bytes) -> Iterator[bytes]:
        """Yield each key that `row` begins with, the longest first."""
        while row:
            place = bisect_right(self._keys, row)
            if not place:
                return
            key = self._keys[place - 1]
            if row.startswith(key):
                yield key
                row = key[:-WIDTH]
            else:
                size = min(len(key), len(row))
                first_difference = int((tokens_of(key[:size]) != tokens_of(row[:size])).argmax())
                row = row[: first_difference * WIDTH]

    def continuing(self, row: bytes) -> bytes | None:
        """Return a key that begins with `row`, if there is one."""
        place = bisect_left(self._keys, row)
        if place < len(self._keys) and self._keys[place].startswith(row):
            return self._keys[place]
        return None


class Anchors:
    """Hashes of a few tokens at a time, counted back from each example's end. They find a piece that begins anywhere.

    `tokens` holds the examples end to end, and each stops at its entry of `ends`.
    """

    def __init__(self, tokens: np.ndarray, ends: np.ndarray) -> None:
        self._tokens = tokens
        lengths = np.diff(ends, prepend=0)
        counts = lengths // _ANCHOR
        numbers = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        places = [np.repeat(ends, counts) - (numbers + 1) * _ANCHOR]
        hashes = [self._hashes_at(places[0], _ANCHOR)]
        for size in range(1, _ANCHOR):  # Many examples end alike, and any one of them will do.
            tails = ends[lengths >= size] - size
            distinct, firsts = np.unique(self._hashes_at(tails, size), return_index=True)
            places.append(tails[firsts])
            hashes.append(distinct)
        order = np.concatenate(hashes).argsort()
        self._hashes = np.concatenate(hashes)[order]
        self._places = np.concatenate(places)[order]

    def _hashes_at(self, places: np.ndarray, size: int) -> np.ndarray:
        hashes = np.zeros(len(places), dtype=np.int64)
        for offset in range(size):
            hashes += (self._tokens[places + offset] + 1) * _MULTIPLIERS[offset]
        return hashes

    def candidates(self, row: np.ndarray) -> np.ndarray:
        """Return places from which `row` may follow an example, to the end of either. No length of piece is missed."""
        if len(row) < 2 * _ANCHOR:
            return np.flatnonzero(self._tokens == row[0])
        opening = row[: 2 * _ANCHOR - 1].astype(np.int64) + 1
        as_tails = (opening[:_ANCHOR] * _MULTIPLIERS).cumsum()[:-1]
        as_anchors = np.lib.stride_tricks.sliding_window_view(opening, _ANCHOR) @ _MULTIPLIERS
        hashes = np.concatenate([as_tails, as_anchors])
        offsets = [0] * len(as_tails) + list(range(_ANCHOR))
        matches = zip(
            self._hashes.searchsorted(hashes), self._hashes.searchsorted(hashes, "right"), offsets, strict=True
        )
        places = np.concatenate([self._places[first:stop] - offset for first, stop, offset in matches])
        return places[places >= 0]

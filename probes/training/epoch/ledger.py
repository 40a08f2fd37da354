"""Counting how often each source example came in an epoch: whole, cut, split, not at all, or again."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ...layout.align import ExampleIndex
from ...layout.token_search import WIDTH, Prefixes, tokens_of
from ..provenance.hints import BoundaryHints


def without_added_tokens(piece: bytes, hints: BoundaryHints) -> Iterator[tuple[int, bytes]]:
    """Yield the piece, and then it without the BOS, EOS or padding that a packer may have added.

    Each comes with the number of tokens that were taken off its start.
    """
    yield 0, piece
    tokens = tokens_of(piece).tolist()
    size = len(tokens)
    bare = size
    while bare and (tokens[bare - 1] in hints.ends or tokens[bare - 1] in hints.pad):
        bare -= 1
    stops = sorted({size, max(size - 1, bare), min(bare + 1, size), bare}, reverse=True)
    starts = [0, 1] if tokens[0] in hints.bos else [0]
    for start in starts:
        for stop in stops:
            if start < stop and stop - start < size:
                yield start, piece[start * WIDTH : stop * WIDTH]


@dataclass
class Ledger:
    """The pieces that an epoch's batches were made of."""

    #: The whole examples, each by the first place at which the source holds it.
    whole: Counter[int] = field(default_factory=Counter)
    #: All other pieces. Only when all are in can it be told whose they are.
    fragments: Counter[bytes] = field(default_factory=Counter)

    @classmethod
    def of(cls, pieces: Counter[bytes], index: ExampleIndex, hints: BoundaryHints) -> "Ledger":
        ledger = cls()
        copies = index.copies
        for piece, count in pieces.items():
            places = copies.get(piece)
            if places is None:
                places = next((copies[key] for _, key in without_added_tokens(piece, hints) if key in copies), None)
            if places is None:
                ledger.fragments[piece] += count
            else:
                ledger.whole[places[0]] += count
        return ledger

    def merge(self, other: "Ledger") -> None:
        self.whole.update(other.whole)
        self.fragments.update(other.fragments)


@dataclass
class Fates:
    """What became of the source examples that did not come once and whole. Each is a key."""

    split: list[bytes] = field(default_factory=list)
    #: With the number of tokens that were kept.
    cut: list[tuple[bytes, int]] = field(default_factory=list)
    lost: list[bytes] = field(default_factory=list)
    #: Once for each time too many.
    repeated: list[bytes] = field(default_factory=list)
    #: The tokens of the pieces that no example accounts for.
    unclaimed_tokens: int = 0


def fates_of(ledger: Ledger, index: ExampleIndex, hints: BoundaryHints) -> Fates:
    """Give each example that did not come whole the fragments that make it up. Blank examples are not counted."""
    special = hints.ends | hints.bos | hints.pad
    missing: list[bytes] = []
    spare = Counter(ledger.fragments)
    for key, places in index.copies.items():
        surplus = ledger.whole[places[0]] - len(places)
        if surplus > 0:
            spare[key] += surplus  # A fragment may happen to equal a short example.
        elif surplus and not special.issuperset(tokens_of(key).tolist()):
            missing += [key] * -surplus
    fates = Fates()
    unfinished = missing
    for strips in (False, True):  # A fragment is taken as it stands, before any is taken without its EOS.
        pool = _Pool(spare, hints, strips=strips)
        waiting = unfinished
        unfinished = []
        for key in waiting:
            (fates.split if pool.take_all_of(key) else unfinished).append(key)
    if +spare:  # Else the parts of a repeat could pass for those of a lost example.
        for key in index.copies:
            while pool.take_all_of(key):
                fates.repeated.append(key)
    for key in unfinished:
        kept = pool.take_part_of(key)
        if kept:
            fates.cut.append((key, kept))
        else:
            fates.lost.append(key)
    for piece, count in (+spare).items():
        if special.issuperset(tokens_of(piece).tolist()):
            continue
        if piece in index.copies:
            fates.repeated += [piece] * count
        else:
            fates.unclaimed_tokens += count * len(piece) // WIDTH
    return fates


class _Pool:
    """Fragments, which examples take out of `spare`. With `strips`, also without what a packer may have added."""

    def __init__(self, spare: Counter[bytes], hints: BoundaryHints, *, strips: bool) -> None:
        self._spare = spare
        self._closers = hints.ends | hints.pad
        #: For each way to read a fragment, the fragments that can be read so.
        self._readings: dict[bytes, list[bytes]] = {}
        for piece in +spare:
            keys = [key for _, key in without_added_tokens(piece, hints)] if strips else [piece]
            for key in keys:
                self._readings.setdefault(key, []).append(piece)
        self._heads = Prefixes(self._readings)
        self._tails = Prefixes(tokens_of(key)[::-1].tobytes() for key in self._readings)

    def _take(self, key: bytes) -> bytes | None:
        piece = next((piece for piece in self._readings[key] if self._spare[piece] > 0), None)
        if piece is not None:
            self._spare[piece] -= 1
        return piece

    def _heads_at(self, example: bytes, start: int) -> Iterator[bytes]:
        return self._heads.opening(example[start : start + self._heads.longest])

    def take_all_of(self, example: bytes) -> bool:
        """Take two or more fragments that make up the whole example, if there are such. A dead end is backed out of."""
        taken: list[tuple[int, bytes]] = []
        untried = [self._heads_at(example, 0)]
        dead_ends = set()
        start = 0
        while start < len(example):
            key = next(untried[-1], None)
            if key is None:
                if not taken:
                    return False
                dead_ends.add(start)
                untried.pop()
                start, given_back = taken.pop()
                self._spare[given_back] += 1
                continue
            piece = None if key == example or start + len(key) in dead_ends else self._take(key)
            if piece is not None:
                taken.append((start, piece))
                start += len(key)
                untried.append(self._heads_at(example, start))
        return True

    def take_part_of(self, example: bytes) -> int:
        """Take the fragments that the example begins with, and those that it ends with. Return their tokens."""
        start = 0
        while start < len(example):
            size = self._take_first(self._heads_at(example, start))
            if not size:
                break
            start += size
        backwards = tokens_of(example[start:])[::-1].tobytes()
        end = 0
        while end < len(backwards):
            tails = self._tails.opening(backwards[end : end + self._tails.longest])
            size = self._take_first(tokens_of(tail)[::-1].tobytes() for tail in tails)
            if not size:
                break
            end += size
        return (start + end) // WIDTH

    def _take_first(self, keys: Iterable[bytes]) -> int:
        """Take the first of these that is left, and return its size. An EOS alone could be any example's."""
        for key in keys:
            if not self._closers.issuperset(tokens_of(key).tolist()) and self._take(key):
                return len(key)
        return 0

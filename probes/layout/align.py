"""Finding known examples in a batch by their tokens, however it was flattened, reordered, cut or padded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from .layout import Layout
from .media.encoder_source import has_decoder
from .modes import Batch

Tokens = tuple[int, ...]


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
    flat = ids.cpu().flatten()
    return [Alignment(tuple(flat[tokens].tolist()), tokens) for tokens in layout.tokens]


def owner_of(placed: Iterable[Alignment], shape: tuple[int, ...]) -> Tensor:
    """[rows, tokens] example numbers, with -1 for padding."""
    owner = torch.full(shape, -1)
    for number, each in enumerate(placed):
        owner.view(-1)[each.tokens] = number
    return owner


def unmasked(batch: Batch, ids: Tensor) -> Tensor:
    """The tokens that a 2D mask does not call padding."""
    mask = batch.get("decoder_attention_mask" if has_decoder(batch) else "attention_mask")
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        return mask.cpu() != 0
    return torch.ones(ids.shape, dtype=torch.bool)


class Tracker:
    """`fillers` are the ids that may stand between examples without belonging to one, such as padding."""

    def __init__(self, examples: Iterable[Tokens], fillers: Iterable[int] = ()) -> None:
        self.examples = sorted(filter(None, dict.fromkeys(examples)), key=len, reverse=True)
        self.fillers = frozenset(fillers)
        self._by_first_token: dict[int, list[Tokens]] = defaultdict(list)
        for example in self.examples:
            self._by_first_token[example[0]].append(example)

    def find(self, ids: Tensor, real: Tensor) -> list[Alignment] | None:
        """The examples that make up the `real` tokens, in reading order. None if these examples do not."""
        for drops_last in (False, True):  # Code that shifts the targets itself feeds no example its last token.
            placed = []
            for number, (row, kept) in enumerate(zip(ids.cpu(), real, strict=True)):
                columns = kept.nonzero()[:, 0]
                pieces = self._tile(tuple(row[columns].tolist()), drops_last)
                if pieces is None:
                    break
                tokens = columns + number * ids.shape[1]
                placed += [Alignment(example, tokens[at : at + size], start) for example, at, size, start in pieces]
            else:
                return placed or None
        return None

    def opens(self, ids: Tensor, real: Tensor) -> bool:
        """Whether some row begins with a whole example."""
        rows = [tuple(row[kept].tolist()) for row, kept in zip(ids.cpu(), real, strict=True)]
        return any(row[: len(example)] == example for row in rows for example in self.examples)

    def _tile(self, row: Tokens, drops_last: bool) -> list[tuple[Tokens, int, int, int]] | None:
        """(example, column, size, start) for each piece of the row. A dead end is backed out of."""
        end = len(row)
        while end and row[end - 1] in self.fillers:
            end -= 1
        if row and not end:  # An example may be EOS alone, as a blank text becomes.
            blanks = (each for each in self._by_first_token.get(row[0], []) if row[: len(each)] == each)
            return [(blank, 0, len(blank), 0) for blank in islice(blanks, 1)]
        path: list[tuple[Tokens, int, int, int]] = []
        choices = [self._choices(row, 0, end, drops_last)]
        dead = set()
        at = 0
        while at < end:
            choice = next(choices[-1], None)
            if choice is None:
                if not path:
                    return None
                dead.add(at)
                choices.pop()
                at = path.pop()[1]
            elif at + choice[1] not in dead:
                path.append((choice[0], at, *choice[1:]))
                at += choice[1]
                choices.append(self._choices(row, at, end, drops_last))
        return [piece for piece in path if piece[0]]

    def _choices(self, row: Tokens, at: int, end: int, drops_last: bool) -> Iterator[tuple[Tokens, int, int]]:
        """(example, size, start) for whatever can begin at this column, the likeliest first."""
        candidates = self._by_first_token.get(row[at], []) if at < end else []
        for example in candidates:
            size = len(example) - drops_last
            if size and row[at : at + size] == example[:size]:
                yield example, size, 0
        for example in candidates:
            if row[at:end] == example[: end - at] and (at == 0 or end == len(row)):
                yield example, end - at, 0  # Cut at the end of the row.
        if at < end and row[at] in self.fillers:
            yield (), 1, 0
        for example in self.examples if at == 0 else ():
            for size in (len(row), end):
                if 1 < size < len(example) and row[:size] == example[-size:]:
                    yield example, size, len(example) - size  # Cut at its start.

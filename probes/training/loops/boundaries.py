"""Where the examples lie in a plain loop's model call: by the source, or else by the call's own marks.

Rows may be cut anywhere from a stream. A packer may add up to three ids that no source example holds. Each is taken to
end the example before it, unless the marks or the rows show that it opens the next.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ...checks.options import Options
from ...codes import finding
from ...errors import InputError, quote_without_data
from ...evidence import Evidence
from ...layout.align import ExampleIndex, RowSplit, split_row, unmasked
from ...layout.boundary_marks import example_starts
from ...layout.masks import BLOCKED
from ...layout.modes import Batch
from ...layout.roles import IGNORED
from ...loss.tap import ids_of
from ...measures import Measures, not_covered
from ...models.model_files import load_tokenizer
from ...results import Result
from ...runtime.distributed.lockstep import from_every_rank
from ..epoch.marks import marks_in
from ..epoch.spans import ExampleSpans
from ..provenance.basis import CLAIMS, SOURCE
from ..provenance.hints import ChatShape, hints_of
from ..provenance.source import given_examples

#: A packer may add this many ids that no example holds: an EOS, a BOS and padding.
_MOST_ADDED = 3
_NEEDS_TOKENIZER = (
    "The source is text, and the run loaded no transformers tokenizer. Name one with --tokenizer NAME or tokenizer=, "
    "or give each example as input_ids."
)
PASS_THE_SOURCE = (
    "Pass the examples before packing as source=, or on the command line as --source FILE: one per row, as "
    "input_ids, or as text with --tokenizer NAME."
)


@dataclass(frozen=True)
class FoundExamples:
    """The examples of one call."""

    spans: ExampleSpans
    #: How they are known, in the words of `basis.py`.
    origin: str
    #: Whether some example is known to be whole, so that rows of one example are no pieces of a stream.
    has_whole_example: bool = False
    #: The ids that no example holds and no tokenizer explains, and which way each was taken.
    guessed: tuple[tuple[int, str], ...] = ()


@dataclass(frozen=True)
class NoExamples:
    """Why a call's examples are not known, and what would settle it."""

    reason: str
    fix: str = PASS_THE_SOURCE


class CallBoundaries:
    """Finds the examples in the calls of one run. `tokenizer` is a loaded one, a name, or None."""

    def __init__(self, source: Any, tokenizer: Any, config: Any) -> None:
        self.tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        self._hints = hints_of(self.tokenizer, config, [])
        self._chats = ChatShape(self.tokenizer)
        self.index = None if source is None else _read(source, self.tokenizer)
        self._closers = self._hints.ends | self._hints.pad
        self._openers = self._hints.bos - self._hints.ends
        #: The token that ends every example, of the source or else of the first packed batch.
        self._own_end: set[int] = set()
        #: The ids that the packer was seen to put between two examples.
        self._separators: set[int] = set()
        self._guessed: dict[int, str] = {}
        self._has_looked = False
        self._saw_packed = False
        if self.index is not None:
            self._own_end = _common(self.index.tokens[self.index.ends - 1])

    @property
    def delimiters(self) -> set[int]:
        """The ids that a model may find the boundaries by, and that a probe must leave in place."""
        return self._closers | self._openers | self._own_end

    def find(self, batch: Batch) -> FoundExamples | NoExamples:
        """Return the examples of a call whose marks and ids are on the host."""
        ids = ids_of(batch)
        real = unmasked(batch, ids).numpy()
        if not real.any():
            return NoExamples("Its mask hides every token.")
        starts = _marked_starts(batch, ids.numpy(), real)
        if self.index is None:
            return self._by_marks(batch, ids.numpy(), real, starts)
        return self._by_source(ids.numpy(), real, starts)

    def _by_source(self, ids: np.ndarray, real: np.ndarray, starts: np.ndarray | None) -> FoundExamples | NoExamples:
        assert self.index is not None
        if not self._has_looked:
            self._has_looked = self._guess_added(ids, real, starts)
        owner = self._aligned(self.index, ids, real, starts)
        if owner is None and self._guess_added(ids, real, starts):
            owner = self._aligned(self.index, ids, real, starts)
        index = self.index
        if owner is None:
            index = self._without_last_tokens
            owner = self._aligned(index, ids, real, starts)
        if owner is None:
            fix = "The source must hold every example, one per row, with exactly the tokens that the loop packs."
            return NoExamples("The model's tokens are not those of the source's examples.", fix)
        spans = ExampleSpans.of(ids, owner)
        has_whole_example = spans.is_packed or (not self._saw_packed and self._has_whole_example(index, spans))
        self._saw_packed |= spans.is_packed
        return FoundExamples(spans, SOURCE, has_whole_example, tuple(self._guessed.items()))

    @cached_property
    def _without_last_tokens(self) -> ExampleIndex:
        """The source as it is fed by a loop that shifts the targets inside each example."""
        assert self.index is not None
        return ExampleIndex.of_flat(np.delete(self.index.tokens, self.index.ends - 1), self.index.lengths - 1)

    @cached_property
    def _vocabulary(self) -> np.ndarray:
        assert self.index is not None
        return np.unique(self.index.tokens)

    def _guess_added(self, ids: np.ndarray, real: np.ndarray, starts: np.ndarray | None) -> bool:
        """Take the few ids that no example holds for a packer's. Return whether they are few enough."""
        is_added = real & ~np.isin(ids, self._vocabulary)
        added = set(ids[is_added].tolist())
        if len(added | self._guessed.keys()) > _MOST_ADDED:
            return False
        follows_another = np.zeros_like(real)
        follows_another[:, 1:] = is_added[:, :-1] & (ids[:, 1:] != ids[:, :-1])
        precedes_text = np.roll(real & ~is_added, -1, axis=1)
        precedes_text[:, -1] = False
        for token in added - self._guessed.keys():
            is_known = token in self._closers | self._openers
            if is_known and not (token in self._hints.bos and token in self._hints.ends):  # GPT-2's is both.
                continue
            places = (ids == token) & precedes_text
            if starts is not None and starts[:, 1:].any() and places[:, 1:].any():
                opens = starts[places].all()
            else:
                opens = (ids[:, 0] == token).all() or follows_another[places].any()
            self._closers.discard(token)
            (self._openers if opens else self._closers).add(token)
            self._guessed[token] = "open the example after it" if opens else "end the example before it"
        return True

    def _aligned(
        self, index: ExampleIndex, ids: np.ndarray, real: np.ndarray, starts: np.ndarray | None
    ) -> np.ndarray | None:
        splits = {}
        for number in np.flatnonzero(real.any(1)):
            row = ids[number, real[number]].tolist()
            split = split_row(index, row, limit=ids.shape[1], closers=self._closers, openers=self._openers)
            if split is None:
                return None
            splits[number] = (row, split)
            last_start = len(row) - split.lengths[-1]
            self._separators.update(row[column] for column in split.added if column < last_start)

        owner = np.full(ids.shape, -1)
        for number, (row, split) in splits.items():
            columns = np.flatnonzero(real[number])
            numbers = np.arange(len(split.lengths)).repeat(split.lengths)
            end = self._end_of_text(row, split, None if starts is None else starts[number, columns])
            owner[number, columns[:end]] = numbers[:end]
            if end == len(row) and row[-1] in self._openers and split.added[-1:] == [end - 1]:
                owner[number, columns[-1]] = len(split.lengths)  # The row is cut just after the next example's BOS.
        return owner

    def _end_of_text(self, row: list[int], split: RowSplit, starts: np.ndarray | None) -> int:
        """Return where a row's padding begins. The first token that was added after its text may be an EOS."""
        added = set(split.added)
        end = len(row)
        while end > 1 and end - 1 in added and row[end - 1] not in self._openers:
            end -= 1
        if end == len(row):
            return end
        is_padding = row[end] in self._hints.pad - self._hints.ends or self._is_closed_by(row[end - 1], row[end])
        is_set_apart = starts is not None and starts[end]
        return end if is_padding or is_set_apart else end + 1

    def _is_closed_by(self, last: int, added: int) -> bool:
        """Return whether an example's `last` token is its EOS. Every text may end in a full stop, and get one added."""
        if last not in self._own_end:
            return False
        return last in self._hints.ends or added not in self._hints.ends | self._separators

    def _has_whole_example(self, index: ExampleIndex, spans: ExampleSpans) -> bool:
        flat = spans.ids.ravel()
        for start, end in zip(spans.starts, spans.ends, strict=True):
            first = start + int(flat[start] in self._openers)
            last = end - int(flat[end - 1] in self._closers)
            pieces = (flat[start:end], flat[first:end], flat[start:last], flat[first:last])
            if any(len(index.places_of(tuple(piece.tolist()), whole=True)) for piece in pieces):
                return True
        return False

    def _by_marks(
        self, batch: Batch, ids: np.ndarray, real: np.ndarray, starts: np.ndarray | None
    ) -> FoundExamples | NoExamples:
        if starts is None:
            return NoExamples("Nothing in the model's call shows where the examples end, or that a row holds just one.")
        spans = ExampleSpans.of(ids, np.where(real, starts.cumsum(1), -1))
        spans = self._without_padding(spans, batch.get("labels"))
        if not self._has_looked and not spans.is_packed:
            return NoExamples(
                "By the call's own positions and mask each row is one example, but it may be several that were joined."
            )
        flat = ids.ravel()
        if not self._has_looked:
            self._has_looked = True
            self._own_end = _common(flat[[end - 1 for end in spans.ends if end % spans.width] or [0]], least=2)
        for start, end in zip(spans.starts, spans.ends, strict=True):
            example = flat[start:end].tolist()
            has_end_inside = not self._own_end.isdisjoint(example[1:-2]) or len(self._hints.cut(example)) > 1
            if has_end_inside and not self._chats.is_one_chat(example):
                return NoExamples(
                    "What the call's own positions and mask give as one example has an EOS or a similar token inside."
                )
        return FoundExamples(spans, CLAIMS)

    def _without_padding(self, spans: ExampleSpans, labels: object) -> ExampleSpans:
        """Leave out the runs at each row's end that hold only one id, and that are padding by it or by their labels."""
        flat = spans.ids.ravel()
        is_trained = np.ones(len(flat), dtype=bool)
        if isinstance(labels, Tensor) and labels.shape == spans.ids.shape:
            is_trained = labels.numpy().ravel() != IGNORED
        owner = spans.owner.copy()
        row_end = None
        for start, end in zip(reversed(spans.starts), reversed(spans.ends), strict=True):
            is_last = end % spans.width == 0 or end == row_end
            if not is_last or start % spans.width == 0 or (flat[start:end] != flat[start]).any():
                continue
            if flat[start] in self._hints.pad or not is_trained[start:end].any():
                owner.ravel()[start:end] = -1
                row_end = start
        return spans if row_end is None else ExampleSpans.of(spans.ids, owner)


def unjudged(found: Sequence[FoundExamples | NoExamples], options: Options) -> Result | None:
    """Return why a step gets no verdict, if its examples are not known or not packed. Every rank must call this."""
    own = next((one for one in found if isinstance(one, NoExamples)), None)
    can_tell = any(isinstance(one, FoundExamples) and (one.spans.is_packed or one.has_whole_example) for one in found)
    unknowns, can_tells = zip(*from_every_rank((own, can_tell)), strict=True)
    unknown = next(filter(None, unknowns), None)
    if unknown is not None:
        return Result("train", "inconclusive", [finding("boundaries-unknown", unknown.reason, fix=unknown.fix)])
    if any(can_tells) or options.known_unpacked:
        return None
    message = "No row of the first step holds two examples, so nothing could have leaked."
    fix = "Check on examples that are short enough to share a row. The guard probes the first step that has such a row."
    return Result("train", "inconclusive", [finding("one-example", message, fix=fix)], Measures(coverage=[]))


def weigh_boundaries(found: Sequence[FoundExamples | NoExamples]) -> list[Evidence]:
    """Return what the boundaries of a step rest on."""
    known = [one for one in found if isinstance(one, FoundExamples)]
    is_packed = any(one.spans.is_packed for one in known)
    findings = [] if is_packed else [finding("not-packed", "Each row is one example.")]
    for token, way in dict(guess for one in known for guess in one.guessed).items():
        message = f"No source example holds the token {token}, so it was taken to {way}."
        fix = "If that is wrong, put it into the source's token lists."
        findings.append(finding("boundaries-trusted", message, fix=fix, severity="info"))
    of_rows = Evidence.from_findings("boundaries", findings, measures=Measures(packed=is_packed))
    return [weigh_origins(sorted({one.origin for one in known})), of_rows]


def weigh_origins(origins: list[str]) -> Evidence:
    """Record where the boundaries come from, and name any that were taken on trust."""
    measures = Measures(boundaries=origins)
    if CLAIMS not in origins:
        return Evidence.from_findings("boundaries", measures=measures)
    message = f"The boundaries come from {CLAIMS}, not from separate source examples."
    trusted = finding("boundaries-trusted", message, fix=PASS_THE_SOURCE)
    gap = not_covered("the true boundaries", "The batch's own positions and mask were taken on trust.")
    return Evidence.from_findings("boundaries", [trusted], measures=measures, coverage=[gap])


def _read(source: Any, tokenizer: Any) -> ExampleIndex:
    def unprepared(rows: Any) -> None:
        if tokenizer is None and "input_ids" not in rows[0]:
            raise InputError(_NEEDS_TOKENIZER)

    try:
        index = given_examples(source, tokenizer, unprepared).index
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"The source cannot be read as token lists or texts. {quote_without_data(error)}") from error
    if not len(index):
        raise InputError("The source holds no tokens.")
    return index


def _common(tokens: np.ndarray, least: int = 1) -> set[int]:
    """Return the id that all of these are, if there are at `least` so many."""
    counts = Counter(tokens.tolist())
    return set(counts) if len(counts) == 1 and len(tokens) >= least else set()


def _marked_starts(batch: Batch, ids: np.ndarray, real: np.ndarray) -> np.ndarray | None:
    """Return True where the call's own marks start an example. None if it has no marks."""
    positions = []
    offsets = []
    numbers = []
    for role, value in marks_in(batch, ExampleSpans.of(ids, np.zeros_like(ids))):
        if role == "positions":
            positions.append(value.double().numpy())
        elif role == "offsets":
            offsets.append(np.array(value))
        elif role == "lengths":
            offsets.append(np.cumsum([0, *value]))
        elif role == "segments":
            numbers.append(value)
        elif role == "square-mask":
            numbers.append(_numbers_by_mask(value, ids.shape))
    if not (positions or offsets or numbers):
        return None
    return example_starts(real, positions=positions, offsets=offsets, numbers=numbers)


def _numbers_by_mask(mask: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """Number the examples by where a token may not read the one before it, as it may itself."""
    rows, width = shape
    mask = mask.reshape(rows if mask.ndim > 2 and len(mask) % rows == 0 else 1, -1, width, width)[:, 0]
    own = mask.diagonal(0, 1, 2)[:, :1]
    before = mask.diagonal(-1, 1, 2)
    is_start = before < BLOCKED if mask.is_floating_point() else before != own
    return np.broadcast_to(np.pad(is_start.numpy().cumsum(1), ((0, 0), (1, 0))), shape)

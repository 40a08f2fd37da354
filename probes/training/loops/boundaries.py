"""Where the examples lie in a plain loop's model call: by the source, or else by the call's own marks.

Rows may be cut anywhere from a stream.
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
from ...layout.align import ExampleIndex, unmasked
from ...layout.boundary_marks import example_starts
from ...layout.masks import BLOCKED
from ...layout.modes import Batch
from ...layout.roles import IGNORED
from ...layout.token_search import as_key
from ...loss.tap import ids_of
from ...measures import Measures, not_covered
from ...models.model_files import load_tokenizer
from ...results import Result
from ...runtime.distributed.lockstep import from_every_rank
from ..epoch.marks import marks_in
from ..epoch.spans import ExampleSpans
from ..provenance.basis import CLAIMS, SOURCE
from ..provenance.hints import ChatShape, hints_of
from ..provenance.source import SourceExamples, given_examples
from .added_tokens import AddedTokens
from .targets import SourceLabels, whole_example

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
    #: Which tokens the source trains, if it says.
    labels: SourceLabels | None = None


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
        self._source = None if source is None else _read(source, self.tokenizer)
        self.index = None if self._source is None else self._source.index
        #: The token that ends every example, of the source or else of the first packed batch.
        self._own_end = set() if self.index is None else _common(self.index.tokens[self.index.ends - 1])
        self.added = AddedTokens(self._hints, self._own_end)
        self._has_looked = False
        self._saw_packed = False

    @property
    def delimiters(self) -> set[int]:
        """The ids that a model may find the boundaries by, and that a probe must leave in place."""
        return self.added.closers | self.added.openers | self._own_end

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
        owner = self.added.owners(self.index, ids, real, starts)
        if owner is None and self._guess_added(ids, real, starts):
            owner = self.added.owners(self.index, ids, real, starts)
        index = self.index
        if owner is None:
            index = self._without_last_tokens
            owner = self.added.owners(index, ids, real, starts)
        if owner is None:
            fix = "The source must hold every example, one per row, with exactly the tokens that the loop packs."
            return NoExamples("The model's tokens are not those of the source's examples.", fix)
        spans = ExampleSpans.of(ids, owner)
        added = self.added.closers | self.added.openers
        is_unknown = not spans.is_packed and not self._saw_packed
        pieces = (ids.ravel()[start:end] for start, end in zip(spans.starts, spans.ends, strict=True))
        has_whole_example = spans.is_packed or (is_unknown and any(whole_example(index, one, added) for one in pieces))
        self._saw_packed |= spans.is_packed
        labels = None
        if self._predicts is not None:
            labels = SourceLabels(index, self._predicts if index is self.index else self._predicts_but_last, added)
        guessed = tuple(self.added.guessed.items())
        return FoundExamples(spans, SOURCE, has_whole_example, guessed, labels)

    def after_each_row(self, spans: ExampleSpans) -> dict[int, set[int]]:
        """Return the ids with which each row's last example may go on, for the rows where that is known."""
        following: dict[int, set[int]] = {row: set() for row in np.flatnonzero(spans.owner[:, -1] < 0).tolist()}
        for start, end in zip(spans.starts, spans.ends, strict=True):
            ids = None if end % spans.width else self._after(spans.ids.ravel()[start:end].tolist())
            if ids is not None:
                following[start // spans.width] = ids
        return following

    def _after(self, piece: list[int]) -> set[int] | None:
        closers = self.added.closers
        text = piece[1:] if piece[0] in self.added.openers else piece
        if self.index is not None and text:
            places = self.index.places_of(tuple(text), whole=False)
            if len(places):
                goes_on = places[self.index.room_at(places) > len(text)]
                return closers | set(self.index.tokens[goes_on + len(text)].tolist())
        return set() if piece[-1] in closers | self._hints.ends else None

    @cached_property
    def _without_last_tokens(self) -> ExampleIndex:
        """The source as it is fed by a loop that shifts the targets inside each example."""
        assert self.index is not None
        return ExampleIndex.of_flat(np.delete(self.index.tokens, self.index.ends - 1), self.index.lengths - 1)

    @cached_property
    def _predicts(self) -> np.ndarray | None:
        """For each token of the source, whether it is trained to predict the next. None if the source does not say."""
        source = self._source
        if source is None or source.trained is None:
            return None
        number = int(source.index.example_at(np.array(source.trained.argmax())))  # The first that is trained at all.
        tokens = source.index.tokens[source.index.starts[number] : source.index.ends[number]]
        labels = np.array(source.columns_at(tuple(tokens.tolist()))[0].get("labels", tokens))
        if ((labels == IGNORED) | (labels == tokens)).all():
            return np.roll(source.trained, -1)
        are_shifted = ((labels[:-1] == IGNORED) | (labels[:-1] == tokens[1:])).all()
        return source.trained if are_shifted else None

    @cached_property
    def _predicts_but_last(self) -> np.ndarray:
        assert self.index is not None and self._predicts is not None
        return np.delete(self._predicts, self.index.ends - 1)

    @cached_property
    def _vocabulary(self) -> np.ndarray:
        assert self.index is not None
        return np.unique(self.index.tokens)

    def _guess_added(self, ids: np.ndarray, real: np.ndarray, starts: np.ndarray | None) -> bool:
        is_added = real & ~np.isin(ids, self._vocabulary)
        return self.added.guess(ids, is_added, real, starts, has_no_bos=self._begins_with_text(ids, real))

    def _begins_with_text(self, ids: np.ndarray, real: np.ndarray) -> bool:
        """Return whether every row begins with an example, or the first as the source does. One may do so by chance."""
        index = self.index
        assert index is not None
        rows = [as_key(row[kept]) for row, kept in zip(ids, real, strict=True) if kept.any()]
        prefixes, _ = index.pieces(ids.shape[1])
        is_the_sources_start = rows[0].startswith(as_key(index.tokens[: index.lengths[0]]))
        return is_the_sources_start or all(next(prefixes.opening(row), None) for row in rows)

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
        """Leave out the runs of one id at either end of a row that are padding, by that id or by their labels."""
        is_trained = np.ones(spans.ids.shape, dtype=bool)
        if isinstance(labels, Tensor) and labels.shape == spans.ids.shape:
            is_trained = labels.numpy() != IGNORED
        owner = spans.owner.copy()
        for ids, trained, own in zip(spans.ids, is_trained, owner, strict=True):
            for run in self._fillers_at_the_edges(ids, own):
                if len(run) and (ids[run[0]] in self._hints.pad or not trained[run].any()):
                    own[run] = -1
        return spans if np.array_equal(owner, spans.owner) else ExampleSpans.of(spans.ids, owner)

    def _fillers_at_the_edges(self, ids: np.ndarray, owner: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the columns before a row's text that hold one id, and those after it."""
        real = np.flatnonzero(owner >= 0)
        if not len(real) or (ids[real] == ids[real[0]]).all():
            return ()
        first = real[ids[real] != ids[real[0]]][0]
        last = real[ids[real] != ids[real[-1]]][-1]
        before = real[(real < first) & (owner[real] != owner[first])]
        after = real[real > last]
        is_joined = owner[after] == owner[last]
        if ids[real[-1]] in self._hints.pad | self._hints.ends:  # Positions may run on into it, past the example's EOS.
            is_joined[1:] = False
        return before if len(before) > 1 else before[:0], after[~is_joined]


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


def _read(source: Any, tokenizer: Any) -> SourceExamples:
    def unprepared(rows: Any) -> None:
        if tokenizer is None and "input_ids" not in rows[0]:
            raise InputError(_NEEDS_TOKENIZER)

    try:
        examples = given_examples(source, tokenizer, unprepared)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"The source cannot be read as token lists or texts. {quote_without_data(error)}") from error
    if not len(examples.index):
        raise InputError("The source holds no tokens.")
    return examples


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

"""The true layout of a trainer's batch: where each dataset row went, and where its examples end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import CannotProbe
from ...layout.layout import Layout
from ...layout.roles import IGNORED
from .blanks import is_blank_example, packer_edges, with_blank_examples
from .chats import ChatShape
from .examples import Examples
from .marks import BoundaryHints
from .padding import has_square_mask, listed, marked_span, padding_of, unpadded_span, with_added_tokens, with_openers
from .rows import answered

SOURCE = "the source examples"
ROWS = "the dataset's rows, each taken as one example"
TURNS = "the dataset's rows, each taken as one chat since its first turn has no label"
PACKER = "the lengths that the packer wrote into the dataset"
EOS = "the EOS tokens"
CLAIMS = "the batch's own positions and mask"


@dataclass
class Boundaries:
    """Recovers layouts for one phase, and keeps track of what it had to trust."""

    examples: Examples | None
    #: Whether the trainer's settings say that it packs this phase.
    packs: bool
    limit: int | None
    marks: BoundaryHints
    chats: ChatShape
    #: False only for a model that is known to look both ways.
    causal: bool
    trusted: set[str] = field(default_factory=set)
    #: Set when a row may hold several examples, and nothing tells where they end.
    ambiguous: bool = False
    #: The dataset's key in `source=`, and whether the caller gave a source for it.
    name: str = "train"
    source_given: bool = False
    #: Set when the caller gave a source that the rows are not made of.
    source_failed: bool = False
    #: Whether the collator may set a blank example apart. Otherwise it makes no difference whose its tokens are.
    batches_are_marked: bool = True
    #: The columns that say which tokens are trained, of those that the trainer would hand its collator.
    supervision: Sequence[str] = ()

    def aside(self) -> "Boundaries":
        """A copy, for batches whose doubts do not bear on the verdict."""
        return replace(self, trusted=set())

    def owner(self, batch: Mapping[str, Any], features: list[Any]) -> Tensor:
        """[rows, tokens] example numbers, with -1 for padding."""
        if not isinstance(batch.get("input_ids"), Tensor):
            raise CannotProbe("The model is not given input_ids. Use probes.capture, and pass the lengths.")
        ids = batch["input_ids"].cpu()
        rows = [listed(f["input_ids"]) if isinstance(f, Mapping) and "input_ids" in f else [] for f in features]
        placed = places_of(rows, ids) if rows and all(rows) else None
        if placed is None:
            return self._claimed(batch, ids, len(features))
        owner = torch.full((ids.numel(),), -1)
        count = 0
        for feature, row, (start, size) in zip(features, rows, placed, strict=True):
            numbers = self._numbered(feature, row)
            if not has_square_mask(batch, ids.shape[1]):
                numbers = _with_unmarked_padding(numbers, marked_span(feature, self.marks.pad))
            owner[start : start + size] = torch.where(numbers < 0, -1, numbers + count)[:size]
            count += int(numbers.max()) + 1
        return with_added_tokens(owner.view(ids.shape), batch, ids, self.marks.eos, self.marks.pad)

    def layout_of(self, feature: Mapping[str, Any]) -> Layout:
        """The examples in one row of the dataset."""
        return Layout(self._numbered(feature, listed(feature["input_ids"]))[None])

    def in_source(self, row: list[int], *, is_marked: bool = False) -> list[int] | None:
        """The lengths of the source examples that make up `row`. If it `is_marked`, its packer settles blank ones."""
        if self.examples is None:
            return None
        marks = self.marks
        if self.examples.has_blanks and row and is_blank_example(row, marks):
            return [len(row)]
        closers = marks.ends | marks.pad
        doubts = self.batches_are_marked and not is_marked
        return self.examples.split(row, self.limit, closers=closers, openers=marks.bos, doubts_blanks=doubts)

    def knows(self, feature: Any) -> bool:
        """Whether this row of the dataset is made of the source examples."""
        if isinstance(feature, Mapping) and "input_ids" in feature:
            row = listed(feature["input_ids"])
            if not row or set(listed(feature.get("attention_mask"))) == {0}:
                return self.examples is not None and self.examples.has_blanks
            start, end = unpadded_span(feature, self.marks.pad, self.marks.eos)
            return bool(self.in_source(row[start:end], is_marked=bool(packer_edges(feature))))
        return any(self.in_source(list(example)) for example, _ in answered(feature))

    def _numbered(self, feature: Mapping[str, Any], row: list[int]) -> Tensor:
        start, end = unpadded_span(feature, self.marks.pad, self.marks.eos)
        lengths = torch.tensor(self._examples_in(feature, row[start:end]))
        numbers = torch.full((len(row),), -1)
        numbers[start:end] = torch.arange(len(lengths)).repeat_interleave(lengths)[: end - start]
        positions = torch.tensor([listed(feature.get("position_ids"))])
        numbers = with_openers(numbers[None], positions, torch.tensor([row]), self.marks.eos)[0]
        return with_blank_examples(numbers, feature, self.marks, self.examples)

    def _examples_in(self, feature: Mapping[str, Any], row: list[int]) -> list[int]:
        positions = listed(feature.get("position_ids"))[: len(row)]
        restarts = [index for index in range(1, len(positions)) if positions[index] <= positions[index - 1]]
        kind = "tokens"
        if self.examples is not None and (lengths := self.in_source(row, is_marked=bool(packer_edges(feature)))):
            origin = SOURCE
            kind = self.examples.kind
            if kind == "examples":
                return self._trust(SOURCE, lengths)
        elif "seq_lengths" in feature:
            origin = PACKER
            lengths = listed(feature["seq_lengths"])
        elif self.packs and not restarts:
            return self._trust(EOS, self.marks.cut(row))
        else:
            origin = ROWS
            lengths = [len(row)]
        if restarts and len(lengths) == 1:
            origin = PACKER
            lengths = np.diff([0, *restarts, len(row)]).tolist()

        # What came as one example may have been joined from several before the trainer saw it.
        pieces = [piece.tolist() for piece in np.split(row, np.cumsum(lengths)[:-1])]
        several = [piece for piece in pieces if len(self.marks.cut(piece)) > 1]
        chats = [self.chats.is_one_chat(piece) for piece in several]
        if several and not chats[0] and len(pieces) == 1 and self._has_untrained_turns(feature, row):
            return self._trust(TURNS, lengths)
        if self.marks.chunked and not self.packs and len(pieces) == 1:
            if several and not chats[0]:
                return self._trust(EOS, self.marks.cut(row))
            self.ambiguous |= bool(several) or (kind == "tokens" and not self.marks.opened)
        self.ambiguous |= self.causal and not all(chats)  # An encoder's pair of texts has EOS between them.
        return self._trust(origin, lengths)

    def _has_untrained_turns(self, feature: Mapping[str, Any], row: list[int]) -> bool:
        """A stretch up to EOS with no label is no example by itself. It is a turn, and the row opens with one."""
        labels = listed(feature.get("labels"))
        marks = self.marks
        if len(labels) != len(row) or row[-1] not in marks.eos or row.count(row[0]) > 1 and row[0] in marks.bos:
            return False
        first, *later = np.split(np.array(labels) != IGNORED, np.cumsum(self.marks.cut(row))[:-1])
        return not first.any() and bool(later[-1].any())

    def _trust(self, what: str, lengths: list[int]) -> list[int]:
        self.trusted.add(what)
        return lengths

    def _claimed(self, batch: Mapping[str, Any], ids: Tensor, expected: int) -> Tensor:
        """The dataset's rows are not in the batch token for token, so only their number can be checked."""
        real = ~padding_of(batch, ids, self.marks.pad)
        positions = batch.get("position_ids")
        known = self._by_source(ids, real)
        if known is not None:
            return with_openers(known, positions, ids, self.marks.eos)
        starts = torch.zeros_like(real)
        if isinstance(positions, Tensor) and positions.shape == ids.shape:
            starts[:, 1:] = positions.cpu().diff() <= 0
            self.trusted.add(CLAIMS)
        if not (starts & real).any() and (self.packs or expected > len(ids)):
            starts[:, 1:] = torch.isin(ids[:, :-1], torch.tensor(sorted(self.marks.ends), dtype=ids.dtype))
            self.trusted.add(EOS)
        self.trusted.add(CLAIMS)
        found = int((starts & real).sum()) + len(ids)
        self.ambiguous |= not self.packs and (bool(found % expected) if expected else found == len(ids))
        owner = starts.cumsum(1).masked_fill(~real, -1)
        self.ambiguous |= self._may_be_joined(batch, ids, owner)
        return owner

    def _may_be_joined(self, batch: Mapping[str, Any], ids: Tensor, owner: Tensor) -> bool:
        """Whether what the batch calls one example has the marks of several."""
        if self.marks.chunked and not self.marks.opened and not self.packs:
            return True
        labels: Any = batch.get("labels")
        has_labels = isinstance(labels, Tensor) and labels.shape == ids.shape
        for tokens in Layout.parse(owner, owner.shape).tokens if self.causal else ():
            piece = ids.flatten()[tokens].tolist()
            feature = {"labels": labels.cpu().flatten()[tokens]} if has_labels else {}
            is_one = len(self.marks.cut(piece)) == 1 or self.chats.is_one_chat(piece)
            if not is_one and not self._has_untrained_turns(feature, piece):
                return True
        return False

    def _by_source(self, ids: Tensor, real: Tensor) -> Tensor | None:
        rows = [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
        if not all(self.in_source(row) for row in rows):
            return None
        owner = torch.full(ids.shape, -1)
        for numbers, kept, row in zip(owner, real, rows, strict=True):
            lengths = torch.tensor(self._examples_in({}, row))
            numbers[kept] = torch.arange(len(lengths)).repeat_interleave(lengths)
        return owner


def _with_unmarked_padding(numbers: Tensor, marked: tuple[int, int]) -> Tensor:
    """Padding that nothing marks is seen and trained as it is unpacked, so it goes with the example before it."""
    numbers[slice(*marked)] = numbers[slice(*marked)].cummax(0).values
    return numbers


def places_of(rows: list[list[int]], ids: Tensor) -> list[tuple[int, int]] | None:
    """(start, size) of each dataset row in the flattened batch. A collator may reorder them, or cut them."""
    width = ids.shape[1]
    free = ids.numpy().astype(np.int64).reshape(-1)
    placed: dict[int, tuple[int, int]] = {}
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        row = np.array(rows[index])
        starts = np.flatnonzero(free == row[0])
        size = 1
        while size < len(row):
            inside = starts[starts % width + size < width]
            longer = inside[free[inside + size] == row[size]]
            if not len(longer):
                starts = starts[starts % width + size == width]
                break
            starts = longer
            size = size + 1
        if not len(starts):
            return None
        placed[index] = (int(starts[0]), size)
        free[starts[0] : starts[0] + size] = -1
    return [placed[index] for index in range(len(rows))]

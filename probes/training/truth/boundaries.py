"""The true layout of a trainer's batch: where each dataset row went, and where its examples end."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import CannotProbe
from ...packing.layout import Layout
from ...packing.roles import IGNORED
from .chats import ChatShape
from .sources import Examples

SOURCE, ROWS = "the source examples", "the dataset's rows, each taken as one example"
TURNS = "the dataset's rows, each taken as one chat since its first turn has no label"
PACKER, EOS, CLAIMS = (
    "the lengths that the packer wrote into the dataset",
    "the EOS tokens",
    "the batch's own positions and mask",
)


@dataclass
class Boundaries:
    """Recovers layouts for one phase, and keeps track of what it had to trust."""

    examples: Examples | None
    #: Whether the trainer's settings say that it packs this phase.
    packs: bool
    limit: int | None
    eos: set[int]
    pad: set[int]
    bos: set[int]
    chats: ChatShape
    causal: bool
    #: Whether all rows of the dataset have one length and end anywhere, as chunks of a long stream do.
    chunked: bool
    trusted: set[str] = field(default_factory=set)
    #: Set when a row holds several EOS tokens, and nothing tells turns from examples.
    ambiguous: bool = False

    def aside(self) -> "Boundaries":
        """A copy, for batches whose doubts do not bear on the verdict."""
        return replace(self, trusted=set())

    def owner(self, batch: Mapping[str, Any], features: list[Any]) -> Tensor:
        """[rows, tokens] example numbers, with -1 for padding."""
        if not isinstance(batch.get("input_ids"), Tensor):
            raise CannotProbe("The model is not given input_ids. Use probes.capture, and pass the lengths.")
        ids = batch["input_ids"].cpu()
        rows = [_listed(f["input_ids"]) if isinstance(f, Mapping) and "input_ids" in f else [] for f in features]
        placed = _place(rows, ids) if rows and all(rows) else None
        if placed is None:
            return self._claimed(batch, ids, len(features))
        owner, count = torch.full((ids.numel(),), -1), 0
        for feature, row, (start, size) in zip(features, rows, placed, strict=True):
            lengths = torch.tensor(self._lengths(feature, row))
            pieces = (torch.arange(len(lengths)) + count).repeat_interleave(lengths)[:size]
            owner[start : start + len(pieces)] = pieces
            count += len(lengths)
        return with_added_tokens(owner.view(ids.shape), batch, ids, self.eos, self.pad)

    def layout_of(self, feature: Mapping[str, Any]) -> Layout:
        """The examples in one row of the dataset."""
        row, (start, end) = _listed(feature["input_ids"]), unpadded_span(feature, self.pad)
        lengths, owner = torch.tensor(self._examples_in(feature, row[start:end])), torch.full((1, len(row)), -1)
        owner[0, start:end] = torch.arange(len(lengths)).repeat_interleave(lengths)[: end - start]
        return Layout(owner)

    def _lengths(self, feature: Mapping[str, Any], row: list[int]) -> list[int]:
        """The lengths of the examples in `row`. Its padding goes with the example next to it, until masked."""
        start, end = unpadded_span(feature, self.pad)
        lengths = self._examples_in(feature, row[start:end])
        lengths[0] += start
        lengths[-1] += len(row) - end
        return lengths

    def _examples_in(self, feature: Mapping[str, Any], row: list[int]) -> list[int]:
        positions = _listed(feature.get("position_ids", []))[: len(row)]
        restarts = [index for index in range(1, len(positions)) if positions[index] <= positions[index - 1]]
        if self.examples is not None and (lengths := self.examples.split(row, self.limit)):
            if self.examples.sure:
                return self._trust(SOURCE, lengths)
            origin = SOURCE
        elif "seq_lengths" in feature:
            origin, lengths = PACKER, _listed(feature["seq_lengths"])
        elif self.packs:
            return self._trust(EOS, self._cut_at_eos(row))
        else:
            origin, lengths = ROWS, [len(row)]
        if restarts and len(lengths) == 1:
            origin, lengths = PACKER, np.diff([0, *restarts, len(row)]).tolist()

        # What came as one example may have been joined from several before the trainer saw it.
        pieces = [piece.tolist() for piece in np.split(row, np.cumsum(lengths)[:-1])]
        several = [piece for piece in pieces if len(self._cut_at_eos(piece)) > 1]
        chats = [self.chats.is_one_chat(piece) for piece in several]
        if several and not chats[0] and len(pieces) == 1 and self._has_untrained_turns(feature, row):
            return self._trust(TURNS, lengths)
        if several and self.chunked and not self.packs and len(pieces) == 1:
            if not chats[0]:
                return self._trust(EOS, self._cut_at_eos(row))
            self.ambiguous = True
        self.ambiguous |= self.causal and not all(chats)  # An encoder's pair of texts has EOS between them.
        return self._trust(origin, lengths)

    def _has_untrained_turns(self, feature: Mapping[str, Any], row: list[int]) -> bool:
        """A stretch up to EOS with no label is no example by itself. It is a turn, and the row opens with one."""
        labels = _listed(feature.get("labels", []))
        if len(labels) != len(row) or row[-1] not in self.eos or row.count(row[0]) > 1 and row[0] in self.bos:
            return False
        first, *later = np.split(np.array(labels) != IGNORED, np.cumsum(self._cut_at_eos(row))[:-1])
        return not first.any() and bool(later[-1].any())

    def _cut_at_eos(self, row: list[int]) -> list[int]:
        ends = [i + 1 for i in range(1, len(row) - 2) if row[i] in self.eos and row[i + 1] not in self.eos | self.pad]
        return np.diff([0, *ends, len(row)]).tolist()

    def _trust(self, what: str, lengths: list[int]) -> list[int]:
        self.trusted.add(what)
        return lengths

    def _claimed(self, batch: Mapping[str, Any], ids: Tensor, expected: int) -> Tensor:
        """The dataset's rows are not in the batch token for token, so only their number can be checked."""
        real, positions = ~padding_of(batch, ids, self.pad), batch.get("position_ids")
        starts = torch.zeros_like(real)
        if isinstance(positions, Tensor) and positions.shape == ids.shape:
            starts[:, 1:] = positions.cpu().diff() <= 0
            self.trusted.add(CLAIMS)
        if not (starts & real).any() and (self.packs or expected > len(ids)):
            starts[:, 1:] = torch.isin(ids[:, :-1], torch.tensor(sorted(self.eos), dtype=ids.dtype))
            self.trusted.add(EOS)
        self.trusted.add(CLAIMS)
        found = int((starts & real).sum()) + len(ids)
        self.ambiguous |= not self.packs and (bool(found % expected) if expected else found == len(ids))
        return starts.cumsum(1).masked_fill(~real, -1)


def padding_of(batch: Mapping[str, Any], ids: Tensor, pad: set[int]) -> Tensor:
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if isinstance(mask, Tensor) and mask.shape == ids.shape and not mask.all():
        return mask.cpu() == 0
    padding = torch.isin(ids, torch.tensor(sorted(pad), dtype=ids.dtype))
    if isinstance(labels, Tensor) and labels.shape == ids.shape:
        padding = labels.cpu() == IGNORED
    return padding.flip(1).cumprod(1).flip(1).bool()


def with_added_tokens(owner: Tensor, batch: Mapping[str, Any], ids: Tensor, eos: set[int], pad: set[int]) -> Tensor:
    """A collator may add tokens: EOS goes with the example before, anything else with the one after."""
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        owner[mask.cpu() == 0] = -1
    for row, column in ((owner < 0) & ~padding_of(batch, ids, pad)).nonzero().tolist():
        before, after = owner[row, :column], owner[row, column:]
        before, after = before[before >= 0], after[after >= 0]
        token = int(ids[row, column])
        if token in pad and token not in eos:
            continue
        if len(before) and (token in eos or not len(after)):
            owner[row, column] = before[-1]
        elif len(after):
            owner[row, column] = after[0]
    return owner


def unpadded_span(feature: Mapping[str, Any], pad: set[int]) -> tuple[int, int]:
    """Where the real tokens lie in a dataset row that was padded before it reached the collator."""
    row = _listed(feature["input_ids"])
    kept = _listed(feature.get("attention_mask", []))
    if len(kept) != len(row):
        kept = [token not in pad or index == 0 or row[index - 1] not in pad for index, token in enumerate(row)]
    real = np.flatnonzero(kept)
    return (int(real[0]), int(real[-1]) + 1) if len(real) else (0, len(row))


def _listed(values: Any) -> list[int]:
    return torch.as_tensor(values).flatten().tolist()


def _place(rows: list[list[int]], ids: Tensor) -> list[tuple[int, int]] | None:
    """(start, size) of each dataset row in the flattened batch. A collator may reorder them, or cut them."""
    width, free = ids.shape[1], ids.numpy().astype(np.int64).reshape(-1)
    placed: dict[int, tuple[int, int]] = {}
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        row = np.array(rows[index])
        starts, size = np.flatnonzero(free == row[0]), 1
        while size < len(row):
            inside = starts[starts % width + size < width]
            longer = inside[free[inside + size] == row[size]]
            if not len(longer):
                starts = starts[starts % width + size == width]
                break
            starts, size = longer, size + 1
        if not len(starts):
            return None
        placed[index] = (int(starts[0]), size)
        free[starts[0] : starts[0] + size] = -1
    return [placed[index] for index in range(len(rows))]

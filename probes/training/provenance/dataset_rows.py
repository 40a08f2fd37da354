"""The examples in one row of the dataset: from the source, or else from a short list of fallbacks."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np
import torch

from ...layout.align import split_row
from ...layout.boundary_marks import example_starts
from ...layout.roles import IGNORED
from .basis import EOS, PACKER, ROWS, SOURCE, TURNS, Basis
from .blanks import is_blank_example, is_spare, with_blank_examples
from .columns import DatasetRow, answers_in, flat_list
from .facts import DatasetFacts
from .hints import BoundaryHints
from .padding import unpadded_span, with_openers


def row_owner(row: DatasetRow, facts: DatasetFacts, first: int = 0) -> tuple[np.ndarray, Basis]:
    """Return the example number of each of the row's tokens, counted from `first`, with -1 for padding."""
    hints = facts.hints
    ids = flat_list(row["input_ids"])
    span = unpadded_span(row, hints.pad, hints.eos)
    if span.stop == len(ids) - 1 and ids[-1] not in hints.pad and lengths_in_source(ids[span.start :], facts):
        span = slice(span.start, len(ids))  # It is no padding, but the start of an example that is cut.
    lengths, basis = example_lengths(row, span, facts)
    owner = np.arange(first, first + len(lengths)).repeat(lengths)
    if not len(owner) == len(ids) == span.stop - span.start:
        unpadded = owner[: span.stop - span.start]
        owner = np.full(len(ids), -1)
        owner[span] = unpadded
    if ids[0] in hints.eos:
        positions = torch.tensor([flat_list(row.get("position_ids"))])
        owner = with_openers(torch.from_numpy(owner)[None], positions, torch.tensor([ids]), hints.eos)[0].numpy()
    return with_blank_examples(owner, row, _packer_edges(row), facts), basis


def owner_from_lengths(lengths: list[int]) -> np.ndarray:
    return np.arange(len(lengths)).repeat(lengths)


def example_lengths(row: DatasetRow, span: slice, facts: DatasetFacts) -> tuple[list[int], Basis]:
    """Return the lengths of the examples in the row's unpadded `span`, from the first of these that can tell.

    1. The source.
    2. The packer's `seq_lengths`, or its positions.
    3. The EOS tokens, if the settings say that the phase is packed.
    4. The row, as one example.
    """
    ids = flat_list(row["input_ids"])[span]
    in_source = lengths_in_source(ids, facts, is_marked=bool(_packer_edges(row)))
    kind = facts.source.kind if in_source and facts.source is not None else "tokens"
    if in_source and kind == "examples":
        return in_source, Basis.of(SOURCE)
    by_positions = _lengths_by_positions(row, span)
    if in_source:
        origin = SOURCE
        lengths = in_source
    elif "seq_lengths" in row:
        origin = PACKER
        lengths = flat_list(row["seq_lengths"])
    elif facts.packs and len(by_positions) == 1:
        return facts.hints.cut(ids), Basis.of(EOS)
    else:
        origin = ROWS
        lengths = [len(ids)]
    if len(lengths) == 1 and len(by_positions) > 1:
        origin = PACKER
        lengths = by_positions

    # What came as one example may have been joined from several before the trainer saw it.
    hints = facts.hints
    edges = [0, *accumulate(lengths[:-1]), len(ids)]
    pieces = [ids[start:end] for start, end in pairwise(edges)]
    suspects = [piece for piece in pieces if len(hints.cut(piece)) > 1]
    looks_joined = not all(map(facts.chats.is_one_chat, suspects))
    is_chunk = hints.chunked and not facts.packs and len(pieces) == 1
    if looks_joined and len(pieces) == 1 and has_untrained_turns(ids, flat_list(row.get("labels")), hints):
        return lengths, Basis.of(TURNS)
    if looks_joined and is_chunk:
        return hints.cut(ids), Basis.of(EOS)
    may_be_of_a_stream = is_chunk and (bool(suspects) or (kind == "tokens" and not hints.opened))
    may_be_joined = looks_joined and facts.causal  # An encoder's pair of texts has EOS between them.
    return lengths, Basis.of(origin, is_ambiguous=may_be_of_a_stream or may_be_joined)


def lengths_in_source(ids: list[int], facts: DatasetFacts, *, is_marked: bool = False) -> list[int] | None:
    """Return the lengths of the source examples that make up these tokens, or None if they do not.

    A spare BOS or EOS may be a blank example. That gives None too, unless the row `is_marked` by its packer.
    """
    source = facts.source
    hints = facts.hints
    if source is None:
        return None
    if source.has_blanks and ids and is_blank_example(ids, hints):
        return [len(ids)]
    closers = hints.ends | hints.pad
    split = split_row(source.index, ids, limit=facts.phase.setup.limit, closers=closers, openers=hints.bos)
    if split is None:
        return None
    blanks_matter = source.has_blanks and facts.batches_are_marked and not is_marked and len(split.lengths) > 1
    if blanks_matter and any(is_spare(ids, column, closers) for column in split.added):
        return None
    return split.lengths


def is_made_of_source(row: object, facts: DatasetFacts) -> bool:
    if not isinstance(row, Mapping) or "input_ids" not in row:
        return any(lengths_in_source(list(example), facts) for example, _ in answers_in(row))
    ids = flat_list(row["input_ids"])
    is_all_padding = set(flat_list(row.get("attention_mask"))) == {0}
    if not ids or is_all_padding:
        return facts.source is not None and facts.source.has_blanks
    span = unpadded_span(row, facts.hints.pad, facts.hints.eos)
    return bool(lengths_in_source(ids[span], facts, is_marked=bool(_packer_edges(row))))


def has_untrained_turns(ids: list[int], labels: list[int], hints: BoundaryHints) -> bool:
    """Return whether these tokens are one chat, going by their labels.

    A stretch up to EOS with no label is no example by itself. It is a turn, and a chat opens with one.
    """
    has_second_bos = ids[0] in hints.bos and ids.count(ids[0]) > 1
    if len(labels) != len(ids) or ids[-1] not in hints.eos or has_second_bos:
        return False
    trained = np.split(np.array(labels) != IGNORED, np.cumsum(hints.cut(ids))[:-1])
    return not trained[0].any() and bool(trained[-1].any())


def _packer_edges(row: DatasetRow) -> list[int]:
    """Return where the packer says that the row's examples start, and the row's end. Empty if it says nothing."""
    if "seq_lengths" not in row and "position_ids" not in row:
        return []
    size = len(flat_list(row["input_ids"]))
    lengths = flat_list(row.get("seq_lengths"))
    if lengths and sum(lengths) == size:
        return [0, *accumulate(lengths)]
    if size and len(flat_list(row.get("position_ids"))) == size:
        return [0, *accumulate(_lengths_by_positions(row, slice(0, size)))]
    return []


def _lengths_by_positions(row: DatasetRow, span: slice) -> list[int]:
    """Return the lengths that the row's `position_ids` give the examples in `span`. Without any, it is one example."""
    size = span.stop - span.start
    if not flat_list(row.get("position_ids")):
        return [size]
    positions = np.asarray(row["position_ids"])
    axes = positions.reshape(-1, 1, positions.shape[-1])[..., span]
    starts = example_starts(np.ones(axes.shape[1:], dtype=bool), positions=[axes])
    return np.diff([0, *np.flatnonzero(starts)[1:], size]).tolist()

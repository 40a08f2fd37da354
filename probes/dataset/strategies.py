"""What padding and each of TRL's packing strategies would do to examples of given lengths.

TRL's own `pack_dataset` does the packing, on a shadow dataset whose tokens name their example.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..codes import finding
from ..errors import InputError, require
from ..results import Finding
from .load import no_progress_bars

#: The names that TRL's strategies have had. Those that the installed version refuses are left out.
_CANDIDATES = ("bfd", "ffd", "bfd_split", "bfd-requeue", "wrapped")
#: TRL packs 1,000 examples at a time, so packing a multiple of that at once changes nothing.
MAP_BATCH = 1000
#: The most that is packed at once, unless one batch is larger. An example's number must fit in 16 bits.
_MOST_EXAMPLES = 10_000
_MOST_TOKENS = 20_000_000
#: The shadow tokens, and the copies that TRL makes of them.
_BYTES_PER_TOKEN = 10
#: The rows of each strategy that the figure shows.
_SAMPLE_ROWS = 24
#: With fewer examples in a row than this, on average, packing does next to nothing.
_FEW_IN_A_ROW = 1.1


@dataclass
class PackingOutcome:
    name: str
    rows: int = 0
    tokens: int = 0
    tokens_lost: int = 0
    truncated: int = 0
    split: int = 0
    #: Examples of which no token was kept, and those of which some came twice.
    lost: int = 0
    repeated: int = 0
    #: The runs of one example's tokens in a row.
    pieces: int = 0
    #: Examples left with no token to train on.
    untrained: int = 0
    #: For some rows, each piece as [its length, whether its example was cut or split].
    sample_rows: list[list[list[int]]] = field(default_factory=list)

    def count(self, lengths: np.ndarray, prompts: np.ndarray, kept: np.ndarray) -> None:
        """Add examples of these lengths and prompt lengths, of which so many tokens were kept."""
        self.tokens += int(kept.sum())
        is_lost = (kept == 0) & (lengths > 0)
        self.tokens_lost += int((lengths - kept).clip(0).sum())
        self.lost += int(is_lost.sum())
        self.repeated += int((kept > lengths).sum())
        self.truncated += int(((kept < lengths) & ~is_lost).sum())
        self.untrained += int(((kept <= np.maximum(prompts, 1)) & ~is_lost).sum())


def packs_little(examples_per_row: float, opening: str) -> list[Finding]:
    """Return a warning if the rows hold hardly more than one example each. `opening` begins its sentence."""
    if examples_per_row >= _FEW_IN_A_ROW:
        return []
    message = f"{opening} a row holds {examples_per_row:.2f} examples on average, so packing gains little or nothing."
    return [finding("packs-little", message, fix="Raise max_length, or switch packing off.")]


def padded(lengths: np.ndarray, prompts: np.ndarray, limit: int) -> PackingOutcome:
    """Count what one example in each row comes to."""
    outcome = PackingOutcome("padding", rows=len(lengths), pieces=len(lengths))
    outcome.count(lengths, prompts, np.minimum(lengths, limit))
    for length in lengths[:_SAMPLE_ROWS].tolist():
        piece = [min(length, limit), int(length > limit)]
        outcome.sample_rows.append([piece])
    return outcome


def _pack(lengths: np.ndarray, limit: int, strategy: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the packed tokens end to end, each as the number of its example, and where each row starts."""
    import datasets
    import pyarrow

    tokens = np.repeat(np.arange(len(lengths), dtype=np.int16), lengths)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    column = pyarrow.ListArray.from_arrays(offsets, tokens)
    shadow = datasets.Dataset(pyarrow.table({"input_ids": column}), fingerprint="shadow")
    with no_progress_bars():
        packed = require("trl", "trl").pack_dataset(shadow, limit, strategy, {"new_fingerprint": "packed"})
    rows = packed.data.column("input_ids").combine_chunks()
    return rows.flatten().to_numpy(), rows.offsets.to_numpy()


def installed_strategies() -> list[str]:
    """Return the strategies that the installed TRL takes, its default first."""
    if not hasattr(require("trl", "trl"), "pack_dataset"):
        raise InputError("This version of TRL has no pack_dataset. The data audit needs TRL 0.19 or later.")
    names = []
    for name in _CANDIDATES:
        try:
            _pack(np.array([2, 3]), 4, name)
        except ValueError:
            continue
        names.append(name)
    return names


def _chunks(lengths: np.ndarray) -> Iterator[slice]:
    """Yield the runs of TRL's batches that are packed at once."""
    start = 0
    tokens = 0
    for batch_start in range(0, len(lengths), MAP_BATCH):
        batch_tokens = int(lengths[batch_start : batch_start + MAP_BATCH].sum(dtype=np.int64))
        is_full = batch_start - start >= _MOST_EXAMPLES or tokens + batch_tokens > _MOST_TOKENS
        if batch_start > start and is_full:
            yield slice(start, batch_start)
            start = batch_start
            tokens = 0
        tokens += batch_tokens
    yield slice(start, len(lengths))


def bytes_needed(lengths: np.ndarray) -> int:
    """Estimate the memory that packing the largest chunk takes."""
    return _BYTES_PER_TOKEN * max(int(lengths[chunk].sum(dtype=np.int64)) for chunk in _chunks(lengths))


def packed(lengths: np.ndarray, prompts: np.ndarray, limit: int, strategy: str) -> PackingOutcome:
    """Count what one of TRL's strategies comes to."""
    outcome = PackingOutcome(strategy)
    for chunk in _chunks(lengths):
        chunk_lengths = lengths[chunk]
        tokens, row_offsets = _pack(chunk_lengths, limit, strategy)
        # A piece is a run of one example's tokens within one row.
        example_changes = np.flatnonzero(tokens[1:] != tokens[:-1]) + 1
        piece_edges = np.union1d(example_changes, row_offsets)
        piece_examples = tokens[piece_edges[:-1]]
        piece_lengths = np.diff(piece_edges)
        kept = np.bincount(piece_examples, weights=piece_lengths, minlength=len(chunk_lengths))
        outcome.rows += len(row_offsets) - 1
        outcome.pieces += len(piece_examples)
        outcome.split += int((np.bincount(piece_examples) > 1).sum())
        outcome.count(chunk_lengths, prompts[chunk], kept)
        if chunk.start == 0:
            is_cut = piece_lengths < chunk_lengths[piece_examples]
            pieces = np.stack([piece_lengths, is_cut], axis=1)
            rows = np.split(pieces, np.searchsorted(piece_edges, row_offsets[1:-1]))
            sampled = np.unique(np.linspace(0, len(rows) - 1, _SAMPLE_ROWS).astype(int))
            outcome.sample_rows = [rows[index].tolist() for index in sampled]
    return outcome

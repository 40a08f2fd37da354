"""What padding and each of TRL's packing strategies would do to examples of given lengths.

TRL's own `pack_dataset` does the packing, on a shadow dataset whose tokens name their example.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..errors import InputError, require
from .load import no_progress_bars

#: The names that TRL's strategies have had. Those that the installed version refuses are left out.
_CANDIDATES = ("bfd", "ffd", "bfd_split", "bfd-requeue", "wrapped")
#: TRL packs 1,000 examples at a time, so packing a multiple of that at once changes nothing.
_BATCH = 1000
#: The most that is packed at once, unless one batch is larger. An example's number must fit in 16 bits.
_MOST_EXAMPLES = 10_000
_MOST_TOKENS = 20_000_000
#: The shadow tokens, and the copies that TRL makes of them.
_BYTES_A_TOKEN = 10
PICTURED_ROWS = 24


@dataclass
class PackingOutcome:
    name: str
    rows: int = 0
    tokens: int = 0
    truncated: int = 0
    split: int = 0
    #: Examples left with no token to train on.
    untrained: int = 0
    #: For some rows, each piece as [its length, whether its example was cut or split].
    picture: list[list[list[int]]] = field(default_factory=list)

    def count(self, lengths: np.ndarray, prompts: np.ndarray, kept: np.ndarray) -> None:
        self.tokens += int(kept.sum())
        self.truncated += int((kept < lengths).sum())
        self.untrained += int((kept <= np.maximum(prompts, 1)).sum())


def padded(lengths: np.ndarray, prompts: np.ndarray, limit: int) -> PackingOutcome:
    outcome = PackingOutcome("padding", rows=len(lengths))
    outcome.count(lengths, prompts, np.minimum(lengths, limit))
    outcome.picture = [[[min(int(size), limit), int(size > limit)]] for size in lengths[:PICTURED_ROWS]]
    return outcome


def _pack(lengths: np.ndarray, limit: int, strategy: str) -> tuple[np.ndarray, np.ndarray]:
    """The packed tokens end to end, each as the number of its example, and where each row starts."""
    import datasets
    import pyarrow

    tokens = np.repeat(np.arange(len(lengths), dtype=np.int16), lengths)
    column = pyarrow.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]).astype(np.int32), tokens)
    shadow = datasets.Dataset(pyarrow.table({"input_ids": column}), fingerprint="shadow")
    with no_progress_bars():
        packed = require("trl", "trl").pack_dataset(shadow, limit, strategy, {"new_fingerprint": "packed"})
    rows = packed.data.column("input_ids").combine_chunks()
    return rows.flatten().to_numpy(), rows.offsets.to_numpy()


def installed_strategies() -> list[str]:
    if not hasattr(require("trl", "trl"), "pack_dataset"):
        raise InputError("This version of TRL has no pack_dataset. The data audit needs TRL 0.19 or later.")
    found = []
    for name in _CANDIDATES:
        try:
            _pack(np.array([2, 3]), 4, name)
        except ValueError:
            continue
        found.append(name)
    return found


def _chunks(lengths: np.ndarray) -> Iterator[slice]:
    start = 0
    tokens = 0
    for at in range(0, len(lengths), _BATCH):
        more = int(lengths[at : at + _BATCH].sum(dtype=np.int64))
        if at > start and (at - start >= _MOST_EXAMPLES or tokens + more > _MOST_TOKENS):
            yield slice(start, at)
            start = at
            tokens = 0
        tokens += more
    yield slice(start, len(lengths))


def bytes_needed(lengths: np.ndarray) -> int:
    return _BYTES_A_TOKEN * max(int(lengths[chunk].sum(dtype=np.int64)) for chunk in _chunks(lengths))


def packed(lengths: np.ndarray, prompts: np.ndarray, limit: int, strategy: str) -> PackingOutcome:
    outcome = PackingOutcome(strategy)
    for chunk in _chunks(lengths):
        sizes = lengths[chunk]
        tokens, offsets = _pack(sizes, limit, strategy)
        edges = np.union1d(np.flatnonzero(tokens[1:] != tokens[:-1]) + 1, offsets)
        owners = tokens[edges[:-1]]
        pieces = np.diff(edges)
        kept = np.bincount(owners, pieces, len(sizes))
        outcome.rows += len(offsets) - 1
        outcome.split += int((np.bincount(owners) > 1).sum())
        outcome.count(sizes, prompts[chunk], kept)
        if not chunk.start:
            parts = np.stack([pieces, pieces < sizes[owners]], 1)
            rows = np.split(parts, np.searchsorted(edges, offsets[1:-1]))
            chosen = np.unique(np.linspace(0, len(rows) - 1, PICTURED_ROWS).astype(int))
            outcome.picture = [rows[index].tolist() for index in chosen]
    return outcome

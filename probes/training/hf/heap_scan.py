"""The last way to find an SFTTrainer's source: among the datasets that the program still holds.

When it packs, SFTTrainer drops every column but the tokens, and keeps no reference to what it was given. A dataset in
memory has no cache file, and a fingerprint cannot be turned back into its data. So this is all there is for a trainer
that was built outside the trainer command and is checked without `source=`.
"""

import gc
from contextlib import suppress
from typing import Any

import datasets
import numpy as np

from ...layout.align import ExampleIndex
from ..packing_setup import LARGEST_READ
from ..provenance.source import index_of
from .trl_preparation import prepare

#: A candidate is first tried on this many rows, and this many tokens of theirs.
_TRIAL_ROWS = 4
_TRIAL_TOKENS = 16


def scan_heap_for_source(trainer: Any, prepared: datasets.Dataset, *, packing: bool) -> datasets.Dataset | None:
    """Return a live dataset of which the trainer's preparation makes exactly the `prepared` rows. Text comes first."""
    if "input_ids" not in prepared.column_names or len(prepared) > LARGEST_READ:
        return None
    gc.collect()  # What is merely not freed yet would be found in one run, and not in the next.
    live = [item for item in gc.get_objects() if type(item) is datasets.Dataset and item is not prepared]
    candidates = [dataset for dataset in live if "_data" in vars(dataset) and 0 < len(dataset) <= LARGEST_READ]
    rows = index_of(prepared)
    sources = []
    for candidate in candidates:
        with suppress(Exception):  # They are the user's, and most have nothing to do with this trainer.
            if _is_source_of(rows, candidate, trainer, packing=packing):
                sources.append(candidate)
    return max(sources, key=lambda source: ("input_ids" not in source.column_names, len(source)), default=None)


def _is_source_of(rows: ExampleIndex, candidate: datasets.Dataset, trainer: Any, *, packing: bool) -> bool:
    if "seq_lengths" in candidate.column_names:
        return False
    first_rows = candidate.select(range(min(_TRIAL_ROWS, len(candidate))))
    trial = index_of(prepare(trainer, first_rows, packing=packing))
    opening = trial.tokens[: min(_TRIAL_TOKENS, trial.lengths[0] // 2)]
    if opening.tobytes() not in rows.tokens.tobytes():
        return False
    again = index_of(prepare(trainer, candidate, packing=packing))
    if not np.array_equal(again.lengths, rows.lengths) or not np.array_equal(again.tokens, rows.tokens):
        return False
    # Preparing prepared rows changes nothing, so a copy of them would pass for their source.
    is_a_copy = "input_ids" in candidate.column_names and np.array_equal(index_of(candidate).lengths, rows.lengths)
    return not is_a_copy

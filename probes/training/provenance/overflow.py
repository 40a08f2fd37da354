"""What became of the examples that did not fit in a row."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import datasets
import numpy as np

from ...codes import finding
from ...results import Finding, Result
from ..adapters.answers import STREAMED
from .boundaries import Boundaries
from .examples import Examples


def count_overflow(boundaries: Boundaries, dataset: Any, result: Result) -> Iterator[Finding]:
    """Counts over the whole dataset, which also go into the result's measures."""
    examples = boundaries.examples
    limit = boundaries.limit
    if not limit:
        return
    if examples is None:
        yield from _without_source(boundaries, dataset, limit)
        return
    over = int((examples.lengths > limit).sum())
    if not examples.whole or not isinstance(dataset, datasets.Dataset) or "input_ids" not in dataset.column_names:
        if over:
            message = f"{over} of the first {len(examples.lengths):,} examples are longer than {limit} tokens."
            yield finding("examples-truncated", message + " They are cut or split.")
        return
    rows = Examples(dataset.select_columns("input_ids").with_format("numpy"))
    lost = int(examples.lengths.sum() - rows.lengths.sum())
    cut = over if lost and lost >= (examples.lengths - limit).clip(0).sum() else 0
    split = over - cut
    if (
        result.measures["packed"]
        and not {"seq_lengths", "position_ids"} & set(dataset.column_names)
        and len(rows.lengths) != len(examples.lengths)
    ):
        inside = rows.ends[~np.isin(rows.ends, examples.ends)]
        cut = 0
        split = len(np.unique(np.searchsorted(examples.ends, inside)))
    result.measures.update({"truncated": cut, "split": split, "tokens_lost": lost})
    total = f"of {len(examples.lengths):,} examples"
    if lost > 0:
        message = f"{cut} {total} are cut at {limit} tokens, and {lost:,} tokens are never trained on."
        message = message if cut else f"{lost:,} tokens of the source examples are in no row, and never trained on."
        yield finding("examples-truncated", message, fix="Raise max_length." if cut else None)
    if split:
        message = f"{split} {total} are split across rows, so their later parts lose their beginning."
        yield finding("examples-split", message, fix="Raise max_length, with packing_strategy='bfd'.")


def _without_source(boundaries: Boundaries, dataset: Any, limit: int) -> Iterator[Finding]:
    """An example that fills a whole row and has no EOS near its end did not fit."""
    if isinstance(dataset, datasets.Dataset) and "seq_lengths" in dataset.column_names:
        rows = islice(dataset, STREAMED)
        full = sum(
            list(row["seq_lengths"]) == [limit] and not boundaries.marks.eos & set(row["input_ids"][-2:])
            for row in rows
        )
        if full:
            message = (
                f"At least {full} example(s) fill a row of {limit} tokens without ending, so they were cut or split."
            )
            fix = None if boundaries.source_given else "Pass source= to count the tokens lost."
            yield finding("examples-truncated", message, fix=fix)

"""Signs that examples did not fit in a row, for where the whole source is not there to count them."""

from itertools import islice

import datasets

from ...codes import finding
from ...results import Finding
from ..packing_setup import STREAMED
from ..provenance.facts import DatasetFacts


def overflow_findings(facts: DatasetFacts) -> list[Finding]:
    limit = facts.phase.setup.limit
    source = facts.source
    if not limit:
        return []
    if source is None:
        return _rows_without_an_end(facts, limit)
    too_long = int((source.index.lengths > limit).sum())
    message = f"{too_long} of the first {len(source.index):,} examples are longer than {limit} tokens."
    return [finding("examples-truncated", f"{message} They are cut or split.")] if too_long else []


def _rows_without_an_end(facts: DatasetFacts, limit: int) -> list[Finding]:
    """Report the examples that fill a whole row and have no EOS near their end. They did not fit."""
    dataset = facts.phase.dataset
    if not isinstance(dataset, datasets.Dataset) or "seq_lengths" not in dataset.column_names:
        return []
    full_rows = (row for row in islice(dataset, STREAMED) if list(row["seq_lengths"]) == [limit])
    count = sum(not facts.hints.eos & set(row["input_ids"][-2:]) for row in full_rows)
    if not count:
        return []
    message = f"At least {count} example(s) fill a row of {limit} tokens without ending, so they were cut or split."
    fix = None if facts.source_given else "Pass source= to count the tokens lost."
    return [finding("examples-truncated", message, fix=fix)]

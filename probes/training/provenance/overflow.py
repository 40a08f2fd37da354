"""What became of the examples that did not fit in a row."""

from itertools import islice

import datasets
import numpy as np

from ...codes import finding
from ...evidence import Evidence
from ...layout.align import ExampleIndex
from ...measures import Measures
from ...results import Finding
from ..packing_setup import STREAMED
from .facts import DatasetFacts
from .source import index_of


def count_overflow(facts: DatasetFacts, *, packed: bool) -> Evidence:
    """Count the examples that are cut or split, over the whole dataset."""
    limit = facts.phase.setup.limit
    dataset = facts.phase.dataset
    source = facts.source
    if not limit:
        return Evidence.from_findings("overflow")
    if source is None:
        return Evidence.from_findings("overflow", _rows_without_an_end(facts, limit))
    if source.whole and isinstance(dataset, datasets.Dataset) and "input_ids" in dataset.column_names:
        return _compare_with_source(source.index, dataset, limit, packed=packed)
    too_long = int((source.index.lengths > limit).sum())
    message = f"{too_long} of the first {len(source.index):,} examples are longer than {limit} tokens."
    findings = [finding("examples-truncated", f"{message} They are cut or split.")] if too_long else []
    return Evidence.from_findings("overflow", findings)


def _compare_with_source(examples: ExampleIndex, dataset: datasets.Dataset, limit: int, *, packed: bool) -> Evidence:
    rows = index_of(dataset)
    lost = int(examples.lengths.sum() - rows.lengths.sum())
    too_long = int((examples.lengths > limit).sum())
    is_marked = bool({"seq_lengths", "position_ids"} & set(dataset.column_names))
    cut = 0
    split = 0
    if packed and not is_marked and len(rows) != len(examples):  # One stream, cut into rows.
        ends_inside_an_example = rows.ends[~np.isin(rows.ends, examples.ends)]
        split = len(np.unique(np.searchsorted(examples.ends, ends_inside_an_example)))
    elif lost and lost >= (examples.lengths - limit).clip(0).sum():
        cut = too_long
    else:
        split = too_long

    total = f"of {len(examples):,} examples"
    findings = []
    if lost > 0 and cut:
        message = f"{cut} {total} are cut at {limit} tokens, and {lost:,} tokens are never trained on."
        findings.append(finding("examples-truncated", message, fix="Raise max_length."))
    elif lost > 0:
        message = f"{lost:,} tokens of the source examples are in no row, and never trained on."
        findings.append(finding("examples-truncated", message))
    if split:
        message = f"{split} {total} are split across rows, so their later parts lose their beginning."
        findings.append(finding("examples-split", message, fix="Raise max_length, with packing_strategy='bfd'."))
    return Evidence.from_findings("overflow", findings, measures=Measures(truncated=cut, split=split, tokens_lost=lost))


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

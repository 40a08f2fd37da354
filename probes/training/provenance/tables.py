"""Tokenized datasets, read from Arrow a column at a time. Python takes minutes to go through a million rows."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import datasets
import numpy as np
import pyarrow
import pyarrow.compute

from ...layout.roles import IGNORED
from .columns import LOSS_COLUMNS


def is_table(rows: object) -> bool:
    """Return whether the rows are tokenized, and can be read from Arrow a column at a time."""
    return isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom" and is_flat(rows, "input_ids")


def is_flat(table: datasets.Dataset, name: str) -> bool:
    """Return whether the table has such a column, with one list of numbers in each row."""
    return isinstance(getattr(table.features.get(name), "feature", None), datasets.Value)


def flat_column(table: datasets.Dataset, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries of a column end to end, and how many each row has."""
    column = _column(table, name)
    lengths = pyarrow.compute.list_value_length(column).fill_null(0)
    return pyarrow.compute.list_flatten(column).to_numpy(), lengths.to_numpy().astype(np.int64)


def _column(table: datasets.Dataset, name: str) -> Any:
    column = table.data.column(name)
    order = table._indices  # After `shuffle` or `select`. Slicing the dataset would gather its rows one by one.
    return column if order is None else column.take(order.column(0))


def marks_one_example_a_row(table: datasets.Dataset, name: str) -> bool:
    """Return whether a column of boundary marks plainly shows no boundary inside any row."""
    if not is_flat(table, name):
        return False
    values, lengths = flat_column(table, name)
    if name == "attention_mask":
        return bool(values.max(initial=0) <= 1)
    if name == "position_ids":
        restarts = np.flatnonzero(np.diff(values) <= 0) + 1
        return bool(np.isin(restarts, lengths.cumsum()).all())
    return name == "seq_lengths" and bool(lengths.max(initial=0) <= 1)


def claimed_pieces(table: datasets.Dataset) -> Iterator[list[bytes]]:
    """Yield each row's tokens as keys: cut by its `seq_lengths` where all rows' add up, and otherwise whole."""
    tokens, row_lengths = flat_column(table, "input_ids")
    tokens = tokens.astype(np.int32, copy=False)
    lengths = row_lengths
    counts = np.ones(len(row_lengths), dtype=np.int64)
    if is_flat(table, "seq_lengths"):
        claimed, claimed_counts = flat_column(table, "seq_lengths")
        claimed_ends = np.append(0, claimed.cumsum())[claimed_counts.cumsum()]
        if np.array_equal(claimed_ends, row_lengths.cumsum()) and claimed.min(initial=0) >= 0:
            lengths = claimed
            counts = claimed_counts
    edges = [0, *lengths.cumsum().tolist()]
    first = 0
    for stop in counts.cumsum().tolist():
        yield [tokens[edges[piece] : edges[piece + 1]].tobytes() for piece in range(first, stop)]
        first = stop


def labelled_like(table: datasets.Dataset, sample: datasets.Dataset) -> datasets.Dataset | None:
    """Return the table with labels, made as they are in `sample`, which is its first rows once they are prepared.

    The labels may be the table's own, or its tokens under any of its loss masks. None unless just one way fits.
    """
    first = table.select(range(len(sample)))
    masks = [name for name in LOSS_COLUMNS if name != "labels" and is_flat(table, name)]
    ways = [way for count in range(len(masks) + 1) for way in combinations(masks, count)]
    if "labels" in table.column_names:
        ways = [()]
    expected = sample.with_format(None)[:]
    fitting = []
    for way in ways:
        labelled = _with_labels(first, way)
        if labelled is not None and {name: labelled[:].get(name) for name in expected} == expected:
            fitting.append(way)
    whole = _with_labels(table, fitting[0]) if len(fitting) == 1 else None
    return None if whole is None else whole.select_columns(list(expected))


def _with_labels(table: datasets.Dataset, masks: tuple[str, ...]) -> datasets.Dataset | None:
    """Return the table with labels under these masks, unless it has its own. None if a mask has another length."""
    columns = {name: _column(table, name) for name in table.column_names}
    if "labels" not in columns:
        labels, lengths = flat_column(table, "input_ids")
        for name in masks:
            is_trained, mask_lengths = flat_column(table, name)
            if not np.array_equal(mask_lengths, lengths):
                return None
            labels = np.where(is_trained != 0, labels.astype(np.int32), IGNORED)
        columns["labels"] = pyarrow.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), labels)
    return datasets.Dataset(pyarrow.table(columns), fingerprint="probes")  # Otherwise it would hash every row.

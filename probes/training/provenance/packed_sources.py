"""A source whose rows were packed already. Taken as one example each, they would pass for unpacked."""

from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np

from ...dataset.formats.columns import Fields
from ...dataset.formats.tokens import BOUNDARY_COLUMNS, pieces_of, without_padding
from ...layout.media.placeholders import medium_of
from .columns import DatasetRow, per_token
from .tables import marks_one_example_a_row


def unpacked(rows: Any, pad: int | None) -> Any:
    """Return the same rows, or their examples if lengths, offsets, positions or a numbered mask show several in one."""
    all_columns = rows
    marks_only = rows
    if isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":  # A format may hide columns.
        names = [name for name in BOUNDARY_COLUMNS if name in rows.column_names]
        if not names or "input_ids" not in rows.column_names:
            return rows
        if all(marks_one_example_a_row(rows, name) for name in names):
            return rows
        all_columns = rows.with_format(None)
        marks_only = rows.select_columns(["input_ids", *names]).with_format("numpy")
    elif isinstance(rows, datasets.Dataset) and not rows[0].keys() & set(BOUNDARY_COLUMNS):
        return rows
    if not any("input_ids" in row and len(_pieces(row, pad)) > 1 for row in marks_only):
        return rows
    return [example for row in all_columns for example in _examples_in(row, pad)]


def _pieces(row: DatasetRow, pad: int | None) -> list[np.ndarray]:
    """Return where each example's tokens are in the row."""
    ids = np.asarray(row["input_ids"]).flatten()
    marks = {name: np.asarray(row[name]) for name in BOUNDARY_COLUMNS if row.get(name) is not None}
    if marks.get("attention_mask", ids).size != ids.size:  # A square mask.
        del marks["attention_mask"]
    fields = Fields({name: values.tolist() for name, values in marks.items()})
    return without_padding(pieces_of(len(ids), fields), ids, {pad})


def _examples_in(row: DatasetRow, pad: int | None) -> Iterator[DatasetRow]:
    """Yield a row for each example, with its share of every per-token column."""
    if any(medium_of(name) and value is not None for name, value in row.items()):
        raise ValueError("its rows are packed already, and nothing says which example each image or clip belongs to")
    ids = np.asarray(row["input_ids"]).flatten().tolist()
    columns = {name: per_token(value, len(ids)) for name, value in row.items() if name not in BOUNDARY_COLUMNS}
    columns["input_ids"] = ids
    for piece in _pieces(row, pad):
        yield {name: [values[index] for index in piece] for name, values in columns.items() if values}

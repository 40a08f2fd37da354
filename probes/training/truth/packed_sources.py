"""A source whose rows were packed already. Taken as one example each, they would pass for unpacked."""

from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import numpy as np

from ...packing.formats.columns import Fields
from ...packing.formats.tokens import BOUNDARY_COLUMNS, pieces_of
from ...packing.media import medium_of
from .rows import per_token


def unpacked(rows: Any) -> Any:
    """The same rows, unless `seq_lengths`, positions or a numbered mask show several examples in one."""
    marked = rows
    if isinstance(rows, datasets.Dataset):
        names = [name for name in BOUNDARY_COLUMNS if name in rows.column_names]
        if not names or "input_ids" not in rows.column_names:
            return rows
        marked = rows.select_columns(["input_ids", *names]).with_format("numpy")
    if not any("input_ids" in row and len(_pieces(row)) > 1 for row in marked):
        return rows
    return [example for row in rows for example in _examples_in(row)]


def _pieces(row: Mapping[str, Any]) -> list[np.ndarray]:
    size = len(row["input_ids"])
    marks = {name: np.asarray(row[name]) for name in BOUNDARY_COLUMNS if row.get(name) is not None}
    fitting = {
        name: values.tolist()
        for name, values in marks.items()
        if values.ndim == 1 and (name == "seq_lengths" or len(values) == size)
    }
    pieces = pieces_of(size, Fields(fitting))
    if "seq_lengths" not in fitting and "position_ids" in fitting and max(fitting.get("attention_mask", [1])) == 1:
        return _without_padding(pieces, row)
    return pieces


def _without_padding(pieces: list[np.ndarray], row: Mapping[str, Any]) -> list[np.ndarray]:
    """Padding that no mask hides stands at position 0, or counts on from it. It is one token over and over."""
    ids = np.asarray(row["input_ids"])
    varied = [index for index, piece in enumerate(pieces) if len(np.unique(ids[piece])) > 1]
    return pieces[varied[0] : varied[-1] + 1] if varied else pieces[:1]


def _examples_in(row: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if any(medium_of(name) and value is not None for name, value in row.items()):
        raise ValueError("its rows are packed already, and nothing says whose each picture or clip is")
    size = len(row["input_ids"])
    columns = {name: per_token(value, size) for name, value in row.items() if name not in BOUNDARY_COLUMNS}
    for piece in _pieces(row):
        yield {name: [values[index] for index in piece] for name, values in columns.items() if values}

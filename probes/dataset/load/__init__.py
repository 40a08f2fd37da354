"""Rows out of files, folders and Hub datasets, with an account of what was read."""

from .hub import no_progress_bars
from .request import BLANK, CsvCell, LoadRequest, PlacedRow, Row, Skipped, column_name
from .rows import read_rows

__all__ = [
    "BLANK",
    "CsvCell",
    "LoadRequest",
    "PlacedRow",
    "Row",
    "Skipped",
    "column_name",
    "no_progress_bars",
    "read_rows",
]

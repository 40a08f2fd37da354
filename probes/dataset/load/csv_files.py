"""Rows out of CSV and TSV files, as spreadsheets and pandas write them.

Python's `csv` reads them, in its strict mode. `pandas.read_csv` and `pyarrow.csv` take a stray or unclosed quote
without a word, and so change the text or join rows.
"""

import csv
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ...errors import InputError
from ..account import Account
from .opening import LONGEST_ROW, kind_of, lines_of
from .request import BLANK, CsvCell, LoadRequest, RawRows, Row, Skipped

#: How far down a table its header may be, under titles and empty rows.
_HEADER_WITHIN = 30
#: A line is looked at up to here, to see whether it is the header.
_LONGEST_HEADER = 100_000


@dataclass(frozen=True)
class _Header:
    lines_above: int
    separator: str
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, as in `question, answer`."""
        later_names = [name for name in self.names if name.strip()][1:]
        return bool(later_names) and all(name.startswith(" ") for name in later_names)


def csv_rows(path: Path, request: LoadRequest, account: Account) -> RawRows:
    """Yield the rows under the header, numbered as a spreadsheet numbers them."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    header = _find_header(path, request, account)
    if header is None:
        return
    lines = islice(lines_of(path, newline=""), header.lines_above, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
    hint = f"Text that holds {header.separator!r} or a quote must be in quotes, and each quote closed."
    number = header.lines_above
    try:
        header_cells = next(reader)
        number += 1
        names = [name if name.strip() else f"Unnamed: {index}" for index, name in enumerate(header_cells)]
        if len(set(names)) < len(names):
            raise InputError(f"{path}, row {number}: two columns have the same name. Rename one.")
        for cells in reader:
            number += 1
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(f"{path}, row {number}: {len(cells)} cells under {len(names)} column(s). {hint}")
            if not cells:
                yield f"row {number}", BLANK
            elif cells == header_cells:
                yield f"row {number}", Skipped("the header again")
            else:
                yield f"row {number}", _as_row(names, cells)
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: {error}. {hint}") from error


def _as_row(names: list[str], cells: list[str]) -> Row:
    """Name the cells. One that is empty or missing is None."""
    row: Row = dict.fromkeys(names)
    for name, cell in zip(names, cells, strict=False):
        if cell:
            row[name] = CsvCell(cell.replace("\r\n", "\n"))
    return row


def _find_header(path: Path, request: LoadRequest, account: Account) -> _Header | None:
    """Return the first line that names known columns, else the first that holds anything. None if none does."""
    separators = "\t,;|" if kind_of(path) == ".tsv" else ",;\t|"
    candidates = []
    for index, line in enumerate(islice(lines_of(path, newline=""), _HEADER_WITHIN)):
        if not line.strip() or line.startswith("sep="):  # Excel's own note of the separator.
            continue
        for separator in separators:
            names = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator))
            candidates.append(_Header(index, separator, names))
    if not candidates:
        return None
    known = [header for header in candidates if request.is_header(name.strip().strip('"') for name in header.names)]
    header = min(known or candidates, key=lambda header: (header.lines_above, -len(header.names)))
    if header.lines_above > candidates[0].lines_above:
        line_number = header.lines_above + 1
        account.warn(f"The header of {path.name} is on line {line_number}. What stands above it was not read.")
    return header

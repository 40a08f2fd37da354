"""Rows out of CSV and TSV files, as spreadsheets and pandas write them."""

import csv
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ...errors import InputError
from ..account import Account
from .opening import LONGEST_ROW, kind_of, lines_of
from .request import BLANK, Cell, NumberedRows, Request, Skipped

#: How far down a table its header may be, under titles and empty rows.
_HEADER_WITHIN = 30
#: A line is looked at up to here, to see whether it is the header.
_LONGEST_HEADER = 100_000


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, as in `question, answer`."""
        later = [name for name in self.names if name.strip()][1:]
        return bool(later) and all(name.startswith(" ") for name in later)


def table_rows(path: Path, request: Request, account: Account) -> NumberedRows:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    top = [line[:_LONGEST_HEADER] for line in islice(lines_of(path, newline=""), _HEADER_WITHIN)]
    if not "".join(top).strip():
        return
    header = _find_header(top, "\t,;|" if kind_of(path) == ".tsv" else ",;\t|", request)
    if any(line.strip() and not line.startswith("sep=") for line in top[: header.line]):
        account.warn(f"The header of {path.name} is on line {header.line + 1}. What stands above it was not read.")
    lines = islice(lines_of(path, newline=""), header.line, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
    hint = f"Text that holds {header.separator!r} or a quote must be in quotes, and each quote closed."
    number = header.line
    try:
        given = next(reader)
        number += 1
        names = [name if name.strip() else f"Unnamed: {index}" for index, name in enumerate(given)]
        if len(set(names)) < len(names):
            raise InputError(f"{path}, row {number}: two columns have the same name. Rename one.")
        for cells in reader:
            number += 1
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(f"{path}, row {number}: {len(cells)} cells under {len(names)} column(s). {hint}")
            if not cells:
                yield f"row {number}", BLANK
            elif cells == given:
                yield f"row {number}", Skipped("the header again")
            else:
                values = [Cell(cell.replace("\r\n", "\n")) or None for cell in cells]
                yield f"row {number}", dict.fromkeys(names) | dict(zip(names, values, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: {error}. {hint}") from error


def _find_header(top: list[str], separators: str, request: Request) -> _Header:
    """The first line that names known columns, else the first that holds anything."""
    tries = [
        _Header(line, separator, next(csv.reader([text], delimiter=separator), []))
        for line, text in enumerate(top)
        for separator in separators
        if text.strip() and not text.startswith("sep=")
    ]
    known = [each for each in tries if request.is_header(name.strip().strip('"') for name in each.names)]
    return min(known or tries, key=lambda each: (each.line, -len(each.names)), default=_Header(0, ",", []))

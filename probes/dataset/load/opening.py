"""Which kind of data file a name says it is, and opening it as text."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from ...errors import InputError

TEXT_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
COLUMNAR_KINDS = (".parquet", ".arrow", ".feather")
#: Characters in one row as it is stored. A row of a million tokens with labels and masks takes about 25 million.
LONGEST_ROW = 1 << 26


def _open_with_arrow(path: Path) -> IO[bytes]:
    import pyarrow

    return pyarrow.input_stream(str(path), compression="detect")


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files. Unpack it, and name the folder.")
        return archive.open(names[0])


_COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_with_arrow,
    ".lz4": _open_with_arrow,
    ".zip": _open_zip,
}


def uncompressed(path: Path) -> Path:
    """Return `a.jsonl` for `a.jsonl.gz`."""
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path


def kind_of(path: Path) -> str | None:
    """Return `.jsonl` for `a.jsonl.gz`, and None for a file that no reader takes."""
    if path.suffix.lower() in COLUMNAR_KINDS:
        return path.suffix.lower()
    suffix = uncompressed(path).suffix.lower()
    return suffix if suffix in TEXT_KINDS else None


def open_text(path: Path, *, newline: str | None = None) -> IO[str]:
    opener = _COMPRESSIONS.get(path.suffix.lower())
    stream = opener(path) if opener else path.open("rb")
    return io.TextIOWrapper(stream, encoding="utf-8-sig", newline=newline)


def lines_of(path: Path, *, newline: str | None = None) -> Iterator[str]:
    """Yield the file's lines, and refuse one past the limit before it is held whole."""
    with open_text(path, newline=newline) as file:
        for number in count(1):
            line = file.readline(LONGEST_ROW + 1)
            if not line:
                return
            if len(line) > LONGEST_ROW:
                raise too_long(f"{path}, line {number}")
            yield line


def too_long(place: str) -> InputError:
    return InputError(f"{place}: past the limit of {LONGEST_ROW:,} characters in a row. Split it into shorter ones.")

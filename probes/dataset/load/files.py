"""Rows out of one file of any kind."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import InputError, quote
from ..account import Account
from .csv_files import csv_rows
from .json_files import json_rows
from .opening import COLUMNAR_KINDS, kind_of, lines_of
from .request import LoadRequest, RawRows

if TYPE_CHECKING:
    import pyarrow

#: Rows that are turned into Python objects at once. Long token lists take 36 bytes a token.
_ROWS_AT_ONCE = 32
#: What a damaged or cut file raises.
_DAMAGE = (OSError, EOFError, ValueError, RecursionError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def file_rows(path: Path, request: LoadRequest, account: Account) -> RawRows:
    """Yield the rows of a file, with the reader that its name calls for."""
    kind = kind_of(path)
    if kind is None:
        raise InputError(
            f"{path} is not a .jsonl, .json, .csv, .tsv, .txt, .parquet or .arrow file. "
            "The first five may end in .gz, .bz2, .xz, .zst, .lz4 or .zip."
        )
    if kind in COLUMNAR_KINDS:
        rows = _columnar_rows(path)
    elif kind == ".txt":
        rows = _text_rows(path, account)
    elif kind in (".csv", ".tsv"):
        rows = csv_rows(path, request, account)
    else:
        rows = json_rows(path, request, account)
    try:
        for place, row in rows:
            yield f"{path}, {place}", row
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except _DAMAGE as error:
        raise InputError(f"Cannot read {path}. {quote(error)}") from error


def _text_rows(path: Path, account: Account) -> RawRows:
    """Yield each line as a row of text, as `datasets` does."""
    account.warn("Each line of a .txt file is one example. For examples of several lines, use JSONL.")
    for number, line in enumerate(lines_of(path), 1):
        if number == 1 and line.startswith('{"') and line.rstrip().endswith("}"):
            account.warn(f"{path.name} looks like JSON, and was read as plain text. If it is JSON, name it .jsonl.")
        yield f"line {number}", {"text": line.removesuffix("\n")}


def _columnar_rows(path: Path) -> RawRows:
    import datasets

    number = 0
    features = None
    for batch in _record_batches(path):
        features = features or datasets.Features.from_arrow_schema(batch.schema)
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                number += 1
                yield f"row {number}", features.decode_example(row)


def _record_batches(path: Path) -> Iterator["pyarrow.RecordBatch"]:
    """Read the file a batch at a time. Mapped, it would count in full against a cap on memory."""
    import pyarrow.ipc
    import pyarrow.parquet

    with path.open("rb") as file:
        is_feather = file.read(6) == b"ARROW1"
        file.seek(0)
        if kind_of(path) == ".parquet":
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from parquet.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        elif is_feather:
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(file)

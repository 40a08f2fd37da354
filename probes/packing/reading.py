"""Rows out of a data file, a saved dataset or a Hub name, each with its place for error messages."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import InputError, quote

Row = dict[str, Any]
#: How far down a table its header may be, under titles and empty rows.
_HEADER_WITHIN = 30


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Keep `datasets` quiet about work that is ours, not the user's."""
    import datasets

    shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()


def column_name(name: Any) -> str:
    return "_".join(str(name).casefold().split())


def read_rows(
    source: str, is_header: Callable[[list[str]], bool], split: str | None = None
) -> Iterator[tuple[str, Row]]:
    """(place, row) in order, streaming. Column names come in lower case; empty rows are passed over."""
    path, suffix = Path(source), Path(source).suffix.lower()
    if path.is_file() and suffix in (".jsonl", ".ndjson"):
        rows = _json_lines(path)
    elif path.is_file() and suffix == ".json":
        rows = _json(path)
    elif path.is_file() and suffix in (".csv", ".tsv"):
        rows = _table(path, is_header)
    elif path.is_file() and suffix != ".parquet":
        raise InputError(f"{source} is not a .jsonl, .json, .csv, .tsv or .parquet file.")
    elif not path.exists() and (suffix in (".jsonl", ".json", ".csv", ".tsv", ".parquet") or source[:1] in "./~"):
        raise InputError(f"There is no file {source}.")
    else:
        rows = _dataset(source, split)
    try:
        for place, row in rows:
            if not isinstance(row, dict):
                raise InputError(
                    f"{source}, {place}: expected an object with named fields, found {type(row).__name__}."
                )
            named = {column_name(key): value for key, value in row.items()}
            if len(named) < len(row):
                raise InputError(f"{source}, {place}: two columns differ only by letter case or spaces. Rename one.")
            yield f"{source}, {place}", named
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {source}. {quote(error)}") from error


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    yield f"line {number}", json.loads(line)
                except json.JSONDecodeError as error:
                    raise InputError(f"{path}, line {number}: not JSON ({error.msg}, column {error.colno}).") from error


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    text = path.read_text(encoding="utf-8-sig")
    try:
        content = json.loads(text) if text.strip() else []
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from error
        yield from _json_lines(path)  # What `datasets` writes under the name .json.
        return
    if isinstance(content, dict):
        lists = [value for value in content.values() if isinstance(value, list)]
        if len(lists) != 1:
            raise InputError(f"{path} must hold one list of examples; its keys are {list(content)[:8]}.")
        content = lists[0]
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"item {number}", row


def _table(path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[tuple[str, Any]]:
    import pandas

    csv.field_size_limit(2**31 - 1)
    with path.open(encoding="utf-8-sig", newline="") as file:
        top = list(islice(file, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    splits = [
        (line, sep, next(csv.reader([top[line]], delimiter=sep), [])) for line in range(len(top)) for sep in separators
    ]
    headers = [(line, sep, names) for line, sep, names in splits if is_header([column_name(n) for n in names])]
    first_used = next(line for line, text in enumerate(top) if text.strip())
    line, separator, names = min(headers or [s for s in splits if s[0] == first_used], key=lambda s: (s[0], -len(s[2])))
    used = [index for index, name in enumerate(names) if name.strip()]
    if len({names[index] for index in used}) < len(used):
        raise InputError(f"{path}, row {line + 1}: two columns have the same name. Rename one.")

    with path.open(encoding="utf-8-sig", newline="") as file:
        for _ in range(line):
            file.readline()
        options = {"dtype": object, "na_filter": False, "skip_blank_lines": False, "engine": "python"}
        options["skipinitialspace"] = len(used) > 1 and all(names[index][0] == " " for index in used[1:])
        number = line
        try:
            # With no header given, the first line fixes the width and a longer row is an error.
            for chunk in pandas.read_csv(file, sep=separator, header=None, chunksize=5000, **options):
                for cells in chunk.itertuples(index=False):
                    number += 1
                    cells = [cell.replace("\r\n", "\n") if isinstance(cell, str) else None for cell in cells]
                    if number > line + 1 and cells != names and any(cell and cell.strip() for cell in cells):
                        yield f"row {number}", {names[index]: cells[index] or None for index in used}
        except (csv.Error, pandas.errors.ParserError) as error:
            problem = re.sub(r"in line (\d+)", lambda found: f"in row {int(found[1]) + line}", str(error))
            hint = f"Text that holds {separator!r} or a quote must be in quotes, and each quote closed."
            raise InputError(f"{path}: {problem}. {hint}") from error


def _dataset(source: str, split: str | None) -> Iterator[tuple[str, Any]]:
    import datasets

    path = Path(source)
    try:
        if path.is_file():
            data = datasets.IterableDatasetDict(datasets.load_dataset("parquet", data_files=source, streaming=True))
        elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            data = datasets.load_from_disk(source)
        else:
            data = datasets.load_dataset(source, streaming=True)
        if isinstance(data, dict):
            name = split or (next(iter(data)) if len(data) == 1 else "train")
            if name not in data:
                raise InputError(f"{source} has no split {name!r}. Pass --split with one of {list(data)}.")
            data = data[name]
        for number, row in enumerate(data.with_format(None), 1):
            yield f"row {number}", row
    except InputError:
        raise
    except Exception as error:
        kind = "" if path.exists() else " It is no file or folder here, so it was taken for a Hub name."
        raise InputError(f"Cannot read the dataset {source}.{kind} {quote(error)}") from error

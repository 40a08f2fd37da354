"""Rows out of whatever `--data` names, each with its place for error messages."""

import glob
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..account import Account
from .files import file_rows
from .folders import files_in, matching_files, split_named_by
from .hub import declares_configs, hub_rows
from .opening import kind_of
from .request import BLANK, SPLIT_WORDS, NumberedRows, Request, Row, Skipped, column_name, usual_name

Rows = Iterator[tuple[str, Row | Skipped]]


def read_rows(request: Request, account: Account) -> Rows:
    """In order, streaming. Column names come in lower case, and NaN as None. `account` gets the files and split."""
    request = replace(request, name=os.path.expanduser(request.name))
    files = _local_files(request, account)
    if files is None:
        return _named(hub_rows(request, account), account)
    if request.config:
        raise InputError(f"{request.name} has no configs: only a dataset card declares them. Drop --dataset-config.")
    rows = _named((placed for path in files for placed in file_rows(path, request, account)), account)
    return _by_split_column(rows, files, request, account)


def _local_files(request: Request, account: Account) -> list[Path] | None:
    """None where `datasets` finds them."""
    path = Path(request.name)
    if not request.name:
        raise InputError("The name of the data is empty.")
    if os.path.isfile(path):
        account.files = [path.name]
        return [path]
    if os.path.isdir(path):
        return None if declares_configs(path) else files_in(path, request, account)
    if glob.has_magic(request.name):
        return matching_files(request, account)
    if kind_of(path) or request.name[0] in "./~":
        raise InputError(f"There is no file {request.name}.")
    return None


def _named(rows: NumberedRows, account: Account) -> Rows:
    for place, row in rows:
        if row is None or isinstance(row, Skipped):
            yield place, row or BLANK
        elif not isinstance(row, dict):
            hint = ' From pandas, write it with orient="records".' if isinstance(row, list) else ""
            raise InputError(f"{place}: expected an object with named fields, found {type(row).__name__}.{hint}")
        else:
            names = _lower_case(tuple(row))
            if len(set(names)) < len(row):
                raise InputError(f"{place}: two columns differ only by letter case or spaces. Rename one.")
            account.spellings.update(zip(names, row, strict=True))
            yield place, dict(zip(names, map(_without_nan, row.values()), strict=True))


@lru_cache(maxsize=64)
def _lower_case(names: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(map(column_name, names))


def _without_nan(value: Any) -> Any:
    return None if isinstance(value, float) and value != value else value


def _by_split_column(rows: Rows, files: list[Path], request: Request, account: Account) -> Rows:
    """Where no file or key names the split, a column may. Otherwise the rows are one split, and no other."""
    top = []
    for place, row in rows:
        top.append((place, row))
        if not isinstance(row, Skipped):
            break
    rows = chain(top, rows)
    if not top or isinstance(first := top[-1][1], Skipped) or account.split:
        yield from rows
    elif "split" in first:
        yield from _of_the_split(rows, request, account) if request.split else _of_any_split(rows, request, account)
    else:
        own = split_named_by(Path(files[0].name)) or "train"
        if request.split and usual_name(request.split) not in (usual_name(own), usual_name(files[0].stem)):
            raise InputError(
                f"{request.name} has no split {request.split!r}: it is one set of rows, with no column named split. "
                f"Drop {request.split_flag}, or name that split's file."
            )
        yield from rows


def _split_of(row: Row) -> str:
    return usual_name(str(row.get("split") or "").strip())


def _of_the_split(rows: Rows, request: Request, account: Account) -> Rows:
    wanted = usual_name(str(request.split))
    seen = dict[str, None]()
    account.split = wanted
    account.columns["split"] = None
    for place, row in rows:
        if isinstance(row, Skipped) or not any(row.values()):
            yield place, row
            continue
        seen[_split_of(row)] = None
        yield place, row if _split_of(row) == wanted else Skipped("in another split")
    account.took_split(request.choose_split(seen), list(filter(None, seen)))


def _of_any_split(rows: Rows, request: Request, account: Account) -> Rows:
    seen = set()
    for place, row in rows:
        if not isinstance(row, Skipped) and _split_of(row) in SPLIT_WORDS:
            seen.add(_split_of(row))
            if len(seen) > 1:
                account.warn(f"The column split names several splits. All were read; {request.split_flag} picks one.")
        yield place, row

"""Rows out of whatever `--data` names, each with its place for error messages."""

import glob
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path

from ...errors import InputError
from ..account import Account
from .files import file_rows
from .folders import files_in, matching_files, split_named_by
from .hub import declares_configs, hub_rows
from .opening import kind_of
from .request import BLANK, SPLIT_WORDS, LoadRequest, PlacedRow, RawRows, Row, Skipped, column_name, usual_split_name


def read_rows(request: LoadRequest, account: Account) -> Iterator[PlacedRow]:
    """Stream the rows in order, with column names in lower case and NaN as None. `account` gets the files and split."""
    request = replace(request, name=os.path.expanduser(request.name))
    files = _local_files(request, account)
    if files is None:
        return _normalize(hub_rows(request, account), account)
    if request.config:
        raise InputError(f"{request.name} has no configs: only a dataset card declares them. Drop --dataset-config.")
    account.paths = files
    raw_rows = chain.from_iterable(file_rows(path, request, account) for path in files)
    return _select_split(_normalize(raw_rows, account), files, request, account)


def _local_files(request: LoadRequest, account: Account) -> list[Path] | None:
    """Return the files to read, or None if `datasets` is to find them."""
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


def _normalize(rows: RawRows, account: Account) -> Iterator[PlacedRow]:
    """Check that each row has named columns, and give those their usual names."""
    for place, row in rows:
        if row is None:
            yield place, BLANK
        elif isinstance(row, Skipped):
            yield place, row
        elif isinstance(row, dict):
            names = _column_names(tuple(row))
            if len(set(names)) < len(row):
                raise InputError(f"{place}: two columns differ only by letter case or spaces. Rename one.")
            account.spellings.update(zip(names, map(str, row), strict=True))
            values = map(_nan_as_none, row.values())
            yield place, dict(zip(names, values, strict=True))
        else:
            hint = ' From pandas, write it with orient="records".' if isinstance(row, list) else ""
            raise InputError(f"{place}: expected an object with named fields, found {type(row).__name__}.{hint}")


@lru_cache(maxsize=64)
def _column_names(keys: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(map(column_name, keys))


def _nan_as_none(value: object) -> object:
    return None if isinstance(value, float) and value != value else value


def _select_split(
    rows: Iterator[PlacedRow], files: list[Path], request: LoadRequest, account: Account
) -> Iterator[PlacedRow]:
    """Go by the column `split`, where no file or key names the split. Without one, the rows are a single split."""
    first_row = None
    top = []
    for place, row in rows:
        top.append((place, row))
        if not isinstance(row, Skipped):
            first_row = row
            break
    rows = chain(top, rows)
    if first_row is None or account.split:
        yield from rows
    elif "split" not in first_row:
        _refuse_other_split(files[0], request)
        yield from rows
    elif request.split:
        yield from _keep_one_split(rows, request, account)
    else:
        yield from _keep_every_split(rows, request, account)


def _refuse_other_split(file: Path, request: LoadRequest) -> None:
    """Raise unless the split that was asked for is the one that the file's name gives."""
    if not request.split:
        return
    own_names = (split_named_by(Path(file.name)) or "train", file.stem)
    if usual_split_name(request.split) not in map(usual_split_name, own_names):
        raise InputError(
            f"{request.name} has no split {request.split!r}: it is one set of rows, with no column named split. "
            f"Drop {request.split_flag}, or name that split's file."
        )


def _split_of(row: Row) -> str:
    return usual_split_name(str(row.get("split") or "").strip())


def _keep_one_split(rows: Iterator[PlacedRow], request: LoadRequest, account: Account) -> Iterator[PlacedRow]:
    wanted = usual_split_name(str(request.split))
    splits: dict[str, None] = {}
    account.split = wanted
    account.note_read(["split"])
    for place, row in rows:
        if not isinstance(row, Skipped) and any(row.values()):
            split = _split_of(row)
            splits[split] = None
            if split != wanted:
                row = Skipped("in another split")
        yield place, row
    account.took_split(request.choose_split(splits), [split for split in splits if split])


def _keep_every_split(rows: Iterator[PlacedRow], request: LoadRequest, account: Account) -> Iterator[PlacedRow]:
    splits = set()
    for place, row in rows:
        if not isinstance(row, Skipped) and _split_of(row) in SPLIT_WORDS:
            splits.add(_split_of(row))
            if len(splits) > 1:
                account.warn(f"The column split names several splits. All were read; {request.split_flag} picks one.")
        yield place, row

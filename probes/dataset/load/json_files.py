"""Rows out of JSON: one a line, a list of them, or a table in one of the shapes that pandas writes."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from ...errors import InputError
from ..account import Account
from .opening import LONGEST_ROW, lines_of, open_text, too_long
from .request import BLANK, SPLIT_WORDS, NumberedRows, Request, column_name, usual_name

_BLOCK = 1 << 20
_MARK = re.compile(r"\S")
_AS_RECORDS = 'Write it with to_json(path, orient="records", lines=True).'


def json_rows(path: Path, request: Request, account: Account) -> NumberedRows:
    """The content decides, since `datasets` writes lines under the name .json, and pandas anything under any."""
    with open_text(path) as file:
        starts = (line for line in iter(lambda: file.readline(LONGEST_ROW), "") if line.strip())
        first = next(starts, "")
        is_list = first.lstrip().startswith("[")
        is_lines = not is_list and first.endswith("\n") and _is_json(first) and next(starts, None) is not None
    if is_lines or not first:
        yield from _lines(path)
        return
    with open_text(path) as file:
        if is_list:
            rows: Iterable[Any] | None = _list_items(file, path)
        else:
            content = _document(file, path)
            rows = _rows_in(content, path, request, account)
        if rows is None:
            yield "line 1", content
        for number, row in enumerate(rows or (), 1):
            yield f"item {number}", row


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except json.JSONDecodeError:
        return False
    return True


def _lines(path: Path) -> NumberedRows:
    for number, line in enumerate(lines_of(path), 1):
        try:
            yield f"line {number}", json.loads(line) if line.strip() else BLANK
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}: not JSON ({error.msg}, column {error.colno}).") from error


def _list_items(file: IO[str], path: Path) -> Iterator[Any]:
    """One at a time: as Python lists, the token ids of a whole file take ten times its size."""
    decoder = json.JSONDecoder()
    text = ""
    at = 0

    def next_mark() -> str:
        nonlocal text, at
        while not (found := _MARK.search(text, at)):
            text = file.read(_BLOCK)
            at = 0
            if not text:
                return ""
        at = found.start()
        return found[0]

    def next_item(place: str) -> Any:
        nonlocal text, at
        while True:
            try:
                item, at = decoder.raw_decode(text, at)
                return item
            except json.JSONDecodeError as error:
                if len(text) - at > LONGEST_ROW and error.msg.startswith("Unterminated"):
                    raise too_long(place) from error
                if len(text) - at > LONGEST_ROW or not (more := file.read(max(_BLOCK, len(text) - at))):
                    raise InputError(f"{place}: not JSON ({error.msg}).") from error
                text = text[at:] + more
                at = 0

    next_mark()
    for number in count(1):
        at += 1  # Past the bracket or the comma.
        if next_mark() == "]":
            break
        yield next_item(f"{path}, item {number}")
        if next_mark() == "]":
            break
        if next_mark() != ",":
            raise InputError(f"{path}, after item {number}: not JSON (a comma or the closing bracket is missing).")
    at += 1
    if next_mark():
        raise InputError(f"{path} goes on after its list ends. Give one list, or one object on each line.")


def _document(file: IO[str], path: Path) -> Any:
    try:
        return json.load(file)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from error
    except MemoryError as error:
        raise InputError(f"{path} is one JSON object, too large to hold in memory. {_AS_RECORDS}") from error


def _rows_in(content: Any, path: Path, request: Request, account: Account) -> Iterable[Any] | None:
    """The rows that one object holds, or None if it is a row itself."""
    if not isinstance(content, dict) or not content:
        return None
    if all(isinstance(value, dict) for value in content.values()):
        return _by_column_or_index(content, path, request)
    lists = {key: value for key, value in content.items() if isinstance(value, list)}
    if {"columns", "data"} <= lists.keys() and all(isinstance(row, list) for row in lists["data"]):
        if any(len(row) != len(lists["columns"]) for row in lists["data"]):
            raise InputError(f"{path}: a row of its data is not as long as its list of columns.")
        return (dict(zip(lists["columns"], row, strict=True)) for row in lists["data"])
    if not lists or (request.is_header(content) and (len(lists) < len(content) or _is_one_row(lists))):
        return None
    if any(key.casefold() in SPLIT_WORDS for key in lists) and not request.is_header(content):
        account.took_split(split := request.choose_split(lists), lists)
        return lists[split]
    tables = [key for key, value in lists.items() if value and isinstance(value[0], dict)]
    if len(tables) == 1:
        return lists[tables[0]]
    if tables:
        named = [key for key in tables if request.split and usual_name(key) == usual_name(request.split)]
        if not named:
            raise InputError(f"{path} holds several lists. Pass {request.split_flag} with one of {tables[:20]}.")
        account.took_split(named[0], tables)
        return lists[named[0]]
    if len({len(value) for value in lists.values()}) > 1:
        raise InputError(f"{path}: its lists {list(lists)[:8]} are not equally long, so they are no columns.")
    return (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))


def _is_one_row(lists: dict[str, list[Any]]) -> bool:
    """Whether these lists hold the messages or tokens of one example, and not an entry for each of many."""
    firsts = {column_name(key): value[0] for key, value in lists.items() if value}
    has_message = any(
        isinstance(each, dict) and {"role", "from"} & set(map(column_name, each)) for each in firsts.values()
    )
    return not firsts or has_message or any("ids" in key and isinstance(each, int) for key, each in firsts.items())


def _by_column_or_index(content: dict[str, dict[str, Any]], path: Path, request: Request) -> Iterable[Any]:
    """pandas writes {column: {index: value}} by default, and the reverse for orient="index"."""
    inner = dict.fromkeys(key for value in content.values() for key in value)
    outer_are_columns = request.is_header(content)
    inner_are_columns = request.is_header(inner)
    if outer_are_columns == inner_are_columns:
        outer_are_columns = all(map(str.isdecimal, inner))
        inner_are_columns = all(map(str.isdecimal, content))
    if outer_are_columns == inner_are_columns:
        raise InputError(
            f"{path}: cannot tell whether the columns are {list(content)[:4]} or {list(inner)[:4]}. "
            f"Name yours with a flag such as --text-column. Or: {_AS_RECORDS}"
        )
    if inner_are_columns:
        return content.values()
    return ({name: column.get(index) for name, column in content.items()} for index in inner)

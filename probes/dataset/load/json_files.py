"""Rows out of JSON: one a line, a list of them, or a table in one of the shapes that pandas writes.

Python's `json` decodes every value, and pandas turns tables into rows. The readers of pandas and pyarrow take text
for dates or numbers, and give each row the keys of all the others.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any, Literal

from ...errors import InputError
from ..account import Account
from .opening import LONGEST_ROW, lines_of, open_text, too_long
from .request import BLANK, SPLIT_WORDS, LoadRequest, RawRows, Row, column_name, usual_split_name

#: Characters of a list that are read at once.
_BLOCK = 1 << 20
_NOT_SPACE = re.compile(r"\S")
_AS_RECORDS = 'Write it with to_json(path, orient="records", lines=True).'


def json_rows(path: Path, request: LoadRequest, account: Account) -> RawRows:
    """Yield the rows of a JSON file. Its content decides its shape, since `datasets` writes lines under .json."""
    shape = _shape_of(path)
    if shape == "lines":
        yield from _line_rows(path)
    elif shape == "list":
        with open_text(path) as file:
            yield from _numbered(_ListStream(file, path).items())
    else:
        content = _load_document(path)
        rows = _rows_in(content, path, request, account)
        if rows is None:
            yield "line 1", content
        else:
            yield from _numbered(rows)


def _numbered(rows: Iterable[object]) -> RawRows:
    for number, row in enumerate(rows, 1):
        yield f"item {number}", row


def _shape_of(path: Path) -> Literal["lines", "list", "document"]:
    with open_text(path) as file:
        lines = iter(lambda: file.readline(LONGEST_ROW), "")
        filled_lines = (line for line in lines if line.strip())
        first = next(filled_lines, "")
        if first.lstrip().startswith("["):
            return "list"
        if not first or (first.endswith("\n") and next(filled_lines, "") and _is_json(first)):
            return "lines"
    return "document"


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except json.JSONDecodeError:
        return False
    return True


def _line_rows(path: Path) -> RawRows:
    for number, line in enumerate(lines_of(path), 1):
        try:
            row = json.loads(line) if line.strip() else BLANK
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}: not JSON ({error.msg}, column {error.colno}).") from error
        yield f"line {number}", row


class _ListStream:
    """Hands a JSON list to `json` an item at a time. Loaded whole, token ids take ten times the file's size.

    ijson would do this, but refuses NaN and integers past 64 bits, both of which `json.dump` writes.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file = file
        self.path = path
        self.decoder = json.JSONDecoder()
        self.buffer = ""
        self.position = 0

    def items(self) -> Iterator[object]:
        self._skip("[")
        for number in count(1):
            if self._skip("]"):
                break
            yield self._decode(f"{self.path}, item {number}")
            if not self._skip(",") and self._peek() != "]":
                raise InputError(
                    f"{self.path}, after item {number}: not JSON (a comma or the closing bracket is missing)."
                )
        if self._peek():
            raise InputError(f"{self.path} goes on after its list ends. Give one list, or one object on each line.")

    def _read_more(self) -> bool:
        """Drop what was decoded and at least double the rest. Return whether the file had more."""
        rest = self.buffer[self.position :]
        more = self.file.read(max(_BLOCK, len(rest)))
        self.buffer = rest + more
        self.position = 0
        return bool(more)

    def _peek(self) -> str:
        """Move past white space and return the next character, or "" at the end of the file."""
        while not (match := _NOT_SPACE.search(self.buffer, self.position)):
            self.position = len(self.buffer)
            if not self._read_more():
                return ""
        self.position = match.start()
        return match[0]

    def _skip(self, character: str) -> bool:
        """Move past the character if it comes next, and return whether it did."""
        if self._peek() != character:
            return False
        self.position += 1
        return True

    def _decode(self, place: str) -> object:
        while True:
            try:
                item, self.position = self.decoder.raw_decode(self.buffer, self.position)
                return item
            except json.JSONDecodeError as error:
                is_past_limit = len(self.buffer) - self.position > LONGEST_ROW
                if is_past_limit and error.msg.startswith("Unterminated"):
                    raise too_long(place) from error
                if is_past_limit or not self._read_more():
                    raise InputError(f"{place}: not JSON ({error.msg}).") from error


def _load_document(path: Path) -> object:
    try:
        with open_text(path) as file:
            return json.load(file)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from error
    except MemoryError as error:
        raise InputError(f"{path} is one JSON object, too large to hold in memory. {_AS_RECORDS}") from error


def _rows_in(content: object, path: Path, request: LoadRequest, account: Account) -> Iterable[object] | None:
    """Return the rows that one object holds, or None if it is a row itself."""
    if not isinstance(content, dict) or not content:
        return None
    if all(isinstance(value, dict) for value in content.values()):
        if _is_keyed_by_row(content, path, request):
            return content.values()
        return _table_rows(content)

    lists = {key: value for key, value in content.items() if isinstance(value, list)}
    if "columns" in lists and "data" in lists and all(isinstance(row, list) for row in lists["data"]):
        if any(len(row) != len(lists["columns"]) for row in lists["data"]):
            raise InputError(f"{path}: a row of its data is not as long as its list of columns.")
        if len(set(map(str, lists["columns"]))) < len(lists["columns"]):
            raise InputError(f"{path}: two columns have the same name. Rename one.")
        return _table_rows(lists["data"], columns=[str(name) for name in lists["columns"]])
    if not lists:
        return None
    if request.is_header(content):
        if len(lists) < len(content) or _is_one_row(lists):
            return None
    elif any(key.casefold() in SPLIT_WORDS for key in lists):
        return lists[request.take_split(lists, account)]

    row_lists = [key for key, value in lists.items() if value and isinstance(value[0], dict)]
    if row_lists:
        return lists[_choose_list(row_lists, path, request, account)]
    if len({len(value) for value in lists.values()}) > 1:
        raise InputError(f"{path}: its lists {list(lists)[:8]} are not equally long, so they are no columns.")
    return _table_rows(lists)


def _table_rows(table: dict[str, Any] | list[list[object]], columns: list[str] | None = None) -> list[Row]:
    """Return the rows of a table in any shape that `pandas.DataFrame` takes, with no value converted."""
    import pandas

    return pandas.DataFrame(table, columns=columns, dtype=object).to_dict("records")


def _choose_list(keys: list[str], path: Path, request: LoadRequest, account: Account) -> str:
    """Return the only key that holds rows, or the one that was asked for as a split."""
    if len(keys) == 1:
        return keys[0]
    for key in keys:
        if request.split and usual_split_name(key) == usual_split_name(request.split):
            account.took_split(key, keys)
            return key
    raise InputError(f"{path} holds several lists. Pass {request.split_flag} with one of {keys[:20]}.")


def _is_one_row(lists: dict[str, list[object]]) -> bool:
    """Return whether these lists hold the messages or tokens of one example, and not an entry for each of many."""
    first_items = {column_name(key): value[0] for key, value in lists.items() if value}
    for name, item in first_items.items():
        is_message = isinstance(item, dict) and any(column_name(key) in ("role", "from") for key in item)
        is_token_id = "ids" in name and isinstance(item, int)
        if is_message or is_token_id:
            return True
    return not first_items


def _is_keyed_by_row(content: dict[str, Row], path: Path, request: LoadRequest) -> bool:
    """Tell pandas' orient="index", {index: {column: value}}, from its default, which is the reverse."""
    inner_keys = dict.fromkeys(key for value in content.values() for key in value)
    outer_are_columns = request.is_header(content)
    inner_are_columns = request.is_header(inner_keys)
    if outer_are_columns == inner_are_columns:
        outer_are_columns = all(map(str.isdecimal, inner_keys))
        inner_are_columns = all(map(str.isdecimal, content))
    if outer_are_columns == inner_are_columns:
        raise InputError(
            f"{path}: cannot tell whether the columns are {list(content)[:4]} or {list(inner_keys)[:4]}. "
            f"Name yours with a flag such as --text-column. Or: {_AS_RECORDS}"
        )
    return inner_are_columns

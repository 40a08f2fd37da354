"""The rows of `--source`, left as a trainer was given them, so that it can prepare them as it does its own."""

from typing import Any

from ...errors import InputError
from ..load import BLANK, Cell, Row, Skipped
from .cells import as_list, parsed
from .columns import FORMATS, is_blank_row
from .examples import refuse_many_characters, refuse_many_tokens
from .messages import holds_messages
from .source import Source
from .tokens import BOUNDARY_COLUMNS

_LISTS = {"messages", "conversations", "history", "labels", "completion_mask", "assistant_masks", *BOUNDARY_COLUMNS}
_ANSWERS = ("completion", "chosen", "rejected")


def trainer_rows(source: Source) -> list[Row]:
    """Any columns are let through, since the trainer may have a formatting function for them. They come in lower
    case, and as the file spells them.

    A row that holds nothing comes as `{}`, so that the check knows the trainer may have made an example of it.
    """
    rows = list[Row]()
    reading = source.rows()
    account = source.account
    for place, row in reading:
        if isinstance(row, Skipped):
            account.skip(row.reason, place)
        elif _holds_nothing(row):
            account.skip(BLANK.reason, place)
            rows.append({})
        else:
            try:
                rows.append(_with_lists(row))
                _refuse_long(rows[-1])
                rows[-1] |= {str(account.spellings[name]): value for name, value in rows[-1].items()}
            except InputError as error:
                raise InputError(f"{place}: {error}") from error
            account.formats["they stand"] += 1
            account.columns.update(dict.fromkeys(row))
            if is_blank_row(row, FORMATS):
                account.warnings["Empty text is an example to TRL's trainers, and is skipped for any other."] += 1
    account.whole = True
    return rows


def _holds_nothing(row: Row) -> bool:
    """Blank, and without even empty text, which a trainer would close with EOS and train on."""
    has_text = any(isinstance(row.get(name), str) for each in FORMATS for name in each.columns)
    return is_blank_row(row, FORMATS) and not has_text


def _with_lists(row: Row) -> Row:
    """The lists that a table holds as text."""
    is_chat = holds_messages(row.get("prompt")) or holds_messages(row.get("chosen"))
    values: Row = {}
    for name, value in row.items():
        if isinstance(value, str) and (name in _LISTS or name.endswith("_ids")) and value.lstrip().startswith("["):
            value = as_list(value)
        elif isinstance(value, Cell) and is_chat and name in ("prompt", *_ANSWERS) and holds_messages(value):
            value = parsed(value)
        values[name] = str(value) if isinstance(value, Cell) else value
    return values


def _refuse_long(row: Row) -> None:
    refuse_many_characters(max(map(_characters, row.values())))
    if isinstance(row.get("input_ids"), list):
        refuse_many_tokens(len(row["input_ids"]))


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(_characters(value.get(key)) for key in ("content", "value", "text"))
    if isinstance(value, list) and value and isinstance(value[0], str | dict):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0

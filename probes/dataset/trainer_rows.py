"""The rows of `--source`, left as a trainer was given them, so that it can prepare them as it does its own."""

from ..errors import InputError
from .examples import refuse_many_characters, refuse_many_tokens
from .formats.cells import as_list, parse_cell
from .formats.columns import FORMAT_COLUMNS, FORMATS, is_blank_row
from .formats.messages import holds_messages
from .formats.tokens import BOUNDARY_COLUMNS
from .load import BLANK, CsvCell, Row, Skipped
from .source import Source

_LIST_COLUMNS = {
    "messages",
    "conversations",
    "history",
    "labels",
    "completion_mask",
    "assistant_masks",
    *BOUNDARY_COLUMNS,
}
#: These hold either text or messages.
_TURN_COLUMNS = ("prompt", "completion", "chosen", "rejected")


def trainer_rows(source: Source) -> list[Row]:
    """Return all the rows of a source, with each column both in lower case and as the file spells it.

    Any columns are let through, since the trainer may have a formatting function for them. A row that holds
    nothing comes as `{}`, so that the check knows that the trainer may have made an example of it.
    """
    rows: list[Row] = []
    placed_rows = source.rows()
    account = source.account
    for place, row in placed_rows:
        if isinstance(row, Skipped):
            account.skip(row.reason, place)
            continue
        if _holds_nothing(row):
            account.skip(BLANK.reason, place)
            rows.append({})
            continue
        try:
            values = _parse_lists(row)
            _refuse_long(values)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        as_spelled = {account.spellings[name]: value for name, value in values.items()}
        rows.append(values | as_spelled)
        account.formats["they stand"] += 1
        account.note_read(row)
        if is_blank_row(row, FORMATS):
            account.warnings["Empty text is an example to TRL's trainers, and is skipped for any other."] += 1
    account.whole = True
    return rows


def _holds_nothing(row: Row) -> bool:
    """Return whether the row is blank and lacks even empty text, which a trainer would close with EOS and train on."""
    has_text = any(isinstance(row.get(name), str) for name in FORMAT_COLUMNS)
    return is_blank_row(row, FORMATS) and not has_text


def _parse_lists(row: Row) -> Row:
    """Return the row with the lists that a table holds as text turned into lists."""
    is_chat = holds_messages(row.get("prompt")) or holds_messages(row.get("chosen"))
    values: Row = {}
    for name, value in row.items():
        is_list_column = name in _LIST_COLUMNS or name.endswith("_ids")
        if is_list_column and isinstance(value, str) and value.lstrip().startswith("["):
            values[name] = as_list(value)
        elif not isinstance(value, CsvCell):
            values[name] = value
        elif is_chat and name in _TURN_COLUMNS and holds_messages(value):
            values[name] = parse_cell(value)
        else:
            values[name] = str(value)
    return values


def _refuse_long(row: Row) -> None:
    refuse_many_characters(max(map(_count_characters, row.values())))
    if isinstance(row.get("input_ids"), list):
        refuse_many_tokens(len(row["input_ids"]))


def _count_characters(value: object) -> int:
    """Count the characters of a text, a message, or a list of either."""
    if isinstance(value, dict):
        return sum(_count_characters(value.get(key)) for key in ("content", "value", "text"))
    if isinstance(value, list) and value and isinstance(value[0], str | dict):
        return sum(map(_count_characters, value))
    return len(value) if isinstance(value, str) else 0

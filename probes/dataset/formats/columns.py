"""Which format a row is in, by its columns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...errors import InputError
from ..load import Row
from .cells import is_blank

FormatKind = Literal["tokens", "preference", "completion", "chat", "text", "instances", "turn"]


@dataclass(frozen=True)
class Format:
    kind: FormatKind
    columns: tuple[str, ...]

    def is_within(self, columns: Collection[str]) -> bool:
        """Return whether all its columns are among these."""
        return all(name in columns for name in self.columns)

    def is_filled_by(self, row: Row) -> bool:
        """Return whether the row has a value for each of its columns, and not only blank ones."""
        if self.columns[0] not in row:
            return False
        values = [row.get(name) for name in self.columns]
        if any(value is None for value in values) or all(map(is_blank, values)):
            return False
        # An empty `input` is usual beside an instruction. Without one, the row has lost its question.
        return not (self.columns[0] == "input" and is_blank(values[0]))


#: In the order they are tried. TRL's own come first, since its trainers read those and no other column.
FORMATS = [
    Format("tokens", ("input_ids",)),
    Format("preference", ("chosen", "rejected")),
    Format("preference", ("chosen_response", "rejected_response")),
    Format("preference", ("response", "rejected_response")),
    Format("preference", ("messages", "rejected_response")),
    Format("preference", ("messages", "rejected_messages")),
    Format("completion", ("prompt", "completion")),
    Format("chat", ("messages",)),
    Format("chat", ("conversations",)),
    Format("text", ("text",)),
    Format("chat", ("conversation",)),
    Format("instances", ("instruction", "instances")),
    Format("turn", ("instruction", "output")),
    Format("turn", ("instruction", "response")),
    Format("turn", ("question", "answer")),
    Format("turn", ("question", "response")),
    Format("turn", ("prompt", "response")),
    Format("turn", ("query", "response")),
    Format("turn", ("query", "answer")),
    Format("turn", ("problem", "solution")),
    Format("turn", ("input", "output")),
]
FORMAT_COLUMNS = {name for row_format in FORMATS for name in row_format.columns}
#: Columns that belong to an example wherever they stand, however short their values are.
_CONTENT = FORMAT_COLUMNS | {
    *("system", "system_prompt", "history", "context", "tools", "functions", "documents", "reasoning", "labels"),
    *("image", "images", "audio", "audios", "video", "videos", "pixel_values", "loss_mask", "cu_seqlens"),
}
#: Text from this many characters on is no label. Without a space, in ASCII, it is a hash or an address.
_PROSE_LENGTH = 40
COLUMN_FLAGS = (
    "--text-column, --messages-column, --ids-column, --prompt-column with --completion-column, "
    "or --chosen-column with --rejected-column"
)


@dataclass
class Fields:
    """A row that remembers which of its columns were read, and what the user should hear about it."""

    row: Row
    taken: list[str] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)

    def take(self, name: str) -> Any:
        """Return a column's value, and count the column as read."""
        self.taken.append(name)
        return self.row[name]

    def has(self, name: str) -> bool:
        """Return whether the column holds something that has not been read yet."""
        return name not in self.taken and not is_blank(self.row.get(name))

    def first_of(self, *names: str) -> str | None:
        """Return the first of these columns that holds something unread."""
        return next(filter(self.has, names), None)

    def unread(self) -> dict[str, bool]:
        """Return the columns that are left, each with whether it looks like part of the example."""
        return {name: name in _CONTENT or _holds_prose(value) for name, value in self.row.items() if self.has(name)}


def _holds_prose(value: object) -> bool:
    if isinstance(value, str):
        return len(value) >= _PROSE_LENGTH and (" " in value or not value.isascii())
    if isinstance(value, dict):
        return any(map(_holds_prose, value.values()))
    return isinstance(value, list) and any(map(_holds_prose, value[:8]))


def is_blank_row(row: Row, formats: Sequence[Format]) -> bool:
    """Return whether nothing stands where an example would. An id beside it does not count."""
    example_columns: list[str] = []
    for row_format in formats:
        if row_format.is_within(row):
            example_columns += row_format.columns
    return all(is_blank(row[name]) for name in example_columns or row)


def format_of(row: Row, formats: Sequence[Format], previous: Format | None) -> Format | None:
    """Return the first format that the row fills, or None for a blank row. `previous` is that of the row before."""
    for row_format in formats:
        if row_format.is_filled_by(row):
            return row_format
    if is_blank_row(row, formats):
        return None
    partly_filled = [row_format for row_format in formats if row_format.is_within(row)]
    if previous and any(name in row for name in previous.columns):
        partly_filled.insert(0, previous)
    if partly_filled:
        missing = next(name for name in partly_filled[0].columns if is_blank(row.get(name)))
        raise InputError(f"{missing!r} is missing.")
    raise InputError(
        f"the columns {list(row)[:10]} are not a known format, or not the ones named. Pass {COLUMN_FLAGS}."
    )

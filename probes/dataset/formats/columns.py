"""Which format a row is in, by its columns."""

from collections.abc import Sequence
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
#: Columns that belong to an example wherever they stand, however short their values are.
_CONTENT = {name for each in FORMATS for name in each.columns} | {
    *("system", "system_prompt", "history", "context", "tools", "functions", "documents", "reasoning", "labels"),
    *("image", "images", "audio", "audios", "video", "videos", "pixel_values", "loss_mask", "cu_seqlens"),
}
#: Text from this many characters on is no label. Without a space, in ASCII, it is a hash or an address.
_PROSE = 40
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
        self.taken.append(name)
        return self.row[name]

    def has(self, name: str) -> bool:
        """Whether the column holds something that has not been read yet."""
        return name not in self.taken and not is_blank(self.row.get(name))

    def first_of(self, *names: str) -> str | None:
        return next(filter(self.has, names), None)

    def unread(self) -> dict[str, bool]:
        """The columns that are left, each with whether it looks like part of the example."""
        return {name: name in _CONTENT or _holds_prose(value) for name, value in self.row.items() if self.has(name)}


def _holds_prose(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) >= _PROSE and (" " in value or not value.isascii())
    if isinstance(value, dict):
        return any(map(_holds_prose, value.values()))
    return isinstance(value, list) and any(map(_holds_prose, value[:8]))


def is_blank_row(row: Row, formats: Sequence[Format]) -> bool:
    """Whether nothing stands where an example would. An id beside it does not count."""
    known = [name for each in formats if row.keys() >= set(each.columns) for name in each.columns]
    return all(is_blank(row[name]) for name in known or row)


def format_of(row: Row, formats: Sequence[Format], earlier: Format | None) -> Format | None:
    """The first format that the row fills, or None for a blank row. `earlier` is that of the row before."""
    for each in formats:
        if each.columns[0] in row:
            values = [row.get(name) for name in each.columns]
            # An empty `input` is usual beside an instruction. Without one, the row has lost its question.
            is_unasked = each.columns[0] == "input" and is_blank(values[0])
            if all(value is not None for value in values) and not all(map(is_blank, values)) and not is_unasked:
                return each
    if is_blank_row(row, formats):
        return None
    begun = [each for each in formats if row.keys() >= set(each.columns)]
    if earlier and row.keys() & set(earlier.columns):
        begun.insert(0, earlier)
    if begun:
        raise InputError(f"{next(name for name in begun[0].columns if is_blank(row.get(name)))!r} is missing.")
    raise InputError(
        f"the columns {list(row)[:10]} are not a known format, or not the ones named. Pass {COLUMN_FLAGS}."
    )

"""What every reader is asked for, and what it hands back."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ...errors import InputError
from ..account import Account

Row = dict[str, Any]
#: What a reader yields: values that should be rows, each behind its place for error messages.
RawRows = Iterator[tuple[str, Any]]

#: The words that name a split in a file's path.
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "eval": "eval",
    "evaluation": "eval",
    "test": "test",
    "testing": "test",
}


class CsvCell(str):
    """Text out of a CSV or TSV file, where a list can only be written as text."""


@dataclass(frozen=True)
class Skipped:
    """Stands in the place of a row that holds no example."""

    reason: str


BLANK = Skipped("blank")
#: A row behind its place, such as "a.jsonl, line 3".
PlacedRow = tuple[str, Row | Skipped]


def column_name(name: object) -> str:
    """Return a column's name in lower case, with underscores for spaces."""
    return "_".join(str(name).casefold().split())


def usual_split_name(split: str) -> str:
    """Return `validation` for `Dev`, and so on."""
    return SPLIT_WORDS.get(split.casefold(), split.casefold())


@dataclass(frozen=True)
class LoadRequest:
    name: str
    #: Whether columns of these names hold examples. It tells a header from a title.
    holds_examples: Callable[[list[str]], bool]
    split: str | None = None
    config: str | None = None
    #: Whether the rows are for evaluation, which changes the default split and the flag that picks another.
    evaluation: bool = False

    @property
    def split_flag(self) -> str:
        return "--eval-split" if self.evaluation else "--split"

    def is_header(self, names: Iterable[object]) -> bool:
        return self.holds_examples([column_name(name) for name in names])

    def choose_split(self, splits: Collection[str]) -> str:
        """Return the split that was asked for, else the only one, else the usual one."""
        if self.split and self.split in splits:
            return self.split
        if self.split:
            wanted_names = [self.split]
        elif len(splits) == 1:
            return next(iter(splits))
        elif self.evaluation:
            wanted_names = ["validation", "eval", "test"]
        else:
            wanted_names = ["train"]
        for wanted in wanted_names:
            matches = [split for split in splits if usual_split_name(split) == usual_split_name(wanted)]
            if len(matches) == 1:
                return matches[0]
        raise InputError(
            f"{self.name} has no split {wanted_names[0]!r}. Pass {self.split_flag} with one of {list(splits)[:20]}."
        )

    def take_split(self, splits: Collection[str], account: Account) -> str:
        """Choose a split, and note it and the others in the account."""
        split = self.choose_split(splits)
        account.took_split(split, splits)
        return split

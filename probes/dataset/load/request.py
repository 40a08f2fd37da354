"""What every reader is asked for, and what it hands back."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ...errors import InputError

Row = dict[str, Any]
#: Rows, each behind its place for error messages.
NumberedRows = Iterator[tuple[str, Any]]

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


class Cell(str):
    """Text out of a CSV or TSV file, where a list can only be written as text."""


@dataclass(frozen=True)
class Skipped:
    """Stands in the place of a row that holds no example."""

    reason: str


BLANK = Skipped("blank")


def column_name(name: Any) -> str:
    return "_".join(str(name).casefold().split())


def usual_name(split: str) -> str:
    return SPLIT_WORDS.get(split.casefold(), split.casefold())


@dataclass(frozen=True)
class Request:
    name: str
    #: Whether columns of these names hold examples. It tells a header from a title.
    knows: Callable[[list[str]], bool]
    split: str | None = None
    config: str | None = None
    #: Whether the rows are for evaluation, which changes the default split and the flag that picks another.
    evaluation: bool = False

    @property
    def split_flag(self) -> str:
        return "--eval-split" if self.evaluation else "--split"

    def is_header(self, names: Iterable[Any]) -> bool:
        return self.knows([column_name(name) for name in names])

    def choose_split(self, splits: Collection[str]) -> str:
        """The split that was asked for, else the only one, else the usual one."""
        if not self.split and len(splits) == 1:
            return next(iter(splits))
        if self.split in splits:
            return str(self.split)
        defaults = ["validation", "eval", "test"] if self.evaluation else ["train"]
        for wanted in [self.split] if self.split else defaults:
            found = [split for split in splits if usual_name(split) == usual_name(wanted)]
            if len(found) == 1:
                return found[0]
        raise InputError(
            f"{self.name} has no split {self.split or defaults[0]!r}. "
            f"Pass {self.split_flag} with one of {list(splits)[:20]}."
        )

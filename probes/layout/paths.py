"""`Paths`: where each example lies in a batch whose examples share tokens. It must import without torch."""

from collections.abc import Iterator
from typing import Any

from ..errors import InputError

_FORM = (
    "Paths takes each example's token numbers in its row, like [[0, 1, 2, 3], [0, 1, 4, 5]]; for several rows, one "
    "such list per row"
)


class Paths:
    """Each example's columns, in reading order. A token may read those before it on its path, and no others.

        column    0 1 2 3 4 5
        token     p p a a b b        Paths([[0, 1, 2, 3], [0, 1, 4, 5]])

    For several rows, give one such list a row. Columns on no path are padding.
    """

    def __init__(self, paths: Any) -> None:
        given = as_lists(paths.rows if isinstance(paths, Paths) else paths)
        if not isinstance(given, list) or not given or not all(isinstance(item, list) for item in given):
            raise InputError(f"{_FORM}.")
        is_one_row = any(type(column) is int for item in given for column in item)
        #: By row, by example, its columns.
        self.rows: list[list[list[int]]] = [given] if is_one_row else given
        for path in (path for row in self.rows for path in row):
            if not isinstance(path, list) or not path or not all(type(c) is int and c >= 0 for c in path):
                raise InputError(f"{_FORM}. Each path needs one or more token numbers, counted from 0.")

    def __iter__(self) -> Iterator[Any]:
        """Yield the paths of a single row, or else the rows, as they are given."""
        return iter(self.rows[0] if len(self.rows) == 1 else self.rows)

    def __len__(self) -> int:
        return len(list(self.__iter__()))

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Paths) and self.rows == other.rows

    def __repr__(self) -> str:
        return f"Paths({list(self)})"


def as_lists(value: object) -> Any:
    """Return nested lists in place of tensors, arrays, tuples and ranges."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [item if type(item) is int else as_lists(item) for item in value]
    return value

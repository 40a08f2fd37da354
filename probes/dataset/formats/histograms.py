"""A table of lengths and counts, which stands in for examples that are not at hand."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from ...errors import InputError
from ..account import Account
from ..examples import MAX_TOKENS
from ..load import BLANK, PlacedRow, Skipped
from .cells import is_blank
from .columns import Fields, Format

_COLUMNS = ("length", "count")
#: 300, 300.0, or 3e+05 as R writes it. Not 3.000 or 3,000, which are 3 in some countries.
_NUMBER = re.compile(r"\d{1,12}(\.00?)?|\d(\.\d+)?e\+?(0?\d|1[01])", re.IGNORECASE)


def is_histogram(columns: Collection[str], formats: Iterable[Format]) -> bool:
    """Return whether the columns are a histogram's. Beside an example, a length and a count only describe it."""
    if not all(name in columns for name in _COLUMNS):
        return False
    return not any(row_format.is_within(columns) for row_format in formats)


def read_histogram(rows: Iterable[PlacedRow], account: Account) -> Counter[int]:
    """Return how many examples there are of each length."""
    histogram = Counter[int]()
    for place, row in rows:
        if isinstance(row, Skipped):
            account.skip(row.reason, place)
            continue
        if all(is_blank(row.get(name)) for name in _COLUMNS):
            account.skip(BLANK.reason, place)
            continue
        fields = Fields(dict.fromkeys(_COLUMNS) | row)
        length = _whole_number(fields.take("length"), f"{place}: length")
        count = _whole_number(fields.take("count"), f"{place}: count")
        account.note_unread(fields.unread())
        if length > MAX_TOKENS or (count and not length):
            raise InputError(f"{place}: an example cannot have a length of {length:,}. The limit is {MAX_TOKENS:,}.")
        histogram[length] += count
        account.formats["a histogram of lengths"] += 1
    if not histogram.total():
        raise InputError(f"{account.name} holds no examples.")
    account.note_read(_COLUMNS)
    account.examples = histogram.total()
    account.whole = True
    return Counter({length: count for length, count in histogram.items() if count})


def _whole_number(value: object, what: str) -> int:
    text = "" if is_blank(value) else str(value).strip()
    if not _NUMBER.fullmatch(text) or not float(text).is_integer():
        raise InputError(f"{what} must be a plain whole number, not {text[:40]!r}.")
    return int(float(text))

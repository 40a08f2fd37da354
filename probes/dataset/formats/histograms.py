"""A table of lengths and counts, which stands in for examples that are not at hand."""

import re
from collections import Counter
from collections.abc import Iterable

from ...errors import InputError
from ..load import BLANK, Account, Row, Skipped
from .cells import is_blank
from .columns import Fields, Format
from .examples import MAX_TOKENS

_COLUMNS = ("length", "count")
#: 300, 300.0, or 3e+05 as R writes it. Not 3.000 or 3,000, which are 3 in some countries.
_NUMBER = re.compile(r"\d{1,12}(\.00?)?|\d(\.\d+)?e\+?(0?\d|1[01])", re.IGNORECASE)


def is_histogram(columns: Iterable[str], formats: Iterable[Format]) -> bool:
    """Beside an example, a length and a count only describe it."""
    names = set(columns)
    return names >= set(_COLUMNS) and not any(names >= set(each.columns) for each in formats)


def read_histogram(rows: Iterable[tuple[str, Row | Skipped]], account: Account) -> Counter[int]:
    """How many examples there are of each length."""
    histogram = Counter[int]()
    for place, row in rows:
        if isinstance(row, Skipped) or all(is_blank(row.get(name)) for name in _COLUMNS):
            account.skip(row.reason if isinstance(row, Skipped) else BLANK.reason, place)
            continue
        fields = Fields(dict.fromkeys(_COLUMNS) | row)
        length, count = (_whole_number(fields.take(name), f"{place}: {name}") for name in _COLUMNS)
        account.note_unread(fields.unread())
        if length > MAX_TOKENS or (count and not length):
            raise InputError(f"{place}: an example cannot have a length of {length:,}. The limit is {MAX_TOKENS:,}.")
        histogram[length] += count
        account.formats["a histogram of lengths"] += 1
    if not histogram.total():
        raise InputError(f"{account.name} holds no examples.")
    account.columns.update(dict.fromkeys(_COLUMNS))
    account.examples = histogram.total()
    account.whole = True
    return +histogram


def _whole_number(value: object, what: str) -> int:
    text = "" if is_blank(value) else str(value).strip()
    if not _NUMBER.fullmatch(text) or not float(text).is_integer():
        raise InputError(f"{what} must be a plain whole number, not {text[:40]!r}.")
    return int(float(text))

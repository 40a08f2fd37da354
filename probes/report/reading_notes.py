"""What was read of the user's data, in sentences. Every kind of record that read any ends with them."""

from collections.abc import Iterator
from typing import Any

from .text import printable

#: A sentence names this many files or columns. The record names more.
_NAMED = 8


def read_notes(accounts: list[dict[str, Any]]) -> list[str]:
    """Return the sentences for each dataset. `accounts` is a record's `environment["read"]`."""
    return [printable(note) for account in accounts for note in _notes(account)]


def _notes(account: dict[str, Any]) -> Iterator[str]:
    yield " ".join([_where(account), _rows(account), _columns(account)])
    if account["content_unread"]:
        yield (
            f"WARNING: Not read, though it looks like part of the examples: {_listed(account['content_unread'])}. "
            "If you train on it, name its column with a flag such as --text-column, or move it into the examples."
        )
    if len(account["formats"]) > 1:
        yield "WARNING: The rows are in several formats. TRL's trainers take all of them to be like the first."
    for warning in account["warnings"]:
        rows = f" ({_count(warning['rows'], 'row')})" if warning["rows"] else ""
        yield f"WARNING: {warning['message']}{rows}"


def _where(account: dict[str, Any]) -> str:
    parts = [f"config {account['config']}"] if account["config"] else []
    if account["split"]:
        others = f" (not {_listed(account['other_splits'])})" if account["other_splits"] else ""
        parts.append(f"split {account['split']}{others}")
    else:
        parts.append("no splits")
    if account["files"] and not account["name"].endswith(account["files"][0]):
        parts.append(f"{_count(account['file_count'], 'file')}: {_listed(account['files'], account['file_count'])}")
    purpose = f" as the source of {account['phase']}" if "phase" in account else ""
    text = f"Read {account['name']}{purpose}, {', '.join(parts)}."
    if account["files_unread"]:
        text += f" Files not read: {_listed(account['files_unread'], account['unread_file_count'])}."
    return text


def _rows(account: dict[str, Any]) -> str:
    formats = account["formats"]
    kept = f"{_count(account['rows_kept'], 'row')} kept"
    if len(formats) == 1:
        kept += f" as {next(iter(formats))}"
    else:
        counts = [f"{rows:,} as {row_format}" for row_format, rows in formats.items()]
        kept += f" ({'; '.join(counts)})"
    if account["examples"] not in (None, account["rows_kept"]):
        kept += f", giving {_count(account['examples'], 'example')}"

    reasons = []
    for entry in account["skipped"]:
        place = entry["first"].removeprefix(account["name"]).lstrip("/, ")
        reasons.append(f"{entry['rows']:,} {entry['reason']}, first at {place}")
    skipped = f"{account['rows_skipped']:,} skipped"
    if reasons:
        skipped += f" ({'; '.join(reasons)})"
    start = "" if account["whole"] else "Only the first rows were needed: "
    return f"{start}{kept}; {skipped}."


def _columns(account: dict[str, Any]) -> str:
    text = f"Columns read: {_listed(account['columns'])}."
    return f"{text} Not read: {_listed(account['columns_unread'])}." if account["columns_unread"] else text


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _listed(names: list[str], total: int = 0) -> str:
    """List the first names, and count the rest. `total` is their number where `names` is cut short."""
    more = max(total, len(names)) - _NAMED
    text = ", ".join(name[:80] for name in names[:_NAMED])
    return f"{text} and {more:,} more" if more > 0 else text

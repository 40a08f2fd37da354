"""A record as a short Markdown summary, ready to paste into a bug report."""

import re

from ..results import Record
from .summary import summarize


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|$~&@#]|(?<!\w)_|_(?!\w))", r"\\\1", text)


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def markdown(record: Record) -> str:
    summary = summarize(record)
    rows = [summary.columns, ["---"] * len(summary.columns), *summary.rows]
    parts = [
        f"### {_escaped(summary.title)}",
        *(f"**{_escaped(text)}**" for text in (summary.finding, summary.conclusion) if text),
        _escaped(summary.how),
        _fenced(summary.code) if summary.code else "",
        "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in rows),
    ]
    names_by_account: dict[str, list[str]] = {}
    for name, lines in summary.details:
        names_by_account.setdefault("\n".join(f"{label:<8} {text}" for label, text in lines), []).append(name)
    parts += [_fenced(f"{', '.join(names)}\n{account}") for account, names in names_by_account.items()]
    parts += [_escaped(note) for note in summary.notes] + [_escaped(summary.setting)]
    command = record["environment"].get("command")
    if command:
        parts.append(f"To reproduce:\n\n{_fenced(command)}")
    return "\n\n".join(filter(None, parts)) + "\n"

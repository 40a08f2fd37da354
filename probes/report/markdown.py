"""A record as a short Markdown summary, ready to paste into a bug report."""

import re
from typing import Any

from ..results import Record
from .summary import summarize
from .text import printable
from .wording import Summary


def markdown(record: Record) -> str:
    summary = summarize(record)
    blocks = [f"### {_escaped(summary.title)}"]
    blocks += [f"**{_escaped(text)}**" for text in (summary.finding, summary.conclusion) if text]
    blocks.append(_escaped(summary.how))
    if summary.code:
        blocks.append(_fenced(summary.code))
    blocks.append(_table(summary))
    blocks += _details(summary)
    blocks += [_escaped(note) for note in summary.notes]
    blocks.append(_escaped(summary.setting))
    blocks.append(_versions(record["environment"]))
    command = record["environment"].get("command")
    if command:
        blocks.append(f"To reproduce:\n\n{_fenced(command)}")
    return "\n\n".join(block for block in blocks if block) + "\n"


def _versions(environment: dict[str, Any]) -> str:
    """Return every version that the record holds, and which commit of the model was read."""
    entries = [f"{name} {version}" for name, version in environment.get("versions", {}).items()]
    for key in ("model", "revision", "base_model", "base_revision"):
        if environment.get(key):
            entries.append(f"{key} {environment[key]}")
    for name, versions in environment.get("run", {}).get("versions", {}).items():
        entries.append(f"{name} {' or '.join(versions)} (in the finished run)")
    if not entries:
        return ""
    return "Versions:\n\n" + _fenced("\n".join(map(printable, entries)))


def _table(summary: Summary) -> str:
    rule = ["---"] * len(summary.columns)
    rows = [summary.columns, rule, *summary.rows]
    return "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in rows)


def _details(summary: Summary) -> list[str]:
    """Return a block for each result's details. Results whose details are the same share one."""
    names_by_text: dict[str, list[str]] = {}
    for name, lines in summary.details:
        text = "\n".join(f"{label:<8} {line}" for label, line in lines)
        names_by_text.setdefault(text, []).append(name)
    return [_fenced(f"{', '.join(names)}\n{text}") for text, names in names_by_text.items()]


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|$~&@#]|(?<!\w)_|_(?!\w))", r"\\\1", text)


def _fenced(text: str) -> str:
    """Put text in a code block whose fence is longer than any run of backticks in it."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{text}\n{fence}"

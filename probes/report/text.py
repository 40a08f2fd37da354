"""Results as plain text. Whatever came from a user's data stays inert."""

import re
import unicodedata
from typing import Any

from ..results import Finding, Result


def printable(text: Any) -> str:
    """Write control and direction characters as escapes, so that they cannot act on a terminal."""
    return "".join(
        repr(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs") or re.match("[\u202a-\u202e\u2066-\u2069]", char)
        else char
        for char in str(text)
    )


def headline(result: Result) -> str:
    if result.verdict != "isolated":
        severity = "error" if result.verdict in ("leaks", "differs") else None
        return next((f.message for f in result.findings if severity in (None, f.severity)), "")
    if "not-packed" in result.codes:
        return "Nothing is packed here, and the rows do not affect each other."
    count = result.measures.get("examples")
    return f"The {count or 'packed'} examples do not affect each other, and each computes as it does alone."


def cause(result: Result) -> Finding | None:
    """The finding that says why, and how to fix it."""
    fixable = [f for f in result.findings if f.severity == "error" and f.fix]
    return next((f for f in fixable if f.tried), fixable[0] if fixable else None)


def where(result: Result) -> str:
    modules = [name or "the model's own forward" for name in result.measures.get("modules", [])]
    return "".join(modules[:1]) + (f", and {len(modules) - 1} more" if len(modules) > 1 else "")


def _token(result: Result, row: int, column: int) -> str:
    place = f"row {row}, " * (result.measures["shape"][0] > 1) + f"column {column}"
    texts = result.evidence.get("tokens")
    return f'{place} ("{texts[row * result.evidence["width"] + column].strip(" ")}")' if texts else place


def lines(result: Result, *, notes: bool = True) -> list[tuple[str, str]]:
    """(label, text) for everything worth saying about a result, the verdict first."""
    first, why, measures = headline(result), cause(result), result.measures
    found = [(result.verdict.upper(), first)]
    if where(result):
        found.append(("where", where(result)))
    if tokens := measures.get("worst_tokens"):
        reach = f"; it reaches {measures['reach']} token(s) into the example" if "reach" in measures else ""
        found.append(("worst", f"{_token(result, *tokens['reader'])} reads {_token(result, *tokens['source'])}{reach}"))
    if why and result.verdict in ("leaks", "differs"):
        found += [("why", f"{why.message} [{why.code}]"), ("fix", why.fix or "")]
    for finding in result.findings:
        told = finding.message == first or (finding is why and result.verdict in ("leaks", "differs"))
        if not told and (notes or finding.severity == "error"):
            found.append((finding.severity, f"{finding.message} [{finding.code}]"))
            found += [("fix", finding.fix)] if finding.fix else []
    return [(label, printable(text)) for label, text in found]


def describe(result: Result) -> str:
    rows = lines(result)
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join([f"{printable(result.name)}:", *(f"{label:<{width}}{text}" for label, text in rows)])

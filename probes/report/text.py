"""Results as plain text. Whatever came from a user's data stays inert."""

import re
import unicodedata
from typing import Any

from ..codes import CODES
from ..measures import WEIGHT_GRADIENTS
from ..results import Finding, Result
from .quoting import UNQUOTED

NOT_PACKED = "not packed, as far as can be told"


def printable(text: Any) -> str:
    """Write control and direction characters as escapes, so that they cannot act on a terminal."""
    return "".join(
        repr(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs") or re.match("[\u202a-\u202e\u2066-\u2069]", char)
        else char
        for char in str(text)
    )


def headline(result: Result) -> str:
    """The worst thing found; or, if there is none, how far the all-clear goes."""
    errors = [finding for finding in result.findings if finding.severity == "error"]
    if result.verdict == "isolated" and not errors:
        return all_clear(result)
    if result.verdict in ("unsupported", "inconclusive"):
        reasons = [f for f in result.findings if f.code in CODES and CODES[f.code].shows in ("refused", "blind")]
        return next((finding.message for finding in (*reasons, *result.findings)), "")
    return errors[0].message if errors else ""


def is_packed(result: Result) -> bool:
    """Whether some row was seen to hold two examples, in any model call."""
    measures = result.measures
    if "packed" in measures:
        return measures["packed"]
    sizes = [(call.get("examples"), call.get("shape")) for call in measures.get("calls", [])]
    has_packed_call = any(examples and shape and examples > shape[0] for examples, shape in sizes)
    return has_packed_call or "lengths" not in measures or any(len(row) > 1 for row in measures["lengths"])


def verdict_words(result: Result) -> str:
    """The verdict, or what stands for it where `isolated` would be a pass about nothing."""
    return NOT_PACKED if not result.status and not is_packed(result) else result.verdict


def all_clear(result: Result) -> str:
    count = result.measures.get("examples", "packed")
    sentence = f"The {count} examples do not affect each other, and each computes as it does alone."
    is_compared = "gradient_gap" in result.measures or "loss_weight_ratios" in result.measures
    if {"loss-weights", "loss-couples-examples"} & set(result.codes):
        sentence += " The loss does not weigh them as it would unpacked."
    elif is_compared and WEIGHT_GRADIENTS not in result.not_covered:
        sentence = sentence.replace("each computes as it does", "each computes and is trained as it is")
    if not is_packed(result):
        sentence = f"This is {NOT_PACKED}: no row was seen to hold two examples. The rows do not affect each other."
    return f"{sentence} {gaps(result)}".strip()


def gaps(result: Result) -> str:
    return f"Not covered: {'; '.join(result.not_covered)}." if result.not_covered else ""


def cause(result: Result) -> Finding | None:
    """The finding that says why, and how to fix it."""
    fixable = [f for f in result.findings if f.severity == "error" and f.fix]
    return next((f for f in fixable if f.tried), fixable[0] if fixable else None)


def modules_at_fault(result: Result) -> list[str]:
    return [printable(name) or "the model's own forward" for name in result.measures.get("modules", [])]


def where(result: Result) -> str:
    modules = modules_at_fault(result)
    return "".join(modules[:1]) + (f", and {len(modules) - 1} more" if len(modules) > 1 else "")


def _token(result: Result, row: int, column: int) -> str:
    place = f"row {row}, column {column}" if result.measures["shape"][0] > 1 else f"column {column}"
    texts = result.evidence.get("tokens")
    text = texts[row * result.evidence["width"] + column] if texts else UNQUOTED
    return place if text == UNQUOTED else f'{place} ("{text.strip(" ")}")'


def lines(result: Result, *, notes: bool = True) -> list[tuple[str, str]]:
    """(label, text) for everything worth saying about a result, the worst first."""
    first = headline(result)
    measures = result.measures
    why = cause(result) if result.verdict in ("leaks", "differs") else None
    lead = next((finding for finding in result.findings if finding.message == first), None)
    found = [(result.verdict.upper(), first)]
    if lead and result.verdict == "isolated":
        found = [("ERROR", f"{first} [{lead.code}]")]
    if where(result):
        found.append(("where", where(result)))
    tokens = measures.get("worst_tokens")
    if tokens:
        reach = f"; it reaches {measures['reach']} token(s) into the example" if "reach" in measures else ""
        found.append(("worst", f"{_token(result, *tokens['reader'])} reads {_token(result, *tokens['source'])}{reach}"))
    if why and why is not lead:
        found += [("why", f"{why.message} [{why.code}]"), ("fix", why.fix or "")]
    elif lead and lead.fix:
        found.append(("fix", lead.fix))
    if lead and result.verdict == "isolated":
        found.append(("isolated", all_clear(result)))
    for finding in result.findings:
        if finding is not lead and finding is not why and (notes or finding.severity == "error"):
            found.append((finding.severity, f"{finding.message} [{finding.code}]"))
            if finding.fix:
                found.append(("fix", finding.fix))
    return [(label, printable(text)) for label, text in found]


def describe(result: Result) -> str:
    rows = lines(result)
    width = max(len(label) for label, _ in rows) + 2
    return "\n".join([f"{printable(result.name)}:", *(f"{label:<{width}}{text}" for label, text in rows)])

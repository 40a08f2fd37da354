"""Results as plain text. Whatever came from a user's data stays inert."""

import re
import unicodedata

from ..codes import CODES
from ..results import Finding, Result
from .keys import is_not_covered
from .quoting import UNQUOTED

NOT_PACKED = "not packed, as far as can be told"
_DIRECTION_MARK = re.compile("[\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """Write control and direction characters as escapes, so that they cannot act on a terminal."""
    return "".join(map(_escape_control, str(text)))


def _escape_control(character: str) -> str:
    if unicodedata.category(character) in ("Cc", "Cs") or _DIRECTION_MARK.match(character):
        return repr(character)[1:-1]
    return character


def lead_finding(result: Result) -> Finding | None:
    """Return the finding to open with: why there is no answer, or else the first error."""
    if result.verdict in ("unsupported", "inconclusive"):
        candidates = [finding for finding in result.findings if _explains_no_answer(finding)] or result.findings
    else:
        candidates = [finding for finding in result.findings if finding.severity == "error"]
    return candidates[0] if candidates else None


def _explains_no_answer(finding: Finding) -> bool:
    return finding.code in CODES and CODES[finding.code].shows in ("refused", "blind")


def headline(result: Result) -> str:
    """Return the worst thing found; or, if there is none, how far the all-clear goes."""
    lead = lead_finding(result)
    if lead:
        return lead.message
    return all_clear(result) if result.verdict == "isolated" else ""


def is_packed(result: Result) -> bool:
    """Return whether some row was seen to hold two examples, in any model call."""
    measures = result.measures
    if "packed" in measures:
        return measures["packed"]
    for call in measures.get("calls", []):
        if call.get("examples") and call.get("shape") and call["examples"] > call["shape"][0]:
            return True
    return "lengths" not in measures or any(len(row) > 1 for row in measures["lengths"])


def is_weighted_otherwise(result: Result) -> bool:
    """Return whether the loss weighs the examples otherwise than it would unpacked."""
    return "loss-weights" in result.codes or "loss-couples-examples" in result.codes


def verdict_words(result: Result) -> str:
    """Return the verdict, or what stands for it where `isolated` would be a pass about nothing."""
    return NOT_PACKED if not result.status and not is_packed(result) else result.verdict


def all_clear(result: Result) -> str:
    """Say what a verdict of `isolated` has shown, and what it does not cover."""
    examples = f"The {result.measures.get('examples', 'packed')} examples"
    if "batches" in result.measures:
        examples += " of the probed batch"
    apart = f"{examples} do not affect each other"
    shared = result.measures.get("shared_tokens")
    if shared:
        apart = f"{examples} share {shared:,} token(s), and do not otherwise affect each other"
    loss_was_compared = "gradient_gap" in result.measures or "loss_weight_ratios" in result.measures
    if not is_packed(result):
        sentence = f"This is {NOT_PACKED}: no row was seen to hold two examples. The rows do not affect each other."
    elif is_weighted_otherwise(result):
        sentence = (
            f"{apart}, and each gives the same outputs as alone. But the loss weights them differently than unpacked."
        )
    elif loss_was_compared and not is_not_covered(result, "unpacked-gradients"):
        sentence = f"{apart}, and each gives the same outputs and gradients as alone."
    else:
        sentence = f"{apart}, and each gives the same outputs as alone."
    return " ".join(filter(None, [sentence, reach_sentence(result), gaps(result)]))


def reach(result: Result) -> str:
    """Say how many of a trainer's batches the verdict rests on, as in "all 500 batches audited, 4 probed"."""
    batches = result.measures.get("batches")
    if not batches:
        return ""
    audited = batches["audited"]
    total = batches["total"]
    if total is None:
        extent = "the first batch" if audited == 1 else f"the first {audited:,} batches"
    elif audited != total:
        extent = f"{audited:,} of {total:,} batches"
    else:
        extent = "the 1 batch" if total == 1 else f"all {total:,} batches"
    if result.measures.get("made_up_data"):
        extent += " of made-up examples"
    phrase = f"{extent} audited, {batches['probed']:,} probed"
    watched = result.measures.get("watched", {})
    if watched.get("steps"):
        phrase += f"; {watched['steps']:,} step(s) watched, with {watched['spot_checks']:,} spot check(s)"
    return phrase


def reach_sentence(result: Result) -> str:
    phrase = reach(result)
    return f"This run: {phrase}." if phrase else ""


def gaps(result: Result) -> str:
    """Name the parts of the step that the verdict does not speak for."""
    return f"Not covered: {'; '.join(result.not_covered)}." if result.not_covered else ""


def cause(result: Result) -> Finding | None:
    """Return the finding that says why, and how to fix it. One whose fix was tried comes first."""
    fixable = [finding for finding in result.findings if finding.severity == "error" and finding.fix]
    candidates = [finding for finding in fixable if finding.tried] or fixable
    return candidates[0] if candidates else None


def modules_at_fault(result: Result) -> list[str]:
    return [printable(name) or "the model's own forward" for name in result.measures.get("modules", [])]


def lines(result: Result, *, notes: bool = True) -> list[tuple[str, str]]:
    """Return (label, text) for everything worth saying about a result, the worst first.

    Without `notes`, warnings and remarks are left out.
    """
    lead = lead_finding(result)
    why = cause(result) if result.verdict in ("leaks", "differs") else None
    if lead and result.verdict == "isolated":
        rows = [("ERROR", _with_code(lead))]
    else:
        rows = [(result.verdict.upper(), headline(result))]
    modules = modules_at_fault(result)
    if modules:
        more = f", and {len(modules) - 1} more" if len(modules) > 1 else ""
        rows.append(("where", modules[0] + more))
    if result.measures.get("worst_tokens"):
        rows.append(("worst", _worst_tokens(result)))
    if why and why is not lead:
        rows.append(("why", _with_code(why)))
        rows.append(("fix", why.fix or ""))
    elif lead and lead.fix:
        rows.append(("fix", lead.fix))
    if lead and result.verdict == "isolated":
        rows.append(("isolated", all_clear(result)))
    for finding in result.findings:
        if finding is lead or finding is why:
            continue
        if notes or finding.severity == "error":
            rows.append((finding.severity, _with_code(finding)))
            if finding.fix:
                rows.append(("fix", finding.fix))
    return [(label, printable(text)) for label, text in rows]


def _with_code(finding: Finding) -> str:
    return f"{finding.message} [{finding.code}]"


def _worst_tokens(result: Result) -> str:
    tokens = result.measures["worst_tokens"]
    sentence = f"{_name_token(result, *tokens['reader'])} depends on {_name_token(result, *tokens['source'])}"
    sentence += ", counted from 0 in the row"
    if "reach" in result.measures:
        sentence += f"; the leak changes {_tokens_reached(result)}"
        if result.measures.get("shared_tokens"):
            sentence += ", including its prefix"
    return sentence


def _tokens_reached(result: Result) -> str:
    reached = result.measures["reach"]
    reader = result.measures["worst_pair"][0]
    lengths = [length for row in result.measures.get("lengths", []) for length in row]
    if reader > len(lengths):
        return f"the first {reached} token(s) of example {reader}"
    if reached >= lengths[reader - 1]:
        return f"all of example {reader}"
    return f"the first {reached} of the {lengths[reader - 1]} tokens of example {reader}"


def _name_token(result: Result, row: int, column: int) -> str:
    place = f"token {column} of row {row}" if result.measures["shape"][0] > 1 else f"token {column}"
    texts = result.evidence.get("tokens")
    text = texts[row * result.evidence["width"] + column] if texts else UNQUOTED
    return place if text == UNQUOTED else f'{place} ("{text.strip(" ")}")'


def describe(result: Result) -> str:
    """Return a result as its name and a table of labelled lines."""
    rows = lines(result)
    width = max(len(label) for label, _ in rows) + 2
    table = [f"{label:<{width}}{text}" for label, text in rows]
    return "\n".join([f"{printable(result.name)}:", *table])

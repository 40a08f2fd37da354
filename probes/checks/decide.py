"""From evidence to a verdict. `isolated` is never the default: each required probe has to say so."""

from collections.abc import Sequence
from dataclasses import replace

from ..codes import Outcome, finding
from ..evidence import Evidence
from ..measures import Coverage
from ..results import VERDICTS, Result, Verdict

REQUIRED = frozenset({"outputs", "inputs", "gradient", "swap", "solo"})
_GRAVEST_FIRST: dict[Outcome, Verdict] = {
    "leaks": "leaks",
    "differs": "differs",
    "refused": "unsupported",
    "blind": "inconclusive",
}


def verdict_shown(evidence: Sequence[Evidence]) -> Verdict | None:
    """The gravest that any probe saw. None if all are content, which alone earns no `isolated`."""
    seen = {each.outcome for each in evidence}
    return next((verdict for outcome, verdict in _GRAVEST_FIRST.items() if outcome in seen), None)


def decide(evidence: Sequence[Evidence]) -> Verdict:
    shown = verdict_shown(evidence)
    if shown:
        return shown
    passed = {each.probe for each in evidence if each.outcome == "clean"}
    if not passed >= REQUIRED:
        return "inconclusive"
    return "isolated"


def apply_strict(result: Result) -> Result:
    """Turn an `isolated` that leaves something out into `inconclusive`."""
    if result.verdict != "isolated" or not result.not_covered:
        return result
    message = f"Nothing crossed, but strict asks for the whole step. Not covered: {'; '.join(result.not_covered)}."
    return replace(result, verdict="inconclusive", findings=[finding("not-covered", message), *result.findings])


def worst_first(result: Result) -> tuple[bool, int]:
    return result.status != 1, VERDICTS.index(result.verdict)


def coverage_of(evidence: Sequence[Evidence]) -> list[Coverage]:
    """Every part once, in the order that it was first named."""
    entries = {(entry["part"], entry["state"]): entry for each in evidence for entry in each.coverage}
    return list(entries.values())

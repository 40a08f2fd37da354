"""From evidence to a verdict. `isolated` is never the default: each required probe has to say so."""

from collections.abc import Sequence
from dataclasses import replace

from ..codes import Outcome, finding
from ..evidence import Evidence
from ..results import VERDICTS, Result, Verdict
from .table import PROBES

REQUIRED = frozenset(probe.name for probe in PROBES if probe.required)
_GRAVEST_FIRST: dict[Outcome, Verdict] = {
    "leaks": "leaks",
    "differs": "differs",
    "refused": "unsupported",
    "blind": "inconclusive",
}


def decide(evidence: Sequence[Evidence]) -> Verdict:
    """Return the verdict on one model call."""
    shown = verdict_shown(evidence)
    if shown is not None:
        return shown
    passed = {item.probe for item in evidence if item.outcome == "clean"}
    return "isolated" if passed >= REQUIRED else "inconclusive"


def verdict_shown(evidence: Sequence[Evidence]) -> Verdict | None:
    """Return the gravest verdict that any probe saw. None if all are content, which alone earns no `isolated`."""
    outcomes = {item.outcome for item in evidence}
    return next((verdict for outcome, verdict in _GRAVEST_FIRST.items() if outcome in outcomes), None)


def apply_strict(result: Result) -> Result:
    """Turn an `isolated` that leaves something out into `inconclusive`."""
    if result.verdict != "isolated" or not result.not_covered:
        return result
    message = (
        "No leak was found, but strict mode needs the whole step to be checked. Not covered: "
        f"{'; '.join(result.not_covered)}."
    )
    return replace(result, verdict="inconclusive", findings=[finding("not-covered", message), *result.findings])


def worst_first(result: Result) -> tuple[bool, int]:
    """Return a sort key: results with an error come first, and then the graver verdicts."""
    return result.status != 1, VERDICTS.index(result.verdict)

"""Keeping the examples' text and token ids out of a report."""

from dataclasses import replace
from typing import Any

from ..results import Report

#: Stands in a figure for a token whose text is not shown.
UNQUOTED = "·"


def without_text(report: Report) -> Report:
    """Return a copy whose figures show where each token is, but not which token it is."""
    results = [replace(result, evidence=_without_text(result.evidence)) for result in report]
    return replace(report, results=results)


def _without_text(evidence: dict[str, Any]) -> dict[str, Any]:
    evidence = dict(evidence)
    if "tokens" in evidence:
        evidence["tokens"] = [UNQUOTED] * len(evidence["tokens"])
    if "loss" in evidence:
        examples = [example | {"tokens": None} for example in evidence["loss"]["examples"]]
        evidence["loss"] = evidence["loss"] | {"examples": examples}
    return evidence

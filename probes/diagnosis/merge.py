"""Merging the results of a step's model calls and of its loss into one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from ..checks.decide import verdict_shown
from ..codes import CODES
from ..evidence import Evidence
from ..loss.result import LossResult
from ..measures import distinct, stand_in_notes
from ..results import VERDICTS, Finding, Result, Severity, Verdict


@dataclass(frozen=True)
class CallResult:
    """What the probes made of one model call."""

    name: str | None
    result: Result
    trained: bool


def worst_verdict(calls: Sequence[CallResult]) -> Verdict:
    return min((call.result.verdict for call in calls), key=VERDICTS.index)


def merge_results(
    name: str,
    calls: Sequence[CallResult],
    loss: LossResult | None,
    known: Sequence[Evidence],
    *,
    loss_covers_outputs: bool,
    quote_tokens: bool,
) -> Result:
    """Return the worst verdict, with all the findings and gaps, and the measures of the worst call.

    With `loss_covers_outputs`, nothing but `loss` reads the calls' outputs, so what it covers of them is all that
    matters.
    """
    evidence = list(known) if loss is None else [loss.evidence, *known]
    verdict = min(worst_verdict(calls), verdict_shown(evidence) or "isolated", key=VERDICTS.index)
    findings = _findings(calls, evidence, loss, verdict)
    coverage = [entry for call in calls for entry in call.result.measures.get("coverage", [])]
    if loss is not None and loss.run is not None:
        closed = ("loss", "end-of-forward", "output") if loss_covers_outputs else ("loss", "end-of-forward")
        coverage = [entry for entry in coverage if entry.get("key") not in closed]
        findings = [finding for finding in findings if finding.code != "head-not-probed"]
    coverage = distinct([*coverage, *(entry for item in evidence for entry in item.coverage)])

    worst = min(calls, key=_worst_first).result
    measures = worst.measures.copy()
    for item in reversed(evidence):
        measures.update(item.measures)
    measures["coverage"] = coverage
    measures["stand_ins"] = stand_in_notes(coverage)
    if any(call.name for call in calls):
        measures["calls"] = [_described(call) for call in calls]

    figure_data = dict(worst.evidence)
    loss_figure = None if loss is None else loss.figure_data(quote_tokens=quote_tokens)
    if loss_figure:
        figure_data["loss"] = loss_figure
    return Result(name, verdict, findings, measures, figure_data)


def with_evidence(result: Result, evidence: Sequence[Evidence]) -> Result:
    """Return the result with what is known beyond its step, such as of the run's other batches."""
    verdict = min(result.verdict, verdict_shown(evidence) or "isolated", key=VERDICTS.index)
    findings = list(dict.fromkeys([*result.findings, *(finding for item in evidence for finding in item.findings)]))
    findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
    measures = result.measures.copy()
    for item in evidence:
        measures.update(item.measures)
    coverage = distinct([*measures.get("coverage", []), *(entry for item in evidence for entry in item.coverage)])
    measures["coverage"] = coverage
    measures["stand_ins"] = stand_in_notes(coverage)
    return Result(result.name, verdict, findings, measures, result.evidence)


def _described(call: CallResult) -> dict[str, Any]:
    """Return this call's entry in `measures["calls"]`."""
    entry = {"name": call.name, "verdict": call.result.verdict, "trained": call.trained}
    return entry | {key: call.result.measures.get(key) for key in ("examples", "shape", "arguments")}


def _findings(
    calls: Sequence[CallResult], evidence: Sequence[Evidence], loss: LossResult | None, verdict: Verdict
) -> list[Finding]:
    """Return the gravest findings first, and among those the ones that give the verdict."""
    of_calls = list(_findings_of_calls(calls))
    of_step = list(dict.fromkeys(finding for item in evidence for finding in item.findings))
    calls_decide = verdict != "isolated" and verdict == worst_verdict(calls)
    findings = [*of_calls, *of_step] if calls_decide else [*of_step, *of_calls]
    if loss is not None:
        findings = [finding for finding in findings if loss.confirms(finding)]
    if verdict in ("leaks", "differs"):
        findings.sort(key=lambda finding: CODES[finding.code].shows != verdict)
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))


def _findings_of_calls(calls: Sequence[CallResult]) -> Iterator[Finding]:
    """Yield each finding with the name of its call. A remark that several calls share is made once."""
    remarked: set[str] = set()
    for call in sorted(calls, key=_worst_first):
        for finding in call.result.findings:
            if len(calls) == 1:
                yield replace(finding, call=call.name)
            elif CODES[finding.code].shows != "clean" or finding.tried:
                yield replace(finding, message=f"In {call.name}: {finding.message}", call=call.name)
            elif finding.code not in remarked:
                yield replace(finding, call=call.name)
        remarked.update(call.result.codes)


def _worst_first(call: CallResult) -> tuple[int, bool]:
    return VERDICTS.index(call.result.verdict), not call.trained

"""One result for a whole step, out of those of its model calls and of its loss."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from torch import nn

from ..checks.decide import held_back, verdict_shown
from ..checks.options import Options
from ..codes import CODES, finding
from ..errors import CannotProbe
from ..evidence import Evidence
from ..loss.explaining import add_gap, is_borne_out
from ..loss.objective import objective_of
from ..loss.probe import probe_loss
from ..loss.result import LossResult
from ..measures import END_OF_FORWARD, THE_LOSS, Coverage
from ..results import VERDICTS, Finding, Result, Severity, Verdict
from ..runtime.call import Call
from ..runtime.distributed.lockstep import current, from_every_rank, from_leader, in_step
from ..runtime.distributed.replicas import on_each_portion


@dataclass(frozen=True)
class Examined:
    """One model call of a step, and what the probes made of it."""

    #: None where the call is all there is, as in `check`.
    name: str | None
    result: Result
    #: Whether the loss is trained through it.
    trained: bool = True


def judge_returned_loss(call: Call, result: Result, options: Options) -> LossResult | None:
    """The loss probe on what the model itself returns. None if it returns no loss, or could not be called."""
    wanted = bool(result.measures.get("returns_loss")) and "non-finite" not in result.codes
    if not (any(from_every_rank(wanted)) if current() else wanted):
        return None

    def judge(portion: Call) -> LossResult:
        judged = probe_loss(objective_of(portion), int(options.seed), quick=options.quick)
        add_gap(judged, from_leader(result.verdict, portion.tokens.device))
        return judged

    try:
        found = on_each_portion(call, lambda portion: portion.run_preserving_state(lambda: judge(portion)))
    except CannotProbe:  # The call's own result says why.
        return None
    return min(found, key=lambda judged: (not judged.has_error, judged.run is not None)) if wanted else None


def all_ranks_together(model: nn.Module, name: str, work: Callable[[], Result]) -> Result:
    """The result of `work`. Where a sharded model's ranks part ways in it, each gets the reason instead."""
    try:
        with in_step(model):
            return work()
    except CannotProbe as reason:
        return Result(name, "inconclusive", [finding("cannot-probe", str(reason))])


def worst_verdict(calls: Sequence[Examined]) -> Verdict:
    return min((each.result.verdict for each in calls), key=VERDICTS.index)


def whole_step(
    name: str,
    calls: Sequence[Examined],
    judged: LossResult | None,
    options: Options,
    *,
    known: Sequence[Evidence] = (),
    real_loss: bool = False,
) -> Result:
    """`known` is what the caller has found out about the step. With `real_loss`, nothing but `judged` reads the
    calls' outputs, so whatever it covers of them is all that matters.
    """
    evidence = [*([judged.evidence] if judged else []), *known]
    lead = min(calls, key=_worst_first).result
    verdict = min(worst_verdict(calls), verdict_shown(evidence) or "isolated", key=VERDICTS.index)
    findings = _findings(
        calls, list(dict.fromkeys(each for item in evidence for each in item.findings)), judged, verdict
    )
    coverage = [entry for each in calls for entry in each.result.measures.get("coverage", [])]
    coverage += [entry for item in evidence for entry in item.coverage]
    if judged is not None and judged.run is not None:
        own = [entry for item in evidence for entry in item.coverage]
        coverage = [entry for entry in coverage if entry in own or not _is_in_the_loss(entry, real_loss)]
        findings = [each for each in findings if each.code != "head-not-probed"]
    coverage = list({(entry["part"], entry["state"]): entry for entry in coverage}.values())

    measures = lead.measures.copy()
    for item in reversed(evidence):
        measures.update(item.measures)
    measures["coverage"] = coverage
    measures["stand_ins"] = [entry["note"] for entry in coverage if entry["state"] == "stand-in"]
    result = Result(name, verdict, findings, measures, dict(lead.evidence))
    if judged is not None and (picture := judged.picture(quotes=options.explain)):
        result.evidence["loss"] = picture
    if options.strict and verdict == "isolated" and result.not_covered:
        result.verdict, result.findings = "inconclusive", [held_back(result.not_covered), *findings]
    return result


def listed(calls: Sequence[Examined]) -> list[dict[str, Any]]:
    """What `measures["calls"]` holds."""
    return [
        {"name": each.name, "verdict": each.result.verdict, "trained": each.trained}
        | {key: each.result.measures.get(key) for key in ("examples", "shape", "arguments")}
        for each in calls
    ]


def _is_in_the_loss(entry: Coverage, real_loss: bool) -> bool:
    """Whether this is a gap in a call's coverage that running the loss closes."""
    of_outputs = real_loss and entry["part"].startswith(("output", "the entry of output"))
    return entry["state"] == "not-covered" and (entry["part"] in (THE_LOSS, END_OF_FORWARD) or of_outputs)


def _findings(
    calls: Sequence[Examined], of_step: list[Finding], judged: LossResult | None, verdict: Verdict
) -> list[Finding]:
    """The gravest first, and among those the ones that give the verdict."""
    of_calls = list(_named(calls))
    findings = [*of_calls, *of_step] if worst_verdict(calls) == verdict != "isolated" else [*of_step, *of_calls]
    findings = [each for each in findings if judged is None or is_borne_out(each, judged)]
    findings.sort(key=lambda each: verdict in ("leaks", "differs") and CODES[each.code].shows != verdict)
    return sorted(findings, key=lambda each: get_args(Severity).index(each.severity))


def _named(calls: Sequence[Examined]) -> Iterator[Finding]:
    """Each finding with the name of its call. A remark that several calls share is made once."""
    remarked: set[str] = set()
    for each in sorted(calls, key=_worst_first):
        for new in each.result.findings:
            if len(calls) == 1:
                yield replace(new, call=each.name)
            elif CODES[new.code].shows != "clean" or new.tried:
                yield replace(new, message=f"In {each.name}: {new.message}", call=each.name)
            elif new.code not in remarked:
                yield replace(new, call=each.name)
        remarked |= set(each.result.codes)


def _worst_first(each: Examined) -> tuple[int, bool]:
    return VERDICTS.index(each.result.verdict), not each.trained

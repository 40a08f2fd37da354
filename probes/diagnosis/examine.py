"""The way from a call to its result: audit, probe, decide, and then explain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from ..checks import scope
from ..checks.batch_audit import audit_batch
from ..checks.decide import coverage_of, decide, worst_first
from ..checks.label_audit import audit_labels
from ..checks.locate import locate
from ..checks.loop import Probed, probe
from ..checks.options import Options
from ..checks.sharing import Computation, Recall
from ..codes import CODES, finding
from ..errors import CannotProbe, quote
from ..evidence import Evidence
from ..layout.layout import Layout
from ..layout.pytrees import fingerprint
from ..measures import Measures
from ..results import Finding, Result, Severity, Verdict
from ..runtime.call import Call
from ..runtime.distributed.replicas import on_each_replica
from ..runtime.passes import Pass
from ..runtime.skip_logits import LogitsNeeded
from .causes import Trial, Trials, find_causes, with_fix_for_refusal
from .explain.figures import Figures, attributions, gather_figures
from .pairs import Pairs, find_pairs


@dataclass
class Shared:
    """What one batch of a survey leaves for the next."""

    trials: Trials = field(default_factory=Trials)
    #: By verdict and output. Modes that give the same bits have the same figures.
    figures: dict[tuple[Verdict, str], Figures] = field(default_factory=dict)
    #: By what the model does with the tokens. None where every batch is to be probed by itself.
    computations: dict[str, Computation] | None = None
    #: Gets each result before the diagnosis starts.
    on_result: Callable[[Result], None] = lambda result: None


def examine(
    call: Call, name: str, options: Options, *, known: Sequence[Evidence] = (), shared: Shared | None = None
) -> Result:
    """`known` is what the caller has found out about the rest of the step. It counts towards the verdict."""
    shared = shared or Shared()

    def on(portion: Call) -> Result:
        asked = replace(options, known_unpacked=True) if call.replicas > 1 and call.layout.count > 1 else options
        return portion.run_preserving_state(
            lambda: _examine(portion, name, asked, known, shared if call.replicas == 1 else Shared())
        )

    try:
        return _worst_replica(on_each_replica(call, on))
    except CannotProbe as reason:
        result = _result(
            call, name, [Evidence.from_findings("set-up", [finding("cannot-probe", str(reason))]), *known], options
        )
        shared.on_result(result)
        return result


def _worst_replica(results: list[Result]) -> Result:
    worst = min(results, key=worst_first)
    if len(results) > 1:
        message = f"DataParallel deals the rows to {len(results)} replicas. This is replica {results.index(worst)}."
        worst.findings.append(finding("worst-of-several", message))
        named = {entry["part"] for entry in worst.measures["coverage"] if entry["state"] != "probed"}
        others = {
            entry["part"]: entry
            for each in results
            for entry in each.measures["coverage"]
            if entry["state"] != "probed"
        }
        worst.measures["coverage"] += [entry for part, entry in others.items() if part not in named]
    return worst


def _examine(call: Call, name: str, options: Options, known: Sequence[Evidence], shared: Shared) -> Result:
    audit = _audit(call)
    found = probe(call, options, recall=Recall(name, shared.computations))
    shared.trials.by_batch[fingerprint(call.batch)] = Trial.of(found)
    evidence = [*known, *scope.set_up(call, options), *found.evidence, audit]
    if decide(evidence) == "isolated":
        evidence += scope.limits(found, options)
    result = _result(call, name, evidence, options)
    result.measures.update(found.measures)
    result.measures["dtype"] = str(found.runner.dtype).removeprefix("torch.")
    same = found.recall.source
    if same is not None:
        message = f"Under {name} the model computes the same as under {same}, so the two share their probes."
        result.findings.append(finding("same-computation", message))
        result.measures["same_as"] = same
    shared.on_result(result)
    try:
        pairs = _diagnose(result, found, audit, options, shared) if options.diagnose else None
        if options.explain and found.packed and decide(found.evidence) in ("leaks", "differs", "isolated"):
            _add_figures(result, found, found.packed, pairs, options, shared)
    except (Exception, LogitsNeeded) as error:
        message = f"The verdict stands, but its explanation is incomplete. {quote(error)}"
        result.findings.append(finding("explanation-failed", message))
    result.findings.sort(key=lambda each: get_args(Severity).index(each.severity))
    return result


def _add_figures(
    result: Result, found: Probed, packed: Pass, pairs: Pairs | None, options: Options, shared: Shared
) -> None:
    key = (result.verdict, fingerprint({"outputs": packed.values}))
    worst = (pairs.reader, pairs.source) if pairs else None
    if key not in shared.figures:
        seen = found.measures
        is_apart = not found.leaks and seen.get("swap_change") == 0 and seen["swap_pairs"] == result.measures["pairs"]
        shared.figures[key] = gather_figures(found.runner, packed, worst, is_apart=is_apart)
    figures = shared.figures[key]
    if options.attributes and worst and pairs and pairs.share and "attributions" not in figures.evidence:
        figures.evidence |= attributions(found.runner, packed, *worst)
    result.measures.update(figures.measures)
    result.evidence |= figures.evidence


def _audit(call: Call) -> Evidence:
    try:
        return Evidence.from_findings("audit", [*audit_batch(call), *audit_labels(call)])
    except Exception as error:
        return Evidence.from_findings(
            "audit", [finding("probe-failed", f"The batch audit could not finish. {quote(error)}")]
        )


def _result(call: Call, name: str, evidence: list[Evidence], options: Options) -> Result:
    verdict = decide(evidence)
    coverage = coverage_of(evidence)
    layout = call.layout
    findings: list[Finding] = []
    # What decides the verdict comes first. Two probes that saw the same thing say so once.
    for each in sorted(evidence, key=lambda each: (each.outcome != "leaks", each.outcome == "clean")):
        told = {earlier.code for earlier in findings if CODES[earlier.code].shows == "leaks"}
        findings += [new for new in each.findings if new.code not in told and new not in findings]
    measures = Measures(
        examples=layout.count,
        tokens=sum(layout.lengths),
        shape=list(layout.shape),
        lengths=layout.row_lengths,
        pairs=layout.pairs,
        arguments=sorted(key for key, value in call.batch.items() if value is not None),
        backend=call.backend,
        training=call.model.training,
        causal=call.causal,
        coverage=coverage,
        stand_ins=[entry["note"] for entry in coverage if entry["state"] == "stand-in"],
        modules=[],
        skipped=[],
    )
    read = {key: aux.owner for key, aux in layout.aux_inputs.items() if aux.is_content}
    if read:
        measures["side_inputs"] = {key: (owner[owner >= 0].unique() + 1).tolist() for key, owner in read.items()}
    if call.source is not None:
        measures["source_lengths"] = Layout(call.source).row_lengths
    for each in evidence:
        measures.update(each.measures)
    return Result(name, verdict, findings, measures)


def _diagnose(result: Result, found: Probed, audit: Evidence, options: Options, shared: Shared) -> Pairs | None:
    """Add where, between which examples and why. Each step is kept if a later one fails."""
    if result.verdict == "unsupported" and options.try_fixes:
        place = result.codes.index("model-refused")
        result.findings[place : place + 1] = with_fix_for_refusal(
            result.findings[place], found.runner.call, shared.trials, options
        )
    if not any(each.violations for each in found.evidence):
        return None
    call = found.runner.call
    modules = found.recall.answer("modules", lambda: locate(found)) if found.leaks else locate(found)
    result.measures["modules"] = [call.names[module] for module in modules]
    measured = [new for each in found.evidence if each.violations for new in each.findings if new.severity == "error"]
    if modules:
        where = call.names[modules[0]]
        result.findings = [replace(each, module=where) if each in measured else each for each in result.findings]
    if not options.try_fixes or result.verdict not in ("leaks", "differs"):
        return None

    pairs = found.recall.answer("pairs", lambda: find_pairs(found))
    if pairs:
        result.measures.update(pairs.measures(call.layout))
        result.evidence |= pairs.evidence()
        result.findings[0] = replace(result.findings[0], message=pairs.sentence())
    causes = find_causes(found, audit.findings, modules, shared.trials, options)
    # An audit finding that turned out to be the cause is told once, in the audit's words and with its fix.
    told = {each.code: each.message for each in audit.findings}
    named = {cause.code for cause in causes}
    first = [each for each in result.findings if CODES[each.code].shows in ("leaks", "differs")]
    rest = [each for each in result.findings if each not in first and each.code not in named]
    result.findings = [*first, *(replace(c, message=told.get(c.code, c.message)) for c in causes), *rest]
    return pairs

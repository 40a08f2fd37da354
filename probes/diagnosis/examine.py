"""The way from one model call to its result: audit, probe, decide, and then explain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from ..checks import scope
from ..checks.batch_audit import audit_batch
from ..checks.decide import decide, worst_first
from ..checks.label_audit import audit_labels
from ..checks.locate import Location, locate
from ..checks.loop import run_probes
from ..checks.options import Options
from ..checks.probe import ProbeState
from ..codes import CODES, finding
from ..errors import CannotProbe, quote
from ..evidence import Evidence
from ..layout.layout import Layout
from ..layout.pytrees import fingerprint
from ..measures import Measures, distinct, stand_in_notes
from ..progress import Agenda, found
from ..results import Finding, Result, Severity, Verdict
from ..runtime.call import Call
from ..runtime.distributed.replicas import on_each_replica
from ..runtime.skip_logits import LogitsNeeded
from .causes import Trial, Trials, find_causes, with_fix_for_refusal
from .explain.figures import Figures, attributions, gather_figures
from .pairs import Pairs, find_pairs

_FIGURES = "gathering the figures"


@dataclass
class _Diagnosis:
    """Where a fault arises, and between which examples."""

    #: The first batch that showed it.
    name: str
    location: Location
    pairs: Pairs | None = None


@dataclass
class SurveyCache:
    """What one batch of a survey leaves for the next. No verdict is ever taken from it, only explanations."""

    trials: Trials = field(default_factory=Trials)
    #: By verdict and outputs. Batches that give the same bits have the same figures.
    figures: dict[tuple[Verdict, str], Figures] = field(default_factory=dict)
    #: By outputs and leak. Batches that leak alike, to the last bit, are located once.
    diagnoses: dict[str, _Diagnosis] = field(default_factory=dict)
    #: Gets each result before its diagnosis starts.
    on_result: Callable[[Result], None] = lambda result: None


def examine(
    call: Call, name: str, options: Options, *, known: Sequence[Evidence] = (), cache: SurveyCache | None = None
) -> Result:
    """Probe one call, and explain any fault. What is `known` of it already counts towards the verdict."""
    cache = cache or SurveyCache()
    if call.replicas > 1 and call.layout.count > 1:  # A replica may get a single example.
        options = replace(options, known_unpacked=True)

    def examine_replica(replica: Call) -> Result:
        own_cache = cache if call.replicas == 1 else SurveyCache()
        with Agenda({"": 1, _FIGURES: 0.2 if options.explain else 0}) as agenda:
            return replica.run_preserving_state(lambda: _examine(replica, name, options, known, own_cache, agenda))

    try:
        return _worst_replica(on_each_replica(call, examine_replica))
    except CannotProbe as reason:
        obstacle = Evidence.from_findings("set-up", [finding(reason.code, str(reason))])
        result = _result(call, name, [obstacle, *known])
        cache.on_result(result)
        return result


def _worst_replica(results: list[Result]) -> Result:
    """Return the worst result, with the gaps and stand-ins of all."""
    worst = min(results, key=worst_first)
    if len(results) == 1:
        return worst
    message = f"DataParallel splits the rows among {len(results)} replicas. This is replica {results.index(worst)}."
    worst.findings.append(finding("worst-of-several", message))
    named = {entry["part"] for entry in worst.measures["coverage"] if entry["state"] != "probed"}
    for result in results:
        for entry in result.measures["coverage"]:
            if entry["state"] != "probed" and entry["part"] not in named:
                worst.measures["coverage"].append(entry)
                named.add(entry["part"])
    return worst


def _examine(
    call: Call, name: str, options: Options, known: Sequence[Evidence], cache: SurveyCache, agenda: Agenda
) -> Result:
    agenda.begin("")
    audit = _audit(call)
    state = run_probes(call, options)
    cache.trials.by_batch[fingerprint(call.batch)] = Trial.of(state)
    evidence = [*known, *scope.set_up(call, options), *state.evidence, audit]
    if decide(evidence) == "isolated":
        evidence += scope.limits(state)
    result = _result(call, name, evidence)
    result.measures.update(state.measures)
    result.measures["dtype"] = str(state.runner.dtype).removeprefix("torch.")
    if call.state.autocast is not None:
        result.measures["autocast"] = str(call.state.autocast).removeprefix("torch.")
    cache.on_result(result)
    if options.diagnose and result.verdict in ("leaks", "differs"):
        found(result, is_explained=False)
        agenda.begin("finding the cause and trying fixes", 1.5)
    try:
        pairs = _diagnose(result, state, audit, cache) if options.diagnose else None
        if options.explain and state.packed and decide(state.evidence) in ("leaks", "differs", "isolated"):
            agenda.begin(_FIGURES)
            _add_figures(result, state, pairs, cache)
    except (Exception, LogitsNeeded) as error:  # The user's model may raise anything.
        message = f"The verdict stands, but its explanation is incomplete. {quote(error)}"
        result.findings.append(finding("explanation-failed", message))
    result.findings.sort(key=lambda item: get_args(Severity).index(item.severity))
    return result


def _audit(call: Call) -> Evidence:
    try:
        findings = [*audit_batch(call), *audit_labels(call)]
    except Exception as error:  # A batch may hold anything under a familiar name.
        findings = [
            finding("probe-failed", f"The batch's masks, positions and labels could not be checked. {quote(error)}")
        ]
    return Evidence.from_findings("audit", findings)


def _result(call: Call, name: str, evidence: list[Evidence]) -> Result:
    layout = call.layout
    coverage = distinct(entry for item in evidence for entry in item.coverage)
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
        stand_ins=stand_in_notes(coverage),
        modules=[],
        skipped=[],
    )
    owners = {key: aux.owner for key, aux in layout.aux_inputs.items() if aux.is_content}
    if owners:
        measures["side_inputs"] = {key: (owner[owner >= 0].unique() + 1).tolist() for key, owner in owners.items()}
    if layout.is_tree:
        measures["tokens"] = int(layout.real.sum())
        measures["shared_tokens"] = int((layout.paths_through > 1).sum())
    if call.source is not None:
        measures["source_lengths"] = Layout(call.source).row_lengths
    for item in evidence:
        measures.update(item.measures)
    return Result(name, decide(evidence), _findings(evidence), measures)


def _findings(evidence: list[Evidence]) -> list[Finding]:
    """Return what decides the verdict first. Two probes that saw the same leak say so once."""
    findings: list[Finding] = []
    for item in sorted(evidence, key=lambda item: (item.outcome != "leaks", item.outcome == "clean")):
        leak_codes = {earlier.code for earlier in findings if CODES[earlier.code].shows == "leaks"}
        findings += [new for new in item.findings if new.code not in leak_codes and new not in findings]
    return findings


def _diagnose(result: Result, state: ProbeState, audit: Evidence, cache: SurveyCache) -> Pairs | None:
    """Add to the result where, between which examples and why. Each step is kept if a later one fails."""
    try_fixes = state.options.try_fixes
    if result.verdict == "unsupported" and try_fixes:
        place = result.codes.index("model-refused")
        result.findings[place : place + 1] = with_fix_for_refusal(result.findings[place], state, cache.trials)
    if not any(item.violations for item in state.evidence):
        return None
    diagnosis = _located(result, state, cache)
    _add_modules(result, state, diagnosis.location)
    if not try_fixes or result.verdict not in ("leaks", "differs"):
        return None

    diagnosis.pairs = diagnosis.pairs or find_pairs(state)
    if diagnosis.pairs is not None:
        result.measures.update(diagnosis.pairs.measures(state.layout))
        result.evidence |= diagnosis.pairs.evidence()
        result.findings[0] = replace(result.findings[0], message=diagnosis.pairs.sentence())
    _add_causes(result, find_causes(state, audit.findings, diagnosis.location, cache.trials), audit)
    return diagnosis.pairs


def _located(result: Result, state: ProbeState, cache: SurveyCache) -> _Diagnosis:
    """Locate the fault, unless an earlier batch of the survey leaked in just the same way."""
    if not state.leaks or state.packed is None or state.options.strict:
        return _Diagnosis(result.name, locate(state))
    violations = [violation for item in state.evidence for violation in item.violations]
    leak = [(violation.fault, violation.tokens, violation.size) for violation in violations]
    key = fingerprint({"outputs": state.packed.values, "leak": leak})
    if key not in cache.diagnoses:
        cache.diagnoses[key] = _Diagnosis(result.name, locate(state))
        return cache.diagnoses[key]
    earlier = cache.diagnoses[key]
    message = f"Under {result.name} the model leaks just as under {earlier.name}, so the two share their diagnosis."
    result.findings.append(finding("same-computation", message))
    result.measures["same_as"] = earlier.name
    return earlier


def _add_modules(result: Result, state: ProbeState, location: Location) -> None:
    names = [state.call.names[module] for module in location.modules]
    result.measures["modules"] = names
    if not names:
        return
    measured = [new for item in state.evidence if item.violations for new in item.findings if new.severity == "error"]
    result.findings = [replace(old, module=names[0]) if old in measured else old for old in result.findings]


def _add_causes(result: Result, causes: list[Finding], audit: Evidence) -> None:
    """Put the causes after the faults. An audit finding that is the cause is given once: its words, with the fix."""
    audit_messages = {audited.code: audited.message for audited in audit.findings}
    causes = [replace(cause, message=audit_messages.get(cause.code, cause.message)) for cause in causes]
    cause_codes = {cause.code for cause in causes}
    faults = [fault for fault in result.findings if CODES[fault.code].shows in ("leaks", "differs")]
    rest = [other for other in result.findings if other not in faults and other.code not in cause_codes]
    result.findings = [*faults, *causes, *rest]


def _add_figures(result: Result, state: ProbeState, pairs: Pairs | None, cache: SurveyCache) -> None:
    key = (result.verdict, fingerprint({"outputs": state.outputs.values}))
    worst_pair = (pairs.reader, pairs.source) if pairs else None
    if key not in cache.figures:
        measures = state.measures
        nothing_moved = not state.leaks and measures.get("swap_change") == 0
        is_apart = nothing_moved and measures["swap_pairs"] == state.layout.pairs
        cache.figures[key] = gather_figures(state.runner, state.outputs, worst_pair, is_apart=is_apart)
    figures = cache.figures[key]
    if state.options.attributes and pairs and pairs.share and "attributions" not in figures.evidence:
        figures.evidence |= attributions(state.runner, state.outputs, pairs.reader, pairs.source)
    result.measures.update(figures.measures)
    result.evidence |= figures.evidence

"""Naming the cause by trying the fixes. A cause is shown, or it is not given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from torch import nn

from ..checks.batch_audit import positions_restart
from ..checks.decide import decide
from ..checks.loop import Probed, probe
from ..checks.options import Options
from ..codes import finding
from ..layout.pytrees import fingerprint
from ..results import Finding, Verdict
from ..runtime.call import Call
from .changes import one_example_a_row
from .fixes import FOR_OTHER_MODELS, FOR_TRANSFORMERS, REPACKINGS, Fix, Symptoms, complete
from .media.fixes import FOR_ENCODER_DECODERS, FOR_MEDIA, FOR_STATED_OWNERS, MEDIA_REPACKINGS
from .model_causes import Cause, cause_in_model, kernel_packages, unknown
from .repair_offer import Offer

_ONLY_COUPLING = ". That leaves only what also joins separate rows"
_IN_FOUR_ROWS = "On this model, follow the text's positions with the rows that get_rope_index gives for each example"


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    #: Whether both probes for leaks passed. An `inconclusive` trial may still show that much.
    nothing_crosses: bool
    #: Whether only swap saw a leak.
    leaks_without_gradient: bool = False
    #: The error with which the model refused the batch.
    refusal: str = ""

    @classmethod
    def of(cls, found: Probed) -> "Trial":
        saw_nothing = {each.probe for each in found.evidence if each.outcome in ("clean", "differs")}
        refusals = [new.message for each in found.evidence for new in each.findings if new.code == "model-refused"]
        nothing_crosses = not found.leaks and {"gradient", "swap"} <= saw_nothing
        return cls(
            decide(found.evidence), nothing_crosses, found.leaks and "gradient" in saw_nothing, "".join(refusals)
        )


@dataclass
class Trials:
    """What came of the batches already probed on one model, by fingerprint, and of repairing it."""

    by_batch: dict[str, Trial] = field(default_factory=dict)
    offer: Offer = field(default_factory=Offer)

    def repair_that_works(self, call: Call, options: Options) -> str | None:
        return self.offer.tried(call, lambda repaired: decide(probe(repaired, options, stop_early=True).evidence))


def with_fix_for_refusal(refusal: Finding, call: Call, trials: Trials, options: Options) -> list[Finding]:
    """A model may refuse boundaries that it has no kernel for. The repair reads them itself."""
    how = trials.repair_that_works(call, options)
    if how is None:
        return [refusal]
    mended = replace(refusal, fix=f"{how}.  Tried: isolated.", tried="isolated")
    return [mended, *_native_kernels([], [refusal.message])]


def _native_kernels(modules: list[nn.Module], refusals: list[str]) -> list[Finding]:
    packages = kernel_packages(modules, refusals)
    if not packages:
        return []
    fix = f"Install {packages}, and pass seq_idx and offsets as `varlen` does (not tried)."
    return [finding("native-kernel", "On a GPU, this model has kernels that can stop at a boundary.", fix=fix)]


def find_causes(
    found: Probed, audit: Sequence[Finding], modules: list[nn.Module], trials: Trials, options: Options
) -> list[Finding]:
    call = found.runner.call
    padding = bool(found.violations("gradient", "padding"))
    by_gradient = bool(found.violations("gradient", "crossed", "future"))
    crosses = any(new.code == "crosses-boundary" for each in found.evidence for new in each.findings)
    symptoms = Symptoms(call, found.leaks, padding, frozenset(each.code for each in audit), crosses)

    def tried(changed: Call) -> Trial:
        if changed.forward is not call.forward:  # The batch alone does not tell this trial from another.
            return Trial.of(probe(changed, options, stop_early=True))
        key = fingerprint(changed.batch)
        if key not in trials.by_batch:
            trials.by_batch[key] = Trial.of(probe(changed, options, stop_early=True))
        return trials.by_batch[key]

    needs_mrope: list[Fix] = []

    def applied(fix: Fix) -> Call:
        changed = fix.apply(call)
        made = changed.batch.get("position_ids")
        if made is not call.batch.get("position_ids") and getattr(made, "ndim", 0) == 3 and fix not in FOR_MEDIA:
            needs_mrope.append(fix)
        return changed

    def told(cause: Fix | Cause, verdict: Verdict | None, more: str = "") -> Finding:
        why = cause.why
        how = cause.how
        if isinstance(cause, Fix):
            why = cause.why.format(**symptoms.words)
            how = complete(cause.how.format(**symptoms.words), call, cause.apply(call))
        if isinstance(cause, Fix) and cause in needs_mrope:
            how = f"{how}. {_IN_FOUR_ROWS}"
        guilty = found.mixers if cause.code == "side-inputs-mixed" and found.mixers else modules
        fix = how and (f"{how}{more}.  Tried: {verdict}." if verdict else f"{how}.")
        return finding(cause.code, why, module=call.names[guilty[0]] if guilty else None, fix=fix, tried=verdict)

    table, repackings = _tables(call)
    by_how = {fix.how: fix for fix in reversed(table) if fix.applies(symptoms)}
    suspects = [fix for fix in table if fix in by_how.values()]
    outcomes: list[tuple[str, Fix, Trial]] = []
    for fix in suspects:
        outcomes.append((f"the fix for {fix.code}", fix, tried(applied(fix))))
        if outcomes[-1][2].verdict == "isolated":
            return [told(fix, "isolated")]
    if len(suspects) > 1 and tried(reduce(lambda c, fix: fix.apply(c), suspects, call)).verdict == "isolated":
        return [told(fix, "isolated", ", with the other fixes here") for fix in suspects]

    if found.mixers and not call.has_source:  # No other way of marking the tokens reaches such a module.
        return [told(cause_in_model(found, modules), None)]
    coupled = _coupling(found, outcomes, tried, has_gradient=by_gradient)
    if coupled:
        marks = [fix for _, fix, trial in outcomes if trial.leaks_without_gradient and by_gradient]
        where = [] if by_gradient else [told(replace(cause_in_model(found, modules), how=None), None)]
        return [*(told(fix, "leaks", _ONLY_COUPLING) for fix in marks[:1]), *where, told(coupled, None)]

    inside = cause_in_model(found, modules)
    for name, fix in repackings.items():
        if not fix.applies(symptoms):
            continue
        if suspects and not positions_restart(call):
            fix = replace(fix, code=suspects[0].code, why=suspects[0].why)
        elif inside.code == "boundaries-lost":
            fix = replace(fix, code=inside.code, why=inside.why)
        outcomes.append((name, fix, tried(applied(fix))))
        if outcomes[-1][2].verdict == "isolated":
            return [told(fix, "isolated")]
    repair = trials.repair_that_works(call, options)
    for _, fix, trial in outcomes:
        if found.leaks and trial.nothing_crosses and not repair:
            return [told(fix, trial.verdict, ". That stops the leak, but is not shown to be enough")]
    cause = _with_trials(inside, {name: trial.verdict for name, _, trial in outcomes})
    is_state = cause.code == "state-carried-over"
    kernels = _native_kernels(modules, [trial.refusal for _, _, trial in outcomes]) if is_state else []
    if repair:
        return [told(replace(cause, how=repair if is_state else _meanwhile(cause, repair)), "isolated"), *kernels]
    if call.core is None or not call.layout.is_packed:
        return [told(cause, None), *kernels]
    unpacked = replace(cause, how=_meanwhile(cause, "Put one example in each row"))
    return [told(unpacked, tried(one_example_a_row(call)).verdict), *kernels]


def _tables(call: Call) -> tuple[list[Fix], dict[str, Fix]]:
    """The small changes to try, and the whole other ways to mark the boundaries."""
    if call.has_source:
        return FOR_ENCODER_DECODERS, {}
    if call.core is None:
        return [*FOR_STATED_OWNERS, *FOR_OTHER_MODELS], {}
    return [*FOR_MEDIA, *FOR_TRANSFORMERS], REPACKINGS | MEDIA_REPACKINGS


def _coupling(
    found: Probed, outcomes: list[tuple[str, Fix, Trial]], tried: Callable[[Call], Trial], *, has_gradient: bool
) -> Cause | None:
    """A leak with no gradient that also joins examples in separate rows, so that packing is not to blame."""
    call = found.runner.call
    is_left = any(trial.leaks_without_gradient for _, _, trial in outcomes)
    if not found.leaks or call.core is None or (has_gradient and not is_left):
        return None
    if call.layout.is_packed and not tried(one_example_a_row(call)).leaks_without_gradient:
        return None
    if not call.layout.is_packed and not found.violations("swap", "crossed"):
        return None
    why = (
        "Packing did not cause this: with one example in each row it leaks too. Each token depends on the whole "
        "batch, by a path with no gradient, as under one scale for a tensor or an expert's capacity."
    )
    return Cause(
        "batch-coupled",
        why,
        "No other batch helps. Make that step go by each token: a scale for each, or experts that drop none",
    )


def _meanwhile(cause: Cause, how: str) -> str:
    return f"{cause.how}. Until then, {how[0].lower()}{how[1:]}" if cause.how else how


def _with_trials(cause: Cause, verdicts: dict[str, Verdict]) -> Cause:
    """What is left to say when no other batch helped. A trial with no answer rules nothing out."""
    failed = [f"{name} gives {verdict}" for name, verdict in verdicts.items() if verdict != "inconclusive"]
    unanswered = [name for name, verdict in verdicts.items() if verdict == "inconclusive"]
    if unanswered:
        cause = unknown(f"Another batch may fix it: there was no answer for {', '.join(unanswered)}.")
    if failed:
        cause = replace(cause, why=f"{cause.why} These did not fix it: {', '.join(failed)}.")
    return cause

"""Saying what to change in a framework's own settings."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from ..checks.options import Options
from ..codes import finding
from ..diagnosis.changes import one_example_a_row, repacked
from ..diagnosis.examine import examine
from ..diagnosis.repair_offer import CALL
from ..results import Finding, Result, Verdict
from ..runtime.call import Call
from ..runtime.kernels import needs_reference
from .packing_setup import SettingAdvice, Setup

#: Faults in the labels or the loss that come with packing. No way of marking the boundaries mends them.
_ONLY_WHEN_PACKED = ("labels-cross-boundary", "loss-crosses-boundary")
_TO_KEEP_PACKING = f"To keep packing, put `probes guard --repair` before your command, which calls {CALL}"


def with_advice(
    findings: list[Finding], call: Call, of_other_models: Collection[str], setup: Setup, options: Options
) -> list[Finding]:
    """Return the findings, each fix in the framework's words where it has a setting for that.

    `call` is the trained model's, and `of_other_models` names the calls of any other.
    """
    if not setup.remedies:
        return [_with_hint(item, setup, of_other_model=item.call in of_other_models) for item in findings]
    has_cause = any(item.tried is not None for item in findings)
    trial = _first_that_works(call, setup.remedies, options) if has_cause else None
    advised = []
    for item in findings:
        if trial is not None and item.tried is not None:
            item = _with_remedy(item, *trial)
        elif item.code in _ONLY_WHEN_PACKED:
            item = replace(item, fix=f"{setup.remedies[-1].how}. Those labels come with packing.")
        advised.append(item)
    return advised


def in_own_settings(result: Result, setup: Setup, judge_again: Callable[[], Result]) -> list[Finding]:
    """Return the findings of a faulty step of a stack with no Trainer, with the fix in that stack's settings.

    `judge_again` is called under each remedy that can be applied. A remedy that does not help is not offered.
    """
    findings = [_with_hint(item, setup, of_other_model=False) for item in result.findings]
    errors = [item for item in findings if item.severity == "error"]
    lead = next((item for item in errors if item.tried), None) or next((item for item in errors if item.fix), None)
    if not errors:
        return findings
    lead = lead or errors[0]
    advised = lead
    if lead.fix_key == "isolate":
        advised = replace(lead, fix=f"{_TO_KEEP_PACKING}. Tried on this batch: isolated.")
    for remedy in setup.remedies:
        if remedy.applied is None:
            advised = replace(advised, fix=f"{advised.fix or ''} {remedy.how}. Not tried.".strip())
            break
        with remedy.applied():
            helps = bool(judge_again())
        if helps:
            advised = _with_hint(_with_remedy(lead, remedy, "isolated"), setup, of_other_model=False)
            break
    return [advised if item is lead else item for item in findings]


def _first_that_works(call: Call, remedies: list[SettingAdvice], options: Options) -> tuple[SettingAdvice, Verdict]:
    """Return the first remedy that isolates this batch, or else the last, with its verdict."""
    trial_options = Options(quick=options.quick, diagnose=False, known_unpacked=True)
    for remedy in remedies:
        changed = one_example_a_row(call) if remedy.mode is None else repacked(call, remedy.mode)
        verdict = examine(changed, "", trial_options).verdict
        if verdict == "isolated":
            break
    return remedy, verdict


def _with_remedy(cause: Finding, remedy: SettingAdvice, verdict: Verdict) -> Finding:
    fix = f"{remedy.how}. Tried on this batch: {verdict}."
    if remedy.mode is None and cause.fix_key == "isolate":
        return replace(cause, fix=f"{fix} {_TO_KEEP_PACKING}. Tried on this batch: isolated.")
    return replace(cause, fix=fix, tried=verdict)


def _with_hint(cause: Finding, setup: Setup, *, of_other_model: bool) -> Finding:
    """Say where the tried change to the batch is made in a trainer."""
    hints = setup.hints | setup.hints_for_other_models if of_other_model else setup.hints
    if cause.code in setup.cures:
        return replace(cause, fix=f"{setup.cures[cause.code]} In a collator of your own: {cause.fix}")
    if cause.code not in hints:
        return cause
    return replace(cause, fix=f"{cause.fix or ''} {hints[cause.code]}".strip())


def backend_findings(call: Call, setup: Setup) -> Iterator[Finding]:
    """Report an attention backend that differs between the settings, the probed step and a real run."""
    asked = setup.backend
    used = call.backend
    if not asked or not used:
        return
    are_both_flash = "flash" in asked and "flash" in used
    if asked != used and not are_both_flash:
        message = f"The settings ask for {asked}, but the model runs {used}. The verdict is for {used} alone."
        fix = f"Install what {asked} needs, and check again."
        error = getattr(call.core, "probes_backend_error", None)
        if error:
            message += f" Under {asked}, this version of transformers fails before it reaches the kernel. {error}"
            fix = "Try another version of transformers."
        yield finding("backend-fallback", message, fix=fix)
    elif setup.fallback and needs_reference(used, call.tokens.device):
        message = f"The verdict is for {used}. A real run on this machine would fall back to {setup.fallback}."
        yield finding("backend-fallback", message, severity="info")

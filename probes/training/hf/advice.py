"""Saying what to change in a framework's own settings, and whether the step had all that they ask for."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...checks.options import Options
from ...codes import finding
from ...diagnosis.changes import one_example_a_row, repacked
from ...diagnosis.examine import examine
from ...diagnosis.repair_offer import CALL
from ...evidence import Evidence
from ...measures import not_covered, stand_in
from ...results import Finding, Verdict
from ...runtime.call import Call
from ...runtime.kernels import needs_reference
from ..adapters.answers import SettingAdvice, Setup
from ..launch.dry_run import LEFT_OUT

#: Faults in the labels or the loss that come with packing. No way of marking the boundaries mends them.
_ONLY_WHEN_PACKED = ("labels-cross-boundary", "loss-crosses-boundary")


def advised(findings: list[Finding], call: Call, setup: Setup, options: Options) -> list[Finding]:
    """The findings, each fix in the framework's words where it has a setting for that."""
    if not setup.remedies:
        return [_with_hint(each, setup) for each in findings]
    causes = [each for each in findings if each.tried is not None]
    remedy, verdict = _first_that_works(call, setup.remedies, options) if causes else (setup.remedies[-1], None)

    def reworded(each: Finding) -> Finding:
        if each in causes and remedy.mode is None and each.fix_key == "isolate":
            keeps = f"To keep packing, put `python -m probes.guard --repair` before your command, which calls {CALL}"
            return replace(each, fix=f"{remedy.how}.  Tried on this batch: {verdict}.  {keeps}.  Tried: isolated.")
        if each in causes:
            return replace(each, fix=f"{remedy.how}.  Tried on this batch: {verdict}.", tried=verdict)
        if each.code in _ONLY_WHEN_PACKED:
            return replace(each, fix=f"{setup.remedies[-1].how}. Those labels come with packing.")
        return each

    return list(map(reworded, findings))


def _first_that_works(call: Call, remedies: list[SettingAdvice], options: Options) -> tuple[SettingAdvice, Verdict]:
    asked = Options(quick=options.quick, diagnose=False, known_unpacked=True)
    for remedy in remedies:
        changed = one_example_a_row(call) if remedy.mode is None else repacked(call, remedy.mode)
        verdict = examine(changed, "", asked).verdict
        if verdict == "isolated":
            break
    return remedy, verdict


def _with_hint(cause: Finding, setup: Setup) -> Finding:
    """Say where the tried change to the batch is made in a trainer."""
    hints = {"cache-hides-positions": "In a trainer, set model.config.use_cache = False.", **setup.hints}
    if cause.call is not None and "(model" not in cause.call:
        hints["cache-hides-positions"] = "Trainer does not do that for this model, so set use_cache in its config."
    return replace(cause, fix=f"{cause.fix} {hints[cause.code]}") if cause.code in hints else cause


def not_in_this_run(trainer: Any, setup: Setup) -> Evidence:
    """What the real run has and the probed step lacks."""
    missing = dict(LEFT_OUT)
    layers = (getattr(module.forward, "__module__", None) or "" for module in trainer.model.modules())
    awaits_liger = getattr(trainer.args, "use_liger_kernel", False) and not trainer.is_in_train
    if awaits_liger and not any(home.startswith("liger_kernel") for home in layers):
        missing["Liger's kernels"] = "They are applied when train() starts, so use probes.PackingGuard()."
    findings = [finding("stand-in", f"Not covered: {part}.", fix=advice) for part, advice in missing.items()]
    coverage = [not_covered(part, advice) for part, advice in missing.items()]
    coverage += [stand_in(part, used) for part, used in setup.stand_ins.items() if part not in missing]
    return Evidence.from_findings("framework", findings, coverage=coverage)


def backend_findings(call: Call, setup: Setup) -> Iterator[Finding]:
    asked = setup.backend
    used = call.backend
    if not asked or not used:
        return
    if asked != used and not ("flash" in asked and "flash" in used):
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

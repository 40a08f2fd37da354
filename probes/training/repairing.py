"""Repairing a run's models where its check fails, and checking again."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from torch import nn

from ..codes import finding
from ..errors import RepairError
from ..repair.remedy import Repair
from ..repair.search import repair_model
from ..results import Report, Result
from ..runtime import introspect
from ..runtime.distributed.lockstep import from_every_rank
from ..runtime.state import attributes_kept

_MENDABLE = ("leaks", "differs", "unsupported")


def check_and_repair(
    check: Callable[[], Report], models: Mapping[str, nn.Module], *, prefix: str = "", obstacle: str = ""
) -> Report:
    """Make the check, repair the models if need be, and return the report on them as they are left.

    A repair stays only if it makes the faulty phases isolated. `prefix` goes before each model's name, and
    `obstacle` is why no repair can be made, if that is known.
    """
    before = check()
    faulty = [result for result in before if result.verdict in _MENDABLE]
    if not faulty:
        return before
    repairs: dict[str, Repair] = {}
    with ExitStack() as undo:
        for model in models.values():
            undo.enter_context(attributes_kept(*model.modules()))
        own_failure = obstacle or _repair_models(models, repairs)
        failures = [failure for failure in from_every_rank(own_failure) if failure]
        if not failures:
            after = check()
            failures = [_why_not(result) for result in after if not _is_mended(result, before)]
        if not failures:
            undo.pop_all()
            return _with_changes(after, faulty, repairs, prefix)
    faulty[0].findings.append(finding("repair-failed", f"The repair did not help, and was taken off. {failures[0]}"))
    return before


def _repair_models(models: Mapping[str, nn.Module], repairs: dict[str, Repair]) -> str:
    """Repair each model, and add it to `repairs`. Return why the trained one cannot be repaired, if it cannot.

    A reference model or a teacher gets the packed batch too.
    """
    for name, model in models.items():
        if name == "model" or introspect.find_core(model) is not None:
            try:
                repairs[name] = _repair(model)
            except RepairError as error:
                if name == "model":  # Any other may never see a packed batch. The second check tells.
                    return str(error)
    return ""


def _repair(model: nn.Module) -> Repair:
    """Repair the model, or else the transformers model inside it: a wrapper may not take token ids."""
    core = introspect.find_core(model)
    try:
        return repair_model(model)
    except RepairError:
        if core is None or core is introspect.unwrap(model):
            raise
        return repair_model(core)


def _is_mended(result: Result, before: Report) -> bool:
    had_no_answer = before[result.name].verdict == result.verdict == "inconclusive"
    return result.verdict == "isolated" or "not-covered" in result.codes or had_no_answer


def _why_not(result: Result) -> str:
    reason = next((item.message for item in result.findings if item.severity != "info"), "")
    return f"With it, {result.name} gives {result.verdict}. {reason}"


def _with_changes(report: Report, faulty: list[Result], repairs: dict[str, Repair], prefix: str) -> Report:
    was = ", ".join(f"{result.name} gave {result.verdict}" for result in faulty)
    changes = " ".join(f"{prefix}{name}: {' '.join(repr(repair).splitlines())}" for name, repair in repairs.items())
    message = f"probes.isolate was applied, since {was}. In {changes}"
    report.results[0].findings.append(finding("repaired", message))
    report.environment["repairs"] = {
        name: {"remedy": repair.remedy, "modules": repair.modules} for name, repair in repairs.items()
    }
    return report

"""Repairing a trainer's models where its check fails, and checking again."""

from contextlib import ExitStack
from typing import Any

from ...codes import finding
from ...errors import RepairError
from ...repair.remedy import Repair
from ...repair.search import repair_model
from ...results import Report, Result
from ...runtime import introspect
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.state import attributes_kept
from .trainer_check import TrainerCheck
from .trainer_state import models_of

_MENDABLE = ("leaks", "differs", "unsupported")


def check_and_repair(check: TrainerCheck) -> Report:
    """Check the trainer, repair it if need be, and return the report on it as it is left.

    A repair stays only if it makes the faulty phases isolated.
    """
    trainer = check.trainer
    before = check.run()
    faulty = [result for result in before if result.verdict in _MENDABLE]
    if not faulty:
        return before
    repairs: dict[str, Repair] = {}
    with ExitStack() as undo:
        for model in models_of(trainer).values():
            undo.enter_context(attributes_kept(*model.modules()))
        own_failure = _repair_models(trainer, repairs)
        failures = [failure for failure in from_every_rank(own_failure) if failure]
        if not failures:
            after = check.run()
            failures = [_why_not(result) for result in after if not _is_mended(result, before)]
        if not failures:
            undo.pop_all()
            return _with_changes(after, faulty, repairs)
    faulty[0].findings.append(finding("repair-failed", f"The repair did not help, and was taken off. {failures[0]}"))
    return before


def _repair_models(trainer: Any, repairs: dict[str, Repair]) -> str:
    """Repair each model, and add it to `repairs`. Return why the trained one cannot be repaired, if it cannot.

    A reference model or a teacher gets the packed batch too.
    """
    if getattr(trainer.args, "n_gpu", 1) > 1:
        return "The Trainer uses nn.DataParallel, whose replicas cannot carry it. Launch with torchrun, or use one GPU."
    for name, model in models_of(trainer).items():
        if name == "model" or introspect.find_core(model) is not None:
            try:
                repairs[name] = repair_model(model)
            except RepairError as error:
                if name == "model":  # Any other may never see a packed batch. The second check tells.
                    return str(error)
    return ""


def _is_mended(result: Result, before: Report) -> bool:
    had_no_answer = before[result.name].verdict == result.verdict == "inconclusive"
    return result.verdict == "isolated" or "not-covered" in result.codes or had_no_answer


def _why_not(result: Result) -> str:
    reason = next((item.message for item in result.findings if item.severity != "info"), "")
    return f"With it, {result.name} gives {result.verdict}. {reason}"


def _with_changes(report: Report, faulty: list[Result], repairs: dict[str, Repair]) -> Report:
    was = ", ".join(f"{result.name} gave {result.verdict}" for result in faulty)
    changes = " ".join(f"trainer.{name}: {' '.join(repr(repair).splitlines())}" for name, repair in repairs.items())
    message = f"probes.isolate was applied, since {was}. In {changes}"
    report.results[0].findings.append(finding("repaired", message))
    report.environment["repairs"] = {
        name: {"remedy": repair.remedy, "modules": repair.modules} for name, repair in repairs.items()
    }
    return report

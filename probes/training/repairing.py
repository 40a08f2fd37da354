"""Repairing a trainer's models where its check fails, and checking again."""

from typing import Any

from ..codes import finding
from ..diagnosis.remedies import isolate
from ..errors import RepairError
from ..models import anatomy
from ..models.lockstep import from_every_rank
from ..repair.remedy import Repair
from ..results import Report
from .keeping import models_of
from .trainer_check import check_trainer

_MENDABLE = ("leaks", "differs", "unsupported")


def check_and_repair(trainer: Any, options: dict[str, Any]) -> Report:
    """The report on the trainer as it is left. A repair stays only if the step is then clean."""
    before = check_trainer(trainer, **options)
    faulty = [result for result in before if result.verdict in _MENDABLE]
    if not faulty:
        return before
    repairs: dict[str, Repair] = {}
    after, failure = None, ""
    try:
        failure = next(filter(None, from_every_rank(_repair_models(trainer, repairs))), "")
        after = None if failure else check_trainer(trainer, **options)
        for result in after or ():
            if result.status and (result.verdict != "inconclusive" or result.name in [each.name for each in faulty]):
                reason = next((each.message for each in result.findings if each.severity != "info"), "")
                after, failure = None, f"With it, {result.name} is {result.verdict}. {reason}"
    finally:
        for repair in repairs.values() if after is None else ():
            repair.remove()
    if after is None:
        faulty[0].findings.append(finding("repair-failed", f"The repair did not help, and was taken off. {failure}"))
        return before
    changes = " ".join(f"In {name}: {' '.join(repr(repair).splitlines())}" for name, repair in repairs.items())
    was = ", ".join(f"{result.name} gave {result.verdict}" for result in faulty)
    first = after.results[0]
    first.findings.append(finding("repaired", f"Before probes.isolate, {was}. {changes}"))
    after.environment["repairs"] = {
        name: {"remedy": each.remedy, "modules": each.modules} for name, each in repairs.items()
    }
    return after


def _repair_models(trainer: Any, repairs: dict[str, Repair]) -> str:
    """A reference model or a teacher gets the packed batch too. Returns why the trained one cannot be repaired."""
    if getattr(trainer.args, "n_gpu", 1) > 1:
        return "The Trainer uses nn.DataParallel, whose replicas cannot carry it. Launch with torchrun, or use one GPU."
    for name, model in models_of(trainer).items():
        if name == "model" or anatomy.find_core(model) is not None:
            try:
                repairs[name] = isolate(model)
            except RepairError as error:
                if name == "model":  # Any other may never see a packed batch. The second check tells.
                    return str(error)
    return ""

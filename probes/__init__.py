"""Measures whether packed training examples are really kept apart."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "check": "diagnosis.check",
    "assert_isolated": "diagnosis.check",
    "isolate": "repair.search",
    "Repair": "repair.remedy",
    "RepairError": "errors",
    "check_trainer": "training.hf.trainer_check",
    "PackingGuard": "training.guard",
    "PackingError": "training.guard_verdict",
    "without_vllm": "training.hf.no_vllm",
    "capture": "training.capture",
    "check_step": "training.outside.check_step",
    "check_collator": "studies.collators",
    "survey": "studies.survey",
    "take_census": "studies.census",
    "audit_data": "studies.data_audit",
    "run_ab": "studies.ab.experiment",
    "pack": "layout.modes",
    "Paths": "layout.paths",
    "MODES": "layout.mode_names",
    "load": "models.loading",
    "tiny_twin": "models.twins.tiny",
    "Finding": "results",
    "Result": "results",
    "Report": "results",
    "Record": "results",
    "read_record": "results",
    "IsolationError": "results",
    "InputError": "errors",
    "CoverageWarning": "errors",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from .diagnosis.check import assert_isolated as assert_isolated
    from .diagnosis.check import check as check
    from .errors import CoverageWarning as CoverageWarning
    from .errors import InputError as InputError
    from .errors import RepairError as RepairError
    from .layout.mode_names import MODES as MODES
    from .layout.modes import pack as pack
    from .layout.paths import Paths as Paths
    from .models.loading import load as load
    from .models.twins.tiny import tiny_twin as tiny_twin
    from .repair.remedy import Repair as Repair
    from .repair.search import isolate as isolate
    from .results import Finding as Finding
    from .results import IsolationError as IsolationError
    from .results import Record as Record
    from .results import Report as Report
    from .results import Result as Result
    from .results import read_record as read_record
    from .studies.ab.experiment import run_ab as run_ab
    from .studies.census import take_census as take_census
    from .studies.collators import check_collator as check_collator
    from .studies.data_audit import audit_data as audit_data
    from .studies.survey import survey as survey
    from .training.capture import capture as capture
    from .training.guard import PackingGuard as PackingGuard
    from .training.guard_verdict import PackingError as PackingError
    from .training.hf.no_vllm import without_vllm as without_vllm
    from .training.hf.trainer_check import check_trainer as check_trainer
    from .training.outside.check_step import check_step as check_step


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'probes' has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted(__all__)

"""Lightning's `Trainer`, under both of its package names. The callback is in `lightning_callback.py`."""

from pathlib import Path
from typing import Any

from ..launch.import_hooks import Original, Wrapper

NAME = "Lightning"
PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def hooks() -> dict[str, Wrapper]:
    return {f"{package}.trainer.trainer:Trainer.fit": _fit for package in PACKAGES}


def dry_run_hooks(output: Path) -> dict[str, Wrapper]:
    """It needs none: its loggers' trackers are switched off for any run, and what it writes goes to a copy."""
    return {}


def _fit(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    from ..loops.session import SESSION
    from .lightning_callback import PackingGuardCallback

    SESSION.claim()
    if not any(isinstance(callback, PackingGuardCallback) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, PackingGuardCallback())
    return original(trainer, *args, **kwargs)

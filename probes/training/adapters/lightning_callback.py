"""The guard as a callback of Lightning. The model is found by its embedding, among all that `training_step` calls."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from ...errors import InputError
from ...results import Report
from ..loops.guard import GuardSettings
from ..loops.plain import PlainLoop
from ..loops.session import SESSION
from ..loops.step import LoopRun
from ..packing_setup import Setup
from .lightning import NAME, PACKAGES
from .lookup import attributes_of

_HINTS = {
    "positions-run-on": "In Lightning, make them in the collate_fn, and pass them on in training_step.",
    "loss-crosses-boundary": "In Lightning, that is done in the collate_fn or in training_step.",
}


def _callback_classes() -> list[type]:
    """Return the `Callback` of each package that is in use. A trainer takes only those of its own."""
    packages = [package for package in PACKAGES if package in sys.modules]
    packages = packages or [package for package in PACKAGES if find_spec(package.partition(".")[0])]
    if not packages:
        raise InputError("This callback needs Lightning: pip install lightning")
    return [import_module(package).Callback for package in packages]


class PackingGuardCallback(*_callback_classes()):  # type: ignore[misc]
    """Raises `PackingError` before the update of the step in which it finds a fault.

    It takes the options of `probes.PackingGuard` but `audit_all`, a `tokenizer` for a source that is text, and an
    `output_dir`. By default the record goes into the trainer's `log_dir`.
    """

    def __init__(self, **settings: Any) -> None:
        GuardSettings(**settings)  # Bad input is refused now, and not at the first step.
        self._settings = settings
        self._loop: PlainLoop | None = None

    @property
    def report(self) -> Report | None:
        """The verdict so far, with all that has been watched. None before the first step."""
        return None if self._loop is None else self._loop.report

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        def is_ignored(module: nn.Module) -> bool:
            """A strategy's wrapper reaches `training_step` through a `forward` that it puts on the module."""
            is_wrapper = module is trainer.strategy.model and module is not pl_module
            is_redirected = getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"
            return is_wrapper or is_redirected

        SESSION.claim()
        self._loop = PlainLoop(None, _describe(trainer, pl_module), is_ignored, **self._settings)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._loop is not None:
            self._loop.before_update(optimizer, trainer.global_step + 1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


def _describe(trainer: Any, pl_module: Any) -> LoopRun:
    settings = {
        "module": type(pl_module).__name__,
        "strategy": type(trainer.strategy).__name__,
        **attributes_of(trainer, "precision", "accumulate_grad_batches", "world_size"),
    }
    log_dir = trainer.log_dir
    # A folder named `probes` beside the script could hide our package.
    output_dir = None if log_dir is None or "://" in log_dir or Path(log_dir).resolve() == Path.cwd() else log_dir
    return LoopRun(NAME, {}, Setup(True, settings, hints=_HINTS), output_dir, ["lightning", "pytorch-lightning"])

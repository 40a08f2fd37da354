"""A trainer's other callbacks, which may change the model between `train()` and its first step."""

from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback

from ...measures import Coverage, not_covered

_BEFORE_THE_FIRST_STEP = ("on_train_begin", "on_epoch_begin", "on_step_begin")
#: The callbacks of these packages log, evaluate, save or check.
_KNOWN_PACKAGES = ("transformers", "trl", "sentence_transformers", "probes")


def wait_for_the_others(callback: TrainerCallback, handler: Any) -> bool:
    """Move a callback to the end of the trainer's list. Returns True if the present event will then reach it again."""
    running = handler.callbacks
    if callback not in running:
        return False
    later = running[running.index(callback) + 1 :]
    if all(isinstance(other, type(callback)) for other in later):
        return False
    handler.callbacks = [other for other in running if other is not callback] + [callback]
    running.append(callback)  # The handler is still going through this list.
    return True


def callbacks_still_to_run(trainer: Any) -> Iterator[Coverage]:
    """Name the callbacks that may yet change the model, for a check that is made before `train()`."""
    if trainer.is_in_train:
        return
    callbacks = filter(_may_change_the_model, trainer.callback_handler.callbacks)
    names = ", ".join(type(callback).__name__ for callback in callbacks)
    if names:
        advice = "Use probes.PackingGuard() or `probes trainer`, which check the model after that."
        yield not_covered("what callbacks do to the model", f"{names} will run in train(). {advice}")


def _may_change_the_model(callback: TrainerCallback) -> bool:
    methods = [getattr(callback, event, None) for event in _BEFORE_THE_FIRST_STEP]
    packages = {str(getattr(method, "__module__", "")).partition(".")[0] for method in methods if method is not None}
    return not packages.issubset(_KNOWN_PACKAGES)

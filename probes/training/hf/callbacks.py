"""A trainer's other callbacks, which may change the model between `train()` and its first step."""

from collections.abc import Iterator
from typing import Any

from transformers import TrainerCallback

from ...measures import Coverage, not_covered
from ...runtime.model_state import ModelState
from .trainer_state import models_of

_BEFORE_THE_FIRST_STEP = ("on_train_begin", "on_epoch_begin", "on_step_begin")
#: The callbacks of these packages log, evaluate, save or check.
_KNOWN_PACKAGES = ("transformers", "trl", "probes")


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


def model_setup(trainer: Any) -> list[Any]:
    """Return a value that changes when a module, a hook, a forward or a switch of the trainer's models does."""
    setup: list[Any] = []
    for model in models_of(trainer).values():
        for module in model.modules():
            forward = vars(module).get("forward", type(module).forward)
            setup.append((id(module), id(forward), list(module._forward_pre_hooks), list(module._forward_hooks)))
        for _, switches in ModelState.of(model).switches:
            setup.append({name: value for name, value in switches.items() if name != "training"})
    return setup


def callbacks_still_to_run(trainer: Any) -> Iterator[Coverage]:
    """Name the callbacks that may yet change the model, for a check that is made before `train()`."""
    if trainer.is_in_train:
        return
    callbacks = filter(_may_change_the_model, trainer.callback_handler.callbacks)
    names = ", ".join(type(callback).__name__ for callback in callbacks)
    if names:
        advice = "Use probes.PackingGuard() or python -m probes.trainer, which check the model after that."
        yield not_covered("what callbacks do to the model", f"{names} will run in train(). {advice}")


def _may_change_the_model(callback: TrainerCallback) -> bool:
    methods = [getattr(callback, event, None) for event in _BEFORE_THE_FIRST_STEP]
    packages = {str(getattr(method, "__module__", "")).partition(".")[0] for method in methods if method is not None}
    return not packages.issubset(_KNOWN_PACKAGES)

"""verl's training engine, under its SFT trainer and its actor. Its steps are in `verl_steps.py`."""

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from ..launch.import_hooks import Original, Wrapper
from ..loops.session import SESSION, claiming

NAME = "verl"
#: The SFT trainer's folder for each engine. An actor's worker is not told of one.
_OUTPUT_DIRS: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def hooks() -> dict[str, Wrapper]:
    return {
        "verl.workers.engine.base:EngineRegistry.new": claiming,
        "verl.workers.engine.base:BaseEngine.train_batch": _train_batch,
        "verl.utils.checkpoint.checkpoint_handler:CheckpointHandler.__init__": _note_output_dir,
    }


def dry_run_hooks(output: Path) -> dict[str, Wrapper]:
    return {"verl.utils.tracking:Tracking.__init__": _console_only}


def _train_batch(original: Original, engine: Any, data: Any, loss_function: Any) -> Any:
    from .verl_steps import before_update, describe

    is_critic = getattr(engine.model_config, "model_type", None) == "value_model"
    if not is_critic:
        guard = SESSION.guard_of(engine, lambda: describe(NAME, engine, data, _OUTPUT_DIRS.get(engine)))
        before_update(guard, engine, data, loss_function)
    return original(engine, data, loss_function)


def _note_output_dir(original: Original, handler: Any, *args: Any, **kwargs: Any) -> None:
    original(handler, *args, **kwargs)
    _OUTPUT_DIRS[handler.engine] = handler.default_local_dir


def _console_only(
    original: Original, tracking: Any, project_name: str, experiment_name: str, *args: Any, **kwargs: Any
) -> None:
    original(tracking, project_name, experiment_name, default_backend="console")

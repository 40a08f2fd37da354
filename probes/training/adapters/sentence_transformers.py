"""sentence-transformers. Under flash attention it joins each column of a batch into one row.

Its step is in `hf/sentence_loop.py`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..packing_setup import FoundSource, SettingAdvice, Setup

NAME = "sentence-transformers"
PACKAGE = "sentence_transformers"
DISTRIBUTION = "sentence-transformers"


def dry_run_hooks(output: Path, *, tiny: bool) -> dict[str, Callable[..., Any]]:
    def with_a_flash_kernel(original: Any, module: Any) -> bool:
        """It flattens only where it finds a varlen kernel, as it would on a GPU."""
        from ..recording import running_here

        with running_here([module.model]):
            return original(module)

    return {"sentence_transformers.base.modules.transformer:Transformer._can_flatten_inputs": with_a_flash_kernel}


def flattening_modules(trainer: Any) -> list[Any]:
    """Return the modules that join their texts into one row."""
    return [module for module in trainer.model.modules() if getattr(module, "can_flatten_inputs", False)]


def setup(trainer: Any, *, training: bool) -> Setup:
    flattens = bool(flattening_modules(trainer))
    remedies = [SettingAdvice("Set model[0].unpad_inputs = False")] if flattens else []
    return Setup(False, {"unpad_inputs": flattens, "loss": type(trainer.loss).__name__}, remedies=remedies)


def find_source(trainer: Any, dataset: Any, *, training: bool) -> FoundSource | None:
    return None

"""torchtitan's `Trainer`. Its steps are in `torchtitan_steps.py`, and its documents in `torchtitan_documents.py`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..launch.import_hooks import Original, Wrapper

NAME = "torchtitan"
_DATASETS = "torchtitan.hf_datasets.text_datasets"


def hooks() -> dict[str, Wrapper]:
    return {
        "torchtitan.trainer:Trainer.train": _train,
        f"{_DATASETS}:HuggingFaceTextDataset.__iter__": _rows,
        f"{_DATASETS}:ChatDataset.__iter__": _rows,
    }


def dry_run_hooks(output: Path) -> dict[str, Wrapper]:
    """It needs none: wandb is switched off for any run, and what it writes goes to a copy."""
    return {}


def _train(original: Original, trainer: Any) -> Any:
    from .torchtitan_steps import guarded

    with guarded(trainer, NAME):
        return original(trainer)


def _rows(original: Original, dataset: Any) -> Iterator[Any]:
    from .torchtitan_documents import rows_with_documents

    return rows_with_documents(dataset, original(dataset))

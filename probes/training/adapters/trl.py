"""TRL, and the plain Trainer.

TRL keeps only the packed dataset. The source is what the command saw it prepare, a stream's own lineage, or a
dataset that is still in use, which counts only if preparing it gives the trainer's very rows.
"""

import inspect
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from .answers import LARGEST_READ, STREAMED, DatasetKind, Found, Setup, lineage

NAME = "TRL"
PACKAGE = "trl"
DISTRIBUTION = "trl"
_STRUCTURED = {"messages", "conversations", "prompt"}
_MADE = {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"}


def recognises(config: Mapping[str, Any]) -> bool:
    others = {"stage", "finetuning_type", "template", "dataset", "base_model"}
    return not {"model_name_or_path", "dataset_name"}.isdisjoint(config) and others.isdisjoint(config)


def command(config: str) -> list[str]:
    return ["-m", "trl.scripts.sft", "--config", config]


def dry_run_hooks(output: Path, *, tiny: bool) -> dict[str, Callable[..., Any]]:
    return {"trl.trainer.sft_trainer:SFTTrainer._prepare_dataset": remembered}


def remembered(prepare: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """SFTTrainer's `_prepare_dataset`, which now keeps what it was given."""
    prepared = prepare(trainer, *args, **kwargs)
    given = inspect.signature(prepare).bind(trainer, *args, **kwargs).arguments
    vars(trainer).setdefault("_probes_sources", []).append((prepared, given["dataset"]))
    trainer._formatting_func = given.get("formatting_func")
    return prepared


def max_length(args: Any) -> int | None:
    return getattr(args, "max_length", None) or getattr(args, "max_seq_length", None)


def setup(trainer: Any, *, training: bool) -> Setup:
    args = trainer.args
    own = None if training else getattr(args, "eval_packing", None)
    packs = bool(getattr(args, "packing", False) if own is None else own)
    packs &= not (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
    hint = "In TRL, that is packing_strategy='bfd' in a recent version; check again after changing it."
    return Setup(packs, limit=max_length(args), hints={"no-boundaries": hint} if packs else {})


def find_source(trainer: Any, dataset: Any, *, training: bool) -> Found | None:
    import datasets

    from ..provenance import preparing

    raw = next((raw for made, raw in getattr(trainer, "_probes_sources", ()) if made is dataset), None)
    if raw is None and hasattr(trainer, "generation_config"):
        return None
    for step in lineage(dataset) if raw is None else ():
        if "pack" in getattr(getattr(step, "function", None), "__name__", ""):
            return Found("tokens", islice(datasets.IterableDataset(step.ex_iterable), STREAMED))
    if raw is None and preparing.prepares_text(trainer) and isinstance(dataset, datasets.Dataset):
        raw = preparing.still_in_use(trainer, dataset, setup(trainer, training=training).packs)
        if raw is None and {"text", *_STRUCTURED} & set(dataset.column_names) and len(dataset) <= LARGEST_READ:
            raw = dataset.remove_columns(sorted(_MADE & set(dataset.column_names)))
    if raw is None:
        return None
    columns = set(next(iter(raw)))
    kind: DatasetKind = "tokens" if "input_ids" in columns else "examples" if columns & _STRUCTURED else "texts"
    rows = preparing.prepare(trainer, raw, packing=False, cut=False)
    whole = hasattr(rows, "__len__")
    return Found(kind, rows if whole else islice(rows, STREAMED), whole)

"""TRL, and the plain Trainer.

TRL keeps only the prepared dataset. Its source is the first of these that there is:

1. What the trainer command saw it prepare.
2. For a stream, the step before packing.
3. A dataset that the program still holds (`scan_heap_for_source`).
4. The prepared dataset's own text, which is left where it was not packed.
"""

import inspect
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ..launch.import_hooks import skipped
from ..packing_setup import LARGEST_READ, STREAMED, DatasetKind, FoundSource, Setup
from .lookup import stream_steps

NAME = "TRL"
PACKAGE = "trl"
DISTRIBUTION = "trl"
_STRUCTURED = {"messages", "conversations", "prompt"}
_TOKENIZED = {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"}


def recognises(config: Mapping[str, Any]) -> bool:
    others = {"stage", "finetuning_type", "template", "dataset", "base_model"}
    return not {"model_name_or_path", "dataset_name"}.isdisjoint(config) and others.isdisjoint(config)


def command(config: str) -> list[str]:
    return ["-m", "trl.scripts.sft", "--config", config]


def dry_run_hooks(output: Path, *, tiny: bool) -> dict[str, Callable[..., Any]]:
    return {
        "trl.trainer.sft_trainer:SFTTrainer._prepare_dataset": remembered,
        "trl.trainer.async_grpo_trainer:AsyncGRPOTrainer.__init__": _built_without_vllm,
        "trl.trainer.async_grpo_trainer:_TrainBeginCallback.on_train_begin": skipped,
    }


def _built_without_vllm(build: Any, /, *args: Any, **kwargs: Any) -> None:
    from ..hf.no_vllm import without_vllm

    with without_vllm():
        build(*args, **kwargs)


def remembered(prepare: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run SFTTrainer's `_prepare_dataset`, and keep what it was given on the trainer."""
    prepared = prepare(trainer, *args, **kwargs)
    given = inspect.signature(prepare).bind(trainer, *args, **kwargs).arguments
    vars(trainer).setdefault("_probes_sources", []).append((prepared, given["dataset"]))
    trainer._formatting_func = given.get("formatting_func")
    return prepared


def max_length(args: Any) -> int | None:
    return getattr(args, "max_length", None) or getattr(args, "max_seq_length", None)


def setup(trainer: Any, *, training: bool) -> Setup:
    args = trainer.args
    packs = bool(getattr(args, "packing", False))
    if not training and getattr(args, "eval_packing", None) is not None:
        packs = bool(args.eval_packing)
    dataset_options = getattr(args, "dataset_kwargs", None) or {}
    if dataset_options.get("skip_prepare_dataset"):
        packs = False
    return Setup(packs, limit=max_length(args), cures=_cures(args) if packs else {})


def _cures(args: Any) -> dict[str, str]:
    """Return the setting that mends rows which are cut from one stream, with no boundaries."""
    if not hasattr(args, "packing_strategy"):
        cure = 'Upgrade TRL, set packing_strategy="bfd", and check again.'
    elif args.packing_strategy == "wrapped":
        cure = 'Set packing_strategy="bfd", and check again.'
    else:
        return {}
    return dict.fromkeys(("no-boundaries", "loss-crosses-boundary", "labels-cross-boundary"), cure)


def find_source(trainer: Any, dataset: Any, *, training: bool) -> FoundSource | None:
    import datasets

    for prepared, raw in getattr(trainer, "_probes_sources", ()):
        if prepared is dataset:
            return _prepared_unpacked(trainer, raw)
    if hasattr(trainer, "generation_config"):
        return None
    for step in stream_steps(dataset):
        if "pack" in getattr(getattr(step, "function", None), "__name__", ""):
            return _start_of("tokens", datasets.IterableDataset(step.ex_iterable))

    from ..hf.heap_scan import scan_heap_for_source
    from ..hf.trl_preparation import prepares_text

    if not prepares_text(trainer) or not isinstance(dataset, datasets.Dataset):
        return None
    raw = scan_heap_for_source(trainer, dataset, packing=setup(trainer, training=training).packs)
    if raw is not None:
        return _prepared_unpacked(trainer, raw)
    columns = set(dataset.column_names)
    if columns & {"text", *_STRUCTURED} and len(dataset) <= LARGEST_READ:
        return _prepared_unpacked(trainer, dataset.remove_columns(sorted(columns & _TOKENIZED)))
    return None


def _prepared_unpacked(trainer: Any, raw: Any) -> FoundSource:
    """Tokenize the raw dataset as the trainer did, but neither packed nor cut."""
    from ..hf.trl_preparation import prepare_unpacked

    columns = set(next(iter(raw)))
    kind: DatasetKind = "texts"
    if "input_ids" in columns:
        kind = "tokens"
    elif columns & _STRUCTURED:
        kind = "examples"
    rows = prepare_unpacked(trainer, raw)
    if hasattr(rows, "__len__"):
        return FoundSource(kind, rows, whole=True)
    return _start_of(kind, rows)


def _start_of(kind: DatasetKind, stream: Any) -> FoundSource:
    rows = list(islice(stream, STREAMED))
    return FoundSource(kind, rows, whole=len(rows) < STREAMED)

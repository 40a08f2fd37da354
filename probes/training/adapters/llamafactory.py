"""LLaMA-Factory. It packs while it tokenizes, so its own loader is run again with packing off.

That tokenizes the data once more for each phase, unless it is cached. With only a `tokenized_path`, the rows' own
positions are trusted.
"""

import copy
import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..launch.dry_run import on_a_cpu, switch_if_it_runs
from ..packing_setup import STREAMED, DatasetKind, FoundSource, SettingAdvice, Setup
from .lookup import attributes_of, callers_variables

NAME = "LLaMA-Factory"
PACKAGE = "llamafactory"
DISTRIBUTION = "llamafactory"
_BACKENDS = {"disabled": "eager", "sdpa": "sdpa", "fa2": "flash_attention_2", "fa3": "flash_attention_3"}
_NEVER_CUT = 2**31 - 1
#: The training arguments that its loader reads.
_READ_BY_THE_LOADER = (
    "seed",
    "predict_with_generate",
    "dataloader_num_workers",
    "world_size",
    "process_index",
    "local_process_index",
)


def recognises(config: Mapping[str, Any]) -> bool:
    return "model_name_or_path" in config and not {"stage", "finetuning_type", "template", "dataset"}.isdisjoint(config)


def command(config: str) -> list[str]:
    return ["llamafactory-cli", "train", config]


def dry_run_hooks(output: Path, *, tiny: bool) -> dict[str, Callable[..., Any]]:
    def parsed(original: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = original(*args, **kwargs)
        model, data, _, finetuning, *_ = arguments
        finetuning.use_swanlab = False
        model.offload_folder = str(output / "offload")
        if data.tokenized_path is not None and not Path(data.tokenized_path).exists():
            data.tokenized_path = None
        return arguments

    def loaded(original: Any, tokenizer: Any, model_args: Any, *args: Any, **kwargs: Any) -> Any:
        asks_for_flash = model_args.flash_attn == "fa2"
        model = original(tokenizer, model_args, *args, **kwargs)
        if asks_for_flash and on_a_cpu():
            switch_if_it_runs(model, _BACKENDS["fa2"])
        return model

    return {
        "llamafactory.hparams.parser:_parse_train_args": parsed,
        "llamafactory.hparams.parser:is_torch_bf16_gpu_available": lambda original: on_a_cpu() or original(),
        "llamafactory.model.loader:load_model": loaded,
    }


def _arguments(trainer: Any) -> tuple[Any, Any] | None:
    """Return (model_args, data_args). The trainer keeps neither, but a callback does, and so does its caller."""
    for holder in chain(map(vars, trainer.callback_handler.callbacks), callers_variables()):
        if hasattr(holder.get("model_args"), "flash_attn") and hasattr(holder.get("data_args"), "neat_packing"):
            return holder["model_args"], holder["data_args"]
    return None


def _packs(trainer: Any, data: Any, *, training: bool) -> bool:
    stage = trainer.finetuning_args.stage
    generates = not training and trainer.args.predict_with_generate
    return bool(data.packing) and (stage == "pt" or (stage == "sft" and not generates))


def setup(trainer: Any, *, training: bool) -> Setup:
    arguments = _arguments(trainer)
    if arguments is None:
        return Setup(packs=False)
    model, data = arguments
    stage = trainer.finetuning_args.stage
    asked = getattr(model.flash_attn, "value", model.flash_attn)
    settings = {"stage": stage, "flash_attn": asked}
    settings |= attributes_of(data, "template", "packing", "neat_packing", "streaming")
    packs = _packs(trainer, data, training=training)
    remedies = _remedies(trainer, data) if packs else []
    return Setup(packs, settings, backend=_BACKENDS.get(asked), fallback="sdpa", remedies=remedies)


def _remedies(trainer: Any, data: Any) -> list[SettingAdvice]:
    if data.neat_packing:
        return [SettingAdvice("Set neat_packing: false and packing: false")]
    no_packing = SettingAdvice("Set packing: false")
    if trainer.finetuning_args.stage != "sft":
        return [no_packing]
    is_flash = trainer.model.config._attn_implementation == _BACKENDS["fa2"]
    how = "Set neat_packing: true"
    if is_flash and max(trainer.args.per_device_train_batch_size, trainer.args.per_device_eval_batch_size) > 1:
        how += ", and both per_device batch sizes to 1"
    return [SettingAdvice(how, "position-ids" if is_flash else "block-mask"), no_packing]


def find_source(trainer: Any, dataset: Any, *, training: bool) -> FoundSource | None:
    arguments = _arguments(trainer)
    if arguments is None:
        return None
    model, data = arguments
    stage = trainer.finetuning_args.stage
    kind: DatasetKind = "texts" if stage == "pt" else "examples"
    if not _packs(trainer, data, training=training) and data.tokenized_path is None:
        return FoundSource(kind)
    if not (data.dataset or data.eval_dataset):
        return None
    unpacked = _load_unpacked(trainer, model, data, stage).get("train_dataset" if training else "eval_dataset")
    if isinstance(unpacked, dict):
        name = next(name for name, evaluated in trainer.eval_dataset.items() if evaluated is dataset)
        unpacked = unpacked[name]
    if unpacked is None:
        return None
    rows = islice(unpacked, STREAMED) if data.streaming else unpacked
    if stage == "pt":  # Only an unpacked document is given a BOS.
        skipped = int(bool(getattr(trainer.processing_class, "add_bos_token", False)))
        rows = ({"input_ids": row["input_ids"][skipped:]} for row in rows)
    return FoundSource(kind, rows, whole=not data.streaming)


def _load_unpacked(trainer: Any, model: Any, data: Any, stage: str) -> Any:
    """Run LLaMA-Factory's own loader with packing off."""
    from llamafactory.data import get_dataset, get_template_and_fix_tokenizer

    from ...dataset.load import no_progress_bars
    from ...runtime.state import replaced

    data = copy.copy(data)
    tokenizer = trainer.processing_class
    collator = trainer.data_collator
    data.packing = False
    data.neat_packing = False
    data.tokenized_path = None
    if stage == "pt":
        data.cutoff_len = _NEVER_CUT
    quiet = SimpleNamespace(  # The loader must neither print nor wait for other ranks.
        should_log=False,
        main_process_first=lambda **_: nullcontext(),
        **attributes_of(trainer.args, *_READ_BY_THE_LOADER),
    )
    tokenizer = copy.deepcopy(tokenizer)  # Tokenizing changes its truncation.
    template = getattr(collator, "template", None) or get_template_and_fix_tokenizer(tokenizer, data)
    with no_progress_bars(), replaced(logging.getLogger("llamafactory.data.loader"), disabled=True):
        return get_dataset(template, model, data, quiet, stage, tokenizer, getattr(collator, "processor", None))

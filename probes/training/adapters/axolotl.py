"""Axolotl. Its dataset stays unpacked, and a sampler groups it. Only a stream is packed beforehand."""

from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ..launch.dry_run import LEFT_OUT, ON_A_GPU, WITHOUT_TINY, on_a_cpu
from ..packing_setup import LARGEST_READ, STREAMED, DatasetKind, FoundSource, SettingAdvice, Setup
from .lookup import attributes_of, stream_steps

NAME = "Axolotl"
PACKAGE = "axolotl"
DISTRIBUTION = "axolotl"
#: Axolotl switches these on by itself, and they need a GPU and a model that it has loaded.
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
_SETTINGS = (
    "sample_packing",
    "eval_sample_packing",
    "batch_flattening",
    "pretrain_multipack_attn",
    "pretraining_sample_concatenation",
    "sequence_len",
    "attn_implementation",
    *_LORA_KERNELS,
)
#: What `pretrain_multipack_attn` gives the model. The mask hides the positions from every backend but flash.
_MULTIPACK = "position-ids-masked"
#: Its sampler gives as many batches as the shortest of four trial packings had, and so may leave out a few.
_UNSAMPLED = 0.01
_TEXT_TYPES = ("completion", "pretrain", "input_output")
_TRACKERS = ("wandb", "mlflow", "comet", "trackio", "swanlab")


def recognises(config: Mapping[str, Any]) -> bool:
    return "base_model" in config


def command(config: str) -> list[str]:
    return ["axolotl", "train", config]


def dry_run_hooks(output: Path, *, tiny: bool) -> dict[str, Callable[..., Any]]:
    def validated(original: Any, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        for key in list(cfg):
            if key.removeprefix("use_").startswith(_TRACKERS):
                del cfg[key]
        for key in ("hub_model_id", "push_dataset_to_hub", "resume_from_checkpoint", "auto_resume_from_checkpoints"):
            cfg.pop(key, None)
        cfg["output_dir"] = str(output)
        if cfg.get("adapter") and (tiny or on_a_cpu()):
            if any(map(cfg.get, _LORA_KERNELS)):
                LEFT_OUT["Axolotl's LoRA kernels"] = ON_A_GPU if on_a_cpu() else WITHOUT_TINY
            cfg.update(dict.fromkeys(_LORA_KERNELS, False))
        if on_a_cpu():
            cfg.pop("tf32", None)
            if kwargs.get("capabilities"):
                kwargs["capabilities"] |= {"bf16": True}
        return original(cfg, *args, **kwargs)

    return {"axolotl.utils.config:validate_config": validated}


def _config(trainer: Any) -> Any:
    """Return Axolotl's config, in which a missing key reads as None."""
    cfg = getattr(trainer, "axolotl_cfg", None)
    if cfg:
        return cfg
    from axolotl.utils.dict import DictDefault

    return DictDefault(attributes_of(trainer.args, *_SETTINGS))


def setup(trainer: Any, *, training: bool) -> Setup:
    cfg = _config(trainer)
    remedies = []
    pretrains = training and bool(cfg.pretraining_dataset)
    samples = bool(cfg.sample_packing) and (training or cfg.eval_sample_packing is not False)
    joins = pretrains and not cfg.sample_packing and bool(cfg.pretraining_sample_concatenation)
    if pretrains and samples and not cfg.pretrain_multipack_attn:
        remedies.append(SettingAdvice("Set pretrain_multipack_attn: true", _MULTIPACK))
    if joins:
        remedies.append(SettingAdvice("Set sample_packing: true and pretrain_multipack_attn: true", _MULTIPACK))
        remedies.append(SettingAdvice("Set pretraining_sample_concatenation: false"))
    elif samples:
        remedies.append(SettingAdvice("Set sample_packing: false" if training else "Set eval_sample_packing: false"))
    elif cfg.batch_flattening:
        remedies.append(SettingAdvice("Set batch_flattening: false"))
    settings = {key: cfg[key] for key in _SETTINGS if cfg.get(key) is not None}
    plain_lora = bool(cfg.adapter) and all(cfg[kernel] is False for kernel in _LORA_KERNELS)
    stand_ins = {"Axolotl's LoRA kernels": "PEFT's own LoRA layers"} if plain_lora else {}
    return Setup(
        samples or joins,
        settings,
        unsampled_share=_UNSAMPLED if samples else 0.0,
        backend=cfg.attn_implementation,
        remedies=remedies,
        stand_ins=stand_ins,
    )


def find_source(trainer: Any, dataset: Any, *, training: bool) -> FoundSource | None:
    cfg = _config(trainer)
    if cfg.rl:
        return None
    entries = cfg.pretraining_dataset or cfg.datasets
    if not training and cfg.test_datasets:
        entries = cfg.test_datasets
    kind = _kind(entries)
    if hasattr(dataset, "__len__"):
        return FoundSource(kind, dataset if len(dataset) <= LARGEST_READ else None)
    for step in stream_steps(dataset):
        encode = getattr(step, "function", None)
        if getattr(getattr(encode, "func", None), "__name__", "") in ("encode_packed_streaming", "encode_streaming"):
            return FoundSource("texts" if kind == "tokens" else kind, _before_packing(step, encode))
    return None if setup(trainer, training=training).packs else FoundSource(kind)


def _kind(entries: Any) -> DatasetKind:
    """Return what the config's datasets hold. One with no `type` was tokenized by the user."""
    types = [entry.get("type") if isinstance(entry, Mapping) else None for entry in entries or [None]]
    if not all(types):
        return "tokens"
    return "texts" if any(name in _TEXT_TYPES for name in types) else "examples"


def _before_packing(step: Any, encode: Any) -> Any:
    """Return a stream's first buffer, tokenized as it is before packing. A stream is packed a buffer at a time."""
    import datasets

    from ...dataset.load import no_progress_bars

    rows = list(islice(datasets.IterableDataset(step.ex_iterable), max(STREAMED, step.batch_size or 0)))
    with no_progress_bars():
        raw = datasets.Dataset.from_list(rows)
        if encode.func.__name__ == "encode_streaming":
            return datasets.Dataset.from_dict(encode(raw[:], concatenate=False))
        _, tokenize = encode.args
        return tokenize(dataset=raw)[0]

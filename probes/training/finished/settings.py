"""From a run's saved arguments to those of the twin's trainer, with a word on each that is left behind.

Only packing settings reach the record, so `hub_token` does not. A subclass's own settings are named as not covered, and
one that is named for packing gives `inconclusive`, as does `skip_prepare_dataset`.
"""

import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import transformers

from ...codes import finding
from ...errors import require
from ...measures import Coverage, not_covered
from ...results import Finding
from .folder import FinishedRun
from .trainer_kind import CHECK_THE_SCRIPT, StockTrainer, is_stock

#: Those of `TrainingArguments` that shape a step. The others save, log, publish, optimize or start processes.
_OF_THE_STEP = {
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "average_tokens_across_devices",
    "gradient_checkpointing",
    "gradient_checkpointing_kwargs",
    "activation_checkpointing",
    "activation_checkpointing_kwargs",
    "bf16",
    "fp16",
    "use_cache",
    "label_names",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "remove_unused_columns",
    "prediction_loss_only",
    "dataloader_drop_last",
    "seed",
    "data_seed",
}
#: TRL's own settings are all kept, apart from these. They load something, or do not change what is computed.
_NOT_KEPT = {
    "model_init_kwargs",
    "ref_model_init_kwargs",
    "trust_remote_code",
    "chat_template_path",  # The saved tokenizer has that template.
    "dataset_num_proc",
    "activation_offloading",
    "use_liger",
    "use_liger_loss",
}
#: What a twin on one process does without, by the argument that asks for it.
_LEFT_OUT = {
    **dict.fromkeys(("use_liger_kernel", "use_liger", "use_liger_loss"), "Liger's kernels"),
    "deepspeed": "DeepSpeed",
    "fsdp": "FSDP",
    "torch_compile": "torch.compile",
}
#: The options of `from_pretrained` that the twin follows, or that only say where the weights come from and go.
_LOADING = {"attn_implementation", "dtype", "torch_dtype", "use_cache"}
_LOADING |= {"revision", "token", "cache_dir", "device_map", "trust_remote_code", "low_cpu_mem_usage"}
_ABOUT_PACKING = re.compile("pack|flatten|padding_free|collat|concat")
#: Attributes that `TrainingArguments` sets on itself, beside its fields.
_DERIVED = re.compile("_.*|distributed_state|mixed_precision|.*_plugin(_args)?|hf_deepspeed_config")


def arguments_class(kind: StockTrainer) -> Any:
    if kind == "Trainer":
        return transformers.TrainingArguments
    return getattr(require("trl", "trl"), kind.replace("Trainer", "Config"))


def loading_options(run: FinishedRun) -> dict[str, Any]:
    """Return what TRL was told to pass to `from_pretrained`."""
    options = run.arguments.values.get("model_init_kwargs")
    return options if isinstance(options, dict) else {}


def kept_settings(run: FinishedRun, kind: StockTrainer) -> dict[str, Any]:
    """Return the saved arguments that shape a step, as far as the installed class takes them."""
    known = _field_names(arguments_class(kind))
    of_trl = known - _field_names(transformers.TrainingArguments) - _NOT_KEPT
    kept = known & (_OF_THE_STEP | of_trl)
    values = dict(run.arguments.values)
    if "max_seq_length" in values:
        values.setdefault("max_length", values["max_seq_length"])
    return {name: value for name, value in values.items() if name in kept}


def evaluated(run: FinishedRun) -> bool:
    values = run.arguments.values
    strategy = values.get("eval_strategy") or values.get("evaluation_strategy") or "no"
    return strategy != "no" or bool(values.get("do_eval") or values.get("eval_on_start"))


def settings_left_out(run: FinishedRun, kind: StockTrainer) -> Iterator[Coverage]:
    """Name what the saved arguments ask for and the twin's trainer does without."""
    advice = "Check the training command itself, or use the guard."
    for name, part in _LEFT_OUT.items():
        if run.arguments.values.get(name):
            yield not_covered(part, advice)
    if run.config.get("quantization_config"):
        yield not_covered("quantization", advice)
    options = [name for name, value in loading_options(run).items() if value and name not in _LOADING]
    if options:
        yield not_covered(f"model_init_kwargs' {', '.join(options)}", advice)
    if not is_stock(run):
        names = ", ".join(_own_settings(run, kind)) or "none is set"
        yield not_covered(f"the code and own settings of {run.arguments.name} ({names})", advice)


def settings_doubts(run: FinishedRun, kind: StockTrainer, *, same_versions: bool) -> Iterator[Finding]:
    """Yield a finding for each sign in the arguments that the twin's trainer does not pack as the run did."""
    values = run.arguments.values
    if same_versions and not values.keys() >= _field_names(arguments_class(kind)):
        message = (
            f"The saved arguments lack some of the installed {arguments_class(kind).__name__}'s, so another version "
            "wrote them. What is found here holds for the installed versions."
        )
        yield finding("versions-unknown", message, fix="Check again in the environment that the run used.")
    own = [name for name in _own_settings(run, kind) if _ABOUT_PACKING.search(name)]
    if own and not is_stock(run):
        message = f"{run.arguments.name} sets {', '.join(own)}, which only the script's own code reads."
        yield finding("run-not-recorded", message, fix=CHECK_THE_SCRIPT)
    parallel = getattr(values.get("parallelism_config"), "state", None)
    if isinstance(parallel, dict) and any(parallel.get(size) not in (None, 1) for size in ("cp_size", "sp_size")):
        message = "The run split each row over several ranks, which this check, on one process, does not."
        yield finding("cannot-probe", message)


def _own_settings(run: FinishedRun, kind: StockTrainer) -> list[str]:
    """Return the names of the saved settings that are switched on, and that the installed class does not have."""
    known = _field_names(arguments_class(kind))
    unknown = [name for name, value in run.arguments.values.items() if value and name not in known]
    return [name for name in unknown if not _DERIVED.fullmatch(name)]


def _field_names(cls: Any) -> set[str]:
    return {field.name for field in fields(cls) if field.init}

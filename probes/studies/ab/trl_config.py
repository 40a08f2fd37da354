"""The fourth arm of the A/B: TRL's SFTTrainer with the user's own settings."""

from dataclasses import fields, replace
from typing import Any

import datasets
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments

from ...dataset.examples import Example
from ...errors import InputError, quote, require
from ...runtime.kernels import set_backend
from ...runtime.state import replaced
from ...training.adapters.trl import max_length, remembered
from ...training.launch.dry_run import checked_arguments
from .arms import Settings, shared_arguments


def read_config(path: str) -> tuple[TrainingArguments, Any]:
    """Return the SFTConfig and the ModelConfig, as read by TRL's own parser."""
    trl = require("trl", "trl")
    post_init = TrainingArguments.__post_init__
    try:
        with replaced(TrainingArguments, __post_init__=lambda args: checked_arguments(post_init, args)):
            parser = trl.TrlParser((trl.SFTConfig, trl.ModelConfig))
            arguments, model_config, *_ = parser.parse_args_and_config(
                ["--config", path], return_remaining_strings=True
            )
            return arguments, model_config
    except (Exception, SystemExit) as error:  # The parser exits, and a config's own checks raise what they like.
        raise InputError(f"Cannot use the config {path}. {quote(error)}") from error


def config_trainer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    examples: list[Example],
    path: str,
    settings: Settings,
    seed: int,
) -> Trainer:
    """Build an SFTTrainer with the user's config, on the A/B's model, data and number of steps."""
    trl = require("trl", "trl")
    arguments, model_config = read_config(path)
    overrides = shared_arguments(settings, seed, model.device) | {
        "completion_only_loss": True,
        "assistant_only_loss": False,
        "model_init_kwargs": None,
        "load_best_model_at_end": False,
        "eval_on_start": False,
    }
    if model.device == torch.device("cpu"):
        overrides |= {"bf16": False, "fp16": False}
    known = {field.name for field in fields(arguments)}
    overrides = {key: value for key, value in overrides.items() if key in known}
    if model_config.attn_implementation:
        set_backend(model, model_config.attn_implementation)
    columns = {
        "input_ids": [example.ids for example in examples],
        "completion_mask": [example.trained().astype(int).tolist() for example in examples],
    }
    prepare = trl.SFTTrainer._prepare_dataset
    with replaced(trl.SFTTrainer, _prepare_dataset=lambda *args, **kwargs: remembered(prepare, *args, **kwargs)):
        return trl.SFTTrainer(
            model=model,
            args=replace(arguments, **overrides),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer,
        )


def differences(arguments: TrainingArguments, settings: Settings) -> list[str]:
    """Say where this arm is not like the other three."""
    rows = arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps
    unit = f"packed rows of {max_length(arguments)} tokens" if arguments.packing else "examples"
    lines = [f"each step takes {rows} {unit} in TRL's own order, not the same {settings.batch_size} examples"]
    schedule = arguments.lr_scheduler_type.value
    if arguments.learning_rate != settings.learning_rate or schedule != "constant":
        lines.append(
            f"its learning rate is {arguments.learning_rate:g} ({schedule}), not a constant {settings.learning_rate:g}"
        )
    lines.append("TRL sets its labels and loss weights. The model, data, steps and LoRA come from this command")
    return lines


def counted_as_collated(trainer: Trainer) -> list[int]:
    """Return a list that grows by each batch's real tokens, as the trainer collates it."""
    tokens = []
    collator = trainer.data_collator

    def counting(features: list[dict[str, Any]]) -> Any:
        tokens.append(sum(len(feature["input_ids"]) for feature in features))
        return collator(features)

    trainer.data_collator = counting
    trainer.args.dataloader_num_workers = 0
    trainer.args.dataloader_prefetch_factor = None
    trainer.args.dataloader_persistent_workers = False
    return tokens

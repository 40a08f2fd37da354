"""The fourth arm of the A/B: TRL's SFTTrainer with the user's own settings."""

from dataclasses import fields, replace
from typing import Any

import datasets
import torch
from transformers import TrainingArguments

from ...dataset.examples import Example
from ...errors import InputError, quote, require
from ...runtime.kernels import set_backend
from ...runtime.state import replaced
from ...training.adapters.trl import max_length, remembered
from ...training.launch.dry_run import checked_arguments
from .arms import Settings, shared_arguments


def read_config(path: str) -> tuple[Any, Any]:
    """(SFTConfig, ModelConfig), read by TRL's own parser."""
    trl = require("trl", "trl")
    check = TrainingArguments.__post_init__
    try:
        with replaced(TrainingArguments, __post_init__=lambda args: checked_arguments(check, args)):
            parser = trl.TrlParser((trl.SFTConfig, trl.ModelConfig))
            return parser.parse_args_and_config(["--config", path], return_remaining_strings=True)[:2]
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot use the config {path}. {quote(error)}") from error


def config_trainer(
    model: Any, tokenizer: Any, examples: list[Example], path: str, settings: Settings, seed: int
) -> Any:
    trl = require("trl", "trl")
    arguments, about_model = read_config(path)
    changes = shared_arguments(settings, seed, model.device) | {
        "completion_only_loss": True,
        "assistant_only_loss": False,
    }
    changes |= {"model_init_kwargs": None, "load_best_model_at_end": False, "eval_on_start": False}
    if model.device == torch.device("cpu"):
        changes |= {"bf16": False, "fp16": False}
    known = {entry.name for entry in fields(arguments)}
    if about_model.attn_implementation:
        set_backend(model, about_model.attn_implementation)
    masks = [example.trained().astype(int).tolist() for example in examples]
    prepare = trl.SFTTrainer._prepare_dataset
    with replaced(trl.SFTTrainer, _prepare_dataset=lambda *args, **kwargs: remembered(prepare, *args, **kwargs)):
        return trl.SFTTrainer(
            model=model,
            args=replace(arguments, **{key: value for key, value in changes.items() if key in known}),
            train_dataset=datasets.Dataset.from_dict(
                {"input_ids": [e.ids for e in examples], "completion_mask": masks}
            ),
            processing_class=tokenizer,
        )


def differences(arguments: Any, settings: Settings) -> list[str]:
    """Where this arm is not like the other three."""
    rows = arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps
    unit = f"packed rows of {max_length(arguments)} tokens" if arguments.packing else "examples"
    found = [f"each step takes {rows} {unit} in TRL's own order, not the same {settings.batch_size} examples"]
    schedule = arguments.lr_scheduler_type.value
    if (arguments.learning_rate, schedule) != (settings.learning_rate, "constant"):
        found.append(
            f"its learning rate is {arguments.learning_rate:g} ({schedule}), not a constant {settings.learning_rate:g}"
        )
    return [
        *found,
        "TRL sets its labels and weights its loss; the model, data, steps and LoRA are this command's",
    ]


def counted_as_collated(trainer: Any) -> list[int]:
    """A list that grows by each batch's real tokens."""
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

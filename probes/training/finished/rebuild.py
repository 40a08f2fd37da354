"""Building a run's trainer again, around a tiny twin of its model."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from huggingface_hub import constants as hub_constants

from ...checks.label_audit import IGNORED
from ...dataset.examples import Example
from ...dataset.load import Row, no_progress_bars
from ...dataset.source import Source, examples_in
from ...errors import CannotProbe, InputError, quote_without_data, require
from ...measures import Coverage, not_covered, stand_in
from ...models.loading import auto_class, choose_device
from ...models.model_files import explained, load_config, load_tokenizer
from ...models.twins.tiny import tiny_twin
from ...runtime.state import replaced
from . import settings
from .folder import FinishedRun
from .made_up import made_up_rows, made_up_tokenizer
from .trainer_kind import FLATTENING, StockTrainer

#: Made-up examples go into batches of at most this size, since a twin keeps the whole vocabulary.
_SMALL_BATCH = {"max_length": 128, "max_seq_length": 128}
_SMALL_BATCH |= dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 4)
_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class RunFacts:
    """What the user says of a run, where its folder is silent."""

    #: The examples before packing, by phase.
    sources: Mapping[str, list[Row]] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    attn: str | None = None
    collator: str | None = None
    base_model: str | None = None
    trust_remote_code: bool = False


class Rebuild:
    """The parts of a run's trainer. `coverage` names each that is not the run's own."""

    def __init__(self, run: FinishedRun, kind: StockTrainer, facts: RunFacts) -> None:
        self.run = run
        self.kind = kind
        self.facts = facts
        self.coverage: list[Coverage] = list(settings.settings_left_out(run, kind))
        self.device = choose_device(None)
        self.settings = settings.kept_settings(run, kind)
        self.config = self._config()
        self.dtype = self._dtype()
        self.tokenizer = self._tokenizer()
        self.rows = self._rows()
        if self.settings.get("fp16") and self.device.type == "cpu":
            self.settings["fp16"] = False
            self.coverage.append(not_covered("fp16 autocast", "Check on a GPU."))
        if facts.collator == FLATTENING:
            self.coverage.append(stand_in("the collator", f"the default options of {FLATTENING}"))

    def supports(self, attn: str) -> bool:
        """Return whether the run's model could have been loaded with this backend."""
        flags = {"sdpa": ["_supports_sdpa"], "flash_attention_2": ["_supports_flash_attn", "_supports_flash_attn_2"]}
        mapping = auto_class(self.config)._model_mapping
        if attn not in flags or type(self.config) not in mapping:
            return True
        return any(getattr(mapping[type(self.config)], flag, False) for flag in flags[attn])

    def trainer(self, attn: str, output_dir: str) -> Any:
        """Build the trainer on a new twin with this backend."""
        twin = self._twin(attn)
        try:
            arguments = settings.arguments_class(self.kind)(
                output_dir=output_dir, report_to="none", use_cpu=self.device.type == "cpu", **self.settings
            )
            parts = {
                "model": self._with_adapter(twin),
                "args": arguments,
                "processing_class": self.tokenizer,
                "train_dataset": self._dataset("train"),
                "eval_dataset": self._dataset("eval") if "eval" in self.rows else None,
            }
            if self.facts.collator == FLATTENING:
                parts["data_collator"] = transformers.DataCollatorWithFlattening()
            if self.kind == "DPOTrainer" and not self.run.adapter:
                parts["ref_model"] = copy.deepcopy(twin)
            library = transformers if self.kind == "Trainer" else require("trl", "trl")
            with no_progress_bars(), replaced(hub_constants, HF_HUB_DISABLE_TELEMETRY=True):  # TRL reports each run.
                return getattr(library, self.kind)(**parts)
        except InputError:
            raise
        except Exception as error:  # The libraries raise what they like at settings and rows that they refuse.
            message = f"The installed {self.kind} cannot be built with the saved settings: {quote_without_data(error)}."
            if self.facts.sources:
                message += " The source must have the columns that the trainer got, after any formatting function."
            raise CannotProbe(message) from error

    def source(self, trainer: Any) -> Mapping[str, Any]:
        """Return the `source=` of this trainer's check. A plain Trainer's datasets are still unpacked."""
        if self.kind != "Trainer":
            return self.rows
        return {phase: getattr(trainer, f"{phase}_dataset") for phase in self.rows}

    def _config(self) -> Any:
        run = self.run
        name = str(run.saved) if run.config else self.facts.base_model or run.adapter.get("base_model_name_or_path")
        if not isinstance(name, str) or not name:
            raise InputError(f"{run.saved} holds no config.json, and names no base model. Pass --base-model.")
        where = {} if run.config or self.facts.base_model else {"revision": run.adapter.get("revision")}
        try:
            config = load_config(name, trust_remote_code=self.facts.trust_remote_code, allow_type=False, **where)
        except InputError as error:
            if not where:
                raise
            raise InputError(
                f"{error} That is the adapter's base model. If it has moved, pass --base-model."
            ) from error
        if "use_cache" not in self.settings:  # Before version 5, Trainer goes by the model's config.
            config.use_cache = settings.loading_options(run).get("use_cache", getattr(config, "use_cache", None))
            used = f"use_cache={config.use_cache} as saved, though a script may train with another value"
            self.coverage.append(stand_in("the cache flag", used))
        return config

    def _dtype(self) -> torch.dtype:
        guard = self.run.guard
        records = [guard.environment if guard is not None else {}, settings.loading_options(self.run), self.run.config]
        for record in records:
            name = record.get("dtype") or record.get("torch_dtype")
            if name in _DTYPES:
                return getattr(torch, name)
        self.coverage.append(stand_in("the weights' dtype", "float32 weights, since the folder records no dtype"))
        return torch.float32

    def _tokenizer(self) -> Any:
        name = tokenizer_name(self.run, self.facts.base_model)
        if name is None:
            if self.facts.sources:
                raise InputError(f"{self.run.saved} holds no tokenizer to read the source with. Pass --base-model.")
            self.coverage.append(stand_in("the tokenizer", "a made-up tokenizer, since the folder holds none"))
            self.settings = {key: value for key, value in self.settings.items() if not key.endswith("_token")}
            return made_up_tokenizer()
        if name != str(self.run.saved):
            self.coverage.append(stand_in("the tokenizer", f"the tokenizer of {name}, since the folder holds none"))
        return load_tokenizer(name, trust_remote_code=self.facts.trust_remote_code)

    def _rows(self) -> dict[str, list[Row]]:
        """Return the examples of each phase that the run had."""
        rows = {phase: [row for row in source if row] for phase, source in self.facts.sources.items()}
        if "train" not in rows:
            rows["train"] = made_up_rows(self.settings, preference=self.kind == "DPOTrainer")
            for name, most in _SMALL_BATCH.items():
                if isinstance(self.settings.get(name), int):
                    self.settings[name] = min(self.settings[name], most)
            used = "made-up examples, in up to 4 rows of up to 128 tokens, since no --source gives the run's own"
            self.coverage.append(stand_in("the data", used))
        if "eval" not in rows and settings.evaluated(self.run):
            rows["eval"] = rows["train"][:256]
            used = "the training examples for evaluation too, since no --eval-source gives others"
            self.coverage.append(stand_in("the evaluation data", used))
        return rows

    def _dataset(self, phase: str) -> datasets.Dataset:
        rows = self.rows[phase]
        if self.kind == "Trainer" and "input_ids" not in rows[0]:
            return datasets.Dataset.from_list(self._tokenized(rows))
        columns = dict.fromkeys(name for row in rows for name in row)  # `from_list` goes by the first row's.
        return datasets.Dataset.from_list([columns | row for row in rows])

    def _tokenized(self, rows: list[Row]) -> list[Row]:
        """Tokenize the rows for a plain Trainer, whose script did that by code of its own."""
        self.coverage.append(stand_in("the tokenizing", "examples that are tokenized and labelled as TRL would"))
        examples = examples_of(rows, self.tokenizer)
        return [
            {"input_ids": example.ids, "labels": np.where(example.trained(), example.ids, IGNORED).tolist()}
            for example in examples
        ]

    def _twin(self, attn: str) -> Any:
        trust = self.facts.trust_remote_code
        twin = tiny_twin(
            self.config, attn=attn, dtype=self.dtype, device=self.device, keep_vocabulary=True, trust_remote_code=trust
        )
        if len(self.tokenizer) > twin.get_input_embeddings().num_embeddings:
            twin.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
        twin.config._name_or_path = str(self.run.saved)
        for name in self.config.architectures or []:
            if name.removeprefix("FSDP") != type(twin).__name__:
                note = f"The small random copy is a {type(twin).__name__}."
                self.coverage.append(not_covered(f"the code of {name}", note))
        return twin

    def _with_adapter(self, twin: Any) -> Any:
        """Wrap the twin in a random adapter of the run's kind, if it had one."""
        if not self.run.adapter:
            return twin
        peft = require("peft", "lora")
        with explained(str(self.run.saved), "adapter_config.json"):
            config = peft.PeftConfig.from_pretrained(str(self.run.saved))
        # A new LoRA adds zero unless its weights are drawn, and a twin lacks the layers that these number.
        changes: dict[str, Any] = {"init_lora_weights": False, "inference_mode": False}
        changes |= dict.fromkeys(["layers_to_transform", "layers_pattern", "layer_replication", "megatron_config"])
        changes |= dict.fromkeys(["token_dim", "num_layers", "num_attention_heads"])
        vars(config).update({name: value for name, value in changes.items() if hasattr(config, name)})
        return peft.get_peft_model(twin, config)


def tokenizer_name(run: FinishedRun, base_model: str | None) -> str | None:
    """Return where to load the run's tokenizer from: its folder, or else its base model."""
    for folder in (run.saved, run.root):
        if (folder / "tokenizer_config.json").is_file():
            return str(folder)
    return base_model or run.adapter.get("base_model_name_or_path")


def examples_of(rows: list[Row], tokenizer: Any) -> Iterator[Example]:
    """Yield the rows of a source, tokenized."""
    placed = ((f"example {number} of the source", row) for number, row in enumerate(rows, 1) if row)
    return examples_in(placed, Source("the source"), tokenizer)

"""Which trainer a run used, and whether its folder is enough to build that trainer again."""

from collections.abc import Iterator
from typing import Literal

from ...codes import finding
from ...results import Finding
from ..adapters import ADAPTERS, trl
from .folder import FinishedRun

StockTrainer = Literal["SFTTrainer", "DPOTrainer", "Trainer"]
FLATTENING = "DataCollatorWithFlattening"
CHECK_THE_SCRIPT = "Check the training command itself: probes trainer --tiny train.py ARGS"
_BY_CLASS: dict[str, StockTrainer] = {
    "SFTConfig": "SFTTrainer",
    "DPOConfig": "DPOTrainer",
    "TrainingArguments": "Trainer",
    "Seq2SeqTrainingArguments": "Trainer",
}
#: The collators that TRL's trainers make for themselves.
_TRL_COLLATORS = ("DataCollatorForLanguageModeling", "DataCollatorForPreference")


def is_stock(run: FinishedRun) -> bool:
    """Return whether the class of the arguments is one of TRL's or transformers' own."""
    return run.arguments.module.partition(".")[0] in ("trl", "transformers")


def trainer_kind(run: FinishedRun) -> StockTrainer | None:
    """Return the trainer that takes these arguments. A pickle names no base class, so a subclass goes by its fields."""
    if is_stock(run):
        return _BY_CLASS.get(run.arguments.name)
    names = run.arguments.values.keys()
    if names >= {"dataset_text_field", "packing", "eval_packing"}:
        return "SFTTrainer"
    if names >= {"f_divergence_type", "precompute_ref_log_probs"}:
        return "DPOTrainer"
    return None if "model_init_kwargs" in names else "Trainer"


def recorded(run: FinishedRun, name: str) -> str | None:
    """Return the class of the "trainer" or the "collator", which only a guard records."""
    return run.guard.environment.get("packing", {}).get(name) if run.guard is not None else None


def obstacles(run: FinishedRun, collator: str | None) -> Iterator[Finding]:
    """Yield each reason why a trainer built from this folder would not be the run's."""
    kind = trainer_kind(run)
    framework = _framework(run)
    own_collators = () if kind == "Trainer" else _TRL_COLLATORS
    dataset_options = run.arguments.values.get("dataset_kwargs")
    if framework:
        yield _not_recorded(f"This is a run of {framework}, which packs by its own code and settings.")
    elif kind is None:
        yield _not_recorded(f"The arguments are a {run.arguments.name}. Only SFT, DPO and Trainer runs are rebuilt.")
    elif recorded(run, "trainer") not in (None, kind):
        yield _not_recorded(f"The run's trainer was a {recorded(run, 'trainer')}, whose code is not saved.")
    elif collator not in (None, FLATTENING, *own_collators):
        yield _not_recorded(f"The run's collator was a {collator}, whose settings and code are not saved.")
    elif run.guard is not None and any("repaired" in result.codes for result in run.guard):
        yield _not_recorded("The guard repaired the model for this run, and the repair is not saved.")
    elif isinstance(dataset_options, dict) and dataset_options.get("skip_prepare_dataset"):
        yield _not_recorded("With skip_prepare_dataset, the script made the rows by its own code, which is not saved.")
    elif kind == "Trainer" and collator is None:
        message = "A plain Trainer packs in its collator or its dataset, and the folder records neither."
        fix = f"If it was transformers' own, pass --collator {FLATTENING}. {CHECK_THE_SCRIPT}"
        yield finding("run-not-recorded", message, fix=fix)


def _not_recorded(message: str) -> Finding:
    return finding("run-not-recorded", message, fix=CHECK_THE_SCRIPT)


def _framework(run: FinishedRun) -> str | None:
    """Return the name of the framework that made the run, by the class of its arguments or the tags of its card."""
    names = {adapter.PACKAGE: adapter.NAME for adapter in ADAPTERS if adapter is not trl}
    names |= {"llama-factory": names["llamafactory"], "unsloth": "Unsloth"}
    marks = {line.removeprefix("- ") for line in run.cards.splitlines() if line.startswith("- ")}
    marks.add(run.arguments.module.partition(".")[0])
    if "unsloth_version" in run.config or run.arguments.name.startswith("Unsloth"):
        marks.add("unsloth")
    return next((name for mark, name in names.items() if mark in marks), None)

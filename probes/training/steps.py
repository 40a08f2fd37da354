"""Taking a Trainer through a real step as far as the model's forward, and leaving no trace."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import datasets
import torch
from transformers import Trainer

from ..errors import CannotProbe, quote
from ..evidence.labels import IGNORED, token_count
from ..models import anatomy
from ..models.sharding import from_every_rank
from ..models.state import accelerators, attributes_kept, preserved, random_state_kept
from ..results import Finding
from .capture import Capture, Captured

#: How many batches are searched for one that has several examples in a row.
LOOK_AHEAD = 64


@dataclass
class Drawn:
    """A batch from the trainer's dataloader, and the dataset rows that the collator made it from."""

    inputs: Any
    features: list[Any]


@dataclass
class Step:
    """A step as far as its first trained call."""

    seen: Capture
    #: What is wrong with the step's count of tokens, over all of its batches and ranks.
    findings: list[Finding]


@contextmanager
def undisturbed(trainer: Any) -> Iterator[None]:
    """Set the trainer up as `train()` does, and undo that and all that a step changes."""
    model, args, accelerator = trainer.model, trainer.args, trainer.accelerator
    configs = {id(m.config): m.config for m in model.modules() if hasattr(m, "config") and m.config is not None}
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(accelerators(model)))
        kept = [trainer, args, trainer.state, accelerator, accelerator.gradient_state, *configs.values()]
        stack.enter_context(attributes_kept(*(item for item in kept if hasattr(item, "__dict__"))))
        stack.enter_context(preserved(trainer.model_wrapped))
        accelerator._dataloaders, trainer._eval_dataloaders = [], {}
        # The collator is watched in this process.
        args.dataloader_num_workers, args.dataloader_persistent_workers = 0, False
        args.dataloader_prefetch_factor = args.dataloader_multiprocessing_context = None
        kind = "activation" if hasattr(args, "activation_checkpointing") else "gradient"
        if getattr(args, f"{kind}_checkpointing") and not trainer.is_in_train:
            options = dict(getattr(args, f"{kind}_checkpointing_kwargs") or {})
            options = {key: value for key, value in options.items() if key not in ("every_n_layers", "offload")}
            getattr(model, f"{kind}_checkpointing_enable")(options or None)
        stack.enter_context(accelerator.autocast())
        yield


def draw(trainer: Any, dataset: Any, *, training: bool) -> list[Drawn]:
    """The first batches of the trainer's own dataloader. Every rank must call this."""
    drawn, problem = [], None
    calls: list[Drawn] = []
    with attributes_kept(trainer):
        try:
            collate = trainer.data_collator
            with suppress(Exception):  # A collator may keep a counter or a generator of its own.
                collate = copy.deepcopy(collate)

            def watched(features: list[Any]) -> Any:
                before = copy.deepcopy(features)
                calls.append(Drawn(collate(features), before))
                return calls[-1].inputs

            trainer.data_collator, trainer.train_dataset = watched, _unspent(dataset)
            loader = trainer.get_train_dataloader() if training else trainer.get_eval_dataloader(trainer.train_dataset)
            batches = list(islice(loader, max(LOOK_AHEAD, trainer.args.gradient_accumulation_steps)))
            drawn = [Drawn(inputs, _features_of(inputs, calls, index)) for index, inputs in enumerate(batches)]
            problem = None if drawn else "The dataloader gives no batch."
        except CannotProbe as error:
            problem = str(error)
        except Exception as error:
            problem = f"The dataloader failed. {quote(error)}"
    if problems := [entry for entry in from_every_rank(problem) if entry]:
        raise CannotProbe(problems[0])
    return drawn


def _unspent(dataset: Any) -> Any:
    """A stream that can be read without using up the one that training will read."""
    if isinstance(dataset, datasets.IterableDataset):
        return copy.copy(dataset)
    if not isinstance(dataset, torch.utils.data.IterableDataset):
        return dataset
    try:
        return copy.deepcopy(dataset)
    except Exception as error:
        raise CannotProbe("The dataset is a stream that cannot be copied. Use probes.capture on a step.") from error


def _features_of(inputs: Any, calls: list[Drawn], index: int) -> list[Any]:
    """Under `dispatch_batches` one process collates for all, and the calls do not line up with batches."""
    if index >= len(calls):
        return []
    if "input_ids" in inputs and "input_ids" in calls[index].inputs:
        same = torch.equal(inputs["input_ids"].cpu(), calls[index].inputs["input_ids"].cpu())
        return calls[index].features if same else []
    return calls[index].features


def take_step(trainer: Any, window: list[Drawn], *, training: bool) -> Step:
    """Run the step on the first batch of `window` until it calls the model. Every rank must call this."""
    model, findings = trainer.model_wrapped, []
    batches = [copy.copy(entry.inputs) for entry in window]
    seen = Capture(model)
    if training:
        # The device is an argument only in later versions. An override may forward *args, so ask the base class.
        device = [trainer.args.device] if "device" in inspect.signature(Trainer.get_batch_samples).parameters else []
        claimed = trainer.get_batch_samples(iter(batches), len(batches), *device)[1]
        labels = [batch["labels"] != IGNORED for batch in batches if "labels" in batch]
        mine = (sum(int(each[..., 1:].sum()) for each in labels), sum(int(each.sum()) for each in labels))
        everyone = from_every_rank(mine) if trainer.args.average_tokens_across_devices else [mine]
    try:
        # A step may first make a reference pass without gradients, which is not what gets trained.
        with torch.enable_grad(), seen.listening(stop=lambda: torch.is_grad_enabled() or not training):
            if training:
                trainer.training_step(model, batches[0], claimed)
            else:
                model.eval()
                trainer.prediction_step(model, batches[0], trainer.compute_metrics is None)
    except Captured:
        pass
    except Exception as error:
        raise CannotProbe(f"The step failed before it called the model. {quote(error)}") from error
    else:
        raise CannotProbe("The step never called the model.")
    if training and anatomy.declared_causal(anatomy.find_core(model)) and "shift_labels" not in batches[0]:
        claimed = seen.batch.get("num_items_in_batch", claimed)
        if claimed is not None and labels:
            counted, unshifted = map(sum, zip(*everyone, strict=True))
            findings = list(token_count(float(torch.as_tensor(claimed).flatten()[0]), counted, unshifted))
    return Step(seen, findings)

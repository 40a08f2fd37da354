"""Drawing batches from a Trainer's own dataloader, with the dataset rows that each was made from."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import datasets
import torch

from ..errors import CannotProbe, quote
from ..models.sharding import from_every_rank
from ..models.state import attributes_kept

#: How many batches are searched for one that has several examples in a row.
LOOK_AHEAD = 64


@dataclass
class Drawn:
    """A batch from the trainer's dataloader, and the dataset rows that the collator made it from."""

    inputs: Any
    features: list[Any]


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

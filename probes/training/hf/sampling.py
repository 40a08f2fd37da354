"""Drawing batches from a Trainer's own dataloader, with the dataset rows that each was made from."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import datasets
import torch

from ...errors import CannotProbe, quote_without_data
from ...layout.media.placeholders import has_media
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.state import attributes_kept
from ..batches import Collator, SampledBatch
from .trainer_state import models_of

T = TypeVar("T")
#: How many batches are searched for one that has several examples in a row.
LOOK_AHEAD = 64
#: The same for batches with images or audio, which are slow to make and large to keep.
_LOOK_AHEAD_WITH_MEDIA = 4


def draw(trainer: Any, dataset: Any, *, training: bool, is_copy: bool = False) -> list[SampledBatch]:
    """Return the first batches of the trainer's own dataloader. Every rank must call this.

    With `is_copy`, reading `dataset` takes nothing from the real run.
    """
    batches = []
    try:
        batches = _draw_on_this_rank(trainer, dataset if is_copy else _unspent(dataset), training=training)
        problem = None if batches else "The dataloader gives no batch."
    except CannotProbe as error:
        problem = str(error)
    except Exception as error:  # It is the user's code, and the other ranks must hear of it.
        problem = f"The dataloader failed. {quote_without_data(error)}"
    problems = list(filter(None, from_every_rank(problem)))
    if problems:
        raise CannotProbe(problems[0])
    return batches


def _draw_on_this_rank(trainer: Any, dataset: Any, *, training: bool) -> list[SampledBatch]:
    collated: list[SampledBatch] = []
    with attributes_kept(trainer), ExitStack() as stack:
        trainer.data_collator = _watched(trainer.data_collator, trainer, collated)
        trainer.train_dataset = dataset
        build = trainer.get_train_dataloader if training else partial(trainer.get_eval_dataloader, dataset)
        loader = _with_signature_columns(trainer, build)
        # It may have another collator, such as one for evaluation.
        inner = getattr(loader, "base_dataloader", loader)
        if isinstance(inner, torch.utils.data.DataLoader):
            stack.enter_context(attributes_kept(inner))
            inner.collate_fn = _watched(inner.collate_fn, trainer, collated)
            inner.num_workers = 0
        batches = _first_batches(loader, trainer.args.gradient_accumulation_steps)
    return [_with_rows(inputs, collated, index) for index, inputs in enumerate(batches)]


def _first_batches(loader: Iterable[Any], least: int) -> list[Any]:
    batches = []
    with_media = 0
    for batch in islice(loader, max(LOOK_AHEAD, least)):
        batches.append(batch)
        with_media += has_media(batch)
        if with_media >= _LOOK_AHEAD_WITH_MEDIA and len(batches) >= least:
            break
    return batches


def collated_columns(trainer: Any, names: Sequence[str]) -> list[str]:
    """Return those of these columns that would reach the collator, if the dataset had them."""
    if not trainer.args.remove_unused_columns:
        return list(names)
    with attributes_kept(trainer):
        trainer._signature_columns = copy.copy(trainer._signature_columns)
        _with_signature_columns(trainer, trainer._set_signature_columns_if_needed)
        return [name for name in names if name in trainer._signature_columns]


def _with_signature_columns(trainer: Any, work: Callable[[], T]) -> T:
    """Run `work`, which has the trainer list the model's columns. One that edits the list may be able to only once."""
    try:
        return work()
    except KeyError:
        trainer._signature_columns = None
        return work()


def copy_of(collator: Collator, trainer: Any) -> Collator:
    """Return a copy of a collator, which may keep a counter or a generator. The model and tokenizer are shared."""
    shared = [
        trainer,
        trainer.processing_class,
        getattr(collator, "tokenizer", None),
        getattr(trainer, "template", None),
    ]
    shared += [module for model in models_of(trainer).values() for module in model.modules()]
    try:
        return copy.deepcopy(collator, {id(item): item for item in shared})
    except Exception:  # The user's collator may hold anything, such as a lock or a file.
        return collator


def _watched(collator: Collator, trainer: Any, collated: list[SampledBatch]) -> Collator:
    """Return a copy of the collator that adds its calls to `collated`. Of nested calls, the inner one is kept."""
    collate = copy_of(collator, trainer)

    def watched(features: Any) -> Any:
        given = copy.deepcopy(features)
        earlier = len(collated)
        inputs = collate(features)
        if len(collated) == earlier:
            collated.append(SampledBatch(inputs, given if isinstance(given, list) else [], collator))
        return inputs

    return watched


def _unspent(dataset: Any) -> Any:
    """Return the dataset, or a copy of a stream, which can be read without using up the one that training will read."""
    if isinstance(dataset, datasets.IterableDataset):
        return copy.copy(dataset)
    if not isinstance(dataset, torch.utils.data.IterableDataset):
        return dataset
    try:
        return copy.deepcopy(dataset)
    except Exception as error:
        raise CannotProbe("The dataset is a stream that cannot be copied. Use probes.capture on a step.") from error


def _with_rows(inputs: Any, collated: list[SampledBatch], index: int) -> SampledBatch:
    """Return the batch with the rows that it was made of, if the collator's call of the same index made it.

    Under `dispatch_batches` one process collates for all, and the calls do not line up with the batches.
    """
    if index >= len(collated):
        return SampledBatch(inputs)
    origin = collated[index]
    has_ids = "input_ids" in inputs and "input_ids" in origin.inputs
    if has_ids and not torch.equal(inputs["input_ids"].cpu(), origin.inputs["input_ids"].cpu()):
        return SampledBatch(inputs)
    return SampledBatch(inputs, origin.given, origin.collator)

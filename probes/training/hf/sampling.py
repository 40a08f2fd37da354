"""Drawing batches from a Trainer's own dataloader, with the dataset rows that each was made from."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice
from typing import Any

import datasets
import torch

from ...errors import CannotProbe, quote_without_data
from ...layout.media.placeholders import has_media
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.state import attributes_kept, random_state_kept
from .trainer_state import models_of

#: How many batches are searched for one that has several examples in a row.
LOOK_AHEAD = 64
#: The same for batches with images or audio, which are slow to make and large to keep.
_LOOK_AHEAD_WITH_MEDIA = 4


@dataclass
class SampledBatch:
    """A batch from the trainer's dataloader, the collator that made it, and what that was given."""

    inputs: Any
    given: list[Any] = field(default_factory=list)
    collator: Any = None

    @cached_property
    def grouped(self) -> list[tuple[Any, int | None]]:
        """Each of the dataset's rows, and which list it came in if the collator got lists of lists."""
        if all(isinstance(each, list | tuple) and each and hasattr(each[0], "keys") for each in self.given):
            return [(feature, number) for number, group in enumerate(self.given) for feature in group]
        return [(feature, None) for feature in self.given]

    @property
    def features(self) -> list[Any]:
        return [feature for feature, _ in self.grouped]


def draw(trainer: Any, dataset: Any, *, training: bool, is_copy: bool = False) -> list[SampledBatch]:
    """The first batches of the trainer's own dataloader. Every rank must call this."""
    drawn = []
    problem = None
    calls: list[SampledBatch] = []
    with attributes_kept(trainer), ExitStack() as stack:
        try:
            trainer.data_collator = _watched(trainer.data_collator, trainer, calls)
            trainer.train_dataset = dataset if is_copy else _unspent(dataset)
            loader = _dataloader(trainer, training=training)
            # It may have another collator, such as one for evaluation.
            inner = getattr(loader, "base_dataloader", loader)
            if isinstance(inner, torch.utils.data.DataLoader):
                stack.enter_context(attributes_kept(inner))
                inner.collate_fn = _watched(inner.collate_fn, trainer, calls)
                inner.num_workers = 0
            batches = _first_batches(loader, trainer.args.gradient_accumulation_steps)
            drawn = [_with_origin(inputs, calls, index) for index, inputs in enumerate(batches)]
            problem = None if drawn else "The dataloader gives no batch."
        except CannotProbe as error:
            problem = str(error)
        except Exception as error:
            problem = f"The dataloader failed. {quote_without_data(error)}"
    problems = [entry for entry in from_every_rank(problem) if entry]
    if problems:
        raise CannotProbe(problems[0])
    return drawn


def _first_batches(loader: Any, least: int) -> list[Any]:
    batches = []
    with_media = 0
    for batch in islice(loader, max(LOOK_AHEAD, least)):
        batches.append(batch)
        with_media += has_media(batch)
        if with_media >= _LOOK_AHEAD_WITH_MEDIA and len(batches) >= least:
            break
    return batches


def collated_columns(trainer: Any, names: Sequence[str]) -> list[str]:
    """Those of these columns that would reach the collator, if the dataset had them."""
    if not trainer.args.remove_unused_columns:
        return list(names)
    with attributes_kept(trainer):
        trainer._set_signature_columns_if_needed()
        return [name for name in names if name in trainer._signature_columns]


def each_alone(trainer: Any, entry: SampledBatch) -> Iterator[list[Any]]:
    """`collated_alone` on the rows of this batch."""
    rows = [feature if group is None else [feature] for feature, group in entry.grouped]
    return collated_alone(copy_of(entry.collator, trainer), rows)


def collated_alone(collator: Any, rows: list[Any]) -> Iterator[list[Any]]:
    """What the collator makes of each row by itself; again and again, drawn afresh."""
    for seed in count():
        made = []
        with random_state_kept([], seed=seed):
            for row in rows:
                with suppress(Exception):  # It may not do without an image, or a neighbour.
                    batch = collator(copy.deepcopy([row]))
                    if batch["input_ids"].ndim == 2:
                        made.append(batch)
        yield made


def _dataloader(trainer: Any, *, training: bool) -> Any:
    def build() -> Any:
        return trainer.get_train_dataloader() if training else trainer.get_eval_dataloader(trainer.train_dataset)

    try:
        return build()
    except KeyError:  # A trainer that edits its list of the model's columns may be able to do that only once.
        trainer._signature_columns = None
        return build()


def copy_of(collator: Any, trainer: Any) -> Any:
    """A collator may keep a counter or a generator of its own. It may also hold the model, which is not copied."""
    shared = [
        trainer,
        trainer.processing_class,
        getattr(collator, "tokenizer", None),
        getattr(trainer, "template", None),
    ]
    shared += [module for model in models_of(trainer).values() for module in model.modules()]
    with suppress(Exception):
        return copy.deepcopy(collator, {id(each): each for each in shared})
    return collator


def _watched(collator: Any, trainer: Any, calls: list[SampledBatch]) -> Callable[[Any], Any]:
    """Where one watched collator calls another, the inner one's call is kept."""
    collate = copy_of(collator, trainer)

    def watched(features: Any) -> Any:
        before = copy.deepcopy(features)
        earlier = len(calls)
        inputs = collate(features)
        if len(calls) == earlier:
            calls.append(SampledBatch(inputs, before if isinstance(before, list) else [], collator))
        return inputs

    return watched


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


def _with_origin(inputs: Any, calls: list[SampledBatch], index: int) -> SampledBatch:
    """Under `dispatch_batches` one process collates for all, and the calls do not line up with batches."""
    if index >= len(calls):
        return SampledBatch(inputs)
    call = calls[index]
    has_ids = "input_ids" in inputs and "input_ids" in call.inputs
    if has_ids and not torch.equal(inputs["input_ids"].cpu(), call.inputs["input_ids"].cpu()):
        return SampledBatch(inputs)
    return SampledBatch(inputs, call.given, call.collator)

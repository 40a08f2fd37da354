"""Drawing batches from a Trainer's own dataloader, with the dataset rows that each was made from."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import datasets
import torch
from transformers.trainer_utils import has_length

from ...errors import CannotProbe, quote_without_data
from ...layout.media.placeholders import has_media
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.state import attributes_kept
from ..batches import Collator, Epoch, SampledBatch
from .collator_tap import Inbox
from .trainer_state import models_of

T = TypeVar("T")
#: How many batches are drawn at first, to choose the source by and to find one that is packed.
LOOK_AHEAD = 64
#: The same for batches with images or audio, which are slow to make and large to keep.
_LOOK_AHEAD_WITH_MEDIA = 4


@contextmanager
def open_epoch(
    trainer: Any, dataset: Any, *, training: bool, is_copy: bool = False, workers: int = 0
) -> Iterator[Epoch]:
    """Give an epoch of the trainer's own dataloader, for the block. Every rank must call this.

    With `is_copy`, reading `dataset` takes nothing from the real run. `workers` are the dataloader's. They are started
    only for a stream of the user's own, whose examples depend on them.
    """
    with ExitStack() as stack:
        try:
            unspent = dataset if is_copy else _unspent(dataset)
            epoch = _open_on_this_rank(
                trainer, unspent, stack, training, workers if _is_own_stream(dataset) and not is_copy else 0
            )
            problem = None if epoch.first else "The dataloader gives no batch."
        except CannotProbe as error:
            problem = str(error)
        except Exception as error:  # It is the user's code, and the other ranks must hear of it.
            problem = f"The dataloader failed. {quote_without_data(error)}"
        problems = list(filter(None, from_every_rank(problem)))
        if problems:
            raise CannotProbe(problems[0])
        yield epoch


def _open_on_this_rank(trainer: Any, dataset: Any, stack: ExitStack, training: bool, workers: int) -> Epoch:
    args = trainer.args
    inbox = Inbox(size=LOOK_AHEAD + 4 * workers)
    with attributes_kept(trainer):
        trainer.data_collator = inbox.tap(trainer.data_collator, runs=copy_of(trainer.data_collator, trainer))
        trainer.train_dataset = dataset
        build = trainer.get_train_dataloader if training else partial(trainer.get_eval_dataloader, dataset)
        loader = _with_signature_columns(trainer, build)
    total = len(loader) if has_length(loader) else None
    is_shared = type(loader).__name__ == "DataLoaderDispatcher" and args.world_size > 1
    inner = inner_loader(loader)
    samplers = list(_samplers(inner))
    skipper = None
    if inner is not None:  # It may have another collator, such as one for evaluation.
        stack.enter_context(attributes_kept(inner))
        inner.collate_fn = inbox.tap(inner.collate_fn, runs=copy_of(inner.collate_fn, trainer))
        inner.num_workers = workers
        inner.prefetch_factor = 2 if workers else None
        is_indexed = not isinstance(inner.dataset, torch.utils.data.IterableDataset)
        if is_indexed and inner.batch_sampler is not None and total is not None and not is_shared:
            skipper = _SkippingSampler(inner.batch_sampler)
            vars(inner)["batch_sampler"] = skipper  # A dataloader refuses a plain assignment.
    batches = _numbered(loader, inbox, skipper, total)
    stack.callback(batches.close)
    return Epoch(
        _first_batches(batches, args.gradient_accumulation_steps),
        batches,
        total,
        trained=args.max_steps * args.gradient_accumulation_steps if training and args.max_steps > 0 else None,
        skipper=skipper,
        is_shared=is_shared,
        drops_last=any(getattr(sampler, "drop_last", False) for sampler in samplers) or args.dataloader_drop_last,
        draws_with_replacement=any(getattr(sampler, "replacement", False) for sampler in samplers),
    )


def inner_loader(loader: Any) -> Any:
    """Return torch's own dataloader, which Accelerate's wraps. None if it is of another kind."""
    inner = getattr(loader, "base_dataloader", loader)
    return inner if isinstance(inner, torch.utils.data.DataLoader) else None


def _samplers(holder: Any, depth: int = 4) -> Iterator[Any]:
    """Yield the holder, its samplers, and theirs."""
    if holder is not None and depth:
        yield holder
        for name in ("batch_sampler", "sampler"):
            yield from _samplers(getattr(holder, name, None), depth - 1)


class _SkippingSampler:
    """A batch sampler that leaves out the batches that are not wanted, and notes the numbers of the others."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.wants: Callable[[int], bool] = lambda number: True
        self.numbers: deque[int] = deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        for number, indices in enumerate(self._sampler):
            if self.wants(number):
                self.numbers.append(number)
                yield indices


def _numbered(
    loader: Any, inbox: Inbox, skipper: _SkippingSampler | None, total: int | None
) -> Generator[SampledBatch, None, None]:
    """Yield each batch with its rows and its number. A trainer takes no more of them than `len` promised."""
    for count, inputs in enumerate(loader):
        number = skipper.numbers.popleft() if skipper is not None and skipper.numbers else count
        if total is not None and number >= total:
            return
        yield inbox.claim(inputs, number)


def _first_batches(epoch: Iterator[SampledBatch], least: int) -> list[SampledBatch]:
    batches = []
    with_media = 0
    for batch in islice(epoch, max(LOOK_AHEAD, least)):
        batches.append(batch)
        with_media += has_media(batch.inputs)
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


def _is_own_stream(dataset: Any) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset) and not isinstance(dataset, datasets.IterableDataset)


def _unspent(dataset: Any) -> Any:
    """Return the dataset, or a copy of a stream, which can be read without using up the one that training will read."""
    if isinstance(dataset, datasets.IterableDataset):
        return copy.copy(dataset)
    if not _is_own_stream(dataset):
        return dataset
    try:
        return copy.deepcopy(dataset)
    except Exception as error:
        raise CannotProbe("The dataset is a stream that cannot be copied. Use probes.capture on a step.") from error

"""Running TRL's own preparation of a dataset again."""

import copy
import inspect
import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import datasets
import torch
from accelerate import PartialState

from ...dataset.load import no_progress_bars
from ...runtime.state import replaced
from ..provenance.columns import is_tokenized
from ..provenance.tables import is_table, labelled_like

_MANY_ROWS = 10_000
_SAMPLE = 500


def prepares_text(trainer: Any) -> bool:
    """Return whether it makes one example of each row, as SFTTrainer does. A preference trainer makes two."""
    methods = [cls._prepare_dataset for cls in type(trainer).__mro__ if hasattr(cls, "_prepare_dataset")]
    return any("packing" in inspect.signature(method).parameters for method in methods)


def prepare(trainer: Any, dataset: Any, *, packing: bool, cut: bool = True) -> Any:
    """Run the trainer's own preparation, on this rank alone. Without `cut`, no example is truncated or moved."""
    args = copy.copy(trainer.args)
    args.dataset_num_proc = None
    if not cut:
        args.shuffle_dataset = False
        args.max_length = None
        args.max_seq_length = None
    text_options = [packing, getattr(trainer, "_formatting_func", None)] if prepares_text(trainer) else []
    with ExitStack() as stack:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # TRL waits for the other ranks while it prepares data, and offers no way to ask it not to.
            stack.enter_context(_skipped_in_this_thread(PartialState, "wait_for_everyone"))
            stack.enter_context(_skipped_in_this_thread(torch.distributed, "barrier"))
        stack.enter_context(no_progress_bars())
        return trainer._prepare_dataset(dataset, trainer.processing_class, args, *text_options, "probes")


def _skipped_in_this_thread(owner: object, name: str) -> AbstractContextManager[None]:
    original = getattr(owner, name)
    thread = threading.get_ident()

    def in_other_threads(*args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == thread else original(*args, **kwargs)

    return replaced(owner, **{name: in_other_threads})


def prepare_source(trainer: Any, rows: Any) -> Any:
    """Return the caller's source as the trainer would tokenize and label it, or None if it would do neither."""
    if not hasattr(trainer, "_prepare_dataset"):
        return None
    first = rows[0]
    adds_labels = prepares_text(trainer) and "input_ids" in first
    if is_tokenized(first) and not adds_labels:
        return None
    if not isinstance(rows, datasets.Dataset):
        columns = dict.fromkeys(name for row in rows for name in row)  # `from_list` goes by the first row's.
        rows = datasets.Dataset.from_list([columns | row for row in rows])
    return prepare_unpacked(trainer, rows)


def prepare_unpacked(trainer: Any, rows: Any) -> Any:
    """Return the rows as the trainer prepares them, but neither packed nor cut.

    It labels tokenized rows one by one. Where its way shows in the first rows, many are labelled so at once.
    """
    if is_table(rows) and len(rows) > _MANY_ROWS:
        sample = prepare(trainer, rows.select(range(_SAMPLE)), packing=False, cut=False)
        labelled = labelled_like(rows, sample) if len(sample) == _SAMPLE else None
        if labelled is not None:
            return labelled
    return prepare(trainer, rows, packing=False, cut=False)

"""Running TRL's own preparation again, and finding the dataset that it was first run on."""

import copy
import gc
import inspect
import threading
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import datasets
import numpy as np
import torch
from accelerate import PartialState

from ...dataset.load import no_progress_bars
from ...runtime.state import replaced
from ..adapters.answers import LARGEST_READ
from .examples import Examples


def prepares_text(trainer: Any) -> bool:
    """Whether it makes one example of each row, as SFTTrainer does. A preference trainer makes two."""
    return any("packing" in _parameters(kind) for kind in type(trainer).__mro__)


def _parameters(kind: type) -> Any:
    return inspect.signature(kind._prepare_dataset).parameters if hasattr(kind, "_prepare_dataset") else ()


def prepare(trainer: Any, dataset: Any, *, packing: bool, cut: bool = True) -> Any:
    """The trainer's own preparation, on this rank alone."""
    args = copy.copy(trainer.args)
    args.dataset_num_proc = None
    if not cut:
        args.max_length = args.max_seq_length = None
    with ExitStack() as stack:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            stack.enter_context(_skipped_in_this_thread(PartialState, "wait_for_everyone"))
            stack.enter_context(_skipped_in_this_thread(torch.distributed, "barrier"))
        stack.enter_context(no_progress_bars())
        formatting_func = getattr(trainer, "_formatting_func", None)
        packs = [packing, formatting_func] if prepares_text(trainer) else []
        return trainer._prepare_dataset(dataset, trainer.processing_class, args, *packs, "probes")


def _skipped_in_this_thread(owner: Any, name: str) -> AbstractContextManager[None]:
    """TRL waits for the other ranks while it prepares data, and offers no way to ask it not to."""
    real = getattr(owner, name)
    thread = threading.get_ident()

    def unless_ours(*args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == thread else real(*args, **kwargs)

    return replaced(owner, **{name: unless_ours})


def still_in_use(trainer: Any, prepared: datasets.Dataset, packing: bool) -> datasets.Dataset | None:
    if "input_ids" not in prepared.column_names or len(prepared) > LARGEST_READ:
        return None
    gc.collect()  # What is merely not freed yet would be found in one run, and not in the next.
    live = [item for item in gc.get_objects() if type(item) is datasets.Dataset and item is not prepared]
    live = [item for item in live if "_data" in vars(item) and 0 < len(item) <= LARGEST_READ]
    rows = Examples(prepared.select_columns("input_ids").with_format("numpy"))
    text = rows.tokens.tobytes()
    verified = []
    for candidate in live:
        with suppress(Exception):  # Most of them have nothing to do with this trainer.
            head = Examples(prepare(trainer, candidate.select(range(min(4, len(candidate)))), packing=packing))
            if (
                head.tokens[: min(32, head.lengths[0]) // 2].tobytes() not in text
                or "seq_lengths" in candidate.column_names
            ):
                continue
            again = Examples(prepare(trainer, candidate, packing=packing))
            if np.array_equal(again.lengths, rows.lengths) and np.array_equal(again.tokens, rows.tokens):
                verified.append(candidate)
    # Preparing prepared rows changes nothing, so a copy of them would pass for their source.
    verified = [item for item in verified if not _same_rows(item, rows)]
    return max(verified, key=lambda item: ("input_ids" not in item.column_names, len(item)), default=None)


def _same_rows(candidate: datasets.Dataset, rows: Examples) -> bool:
    return "input_ids" in candidate.column_names and np.array_equal(Examples(candidate).lengths, rows.lengths)

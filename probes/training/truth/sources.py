"""The source examples behind a trainer's packed rows.

TRL keeps only the packed dataset. The source is taken from the caller, from a stream's own lineage, or
from the datasets still in memory, of which one counts only if preparing it gives the trainer's very rows.
"""

import copy
import gc
import inspect
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

import datasets
import numpy as np
import torch
from accelerate import PartialState

from ...errors import InputError
from ...models.state import replaced
from ...packing.reading import no_progress_bars
from ...packing.tracking import Tokens
from .rows import answered, per_token

#: The examples read from a stream, and the largest dataset that is prepared again on a guess.
STREAMED, LARGEST_GUESS = 5000, 200_000
#: Equal examples may have unequal labels. This many are looked at.
_MOST_PLACES = 64
_STRUCTURED = {"messages", "conversations", "prompt"}


class Examples:
    """Tokenized source examples, end to end in one array."""

    def __init__(self, rows: Any, *, whole: bool = True, sure: bool = False, labelled: bool = True) -> None:
        self._rows = rows if hasattr(rows, "__getitem__") else list(rows)
        #: For each example, the row that holds it.
        self._row_numbers, arrays = list[int](), []
        for number, row in enumerate(self._rows):
            held = [row["input_ids"]] if "input_ids" in row else [example for example, _ in answered(row)]
            arrays += [np.asarray(example, dtype=np.int32) for example in held if len(example)]
            self._row_numbers += [number] * (len(arrays) - len(self._row_numbers))
        #: Whether the source says which tokens are trained. Bare token lists do not.
        self.labelled = labelled
        #: Whether these are all of them, and whether each is known to be one example, whatever EOS it holds.
        self.whole, self.sure = whole, sure
        self.lengths = np.array([len(array) for array in arrays], dtype=np.int64)
        self.ends = self.lengths.cumsum()
        self.starts = self.ends - self.lengths
        self.tokens = np.concatenate(arrays) if arrays else np.zeros(0, np.int32)

    def rows_of(self, piece: Tokens) -> list[dict[str, list[Any]]]:
        """The source's columns at each place that holds these tokens. Whole examples are looked at first."""
        whole = self.starts[self.lengths == len(piece)]
        for anywhere in (False, True) if self.labelled else ():
            places = np.flatnonzero(self.tokens == piece[0]) if anywhere else whole
            places = places[places + len(piece) <= self.ends[np.searchsorted(self.ends, places, side="right")]]
            for offset, token in enumerate(piece):
                places = places[self.tokens[places + offset] == token]
            found = []
            for place in places[:_MOST_PLACES].tolist():
                example = int(np.searchsorted(self.ends, place, side="right"))
                row, start = self._rows[self._row_numbers[example]], place - self.starts[example]
                columns = {name: per_token(value, self.lengths[example]) for name, value in row.items()}
                found.append({name: each[start : start + len(piece)] for name, each in columns.items() if each})
            if found:
                return found
        return []

    def split(self, row: list[int], limit: int | None) -> list[int] | None:
        """The lengths of the pieces of examples that make up `row`, or None if these examples do not.

        A piece runs to the end of its example or of the row. It begins where its example does, at a
        multiple of `limit` into it (a split example), or, for the row's first piece, anywhere.
        """
        cuts = [
            self.starts[self.lengths > at] + at for at in range(0, int(self.lengths.max(initial=1)), limit or 1 << 62)
        ]
        starts, pieces, done = np.concatenate(cuts), [], 0
        while done < len(row):
            places = starts if done else np.flatnonzero(self.tokens == row[0])
            ends, best = self.ends[np.searchsorted(self.ends, places, side="right")], 0
            for size, token in enumerate(row[done:], 1):
                fits = self.tokens[places + size - 1] == token
                places, ends = places[fits], ends[fits]
                finished = places + size == ends
                if finished.any() or (len(places) and done + size == len(row)):
                    best = size
                places, ends = places[~finished], ends[~finished]
                if not len(places):
                    break
            if not best:
                return None
            pieces.append(best)
            done += best
        return pieces


def max_length(args: Any) -> int | None:
    return getattr(args, "max_length", None) or getattr(args, "max_seq_length", None)


def generates(trainer: Any) -> bool:
    """Whether the trainer makes its own examples, from prompts."""
    return hasattr(trainer, "generation_config")


def packs(trainer: Any, *, training: bool) -> bool:
    """Whether the trainer itself packs this phase's dataset."""
    args = trainer.args
    if (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
        return False
    own = None if training else getattr(args, "eval_packing", None)
    return bool(getattr(args, "packing", False) if own is None else own)


@contextmanager
def remembering_sources() -> Iterator[None]:
    """Make each SFTTrainer built in the block keep what it was given."""
    try:
        from trl import SFTTrainer
    except ImportError:
        yield
        return
    prepare = SFTTrainer._prepare_dataset

    def remember(
        self: Any, dataset: Any, tokenizer: Any, args: Any, packing: Any, formatting_func: Any, name: str
    ) -> Any:
        prepared = prepare(self, dataset, tokenizer, args, packing, formatting_func, name)
        vars(self).setdefault("_probes_sources", []).append((prepared, dataset))
        self._formatting_func = formatting_func
        return prepared

    with replaced(SFTTrainer, _prepare_dataset=remember):
        yield


def find_examples(trainer: Any, prepared: Any, given: Any, *, training: bool) -> Examples | None:
    vouched = given is not None
    if given is None:
        given = next((raw for made, raw in getattr(trainer, "_probes_sources", ()) if made is prepared), None)
    if given is None and generates(trainer):
        return None
    if given is None and isinstance(prepared, datasets.IterableDataset):
        return _before_packing(prepared)
    if given is None and _prepares_text(trainer) and isinstance(prepared, datasets.Dataset):
        given = _still_in_memory(trainer, prepared, packs(trainer, training=training))
        if given is None and {"text", *_STRUCTURED} & set(prepared.column_names) and len(prepared) <= LARGEST_GUESS:
            made = {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"}
            given = prepared.remove_columns(sorted(made & set(prepared.column_names)))
    if given is None:
        return None
    if isinstance(given, list | tuple):
        given = datasets.Dataset.from_list([row if isinstance(row, dict) else {"input_ids": row} for row in given])
    columns = set(next(iter(given)))
    labelled = columns != {"input_ids"}
    sure = vouched or ("input_ids" not in columns and bool(columns & _STRUCTURED))
    is_tokenized = "input_ids" in columns or bool(answered(next(iter(given))))
    if not hasattr(trainer, "_prepare_dataset") and not is_tokenized:
        raise InputError(f"{type(trainer).__name__} prepares no text, so source= needs token ids, such as input_ids.")
    if not is_tokenized or (_prepares_text(trainer) and "input_ids" in columns):
        given = _prepare(trainer, given, packing=False, cut=False)
    streamed = not hasattr(given, "__len__")
    return Examples(islice(given, STREAMED) if streamed else given, whole=not streamed, sure=sure, labelled=labelled)


def _prepares_text(trainer: Any) -> bool:
    """Whether it makes one example of each row, as SFTTrainer does. A preference trainer makes two."""
    return any("packing" in _parameters(kind) for kind in type(trainer).__mro__)


def _parameters(kind: type) -> Any:
    return inspect.signature(kind._prepare_dataset).parameters if hasattr(kind, "_prepare_dataset") else ()


def _prepare(trainer: Any, dataset: Any, *, packing: bool, cut: bool = True) -> Any:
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
        packs = [packing, formatting_func] if _prepares_text(trainer) else []
        return trainer._prepare_dataset(dataset, trainer.processing_class, args, *packs, "probes")


def _skipped_in_this_thread(owner: Any, name: str) -> AbstractContextManager[None]:
    """TRL waits for the other ranks while it prepares data, and offers no way to ask it not to."""
    real, thread = getattr(owner, name), threading.get_ident()

    def unless_ours(*args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == thread else real(*args, **kwargs)

    return replaced(owner, **{name: unless_ours})


def _still_in_memory(trainer: Any, prepared: datasets.Dataset, packing: bool) -> datasets.Dataset | None:
    if "input_ids" not in prepared.column_names or len(prepared) > LARGEST_GUESS:
        return None
    live = [item for item in gc.get_objects() if type(item) is datasets.Dataset and item is not prepared]
    live = [item for item in live if "_data" in vars(item) and 0 < len(item) <= LARGEST_GUESS]
    rows = Examples(prepared.select_columns("input_ids").with_format("numpy"))
    text = rows.tokens.tobytes()
    verified = []
    for candidate in live:
        with suppress(Exception):  # Most of them have nothing to do with this trainer.
            head = Examples(_prepare(trainer, candidate.select(range(min(4, len(candidate)))), packing=packing))
            if (
                head.tokens[: min(32, head.lengths[0]) // 2].tobytes() not in text
                or "seq_lengths" in candidate.column_names
            ):
                continue
            again = Examples(_prepare(trainer, candidate, packing=packing))
            if np.array_equal(again.lengths, rows.lengths) and np.array_equal(again.tokens, rows.tokens):
                verified.append(candidate)
    # Preparing prepared rows changes nothing, so a copy of them would pass for their source.
    verified = [item for item in verified if not _same_rows(item, rows)]
    return max(verified, key=lambda item: ("input_ids" not in item.column_names, len(item)), default=None)


def _same_rows(candidate: datasets.Dataset, rows: Examples) -> bool:
    return "input_ids" in candidate.column_names and np.array_equal(Examples(candidate).lengths, rows.lengths)


def _before_packing(stream: datasets.IterableDataset) -> Examples | None:
    """A stream is a chain of lazy steps, so the one before TRL's packing step is still there."""
    step = stream._ex_iterable
    while step is not None:
        if "pack" in getattr(getattr(step, "function", None), "__name__", ""):
            return Examples(islice(datasets.IterableDataset(step.ex_iterable), STREAMED), whole=False)
        step = getattr(step, "ex_iterable", None)
    return None

"""Where torchtitan's documents lie in its rows, by what its dataset tokenized. `positions` may be the very fault.

The answer travels with each row as one more entry, so that it comes through the dataloader's workers. It is taken
out again before the trainer sees the batch.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from ...layout.roles import IGNORED
from ...runtime.state import replaced

#: A [3, tokens] tensor: each token's example number, and its id and its target as the document has them.
DOCUMENTS = "probes_documents"
_IS_FOLLOWED = "probes_is_followed"
TitanBatch = tuple[dict[str, torch.Tensor], torch.Tensor]
#: [2, tokens]: the ids and the targets of what no row holds yet of a document.
Pending = deque[np.ndarray]


def follow(dataset: Any) -> None:
    """Have the rows of the training dataset carry their documents. An interleaved one's all must, or none."""
    parts = getattr(dataset, "_datasets", [dataset])
    if len({getattr(type(part), "__iter__", None) for part in parts}) == 1:
        for part in parts:
            setattr(part, _IS_FOLLOWED, True)


def rows_with_documents(dataset: Any, rows: Iterator[TitanBatch]) -> Iterator[TitanBatch]:
    if not getattr(dataset, _IS_FOLLOWED, False):
        yield from rows
        return
    pending: Pending = deque()
    for ids, targets in (("_inputs_buffer", "_labels_buffer"), ("_pending_input_ids", "_pending_label_ids")):
        if getattr(dataset, ids, None):  # A checkpoint holds the rest of one document.
            pending.append(np.array([getattr(dataset, ids), getattr(dataset, targets)]))
    with _noting_documents(dataset, pending):
        for inputs, labels in rows:
            yield inputs | {DOCUMENTS: torch.from_numpy(_take_row(pending, inputs["input"].numpy()))}, labels


def _noting_documents(dataset: Any, pending: Pending) -> AbstractContextManager[None]:
    if not hasattr(dataset, "_tokenize_sample"):
        return replaced(dataset, _tokenizer=_NotingTokenizer(dataset._tokenizer, pending))
    tokenize = dataset._tokenize_sample

    def tokenize_and_note(sample: Any) -> Any:
        chat = tokenize(sample)
        if chat is not None:
            pending.append(np.array(chat))
        return chat

    return replaced(dataset, _tokenize_sample=tokenize_and_note)


class _NotingTokenizer:
    def __init__(self, tokenizer: Any, pending: Pending) -> None:
        self._tokenizer = tokenizer
        self._pending = pending

    def encode(self, *args: Any, **kwargs: Any) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(*args, **kwargs)
        if len(tokens) > 1:
            self._pending.append(np.array([tokens[:-1], tokens[1:]]))
        return tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def _take_row(pending: Pending, ids: np.ndarray) -> np.ndarray:
    """Take the documents that this row goes through. What follows them is padding, if it is one id."""
    row = np.stack([np.full_like(ids, -1), np.full_like(ids, ids[-1]), np.full_like(ids, IGNORED)])
    column = 0
    number = 0
    while pending and column < len(ids):
        piece = pending[0][:, : len(ids) - column]
        end = column + piece.shape[1]
        if not np.array_equal(piece[0], ids[column:end]):
            break
        row[0, column:end] = number
        row[1:, column:end] = piece
        rest = pending.popleft()[:, piece.shape[1] :]
        if rest.size:
            pending.appendleft(rest)
        column = end
        number += 1
    if not column:  # The rows are not made of these documents. Do not keep them all.
        pending.clear()
    return row

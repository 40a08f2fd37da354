"""Which of a batch's tokens are going through the model, while a repair runs it a few examples at a time."""

from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class SubBatch:
    #: The [rows, tokens] of the whole batch.
    whole: tuple[int, int]
    #: For each of the sub-batch's own [rows, tokens], an index into the flattened batch.
    tokens: Tensor


running_sub_batch: ContextVar[SubBatch | None] = ContextVar("running_piece", default=None)

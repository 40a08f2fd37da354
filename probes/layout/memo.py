"""Remembering what was read from a whole tensor, so that each example need not read it again and wait for a device."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")


def once_a_tensor(read: Callable[[Tensor], T]) -> Callable[[Tensor], T]:
    """Keep `read`'s answer for as long as its tensor lives unchanged."""
    answers = WeakIdKeyDictionary()

    @wraps(read)
    def remembered(tensor: Tensor) -> T:
        if tensor.is_inference():  # It does not count its changes.
            return read(tensor)
        if tensor not in answers or answers[tensor][0] != tensor._version:
            answers[tensor] = (tensor._version, read(tensor))
        return answers[tensor][1]

    return remembered

"""Learning which dataset rows a batch was made of, also where a dataloader's worker makes it."""

import copy
import os
import pickle
import threading
import uuid
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from ..batches import Collator, SampledBatch

_INBOXES: "WeakValueDictionary[str, Inbox]" = WeakValueDictionary()


class Inbox:
    """The rows of the batches that were collated and are not yet claimed. It keeps at most `size`."""

    def __init__(self, size: int) -> None:
        self.name = uuid.uuid4().hex
        self.deliveries = 0
        self._size = size
        self._waiting: list[tuple[bytes, Any, int]] = []
        self._collators: list[Collator] = []
        self._lock = threading.Lock()  # Batches may arrive in the thread that pins their memory.
        _INBOXES[self.name] = self

    def tap(self, collator: Collator, *, runs: Collator | None = None) -> Collator:
        """Return a collator that delivers its rows here.

        With `runs`, that is called in place of `collator`, on a copy of the rows, so the dataset stays as it is.
        """
        self._collators.append(collator)
        return _Tap(runs or collator, self.name, len(self._collators) - 1, is_dry=runs is not None)

    def deliver(self, batch: Any, rows: Any, collator: int) -> None:
        with self._lock:
            self.deliveries += 1
            self._waiting.append((_key(batch), rows, collator))
            del self._waiting[: -self._size]

    def claim(self, inputs: Any, number: int | None = None) -> SampledBatch:
        """Return the batch with its rows. They are unknown where it was changed or divided after it was collated."""
        key = _key(inputs)
        with self._lock:
            place = next((place for place, entry in enumerate(self._waiting) if entry[0] == key), None)
            if place is None:
                return SampledBatch(inputs, number=number)
            _, rows, collator = self._waiting.pop(place)
        if isinstance(rows, bytes):
            rows = pickle.loads(rows)
        return SampledBatch(inputs, rows if isinstance(rows, list) else [], self._collators[collator], number)


def _key(batch: Any) -> bytes:
    """Return the batch's tokens. Batches that have none are claimed in the order in which they came."""
    if not isinstance(batch, Mapping):
        return b""
    for value in (batch.get("input_ids"), *batch.values()):
        if isinstance(value, Tensor) and not value.is_floating_point():
            return value.cpu().numpy().tobytes()
    return b""


class _Tap:
    """A collator that gives the same batches, and tells an inbox of their rows. Of nested taps, just one does."""

    _is_nested = False

    def __init__(self, collator: Collator, inbox: str, number: int, *, is_dry: bool) -> None:
        self.collator = collator
        self._inbox = inbox
        self._number = number
        self._is_dry = is_dry
        self._process = os.getpid()

    def __getattr__(self, name: str) -> Any:
        if name == "collator" or name.startswith("__"):  # It is being copied or unpickled.
            raise AttributeError(name)
        return getattr(self.collator, name)

    def __call__(self, rows: Any) -> Any:
        if os.getpid() != self._process:
            return self._in_a_worker(rows)
        inbox = _INBOXES.get(self._inbox)
        if inbox is None:
            return self.collator(rows)
        copied = _snapshot(rows)
        earlier = inbox.deliveries
        batch = self.collator(copied if self._is_dry else rows)
        if inbox.deliveries == earlier:
            inbox.deliver(batch, rows if self._is_dry else copied, self._number)
        return batch

    def _in_a_worker(self, rows: Any) -> Any:
        if _Tap._is_nested:  # Only what the outer one returns is sent.
            return self.collator(rows)
        _Tap._is_nested = True
        try:
            return _Parcel(self._inbox, _pickled(rows), self._number, self.collator(rows))
        finally:
            _Tap._is_nested = False


def _snapshot(value: Any) -> Any:
    """Copy rows deeply enough that a collator's changes do not show. `copy.deepcopy` would visit every token."""
    if type(value) is dict:
        return {name: _snapshot(item) for name, item in value.items()}
    if type(value) is list:
        return value.copy() if value and type(value[0]) is int else [_snapshot(item) for item in value]
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, Mapping | tuple | np.ndarray):
        return copy.deepcopy(value)
    return value


def _pickled(rows: Any) -> bytes | None:
    try:
        return pickle.dumps(rows)
    except Exception:  # A row may hold anything. The batch is then audited without it.
        return None


class _Parcel:
    """What a worker sends. Unpickled in the training process, it is the bare batch, and the inbox has the rows."""

    def __init__(self, inbox: str, rows: bytes | None, collator: int, batch: Any) -> None:
        self._contents = (inbox, rows, collator, batch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, self._contents


def _opened(name: str, rows: bytes | None, collator: int, batch: Any) -> Any:
    inbox = _INBOXES.get(name)
    if inbox is not None:
        inbox.deliver(batch, rows, collator)
    return batch

"""Ways to find a framework's objects, which adapters share."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any


def attributes_of(owner: object, *names: str) -> dict[str, Any]:
    """Return those of these attributes that `owner` has, by name."""
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def callers_variables() -> Iterator[Mapping[str, Any]]:
    """Yield the variables of each function that we were called through, the nearest first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_locals
        frame = frame.f_back


def stream_steps(stream: object) -> Iterator[Any]:
    """Yield the lazy steps that a `datasets` stream is a chain of, the last first."""
    step = getattr(stream, "_ex_iterable", None)
    while step is not None:
        yield step
        step = getattr(step, "ex_iterable", None)

"""Probing a sharded model as it stands: every rank makes the same passes, on the same batch.

Before each collective, and after each pass, the ranks tell each other what they are about to do. If one has
failed or gone another way, all learn it at that meeting and stop together, so none is left waiting.
"""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import CannotProbe, quote, quote_without_data
from ...layout.mark_objects import as_data, from_data
from . import sharding
from .exiting import wait_for_gloo_at_exit

T = TypeVar("T")
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_NOTHING = object()
_OTHER_PASSES = "The ranks did not make the same passes."


class _OutOfStep(BaseException):
    """The ranks have parted ways. This is not an Exception, so that no probe carries on after it."""


@dataclass(frozen=True)
class _Leaving:
    """What a rank sends in place of a value, as it leaves a `leaving_together` block."""

    reason: str = _OTHER_PASSES


class Lockstep(TorchDispatchMode):
    """Makes the ranks meet before each collective."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        #: The rank whose batch all are probing. None while each has its own.
        self.leader: int | None = None
        self.own_attributes: dict[int, set[str]] = {}
        self.gives_gradients = False
        self.heads: dict[nn.Module, nn.Module] = {}
        #: While this is set, the ranks go their own ways, as the stages of a pipeline or the sides of a ring do.
        self.is_paused = False
        self._stopped: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # It runs by itself, and its collectives come back here.
        if getattr(func, "namespace", None) in _COLLECTIVES and "wait" not in func.__name__ and not self.is_paused:
            self.meet(func.__name__)
        return func(*args, **(kwargs or {}))

    def meet(self, point: str, value: Any = _NOTHING, error: BaseException | None = None) -> list[Any]:
        """Return each rank's `value`, once all have come to the same point, all with an error or all without."""
        if self._stopped is not None:
            raise _OutOfStep(self._stopped)
        alike = _are_alike(zlib.crc32(f"{point} {error is None}".encode()))
        if alike and value is _NOTHING:
            return []
        failure = None if error is None else quote(error)
        reports = _gathered((failure, value if alike else None))
        if alike:
            return [sent for _, sent in reports]
        failures = [f"Rank {rank} failed: {failed}" for rank, (failed, _) in enumerate(reports) if failed]
        self._stopped = failures[0] if failures else _OTHER_PASSES
        raise _OutOfStep(self._stopped)


#: One for the process, since a GPU's backward pass runs in other threads.
_active: list[Lockstep] = []


def current() -> Lockstep | None:
    return _active[0] if _active else None


def _are_alike(number: int) -> bool:
    """Return whether every rank passed the same number."""
    wait_for_gloo_at_exit()
    on_the_host = "gloo" in dist.get_backend() or "mpi" in dist.get_backend()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        device = "cpu" if on_the_host else torch.accelerator.current_accelerator()
        ends = torch.tensor([number, -number], device=device)
        dist.all_reduce(ends, dist.ReduceOp.MAX)
        return not ends.sum()


def _gathered(value: Any) -> list[Any]:
    wait_for_gloo_at_exit()
    values: list[Any] = [None] * dist.get_world_size()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        dist.all_gather_object(values, value)
    return values


def from_every_rank(value: Any) -> list[Any]:
    """Return each rank's `value`. Every rank must call this at the same point."""
    step = current()
    if step:
        return step.meet("exchange", value)
    if not sharding.has_ranks():
        return [value]
    values = _gathered(value)
    for sent in values:
        if isinstance(sent, _Leaving):
            raise _OutOfStep(sent.reason)
    return values


@contextmanager
def leaving_together() -> Iterator[None]:
    """Let a rank fail anywhere in a block in which the ranks call `from_every_rank`. Such blocks do not nest.

    The others learn of it at their next exchange, and raise `CannotProbe`. All are then ready for the same exchange.
    """
    if not sharding.has_ranks() or current() is not None:
        yield
        return
    try:
        yield
    except _OutOfStep as error:
        raise CannotProbe(str(error)) from None
    except Exception as error:
        _gathered(_Leaving(f"Rank {dist.get_rank()} failed: {quote_without_data(error)}"))
        raise
    _gathered(_Leaving())


@contextmanager
def in_step(model: nn.Module) -> Iterator[None]:
    """Keep the ranks of a sharded model in lockstep for the block.

    Raises `CannotProbe` on every rank if they part ways. Does nothing for a model that one rank can run.
    """
    if _active:
        yield
        return
    with _sharding_state_kept(model):
        step = current()
        if step is None:
            yield
            return
        try:
            with step, together("the end"):
                yield
        except _OutOfStep as error:
            raise CannotProbe(f"A sharded model needs every rank, so all stopped. {error}") from None


@contextmanager
def running_freely(model: nn.Module) -> Iterator[None]:
    """Let the ranks run the user's whole step for the block, as they do in training, with no meetings of ours."""
    with _sharding_state_kept(model):
        step = current()
        if step is None:
            yield
            return
        try:
            step.is_paused = True
            yield
        finally:
            step.is_paused = False


@contextmanager
def _sharding_state_kept(model: nn.Module) -> Iterator[None]:
    """Leave a sharded model at rest after the block, with the gradients that it had accumulated."""
    if _active or not sharding.is_sharded(model):
        yield
        return
    sharding.start(model)
    step = Lockstep(model)
    step.own_attributes = sharding.own_attributes(model)
    step.gives_gradients = sharding.gives_gradients(model)
    with sharding.gradients_kept(model):
        try:
            _active.append(step)
            yield
        finally:
            _active.clear()
            sharding.rest(model)


@contextmanager
def together(point: str) -> Iterator[None]:
    """Require the block to end alike on every rank, with an error or without."""
    step = current()
    if step is None:
        yield
        return
    try:
        yield
    except _OutOfStep:
        raise
    except BaseException as error:
        step.meet(point, error=error)
        with suppress(Exception):  # After a failed pass the library may raise anything, and would hide that error.
            sharding.rest(step.model)
        raise
    step.meet(point)


@contextmanager
def following(leader: int) -> Iterator[None]:
    """Make every rank probe the batch of the rank `leader`, for the block."""
    step = current()
    assert step is not None
    try:
        step.leader = leader
        yield
    finally:
        step.leader = None


def gives_gradients() -> bool:
    """Return whether parameter gradients can be taken, as things stood before the first pass."""
    step = current()
    return step is None or step.gives_gradients


def is_following() -> bool:
    step = current()
    return step is not None and step.leader is not None


def from_leader(value: T, device: torch.device) -> T:
    """Return the leader's `value`, with what it had on its accelerator on `device`. One's own where none leads."""
    step = current()
    if step is None or step.leader is None:
        return value
    stream = io.BytesIO()
    if dist.get_rank() == step.leader:
        torch.save(as_data(value), stream)
    sent = io.BytesIO(step.meet("the leader's", stream.getvalue())[step.leader])

    def placed(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    return from_data(torch.load(sent, map_location=placed, weights_only=False), own=value)


def require_alike(what: str, value: Any) -> None:
    """Raise `CannotProbe` unless all ranks that follow a leader pass the same value."""
    if is_following() and len(set(from_every_rank(value))) > 1:
        raise CannotProbe(f"The ranks do not agree on {what}.")


def largest_on_any_rank(values: Tensor) -> Tensor:
    """Return the elementwise maximum over the ranks, so that all branch alike. `values` are on the host."""
    if not is_following():
        return values
    return torch.stack([torch.from_numpy(array) for array in from_every_rank(values.numpy())]).amax(0)


def callable_head(head: nn.Module) -> nn.Module:
    """Return the head in a form that runs outside the model's forward. A sharded one is gathered once."""
    step = current()
    if step is None:
        return head
    if head not in step.heads:
        sharding.rest(step.model)
        step.heads[head] = sharding.whole_linear(step.model, head)
    return step.heads[head]

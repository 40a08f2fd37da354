"""Probing a sharded model as it stands: every rank makes the same passes, on the same batch.

Before each collective, and after each pass, the ranks tell each other what they are about to do. If one has
failed or gone another way, all learn it at that meeting and stop together, so none is left waiting.
"""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import CannotProbe, quote
from . import sharding

T = TypeVar("T")
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_NOTHING = object()


class _OutOfStep(BaseException):
    """Not an Exception, so that no probe carries on after it."""


class Lockstep(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        #: The rank whose batch all are probing. None while each has its own.
        self.leader: int | None = None
        self.own_attributes: dict[int, set[str]] = {}
        self.gives_gradients = False
        self.heads: dict[nn.Module, nn.Module] = {}
        self._stopped: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # It runs by itself, and its collectives come back here.
        if getattr(func, "namespace", None) in _COLLECTIVES and "wait" not in func.__name__:
            self.meet(func.__name__)
        return func(*args, **(kwargs or {}))

    def meet(self, point: str, value: Any = _NOTHING, error: BaseException | None = None) -> list[Any]:
        """Each rank's `value`, once all have come to the same point, all with an error or all without."""
        if self._stopped is None:
            alike = _are_alike(zlib.crc32(f"{point} {error is None}".encode()))
            if alike and value is _NOTHING:
                return []
            found = _gathered((None if error is None else quote(error), value if alike else None))
            if alike:
                return [given for _, given in found]
            failures = [f"Rank {rank} failed: {failed}" for rank, (failed, _) in enumerate(found) if failed]
            self._stopped = failures[0] if failures else "The ranks did not make the same passes."
        raise _OutOfStep(self._stopped)


#: One for the process, since a GPU's backward pass runs in other threads.
_active: list[Lockstep] = []


def current() -> Lockstep | None:
    return _active[0] if _active else None


def _are_alike(number: int) -> bool:
    on_the_host = "gloo" in dist.get_backend() or "mpi" in dist.get_backend()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        ends = torch.tensor([number, -number], device="cpu" if on_the_host else torch.accelerator.current_accelerator())
        dist.all_reduce(ends, dist.ReduceOp.MAX)
        return not ends.sum()


def _gathered(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        dist.all_gather_object(values, value)
    return values


def from_every_rank(value: Any) -> list[Any]:
    """Each rank's `value`. Every rank must call this at the same point."""
    step = current()
    if step:
        return step.meet("exchange", value)
    return _gathered(value) if sharding.has_ranks() else [value]


@contextmanager
def in_step(model: nn.Module) -> Iterator[None]:
    """Does nothing for a model that one rank can run. Raises `CannotProbe` on every rank if they part ways."""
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
            with step, together("the end"):
                yield
        except _OutOfStep as error:
            raise CannotProbe(f"A sharded model needs every rank, so all stopped. {error}") from None
        finally:
            _active.clear()
            sharding.rest(model)


@contextmanager
def together(point: str) -> Iterator[None]:
    """A block that must end alike on every rank, with an error or without."""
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
        with suppress(Exception):
            sharding.rest(step.model)
        raise
    step.meet(point)


@contextmanager
def following(leader: int) -> Iterator[None]:
    step = current()
    assert step is not None
    try:
        step.leader = leader
        yield
    finally:
        step.leader = None


def gives_gradients() -> bool:
    """Whether parameter gradients can be taken, as things stood before the first pass."""
    return (step := current()) is None or step.gives_gradients


def is_following() -> bool:
    return (step := current()) is not None and step.leader is not None


def from_leader(value: T, device: torch.device) -> T:
    """The leader's `value`, with what it had on its accelerator on `device`. One's own where none leads."""
    step = current()
    if step is None or step.leader is None:
        return value
    stream = io.BytesIO()
    if dist.get_rank() == step.leader:
        torch.save(value, stream)
    sent = io.BytesIO(step.meet("the leader's", stream.getvalue())[step.leader])

    def placed(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    return torch.load(sent, map_location=placed, weights_only=False)


def require_alike(what: str, value: Any) -> None:
    if is_following() and len(set(from_every_rank(value))) > 1:
        raise CannotProbe(f"The ranks do not agree on {what}.")


def largest_on_any_rank(values: Tensor) -> Tensor:
    """So that all ranks branch on the same numbers. `values` are on the host."""
    if not is_following():
        return values
    return torch.stack([torch.from_numpy(each) for each in from_every_rank(values.numpy())]).amax(0)


def callable_head(head: nn.Module) -> nn.Module:
    """The head, in a form that runs outside the model's forward. A sharded one is gathered once."""
    step = current()
    if step is None:
        return head
    if head not in step.heads:
        sharding.rest(step.model)
        step.heads[head] = sharding.whole_linear(step.model, head)
    return step.heads[head]

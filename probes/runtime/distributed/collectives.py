"""What becomes of the collectives in the user's own code, while one rank probes by itself."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from ...errors import CannotProbe
from ..state import replaced
from .lockstep import current, from_every_rank
from .sharding import has_ranks

_EXCHANGES = re.compile("all_to_all|alltoall_|^i?send|^i?recv|permute_tensor")
#: The methods of a process group, and the function of torch.distributed that calls each.
_CALLERS = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce_coalesced",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather_coalesced",
    "_allgather_base": "all_gather_into_tensor",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "broadcast": "broadcast",
    "gather": "gather",
    "recv": "irecv",
    "recv_anysource": "irecv",
    "reduce": "reduce",
    "reduce_scatter": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "scatter": "scatter",
    "send": "isend",
}


class SplitRow(CannotProbe):
    """The model shares out each row's tokens among the ranks."""

    code = "row-is-split"

    def __init__(self, sign: str) -> None:
        super().__init__(
            f"Each rank holds only a part of the row ({sign}), as under context, sequence or expert parallelism. "
            "Use probes.check_step, which runs your whole step on all ranks."
        )


def by_itself() -> AbstractContextManager[Any]:
    """Let this thread run a loss as often as it likes, without waiting on the other ranks."""
    return _answering(in_model=False) if has_ranks() and current() is None else nullcontext()


def whole_rows_only() -> AbstractContextManager[Any]:
    """Do the same for a forward pass. One that trades hidden states with other ranks raises `SplitRow`."""
    return _answering(in_model=True) if has_ranks() else nullcontext()


@contextmanager
def _answering(*, in_model: bool) -> Iterator[None]:
    with replaced(dist.ProcessGroup, **_methods_past_modes()), _LocalCollectives(in_model=in_model):
        yield


@cache
def _methods_past_modes() -> dict[str, Callable[..., Any]]:
    """Return replacements for the methods whose callers, in older versions of torch, do not ask a function mode."""
    methods = {}
    for method, caller in _CALLERS.items():
        asks = "handle_torch_function" in inspect.unwrap(getattr(dist, caller)).__code__.co_names
        if not asks and hasattr(dist.ProcessGroup, method):
            methods[method] = _asking_modes(getattr(dist.ProcessGroup, method), caller)
    return methods


def _asking_modes(method: Callable[..., Any], caller: str) -> Callable[..., Any]:
    """Wrap the method, so that this thread's function modes see it as a call of the function named `caller`."""

    def ask(group: Any, *args: Any, **kwargs: Any) -> Any:
        def collective(*_: Any, **__: Any) -> Any:
            return method(group, *args, **kwargs)

        if not torch._C._is_torch_function_mode_enabled():
            return collective()
        collective.__name__ = caller
        collective.__module__ = dist.all_reduce.__module__
        shown = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in args]
        operation = getattr(args[-1], "reduceOp", dist.ReduceOp.SUM)
        return handle_torch_function(collective, (), *shown, op=operation, group=group, async_op=True)

    return ask


class _FinishedWork:
    def wait(self, *_: Any) -> bool:
        return True


class _LocalCollectives(TorchFunctionMode):
    """Answers each collective as if every rank held the same batch as this one. In lockstep they all do."""

    def __init__(self, *, in_model: bool) -> None:
        super().__init__()
        self.in_model = in_model

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        module = getattr(func, "__module__", None) or ""
        if "c10d" not in module or "wait" in name or name.startswith("_"):
            return func(*args, **kwargs)
        if _EXCHANGES.search(name):
            raise SplitRow(f"the model calls {name}")
        if self.in_model and name.startswith("all_gather") and _is_part_of_a_row(args):
            raise SplitRow("the model gathers hidden states")
        if current() is not None:
            return func(*args, **kwargs)
        if module != dist.all_reduce.__module__:
            if self.in_model:
                _refuse(name)
            return func(*args, **kwargs)
        _answer(name, args, kwargs)
        return _FinishedWork() if kwargs.get("async_op") else None


def _answer(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Write a collective's result into its arguments, as if every rank had sent the same."""
    if name == "all_reduce":
        if kwargs.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM:
            args[0].data.mul_(dist.get_world_size(kwargs.get("group")))
    elif name == "all_gather":
        for place in args[0]:
            place.data.copy_(args[1].data)
    elif name in ("all_gather_into_tensor", "all_gather_single"):
        args[0].data.view(-1, args[1].numel()).copy_(args[1].data.reshape(1, -1))
    elif name != "broadcast":
        _refuse(name)


def _refuse(name: str) -> NoReturn:
    raise CannotProbe(f"The step calls torch.distributed.{name}, which one rank cannot do alone.")


def _is_part_of_a_row(args: tuple[Any, ...]) -> bool:
    """Return whether the ranks gather parts of a row, and not parts of a layer's width.

    In lockstep all ranks hold the same tokens. Parts of a row are then equal, and parts of a width are not.
    """
    sent = [value for value in args if isinstance(value, Tensor) and value.is_floating_point() and value.ndim >= 3]
    if not sent or current() is None:
        return bool(sent)
    sums = from_every_rank(float(sent[-1].detach().double().abs().sum()))
    return len(sums) > 1 and len(set(sums)) == 1

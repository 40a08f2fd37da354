"""Reference kernels for a model that calls torch's `flex_attention` or `varlen_attn` itself, on a CPU.

A model may hold those functions under any name, or inside `torch.compile`. So each stays the object that it is, and
runs other code for the block.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import reference_attention
from .state import replaced

#: The sets that `stand_ins_used` has handed out.
_listeners: list[set[str]] = []


@contextmanager
def torch_kernels_replaced() -> Iterator[None]:
    """Let both kernels run on a CPU, forward and backward. Compiled functions run as plain Python meanwhile."""
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_rerouted(import_module("torch.nn.attention.flex_attention"), "flex_attention", _flex))
        with suppress(ModuleNotFoundError):  # It came with torch 2.10.
            stack.enter_context(_rerouted(import_module("torch.nn.attention.varlen"), "varlen_attn", _varlen))
        yield


@contextmanager
def stand_ins_used() -> Iterator[set[str]]:
    """Yield a set that collects the names of torch's kernels for which a reference kernel runs in the block."""
    used: set[str] = set()
    _listeners.append(used)
    try:
        yield used
    finally:
        _listeners[:] = [other for other in _listeners if other is not used]


@contextmanager
def _rerouted(module: ModuleType, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Make a function of torch's run `replacement`. One that the user has put in its place is left alone."""
    function = inspect.unwrap(getattr(module, name))
    if getattr(function, "__globals__", None) is not vars(module) or function.__closure__:
        yield
        return
    code = function.__code__
    with replaced(module, _reference_kernel=replacement):
        try:
            function.__code__ = _call_reference_kernel.__code__
            yield
        finally:
            function.__code__ = code


def _call_reference_kernel(*args: Any, **kwargs: Any) -> Any:
    """This code runs with the globals of the function that it is put into."""
    return globals()["_reference_kernel"](*args, **kwargs)


def _flex(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any = None, block_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    _note("flex_attention")
    sizes = (query.shape[-2], key.shape[-2])
    if block_mask is not None and tuple(block_mask.shape[-2:]) != sizes:  # The real kernel refuses this too.
        raise ValueError(f"block_mask was created for {tuple(block_mask.shape[-2:])} queries and keys, not {sizes}.")
    return reference_attention.flex(query, key, value, score_mod, block_mask, *args, **kwargs)


def _varlen(*args: Any, **kwargs: Any) -> Any:
    _note("varlen_attn")
    return reference_attention.torch_varlen(*args, **kwargs)


def _note(kernel: str) -> None:
    for used in _listeners:
        used.add(kernel)

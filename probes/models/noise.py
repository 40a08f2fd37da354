"""Dropout and other random draws: noticing them, and holding them still without changing the model's settings.

A rate that is set to zero may select another kernel or skip a branch, and so hide the fault. Here the model
runs the code that it trains with, and only the numbers that it draws are replaced.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

#: Where in its range a held draw falls. At MIDDLE, dropout keeps everything and added noise is 0. A choice such
#: as `rand() < rate` goes one way at LOW and the other at HIGH, for any rate that is worth setting.
LOW, MIDDLE, HIGH = 2.0**-12, 0.5, 1 - 2.0**-7
#: The arguments by which fused operations take a dropout rate.
_RATES = ("dropout_p", "dropout")


@dataclass
class Noise:
    """What a forward pass draws."""

    drawn: bool = False
    #: Some draw has at most one number a token, so it can switch off a whole layer, row or token.
    chooses: bool = False
    #: It draws from Python's or NumPy's generator, which cannot be held.
    outside_torch: bool = False


def _arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = func._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return defaults | {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs


def _is_random(func: Any) -> bool:
    if not hasattr(func, "_schema"):
        return False
    return torch.Tag.nondeterministic_seeded in func.tags or _rate_argument(func) is not None


def _rate_argument(func: Any) -> str | None:
    if func._schema.name == "aten::native_dropout":
        return "p"
    return next((argument.name for argument in func._schema.arguments if argument.name in _RATES), None)


class _Noticing(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, noise: Noise, tokens: int) -> None:
        super().__init__()
        self.noise, self.tokens = noise, tokens

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not _is_random(func):
            return result
        if rate := _rate_argument(func):
            self.noise.drawn |= bool(_arguments(func, args, kwargs or {})[rate])
        else:
            self.noise.drawn = True
            self.noise.chooses |= isinstance(result, Tensor) and result.numel() <= self.tokens
        return result


@contextmanager
def noticing(noise: Noise, devices: list[torch.device], tokens: int, *, each_operation: bool) -> Iterator[None]:
    """Fill in `noise` from the block. Without `each_operation`, which compiled kernels refuse, by generators alone."""

    def torch_states() -> list[bytes]:
        states = [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in devices)]
        return [state.numpy().tobytes() for state in states]

    def other_states() -> tuple[Any, ...]:
        return random.getstate(), repr(np.random.get_state()[2:]), np.random.get_state()[1].tobytes()  # type: ignore

    inside, outside = torch_states(), other_states()
    with _Noticing(noise, tokens) if each_operation else nullcontext():
        yield
    noise.drawn |= inside != torch_states()
    noise.outside_torch = outside != other_states()


class HeldDraws(TorchDispatchMode):
    """Gives each choice of this thread the value at `level`, and each finer draw its middle.

    Whole numbers and permutations have no middle, and stay as drawn.
    """

    supports_higher_order_operators = True

    def __init__(self, level: float = MIDDLE, tokens: int = 0) -> None:
        super().__init__()
        self.level, self.tokens = level, tokens

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_random(func):
            return func(*args, **kwargs)
        if rate := _rate_argument(func):
            place = [argument.name for argument in func._schema.arguments].index(rate)
            if place < len(args):
                return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return func(*args, **{**kwargs, rate: 0.0})
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            level = self.level if result.numel() <= self.tokens else MIDDLE
            value = _held_value(func._schema.name.removeprefix("aten::"), _arguments(func, args, kwargs), level, result)
            if value is not None:
                result.copy_(torch.as_tensor(value, dtype=torch.float64 if result.is_cpu else None))
        return result


def _held_value(name: str, given: dict[str, Any], level: float, result: Tensor) -> Any:
    if name in ("rand", "rand_like"):
        return level
    if name in ("uniform", "uniform_"):
        return given["from"] + level * (given["to"] - given["from"])
    if name in ("randn", "randn_like", "normal", "normal_", "normal_functional"):
        return given.get("mean", 0.0)
    if name in ("exponential", "exponential_"):
        return 1 / given["lambd"]
    if name == "bernoulli_" and level == MIDDLE and result.is_floating_point():
        return given["p"]  # Dropout divides this by the same number, whatever its rate.
    if name in ("bernoulli", "bernoulli_"):
        return given.get("p", given["self"]) >= level
    return None

"""Dropout and other random draws: noticing them, and freezing them without changing the model's settings.

A rate that is set to zero may select another kernel or skip a branch, and so hide the fault. Here the model
runs the code that it trains with, and only the numbers that it draws are replaced.

Uniform, normal, exponential and Bernoulli draws of torch's can be frozen. Other noise counts towards the rounding
floor, and usually gives `inconclusive`.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

#: Where in its range a frozen draw falls. At MIDDLE, dropout keeps everything and added noise is 0. A choice such
#: as `rand() < rate` goes one way at LOW and the other at HIGH, for any rate that is worth setting.
LOW = 2.0**-12
MIDDLE = 0.5
HIGH = 1 - 2.0**-7
#: In place of a level: real noise, in which every token gets the same draws wherever it is routed.
BY_FEATURE: Final = "by feature"
DrawLevel = float | Literal["by feature"]
#: The arguments by which fused operations take a dropout rate.
_RATES = ("dropout_p", "dropout")


@dataclass
class Noise:
    """What a forward pass draws."""

    drawn: bool = False
    #: Some draw has at most one number per token, so it can switch off a whole layer, row or token.
    chooses: bool = False
    #: It makes choices that cannot be frozen: from Python's or NumPy's generator, or a permutation or a category.
    beyond_reach: bool = False


def _arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return an operation's arguments by name, with their defaults."""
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


class WatchRNG(TorchDispatchMode):
    """Fills in `noise` from each operation. Compiled kernels refuse to run under it."""

    supports_higher_order_operators = True

    def __init__(self, noise: Noise, tokens: int) -> None:
        super().__init__()
        self.noise = noise
        self.tokens = tokens

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not _is_random(func):
            return result
        rate = _rate_argument(func)
        if rate:
            self.noise.drawn |= bool(_arguments(func, args, kwargs or {})[rate])
        else:
            self.noise.drawn = True
            if isinstance(result, Tensor) and result.numel() <= self.tokens:
                self.noise.chooses = True
                frozen = _frozen_value(func, args, kwargs or {}, torch.tensor(LOW), result)
                self.noise.beyond_reach |= frozen is None
        return result


@contextmanager
def watching_generators(noise: Noise, devices: list[torch.device]) -> Iterator[None]:
    """Fill in `noise` from how the block moves the global generators."""

    torch_before = _torch_rng_states(devices)
    others_before = _python_and_numpy_rng_states()
    yield
    noise.drawn |= torch_before != _torch_rng_states(devices)
    noise.beyond_reach |= others_before != _python_and_numpy_rng_states()


def _torch_rng_states(devices: list[torch.device]) -> list[bytes]:
    states = [torch.get_rng_state()]
    states += [torch.get_device_module(device).get_rng_state(device) for device in devices]
    return [state.numpy().tobytes() for state in states]


def _python_and_numpy_rng_states() -> tuple[object, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), repr(numpy_state[2:]), numpy_state[1].tobytes()


class FrozenRNG(TorchDispatchMode):
    """Gives each choice of this thread the value at `level`, and each finer draw its middle.

    Whole numbers, categories and permutations have no middle, and stay as drawn.
    """

    supports_higher_order_operators = True

    def __init__(self, level: DrawLevel = MIDDLE, tokens: int = 0) -> None:
        super().__init__()
        self.level = level
        self.tokens = tokens

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_random(func):
            return func(*args, **kwargs)
        rate = _rate_argument(func)
        if rate:
            place = [argument.name for argument in func._schema.arguments].index(rate)
            if place < len(args):
                return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return func(*args, **{**kwargs, rate: 0.0})
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            value = _frozen_value(func, args, kwargs, self._levels(result), result)
            if value is not None:
                result.copy_(value)
        return result

    def _levels(self, result: Tensor) -> Tensor:
        if self.level == BY_FEATURE:
            return torch.rand(result.shape[-1:], generator=torch.Generator().manual_seed(0)).clamp(LOW, HIGH)
        return torch.tensor(self.level if result.numel() <= self.tokens else MIDDLE)


def _frozen_value(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], level: Tensor, result: Tensor
) -> Tensor | None:
    """Return the value that this share of the operation's draws fall under, where it is known."""
    name = func._schema.name.removeprefix("aten::").removesuffix("_like")
    given = _arguments(func, args, kwargs)
    at_middle = not level.ndim and float(level) == MIDDLE
    level = level.to(result.device)
    if name == "rand":
        return level
    if name in ("uniform", "uniform_"):
        return (given["from"] + given["to"]) / 2 + (level - MIDDLE) * (given["to"] - given["from"])
    if name in ("randn", "normal", "normal_", "normal_functional"):
        return given.get("mean", 0.0) + given.get("std", 1.0) * torch.special.ndtri(level)
    if name in ("exponential", "exponential_"):
        return -(1 - level).log() / given["lambd"]
    if name == "bernoulli_" and at_middle and result.is_floating_point():
        return torch.full_like(result, 0) + given["p"]  # Dropout divides this by the same number, whatever its rate.
    if name in ("bernoulli", "bernoulli_"):
        return level <= given.get("p", given["self"])
    if name == "randint" and not at_middle and not level.ndim:
        low = given.get("low", 0)
        return low + (level * (given["high"] - low)).long()
    return None

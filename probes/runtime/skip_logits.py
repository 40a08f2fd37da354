"""Leaving out the logits, which are most of a pass's memory, where that can hide nothing.

A plain linear head treats each token by itself. So it may return its input instead, as long as the code above
it does nothing but cast and scale. Any other use of that input raises `LogitsNeeded`, and the real head runs.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .distributed.lockstep import callable_head
from .introspect import setting

_READS = {"dtype", "device", "ndim", "dim", "is_floating_point", "is_cuda", "requires_grad", "is_nested", "layout"}
_CASTS = {"to", "float", "half", "bfloat16", "contiguous", "clone"}
_SCALES = {"mul", "mul_", "__mul__", "__rmul__", "__imul__", "div", "div_", "__truediv__", "__itruediv__", "tanh"}


class LogitsNeeded(BaseException):
    """The model uses its logits. This is not an Exception, so that no handler in the model swallows it."""


class Unbuilt(Tensor):
    """The head's input, standing where its logits would be."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        has_one_tensor = args and not any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values()))
        with torch._C.DisableTorchFunctionSubclass():
            if name in _READS:
                return func(*args, **kwargs)
            if name in _CASTS | _SCALES and has_one_tensor:
                return args[0].clone().as_subclass(cls)
        raise LogitsNeeded


def is_plain_linear(head: nn.Module | None) -> bool:
    """Return whether the head is a matrix product and nothing more.

    A weight of its own class may quantise its input.
    """
    if head is None or type(head).forward is not nn.Linear.forward:
        return False
    # Accelerate's offloading wraps the forward, and keeps the one that it found.
    forward = vars(head).get("_old_forward", head.forward)
    tensors = [tensor for tensor in (head.weight, head.bias) if tensor is not None]
    own_code = getattr(forward, "__func__", None) is not nn.Linear.forward
    return not own_code and all(type(tensor) in (nn.Parameter, Tensor) for tensor in tensors)


def skip_head(head: nn.Module, core: Any) -> None:
    """Make the head return its input. Call this inside `preserved`, which undoes it."""

    def unbuilt(hidden: Tensor) -> Tensor:
        vars(core)["_loss_function"] = lambda *_, **__: torch.zeros((), device=hidden.device)
        return hidden.clone().as_subclass(Unbuilt)

    vars(head)["forward"] = unbuilt


def logits(head: nn.Module, config: Any, hidden: Tensor) -> Tensor:
    """Finish what a skipped or fused head would have done, for a few tokens at a time."""
    head = callable_head(head)
    scores = head(hidden.to(head.get_parameter("weight").dtype)).float()
    scores = scores * (setting(config, "logit_scale", "lm_head_multiplier") or 1)
    scores = scores / (setting(config, "logits_scaling") or 1)
    cap = setting(config, "final_logit_softcapping")
    return cap * torch.tanh(scores / cap) if cap else scores

"""Tensors that keep their graph where the loss would drop it, so that its use of them can be read."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_REARRANGES = {"__getitem__", "flatten", "view", "reshape", "squeeze", "to", "float", "contiguous", "clone"}


class Followed(Tensor):
    """The result of a call made without gradients. It keeps its graph until gradients are on again."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_on = torch.is_grad_enabled()
        with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
            result = func(*args, **(kwargs or {}))
            if not was_on and args and type(args[0]) is Tensor and args[0].grad_fn is not None and _writes(func):
                args[0].__class__ = cls
            return result if was_on else tree_map_only(Tensor, followed, result)


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in ("__setitem__", "__iadd__", "__isub__") or (name.endswith("_") and not name.endswith("__"))


def followed(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Followed) if tensor.requires_grad else tensor


class Attached(Tensor):
    """A hidden state that `detach` leaves in the graph, however it was sliced. What is computed from it is plain."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            result = args[0].clone() if name == "detach" else func(*args, **(kwargs or {}))
            return result.as_subclass(cls) if name in _REARRANGES else result

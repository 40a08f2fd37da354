"""Running a half-precision model in float32 without a second copy of its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

HALF = (torch.float16, torch.bfloat16)
_READS = {"__get__", "__set__", "size", "dim", "numel", "stride", "data_ptr", "requires_grad_"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF else value
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF else value
    return value


class InFloat32(TorchFunctionMode):
    """Widens the arguments of each operation as it is called. For forward passes only."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device_type = device.type

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS:
            return func(*args, **kwargs)
        if name in ("half", "bfloat16"):
            return args[0].float()
        kept = int(name in _WRITES or (name.endswith("_") and not name.endswith("__")))
        with torch.autocast(self.device_type, enabled=False):
            return func(*args[:kept], *tree_map(_widen, args[kept:]), **tree_map(_widen, kwargs))

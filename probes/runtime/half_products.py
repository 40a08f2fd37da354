"""Half-precision matrix products, worked out in float32 on a CPU that has no fast way to do them.

Their inputs and outputs keep the half type, and a GPU also sums them in float32. So every fault of the half type stays.
"""

import time
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..measures import Coverage, stand_in
from .precision import HALF

_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_PRODUCTS = {
    _aten.mm.default,
    _aten.mm.out,
    _aten.addmm.default,
    _aten.bmm.default,
    _aten.baddbmm.default,
    _ATTENTION,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}
#: Below this many tokens × parameters, looking at every operation costs more than it saves.
_WORTHWHILE = 2e8
#: A half type that takes this many times as long as float32 is slow.
_SLOW = 2


class HalfProducts(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._replaced: set[torch.dtype] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def if_worthwhile(cls, models: Iterable[nn.Module], tokens: int, *, autocasts: bool) -> "HalfProducts | None":
        parameters = [parameter for model in models for parameter in model.parameters()]
        is_half = autocasts or any(parameter.dtype in HALF for parameter in parameters)
        is_large = tokens * sum(parameter.numel() for parameter in parameters) >= _WORTHWHILE
        is_on_a_cpu = all(parameter.is_cpu for parameter in parameters)
        return cls() if is_half and is_large and is_on_a_cpu and any(map(_is_slow, HALF)) else None

    def coverage(self) -> list[Coverage]:
        """Name what has been replaced."""
        names = sorted(str(dtype).removeprefix("torch.") for dtype in self._replaced)
        used = "float32 matrix products that are rounded to {0}, since this CPU's own {0} ones are slow"
        return [stand_in(f"{name} matrix products", used.format(name)) for name in names]

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or types or not _is_replaceable(args):
            return func(*args, **kwargs)
        dtype = args[0].dtype
        self._replaced.add(dtype)
        if func is _aten.mm.out:
            return kwargs["out"].resize_(len(args[0]), args[1].shape[1]).copy_(args[0].float() @ args[1].float())
        args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        outputs = func(*args, **kwargs)
        if func is _ATTENTION:
            return outputs[0].to(dtype), outputs[1]  # The log-sum-exp is float32 anyway.
        return tree_map_only(Tensor, lambda output: output.to(dtype), outputs)


def _is_replaceable(args: tuple[Any, ...]) -> bool:
    """Return whether the operands have one slow half type. With mixed types the kernel must go on raising."""
    first, *others = (operand for operand in args[:3] if isinstance(operand, Tensor))
    is_alike = all(other.dtype == first.dtype for other in others)
    return first.dtype in HALF and first.is_cpu and is_alike and _is_slow(first.dtype)


@cache
def _is_slow(dtype: torch.dtype) -> bool:
    def seconds(dtype: torch.dtype) -> float:
        matrix = torch.ones(256, 256, dtype=dtype, device="cpu")
        start = time.perf_counter()
        torch.mm(matrix, matrix.T)
        return time.perf_counter() - start

    with torch.autocast("cpu", enabled=False):
        return min(seconds(dtype) for _ in range(5)) > _SLOW * min(seconds(torch.float32) for _ in range(5))

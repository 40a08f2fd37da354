"""A backward pass that skips rows whose gradient is exactly zero.

Half of the examples in a pass get no cotangent. Where nothing leaks, their rows stay zero all the way
down, and multiplying them is half of the work. Rows are tested afresh at every operation, so one that
picks up any gradient at all is computed in full from there on.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
#: Below this many multiplications, finding the zero rows costs more than it saves.
_WORTHWHILE = 1 << 26


def _live(gradient: Tensor, axes: tuple[int, ...]) -> Tensor:
    return ((gradient.amax(axes) != 0) | (gradient.amin(axes) != 0)).nonzero()[:, 0]


class SkipZeroRows(TorchDispatchMode):
    """Runs the same CPU kernels on fewer rows. It hides 0 × NaN, so one pass must run without it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.mm.default and args[0].numel() * args[1].shape[1] >= _WORTHWHILE:
            gradient, weight = args
            live = _live(gradient, (1,))
            if len(live) < 0.8 * len(gradient):
                result = gradient.new_zeros(len(gradient), weight.shape[1])
                return result.index_copy_(0, live, func(gradient.index_select(0, live), weight))
        elif func is _aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
            gradient, query, key, value, output, lse, dropout, causal = args
            mask, tokens = kwargs.get("attn_mask"), query.shape[2]
            live = _live(gradient, (0, 1, 3))
            if not causal and mask is not None and mask.shape[-2] == tokens and 0 < len(live) < 0.8 * tokens:
                gradient, few, output, lse = (x.index_select(2, live) for x in (gradient, query, output, lse))
                kwargs = {**kwargs, "attn_mask": mask.index_select(-2, live)}
                to_query, *others = func(gradient, few, key, value, output, lse, dropout, causal, **kwargs)
                return torch.zeros_like(query).index_copy_(2, live, to_query), *others
        return func(*args, **kwargs)


def worthwhile(output: Tensor) -> bool:
    return output.device.type == "cpu" and output.numel() * output.shape[-1] >= _WORTHWHILE

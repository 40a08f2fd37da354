"""A backward pass on a CPU that leaves out products with an exact zero.

Half of the examples in a pass get no cotangent, and most cells of a packed mask are blocked. Zeros are
looked for afresh in the tensors of every operation, and the same kernels run on the rest. So a row that
picks up any gradient, or a cell that is open at all, is computed in full.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
#: Below this many multiplications, finding the zeros costs more than it saves.
_WORTHWHILE = 1 << 26
_QUERIES = 128
#: A cell this far under the best of its row has a weight of exactly 0, whatever the scores.
_BLOCKED = 1e30


def worthwhile(embeddings: Tensor) -> bool:
    return embeddings.device.type == "cpu" and embeddings.numel() * embeddings.shape[-1] >= _WORTHWHILE


def _nonzero_along(gradient: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return the indices along the one remaining axis at which anything over `axes` is not 0."""
    return ((gradient.amax(axes) != 0) | (gradient.amin(axes) != 0)).nonzero()[:, 0]


class SkipZeros(TorchDispatchMode):
    """Runs matrix products and masked attention only on the rows that have any gradient."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.mm.default and args[0].numel() * args[1].shape[1] >= _WORTHWHILE:
            gradient, weight = args
            live = _nonzero_along(gradient, (1,))
            if len(live) < 0.8 * len(gradient):
                result = gradient.new_zeros(len(gradient), weight.shape[1])
                return result.index_copy_(0, live, func(gradient.index_select(0, live), weight))
        elif func is _aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
            mask = kwargs.get("attn_mask")
            _, query, key, _, output, lse, _, causal = args
            square = mask is not None and mask.shape[-2:] == (query.shape[2], key.shape[2])
            # 0 × NaN is NaN, and training would meet it, so a pass that holds any is run whole.
            if square and not causal and (output.sum() + lse.sum()).isfinite():
                return _attention_backward(func, args, kwargs)
        return func(*args, **kwargs)


def _attention_backward(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    """Run the kernel for a few queries at a time, over only the keys that their mask leaves open."""
    gradient, query, key, value, output, lse, *rest = args
    totals = [torch.zeros_like(tensor) for tensor in (query, key, value)]
    live = _nonzero_along(gradient, (0, 1, 3))
    if not len(live):
        return tuple(totals)
    for queries in live.split(_QUERIES):
        mask = kwargs["attn_mask"].index_select(-2, queries)
        below_best = (mask - mask.amax(-1, keepdim=True)).flatten(0, -2).amax(0)
        keys = (~(below_best < -_BLOCKED)).nonzero()[:, 0]  # NaN counts as open.
        parts = kernel(
            gradient.index_select(2, queries),
            query.index_select(2, queries),
            key.index_select(2, keys),
            value.index_select(2, keys),
            output.index_select(2, queries),
            lse.index_select(2, queries),
            *rest,
            **{**kwargs, "attn_mask": mask.index_select(-1, keys)},
        )
        for total, places, part in zip(totals, (queries, keys, keys), parts, strict=True):
            total.index_add_(2, places, part)
    return tuple(totals)

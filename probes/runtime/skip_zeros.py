"""Passes on a CPU that leave out products with an exact zero.

Half of the examples in a backward pass get no cotangent, and most cells of a packed mask are blocked. Zeros are
looked for in the tensors of every operation, and the same kernels run on the rest. So a row that picks up any
gradient, or a cell that is open at all, is computed in full.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

_aten = torch.ops.aten
#: Below this many multiplications, finding the zeros costs more than it saves.
_WORTHWHILE = 1 << 26
#: What attention costs for each cell of its mask, in multiplications, in even the smallest model.
_A_CELL = 64
_QUERIES = 128
#: A cell this far under the best of its row has a weight of exactly 0, whatever the scores.
_BLOCKED = 1e30
#: By a mask's storage: which view of it was read, and the keys that each block of queries may see.
_OPEN_KEYS = WeakIdKeyDictionary()


def worthwhile(embeddings: Tensor) -> bool:
    products = embeddings.numel() * embeddings.shape[-1]
    return embeddings.device.type == "cpu" and (products >= _WORTHWHILE or _is_long(embeddings.shape[1]))


def skipping_blocked_cells(device: torch.device, width: int) -> AbstractContextManager[Any]:
    """Make masked attention over rows of this width cost only what its open cells do."""
    return SkipZeros(in_products=False) if device.type == "cpu" and _is_long(width) else nullcontext()


def _is_long(width: int) -> bool:
    return _A_CELL * width**2 > _WORTHWHILE


def _nonzero_along(gradient: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return the indices along the one remaining axis at which anything over `axes` is not 0."""
    return ((gradient.amax(axes) != 0) | (gradient.amin(axes) != 0)).nonzero()[:, 0]


class SkipZeros(TorchDispatchMode):
    """Runs masked attention only on its open cells, and matrix products only on the rows that hold anything."""

    supports_higher_order_operators = True

    def __init__(self, *, in_products: bool = True) -> None:
        super().__init__()
        self._in_products = in_products

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types:
            return func(*args, **kwargs)
        if func is _aten.mm.default and self._in_products and args[0].numel() * args[1].shape[1] >= _WORTHWHILE:
            gradient, weight = args
            live = _nonzero_along(gradient, (1,))
            if len(live) < 0.8 * len(gradient):
                result = gradient.new_zeros(len(gradient), weight.shape[1])
                return result.index_copy_(0, live, func(gradient.index_select(0, live), weight))
        elif func is _aten._scaled_dot_product_flash_attention_for_cpu.default:
            query, key, value, *options = args
            if not any(options) and _can_skip(query, key, kwargs, (query, key, value)):
                return _attention(func, args, kwargs)
        elif func is _aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
            _, query, key, _, output, lse, _, causal = args
            if not causal and _can_skip(query, key, kwargs, (output, lse)):
                return _attention_backward(func, args, kwargs)
            if kwargs.get("attn_mask") is None and _is_long(query.shape[2]) and _are_finite(output, lse):
                return _unmasked_backward(func, args, kwargs)
        return func(*args, **kwargs)


def _can_skip(query: Tensor, key: Tensor, kwargs: dict[str, Any], values: tuple[Tensor, ...]) -> bool:
    mask = kwargs.get("attn_mask")
    return mask is not None and mask.shape[-2:] == (query.shape[2], key.shape[2]) and _are_finite(*values)


def _are_finite(*tensors: Tensor) -> bool:
    """0 × NaN is NaN, and training would meet it, so attention over any such value is run whole."""
    return all(bool(tensor.sum().isfinite()) for tensor in tensors)


def _open_keys(mask: Tensor) -> list[Tensor]:
    """Return, for each block of queries, the keys that any of them may see."""
    version = 0 if mask.is_inference() else mask._version
    view = (mask.storage_offset(), mask.shape, mask.stride(), version, _QUERIES)
    known_view, blocks = _OPEN_KEYS.get(mask.untyped_storage(), (None, []))
    if known_view != view:
        blocks = []
        for number, cells in enumerate(mask.split(_QUERIES, -2)):
            own = cells.diagonal(number * _QUERIES, -2, -1)
            # A query's own cell is most often its best, and is far cheaper to read.
            is_open = own.shape[-1] == cells.shape[-2] and own.min() > -_BLOCKED
            least_best = own.min() if is_open else cells.amax(-1).min()
            is_closed = cells.flatten(0, -2).amax(0) < least_best - _BLOCKED  # NaN counts as open.
            blocks.append((~is_closed).nonzero()[:, 0])
        _OPEN_KEYS[mask.untyped_storage()] = (view, blocks)
    return blocks


def _at(tensor: Tensor, axis: int, places: Tensor) -> Tensor:
    """Return these rising places along an axis. Where they have no gap, nothing is copied."""
    first = int(places[0])
    if int(places[-1]) - first + 1 == len(places):
        return tensor.narrow(axis, first, len(places))
    return tensor.index_select(axis, places)


def _attention(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    """Run the kernel for a block of queries at a time, over only the keys that their mask leaves open."""
    query, key, value, *options = args
    mask = kwargs["attn_mask"]
    totals: list[Tensor] = []
    for start, keys in zip(range(0, query.shape[2], _QUERIES), _open_keys(mask), strict=True):
        queries = slice(start, start + _QUERIES)
        own_mask = {"attn_mask": _at(mask[..., queries, :], -1, keys)}
        parts = kernel(query[:, :, queries], _at(key, 2, keys), _at(value, 2, keys), *options, **kwargs | own_mask)
        totals = totals or [_in_the_order_of(part, query.shape[2]) for part in parts]
        for total, part in zip(totals, parts, strict=True):
            total[:, :, queries] = part
    return tuple(totals)


def _in_the_order_of(part: Tensor, tokens: int) -> Tensor:
    """Return room for all the tokens, laid out in memory as the kernel lays out this part."""
    shape = (*part.shape[:2], tokens, *part.shape[3:])
    return torch.empty_permuted(shape, part.dim_order(), dtype=part.dtype)


def _attention_backward(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    """Do the same in the backward pass, and only for the queries that have any gradient."""
    gradient, query, key, value, output, lse, *options = args
    mask = kwargs["attn_mask"]
    totals = [torch.zeros_like(tensor) for tensor in (query, key, value)]
    live = _nonzero_along(gradient, (0, 1, 3))
    blocks, counts = (live // _QUERIES).unique(return_counts=True)
    open_keys = _open_keys(mask)
    for block, queries in zip(blocks.tolist(), live.split(counts.tolist()), strict=True):
        keys = open_keys[block]
        in_block = mask[..., block * _QUERIES : (block + 1) * _QUERIES, :]
        parts = kernel(
            gradient.index_select(2, queries),
            query.index_select(2, queries),
            _at(key, 2, keys),
            _at(value, 2, keys),
            output.index_select(2, queries),
            lse.index_select(2, queries),
            *options,
            **kwargs | {"attn_mask": _at(in_block, -1, keys).index_select(-2, queries % _QUERIES)},
        )
        for total, places, part in zip(totals, (queries, keys, keys), parts, strict=True):
            total.index_add_(2, places, part)
    return tuple(totals)


def _unmasked_backward(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    """Run the backward pass row by row, each as far as its last query that has any gradient."""
    gradient, query, key, value, output, lse, dropout, causal = args
    totals = [torch.zeros_like(tensor) for tensor in (query, key, value)]
    for row in _nonzero_along(gradient, (1, 2, 3)).tolist():
        stop = int(_nonzero_along(gradient[row], (0, 2))[-1]) + 1
        queries = (slice(row, row + 1), slice(None), slice(stop))
        keys = queries if causal else queries[:1]
        inputs = (gradient[queries], query[queries], key[keys], value[keys], output[queries], lse[queries])
        parts = kernel(*inputs, dropout, causal, **kwargs)
        for total, places, part in zip(totals, (queries, keys, keys), parts, strict=True):
            total[places] = part
    return tuple(totals)

"""Watching a forward pass for attention: each sdpa call, and each softmax over tokens by tokens."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..layout.layout import Layout
from ..layout.masks import BLOCKED, query_slices
from ..layout.ports import readings
from ..runtime.call import Call

_SDPA = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
#: The most cells of a softmax that are recomputed at once.
_CELLS = 1 << 21


@dataclass
class AttentionCall:
    module: nn.Module
    #: For each row of the call, its tokens as indices into the flattened batch.
    tokens: Tensor
    #: The softmax as [rows, heads, query, key] where the model built it; else the arguments of sdpa.
    output: Tensor
    arguments: dict[str, Any] | None = None
    #: How far the recomputed softmax times V is from the real output, once `weights` has been read.
    error: float = 0.0

    @property
    def mask(self) -> Tensor | None:
        return (self.arguments or {}).get("attn_mask")

    @property
    def is_causal(self) -> bool:
        """Whether the kernel itself keeps each token from later ones."""
        return bool((self.arguments or {}).get("is_causal"))

    def open_cells(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield a few queries at a time, with [rows, query, key] Booleans of what any head may see, on the device."""
        rows, size = self.tokens.shape
        values = self.output if self.arguments is None else self.mask
        values = torch.ones(1, dtype=torch.bool, device=self.output.device) if values is None else values
        values = values.reshape((1,) * (4 - values.ndim) + values.shape).expand(rows, -1, size, size)
        for queries in query_slices(values.shape):
            part = values[:, :, queries]
            if part.dtype != torch.bool:
                part = part > (0 if self.arguments is None else BLOCKED)
            cells = part.any(1)
            yield queries, cells.tril(queries.start) if self.is_causal else cells

    def weights(self) -> Iterator[tuple[int, slice, slice, Tensor]]:
        """Yield (row, queries, keys, [heads, query, key]) in slices, so that a whole layer is never held.

        Keys outside the slice are blocked outright, and have a weight of exactly 0.
        """
        rows, heads, size = self.output.shape[:3]
        step = max(1, min(256, _CELLS // (heads * size)))
        for row in range(rows):
            for start in range(0, size, step):
                queries = slice(start, min(start + step, size))
                if self.arguments is None:
                    keys = slice(0, size)
                    weights = self.output[row, :, queries].float().nan_to_num(0)
                else:
                    keys, weights = self._softmax(self.arguments, row, queries)
                yield row, queries, keys, weights.cpu()

    def _softmax(self, given: dict[str, Any], row: int, queries: slice) -> tuple[slice, Tensor]:
        size = self.output.shape[2]
        device = self.output.device
        mask = given.get("attn_mask")
        if mask is None:
            columns = torch.arange(size, device=device)
            mask = ((columns <= columns[queries, None]) | (not given.get("is_causal")))[None]
        else:
            mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
            mask = mask.expand(len(self.output), -1, size, size)[row, :, queries]
        usable = mask if mask.dtype == torch.bool else ~(mask - mask.amax(-1, keepdim=True) < -1e30)
        used = usable.flatten(0, 1).any(0).nonzero()[:, 0].tolist() or [0]
        keys = slice(used[0], used[-1] + 1)
        query = given["query"][row, :, queries].float() * (given.get("scale") or given["query"].shape[-1] ** -0.5)
        key, value = (given[name][row, :, keys].float() for name in ("key", "value"))
        key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
        scores = query @ key.mT
        mask = mask[..., keys]
        scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores.add_(mask)
        weights = scores.softmax(-1).nan_to_num_(0)
        real = self.output[row, :, queries].float()
        self.error = max(self.error, float(((weights @ value - real).norm() / real.norm()).nan_to_num(0)))
        return keys, weights


class WatchAttention(TorchFunctionMode):
    """Calls `on_attention` for each attention call of a forward pass, and changes none of them."""

    def __init__(self, call: Call, on_attention: Callable[[AttentionCall], None]) -> None:
        super().__init__()
        self.call = call
        self.on_attention = on_attention
        self.stack: list[nn.Module] = [call.model]
        #: Modules that made a softmax or an attention call which could not be matched with the tokens.
        self.unread: set[nn.Module] = set()

    def __enter__(self) -> "WatchAttention":
        """Enter it through `Runner.raw_pass`, which takes the hooks off."""

        def leave(*_: Any) -> None:
            self.stack.pop()

        for module in self.call.model.modules():
            if not isinstance(module, nn.Softmax):
                module.register_forward_pre_hook(lambda entered, _: self.stack.append(entered))
                module.register_forward_hook(leave)
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if re.search("softmax|logsumexp|attention|attn", name) and self.stack[-1] not in self.call.aux_modules:
            attention = self._read(name, result, dict(zip(_SDPA, args, strict=False)) | (kwargs or {}))
            if attention is None:
                self.unread.add(self.stack[-1])
            else:
                with torch.no_grad(), torch.autocast(attention.output.device.type, enabled=False):
                    self.on_attention(attention)
        return result

    def _read(self, name: str, result: Any, arguments: dict[str, Any]) -> AttentionCall | None:
        layout = self.call.layout
        if name == "scaled_dot_product_attention" and result.ndim == 4:
            output = result.detach()
            given = arguments
            if arguments["key"].shape[2] != result.shape[2]:
                return None
        # One key more than there are queries is a learned sink.
        elif name == "softmax" and result.ndim in (3, 4) and result.shape[-1] - result.shape[-2] in (0, 1):
            output = result.detach()[..., : result.shape[-2]]
            given = None
            if result.ndim == 3:
                output = output.unflatten(0, (1 if len(output) % layout.shape[0] else layout.shape[0], -1))
        else:
            return None
        shape = (output.shape[0], output.shape[2])
        for port in readings(shape, layout):
            if port.by_token and port.axes in ((0, 1), (1,)) and port.width(shape) == 1:
                return AttentionCall(self.stack[-1], port.tokens(layout).view(shape), output, given)
        return None


class FutureCells:
    """Finds queries whose mask is open to a later token of their own example.

    A cut rarely meets a single such cell by chance, so one is aimed at these.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.queries = torch.zeros(layout.shape, dtype=torch.bool)
        self._last_mask: Tensor | None = None

    def __call__(self, call: AttentionCall) -> None:
        if not call.is_causal and (call.mask is None or call.mask is not self._last_mask):
            self._last_mask = call.mask
            self.add(call.open_cells(), call.tokens)

    def add(self, open_cells: Iterator[tuple[slice, Tensor]], tokens: Tensor) -> None:
        layout = self.layout
        sees_ahead = []
        for queries, cells in open_cells:
            readers = tokens[:, queries]
            own = layout.may_read(readers, tokens, causal=False, device=cells.device)
            past = layout.may_read(readers, tokens, causal=True, device=cells.device)
            sees_ahead.append((cells & own & ~past).any(-1))
        self.queries.view(-1)[layout.last_visible(tokens)[torch.cat(sees_ahead, 1).cpu()]] = True
        self.queries &= self.layout.real

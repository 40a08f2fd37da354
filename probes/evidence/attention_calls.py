"""Watching a forward pass for attention: each sdpa call, and each softmax over tokens by tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..models.subject import Subject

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

    def open_cells(self) -> Tensor | None:
        """[rows, query, key] Booleans of what any head may see. None if the kernel itself is causal."""
        if self.arguments is None:
            return self.output.amax(1) > 0
        mask, size = self.arguments.get("attn_mask"), self.tokens.shape[1]
        if self.arguments.get("is_causal"):
            return None
        if mask is None:
            return torch.ones(1, size, size, dtype=torch.bool)
        mask = mask if mask.dtype == torch.bool else mask > -1e3
        mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        return mask[:, 0] if mask.shape[1] == 1 else mask.any(1)

    def weights(self) -> Iterator[tuple[int, slice, slice, Tensor]]:
        """(row, queries, keys, [heads, query, key]) in slices, so that a whole layer is never held.

        Keys outside the slice are blocked outright, and have a weight of exactly 0.
        """
        rows, heads, size = self.output.shape[:3]
        step = max(1, min(256, _CELLS // (heads * size)))
        for row in range(rows):
            for start in range(0, size, step):
                queries = slice(start, min(start + step, size))
                if self.arguments is None:
                    keys, found = slice(0, size), self.output[row, :, queries].float().nan_to_num(0)
                else:
                    keys, found = self._softmax(self.arguments, row, queries)
                yield row, queries, keys, found.cpu()

    def _softmax(self, given: dict[str, Any], row: int, queries: slice) -> tuple[slice, Tensor]:
        size, device = self.output.shape[2], self.output.device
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
        scores, mask = query @ key.mT, mask[..., keys]
        scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores.add_(mask)
        weights, real = scores.softmax(-1).nan_to_num_(0), self.output[row, :, queries].float()
        self.error = max(self.error, float(((weights @ value - real).norm() / real.norm()).nan_to_num(0)))
        return keys, weights


class WatchAttention(TorchFunctionMode):
    """Calls `seen` for each attention call of a forward pass, and changes none of them."""

    def __init__(self, subject: Subject, seen: Callable[[AttentionCall], None]) -> None:
        super().__init__()
        self.subject, self.seen = subject, seen
        self.stack: list[nn.Module] = [subject.model]

    def __enter__(self) -> "WatchAttention":
        def leave(*_: Any) -> None:
            self.stack.pop()

        self.handles = []
        for module in self.subject.model.modules():
            if module._modules:
                self.handles.append(module.register_forward_pre_hook(lambda m, _: self.stack.append(m)))
                self.handles.append(module.register_forward_hook(leave))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        for handle in self.handles:
            handle.remove()
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "scaled_dot_product_attention" and result.ndim == 4:
            arguments = dict(zip(_SDPA, args, strict=False)) | (kwargs or {})
            if arguments["key"].shape[2] == result.shape[2]:
                self._report(result, arguments)
        elif name == "softmax" and result.ndim in (3, 4):
            rows, size = self.subject.layout.shape[0], result.shape[-2]
            # One key more than there are queries is a learned sink.
            if result.shape[-1] - size in (0, 1) and (result.ndim == 4 or len(result) % rows == 0):
                weights = result.detach()[..., :size]
                self._report(weights if result.ndim == 4 else weights.unflatten(0, (rows, -1)), None)
        return result

    def _report(self, output: Tensor, arguments: dict[str, Any] | None) -> None:
        layout, shape = self.subject.layout, (output.shape[0], output.shape[2])
        tokens, mask = torch.arange(layout.owner.numel()), self.subject.batch.get("attention_mask")
        if shape not in (layout.shape, (1, len(tokens))):
            if not isinstance(mask, Tensor) or mask.shape != layout.shape or shape != (1, int(mask.bool().sum())):
                return
            tokens = tokens[mask.bool().flatten().cpu()]  # Flash attention drops the padding.
        with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
            self.seen(AttentionCall(self.stack[-1], tokens.view(shape), output.detach(), arguments))


class FutureCells:
    """Finds queries whose mask is open to a later token of their own example.

    One random cut rarely meets a single such cell, so the gradient probe is pointed at these.
    """

    def __init__(self, subject: Subject) -> None:
        self.layout = subject.layout
        self.queries = torch.zeros(self.layout.shape, dtype=torch.bool)
        # torch's own attention module makes its call where no watcher sees it.
        self.modules: set[nn.Module] = {m for m in subject.names if isinstance(m, nn.MultiheadAttention)}
        self.causal, self.last_mask = subject.causal, None

    def __call__(self, call: AttentionCall) -> None:
        self.modules.add(call.module)
        mask = (call.arguments or {}).get("attn_mask")
        if not self.causal or (mask is not None and mask is self.last_mask):
            return
        self.last_mask, cells = mask, call.open_cells()
        if cells is not None:
            self.add(cells, call.tokens)

    def add(self, cells: Tensor, tokens: Tensor) -> None:
        owner = self.layout.owner.flatten()[tokens].to(cells.device)
        ahead = (owner[:, :, None] == owner[:, None, :]).triu_(1).logical_and_(cells).any(-1)
        self.queries.view(-1)[tokens[ahead.cpu()]] = True
        self.queries &= self.layout.real

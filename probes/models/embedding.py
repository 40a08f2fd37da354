"""Reaching the token embeddings during a pass: to collect their gradient, nudge them, or feed them other ids."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..packing.layout import Layout
from ..packing.ports import Port, ids_port
from .sharding import is_dtensor, whole


@dataclass
class EmbeddingTap:
    """What one pass does at the embedding."""

    tokens: Tensor
    layout: Layout
    #: Whether to add `leaf`.
    differentiable: bool = False
    #: Numbers a draw that moves each value by `step` of itself; 0 for none.
    nudge: int = 0
    step: float = 0.0
    #: Ids to embed in place of `tokens`, which the rest of the model still gets.
    embeds: Tensor | None = None
    #: [rows, tokens, width] zeros that collect the embeddings' gradient. None if they were never reached.
    leaf: Tensor | None = None

    def attach(self, embedding: nn.Module) -> list[RemovableHandle]:
        # A vocabulary that is split over ranks has hooks of its own, outside which tensors are whole.
        is_split = any(map(is_dtensor, embedding.parameters()))
        handles = [embedding.register_forward_hook(self._after, with_kwargs=True, prepend=not is_split)]
        if self.embeds is not None:
            handles.append(embedding.register_forward_pre_hook(self._feed, with_kwargs=True, prepend=is_split))
        return handles

    def given(self, vectors: Tensor) -> Tensor:
        """The same for a batch that holds embeddings in place of ids."""
        return self._changed(vectors, Port("", "token", (0, 1)))

    def _feed(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        ids = _first_tensor(args, kwargs)
        port = None if ids is None else ids_port(ids, self.tokens, self.layout)
        if ids is None or port is None or self.embeds is None:
            return None
        index, fed = port.tokens(self.layout).to(ids.device), ids.clone()
        entries = port.view(fed)
        entries[index >= 0] = self.embeds.to(ids).flatten()[index[index >= 0]].view_as(entries[index >= 0])
        return tuple(fed if v is ids else v for v in args), {k: fed if v is ids else v for k, v in kwargs.items()}

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor):
            return None
        ids, port = _first_tensor(args, kwargs), None
        if self.differentiable and ids is not None:
            port = ids_port(ids, self.tokens, self.layout)
            if port is None and ids.shape == self.tokens.shape and self.leaf is None:
                port = Port("", "token", (0, 1))  # The model replaced some ids, as it does with placeholders.
        return self._changed(output, port)

    def _changed(self, vectors: Tensor, port: Port | None) -> Tensor:
        if self.nudge:
            vectors = nudged(vectors, self.nudge, self.step)
        if port is None or not self.differentiable or not port.fits(vectors.shape, self.layout):
            return vectors
        if self.leaf is None:
            self.leaf = vectors.new_zeros(*self.layout.shape, port.width(vectors.shape)).requires_grad_()
        added = self.leaf
        if not port.is_plain:
            index = port.tokens(self.layout).to(vectors.device)
            added = self.leaf.flatten(0, 1)[index] * (index >= 0)[..., None]
        added = added.reshape(port.view(vectors).shape)
        return vectors + added.movedim(tuple(range(len(port.axes))), port.axes)


def nudged(values: Tensor, draw: int, step: float) -> Tensor:
    """Each value moved up or down by `step` of itself. The signs are drawn on the values' own device."""
    generator = torch.Generator(values.device).manual_seed(draw)
    signs = torch.randint(2, values.shape, generator=generator, device=values.device, dtype=torch.int8)
    return values + values * (2 * signs - 1).to(values.dtype) * step


def _first_tensor(args: Any, kwargs: Any) -> Tensor | None:
    return next((whole(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)

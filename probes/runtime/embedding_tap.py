"""Reaching the token embeddings during a pass: to collect their gradient, nudge them, or feed them other ids."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..layout.layout import Layout
from ..layout.ports import Port, ids_port
from ..layout.sub_batch import running_sub_batch
from .distributed.sharding import is_dtensor, whole

_PLAIN = Port("", "token", (0, 1))


@dataclass(frozen=True)
class _Place:
    """Where the entries of one call of the embedding are in the batch."""

    port: Port
    layout: Layout
    #: Where `layout` is that of a piece of the batch, its tokens.
    piece: Tensor | None = None

    @property
    def tokens(self) -> Tensor:
        """For each entry, an index into the flattened batch, or -1."""
        index = self.port.tokens(self.layout)
        return index if self.piece is None else torch.where(index >= 0, self.piece.cpu().flatten()[index], -1)


@dataclass
class EmbeddingTap:
    """What one pass does at the embedding."""

    tokens: Tensor
    layout: Layout
    #: Whether to add `leaf`.
    differentiable: bool = False
    #: Numbers a draw that moves each value by `step` of itself; 0 for none.
    perturbation: int = 0
    step: float = 0.0
    #: Ids to embed in place of `tokens`, which the rest of the model still gets.
    embeds: Tensor | None = None
    #: Set where an encoder uses the same table before the decoder does.
    skips_first: bool = False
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
        return self._changed(vectors, _Place(_PLAIN, self.layout))

    def _feed(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        ids = first_tensor(args, kwargs)
        place = None if ids is None else self._place(ids)
        if ids is None or place is None or self.embeds is None:
            return None
        index = place.tokens.to(ids.device)
        fed = ids.clone()
        entries = place.port.view(fed)
        entries[index >= 0] = self.embeds.to(ids).flatten()[index[index >= 0]].view_as(entries[index >= 0])
        return tuple(fed if v is ids else v for v in args), {k: fed if v is ids else v for k, v in kwargs.items()}

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor):
            return None
        if self.skips_first:
            self.skips_first = False
            return None
        ids = first_tensor(args, kwargs)
        place = None
        if self.differentiable and ids is not None:
            place = self._place(ids)
            if place is None and ids.shape == self.tokens.shape and self.leaf is None:
                place = _Place(_PLAIN, self.layout)  # The model replaced some ids, as it does with placeholders.
        return self._changed(output, place)

    def _place(self, ids: Tensor) -> _Place | None:
        """A repair says which examples it is running. That is believed only if their ids are the ones embedded."""
        tokens = self.tokens
        layout = self.layout
        piece = running_sub_batch.get()
        index = piece.tokens if piece is not None and piece.whole == layout.shape else None
        if index is not None:
            tokens = tokens.flatten()[index.to(tokens.device)]
            layout = Layout(torch.arange(len(index))[:, None].expand(index.shape))
        port = ids_port(ids, tokens, layout)
        return None if port is None else _Place(port, layout, index)

    def _changed(self, vectors: Tensor, place: _Place | None) -> Tensor:
        if self.perturbation:
            vectors = perturbed(vectors, self.perturbation, self.step)
        if place is None or not self.differentiable or not place.port.fits(vectors.shape, place.layout):
            return vectors
        port = place.port
        if self.leaf is None:
            self.leaf = vectors.new_zeros(*self.layout.shape, port.width(vectors.shape)).requires_grad_()
        added = self.leaf
        if not port.is_plain or place.piece is not None:
            index = place.tokens.to(vectors.device)
            added = self.leaf.flatten(0, 1)[index] * (index >= 0)[..., None]
        added = added.reshape(port.view(vectors).shape)
        return vectors + added.movedim(tuple(range(len(port.axes))), port.axes)


def perturbed(values: Tensor, draw: int, step: float) -> Tensor:
    """Each value moved up or down by `step` of itself. The signs are drawn on the values' own device."""
    generator = torch.Generator(values.device).manual_seed(draw)
    signs = torch.randint(2, values.shape, generator=generator, device=values.device, dtype=torch.int8)
    return values + values * (2 * signs - 1).to(values.dtype) * step


def first_tensor(args: Any, kwargs: Any) -> Tensor | None:
    return next((whole(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)

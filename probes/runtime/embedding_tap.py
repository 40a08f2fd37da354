"""Reaching the token embeddings during a pass: to collect their gradient, perturb them, or feed them other ids."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..layout.layout import Layout
from ..layout.ports import Port, ids_port
from ..layout.sub_batch import running_sub_batch
from .distributed.sharding import is_dtensor, replicated_beside, whole

_PLAIN = Port("", "token", (0, 1))


@dataclass(frozen=True)
class _EmbeddingCall:
    """Where the entries of one call of the embedding are in the batch."""

    port: Port
    layout: Layout
    #: Where `layout` is that of a sub-batch, its tokens in the whole batch.
    sub_batch: Tensor | None = None

    @property
    def tokens(self) -> Tensor:
        """For each entry, an index into the flattened batch, or -1."""
        index = self.port.tokens(self.layout)
        if self.sub_batch is None:
            return index
        return torch.where(index >= 0, self.sub_batch.cpu().flatten()[index], -1)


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
        """Hook the embedding module, and return the hooks' handles."""
        # A vocabulary that is split over ranks has hooks of its own, outside which tensors are whole.
        is_split = any(map(is_dtensor, embedding.parameters()))
        handles = [embedding.register_forward_hook(self._after, with_kwargs=True, prepend=not is_split)]
        if self.embeds is not None:
            handles.append(embedding.register_forward_pre_hook(self._feed, with_kwargs=True, prepend=is_split))
        return handles

    def given(self, vectors: Tensor) -> Tensor:
        """Do what the hooks would, for a batch that holds embeddings in place of ids."""
        return self._changed(vectors, _EmbeddingCall(_PLAIN, self.layout))

    def _feed(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Give the embedding `embeds` in place of the batch's tokens."""
        ids = first_tensor(args, kwargs)
        if ids is None or self.embeds is None:
            return None
        located = self._locate(ids)
        if located is None:
            return None
        index = located.tokens.to(ids.device)
        has_token = index >= 0
        new_ids = ids.clone()
        entries = located.port.view(new_ids)
        entries[has_token] = self.embeds.to(ids).flatten()[index[has_token]].view_as(entries[has_token])
        new_args = tuple(new_ids if value is ids else value for value in args)
        new_kwargs = {name: new_ids if value is ids else value for name, value in kwargs.items()}
        return new_args, new_kwargs

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor):
            return None
        if self.skips_first:
            self.skips_first = False
            return None
        ids = first_tensor(args, kwargs)
        located = None
        if self.differentiable and ids is not None:
            located = self._locate(ids)
            if located is None and ids.shape == self.tokens.shape and self.leaf is None:
                # The model replaced some ids, as it does with placeholders.
                located = _EmbeddingCall(_PLAIN, self.layout)
        return self._changed(output, located)

    def _locate(self, ids: Tensor) -> _EmbeddingCall | None:
        """Find the batch's tokens among these ids. None if they are not there.

        A repair says which examples it is running. That is believed only if their ids are the ones embedded.
        """
        tokens = self.tokens
        layout = self.layout
        sub_batch = running_sub_batch.get()
        index = None
        if sub_batch is not None and sub_batch.whole == layout.shape:
            index = sub_batch.tokens
            tokens = tokens.flatten()[index.to(tokens.device)]
            layout = Layout(torch.arange(len(index))[:, None].expand(index.shape))
        elif ids is tokens:
            return _EmbeddingCall(_PLAIN, layout)
        port = ids_port(ids, tokens, layout)
        return None if port is None else _EmbeddingCall(port, layout, index)

    def _changed(self, vectors: Tensor, located: _EmbeddingCall | None) -> Tensor:
        """Return the embeddings, perturbed and with `leaf` added, as far as this pass asks for those."""
        if self.perturbation:
            vectors = perturbed(vectors, self.perturbation, self.step)
        if located is None or not self.differentiable or not located.port.fits(vectors.shape, located.layout):
            return vectors
        port = located.port
        if self.leaf is None:
            self.leaf = vectors.new_zeros(*self.layout.shape, port.width(vectors.shape)).requires_grad_()
        added = self.leaf
        if not port.is_plain or located.sub_batch is not None:
            index = located.tokens.to(vectors.device)
            added = self.leaf.flatten(0, 1)[index] * (index >= 0)[..., None]
        added = added.reshape(port.view(vectors).shape)
        return vectors + added.movedim(tuple(range(len(port.axes))), port.axes)


def perturbed(values: Tensor, draw: int, step: float) -> Tensor:
    """Move each value up or down by `step` of itself. The signs are drawn on the values' own device."""
    generator = torch.Generator(values.device).manual_seed(draw)
    signs = torch.randint(2, values.shape, generator=generator, device=values.device, dtype=torch.int8)
    signs = replicated_beside(values, signs)
    return values + values * (2 * signs - 1).to(values.dtype) * step


def first_tensor(args: Any, kwargs: Any) -> Tensor | None:
    return next((whole(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)

"""Hooks that follow the model calls of a loss, and cut its graph at each last hidden state.

The backward pass then stops at the head. With the hidden states of another run put in, two runs differ
only in what the loss does with them, whatever the dropout and rounding below.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import CannotProbe
from ..layout.align import Alignment, Tokens, Tracker, examples_of, owner_of, unmasked
from ..layout.layout import Layout
from ..layout.modes import Batch
from ..layout.roles import token_key
from ..runtime import introspect
from ..runtime.call import Call
from ..runtime.embedding_tap import EmbeddingTap, perturbed
from ..runtime.forward_args import is_forward_of_tokens, named_arguments, spread
from ..runtime.last_hidden_state import hook_last_hidden_state
from ..runtime.lm_head import vocabulary_head
from ..runtime.model_state import ModelState
from .fetching import as_index, kept
from .graphs import Attached, followed
from .token_grads import ExampleGrads, ForwardRecord, Key


@dataclass(frozen=True)
class Setting:
    """How a run departs from the real step."""

    #: Hidden states to put in place of the model's own.
    pinned: Mapping[Key, ExampleGrads] = field(default_factory=dict)
    #: Whether to collect the gradient that goes round the last hidden state.
    below: bool = False
    #: Whether to leave the graph whole, so that the parameters get their gradients.
    deep: bool = False
    #: Whether to follow the loss into calls made without gradients, such as a reference model's.
    frozen_too: bool = False
    #: Whether to follow it into heads that take the last hidden state detached.
    past_detach: bool = False
    #: The share by which to move each value, to measure rounding.
    perturbation: float = 0.0


def ids_of(batch: Batch) -> Tensor:
    """The token ids. Embeddings get numbers that are equal where the embeddings are."""
    tokens = batch[token_key(batch)].detach()
    return (tokens.float().view(torch.int32).sum(-1) if tokens.is_floating_point() else tokens).cpu()


class Follower:
    """Finds the examples in each batch that a loss passes to a model."""

    def __init__(self, calls: list[Call], others: list[Tokens]) -> None:
        self.calls = calls
        self.pad = calls[0].pad_id
        known = [each.example for call in calls for each in examples_of(ids_of(call.batch), call.layout)]
        self._tracker = Tracker([*known, *others], {self.pad}.union(*(call.special for call in calls)))

    def find(self, batch: Batch, ids: Tensor) -> list[Alignment]:
        real = unmasked(batch, ids)
        alike = [call for call in self.calls if call.layout.shape == ids.shape]
        for call in alike:
            if torch.equal(ids_of(call.batch), ids) and torch.equal(unmasked(call.batch, ids), real):
                return examples_of(ids, call.layout)
        placed = self._tracker.find(ids, real)
        if placed:
            return placed
        if not alike:
            raise CannotProbe("The loss passes the model tokens that are not its examples'.")
        placed = examples_of(ids, alike[0].layout)  # Noise was added to the tokens.
        self._tracker = Tracker([*self._tracker.examples, *(each.example for each in placed)], self._tracker.fillers)
        return placed


class Tap:
    """For one batch of a run. Use it inside `preserved`, which takes the hooks off."""

    def __init__(self, follower: Follower, setting: Setting) -> None:
        self.follower = follower
        self.setting = setting
        self._made: list[tuple[ForwardRecord, EmbeddingTap, list[Tensor]]] = []
        self._running: nn.Module | None = None
        self._hooks = ExitStack()
        calls = {call.model: call for call in reversed(follower.calls)}.values()
        self._heads = {call: vocabulary_head(call) for call in calls}  # Finding one may take a pass, so no hook is on.
        for call in calls:
            encoder = introspect.part(call.core, "get_encoder") if call.has_source else None
            for module in call.model.modules():
                holds_embedding = module not in (call.embedding, encoder) and call.embedding in set(module.modules())
                if module is call.model or holds_embedding:
                    module.register_forward_pre_hook(partial(self._enter, call), with_kwargs=True, prepend=True)
                    module.register_forward_hook(self._leave, always_call=True)

    @property
    def leaves(self) -> list[Tensor]:
        return [leaf for _, below, top in self._made for leaf in (below.leaf, *top) if leaf is not None]

    def forwards(self, scale: float) -> list[ForwardRecord]:
        """Call this after the backward pass, which was scaled by `scale`."""

        def gradient(leaf: Tensor | None) -> Tensor | None:
            return None if leaf is None or leaf.grad is None else kept(leaf.grad.as_subclass(Tensor)).float() / scale

        for forward, below, top in self._made:
            forward.below = gradient(below.leaf)
            forward.hidden_grad = gradient(next(iter(top), None))
        return [forward for forward, _, _ in self._made]

    def _enter(self, call: Call, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._running is not None:
            return None
        batch = spread(named_arguments(module, args, kwargs))
        setting = self.setting
        if not is_forward_of_tokens(batch):
            return None
        grad = torch.is_grad_enabled()
        ids = ids_of(batch)
        tokens = batch[token_key(batch)]
        role = (id(call.model), ModelState.of(call.model, grad=grad).signature)
        forward = ForwardRecord(role, call, grad, ids, self.follower.find(batch, ids))
        layout = Layout(owner_of(forward.placed, ids.shape))
        below = EmbeddingTap(
            tokens, layout, setting.below and grad, int(bool(setting.perturbation)), setting.perturbation
        )
        self._made.append((forward, below, []))
        self._running = module
        handle = hook_last_hidden_state(
            call.model, self._heads[call], ids.shape, self._note if setting.deep else self._cut
        )
        if handle:
            self._hooks.enter_context(handle)
        if tokens.is_floating_point():
            given = below.given(tokens)
            return tree_map_only(Tensor, lambda tensor: given if tensor is tokens else tensor, (args, kwargs))
        for handle in below.attach(call.embedding) if call.embedding is not None else ():
            self._hooks.enter_context(handle)
        return None

    def _note(self, hidden: Tensor) -> Tensor:
        forward, _, top = self._made[-1]
        forward.hidden = kept(hidden)
        if forward.grad:
            top.append(hidden if hidden.requires_grad else hidden.detach().requires_grad_())
            top[0].retain_grad()
        return top[0].clone() if top else hidden

    def _cut(self, hidden: Tensor) -> Tensor:
        (forward, _, top) = self._made[-1]
        values = hidden.detach().clone(memory_format=torch.contiguous_format)
        for key, each in zip(forward.keys, forward.placed, strict=True):
            lesson = self.setting.pinned.get(key)
            if lesson and lesson.hidden is not None and lesson.is_unique:
                values.flatten(0, 1)[as_index(each.tokens)] = lesson.hidden[each.span].to(values)
        if self.setting.perturbation:
            values = perturbed(values, 0, self.setting.perturbation)
        forward.hidden = kept(values)
        if not forward.grad and (not self.setting.frozen_too or torch.is_inference_mode_enabled()):
            return values.clone()
        torch.set_grad_enabled(True)  # `_leave` puts it back.
        top.append(values.requires_grad_())
        return values.clone().as_subclass(Attached if self.setting.past_detach and forward.grad else Tensor)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if module is not self._running:
            return None
        self._running, (forward, _, top) = None, self._made[-1]
        self._hooks.close()
        if top and not forward.grad:
            output = tree_map_only(Tensor, followed, output)
        torch.set_grad_enabled(forward.grad)
        return output

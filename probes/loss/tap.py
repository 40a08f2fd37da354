"""Hooks that follow the model calls of a loss, and cut its graph at each last hidden state.

The backward pass then stops at the head. With the hidden states of another run pinned in, two runs differ
only in what the loss does with them, whatever the dropout and rounding below.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import CannotProbe
from ..layout.align import Alignment, Tokens, Tracker, examples_of, owner_of, unmasked
from ..layout.layout import Layout
from ..layout.modes import Batch
from ..layout.roles import token_key
from ..layout.tree_align import TreeFinder
from ..runtime import introspect
from ..runtime.call import Call
from ..runtime.embedding_tap import EmbeddingTap, perturbed
from ..runtime.forward_args import is_forward_of_tokens, named_arguments, spread
from ..runtime.last_hidden_state import hook_last_hidden_state
from ..runtime.lm_head import vocabulary_head
from ..runtime.model_state import ModelState
from .token_grads import ExampleGrads, ExampleKey, ForwardRecord, as_index, for_record

#: The numbers of the draws that perturb the last hidden state and the embeddings.
_HIDDEN_DRAW = 0
_EMBEDDING_DRAW = 1
#: The operations through which a hidden state stays `Undetachable`.
_REARRANGING = {"__getitem__", "flatten", "view", "reshape", "squeeze", "to", "float", "contiguous", "clone"}


@dataclass(frozen=True)
class TapOptions:
    """How a run departs from the real step."""

    #: Hidden states to put in place of the model's own.
    pinned: Mapping[ExampleKey, ExampleGrads] = field(default_factory=dict)
    #: Whether to collect the gradient that goes round the last hidden state.
    collects_bypass: bool = False
    #: Whether to leave the graph whole, so that the parameters get their gradients.
    uncut: bool = False
    #: Whether to follow the loss into calls made without gradients, such as a reference model's.
    past_no_grad: bool = False
    #: Whether to follow it into heads that take the last hidden state detached.
    past_detach: bool = False
    #: The share by which to move each value, to measure rounding.
    perturb_by: float = 0.0


def ids_of(batch: Batch) -> Tensor:
    """Return the token ids on the host. Embeddings get numbers that are equal where the embeddings are."""
    tokens = batch[token_key(batch)].detach()
    if tokens.is_floating_point():
        tokens = tokens.float().view(torch.int32).sum(-1)
    return tokens.cpu()


class ExampleLocator:
    """Locates the examples in each batch that a loss passes to a model: by a recorded call, or else by their tokens."""

    def __init__(self, calls: list[Call], other_examples: list[Tokens]) -> None:
        self._calls = calls
        examples = [alignment.example for call in calls for alignment in examples_of(ids_of(call.batch), call.layout)]
        fillers = {calls[0].pad_id}.union(*(call.special for call in calls))
        self._examples = [*examples, *other_examples]
        self._tracker = Tracker(self._examples, fillers)

    @cached_property
    def _tree_finder(self) -> TreeFinder:
        return TreeFinder(self._examples, {self._calls[0].pad_id})

    def locate(self, batch: Batch, ids: Tensor) -> list[Alignment]:
        real = unmasked(batch, ids)
        same_shape = [call for call in self._calls if call.layout.shape == ids.shape]
        for call in same_shape:
            if torch.equal(ids_of(call.batch), ids) and torch.equal(unmasked(call.batch, ids), real):
                return examples_of(ids, call.layout)
        alignments = self._tracker.find(ids, real)
        if alignments:
            return alignments
        tree = self._tree_finder.layout_in(batch, ids, holds_all=False)
        if tree is not None and tree.is_tree:
            return examples_of(ids, tree)
        if not same_shape:
            raise CannotProbe("The loss passes the model tokens that are not its examples'.")
        # The loss added noise to the tokens. Later batches may hold the same noisy examples.
        alignments = examples_of(ids, same_shape[0].layout)
        noisy = [alignment.example for alignment in alignments]
        self._tracker = Tracker([*self._tracker.examples, *noisy], self._tracker.fillers)
        return alignments


@dataclass
class _TappedForward:
    """A model call, and the tensors that will collect its gradients."""

    record: ForwardRecord
    embedding_tap: EmbeddingTap
    hidden_leaf: Tensor | None = None


class LossTap:
    """Hooks the models for one batch of a run. Use it inside `preserved`, which takes the hooks off."""

    def __init__(self, calls: list[Call], locator: ExampleLocator, options: TapOptions) -> None:
        self._locator = locator
        self._options = options
        self._tapped: list[_TappedForward] = []
        self._running: nn.Module | None = None
        self._inner_hooks = ExitStack()
        first_calls = {call.model: call for call in reversed(calls)}.values()
        # Finding a head may take a pass, so do it before any hook is on.
        self._heads = {call: vocabulary_head(call) for call in first_calls}
        for call in first_calls:
            for module in _entry_points(call):
                module.register_forward_pre_hook(partial(self._enter, call), with_kwargs=True, prepend=True)
                module.register_forward_hook(self._leave, always_call=True)

    @property
    def leaves(self) -> list[Tensor]:
        """The tensors at which the backward pass must leave gradients."""
        leaves = [leaf for tapped in self._tapped for leaf in (tapped.embedding_tap.leaf, tapped.hidden_leaf)]
        return [leaf for leaf in leaves if leaf is not None]

    def records(self, loss_scale: float) -> list[ForwardRecord]:
        """Return each model call with its gradients. Call this after the backward pass of the scaled loss."""

        def gradient(leaf: Tensor | None) -> Tensor | None:
            if leaf is None or leaf.grad is None:
                return None
            return for_record(leaf.grad.as_subclass(Tensor)).float() / loss_scale

        for tapped in self._tapped:
            tapped.record.bypass_grad = gradient(tapped.embedding_tap.leaf)
            tapped.record.hidden_grad = gradient(tapped.hidden_leaf)
        return [tapped.record for tapped in self._tapped]

    def _enter(self, call: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Start the record of a model call, and hook its embedding and its last hidden state."""
        if self._running is not None:
            return None
        batch = spread(named_arguments(module, args, kwargs))
        if not is_forward_of_tokens(batch):
            return None
        options = self._options
        grad_enabled = torch.is_grad_enabled()
        ids = ids_of(batch)
        tokens = batch[token_key(batch)]
        role = (id(call.model), ModelState.of(call.model, grad=grad_enabled).signature)
        record = ForwardRecord(role, call, grad_enabled, ids, self._locator.locate(batch, ids))
        layout = Layout(owner_of(record.alignments, ids.shape))
        draw = _EMBEDDING_DRAW if options.perturb_by else 0
        embedding_tap = EmbeddingTap(tokens, layout, options.collects_bypass and grad_enabled, draw, options.perturb_by)
        self._tapped.append(_TappedForward(record, embedding_tap))
        self._running = module

        on_hidden = self._retain_grad if options.uncut else self._cut_graph
        handle = hook_last_hidden_state(call.model, self._heads[call], ids.shape, on_hidden)
        if handle:
            self._inner_hooks.enter_context(handle)
        if tokens.is_floating_point():
            embeddings = embedding_tap.given(tokens)
            return tree_map_only(Tensor, lambda tensor: embeddings if tensor is tokens else tensor, (args, kwargs))
        if call.embedding is not None:
            for handle in embedding_tap.attach(call.embedding):
                self._inner_hooks.enter_context(handle)
        return None

    def _retain_grad(self, hidden: Tensor) -> Tensor:
        """Record the last hidden state and keep its gradient, leaving the graph whole."""
        tapped = self._tapped[-1]
        tapped.record.hidden = for_record(hidden)
        if not tapped.record.grad_enabled:
            return hidden
        if not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()
        hidden.retain_grad()
        tapped.hidden_leaf = hidden
        return hidden.clone()

    def _cut_graph(self, hidden: Tensor) -> Tensor:
        """Replace the last hidden state with a new leaf, which holds any pinned values."""
        options = self._options
        tapped = self._tapped[-1]
        record = tapped.record
        values = hidden.detach().clone(memory_format=torch.contiguous_format)
        for key, alignment in record.examples:
            pinned = options.pinned.get(key)
            if pinned is not None and pinned.hidden is not None and pinned.is_unique:
                values.flatten(0, 1)[as_index(alignment.tokens)] = pinned.hidden[alignment.span].to(values)
        if options.perturb_by:
            values = perturbed(values, _HIDDEN_DRAW, options.perturb_by)
        record.hidden = for_record(values)

        can_follow_frozen = options.past_no_grad and not torch.is_inference_mode_enabled()
        if not record.grad_enabled and not can_follow_frozen:
            return values.clone()
        torch.set_grad_enabled(True)  # `_leave` puts it back.
        tapped.hidden_leaf = values.requires_grad_()
        tensor_class = Undetachable if options.past_detach and record.grad_enabled else Tensor
        return values.clone().as_subclass(tensor_class)

    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if module is not self._running:
            return None
        self._running = None
        self._inner_hooks.close()
        tapped = self._tapped[-1]
        if tapped.hidden_leaf is not None and not tapped.record.grad_enabled:
            output = tree_map_only(Tensor, _ignoring_no_grad, output)
        torch.set_grad_enabled(tapped.record.grad_enabled)
        return output


def _entry_points(call: Call) -> list[nn.Module]:
    """Return the modules that a loss may call with tokens: the model, and each part of it that holds the embedding."""
    encoder = introspect.part(call.core, "get_encoder") if call.has_source else None
    modules = []
    for module in call.model.modules():
        holds_embedding = module not in (call.embedding, encoder) and call.embedding in set(module.modules())
        if module is call.model or holds_embedding:
            modules.append(module)
    return modules


class IgnoresNoGrad(Tensor):
    """The result of a call made under `no_grad`. It keeps its graph until gradients are on again."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        grad_was_enabled = torch.is_grad_enabled()
        with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
            result = func(*args, **(kwargs or {}))
            if grad_was_enabled:
                return result
            target = args[0] if args else None
            if type(target) is Tensor and target.grad_fn is not None and _is_in_place(func):
                target.__class__ = cls
            return tree_map_only(Tensor, _ignoring_no_grad, result)


def _ignoring_no_grad(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(IgnoresNoGrad) if tensor.requires_grad else tensor


def _is_in_place(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name.endswith("__"):
        return name in ("__setitem__", "__iadd__", "__isub__")
    return name.endswith("_")


class Undetachable(Tensor):
    """A hidden state that `detach` leaves in the graph, however it was sliced. What is computed from it is plain."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name == "detach":
                return args[0].clone()
            result = func(*args, **(kwargs or {}))
            return result.as_subclass(cls) if name in _REARRANGING else result

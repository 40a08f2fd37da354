"""Recording every call of every model that a block of code makes, with the state that each ran in."""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..checks.replay import Start, sample
from ..layout.layout import Lengths
from ..layout.modes import Batch
from ..layout.roles import token_key
from ..loss.objective import returned_loss
from ..runtime import introspect
from ..runtime.build_call import new_call
from ..runtime.call import Call, Forward
from ..runtime.distributed.replicas import OneReplicaAtATime
from ..runtime.forward_args import is_forward_of_tokens, named_arguments, nested_key, nesting_forward, spread
from ..runtime.introspect import input_device
from ..runtime.kernels import is_compiled_kernel, reference_kernels
from ..runtime.last_hidden_state import hook_last_hidden_state
from ..runtime.lm_head import likely_head
from ..runtime.media.find_placeholders import with_placeholders
from ..runtime.model_state import ModelState
from .upstream_modules import UpstreamModules

#: At most this many calls of one model, in one state and with the same arguments by name, are kept.
MOST_ALIKE = 8


@dataclass(eq=False)
class RecordedCall:
    """One real call."""

    #: The whole model, and the module of it that was called: a loop with a fused loss may call the backbone alone.
    model: nn.Module
    module: nn.Module
    name: str
    batch: Batch
    #: The arguments that have to be passed by place.
    by_place: list[str]
    state: ModelState
    start: Start
    #: A sample of what it returned, once it has.
    output: dict[str, Tensor] | None = None
    #: Its last hidden state and the gradient that came back to it, and whether any came to the loss it returned.
    hidden: Tensor | None = None
    top: Tensor | None = None
    own_loss_is_trained: bool = False
    #: What makes the call again, where an encoder ran first by itself or the module takes its batch as one dict.
    forward: Forward | None = None
    #: The other modules that ran before it, if it takes what a module may have made.
    made_by: Sequence[str] = ()

    @property
    def tokens(self) -> Tensor:
        return self.batch[token_key(self.batch)]

    def as_call(self, lengths: Lengths, **options: Any) -> Call:
        """Return the call in the form that the probes take. `options` are those of `new_call`."""

        def forward(_: nn.Module, batch: Batch) -> Any:
            named = {name: value for name, value in batch.items() if name not in self.by_place}
            return self.module(*(batch[name] for name in self.by_place), **named)

        if self.forward is not None:
            options.setdefault("call", self.forward)
        elif self.by_place or self.module is not introspect.unwrap(self.model):
            options.setdefault("call", forward)
        return with_placeholders(new_call(self.model, self.batch, lengths, state=self.state, **options))


class Recorder:
    """Records the model calls that this thread makes while it is `listening`.

    `models` are those known by name. Any other is recognised when it is called, by its embedding.
    """

    def __init__(self, models: Mapping[str, nn.Module], *, reads_gradients: bool = False) -> None:
        self.models = dict(models)
        self.reads_gradients = reads_gradients
        self.calls: list[RecordedCall] = []
        #: Whether a model generated, and how many calls were past `MOST_ALIKE`.
        self.generated = False
        self.dropped = 0
        #: The modules with weights that ran outside every model call.
        self.ran_outside: set[nn.Module] = set()
        self._alike: Counter[Any] = Counter()
        self._running: nn.Module | None = None
        self._upstream = UpstreamModules(self.models.values())
        self._hooks = ExitStack()
        self._gradient_hooks = ExitStack()

    @contextmanager
    def listening(self) -> Iterator[None]:
        thread = threading.get_ident()

        def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
            if torch.compiler.is_compiling() or threading.get_ident() != thread or self._running is not None:
                return
            if torch._C._current_graph_task_id() == -1:  # Checkpointing calls modules again in the backward pass.
                caller = sys._getframe(1)  # torch hands a hook on all modules no keyword arguments.
                self._enter(module, args, caller.f_locals["kwargs"], caller)

        with ExitStack() as stack:
            stack.enter_context(running_here(list(self.models.values())))
            stack.callback(self._gradient_hooks.close)
            stack.callback(self._hooks.close)
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
            yield

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> None:
        """Note a module that is about to run outside any model call, and record the call if it is a model's."""
        if isinstance(module, OneReplicaAtATime):
            return
        inner = introspect.unwrap(module)
        self._upstream.note(inner, args, kwargs, self._hooks)
        owner = self._owner(inner)
        arguments = {} if owner is None else named_arguments(inner, args, kwargs)
        if owner is None or not is_forward_of_tokens(spread(arguments)):
            if inner._parameters:
                self.ran_outside.add(inner)
            return
        batch = spread(arguments)
        name, model = owner
        self._running = module
        recorded = None if self._is_generating(caller) else self._record(name, model, inner, batch, len(args))
        if recorded is not None and nested_key(arguments) is not None:
            recorded.forward = nesting_forward(inner, arguments, len(args))

        def leave(_: nn.Module, __: Any, output: Any) -> None:
            self._running = None
            self._hooks.close()
            if recorded is not None and output is not None:
                recorded.output = sample(output)
                if self.reads_gradients:
                    self._watch_returned_loss(recorded, returned_loss(output, batch))
                    if recorded.hidden is None and _is_input_of_head(output, recorded):
                        self._watch_hidden_state(recorded, output)

        self._hooks.enter_context(module.register_forward_hook(leave, always_call=True))

    def _owner(self, module: nn.Module) -> tuple[str, nn.Module] | None:
        """Return the model that this module is, or is the backbone of, with its name."""
        for name, model in self.models.items():
            if module is introspect.unwrap(model):
                return name, model
        if not any(introspect.is_table(part) and part is not module for part in module.modules()):
            return None
        for name, model in self.models.items():
            if module in model.modules():
                return (name, model) if introspect.find_embedding(model) in set(module.modules()) else None
        return type(module).__name__, module

    def _is_generating(self, frame: FrameType | None) -> bool:
        while frame is not None:
            if frame.f_code.co_name == "generate" and isinstance(frame.f_locals.get("self"), nn.Module):
                self.generated = True
                return True
            frame = frame.f_back
        return False

    def _record(self, name: str, model: nn.Module, module: nn.Module, batch: Batch, places: int) -> RecordedCall | None:
        """Record a call whose first arguments, so many `places` of them, have no name. None past `MOST_ALIKE`."""
        state = ModelState.of(model, grad=torch.is_grad_enabled())
        encoding = None
        made_by: list[str] = []
        if not self._upstream.is_encoder(module):
            encoding, made_by = self._upstream.handed_to(model, batch)
        kind = (module, state.signature, tuple(batch))
        self._alike[kind] += 1
        if self._alike[kind] > MOST_ALIKE:
            self.dropped += 1
            return None
        by_place = list(batch)[:places] if any(key.startswith("args[") for key in batch) else []
        batch = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), batch)
        recorded = RecordedCall(model, module, name, batch, by_place, state, Start.of(introspect.unwrap(model)))
        recorded.made_by = made_by
        if encoding is not None:
            recorded.batch, recorded.forward = encoding.joined(batch, module)
            recorded.start = encoding.start
            self.calls[:] = [call for call in self.calls if call.module is not encoding.encoder]
        self.calls.append(recorded)
        if self.reads_gradients:
            self._watch_last_hidden_state(recorded)
        return recorded

    def _watch_last_hidden_state(self, recorded: RecordedCall) -> None:
        watch = partial(self._watch_hidden_state, recorded)
        handle = hook_last_hidden_state(recorded.model, likely_head(recorded.model), recorded.tokens.shape[:2], watch)
        if handle:
            self._hooks.enter_context(handle)

    def _watch_hidden_state(self, recorded: RecordedCall, hidden: Tensor) -> Tensor:
        def keep_gradient(gradient: Tensor) -> None:
            recorded.top = gradient.detach().float().clone()

        if hidden.requires_grad:
            recorded.hidden = hidden.detach().clone()
            self._gradient_hooks.enter_context(hidden.register_hook(keep_gradient))
        return hidden

    def _watch_returned_loss(self, recorded: RecordedCall, loss: Tensor | None) -> None:
        def note_gradient(_: Tensor) -> None:
            recorded.own_loss_is_trained = True

        if loss is not None and loss.requires_grad:
            self._gradient_hooks.enter_context(loss.register_hook(note_gradient))


def _is_input_of_head(output: Any, recorded: RecordedCall) -> bool:
    """Return whether the model returned its last hidden state, and leaves the head to a chunked or fused loss."""
    width = getattr(likely_head(recorded.model), "in_features", None)
    return type(output) is Tensor and tuple(output.shape) == (*recorded.tokens.shape[:2], width)


@dataclass
class RecordedStep:
    """One real step of a training loop, on its first batch."""

    recorder: Recorder
    #: Whether the step has a loss at all. An evaluation without labels has none.
    has_loss: bool = False
    #: The token count that the loop worked out for the whole update, if it has one.
    num_items_in_batch: Tensor | int | None = None
    #: What the loss function was given after the model: the inputs, and its other arguments.
    inputs: Any = None
    others: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    #: Whether an evaluation that never calls the loss function reports the same number.
    reports_computed_loss: bool = False
    #: The calls made by the loss function. Those before it may have been given a larger batch.
    in_loss: list[RecordedCall] = field(default_factory=list)
    #: The batches that were generated along with `inputs`, for later steps.
    buffered: list[Any] = field(default_factory=list)


@contextmanager
def running_here(models: list[nn.Module]) -> Iterator[None]:
    """Let these models run on this machine, through their own Python code, so that hooks see them."""
    with ExitStack() as stack:
        for model in models:
            backend = introspect.backend(introspect.find_core(model))
            stack.enter_context(reference_kernels(backend, input_device(model)))
        # Any function of the step may be compiled. Real flex attention is too, and needs to stay so.
        needs_compiler = bool(models) and _has_compiled_kernel(models[0])
        is_compiled = any(introspect.is_compiled(module) for model in models for module in model.modules())
        if is_compiled or not needs_compiler:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if is_compiled:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*global hooks on modules")
        yield


def _has_compiled_kernel(model: nn.Module) -> bool:
    return is_compiled_kernel(introspect.backend(introspect.find_core(model)), input_device(model))

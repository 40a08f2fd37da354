"""Recording every call of every model that a block of code makes, with the state that each ran in."""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
class Recorded:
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
        def forward(_: nn.Module, batch: Batch) -> Any:
            named = {name: value for name, value in batch.items() if name not in self.by_place}
            return self.module(*(batch[name] for name in self.by_place), **named)

        if self.forward is not None:
            options.setdefault("call", self.forward)
        elif self.by_place or self.module is not introspect.unwrap(self.model):
            options.setdefault("call", forward)
        return with_placeholders(new_call(self.model, self.batch, lengths, state=self.state, **options))


class Recorder:
    """`models` are those known by name. Any other is recognised when it is called, by its embedding."""

    def __init__(self, models: Mapping[str, nn.Module], *, reads_gradients: bool = False) -> None:
        self.models = dict(models)
        self.reads_gradients = reads_gradients
        self.calls: list[Recorded] = []
        #: Whether a model generated, and how many calls were past `MOST_ALIKE`.
        self.generated = False
        self.dropped = 0
        #: The modules with weights that ran outside every model call.
        self.ran_outside: set[nn.Module] = set()
        self._alike: Counter[Any] = Counter()
        self._running: nn.Module | None = None
        self._earlier = UpstreamModules(self.models.values())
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
        if isinstance(module, OneReplicaAtATime):
            return
        inner = introspect.unwrap(module)
        self._earlier.note(inner, args, kwargs, self._hooks)
        owner = self._owner(inner)
        arguments = {} if owner is None else named_arguments(inner, args, kwargs)
        if owner is None or not is_forward_of_tokens(spread(arguments)):
            if inner._parameters:
                self.ran_outside.add(inner)
            return
        batch = spread(arguments)
        name, model = owner
        self._running = module
        recorded = None if self._is_generating(caller) else self._keep(name, model, inner, batch, len(args))
        if recorded is not None and nested_key(arguments) is not None:
            recorded.forward = nesting_forward(inner, arguments, len(args))

        def leave(_: nn.Module, __: Any, output: Any) -> None:
            self._running = None
            self._hooks.close()
            if recorded is not None and output is not None:
                recorded.output = sample(output)
                if self.reads_gradients and (loss := returned_loss(output, batch)) is not None and loss.requires_grad:
                    trained = loss.register_hook(lambda _: setattr(recorded, "own_loss_is_trained", True))
                    self._gradient_hooks.enter_context(trained)

        self._hooks.enter_context(module.register_forward_hook(leave, always_call=True))

    def _owner(self, module: nn.Module) -> tuple[str, nn.Module] | None:
        """The model that this module is, or is the backbone of."""
        holds_a_table = any(isinstance(each, nn.Embedding) and each is not module for each in module.modules())
        if not holds_a_table and all(module is not introspect.unwrap(model) for model in self.models.values()):
            return None
        for name, model in self.models.items():
            if module is introspect.unwrap(model):
                return name, model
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

    def _keep(self, name: str, model: nn.Module, module: nn.Module, batch: Batch, places: int) -> Recorded | None:
        state = ModelState.of(model, grad=torch.is_grad_enabled())
        encoding, made_by = (None, []) if self._earlier.is_encoder(module) else self._earlier.handed_to(model, batch)
        self._alike[kind := (module, state.signature, tuple(batch))] += 1
        if self._alike[kind] > MOST_ALIKE:
            self.dropped += 1
            return None
        by_place = list(batch)[:places] if any(key.startswith("args[") for key in batch) else []
        batch = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), batch)
        recorded = Recorded(model, module, name, batch, by_place, state, Start.of(introspect.unwrap(model)))
        recorded.made_by = made_by
        if encoding is not None:
            recorded.batch, recorded.forward = encoding.joined(batch, module)
            recorded.start = encoding.start
            self.calls[:] = [each for each in self.calls if each.module is not encoding.encoder]
        self.calls.append(recorded)

        def watch(hidden: Tensor) -> Tensor:
            def keep(gradient: Tensor) -> None:
                recorded.top = gradient.detach().float().clone()

            if hidden.requires_grad:
                recorded.hidden = hidden.detach().clone()
                self._gradient_hooks.enter_context(hidden.register_hook(keep))
            return hidden

        if self.reads_gradients and (
            handle := hook_last_hidden_state(model, likely_head(model), recorded.tokens.shape[:2], watch)
        ):
            self._hooks.enter_context(handle)
        return recorded


@contextmanager
def running_here(models: list[nn.Module]) -> Iterator[None]:
    """Let these models run on this machine, through their own Python code, so that hooks see them."""
    with ExitStack() as stack:
        for model in models:
            core = introspect.find_core(model)
            if core is not None:
                stack.enter_context(reference_kernels(introspect.backend(core), input_device(model)))
        # Any function of the step may be compiled. Real flex attention is too, and needs to stay so.
        keeps_kernel = any(
            is_compiled_kernel(introspect.backend(introspect.find_core(m)), input_device(m)) for m in models[:1]
        )
        if not keeps_kernel or any(introspect.is_compiled(module) for model in models for module in model.modules()):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if any(introspect.is_compiled(module) for model in models for module in model.modules()):
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*global hooks on modules")
        yield

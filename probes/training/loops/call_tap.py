"""Seeing a plain loop's model calls: those of the first step as `capture` does, and later ones by their arguments."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...layout.modes import Batch
from ...loss.tap import ids_of
from ...runtime import introspect
from ...runtime.forward_args import is_forward_of_tokens, named_arguments, nested_key, nesting_forward, spread
from ...runtime.state import replaced
from ..recording import MOST_ALIKE, RecordedCall, Recorder, running_here
from ..watch.calls import HostCopies

#: At most this many calls of one step are audited.
MOST_CALLS = 256
#: The packages that call a model only to probe it.
_CHECKS = ("probes.runtime.", "probes.loss.", "probes.training.outside.")


@dataclass(eq=False)
class TappedCall:
    """One real call of a model. It holds no more than its arguments, unless it was `recorded` too."""

    name: str
    model: nn.Module
    #: The module that the loop called, which may wrap the model or be a part of it.
    called: nn.Module
    arguments: Batch
    #: How many of the arguments went by place.
    places: int
    recorded: RecordedCall | None = None
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    had_backward: bool = False

    def __post_init__(self) -> None:
        self.arguments = {name: _detached(value) for name, value in self.arguments.items()}
        self._batch = {name: _detached(value) for name, value in spread(self.arguments).items()}
        self._copies = HostCopies(self._batch)
        tensors = [value for value in self._batch.values() if isinstance(value, Tensor)]
        self._device = tensors[0].device.type
        self._autocast = torch.get_autocast_dtype(self._device) if torch.is_autocast_enabled(self._device) else None

    @property
    def on_host(self) -> Batch:
        """The call's batch, with its ids and marks on the host."""
        return self._batch | self._copies.arrived()

    def _as_given(self) -> Batch:
        """Return the batch as it was. A loop may have filled the same tensors with its next one."""
        return self._batch | {name: copy.to(self._batch[name].device) for name, copy in self._copies.arrived().items()}

    @contextmanager
    def _as_it_ran(self) -> Iterator[None]:
        autocast = torch.autocast(self._device, self._autocast, enabled=self._autocast is not None)
        with autocast, torch.set_grad_enabled(self.has_gradients):
            yield

    def record(self) -> RecordedCall:
        """Return the call in the form that a `Recorder` gives, with the model as it now stands and no output."""
        inner = introspect.unwrap(self.called)
        with self._as_it_ran():
            recorded = Recorder({})._record(self.name, self.model, inner, self._as_given(), self.places)
        assert recorded is not None
        if nested_key(self.arguments) is not None:
            recorded.forward = nesting_forward(inner, self.arguments, self.places)
        return recorded

    def run_again(self) -> Any:
        with self._as_it_ran():
            forward = nesting_forward if nested_key(self.arguments) is not None else _flat_forward
            return forward(introspect.unwrap(self.called), self.arguments, self.places)(self.model, self._as_given())


def _flat_forward(module: nn.Module, arguments: Batch, places: int) -> Callable[[nn.Module, Batch], Any]:
    names = list(arguments)
    return lambda _, batch: module(
        *(batch[name] for name in names[:places]), **{name: batch[name] for name in names[places:]}
    )


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _is_called_by_a_check() -> bool:
    """Return whether the guard, or a check in the user's script, is making the call."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_CHECKS):
        frame = frame.f_back
    return frame is not None


class FirstStepTap(Recorder):
    """Records every model call from now until `close`, and tells those of the step from a warm-up or an evaluation.

    `is_ignored` says whether the module that is about to run is no model's call, whatever it looks like.
    """

    def __init__(self, model: nn.Module | None, is_ignored: Callable[[nn.Module], bool]) -> None:
        super().__init__({} if model is None else {"model": model}, reads_gradients=True)
        self._is_ignored = is_ignored
        self._with_gradients: list[TappedCall] = []
        #: How many calls lost their gradients to `zero_grad` before any update.
        self.forgotten = 0
        self._without: deque[TappedCall] = deque(maxlen=4 * MOST_ALIKE)
        self._found: tuple[str, nn.Module, RecordedCall | None] | None = None
        self._running_here = set(self.models.values())
        self._open = ExitStack()
        self._open.enter_context(self.listening())
        for owner in (torch.optim.Optimizer, nn.Module):
            self._open.enter_context(replaced(owner, zero_grad=self._forgetting(owner.zero_grad)))

    def close(self) -> None:
        self._open.close()

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> None:
        if self._is_ignored(module) or _is_called_by_a_check():
            return
        self._found = None
        super()._enter(module, args, kwargs, caller)
        if self._found is not None:
            name, model, recorded = self._found
            arguments = named_arguments(introspect.unwrap(module), args, kwargs)
            self._note(TappedCall(name, model, module, arguments, len(args), recorded))

    def _record(self, name: str, model: nn.Module, module: nn.Module, batch: Batch, places: int) -> RecordedCall | None:
        if model not in self._running_here:
            self._running_here.add(model)
            self._open.enter_context(running_here([model]))
        recorded = super()._record(name, model, module, batch, places)
        self._found = (name, model, recorded)
        return recorded

    def _note(self, call: TappedCall) -> None:
        if not call.has_gradients:
            self._without.append(call)
            return

        def note_backward(_: Tensor) -> None:
            call.had_backward = True

        def watch_outputs(_: nn.Module, __: Any, output: Any) -> None:
            leaves = [*tree_leaves(output), *getattr(output, "__dict__", {}).values()]
            for tensor in leaves:
                if isinstance(tensor, Tensor) and tensor.requires_grad:
                    self._gradient_hooks.enter_context(tensor.register_hook(note_backward))

        self._with_gradients = [*self._with_gradients[1 - MOST_CALLS :], call]
        self._hooks.enter_context(call.called.register_forward_hook(watch_outputs, prepend=True))

    def _forgetting(self, zero_grad: Callable[..., None]) -> Callable[..., None]:
        """Wrap `zero_grad`. The calls whose gradients it drops, as after a warm-up or an overflow, are in no update."""

        @wraps(zero_grad)
        def forget(holder: Any, *args: Any, **kwargs: Any) -> None:
            groups = getattr(holder, "param_groups", None) or [{"params": holder.parameters()}]
            zeroed = {parameter for group in groups for parameter in group["params"]}
            for call in [call for call in self._with_gradients if call.had_backward]:
                trained = [parameter for parameter in call.model.parameters() if parameter.requires_grad]
                if not zeroed.isdisjoint(trained):
                    self._with_gradients.remove(call)
                    self.forgotten += 1
                    self.calls[:] = [recorded for recorded in self.calls if recorded is not call.recorded]
                    self._alike.clear()
            zero_grad(holder, *args, **kwargs)

        return forget

    def step_calls(self) -> list[TappedCall]:
        """Return the calls that a gradient came back to, and then any other on the same tokens, as a teacher's is."""
        trained = [call for call in self._with_gradients if call.had_backward] or self._with_gradients
        tokens = [ids_of(call.on_host) for call in trained]
        others = [call for call in (*self._with_gradients, *self._without) if call not in trained]
        others = [call for call in others if call.model.training or all(call.model is not one.model for one in trained)]
        return trained + [call for call in others if any(torch.equal(ids_of(call.on_host), ids) for ids in tokens)]

    @property
    def has_calls(self) -> bool:
        return bool(self._with_gradients)

    @property
    def has_calls_without_gradients(self) -> bool:
        return bool(self._without)


class LaterCallsTap:
    """Keeps the arguments of each call that trains one of the modules that the first step trained."""

    def __init__(self, first: list[TappedCall], is_ignored: Callable[[nn.Module], bool]) -> None:
        self._is_ignored = is_ignored
        self._thread = threading.get_ident()
        self._calls: list[TappedCall] = []
        #: Whether a module was called without gradients or in another mode, and how many calls were past the limit.
        self.saw_other_calls = False
        self.dropped = 0
        self._known = {call.called: (call.name, call.model, call.called.training) for call in first}
        self._hooks = ExitStack()
        for module in self._known:
            self._hooks.enter_context(module.register_forward_pre_hook(_Hook(self), with_kwargs=True, prepend=True))

    def note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_recomputed = torch._C._current_graph_task_id() != -1
        if module not in self._known or is_recomputed or threading.get_ident() != self._thread:
            return
        if self._is_ignored(module) or _is_called_by_a_check():
            return
        name, model, was_training = self._known[module]
        arguments = named_arguments(introspect.unwrap(module), args, kwargs)
        if (
            not torch.is_grad_enabled()
            or module.training != was_training
            or not is_forward_of_tokens(spread(arguments))
        ):
            self.saw_other_calls = True
        elif len(self._calls) == MOST_CALLS:
            self.dropped += 1
        else:
            self._calls.append(TappedCall(name, model, module, arguments, len(args)))

    def take_calls(self) -> list[TappedCall]:
        calls = self._calls
        self._calls = []
        return calls

    def close(self) -> None:
        self._hooks.close()


class _Hook:
    """A model may be copied or pickled with its hooks. The copy of this one does nothing."""

    def __init__(self, tap: LaterCallsTap | None = None) -> None:
        self._tap = tap

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and self._tap is not None:
            self._tap.note(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()

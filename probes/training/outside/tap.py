"""Watching one run of a step: the ids at the embedding, the last hidden states, and the gradients at both."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...runtime import introspect
from ...runtime.distributed.sharding import whole
from ...runtime.embedding_tap import first_tensor, perturbed
from ...runtime.precision import HALF, exact

#: Each token's vector is kept as this many random projections. Equal vectors give equal bits, and zero gives zero.
SKETCH = 16
#: The last hidden state, in a pass that is trained and in one that only scores; the gradient that the loss sends to
#: that state; and the gradient that arrives at the embedding.
Channel = Literal["hidden", "scored", "top", "gradient"]
FORWARD: tuple[Channel, ...] = ("hidden", "scored")
CHANNELS: tuple[Channel, ...] = (*FORWARD, "top", "gradient")


@dataclass(eq=False)
class Visit:
    """One call of the embedding, and what became of its tokens. An entry is an index into the flattened `ids`."""

    #: None on a later stage of a pipeline, which gets no ids.
    ids: Tensor | None
    shape: tuple[int, ...]
    trained: bool
    #: By channel, [entries, SKETCH].
    sketches: dict[Channel, Tensor] = field(default_factory=dict)
    #: The hidden states and their gradient in full, [entries, width], where the targets are to be read from them.
    hidden: Tensor | None = None
    top: Tensor | None = None

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def values(self, channel: Channel) -> np.ndarray | None:
        sketch = self.sketches.get(channel)
        return None if sketch is None else sketch.numpy()


@dataclass
class _OpenVisit:
    """A visit whose last hidden state may be still to come."""

    visit: Visit
    #: Tensors of this width or more are logits.
    too_wide: int
    #: The modules around its embedding that have not been called for it yet. A call of any other begins another pass.
    may_enter: set[nn.Module]
    latest: Tensor | None = None
    hook: RemovableHandle | None = None


@dataclass
class StepTap:
    """The hooks of one run. The last hidden state is the last tensor, with a vector per token, that passes a module."""

    model: nn.Module
    embedding: nn.Module | None
    head: nn.Module | None
    #: Gets each module from outside `model` when it is first called.
    on_stranger: Callable[[nn.Module], None]
    #: On a later stage of a pipeline, the module whose input stands for the last hidden state.
    last_stage: nn.Module | None = None
    #: By how much of itself each embedded value is moved.
    nudge: float = 0.0
    #: Whether the loss's gradient is stopped at the last hidden state, so that only side losses arrive below it.
    stops_top: bool = False
    keeps_vectors: bool = False
    visits: list[Visit] = field(default_factory=list)
    #: The half-precision type that the step computes in, if any.
    half: torch.dtype | None = None
    #: The type of autocast, if it was on when the tokens were embedded.
    autocast: torch.dtype | None = None
    #: The last module with weights to run.
    last_module: nn.Module | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._known = set(self.model.modules())
        #: For each token table, the modules that hold it. And those of them that are running.
        self._holders: dict[nn.Module, set[nn.Module]] = {}
        self._running: set[nn.Module] = set()
        self._open: dict[tuple[int, int], _OpenVisit] = {}
        with ExitStack() as self._hooks:
            if self.embedding is not None:
                self._watch_table(self.embedding, self.model)
            self._hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(self._before_module))
            self._hooks.enter_context(nn.modules.module.register_module_forward_hook(self._after_module))
            yield

    def finish(self) -> None:
        """Bring what was seen to the host. Nothing waits for the device before this."""
        for opened in self._open.values():
            self._close(opened)
        self._open.clear()
        for visit in self.visits:
            visit.ids = None if visit.ids is None else visit.ids.cpu()
            visit.sketches = {channel: sketch.cpu() for channel, sketch in visit.sketches.items()}

    @property
    def saw_backward(self) -> bool:
        return any(("top" if visit.ids is None else "gradient") in visit.sketches for visit in self.visits)

    def _watch_table(self, table: nn.Module, model: nn.Module) -> None:
        if table not in self._holders:
            self._hooks.enter_context(table.register_forward_hook(self._embedded, with_kwargs=True))
        paths = [path.split(".") for path, module in model.named_modules(remove_duplicate=False) if module is table]
        holders = {model.get_submodule(".".join(path[:depth])) for path in paths for depth in range(len(path))}
        self._holders.setdefault(table, set()).update(holders)

    def _embedded(self, table: nn.Module, args: Any, kwargs: Any, output: Any) -> Tensor | None:
        ids = first_tensor(args, kwargs)
        if ids is None or ids.is_floating_point() or not isinstance(output, Tensor) or not ids.numel():
            return None
        if torch.is_autocast_enabled(output.device.type):
            self.autocast = torch.get_autocast_dtype(output.device.type)
        if self.nudge:
            output = perturbed(output, 1, self.nudge)
        if table is self.embedding and torch.is_grad_enabled() and not output.requires_grad:
            output = output.detach().requires_grad_().clone()  # A leaf could not be changed in place.
        vocabulary = introspect.vocabulary_size(table, None) or 0
        visit = Visit(ids.detach().clone(), tuple(ids.shape), output.requires_grad)
        self._begin(visit, max(vocabulary, output.shape[-1] + 1), self._holders[table] - self._running)
        if output.requires_grad and _fits(output, visit.shape):
            output.register_hook(partial(_add, visit, "gradient"))
        return output

    def _begin(self, visit: Visit, too_wide: int, may_enter: set[nn.Module]) -> None:
        self._end_visit()
        self.visits.append(visit)
        self._open[_strand()] = _OpenVisit(visit, too_wide, may_enter)

    def _end_visit(self) -> None:
        opened = self._open.pop(_strand(), None)
        if opened is not None:
            self._close(opened)

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        if module not in self._known:
            self._meet(module)
        if self.last_stage is None and any(module in holders for holders in self._holders.values()):
            self._running.add(module)
            opened = self._open.get(_strand())
            if opened is not None and module in opened.may_enter:
                opened.may_enter.remove(module)
            else:
                self._end_visit()
        given = args[0] if args and isinstance(args[0], Tensor) else None
        is_forward = torch._C._current_graph_task_id() == -1
        if is_forward and module._parameters and given is not None and given.is_floating_point():
            self.last_module = module
            if module is self.last_stage:
                self._begin(Visit(None, tuple(given.shape[:-1]), given.requires_grad), given.shape[-1] + 1, set())
        if self.last_stage in (None, module):
            self._offer(given)

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._running.discard(module)
        tensor = _leading_tensor(output)
        if tensor is not None and tensor.dtype in HALF:
            self.half = tensor.dtype
        is_table = isinstance(module, nn.Embedding) or module in self._holders
        if module is not self.head and not is_table and self.last_stage is None:
            self._offer(tensor)

    def _meet(self, module: nn.Module) -> None:
        """Take in a module that is no part of the model, such as a wrapper, a loss or a reference model."""
        self.on_stranger(module)  # Before our hook is on it, or that would be kept as a part of its state.
        table = introspect.find_embedding(module)
        if table is not None and (table not in self._known or table in self._holders):
            self._watch_table(table, module)
        self._known.update(module.modules())

    def _offer(self, tensor: Tensor | None) -> None:
        """Take this tensor as the last hidden state so far, if it has a vector for each token of the open visit."""
        opened = self._open.get(_strand())
        if opened is None or tensor is None or tensor is opened.latest or not _fits(tensor, opened.visit.shape):
            return
        if tensor.shape[-1] >= opened.too_wide:
            return
        if opened.hook is not None:
            opened.hook.remove()
        opened.latest = tensor
        opened.hook = tensor.register_hook(partial(self._top, opened.visit)) if tensor.requires_grad else None

    def _top(self, visit: Visit, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        _add(visit, "top", gradient)
        if self.keeps_vectors:
            vectors = _by_entry(gradient, visit.shape).to("cpu", copy=True)
            visit.top = vectors if visit.top is None else visit.top + vectors
        return gradient * 0 if self.stops_top else None

    def _close(self, opened: _OpenVisit) -> None:
        visit = opened.visit
        if opened.latest is None or not _fits(opened.latest, visit.shape):  # A pipeline may have freed it.
            return
        _add(visit, "hidden" if visit.trained else "scored", opened.latest)
        if self.keeps_vectors and visit.trained:
            visit.hidden = _by_entry(opened.latest, visit.shape).cpu()


def _strand() -> tuple[int, int]:
    """Return what a module shares with the embedding before it. Checkpointing runs some again in the backward pass."""
    return threading.get_ident(), torch._C._current_graph_task_id()


def _leading_tensor(output: object) -> Tensor | None:
    if isinstance(output, Mapping):
        output = next(iter(output.values()), None)
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None


def _fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Return whether the tensor has a vector for each of these ids: in their shape, with time first, or flattened."""
    if not tensor.is_floating_point() or tensor.is_nested or tensor.ndim < 2 or tensor.shape[-1] < 2:
        return False
    axes = tuple(tensor.shape[:-1])
    size = int(np.prod(shape))
    return axes in (shape, shape[::-1], (size,), (1, size), (size, 1))


def _by_entry(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    vectors = whole(tensor.detach())
    if len(shape) == 2 and tuple(vectors.shape[:-1]) == shape[::-1] != shape:
        vectors = vectors.transpose(0, 1)
    return vectors.reshape(-1, vectors.shape[-1])


def _add(visit: Visit, channel: Channel, tensor: Tensor | None) -> None:
    if tensor is None:
        return
    vectors = _by_entry(tensor, visit.shape)
    with torch._C.DisableTorchFunction():
        vectors = exact(vectors)
        sketch = vectors @ _projection(vectors.shape[1], vectors.device)
    earlier = visit.sketches.get(channel)
    visit.sketches[channel] = sketch if earlier is None else earlier + sketch


@cache
def _projection(width: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal((width, SKETCH))).to(device)

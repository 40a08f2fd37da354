"""Putting a model, and the random state, back as they were found."""

import random
from collections import deque
from collections.abc import Callable, Collection, Iterator, MutableMapping, Set
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .distributed import sharding
from .distributed.lockstep import current, gives_gradients

T = TypeVar("T")
_CHANGEABLE = (dict, list, deque, Tensor, torch.Generator)
#: Larger tensors are weights or masks, and too costly to copy for each pass.
LARGEST_COPIED = 1 << 22


def entries_kept(*mappings: MutableMapping[Any, Any]) -> ExitStack:
    """Undo every assignment to these mappings, from now until the block ends.

    Ctrl-C may land anywhere, here too. So none is emptied to be refilled, and this is no generator: one that was left
    suspended would run when it is collected, and bring back a state that an outer block had already undone.
    """
    # Most are registries of hooks.
    empty = [live for live in mappings if not live]
    stack = ExitStack()
    saved = [(live, dict(live), not_ours(live)) for live in mappings if live]

    @stack.callback
    def put_back() -> None:
        for live in filter(None, empty):
            live.clear()
        for live, before, theirs in saved:
            for key in live.keys() - before.keys() - theirs:
                del live[key]
            for key, value in before.items():
                if live.get(key, live) is not value and key not in theirs:
                    live[key] = value

    return stack


def not_ours(attributes: object) -> Set[str]:
    """Return the attributes of a sharded module that its library looks after."""
    step = current()
    return frozenset() if step is None else step.own_attributes.get(id(attributes), frozenset())


def attributes_kept(*objects: Any) -> ExitStack:
    """Undo every assignment to the attributes of these objects, from now until the block ends."""
    return entries_kept(*(item.__dict__ for item in objects))


@contextmanager
def replaced(target: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes of `target`, and put back its own on any exit."""
    before = {name: vars(target)[name] for name in attributes if name in vars(target)}
    try:
        for name, value in attributes.items():
            setattr(target, name, value)
        yield
    finally:
        for name in attributes:
            if name in before:
                setattr(target, name, before[name])
            elif name in vars(target):
                delattr(target, name)


def preserved(model: nn.Module) -> ExitStack:
    """Undo changes to the modules' attributes, hooks and buffers, and to the containers and generators they hold."""
    modules = list(model.modules())
    mutable = []
    for module in modules:
        attributes = vars(module)
        theirs = not_ours(attributes)
        mutable += [
            value for name, value in attributes.items() if isinstance(value, _CHANGEABLE) and name not in theirs
        ]
    dicts = [value for value in mutable if isinstance(value, dict)]
    lists = [(value, list(value)) for value in mutable if isinstance(value, list | deque)]
    generators = [(value, value.get_state()) for value in mutable if isinstance(value, torch.Generator)]
    tensors = [*map(sharding.local, model.buffers()), *(value for value in mutable if type(value) is Tensor)]
    small = [tensor for tensor in tensors if not tensor.is_meta and tensor.numel() <= LARGEST_COPIED]
    copies = [(tensor, tensor.detach().clone()) for tensor in small]
    stack = entries_kept(*(module.__dict__ for module in modules), *dicts)

    @stack.callback
    def put_back() -> None:
        for live, items in lists:
            refill(live, items)
        for generator, state in generators:
            generator.set_state(state)
        for tensor, value in _changed(copies):
            tensor.data = tensor.data.copy_(value) if tensor.shape == value.shape else value

    return stack


def refill(live: list[Any] | deque[Any], items: list[Any]) -> None:
    if isinstance(live, list):
        live[:] = items
    else:
        live.clear()
        live.extend(items)


def _changed(copies: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Return the tensors that may no longer equal their copies. On an accelerator, copying is faster than asking."""
    dense = [(now, before) for now, before in copies if now.layout == torch.strided]
    resized = [(now, before) for now, before in dense if now.shape != before.shape or now.dtype != before.dtype]
    alike = [(now, before) for now, before in dense if now.shape == before.shape and now.dtype == before.dtype]
    return resized + [(now, before) for now, before in alike if _is_plain_and_far(now) or _differs(now, before)]


def _is_plain_and_far(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.is_contiguous() and not tensor.is_inference()
    return is_plain and tensor.device != torch.device("cpu")


def _differs(now: Tensor, before: Tensor) -> bool:
    return not torch.equal(now.detach(), before.to(now.device))


def modes_kept() -> ExitStack:
    """Take off any of torch's modes that Ctrl-C left on this thread, by landing between its push and its block."""
    operations = torch._C._len_torch_dispatch_stack()
    functions = torch._C._len_torch_function_stack()
    stack = ExitStack()

    @stack.callback
    def put_back() -> None:
        while torch._C._len_torch_dispatch_stack() > operations:
            torch._C._pop_torch_dispatch_stack(None)
        while torch._C._len_torch_function_stack() > functions:
            torch._C._pop_torch_function_stack()

    return stack


class _Holder(nn.Module):
    """Lets `functional_call` span whole passes: checkpointing runs the forward again during the backward."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def with_own_leaves(model: nn.Module, work: Callable[[], T], *, trainable: Collection[str] = ()) -> T:
    """Do `work` while the model holds new parameters over the same memory, frozen unless named in `trainable`.

    So no `.grad` or `requires_grad` of the user's is touched, and no hook of DDP fires. Tensors made under
    `inference_mode` cannot enter a graph, and an embedding with `max_norm` rescales its weight, so those are copied.
    A sharded model's library holds on to its parameters, so those are frozen in place.
    """
    if sharding.is_sharded(model):
        with preserved(model), _frozen_in_place(model, trainable if gives_gradients() else ()):
            return work()
    leaves: dict[str, Tensor] = {
        name: usable(buffer) for name, buffer in model.named_buffers() if buffer.is_inference()
    }
    rescaled = {module.weight for module in model.modules() if isinstance(module, nn.Embedding) and module.max_norm}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or parameter.is_inference() or name in trainable or parameter in rescaled:
            values = parameter.detach().clone() if parameter in rescaled else usable(parameter)
            leaves[name] = nn.Parameter(values, requires_grad=name in trainable)
            vars(leaves[name]).update(vars(parameter))
    with preserved(model):
        for attributes in map(vars, model.modules()):
            for name, value in list(attributes.items()):
                if isinstance(value, Tensor) and value.is_inference():
                    attributes[name] = usable(value)
        by_path = {f"model.{name}": leaf for name, leaf in leaves.items()}
        return torch.func.functional_call(_Holder(model), by_path, (work,))


@contextmanager
def _frozen_in_place(model: nn.Module, trainable: Collection[str]) -> Iterator[None]:
    sharding.rest(model)
    wanted = {id(parameter) for name, parameter in model.named_parameters() if name in trainable}
    saved = [(parameter, parameter.requires_grad, parameter.grad) for parameter in sharding.parameters_at_rest(model)]
    hooks: list[Any] = []
    for parameter, _, _ in saved:
        hooks += filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks))
    try:
        with entries_kept(*hooks):
            if wanted:  # A gradient hook may step an optimizer.
                for registry in hooks:
                    registry.clear()
            for parameter, _, _ in saved:
                parameter.requires_grad_(id(parameter) in wanted)
                if id(parameter) in wanted:
                    parameter.grad = None
            sharding.note_trainable(model)
            yield
    finally:
        sharding.rest(model)
        for parameter, required, gradient in saved:
            parameter.requires_grad_(required)
            if id(parameter) in wanted:
                parameter.grad = gradient
        sharding.note_trainable(model)


def usable(tensor: Tensor) -> Tensor:
    """Return the tensor, outside any graph, in a form that autograd accepts."""
    return tensor.detach().clone() if tensor.is_inference() else tensor.detach()


def accelerators(model: nn.Module) -> list[torch.device]:
    devices = {parameter.device for parameter in model.parameters()} | {sharding.compute_device(model)}
    return [device for device in devices if device is not None and device.type not in ("cpu", "meta")]


@contextmanager
def random_state_kept(devices: list[torch.device], *, seed: int | None = None) -> Iterator[None]:
    """Put back the random state of Python, NumPy and torch. With `seed`, start from a known one."""
    python = random.getstate()
    numpy = np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed)
                for device in devices:  # torch.manual_seed would also seed devices that the model is not on.
                    state = torch.Generator(device).manual_seed(seed).get_state()
                    torch.get_device_module(device).set_rng_state(state, device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

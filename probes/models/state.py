"""Context managers that put a model, and the random state, back as they were found."""

import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

_REGISTRIES = (
    "_buffers",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)
_NOISE = re.compile(r"dropout|drop_?(prob|rate|path)|pdrop|layerdrop|jitter|neftune_noise_alpha")
#: Larger buffers are weights in all but name (quantized layers), and too costly to copy for each pass.
_LARGEST_COPIED = 1 << 22


@contextmanager
def attributes_kept(*objects: Any) -> Iterator[None]:
    """Undo every assignment to an attribute of these objects."""
    saved = [(vars(item), dict(vars(item))) for item in objects]
    try:
        yield
    finally:
        for live, before in saved:
            live.clear()
            live.update(before)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Undo changes to the modules' attributes, mode, hooks and buffers."""
    modules = list(model.modules())
    registries = [(vars(m)[name], copy(vars(m)[name])) for m in modules for name in _REGISTRIES]
    small = [b for b in model.buffers() if not b.is_meta and b.numel() <= _LARGEST_COPIED]
    values = [(buffer, buffer.detach().clone()) for buffer in small]
    try:
        with attributes_kept(*modules):
            yield
    finally:
        for live, before in registries:
            live.clear()
            live.update(before)
        for buffer, value in values:
            if not torch.equal(buffer, value):
                buffer.data = buffer.data.copy_(value) if buffer.shape == value.shape else value


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No parameter takes a gradient. They are found again by name, since offloading replaces them."""
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    try:
        for parameter in model.parameters():
            parameter.requires_grad_(False)
        yield
    finally:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in trainable)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and other training noise, and leave `training` as it is."""
    functional = torch.nn.functional
    dropout, attention = functional.dropout, functional.scaled_dot_product_attention

    def no_dropout(input: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return dropout(input, 0.0, False)

    def quiet_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        elif "dropout_p" in kwargs:
            kwargs["dropout_p"] = 0.0
        return attention(*args, **kwargs)

    with ExitStack() as stack:
        # A rate may be written into the call itself, where no attribute holds it.
        stack.enter_context(patch.object(functional, "dropout", no_dropout))
        stack.enter_context(patch.object(functional, "scaled_dot_product_attention", quiet_attention))
        for module in model.modules():
            is_dropout = re.search("Drop(out|Path)", type(module).__name__)
            for name, value in list(vars(module).items()):
                if type(value) in (float, int) and (_NOISE.search(name) or (is_dropout and name == "p")):
                    stack.callback(setattr, module, name, value)
                    setattr(module, name, type(value)(0))
        yield


def accelerators(model: nn.Module) -> list[torch.device]:
    return list({p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")})


@contextmanager
def random_state_kept(devices: list[torch.device], *, seed: int | None = None) -> Iterator[None]:
    """Put back the random state of Python, NumPy and torch. With `seed`, start from a known one."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    others = [torch.get_device_module(device).get_rng_state(device) for device in devices]

    def set_others(states: list[torch.Tensor]) -> None:
        for device, state in zip(devices, states, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            set_others([torch.Generator(device).manual_seed(seed).get_state() for device in devices])
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        set_others(others)

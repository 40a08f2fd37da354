"""Reaching a model's last hidden state, through which a loss reaches the layers below."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..layout.modes import Batch
from ..layout.pytrees import first_tensor_in
from . import introspect
from .call import Call
from .lm_head import is_column_parallel, vocabulary_head


def hook_last_hidden_state(
    model: nn.Module, head: nn.Module | None, shape: tuple[int, ...], change: Callable[[Tensor], Tensor]
) -> RemovableHandle | None:
    """Pass the next hidden state for tokens of this shape through `change`. None if the model shows none.

    A fused loss never calls the head, so the backbone's output is taken where there is a backbone.
    """
    done = False

    def changed(hidden: object) -> Tensor | None:
        nonlocal done
        if done or not isinstance(hidden, Tensor) or hidden.ndim != 3 or tuple(hidden.shape[:2]) != tuple(shape):
            return None
        done = True
        return change(hidden)

    def after_backbone(module: nn.Module, args: Any, output: Any) -> Any:
        old = first_tensor_in(output)
        new = changed(old)
        return None if new is None else _substituted(output, old, new)

    def before_head(module: nn.Module, args: Any) -> Any:
        if not args:
            return None
        if is_column_parallel(module):
            new = changed(args[0].transpose(0, 1))
            return None if new is None else (new.transpose(0, 1).contiguous(), *args[1:])
        new = changed(args[0])
        return None if new is None else (new, *args[1:])

    backbone = backbone_of(model)
    if backbone is not None:
        return backbone.register_forward_hook(after_backbone, prepend=True)
    return None if head is None else head.register_forward_pre_hook(before_head)


def backbone_of(model: nn.Module) -> nn.Module | None:
    """Return the transformers model whose output is the last hidden state."""
    core = introspect.find_core(model)
    if core is None or (core.base_model is core and core.can_generate()):
        return None
    return core.base_model


class _Reached(BaseException):
    """Carries the last hidden state out. This is not an Exception, so that no handler in the model swallows it."""


def up_to_last_hidden_state(call: Call) -> Call:
    """Return the same call, stopped at its last hidden state, which it then returns."""
    head = vocabulary_head(call)

    def stop(hidden: Tensor) -> Tensor:
        raise _Reached(hidden)

    def forward(model: nn.Module, batch: Batch) -> Any:
        with hook_last_hidden_state(model, head, batch[call.key].shape[:2], stop) or nullcontext():
            try:
                return call.invoke(batch)
            except _Reached as reached:
                return reached.args[0]

    return replace(call, forward=forward)


def _substituted(output: Any, old: Any, new: Tensor) -> Any:
    """Return the output with `new` wherever it held `old`, which is also the last of its `hidden_states`."""
    if output is old:
        return new
    if type(output) in (tuple, list):
        return type(output)(_substituted(item, old, new) for item in output)
    if isinstance(output, dict):
        for key in list(output):
            output[key] = _substituted(output[key], old, new)
    return output

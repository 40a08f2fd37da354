"""Finding the module that scores the next token, also in a model that does not declare it."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..layout.pytrees import tensors_in
from . import introspect
from .call import Call
from .distributed.sharding import is_sharded
from .runner import Runner

_HEADS: "WeakKeyDictionary[Call, nn.Module | None]" = WeakKeyDictionary()


def likely_head(model: nn.Module) -> nn.Module | None:
    """Guess the head without running the model: as declared, else the last linear layer as wide as the vocabulary."""
    return _declared_head(model) or next(reversed(_as_wide_as_vocabulary(model)), None)


def vocabulary_head(call: Call) -> nn.Module | None:
    """Return the declared head, else a linear layer as wide as the vocabulary whose output no other layer reads."""
    model = call.model
    if _declared_head(model) or not _as_wide_as_vocabulary(model) or is_sharded(model):
        return likely_head(model)
    if call not in _HEADS:
        try:
            _HEADS[call] = call.run_preserving_state(lambda: _head_by_running(call))
        except Exception:  # The probes meet the same failure, and report it.
            _HEADS[call] = None
    return _HEADS[call]


def _declared_head(model: nn.Module) -> nn.Module | None:
    return introspect.part(introspect.find_core(model), "get_output_embeddings")


def _as_wide_as_vocabulary(model: nn.Module) -> list[nn.Module]:
    size = getattr(introspect.find_embedding(model), "num_embeddings", None)
    return [module for module in model.modules() if size is not None and _output_width(module) == size]


def _output_width(module: nn.Module) -> int | None:
    if isinstance(module, nn.Linear):
        return module.out_features
    return vars(module)["output_size"] if is_column_parallel(module) else None


def is_column_parallel(module: nn.Module) -> bool:
    """Return whether it is a linear layer of Megatron's kind. That takes [tokens, rows, width], and returns a pair."""
    return {"input_size", "output_size", "gather_output"} <= vars(module).keys()


def scoring_head(call: Call) -> nn.Module | None:
    """Return the head in a form that takes hidden states and returns scores. None if this rank has only a part."""
    head: Any = vocabulary_head(call)
    if head is None or not is_column_parallel(head):
        return head
    # A tied head has no weight, and is handed the embedding's in each call.
    weight: Any = getattr(call.embedding, "weight", None) if head.weight is None else head.weight
    if weight is None or weight.shape != (head.output_size, head.input_size):
        return None
    linear = nn.Linear(head.input_size, head.output_size, bias=False, device="meta")
    linear.weight = weight
    linear.bias = head.bias
    return linear


def _head_by_running(call: Call) -> nn.Module | None:
    """Return the last layer to run that is as wide as the vocabulary, unless a later layer reads its output.

    A hidden layer may have that width by chance. Changing its output then changes what a later layer gets.
    """
    candidates = _as_wide_as_vocabulary(call.model)
    last: nn.Module | None = None
    later_inputs: list[Tensor] = []

    def note(module: nn.Module, args: Any, output: Any) -> None:
        nonlocal last
        if module in candidates:
            last = module
            later_inputs.clear()
        else:
            later_inputs.extend(value.detach().float().norm().cpu() for value in tensors_in(args).values())

    for module in list(call.model.modules())[1:]:
        if module in candidates or (module._parameters and not module._modules):
            module.register_forward_hook(note)
    runner = Runner(call, 0)
    runner.raw_pass()
    if last is None:  # A fused loss takes the head's weight, and never calls it.
        return candidates[-1]
    before = list(later_inputs)
    if before:
        last.register_forward_hook(lambda module, args, output: tree_map_only(Tensor, lambda x: 2 * x + 1, output))
        runner.raw_pass()
    is_unread = len(before) == len(later_inputs) and all(map(torch.equal, before, later_inputs))
    return last if is_unread else None

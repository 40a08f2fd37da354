"""TRL's tree attention: a reference kernel under it, and the model's ordinary attention for an example alone."""

from collections.abc import Mapping
from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from torch import nn

from ..layout.trl_tree import has_chains
from . import introspect
from .reference_attention import flash_varlen
from .state import replaced

#: The name under which TRL registers it, and the module that holds it.
BACKEND = "tree_fa3"
MODULE = "trl.trainer.async_grpo_trainer"
_CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")


def reference_patches() -> list[tuple[Any, dict[str, Any]]]:
    """Return TRL's module, with the attributes that put the reference varlen kernel in the place of flash."""
    kernel = SimpleNamespace(flash_attn_varlen_func=flash_varlen)
    return [(import_module(MODULE), {"_flash_attn": lambda *_: kernel, "get_target_dtype": lambda *_: None})]


def ordinary_attention_if_alone(core: Any, batch: Mapping[str, Any]) -> ExitStack:
    """Switch a model under tree attention to its ordinary one, for a batch that has neither a tree nor positions.

    Given no tree, TRL's attention builds no mask and caps no score. An example alone would lose its sliding window.
    """
    stack = ExitStack()
    if introspect.backend(core) != BACKEND or has_chains(batch) or batch.get("position_ids") is not None:
        return stack
    caps_scores = introspect.setting(core.config, "attn_logit_softcapping")
    backend = "sdpa" if getattr(core, "_supports_sdpa", False) and not caps_scores else "eager"
    configs = {id(module.config): module.config for module in core.modules() if hasattr(module, "config")}
    for config in configs.values():
        if getattr(config, "_attn_implementation_internal", None) == BACKEND:
            stack.enter_context(replaced(config, _attn_implementation_internal=backend))
    if backend == "eager":  # A layer that is run again in the backward pass would fall back to sdpa there.
        _without_checkpointing(core, stack)
    return stack


def _without_checkpointing(model: nn.Module, stack: ExitStack) -> None:
    for module in model.modules():
        for name in _CHECKPOINTING:
            if vars(module).get(name) is True:
                stack.enter_context(replaced(module, **{name: False}))

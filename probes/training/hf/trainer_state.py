"""Setting a Trainer up as `train()` does, and undoing that and whatever a step changes."""

import copy
import random
import site
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...runtime import introspect
from ...runtime.state import LARGEST_COPIED, accelerators, attributes_kept, entries_kept, preserved, random_state_kept

#: Metrics and logs lie this deep in a trainer's dicts and lists. A container with more items is not looked into.
_DEPTH = 4
_MOST_ITEMS = 256
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages())


def models_of(trainer: Any) -> dict[str, nn.Module]:
    """Return every module that the trainer holds, by the attribute that holds it. The trained one comes first."""
    held: dict[str, Any] = {"model": trainer.model}
    for name, value in vars(trainer).items():
        if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            held |= {name if key is None else f"{name}[{key!r}]": item for key, item in items}
        else:
            held[name] = value
    models: dict[str, nn.Module] = {}
    for name, value in sorted(held.items(), key=lambda entry: (entry[0] != "model", "[" in entry[0])):
        if not isinstance(value, nn.Module):
            continue
        is_part_of_another = any(introspect.unwrap(value) in model.modules() for model in models.values())
        if not is_part_of_another:
            models[name] = value
    return models


@contextmanager
def undisturbed(trainer: Any) -> Iterator[None]:
    """Set the trainer up as `train()` does, and afterwards put it and its models back as they were."""
    args = trainer.args
    accelerator = trainer.accelerator
    models = nn.ModuleList([trainer.model_wrapped, *models_of(trainer).values()])
    configs = {id(module.config): module.config for module in models.modules() if hasattr(module, "config")}
    with ExitStack() as stack:
        stack.enter_context(random_state_kept(accelerators(models)))
        kept = [args, accelerator, accelerator.gradient_state, *configs.values()]
        stack.enter_context(attributes_kept(*(item for item in kept if hasattr(item, "__dict__"))))
        stack.enter_context(tallies_kept(trainer))
        stack.enter_context(preserved(models))
        accelerator._dataloaders = []
        trainer._eval_dataloaders = {}
        trainer.log = lambda *_, **__: None
        args.report_to = []
        # The collator is watched in this process.
        args.dataloader_num_workers = 0
        args.dataloader_persistent_workers = False
        args.dataloader_prefetch_factor = None
        args.dataloader_multiprocessing_context = None
        if not trainer.is_in_train:
            _enable_checkpointing(trainer)
        # TRL's activation offloading holds what a forward pass saved until a backward pass, which a probe may not make.
        for name, value in list(vars(trainer).items()):
            if isinstance(value, torch.autograd.graph.saved_tensors_hooks):
                setattr(trainer, name, nullcontext())
        stack.enter_context(accelerator.autocast())
        # A cast that autocast keeps from a call without gradients would cut the next call's graph.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def _enable_checkpointing(trainer: Any) -> None:
    """Switch checkpointing on if the arguments ask for it. Its name depends on the version of transformers."""
    args = trainer.args
    name = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    if not getattr(args, name):
        return
    given = getattr(args, f"{name}_kwargs") or {}
    options = {key: value for key, value in given.items() if key not in ("every_n_layers", "offload")}
    getattr(trainer.model, f"{name}_enable")(options or None)


def tallies_kept(trainer: Any) -> ExitStack:
    """Undo what a step does to the trainer's metrics, counters, buffers and generators, and its reward functions'."""
    stack = ExitStack()
    visited: set[int] = set()

    def keep(value: object, depth: int) -> None:
        if id(value) in visited or not depth:
            return
        visited.add(id(value))
        items = _restore_on_exit(value, stack)
        if len(items) <= _MOST_ITEMS:
            for item in items:
                keep(item, depth - 1)

    rewards = [reward for reward in getattr(trainer, "reward_funcs", ()) if not isinstance(reward, nn.Module)]
    for owner in (trainer, trainer.state, trainer.control, *rewards):
        attributes = getattr(owner, "__dict__", None)
        if not isinstance(attributes, dict):
            continue
        stack.enter_context(entries_kept(attributes))
        for name, value in attributes.items():
            if "dataset" not in name:
                keep(value, _DEPTH)
            if isinstance(value, Iterator):
                with suppress(Exception):  # It may be the user's, and a generator cannot be copied.
                    attributes[name] = copy.deepcopy(value)
    return stack


def _is_users_own(value: object) -> bool:
    """Return whether the user's code defines this object's class. A library may share its objects with threads."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
    is_library = type(value).__module__.partition(".")[0] in sys.stdlib_module_names or file.startswith(_LIBRARIES)
    return hasattr(value, "__dict__") and not is_library and not isinstance(value, nn.Module | type)


def _restore_on_exit(value: Any, stack: ExitStack) -> list[Any]:
    """Have `stack` put the value back as it is now, and return what it holds."""
    if _is_users_own(value):
        value = vars(value)
    if isinstance(value, dict):
        stack.enter_context(entries_kept(value))
        return list(value.values())
    if isinstance(value, list | deque):
        items = list(value)
        stack.callback(value.extend, items)
        stack.callback(value.clear)
        return items
    if type(value) is set:
        stack.callback(value.update, set(value))
        stack.callback(value.clear)
    elif type(value) is Tensor and value.numel() <= LARGEST_COPIED and not value.is_inference():
        stack.callback(value.data.copy_, value.detach().clone())
    elif type(value) in (torch.Generator, np.random.RandomState):
        stack.callback(value.set_state, value.get_state())
    elif type(value) is random.Random:
        stack.callback(value.setstate, value.getstate())
    elif isinstance(value, np.random.Generator):
        stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    return []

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
    """Every module that the trainer holds, by the attribute that holds it. The trained one comes first."""
    held: dict[str, Any] = {"model": trainer.model}
    for name, value in vars(trainer).items():
        if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            held |= {name if key is None else f"{name}[{key!r}]": item for key, item in items}
        else:
            held[name] = value
    models: dict[str, nn.Module] = {}
    for name, value in sorted(held.items(), key=lambda entry: (entry[0] != "model", "[" in entry[0])):
        if isinstance(value, nn.Module) and not any(
            introspect.unwrap(value) in each.modules() for each in models.values()
        ):
            models[name] = value
    return models


@contextmanager
def undisturbed(trainer: Any) -> Iterator[None]:
    model = trainer.model
    args = trainer.args
    accelerator = trainer.accelerator
    models = nn.ModuleList([trainer.model_wrapped, *models_of(trainer).values()])
    configs = {id(m.config): m.config for m in models.modules() if hasattr(m, "config") and m.config is not None}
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
        args.dataloader_prefetch_factor = args.dataloader_multiprocessing_context = None
        kind = "activation" if hasattr(args, "activation_checkpointing") else "gradient"
        if getattr(args, f"{kind}_checkpointing") and not trainer.is_in_train:
            options = dict(getattr(args, f"{kind}_checkpointing_kwargs") or {})
            options = {key: value for key, value in options.items() if key not in ("every_n_layers", "offload")}
            getattr(model, f"{kind}_checkpointing_enable")(options or None)
        # TRL's activation offloading holds what a forward pass saved until a backward pass, which a probe may not make.
        for name, value in list(vars(trainer).items()):
            if isinstance(value, torch.autograd.graph.saved_tensors_hooks):
                setattr(trainer, name, nullcontext())
        stack.enter_context(accelerator.autocast())
        # A cast that autocast keeps from a call without gradients would cut the next call's graph.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def tallies_kept(trainer: Any) -> ExitStack:
    """Undo what a step does to the trainer's metrics, counters, buffers and generators, and its reward functions'."""
    stack = ExitStack()
    seen = set[int]()

    def keep(value: Any, depth: int) -> None:
        if id(value) in seen or not depth:
            return
        seen.add(id(value))
        items = _saved(value, stack)
        for item in items if len(items) <= _MOST_ITEMS else ():
            keep(item, depth - 1)

    rewards = [each for each in getattr(trainer, "reward_funcs", ()) if not isinstance(each, nn.Module)]
    for owner in (trainer, trainer.state, trainer.control, *rewards):
        attributes = getattr(owner, "__dict__", None)
        if isinstance(attributes, dict):
            stack.enter_context(entries_kept(attributes))
            for name, value in attributes.items():
                keep(value, 0 if "dataset" in name else _DEPTH)
                if isinstance(value, Iterator):
                    with suppress(Exception):  # A generator cannot be copied.
                        attributes[name] = copy.deepcopy(value)
    return stack


def _is_users_own(value: Any) -> bool:
    """A library's objects may be shared with threads of its own, so only the user's are looked into."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
    is_library = type(value).__module__.partition(".")[0] in sys.stdlib_module_names or file.startswith(_LIBRARIES)
    return hasattr(value, "__dict__") and not is_library and not isinstance(value, nn.Module | type)


def _saved(value: Any, stack: ExitStack) -> list[Any]:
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
    if type(value) is Tensor and value.numel() <= LARGEST_COPIED and not value.is_inference():
        stack.callback(value.data.copy_, value.detach().clone())
    elif type(value) in (torch.Generator, np.random.RandomState):
        stack.callback(value.set_state, value.get_state())
    elif type(value) is random.Random:
        stack.callback(value.setstate, value.getstate())
    elif isinstance(value, np.random.Generator):
        stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    return []

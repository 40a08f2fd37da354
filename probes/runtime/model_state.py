"""The settings that a model had when it was called: train or eval, autocast, the cache, active adapters."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from .introspect import input_device
from .state import (
    entries_kept,
    not_ours,
)


@dataclass(frozen=True, eq=False)
class ModelState:
    """How a model stood when it was called."""

    #: For each module and config, its plain attributes: train or eval, the cache, checkpointing, adapters.
    switches: list[tuple[dict[str, Any], dict[str, Any]]]
    device_type: str
    autocast: torch.dtype | None
    #: Whether gradients were on. Models read that: checkpointing turns the cache off only while they are.
    grad: bool = True

    @classmethod
    def of(cls, model: nn.Module, *, grad: bool = True) -> "ModelState":
        """Record the model's settings, and those of autocast, as they are now."""
        configs = {}
        for module in model.modules():
            config = getattr(module, "config", None)
            if hasattr(config, "__dict__"):
                configs[id(config)] = config
        switches = []
        for holder in (*model.modules(), *configs.values()):
            live = vars(holder)
            settings = {name: copy(value) for name, value in live.items() if _is_setting(value)}
            switches.append((live, settings))
        device_type = input_device(model).type
        autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        return cls(switches, device_type, autocast, grad)

    @cached_property
    def signature(self) -> int:
        """A hash that is equal for two calls of one model under the same switches.

        Numbers are left out, since they may be counters.
        """
        named = []
        for _, settings in self.switches:
            named += [(name, value) for name, value in settings.items() if type(value) not in (int, float)]
        return hash((self.grad, repr(named)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model these settings for the block."""
        autocast = torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None)
        with entries_kept(*(live for live, _ in self.switches)), autocast:
            for live, values in self.switches:
                changed = [key for key in values.keys() - not_ours(live) if not _holds(live, key, values[key])]
                live.update({key: copy(values[key]) for key in changed})
            yield


def _is_setting(value: object) -> bool:
    """Return whether it is a plain value, a list of names such as the active adapters, or a number for each name."""
    if type(value) is list:
        return bool(value) and all(type(item) is str for item in value)
    if type(value) is dict:
        return bool(value) and all(type(item) is float for item in value.values())
    return type(value) in (bool, str, int, float)


def _holds(live: dict[str, Any], key: str, value: object) -> bool:
    return _is_setting(live.get(key)) and live[key] == value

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
        configs = {id(m.config): m.config for m in model.modules() if hasattr(getattr(m, "config", None), "__dict__")}
        holders = [vars(item) for item in (*model.modules(), *configs.values())]
        switches = [(live, {k: copy(v) for k, v in live.items() if _is_setting(v)}) for live in holders]
        kind = input_device(model).type
        return cls(switches, kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None, grad)

    @cached_property
    def signature(self) -> int:
        """Equal for two calls of one model under the same switches. Numbers are left out, since they may count."""
        named = [(k, v) for _, values in self.switches for k, v in values.items() if type(v) not in (int, float)]
        return hash((self.grad, repr(named)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        autocast = torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None)
        with entries_kept(*(live for live, _ in self.switches)), autocast:
            for live, values in self.switches:
                changed = [key for key in values.keys() - not_ours(live) if not _holds(live, key, values[key])]
                live.update({key: copy(values[key]) for key in changed})
            yield


def _is_setting(value: Any) -> bool:
    """A plain value, a list of names such as the active adapters, or a number for each such name."""
    if type(value) is list:
        return bool(value) and all(type(item) is str for item in value)
    if type(value) is dict:
        return bool(value) and all(type(item) is float for item in value.values())
    return type(value) in (bool, str, int, float)


def _holds(live: dict[str, Any], key: str, value: Any) -> bool:
    return _is_setting(live.get(key)) and live[key] == value

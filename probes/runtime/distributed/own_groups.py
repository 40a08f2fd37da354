"""Keeping a process group of our own for as long as the world lasts, and no longer."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch.distributed as dist


def once_per_world(make_group: Callable[[], Any]) -> Callable[[], Any]:
    """Cache the process group, or the None, that a function returns.

    Only torch keeps the group alive, so that `destroy_process_group` ends its threads and sockets.
    """
    groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any] | None] = weakref.WeakKeyDictionary()

    @wraps(make_group)
    def cached() -> Any:
        world = dist.group.WORLD
        if world not in groups:
            group = make_group()
            groups[world] = None if group is None else weakref.ref(group)
        reference = groups[world]
        return None if reference is None else reference()

    return cached

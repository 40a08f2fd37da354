"""Agreeing on a number across the ranks at every step, without waiting for an accelerator."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from . import sharding
from .exiting import wait_for_gloo_at_exit
from .own_groups import once_per_world


class HostGroup:
    """All ranks, connected through their hosts. Every rank must make one at the same point."""

    def __init__(self) -> None:
        self.size = dist.get_world_size() if sharding.has_ranks() else 1
        if self.size > 1:
            _gloo_group()  # Made here, where all ranks are at the same point.

    def largest(self, number: int) -> tuple[int, int]:
        """Return the largest number that any rank passed, and the last rank that passed it."""
        if self.size == 1:
            return number, 0
        group = _gloo_group()
        device = "cpu" if group is not None else torch.accelerator.current_accelerator()
        packed = torch.tensor([number * self.size + dist.get_rank()], device=device)
        dist.all_reduce(packed, dist.ReduceOp.MAX, group)
        return divmod(int(packed), self.size)


@once_per_world
def _gloo_group() -> Any:
    """Return a group of all ranks that takes tensors on the host. None where torch cannot make one."""
    wait_for_gloo_at_exit()
    if "gloo" in dist.get_backend() or "mpi" in dist.get_backend():
        return dist.group.WORLD
    group = None
    with suppress(RuntimeError):
        group = dist.new_group(backend="gloo")
    have_one = [None] * dist.get_world_size()
    dist.all_gather_object(have_one, group is not None)
    return group if all(have_one) else None

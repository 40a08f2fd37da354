"""What the ranks tell each other between two runs of the user's step."""

from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ...runtime.distributed.exiting import wait_for_gloo_at_exit
from ...runtime.distributed.own_groups import once_per_world
from ...runtime.distributed.sharding import has_ranks

T = TypeVar("T")


class Peers:
    """All ranks, in a group of our own on the hosts, so that no message of ours can meet one of the step's.

    Every rank must make the same calls.
    """

    def __init__(self) -> None:
        self.size = dist.get_world_size() if has_ranks() else 1
        self.rank = dist.get_rank() if has_ranks() else 0
        self._group = _own_group() if self.size > 1 else None
        if has_ranks():
            wait_for_gloo_at_exit()

    def gather(self, value: T) -> list[T]:
        """Return each rank's value."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def from_rank(self, rank: int, value: T) -> T:
        """Return the value of this rank."""
        sent: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(sent, rank, self._group)
        return sent[0]

    def any(self, flag: object) -> bool:
        return any(self.gather(bool(flag)))

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Add an array up over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(values), group=self._group)
        return values

    def meet_after(self, error: Exception | None, patience: float) -> None:
        """Wait until every rank is out of the step.

        Where it failed on this rank alone, the others may be waiting inside it. Then the error is raised, so that the
        launcher ends them.
        """
        if self.size == 1:
            return
        work: Any = dist.all_reduce(torch.zeros(1), group=self._group, async_op=True)
        if error is None:
            work.wait()
            return
        try:
            work.wait(timedelta(seconds=patience))
        except RuntimeError:
            raise error from None


@once_per_world
def _own_group() -> Any:
    return dist.new_group(backend="gloo")

"""Which batch a model is probed on where several devices share the work: each rank's, or each replica's."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from ...layout.layout import Layout
from ...layout.pytrees import fingerprint
from ..call import Call
from .lockstep import current, following, from_every_rank, from_leader, in_step, is_following

T = TypeVar("T")


def on_each_replica(call: Call, work: Callable[[Call], T]) -> list[T]:
    """What `work` gives on this rank's batch, or on each replica's rows of it."""
    with in_step(call.model):
        if current() is not None and not is_following():
            return [_in_turns(call, work)]
        return [work(share) for share in _shares(call)]


def _in_turns(call: Call, work: Callable[[Call], T]) -> T:
    """All ranks probe each rank's batch together, and equal batches once."""
    batches = from_every_rank(fingerprint({**call.batch, " owner": call.layout.owner}))
    done = {}
    for name in dict.fromkeys(batches):
        with following(batches.index(name)):
            done[name] = work(call.with_batch(*from_leader((call.batch, call.layout), call.tokens.device)))
    return done[batches[dist.get_rank()]]


def _shares(call: Call) -> list[Call]:
    """As `nn.DataParallel` deals them. Flash attention reads positions only where it gets one row."""
    owners = call.layout.owner.chunk(call.replicas)
    if len(owners) == 1:
        return [call]
    batches = dealt(call.batch, call.replicas, len(owners))
    sources = [None] * len(owners) if call.source is None else call.source.chunk(call.replicas)

    def renumbered(owner: Tensor | None) -> Tensor | None:
        return None if owner is None else Layout.parse(owner, owner.shape).owner

    shares = [share for share in zip(batches, owners, sources, strict=True) if (share[1] >= 0).any()]
    return [
        call.with_batch(batch).with_rebuilt_layout(batch, renumbered(own), renumbered(read))
        for batch, own, read in shares
    ]


def dealt(values: Any, replicas: int, used: int) -> list[Any]:
    def part(number: int) -> Callable[[Tensor], Tensor]:
        return lambda tensor: tensor.chunk(replicas)[number] if tensor.ndim else tensor

    return [tree_map_only(Tensor, part(number), values) for number in range(used)]


class OneReplicaAtATime(nn.DataParallel):
    """Deals out the rows and joins the outputs as `nn.DataParallel` does, on one device and in this thread."""

    def __init__(self, module: nn.Module, replicas: int) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.replicas = replicas
        self.device_ids = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in tree_flatten((args, kwargs))[0] if isinstance(each, Tensor) and each.ndim]
        shares = dealt((args, kwargs), self.replicas, min(len(tensor.chunk(self.replicas)) for tensor in tensors))
        flattened = [tree_flatten(self.module(*given, **named)) for given, named in shares]
        joined = [_joined(parts) for parts in zip(*(leaves for leaves, _ in flattened), strict=True)]
        return flattened[0][1].unflatten(joined)


def _joined(parts: tuple[Any, ...]) -> Any:
    return torch.cat(torch.atleast_1d(list(parts))) if isinstance(parts[0], Tensor) else parts[0]

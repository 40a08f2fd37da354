"""Which batch a model is probed on where several devices share the work: each rank's, or each replica's."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from ...errors import CannotProbe
from ...layout.layout import Layout
from ...layout.pytrees import fingerprint
from ..call import Call
from .lockstep import current, following, from_every_rank, from_leader, in_step, is_following

T = TypeVar("T")


def on_each_replica(call: Call, work: Callable[[Call], T]) -> list[T]:
    """Return what `work` gives on this rank's batch, or on each replica's rows of it."""
    with in_step(call.model):
        if current() is not None and not is_following():
            return [_in_turns(call, work)]
        return [work(replica_call) for replica_call in _replica_calls(call)]


def _in_turns(call: Call, work: Callable[[Call], T]) -> T:
    """Probe each rank's batch on all ranks together, and return the result for this rank's.

    Equal batches are probed once.
    """
    fingerprints = from_every_rank(
        fingerprint({**call.batch, " owner": call.layout.owner, " parent": call.layout.parent})
    )
    results = {}
    for digest in dict.fromkeys(fingerprints):
        with following(fingerprints.index(digest)):
            batch, layout = from_leader((call.batch, call.layout), call.tokens.device)
            results[digest] = work(call.with_batch(batch, layout))
    return results[fingerprints[dist.get_rank()]]


def _replica_calls(call: Call) -> list[Call]:
    """Split the call by rows, as `nn.DataParallel` does. Flash attention reads positions only on one row."""
    owners = call.layout.owner.chunk(call.replicas)
    if len(owners) == 1:
        return [call]
    if call.layout.is_tree:
        raise CannotProbe("A tree cannot be followed through nn.DataParallel. Check the model inside it.")
    batches = _scattered(call.batch, call.replicas, len(owners))
    sources = [None] * len(owners) if call.source is None else call.source.chunk(call.replicas)

    calls = []
    for batch, real, owner, source in zip(batches, call.layout.real.chunk(call.replicas), owners, sources, strict=True):
        if real.any():
            calls.append(call.with_batch(batch).with_rebuilt_layout(batch, _renumbered(owner), _renumbered(source)))
    return calls


def _renumbered(owner: Tensor | None) -> Tensor | None:
    return None if owner is None else Layout.parse(owner, owner.shape).owner


def _scattered(values: Any, replicas: int, used: int) -> list[Any]:
    """Split every tensor in `values` by rows among the replicas, and return the first `used` shares."""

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
        leaves, _ = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
        used = min(len(tensor.chunk(self.replicas)) for tensor in tensors)
        outputs = []
        structures = []
        for own_args, own_kwargs in _scattered((args, kwargs), self.replicas, used):
            output, structure = tree_flatten(self.module(*own_args, **own_kwargs))
            outputs.append(output)
            structures.append(structure)
        return structures[0].unflatten([_gathered(parts) for parts in zip(*outputs, strict=True)])


def _gathered(parts: tuple[Any, ...]) -> Any:
    return torch.cat(torch.atleast_1d(list(parts))) if isinstance(parts[0], Tensor) else parts[0]

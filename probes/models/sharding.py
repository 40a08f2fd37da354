"""Making a sharded model whole, so that each rank can probe its own batch without waiting on the others."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

from ..errors import CannotProbe
from .memory import available_bytes
from .state import entries_kept, replaced


def from_every_rank(value: Any) -> list[Any]:
    """Each rank's `value`. Every rank must call this at the same point."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def by_itself() -> AbstractContextManager[Any]:
    """Let this thread run a loss as often as it likes, without waiting on the other ranks."""
    return _RanksAlike() if dist.is_available() and dist.is_initialized() else nullcontext()


class _Finished:
    def wait(self, *_: Any) -> bool:
        return True


class _RanksAlike(TorchFunctionMode):
    """Answers each collective as if every rank held the same batch as this one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if getattr(func, "__module__", None) != dist.all_reduce.__module__:
            return func(*args, **kwargs)
        if name == "all_reduce":
            if kwargs.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM:
                args[0].data.mul_(dist.get_world_size(kwargs.get("group")))
        elif name == "all_gather":
            for place in args[0]:
                place.data.copy_(args[1].data)
        elif name in ("all_gather_into_tensor", "all_gather_single"):
            args[0].data.view(-1, args[1].numel()).copy_(args[1].data.reshape(1, -1))
        elif name != "broadcast":
            raise CannotProbe(f"The step calls torch.distributed.{name}, which one rank cannot do alone.")
        return _Finished() if kwargs.get("async_op") else None


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Gather FSDP2's shards once and take its hooks off. Entering is a collective; nothing inside is."""
    if not (dist.is_available() and dist.is_initialized()) or "_probes_gathered" in vars(model):
        yield
        return
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise CannotProbe("FSDP1 cannot run a forward pass on one rank alone. Use fsdp_version 2.")
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise CannotProbe("DeepSpeed ZeRO-3 cannot run a forward pass on one rank alone.")
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    with ExitStack() as stack:
        stack.enter_context(replaced(model, _probes_gathered=True))
        if sharded:
            size = sum(p.numel() * p.element_size() for p in model.parameters())
            device = next(model.parameters()).device
            if not all(from_every_rank(size < available_bytes(device) / 2)):
                raise CannotProbe(f"The whole model ({size / 2**30:.1f} GiB) does not fit on one rank.")
            sharded[0]._get_fsdp_state()._lazy_init()
        for module in sharded:
            module.unshard()
            stack.callback(module.reshard)
            state = module._get_fsdp_state()
            for handle in (state._pre_forward_hook_handle, state._post_forward_hook_handle):
                for single in getattr(handle, "handles", [handle]):
                    stack.enter_context(entries_kept(hooks := single.hooks_dict_ref()))
                    hooks[single.id] = lambda *_: None
        if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            raise CannotProbe("A tensor-parallel model cannot run a forward pass on one rank alone.")
        yield

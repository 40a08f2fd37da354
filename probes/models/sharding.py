"""Making a sharded model whole, so that each rank can probe its own batch without waiting on the others."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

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

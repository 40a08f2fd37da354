"""What FSDP2, FSDP1, DeepSpeed ZeRO-3 and tensor parallelism keep for themselves, and how to leave them at rest.

All their private names are in this file. None of the libraries is imported unless the user has done so.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

_LIBRARIES = ("torch.distributed.fsdp", "torch.distributed.utils", "deepspeed.runtime.zero", "deepspeed.comm")
_ZERO_COUNTERS = {"ds_grads_remaining", "applied_pre_backward_ref_cnt", "_external_params"}
_ABSENT = object()


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return _is_a(value, "torch.distributed.tensor", "DTensor")


def _fsdp2(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if _is_a(module, "torch.distributed.fsdp", "FSDPModule")]


def _fsdp1(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if _is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel")]


def _flat_parameters(model: nn.Module) -> list[Any]:
    return [module._handle.flat_param for module in _fsdp1(model) if module._handle is not None]


def _is_zero3(model: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def is_sharded(model: nn.Module) -> bool:
    """Return whether a forward pass needs the other ranks."""
    if not has_ranks():
        return False
    return bool(_fsdp2(model) or _fsdp1(model)) or _is_zero3(model) or any(map(is_dtensor, model.parameters()))


def counts_its_passes(model: nn.Module) -> bool:
    """Return whether the library expects one backward pass per forward pass, and keeps gradients in its own buffers."""
    return has_ranks() and (bool(_fsdp1(model)) or _is_zero3(model))


def gives_gradients(model: nn.Module) -> bool:
    """Return whether parameter gradients can be taken without touching any that training is accumulating."""
    return not counts_its_passes(model) and not any(map(_is_accumulating, _fsdp2_groups(model)))


def _is_accumulating(group: Any) -> bool:
    if not group.reduce_grads or not group.all_reduce_grads:
        return True
    gradients = [group._partial_reduce_output]
    for parameter in group.fsdp_params:
        gradients.append(parameter.unsharded_accumulated_grad)
        if hasattr(parameter, "_unsharded_param"):
            gradients.append(parameter._unsharded_param.grad)
    return any(gradient is not None for gradient in gradients)


def note_trainable(model: nn.Module) -> None:
    """Have FSDP2 choose the dtypes of its gradients again. It takes them from the parameters that are trainable."""
    for group in _fsdp2_groups(model):
        group._init_mp_dtypes()


@contextmanager
def gradients_kept(model: nn.Module) -> Iterator[None]:
    """Put back what FSDP has accumulated so far. Any backward pass would move it, also one that adds nothing."""
    holders = [(group, "_partial_reduce_output") for group in _fsdp2_groups(model)]
    for flat in _flat_parameters(model):
        holders += [(parameter, "grad") for parameter in (flat, *(flat._params or ()))]
        holders += [(flat, name) for name in ("_saved_grad_shard", "_cpu_grad")]
    saved = [(holder, name, getattr(holder, name, _ABSENT)) for holder, name in holders]
    try:
        yield
    finally:
        for holder, name, value in saved:
            if value is _ABSENT:
                vars(holder).pop(name, None)
            elif getattr(holder, name, _ABSENT) is not value:
                setattr(holder, name, value)


def _fsdp2_groups(model: nn.Module) -> Iterator[Any]:
    for module in _fsdp2(model):
        state = module._get_fsdp_state()
        yield from filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])


def compute_device(model: nn.Module) -> torch.device | None:
    """Return where a sharded model computes. Its weights may be offloaded to the host."""
    for module in _fsdp2(model):
        return module._get_fsdp_state()._device
    for module in _fsdp1(model):
        return module.compute_device
    return None


def whole_size(parameter: Any) -> int:
    """Return the number of values on all ranks together."""
    if hasattr(parameter, "_is_flat_param") and hasattr(parameter, "_unpadded_unsharded_size"):
        return parameter._unpadded_unsharded_size.numel()
    return getattr(parameter, "ds_numel", parameter.numel())


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def replicated_beside(other: Any, tensor: Tensor) -> Tensor:
    """Return a tensor that is equal on every rank in a form that can be combined with `other`, a DTensor or not."""
    return type(other).from_local(tensor, other.device_mesh, run_check=False) if is_dtensor(other) else tensor


def own_attributes(model: nn.Module) -> dict[int, set[str]]:
    """Return the attributes that the library changes as it goes, and must find unchanged.

    They are keyed by the id of each module's `__dict__`.
    """
    attributes = {id(vars(module)): {"_parameters", *_ZERO_COUNTERS} for module in model.modules()}
    for module in _fsdp1(model):
        attributes[id(vars(module))] |= vars(module).keys() - vars(nn.Module()).keys()
        flat = getattr(module._handle, "flat_param", None)
        if flat is not None:
            for info in (*flat._param_infos, *flat._shared_param_infos):
                attributes[id(vars(info.module))].add(info.param_name)
    return attributes


def start(model: nn.Module) -> None:
    """Do the set-up that a first forward pass would, so that it is not undone with that pass."""
    for module in _fsdp1(model):
        module.check_is_root()
    for module in _fsdp2(model):
        module._get_fsdp_state()._lazy_init()


def parameters_at_rest(model: nn.Module) -> list[nn.Parameter]:
    parameters = (*model.parameters(), *_flat_parameters(model))
    return list({id(parameter): parameter for parameter in parameters}.values())


def before_backward(model: nn.Module) -> None:
    """Gather the root's own weights. A backward pass may start below its outputs, whose hook would do that."""
    for module in _fsdp2(model)[:1]:
        module.unshard()


def rest(model: nn.Module) -> None:
    """Free what is gathered, as after a whole step. A pass may have had no backward, or have raised."""
    for module in _fsdp2(model):
        if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
            module.reset_iter_state()
        module.reshard()
    _rest_fsdp1(model)
    for offload in _zero3_owners(model):
        coordinator = offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        coordinator.release_and_reset_all(offload.module)
        sys.modules[type(offload).__module__].FWD_MODULE_STACK[:] = [offload.module]
        for module in offload.module.modules():
            module.applied_pre_backward_ref_cnt = 0


def _rest_fsdp1(model: nn.Module) -> None:
    for module in _fsdp1(model):
        from torch.distributed.fsdp._runtime_utils import _reshard

        module.training_state = type(module.training_state).IDLE
        module._post_backward_callback_queued = False
        order = module._exec_order_data
        order.handles_post_forward_order.clear()
        order._checking_order = False  # It would require our passes' order of the first training step.
        handle = module._handle
        if handle is not None:
            handle._training_state = type(handle._training_state).IDLE
            # Also where a gather was broken off, and left its buffer behind. One rank has nothing to free.
            _reshard(module, handle, handle.uses_sharded_strategy)
            handle._ran_pre_backward_hook = False
            handle._needs_pre_backward_unshard = False
            handle._prefetched = False
            handle._post_forward_index = None
            hooked = vars(handle.flat_param).pop("_post_backward_hook_state", None)
            if hooked:
                hooked[-1].remove()


def _zero3_owners(model: nn.Module) -> list[Any]:
    """Return DeepSpeed's objects that gather the weights. A module knows them only through its hooks."""
    owners = {}
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if "deepspeed" not in (getattr(hook, "__module__", None) or ""):
                continue
            for cell in getattr(inspect.unwrap(hook), "__closure__", None) or ():
                if hasattr(cell.cell_contents, "get_param_coordinator"):
                    owners[id(cell.cell_contents)] = cell.cell_contents
    return list(owners.values())


def whole_linear(model: nn.Module, layer: Any) -> nn.Linear:
    """Return a plain copy of one sharded layer, which can be called outside the model's forward."""
    with ExitStack() as stack, torch.no_grad():
        if _is_zero3(layer):
            stack.enter_context(sys.modules["deepspeed"].zero.GatheredParameters(list(layer.parameters())))
        holders = [module for module in _fsdp1(model) if layer in set(module.modules())]
        outermost_and_innermost = holders[:1] + holders[1:][-1:]  # A tied weight is the root's.
        for holder in outermost_and_innermost:
            stack.enter_context(holder.summon_full_params(holder, recurse=False, writeback=False))
        device = compute_device(model) or layer.weight.device
        copy = nn.Linear(1, 1, bias=False, device="meta")
        for name in ("weight", "bias"):
            values = getattr(layer, name, None)
            if values is not None:
                setattr(copy, name, nn.Parameter(whole(values.to(device)).clone(), requires_grad=False))
    return copy


def is_moving_shards() -> bool:
    """Return whether the caller is a library that gathers or frees weights, whose buffers must keep their dtype.

    Its casts of a layer's inputs, and ZeRO-3's own linear function, belong to the computation.
    """
    frame = inspect.currentframe() if has_ranks() else None
    while frame is not None and frame.f_code.co_name != "_call_impl":
        name = frame.f_globals.get("__name__", "")
        if name.startswith(_LIBRARIES):
            is_cast = "cast" in frame.f_code.co_name.replace("broadcast", "")
            return not is_cast and not name.endswith(".linear")
        frame = frame.f_back
    return False

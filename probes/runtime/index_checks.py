"""Raising on the host what a GPU would find only inside a kernel.

There an index out of range is a device-side assert, after which the process can never use its GPU again. The probes
try batches that a model may not take, and have to survive those.

Each check waits for the device: a few times a pass for a dense model, once more per layer under varlen flash, and a few
times per expert where experts run in a loop. Indices inside a compiled or Triton kernel are not seen, nor are those of
the user's own step under `capture`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _get_current_dispatch_mode_stack

from .state import replaced

#: The arguments of an operation, by their names in its schema.
OperatorArguments = dict[str, Any]
_MASK_TYPES = (torch.bool, torch.uint8)
#: The arguments by which varlen attention kernels take the offsets of queries and keys, and the place of each tensor.
_OFFSETS = {"cu_seqlens_q": 0, "cu_seqlens_k": 1, "cum_seq_q": 0, "cum_seq_k": 1}


@contextmanager
def checked_launches() -> Iterator[None]:
    """Check the indices of every operation in the block, and flash attention's mask and offsets, before they run."""
    if isinstance(_get_current_dispatch_mode(), _CheckBounds):
        yield
        return
    flash = import_module("transformers.modeling_flash_attention_utils")
    wrapped = {"_upad_input": partial(_unpad_if_2d, flash._upad_input)}
    if hasattr(flash, "lazy_import_flash_attention"):
        wrapped["lazy_import_flash_attention"] = partial(_load_with_checked_varlen, flash.lazy_import_flash_attention)
    with replaced(flash, **wrapped), _CheckBounds() if _may_reach_a_device() else nullcontext():
        yield


def _may_reach_a_device() -> bool:
    """Return whether an operation could run elsewhere than on the CPU, whose kernels raise by themselves.

    A dispatch mode that is not ours may send it anywhere. Checking costs a small model a fifth of its forward pass.
    """
    packages = {type(mode).__module__.partition(".")[0] for mode in _get_current_dispatch_mode_stack()}
    return torch.accelerator.is_available() or bool(packages - {__name__.partition(".")[0]})


@contextmanager
def unchecked() -> Iterator[None]:
    """Take the checks off for a compiled kernel, which refuses to run under a dispatch mode."""
    mode = _get_current_dispatch_mode()
    if not isinstance(mode, _CheckBounds):
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()


def _unpad_if_2d(
    unpad: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, mask: Any, *args: Any, **kwargs: Any
) -> Any:
    """Refuse a mask of more than two axes, and unpad by any other.

    Every flash kernel of transformers gets its mask through here, and takes each nonzero entry for a token.
    """
    if isinstance(mask, Tensor) and mask.ndim > 2:
        raise ValueError(
            f"Flash attention takes only a 2D padding mask, and got a {mask.ndim}D attention_mask. On a GPU that kills "
            "the process. Pass position_ids that restart at each example, no attention_mask, and use_cache=False."
        )
    return unpad(query, key, value, mask, *args, **kwargs)


def _load_with_checked_varlen(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Load transformers' flash kernels, with a check of the offsets before the varlen one.

    Not every build is an operation of torch's, which `_CheckBounds` would see.
    """
    (dense, varlen, *others), *helpers = load(*args, **kwargs)

    def checked(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        _check_offsets("flash attention", {"query": query, "key": key} | kwargs)
        return varlen(query, key, *args, **kwargs)

    return (dense, varlen and checked, *others), *helpers


class _CheckBounds(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        check = _check_for(func)
        if check is not None and not types:  # A subclass, such as a sharded tensor, may hold only part of its values.
            names = [argument.name for argument in func._schema.arguments]
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                check(func._schema.name, dict(zip(names, args, strict=False)) | kwargs)
        return func(*args, **kwargs)


@cache
def _check_for(func: Any) -> Callable[[str, OperatorArguments], None] | None:
    schema = getattr(func, "_schema", None)
    if schema is None:
        return None
    if any(argument.name in _OFFSETS for argument in schema.arguments):
        return _check_offsets
    return _CHECKS.get(schema.name.removeprefix("aten::").strip("_"))


def _require_within(operation: str, indices: Tensor, size: int, lowest: int = 0) -> None:
    if not indices.numel() or indices.is_meta:
        return
    for index in torch.stack(indices.aminmax()).tolist():
        if not lowest <= index < size:
            raise IndexError(f"index {index} is out of range for size {size}, in {operation}")


def _check_table(operation: str, given: OperatorArguments) -> None:
    table = next(iter(given.values()))
    _require_within(operation, given["indices"], len(table))


def _check_axis(operation: str, given: OperatorArguments, *, from_the_end: bool = False) -> None:
    size = given["self"].shape[given["dim"]] if given["self"].ndim else 1
    _require_within(operation, given["index"], size, -size if from_the_end else 0)


def _check_flat(operation: str, given: OperatorArguments) -> None:
    size = given["self"].numel()
    _require_within(operation, given["index"], size, -size)


def _check_subscripts(operation: str, given: OperatorArguments) -> None:
    sizes = list(given["self"].shape)
    for indices in given["indices"]:
        if indices is not None and indices.dtype in _MASK_TYPES:
            del sizes[: indices.ndim]
        elif sizes:
            size = sizes.pop(0)
            if indices is not None:
                _require_within(operation, indices, size, -size)


def _check_labels(operation: str, given: OperatorArguments) -> None:
    scores = given["self"]
    labels = given["target"]
    classes = scores.shape[min(1, scores.ndim - 1)]
    _require_within(operation, labels.masked_fill(labels == given["ignore_index"], 0), classes)


def _check_count(operation: str, given: OperatorArguments) -> None:
    mask, _ = torch.broadcast_tensors(given["mask"], given["self"])
    places = 0 if mask.is_meta else int(mask.sum())
    if places > given["source"].numel():
        raise IndexError(f"{given['source'].numel()} values cannot fill {places} places, in {operation}")


def _check_probabilities(operation: str, given: OperatorArguments) -> None:
    for values in (given["self"], given["target"]):
        if not ((values >= 0) & (values <= 1)).all():
            raise ValueError(f"all values should be between 0 and 1, in {operation}")


def _check_assertion(operation: str, given: OperatorArguments) -> None:
    if not given["self"].is_meta and not given["self"].all():
        raise RuntimeError(given.get("assert_msg", f"an assertion failed, in {operation}"))


def _check_offsets(operation: str, given: OperatorArguments) -> None:
    """Raise if the offsets run past the tokens. The kernel reads as many as the offsets say."""
    tensors = [value for value in given.values() if isinstance(value, Tensor) and value.is_floating_point()]
    for name, place in _OFFSETS.items():
        offsets = given.get(name)
        if not isinstance(offsets, Tensor) or len(tensors) <= place or tensors[place].ndim != 3:
            continue
        end = int(offsets.max())
        if end > len(tensors[place]):
            raise IndexError(f"{name} runs to {end}, but {operation} got only {len(tensors[place])} tokens")


#: By the name of the operation, without the underscores at its ends.
_CHECKS: dict[str, Callable[[str, OperatorArguments], None]] = {
    **dict.fromkeys(["embedding", "embedding_renorm", "embedding_bag", "embedding_bag_forward_only"], _check_table),
    **dict.fromkeys(["gather", "scatter", "scatter_add", "scatter_reduce"], _check_axis),
    **dict.fromkeys(["index_select", "index_add", "index_copy", "index_reduce"], _check_axis),
    **dict.fromkeys(["index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put"], _check_subscripts),
    **dict.fromkeys(["take", "put"], _check_flat),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _check_labels),
    "index_fill": partial(_check_axis, from_the_end=True),
    "masked_scatter": _check_count,
    "binary_cross_entropy": _check_probabilities,
    "assert_async": _check_assertion,
}

"""Putting reference kernels under flash and flex attention, where the real ones cannot run.

Only the leaf kernels are replaced, so transformers still builds the mask and chooses between dense and
varlen itself. That takes its private names, all of which are in this file.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..measures import Coverage, stand_in
from . import reference_attention as reference
from . import tree_attention
from .index_checks import unchecked
from .state import entries_kept, replaced
from .torch_kernels import torch_kernels_replaced

#: The longest row whose whole attention map a reference kernel builds, to be looked at.
_LARGEST_MAP = 8192
#: Modules of transformers, each with the attributes to set on it.
_Patches = list[tuple[Any, dict[str, Any]]]


def is_flash(backend: str | None) -> bool:
    return "flash" in (backend or "")


def has_reference(backend: str | None) -> bool:
    return backend in ("flex_attention", tree_attention.BACKEND) or is_flash(backend)


def needs_reference(backend: str | None, device: torch.device) -> bool:
    """Return whether `backend` has no real kernel with a backward pass here."""
    from transformers import utils

    if backend in ("flex_attention", tree_attention.BACKEND):
        return device.type in ("cpu", "mps")
    if backend == "flash_attention_2" and device.type == "cuda":
        flash = import_module("transformers.modeling_flash_attention_utils")
        return not (utils.is_flash_attn_2_available() or getattr(flash, "_flash_varlen_fn", None))
    return is_flash(backend) and device.type == "cpu"


def is_standing_in(backend: str | None, device: torch.device) -> bool:
    """Return whether a reference kernel runs in place of `backend`.

    Ask inside `reference_kernels`, which also stands in for a Hub kernel that was never downloaded.
    """
    if is_flash(backend):
        loader = getattr(import_module("transformers.modeling_flash_attention_utils"), "_lazy_imports", None)
        if getattr(loader, "__module__", None) == __name__:
            return True
    return needs_reference(backend, device)


def reference_kernel_entry(kernel: str) -> Coverage:
    """Return the coverage entry that names a reference kernel as the stand-in for `kernel`."""
    note = f"a reference kernel: your {kernel} kernel is not tested here. The code that chooses its mask is"
    return stand_in(f"the {kernel} kernel", note)


def is_compiled_kernel(backend: str | None, device: torch.device) -> bool:
    """Return whether attention is a compiled kernel here, which cannot run while operations are being watched."""
    return backend == "flex_attention" and not needs_reference(backend, device)


@contextmanager
def reference_kernels(
    backend: str | None, device: torch.device, *, force: bool = False, shows_maps: bool = False
) -> Iterator[None]:
    """Put reference kernels under `backend` if it needs them. With `shows_maps`, they attend to a row at once.

    Whatever the backend, a model may call torch's own kernels itself.
    """
    with ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(torch_kernels_replaced())
        is_unknown = is_flash(backend) and stack.enter_context(_known_as_flash(str(backend)))
        needs_stand_in = is_unknown or needs_reference(backend, device) or (force and has_reference(backend))
        patches: _Patches = []
        if needs_stand_in and is_flash(backend):
            patches = _flash_patches(_LARGEST_MAP if shows_maps else reference.WHOLE)
        elif needs_stand_in and backend == tree_attention.BACKEND:
            patches = tree_attention.reference_patches()
        elif needs_stand_in:
            patches = _flex_patches(reference.flex)
        elif is_compiled_kernel(backend, device):
            patches = _flex_patches(_own_compiled_flex)
        for module, attributes in patches:
            stack.enter_context(replaced(module, **attributes))
        yield


@contextmanager
def _known_as_flash(backend: str) -> Iterator[bool]:
    """Register `backend` as flash attention for the block, and yield whether it was unknown.

    transformers learns the name of a kernel on the Hub only when it downloads it.
    """
    import transformers

    tables = [getattr(transformers, name, None) for name in ("AttentionInterface", "AttentionMaskInterface")]
    lacking = [table._global_mapping for table in tables if table is not None and backend not in table._global_mapping]
    with entries_kept(*lacking):
        for names in lacking:
            names[backend] = names["flash_attention_2"]
        yield bool(lacking) and lacking[0] is getattr(tables[0], "_global_mapping", None)


def set_backend(model: Any, backend: str) -> None:
    """Switch a loaded model's backend without the check that its kernels are installed."""
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = backend


def _flash_patches(whole: int) -> _Patches:
    dense = partial(reference.flash_dense, _whole=whole)
    varlen = partial(reference.flash_varlen, _whole=whole)
    flash = import_module("transformers.modeling_flash_attention_utils")
    names: dict[str, Any]
    if hasattr(flash, "_lazy_imports"):
        cached = [name for name in vars(flash) if name.startswith("_") and name.endswith("_fn")]
        leaves: list[Any] = [dense, varlen, reference.pad, reference.unpad]
        if "_flash_with_kvcache_fn" in cached:
            leaves.insert(2, None)
        names = dict.fromkeys([*cached, "_loaded_implementation"])
        names["_lazy_imports"] = lambda *_, **__: tuple(leaves)
    else:
        names = {"_flash_supports_window_size": True, "index_first_axis": lambda x, rows: x[rows]}
        names |= dict.fromkeys(("flash_attn_func", "flash_attn_2_func"), dense)
        names |= dict.fromkeys(("flash_attn_varlen_func", "flash_attn_2_varlen_func"), varlen)
        names |= dict.fromkeys(("pad_input", "pad_input_fa2"), reference.pad)
        names |= dict.fromkeys(("unpad_input", "unpad_input_fa2"), reference.unpad)
    return [(flash, names)]


def _flex_patches(kernel: Callable[..., Any]) -> _Patches:
    from torch.nn.attention.flex_attention import create_block_mask

    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        return create_block_mask(*args, **{**kwargs, "_compile": False})

    flex = import_module("transformers.integrations.flex_attention")
    masks = getattr(import_module("transformers"), "masking_utils", flex)
    return [(flex, {"compile_friendly_flex_attention": kernel}), (masks, {"create_block_mask": uncompiled})]


def _plain_flex(*args: Any, **options: Any) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(*args, **options)


def _own_compiled_flex(q: Tensor, k: Tensor, v: Tensor, training: bool = False, **options: Any) -> Any:
    """Run the real kernel, compiled apart from transformers' own.

    The compiler allows a function few shapes, and the probes must not use up those of training.
    """
    with unchecked():
        return torch.compile(_plain_flex)(q, k, v, **options)

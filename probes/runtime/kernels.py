"""Reference kernels for flash and flex attention, where the real ones cannot run.

Only the leaf kernels are replaced, so transformers still builds the mask and chooses between dense and
varlen itself. That takes its private names, all of which are in this file.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .index_checks import unchecked
from .state import entries_kept, replaced

#: The fewest tokens that the varlen kernel takes at a time, where it may work in pieces.
_PIECE = 1024
#: Modules of transformers, each with the attributes to set on it.
_Patches = list[tuple[Any, dict[str, Any]]]


def is_flash(backend: str | None) -> bool:
    return "flash" in (backend or "")


def has_reference(backend: str | None) -> bool:
    return backend == "flex_attention" or is_flash(backend)


def needs_reference(backend: str | None, device: torch.device) -> bool:
    """Return whether `backend` has no real kernel with a backward pass here."""
    from transformers import utils

    if backend == "flex_attention":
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


def is_compiled_kernel(backend: str | None, device: torch.device) -> bool:
    """Return whether attention is a compiled kernel here, which cannot run while operations are being watched."""
    return backend == "flex_attention" and not needs_reference(backend, device)


@contextmanager
def reference_kernels(
    backend: str | None, device: torch.device, *, force: bool = False, in_pieces: bool = False
) -> Iterator[None]:
    """Put reference kernels under `backend` if it needs them. `in_pieces` is faster, and shows no whole map."""
    with ExitStack() as stack:
        is_unknown = is_flash(backend) and stack.enter_context(_known_as_flash(str(backend)))
        needs_stand_in = is_unknown or needs_reference(backend, device) or (force and has_reference(backend))
        patches: _Patches = []
        if needs_stand_in and is_flash(backend):
            patches = _flash_patches(partial(_varlen, _in_pieces=in_pieces))
        elif needs_stand_in:
            patches = _flex_patches(_flex)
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


def _flash_patches(varlen: Callable[..., Tensor]) -> _Patches:
    flash = import_module("transformers.modeling_flash_attention_utils")
    names: dict[str, Any]
    if hasattr(flash, "_lazy_imports"):
        cached = [name for name in vars(flash) if name.startswith("_") and name.endswith("_fn")]
        leaves: list[Any] = [_dense, varlen, _pad, _unpad]
        if "_flash_with_kvcache_fn" in cached:
            leaves.insert(2, None)
        names = dict.fromkeys([*cached, "_loaded_implementation"])
        names["_lazy_imports"] = lambda *_, **__: tuple(leaves)
    else:
        names = {"_flash_supports_window_size": True, "index_first_axis": lambda x, rows: x[rows]}
        names |= dict.fromkeys(("flash_attn_func", "flash_attn_2_func"), _dense)
        names |= dict.fromkeys(("flash_attn_varlen_func", "flash_attn_2_varlen_func"), varlen)
        names |= dict.fromkeys(("pad_input", "pad_input_fa2"), _pad)
        names |= dict.fromkeys(("unpad_input", "unpad_input_fa2"), _unpad)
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


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    allowed: Tensor,
    scale: float | None,
    modify: Callable[[Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attend over [rows, heads, tokens, width]. Also return the log-sum-exp, where scores are modified."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    if modify is None and sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, allowed, scale=scale), None
    if scale is None:
        scale = q.shape[-1] ** -0.5
    scores = (q @ k.mT).float() * scale
    if modify:
        scores = modify(scores)
    scores = scores.masked_fill(~allowed, torch.finfo(torch.float32).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]] * allowed.any(-1, keepdim=True)
    return weights.to(v.dtype) @ v, scores.logsumexp(-1)


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
    allowed: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Compute what flash_attn_func does, over [rows, tokens, heads, width]."""
    band = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device) if allowed is None else allowed
    shift = k.shape[1] - q.shape[1]
    left, right = window_size
    if causal or right >= 0:
        band = band.tril(shift + (0 if causal else right))
    if left >= 0:
        band = band.triu(shift - left)

    def capped(scores: Tensor) -> Tensor:
        return softcap * torch.tanh(scores / softcap)

    modify = capped if softcap else None
    output, _lse = _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), band, softmax_scale, modify, s_aux)
    return output.transpose(1, 2).contiguous()


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
    _in_pieces: bool = False,
    **_: Any,
) -> Tensor:
    """Compute what flash_attn_varlen_func does, over [tokens, heads, width].

    Tokens that it would skip come out as zeros.
    """

    def segments(offsets: Tensor, size: int, longest: int | None, outside: int) -> Tensor:
        tokens = torch.arange(size, device=q.device)
        offsets = offsets.to(q.device).long()
        segment = torch.bucketize(tokens, offsets, right=True)
        skipped = (segment == 0) | (segment == len(offsets))
        if longest is not None:
            skipped |= tokens - offsets[segment - 1] >= longest
        return segment.masked_fill(skipped, outside)

    query_segments = segments(cu_seqlens_q, len(q), max_seqlen_q, -1)
    key_segments = segments(cu_seqlens_k, len(k), None, -2)
    pieces = [slice(None)]
    if _in_pieces and len(q) == len(k) > _PIECE and torch.equal(cu_seqlens_q, cu_seqlens_k):
        pieces = [slice(start, end) for start, end in pairwise(_edges(cu_seqlens_q.tolist(), len(q)))]
    options = (0.0, softmax_scale, causal, window_size, softcap, s_aux)
    outputs = []
    for piece in pieces:
        same_segment = query_segments[piece, None] == key_segments[piece]
        outputs.append(_dense(q[None, piece], k[None, piece], v[None, piece], *options, same_segment)[0])
    return torch.cat(outputs)


def _edges(offsets: list[int], size: int) -> list[int]:
    """Return boundaries at least `_PIECE` apart, so that the cost grows with the row and not with its square."""
    edges = [0]
    for offset in offsets:
        if edges[-1] + _PIECE <= offset < size:
            edges.append(offset)
    return [*edges, size]


def _unpad(states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    kept = mask.flatten().nonzero()[:, 0]
    lengths = mask.sum(-1)
    return states.flatten(0, 1)[kept], kept, functional.pad(lengths.cumsum(0), (1, 0)), int(lengths.max())


def _pad(states: Tensor, kept: Tensor, rows: int, width: int) -> Tensor:
    padded = states.new_zeros(rows * width, *states.shape[1:])
    return padded.index_copy(0, kept, states).unflatten(0, (rows, width))


def _flex(q: Tensor, k: Tensor, v: Tensor, score_mod: Any = None, block_mask: Any = None, **options: Any) -> Any:
    """Compute what flex_attention does, with the real mask_mod and score_mod evaluated at every cell."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    indices = [torch.arange(size, device=q.device) for size in (*q.shape[:3], k.shape[2])]

    def at_every_cell(function: Any, *scores: Tensor) -> Tensor:
        for axis in (3, 2, 1, 0):
            dims = (0,) * len(scores) + tuple(0 if other == axis else None for other in range(4))
            function = torch.vmap(function, dims)
        with TransformGetItemToIndex():  # As torch's own does. Older versions of vmap refuse an index of one number.
            return function(*scores, *indices)

    allowed = torch.ones(1, dtype=torch.bool, device=q.device)
    if block_mask is not None:
        allowed = at_every_cell(block_mask.mask_mod)

    def modify(scores: Tensor) -> Tensor:
        return at_every_cell(score_mod, scores) if score_mod else scores

    output, lse = _attend(q, k, v, allowed, options.get("scale"), modify)
    if options.get("return_aux") is not None:
        return output, SimpleNamespace(lse=lse)
    return (output, lse) if options.get("return_lse") else output

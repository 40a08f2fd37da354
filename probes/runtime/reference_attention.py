"""What flash, flex and varlen attention compute, in plain torch and with their own signatures."""

from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..layout.block_masks import at_every_cell, cells_of

#: The fewest tokens that the varlen kernel takes at a time, where it may work in pieces.
_PIECE = 1024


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


def flash_dense(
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


def flash_varlen(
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
    query_segments = _segments(cu_seqlens_q, q, max_seqlen_q, -1)
    options = (0.0, softmax_scale, causal, window_size, softcap, s_aux)
    if causal and len(cu_seqlens_q) == len(cu_seqlens_k) and not torch.equal(cu_seqlens_q, cu_seqlens_k):
        # The last query of each segment stands at its last key.
        output = q.new_zeros(*q.shape[:2], v.shape[-1])
        for queries, keys in zip(_slices(cu_seqlens_q), _slices(cu_seqlens_k), strict=True):
            output[queries] = flash_dense(q[None, queries], k[None, keys], v[None, keys], *options)[0]
        return output * (query_segments >= 0)[:, None, None]
    key_segments = _segments(cu_seqlens_k, k, None, -2)
    pieces = [slice(None)]
    if _in_pieces and len(q) == len(k) > _PIECE and torch.equal(cu_seqlens_q, cu_seqlens_k):
        pieces = [slice(start, end) for start, end in pairwise(_edges(cu_seqlens_q.tolist(), len(q)))]
    outputs = []
    for piece in pieces:
        same_segment = query_segments[piece, None] == key_segments[piece]
        outputs.append(flash_dense(q[None, piece], k[None, piece], v[None, piece], *options, same_segment)[0])
    return torch.cat(outputs)


def torch_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    return_aux: Any = None,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    num_splits: int | None = None,
    **unsupported: Any,
) -> Any:
    """Compute what torch's varlen_attn does, over [tokens, heads, width]. Older versions have `is_causal`."""
    given = [name for name, argument in unsupported.items() if argument is not None]
    if given:
        raise NotImplementedError(f"varlen_attn with {', '.join(given)}")
    query_segments = _segments(cu_seq_q, query, max_q, -1)
    key_segments = _segments(cu_seq_k, key, None, -2)
    # The last query of a segment stands at its last key.
    queries = (torch.arange(len(query), device=query.device) - cu_seq_q[query_segments])[:, None]
    keys = torch.arange(len(key), device=key.device) - cu_seq_k[key_segments]
    allowed = query_segments[:, None] == key_segments
    left, right = window_size
    if is_causal or right >= 0:
        allowed &= keys <= queries + max(right, 0)
    if left >= 0:
        allowed &= keys >= queries - left
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output, lse = _attend(q, k, v, allowed, scale)
    if return_aux is not None and return_aux.lse:
        _, lse = _attend(q, k, v, allowed, scale, modify=lambda scores: scores)
    output = output[0].transpose(0, 1).contiguous()
    return output if lse is None else (output, lse[0])


def _segments(offsets: Tensor, states: Tensor, longest: int | None, outside: int) -> Tensor:
    """Return each token's segment, counted from 1, or `outside` for a token that the kernel skips."""
    tokens = torch.arange(len(states), device=states.device)
    offsets = offsets.to(states.device).long()
    segment = torch.bucketize(tokens, offsets, right=True)
    skipped = (segment == 0) | (segment == len(offsets))
    if longest is not None:
        skipped |= tokens - offsets[segment - 1] >= longest
    return segment.masked_fill(skipped, outside)


def _slices(offsets: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(offsets.tolist())]


def _edges(offsets: list[int], size: int) -> list[int]:
    """Return boundaries at least `_PIECE` apart, so that the cost grows with the row and not with its square."""
    edges = [0]
    for offset in offsets:
        if edges[-1] + _PIECE <= offset < size:
            edges.append(offset)
    return [*edges, size]


def unpad(states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    kept = mask.flatten().nonzero()[:, 0]
    lengths = mask.sum(-1)
    return states.flatten(0, 1)[kept], kept, functional.pad(lengths.cumsum(0), (1, 0)), int(lengths.max())


def pad(states: Tensor, kept: Tensor, rows: int, width: int) -> Tensor:
    padded = states.new_zeros(rows * width, *states.shape[1:])
    return padded.index_copy(0, kept, states).unflatten(0, (rows, width))


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
    **_: Any,
) -> Any:
    """Compute what flex_attention does, with the real mask and score_mod evaluated at every cell."""
    indices = [torch.arange(size, device=query.device) for size in (*query.shape[:3], key.shape[2])]
    allowed = torch.ones(1, dtype=torch.bool, device=query.device)
    if block_mask is not None:
        allowed = cells_of(block_mask, indices)

    def modify(scores: Tensor) -> Tensor:
        return at_every_cell(score_mod, indices, scores) if score_mod else scores

    if getattr(return_aux, "max_scores", False):
        raise NotImplementedError("flex_attention with max_scores")
    output, lse = _attend(query, key, value, allowed, scale, modify)
    if return_aux is not None:
        return output, SimpleNamespace(lse=lse, max_scores=None)
    return (output, lse) if return_lse else output

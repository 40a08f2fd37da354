"""What flash, flex and varlen attention compute, in plain torch and with their own signatures.

A `BlockMask` is read as the real flex kernel reads it: by its tables of blocks, and by `mask_mod` only in the partial
ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..layout.block_masks import at_every_cell, cells_of

#: Up to this many tokens attend in one call, with a mask of all their cells. That shows the whole map.
WHOLE = 1024
#: Where a long example needs a mask, this many of its queries attend at a time.
_QUERIES = 512


@dataclass(frozen=True)
class _Flash:
    """The options of one flash call."""

    scale: float | None
    causal: bool
    window: tuple[int, int]
    softcap: float = 0.0
    sinks: Tensor | None = None

    def band(self, allowed: Tensor, shift: int) -> Tensor:
        """Close the cells that are later, or outside the window. Query `i` stands at key `i + shift`."""
        left, right = self.window
        if self.causal or right >= 0:
            allowed = allowed.tril(shift + (0 if self.causal else right))
        return allowed.triu(shift - left) if left >= 0 else allowed

    def attend(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
        """Attend over [rows, tokens, heads, width]."""

        def capped(scores: Tensor) -> Tensor:
            return self.softcap * torch.tanh(scores / self.softcap)

        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return _attend(q, k, v, allowed, self.scale, capped if self.softcap else None, self.sinks)[0].transpose(1, 2)

    def attend_in_rows(self, q: Tensor, k: Tensor, v: Tensor, real: Tensor | None = None) -> Tensor:
        """Let each row attend to itself, with no mask over all its cells. `real` marks what is not right padding."""
        size = q.shape[1]
        left, right = self.window
        right = 0 if self.causal else right
        has_window = 0 <= left < size - 1 or (not self.causal and 0 <= right < size - 1)
        if not has_window and not self.softcap and self.sinks is None:
            keys = None if self.causal or real is None else real[:, None, None]
            q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
            k, v = (_for_each_head(tensor, q) for tensor in (k, v))
            output = functional.scaled_dot_product_attention(q, k, v, keys, is_causal=self.causal, scale=self.scale)
            return output.transpose(1, 2)
        outputs = []
        for start in range(0, size, _QUERIES):
            queries = q[:, start : start + _QUERIES]
            first = max(start - left, 0) if left >= 0 else 0
            seen = slice(first, min(start + _QUERIES + right, size) if right >= 0 else size)
            cells = torch.ones(queries.shape[1], seen.stop - first, dtype=torch.bool, device=q.device)
            allowed = self.band(cells, start - first)
            if real is not None and not self.causal:  # Padding sees the padding, so that no query is left with no key.
                allowed = allowed & (real[:, None, None, seen] | ~real[:, None, start : start + _QUERIES, None])
            outputs.append(self.attend(queries, k[:, seen], v[:, seen], allowed))
        return torch.cat(outputs, 1)

    def attend_by_segment(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
        """Attend over [tokens, heads, width], with the segments of similar length as the rows of one batch."""
        starts = offsets[:-1].long()
        lengths = offsets.diff().long()
        half_octaves = (2 * lengths.clamp(min=1).log2()).long()
        places = []
        outputs = []
        for half_octave in half_octaves[lengths > 0].unique():
            chosen = (half_octaves == half_octave) & (lengths > 0)
            columns = torch.arange(int(lengths[chosen].max()))
            real = (columns < lengths[chosen, None]).to(q.device)
            tokens = (starts[chosen, None] + columns.minimum(lengths[chosen, None] - 1)).flatten().to(q.device)
            rows = [tensor.index_select(0, tokens).unflatten(0, real.shape) for tensor in (q, k, v)]
            kept = real.flatten().nonzero()[:, 0]
            places.append(tokens[kept])
            outputs.append(self.attend_in_rows(rows[0], rows[1], rows[2], real).flatten(0, 1).index_select(0, kept))
        output = torch.cat(outputs)
        return output.new_zeros(len(q), *output.shape[1:]).index_copy(0, torch.cat(places), output)


def _for_each_head(tensor: Tensor, q: Tensor) -> Tensor:
    return tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1)


def _plain_offsets(q: Tensor, k: Tensor, by_query: Tensor, by_key: Tensor, longest: int | None) -> Tensor | None:
    """Return the offsets on the host, if queries and keys have the same segments and the kernel takes them whole."""
    offsets = by_query.cpu()
    lengths = offsets.diff()
    is_alike = len(q) == len(k) and offsets.shape == by_key.shape and torch.equal(offsets, by_key.cpu())
    if not is_alike or not lengths.any() or offsets[0] < 0 or offsets[-1] > len(q) or lengths.min() < 0:
        return None
    return offsets if longest is None or lengths.max() <= int(longest) else None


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
    k = _for_each_head(k, q)
    v = _for_each_head(v, q)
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
    _whole: int = WHOLE,
    **_: Any,
) -> Tensor:
    """Compute what flash_attn_func does, over [rows, tokens, heads, width]."""
    flash = _Flash(softmax_scale, causal, window_size, softcap, s_aux)
    if q.shape[1] == k.shape[1] > _whole:
        return flash.attend_in_rows(q, k, v).contiguous()
    cells = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device)
    return flash.attend(q, k, v, flash.band(cells, k.shape[1] - q.shape[1])).contiguous()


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
    _whole: int = WHOLE,
    **_: Any,
) -> Tensor:
    """Compute what flash_attn_varlen_func does, over [tokens, heads, width].

    Tokens that it would skip come out as zeros.
    """
    flash = _Flash(softmax_scale, causal, window_size, softcap, s_aux)
    offsets = _plain_offsets(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q) if len(q) > _whole else None
    if offsets is not None:
        return flash.attend_by_segment(q, k, v, offsets)
    query_segments = _segments(cu_seqlens_q, q, max_seqlen_q, -1)
    if causal and len(cu_seqlens_q) == len(cu_seqlens_k) and not torch.equal(cu_seqlens_q, cu_seqlens_k):
        # The last query of each segment stands at its last key.
        options = (0.0, softmax_scale, causal, window_size, softcap, s_aux)
        output = q.new_zeros(*q.shape[:2], v.shape[-1])
        for queries, keys in zip(_slices(cu_seqlens_q), _slices(cu_seqlens_k), strict=True):
            output[queries] = flash_dense(q[None, queries], k[None, keys], v[None, keys], *options)[0]
        return output * (query_segments >= 0)[:, None, None]
    same_segment = query_segments[:, None] == _segments(cu_seqlens_k, k, None, -2)
    return flash.attend(q[None], k[None], v[None], flash.band(same_segment, len(k) - len(q)))[0].contiguous()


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
    offsets = _plain_offsets(query, key, cu_seq_q, cu_seq_k, max_q) if len(query) > WHOLE else None
    if offsets is not None and return_aux is None:
        flash = _Flash(scale, is_causal or window_size[1] == 0, window_size)
        return flash.attend_by_segment(query, key, value, offsets)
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

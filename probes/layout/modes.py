"""Building the batch that each mode of packing hands to the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .layout import Layout, Lengths
from .mode_names import ALL_MODES, TREE
from .mode_names import MODES as MODES
from .tree import tree_of

Batch = dict[str, Any]
VARLEN_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
#: The arguments through which transformers learns of boundaries.
SEPARATION_KEYS = ("attention_mask", "position_ids", *VARLEN_KEYS)


def pack(
    examples: Sequence[Sequence[int]],
    mode: str,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    causal: bool = True,
) -> tuple[Batch, Any]:
    """Join tokenized examples into one row. Returns the `batch` and `lengths` that `check` takes.

    In the mode "tree", a prefix that examples share stands once, and the lengths are `Paths`.
    """
    row = [token for example in examples for token in example]
    lengths: Lengths = [len(example) for example in examples]
    if mode == TREE:
        row, lengths = tree_of(examples)
    ids = torch.tensor([row], device=device)
    extras = separation(mode, Layout.parse(lengths, ids.shape), dtype=dtype, device=device, causal=causal)
    return {"input_ids": ids, **extras}, lengths


def separation(
    mode: str,
    layout: Layout,
    *,
    dtype: torch.dtype,
    device: torch.device | str,
    causal: bool = True,
    two_way: bool = False,
) -> Batch:
    """Return what `mode` gives the model besides `input_ids`. With `two_way`, a mask is open inside each image."""
    if mode not in ALL_MODES:
        raise InputError(f"Unknown mode {mode!r}. Choose from: {', '.join(ALL_MODES)}.")
    extras: Batch = {"use_cache": mode == "position-ids-cached"}
    if mode not in ("naive", "block-mask-only"):
        extras["position_ids"] = positions(layout)
    if mode == "varlen":
        extras |= _varlen(layout)
    elif mode in ("block-mask", "block-mask-only", TREE):
        extras["attention_mask"] = additive(layout.allowed(causal=causal, two_way=two_way), dtype)
    elif mode == "bool-mask":
        extras["attention_mask"] = layout.allowed(causal=causal, two_way=two_way)[:, None]
    elif mode == "position-ids-masked":
        extras["attention_mask"] = layout.real.long()
    elif mode == "segment-mask":
        extras["attention_mask"] = (layout.starts & layout.real).cumsum(1) * layout.real
    return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in extras.items()}


def additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn [rows, query, key] Booleans into the 4D mask that transformers adds to its scores."""
    return torch.zeros(allowed.shape, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)[:, None]


def positions(layout: Layout) -> Tensor:
    """Return positions that restart at each example, and at each stretch of padding."""
    columns = torch.arange(layout.shape[1]).expand(layout.shape)
    since_start = columns - (columns * layout.starts).cummax(1).values
    return torch.where(layout.real, layout.offset, since_start)


def _varlen(layout: Layout) -> Batch:
    starts = layout.starts.flatten()
    offsets = torch.cat([starts.nonzero()[:, 0], torch.tensor([len(starts)])]).int()
    longest = int(offsets.diff().max())
    seq_idx = (starts.cumsum(0) - 1).view(layout.shape).int()
    return {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": seq_idx,
    }

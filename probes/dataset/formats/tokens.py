"""Rows that are tokenized already, and may be padded or packed."""

from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import InputError
from ..examples import Example, refuse_many_tokens
from .cells import as_list
from .columns import Fields

#: `roles.IGNORED`, which cannot be imported without torch. The trainer command opens its source without torch.
_NO_LABEL = -100
_OFFSETS = ("cu_seqlens", "cu_seq_lens", "cu_seq_lens_q")
#: The columns that may say where a row's examples end.
BOUNDARY_COLUMNS = ("seq_lengths", "position_ids", "attention_mask", *_OFFSETS)


def token_examples(
    column: str, fields: Fields, *, pad: int | None, completion_only: bool, assistant_only: bool
) -> list[Example]:
    ids = _whole_numbers(fields.take(column), "token ids")
    refuse_many_tokens(len(ids))
    if (ids < 0).any():
        raise InputError("token ids must be whole numbers of 0 or more.")
    if not len(ids):
        return []
    trained = _trained(len(ids), fields, completion_only=completion_only)
    if trained is None and assistant_only:
        raise InputError("--assistant-only-loss needs labels or assistant_masks beside the token ids.")
    trained = np.ones(len(ids), dtype=bool) if trained is None else trained
    pieces = pieces_of(len(ids), fields)
    if sum(map(len, pieces)) < len(ids):
        fields.warnings.add(
            "Padding under attention_mask is not counted. "
            "SFTTrainer does not read that mask and would pack the padding too, so tokenize without it."
        )
    elif "attention_mask" not in fields.taken and [pad] * 3 in (ids[:3].tolist(), ids[-3:].tolist()):
        fields.warnings.add("Rows look padded, and have no attention_mask to say so. The padding is counted as tokens.")
    pieces = without_padding(pieces, ids, {pad})
    if len(pieces) > 1:
        fields.warnings.add("Rows were packed already. They were taken apart into their examples.")
    return [Example.masked(ids[piece].tolist(), trained[piece]) for piece in pieces]


def pieces_of(size: int, fields: Fields) -> list[np.ndarray]:
    """For each example in a row of `size` tokens, where its tokens are. Padding is in none.

    seq_lengths [2, 3], position_ids [0 1 0 1 2] and attention_mask [1 1 2 2 2] all give [0 1] and [2 3 4].
    """
    mask = _per_token("attention_mask", size, fields)
    real = np.arange(size) if mask is None else np.flatnonzero(mask)
    starts = {0, len(real)}
    if fields.has("seq_lengths"):
        lengths = _whole_numbers(fields.take("seq_lengths"), "seq_lengths")
        if (lengths < 0).any() or lengths.sum() not in (size, len(real)):
            raise InputError(f"seq_lengths add up to {lengths.sum():,}, and the row has {len(real):,} tokens.")
        starts.update(np.searchsorted(real, lengths.cumsum()) if lengths.sum() == size else lengths.cumsum())
    if len(starts) < 3 and (name := fields.first_of(*_OFFSETS)):
        starts.update(np.searchsorted(real, _whole_numbers(fields.take(name), name)))
    if len(starts) < 3 and mask is not None:
        starts.update(np.flatnonzero(np.diff(mask[real])) + 1)
    if len(starts) < 3 and fields.has("position_ids"):
        starts.update(_restarts(size, real, fields))
    return [real[start:end] for start, end in pairwise(sorted(starts))]


def _restarts(size: int, real: np.ndarray, fields: Fields) -> np.ndarray:
    """Under M-RoPE a picture's tokens stand still on some axes, so all must go back to where the row began."""
    given = np.array(as_list(fields.take("position_ids")))
    if given.shape[-1] != size:
        raise InputError(f"position_ids has {given.shape[-1]:,} entries for {size:,} tokens.")
    axes = _whole_numbers(given.flatten().tolist(), "position_ids").reshape(-1, size)[:, real]
    restarts = np.diff(axes[0]) <= 0 if len(axes) == 1 else (axes[:, 1:] <= axes[:, :1]).all(0)
    return np.flatnonzero(restarts) + 1


def without_padding(pieces: list[np.ndarray], ids: np.ndarray, pad: set[int | None]) -> list[np.ndarray]:
    """Padding that no mask hides may have positions or a length of its own, at either end of the row."""
    filled = [index for index, piece in enumerate(pieces) if not pad.issuperset(ids[piece].tolist())]
    return pieces[filled[0] : filled[-1] + 1] if filled else pieces[:1]


def _trained(size: int, fields: Fields, *, completion_only: bool) -> np.ndarray | None:
    """As in TRL: the labels if there are any, and else what every mask allows."""
    labels = fields.row.get("labels")
    # One label is a class, and a list of another length is an encoder-decoder's target. Both are left unread.
    if isinstance(labels, list) or (isinstance(labels, str) and "[" in labels):
        labels = _whole_numbers(labels, "labels")
        if len(labels) == size:
            fields.take("labels")
            return labels != _NO_LABEL
    names = ("completion_mask", "assistant_masks") if completion_only else ("assistant_masks",)
    masks = [mask for name in names if (mask := _per_token(name, size, fields)) is not None]
    return np.all(masks, axis=0) if masks else None


def _per_token(name: str, size: int, fields: Fields) -> np.ndarray | None:
    if not fields.has(name):
        return None
    values = _whole_numbers(fields.take(name), name)
    if len(values) != size:
        raise InputError(f"{name} has {len(values):,} entries for {size:,} tokens.")
    return values


def _whole_numbers(value: Any, name: str) -> np.ndarray:
    """pandas turns whole numbers into floats, and `tokenizer(..., return_tensors=...)` adds an axis of one."""
    listed = as_list(value)
    listed = listed[0] if len(listed) == 1 and isinstance(listed[0], list) else listed
    kinds = set(map(type, listed))
    if kinds <= ({int, float} if name == "token ids" else {int, float, bool}):
        values = np.array(listed, dtype=np.float64)
        if (np.abs(values) < 2**31).all() and (values == values.round()).all():
            return values.astype(np.int64)
    raise InputError(f"{name} must be one list of whole numbers.")

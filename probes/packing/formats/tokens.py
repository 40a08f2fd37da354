"""Rows that are tokenized already, and may be padded or packed."""

from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import InputError
from .cells import as_list
from .columns import Fields
from .examples import Example, refuse_many_tokens

#: `roles.IGNORED`, which cannot be imported without torch. The trainer command opens its source without torch.
_NO_LABEL = -100
#: The columns that may say where a row's examples end.
BOUNDARY_COLUMNS = ("seq_lengths", "position_ids", "attention_mask")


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
    if len(pieces) > 1:
        fields.warnings.add("Rows were packed already. They were taken apart into their examples.")
    return [Example.masked(ids[piece].tolist(), trained[piece]) for piece in pieces]


def pieces_of(size: int, fields: Fields) -> list[np.ndarray]:
    """For each example in a row of `size` tokens, where its tokens are. Padding is in none.

    seq_lengths [2, 3], position_ids [0 1 0 1 2] and attention_mask [1 1 2 2 2] all give [0 1] and [2 3 4].
    """
    mask = _per_token("attention_mask", size, fields)
    real = np.arange(size) if mask is None else np.flatnonzero(mask)
    if fields.has("seq_lengths"):
        lengths = _whole_numbers(fields.take("seq_lengths"), "seq_lengths")
        if (lengths < 0).any() or lengths.sum() not in (size, len(real)):
            raise InputError(f"seq_lengths add up to {lengths.sum():,}, and the row has {len(real):,} tokens.")
        starts = np.searchsorted(real, lengths.cumsum()) if lengths.sum() == size else lengths.cumsum()
    elif mask is not None and mask.max() > 1:
        starts = np.flatnonzero(np.diff(mask[real])) + 1
    elif (positions := _positions(size, fields)) is not None:
        starts = np.flatnonzero(np.diff(positions[real]) <= 0) + 1
    else:
        starts = np.zeros(0, dtype=int)
    return [real[start:end] for start, end in pairwise([0, *starts.tolist(), len(real)]) if end > start]


def _positions(size: int, fields: Fields) -> np.ndarray | None:
    """None for positions with several axes, in which a picture's tokens stand still."""
    if not fields.has("position_ids") or np.ndim(as_list(fields.row["position_ids"])) != 1:
        return None
    return _per_token("position_ids", size, fields)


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

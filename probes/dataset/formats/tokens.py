"""Rows that are tokenized already, and may be padded or packed."""

from collections.abc import Iterator

import numpy as np

from ...errors import InputError
from ...layout.boundary_marks import example_starts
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
    """Return the examples in a row whose token ids are in `column`."""
    ids = _whole_numbers(fields.take(column), "token ids")
    refuse_many_tokens(len(ids))
    if (ids < 0).any():
        raise InputError("token ids must be whole numbers of 0 or more.")
    if not len(ids):
        return []
    trained = _loss_mask(len(ids), fields, completion_only=completion_only)
    if trained is None:
        if assistant_only:
            raise InputError("--assistant-only-loss needs labels or assistant_masks beside the token ids.")
        trained = np.ones(len(ids), dtype=bool)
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
    """Return where each example's tokens are in a row of `size` tokens. Padding is in none.

    seq_lengths [2, 3], position_ids [0 1 0 1 2] and attention_mask [1 1 2 2 2] all give [0 1] and [2 3 4]. The first
    column that shows several examples decides, and the others are left unread.
    """
    mask = _per_token("attention_mask", size, fields)
    real = np.ones(size, dtype=bool) if mask is None else mask != 0
    tokens = np.flatnonzero(real)
    if not len(tokens):
        return []
    for starts in _starts_by_column(real[None], mask, fields):
        if starts.sum() > 1:
            return np.split(tokens, np.flatnonzero(starts[0, tokens])[1:])
    return [tokens]


def _starts_by_column(real: np.ndarray, mask: np.ndarray | None, fields: Fields) -> Iterator[np.ndarray]:
    """Yield where each of the row's marks says that examples start."""
    if fields.has("seq_lengths"):
        lengths = _whole_numbers(fields.take("seq_lengths"), "seq_lengths")
        if (lengths < 0).any() or lengths.sum() not in (real.size, real.sum()):
            raise InputError(f"seq_lengths add up to {lengths.sum():,}, and the row has {real.sum():,} tokens.")
        yield example_starts(real, offsets=[lengths.cumsum()])
    name = fields.first_of(*_OFFSETS)
    if name:
        yield example_starts(real, offsets=[_whole_numbers(fields.take(name), name)])
    if mask is not None:
        yield example_starts(real, numbers=[mask])
    if fields.has("position_ids"):
        given = np.array(as_list(fields.take("position_ids")))
        if given.shape[-1] != real.size:
            raise InputError(f"position_ids has {given.shape[-1]:,} entries for {real.size:,} tokens.")
        positions = _whole_numbers(given.flatten().tolist(), "position_ids")
        yield example_starts(real, positions=[positions.reshape(-1, *real.shape)])


def without_padding(pieces: list[np.ndarray], ids: np.ndarray, pad: set[int | None]) -> list[np.ndarray]:
    """Drop the pieces of padding at either end of a row. Where no mask hides it, it may have marks of its own."""
    filled = [index for index, piece in enumerate(pieces) if not pad.issuperset(ids[piece].tolist())]
    if not filled:
        return pieces[:1]
    return pieces[filled[0] : filled[-1] + 1]


def _loss_mask(size: int, fields: Fields, *, completion_only: bool) -> np.ndarray | None:
    """Return which tokens are trained. As in TRL, the labels decide if there are any, and else all the masks."""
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
    """Return a column that must have one number per token, or None if the row lacks it."""
    if not fields.has(name):
        return None
    values = _whole_numbers(fields.take(name), name)
    if len(values) != size:
        raise InputError(f"{name} has {len(values):,} entries for {size:,} tokens.")
    return values


def _whole_numbers(cell: object, name: str) -> np.ndarray:
    """Read a cell as one list of integers.

    pandas turns whole numbers into floats, and `tokenizer(..., return_tensors=...)` adds an axis of one.
    """
    items = as_list(cell)
    if len(items) == 1 and isinstance(items[0], list):
        items = items[0]
    allowed = {int, float} if name == "token ids" else {int, float, bool}
    if set(map(type, items)) <= allowed:
        values = np.array(items, dtype=np.float64)
        if (np.abs(values) < 2**31).all() and (values == values.round()).all():
            return values.astype(np.int64)
    raise InputError(f"{name} must be one list of whole numbers.")

"""What each argument of a batch is for, by the names that frameworks give them or by the boundaries it holds."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import InputError
from .layout import Layout
from .modes import Batch
from .ports import is_square
from .trl_tree import describes_the_tree

#: The label of a token that the loss leaves out.
IGNORED = -100
#: Where a batch has one of these, its tokens are the decoder's, and `input_ids` is the source.
DECODER_KEYS = ("decoder_input_ids", "decoder_inputs_embeds")

Role = Literal[
    "positions",
    "offsets",
    "longest",
    "lengths",
    "segments",
    "first-tokens",
    "last-tokens",
    "ends",
    "switch",
    "tree",
    "labels",
    "square-mask",
    "padding-mask",
    "aux",
]

#: The roles of arguments that tell a model only that its batch is packed, and where.
PACKING_ROLES = ("offsets", "longest", "lengths", "switch", "tree")

_BY_NAME: dict[Role, str] = {
    "positions": r"(^|_)pos(ition)?s?(_ids?)?$",
    "offsets": r"cu_?seq",
    "longest": r"^max_(length|seq_?len)",
    "lengths": r"(seq|doc|document|example)_?len(gth)?s$|^len(gth)?s$",
    "segments": r"^seq_idx$|^(doc|document|segment|sequence|example)(s|_ids?)?$",
    "labels": r"^(shift_)?labels$",
}


def role(key: str, value: Any, layout: Layout) -> Role | None:
    """Return what an argument is for, or None if neither its name nor its value says."""
    if value is None:
        return None
    if key in layout.aux_inputs:
        return "aux"
    named = named_role(key)
    if named in (None, "positions"):
        by_value = _boundary_role(value, layout)
        if by_value:
            return by_value
    if named:
        return named
    if value is True and re.search("pack|varlen|padding_free", key):
        return "switch"
    if not isinstance(value, Tensor):
        return None
    is_mask = bool(re.search("mask|bias", key))
    if tuple(value.shape) == layout.shape:
        return "padding-mask" if is_mask else None
    if is_square(value.shape, layout) and (is_mask or value.dtype == torch.bool):
        return "square-mask"
    return None


def named_role(key: str) -> Role | None:
    if describes_the_tree(key):
        return "tree"
    return next((name for name, pattern in _BY_NAME.items() if re.search(pattern, key)), None)


def _boundary_role(value: Any, layout: Layout) -> Role | None:
    """Return the role of a list of whole numbers that is one of the usual ways to write this layout."""
    if isinstance(value, Tensor) and not value.is_floating_point() and value.numel() <= layout.count + 1:
        value = value.flatten().tolist()
    if not isinstance(value, list | tuple) or not all(type(number) is int for number in value):
        return None
    if layout.count < 2 or max(layout.lengths) < 2:
        return None
    lasts = layout.last_tokens.tolist()
    encodings: dict[Role, list[int]] = {
        "offsets": [0, *accumulate(layout.lengths)],
        "lengths": layout.lengths,
        "first-tokens": layout.first_tokens.tolist(),
        "last-tokens": lasts,
        "ends": [last + 1 for last in lasts],
    }
    return next((name for name, numbers in encodings.items() if numbers == list(value)), None)


def with_role(batch: Batch, name: Role, layout: Layout) -> dict[str, Tensor]:
    """Return the batch's tensors that have this role."""
    return {
        key: value for key, value in batch.items() if isinstance(value, Tensor) and role(key, value, layout) == name
    }


def holds_targets(key: str) -> bool:
    return bool(re.search("label|target", key)) and "mask" not in key


def loss_path(shapes: Mapping[str, Sequence[int]], batch: Batch) -> str | None:
    """Return which float output is the model's loss: by name, or by place as in (loss, logits) or (logits, loss)."""
    if "loss" in shapes:
        return "loss"
    scalars = [path for path, shape in shapes.items() if not shape and re.fullmatch(r"(\[\d+\])?", path)]
    if scalars and scalars[0] in ("", "[0]"):
        return scalars[0]
    if len(scalars) == 1 and any(map(holds_targets, batch)):
        return scalars[0]
    return None


def has_tokens(batch: Batch) -> bool:
    try:
        return bool(token_key(batch))
    except InputError:
        return False


def token_key(batch: Batch) -> str:
    """Return the argument that carries the tokens, as ids or as embeddings."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    named = [key for key in (*DECODER_KEYS, "input_ids", "tokens", "inputs_embeds") if key in tensors]
    others = [
        key for key, value in tensors.items() if value.ndim in (2, 3) and "mask" not in key and not named_role(key)
    ]
    candidates = named + sorted(others, key=lambda key: tensors[key].is_floating_point())
    if not candidates:
        raise InputError(f"The batch has no tensor of tokens, such as input_ids. Its keys are {list(batch)}.")
    key = candidates[0]
    tokens = tensors[key]
    expected_axes = 3 if tokens.is_floating_point() else 2
    if tokens.ndim != expected_axes or not tokens.numel():
        raise InputError(
            f"batch[{key!r}] has shape {list(tokens.shape)} and dtype {tokens.dtype}; "
            "expected whole ids as [rows, tokens], or embeddings as [rows, tokens, width]."
        )
    return key

"""A second sequence that the tokens attend to: an encoder's source, or states that the caller has given owners."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..layout import Layout
from ..pytrees import first_tensor_in, tensors_in
from ..roles import DECODER_KEYS, holds_targets, named_role
from .aux_inputs import AuxForm, AuxInput
from .placeholders import medium_of

#: Where we run the encoder first, the mask that the model then gets as `attention_mask`.
CROSS_MASK = "cross_attention_mask"
_SOURCE_KEYS = ("encoder_outputs", "input_ids", "inputs_embeds")


def source_key(batch: Mapping[str, Any]) -> str | None:
    """Return the argument that holds the source's tokens, or their states."""
    return next((key for key in _SOURCE_KEYS if tensors_in(batch.get(key))), None)


def source_shape(batch: Mapping[str, Any]) -> tuple[int, ...] | None:
    """Return the source's [rows, tokens], or None if the batch has no source."""
    key = source_key(batch)
    source = None if key is None else first_tensor_in(batch[key])
    return None if source is None else tuple(source.shape[:2])


def has_decoder(batch: Mapping[str, Any]) -> bool:
    return any(isinstance(batch.get(key), Tensor) for key in DECODER_KEYS)


def is_the_decoders(key: str) -> bool:
    return key.startswith("decoder_") or holds_targets(key)


def at_first_tokens(owner: Tensor, layout: Layout) -> Tensor:
    """Return the first token of each entry's example. A source stands there, since all of the example may read it."""
    return torch.where(owner >= 0, layout.first_tokens[owner], -1)


def source_inputs(batch: Mapping[str, Any], source: Layout, layout: Layout) -> dict[str, AuxInput]:
    """Return the arguments of an encoder-decoder that are laid out as its source is."""
    tokens = at_first_tokens(source.owner, layout)
    forms = {key: _source_form(key, value, source, layout) for key, value in batch.items() if not is_the_decoders(key)}
    if source_key(batch) == "encoder_outputs" and "input_ids" in forms:  # The encoder does not run on them.
        forms["input_ids"] = "marks"
    return {key: AuxInput("source", form, source.owner, tokens) for key, form in forms.items() if form}


def _source_form(key: str, value: Any, source: Layout, layout: Layout) -> AuxForm | None:
    tensor = first_tensor_in(value)
    if tensor is None or (medium_of(key) and key != CROSS_MASK):
        return None
    if re.search("mask|bias", key):
        return mask_form(key, tuple(tensor.shape), source.shape, layout)
    if tuple(tensor.shape[:2]) != source.shape:
        return None
    if tensor.is_floating_point():
        return "values"
    if key == "input_ids":
        return "ids"
    return "positions" if named_role(key) == "positions" else "marks"


def mask_form(key: str, shape: tuple[int, ...], entries: tuple[int, ...], layout: Layout) -> AuxForm | None:
    """Return how a mask lies over entries of this [rows, entries] shape.

    Where both sequences are as long, its name decides.
    """
    if shape == entries:
        return "marks"
    if len(shape) < 2 or shape[-1] != entries[1]:
        return None
    is_cross = shape[-2] in (1, layout.shape[1])
    is_named_cross = re.search("cross|memory|^encoder_attention", key)
    if shape[-2] == entries[1] and not (is_cross and is_named_cross):
        return "square"
    return "cross" if is_cross else None


def masks_over(aux: AuxInput, batch: Mapping[str, Any], layout: Layout) -> dict[str, AuxInput]:
    """Return the masks through which the tokens read an input whose owners were stated."""
    owner = torch.atleast_2d(aux.owner)
    tokens = torch.atleast_2d(aux.tokens)
    masks = {}
    for key, value in batch.items():
        if not isinstance(value, Tensor) or not re.search("mask|bias", key):
            continue
        could_be_over_tokens = owner.shape[1] == layout.shape[1]
        if could_be_over_tokens and not re.search("cross|memory|encoder", key):
            continue
        form = mask_form(key, tuple(value.shape), tuple(owner.shape), layout)
        if form is not None:
            masks[key] = AuxInput(aux.medium, form, owner, tokens, is_stated=True)
    return masks

"""A second sequence that the tokens attend to: an encoder's source, or states that the caller has given owners."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..layout import Layout
from ..pytrees import tensors_in
from ..roles import DECODER_KEYS, holds_targets, named_role
from .aux_inputs import AuxForm, AuxInput
from .placeholders import medium_of

#: Where we run the encoder first, the mask that the model then gets as `attention_mask`.
CROSS_MASK = "cross_attention_mask"
_SOURCE_KEYS = ("encoder_outputs", "input_ids", "inputs_embeds")


def source_key(batch: Mapping[str, Any]) -> str | None:
    """The argument that holds the source's tokens, or their states."""
    return next((key for key in _SOURCE_KEYS if tensors_in(batch.get(key))), None)


def source_shape(batch: Mapping[str, Any]) -> tuple[int, ...] | None:
    key = source_key(batch)
    return None if key is None else tuple(next(iter(tensors_in(batch[key]).values())).shape[:2])


def has_decoder(batch: Mapping[str, Any]) -> bool:
    return any(isinstance(batch.get(key), Tensor) for key in DECODER_KEYS)


def is_the_decoders(key: str) -> bool:
    return key.startswith("decoder_") or holds_targets(key)


def at_first_tokens(owner: Tensor, layout: Layout) -> Tensor:
    """All of an example may read its source, so that stands at its first token."""
    return torch.where(owner >= 0, layout.first_tokens[owner], -1)


def source_inputs(batch: Mapping[str, Any], source: Layout, layout: Layout) -> dict[str, AuxInput]:
    """The arguments of an encoder-decoder that are laid out as its source is."""
    tokens = at_first_tokens(source.owner, layout)
    read = source_key(batch)
    forms = {key: _source_form(key, value, source, layout) for key, value in batch.items() if not is_the_decoders(key)}
    if read == "encoder_outputs" and "input_ids" in forms:
        forms["input_ids"] = "marks"
    return {key: AuxInput("source", form, source.owner, tokens) for key, form in forms.items() if form}


def _source_form(key: str, value: Any, source: Layout, layout: Layout) -> AuxForm | None:
    tensor = next(iter(tensors_in(value).values()), None)
    if tensor is None or (medium_of(key) and key != CROSS_MASK):
        return None
    if re.search("mask|bias", key):
        return mask_form(key, tuple(tensor.shape), source.shape, layout)
    if tuple(tensor.shape[:2]) != source.shape:
        return None
    if tensor.is_floating_point():
        return "values"
    return "ids" if key == "input_ids" else "positions" if named_role(key) == "positions" else "marks"


def mask_form(key: str, shape: tuple[int, ...], entries: tuple[int, ...], layout: Layout) -> AuxForm | None:
    """How a mask lies over entries of this [rows, entries] shape. Where both sequences are as long, its name says."""
    if shape == entries:
        return "marks"
    if len(shape) < 2 or shape[-1] != entries[1]:
        return None
    is_cross = shape[-2] in (1, layout.shape[1])
    if shape[-2] == entries[1] and not (is_cross and re.search("cross|memory|^encoder_attention", key)):
        return "square"
    return "cross" if is_cross else None


def masks_over(aux: AuxInput, batch: Mapping[str, Any], layout: Layout) -> dict[str, AuxInput]:
    """The masks through which the tokens read an input whose owners were stated."""
    owner = torch.atleast_2d(aux.owner)
    tokens = torch.atleast_2d(aux.tokens)
    found = {}
    for key, value in batch.items():
        is_mask = isinstance(value, Tensor) and re.search("mask|bias", key)
        if not is_mask or (owner.shape[1] == layout.shape[1] and not re.search("cross|memory|encoder", key)):
            continue
        form = mask_form(key, tuple(value.shape), tuple(owner.shape), layout)
        if form is not None:
            found[key] = AuxInput(aux.medium, form, owner, tokens, is_stated=True)
    return found

"""The changes to a call that mend its images, its audio, or an encoder-decoder's masks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...layout.layout import Layout
from ...layout.masks import SquareMask
from ...layout.media.aux_inputs import AuxInput
from ...layout.media.encoder_source import CROSS_MASK
from ...layout.modes import additive
from ...layout.roles import with_role
from ...runtime import introspect
from ...runtime.call import Call
from ...runtime.media.mrope import packed_positions
from ..changes import float_type, with_arguments


def in_their_places(call: Call) -> Call:
    """Give each example what its source has, or else put its entries in the order of the placeholders."""
    batch = dict(call.batch)
    stated = {}
    for key, aux in call.layout.aux_inputs.items():
        batch[key] = aux.reordered(batch[key]) if aux.truth is None else aux.truth
        if aux.is_stated and aux.is_content and aux.truth is None:
            stated[key] = aux.owner if aux.order is None else aux.owner.flatten()[aux.order].view_as(aux.owner)
    return call.with_batch(batch).with_rebuilt_layout(batch, stated=stated)


def with_mrope(call: Call) -> Call:
    positions = packed_positions(call)
    return call if positions is None else with_arguments(call, position_ids=positions)


def with_images_open(call: Call) -> Call:
    """Open the batch's own masks inside each image."""
    layout = call.layout
    inside = (layout.allowed(two_way=True) & ~layout.allowed())[:, None].to(call.tokens.device)

    def opened(mask: Any) -> Any:
        if not isinstance(mask, Tensor) or mask.ndim != 4:
            return mask
        return torch.where(inside, mask.new_tensor(SquareMask(mask, layout).kind != "additive"), mask)

    given = call.batch["attention_mask"]
    masks = {kind: opened(mask) for kind, mask in given.items()} if isinstance(given, dict) else opened(given)
    return with_arguments(call, attention_mask=masks)


def with_decoder_masked(call: Call) -> Call:
    key = next(iter(with_role(call.batch, "square-mask", call.layout)), "decoder_attention_mask")
    return with_arguments(call, **{key: _mask_like(call, key, call.layout.allowed())})


def shares_one_mask(call: Call) -> bool:
    """Return whether the mask of the encoder also fits cross-attention, to which transformers hands it."""
    return call.source is not None and torch.equal(call.source, call.layout.owner)


def with_source_masked(call: Call) -> Call:
    """Add masks for the encoder and for cross-attention: those that the batch has, or else new ones."""
    assert call.source is not None
    source = call.source
    aux_inputs = call.layout.aux_inputs
    cells = {"square": Layout(source).allowed(causal=False), "cross": _across(call.layout, source)}
    forms = {key: aux.form for key, aux in aux_inputs.items() if aux.is_mask}
    runs_encoder = call.forward is None and call.core is not None and "encoder_outputs" not in call.batch
    if runs_encoder:
        forms = {"attention_mask": "square"}
        if not shares_one_mask(call):
            forms[CROSS_MASK] = "cross"
    elif "encoder_outputs" in call.batch:
        forms["attention_mask"] = "cross"
    like = next(aux for aux in aux_inputs.values() if aux.medium == "source")
    masked = {key: AuxInput("source", form, like.owner, like.tokens) for key, form in forms.items()}
    batch = call.batch | {key: _mask_like(call, key, cells[form]) for key, form in forms.items()}
    changed = call.with_batch(batch, Layout(call.layout.owner, aux_inputs | masked))
    return replace(changed, forward=_encoder_first) if runs_encoder and CROSS_MASK in forms else changed


def with_cross_masks(call: Call) -> Call:
    """Close the batch's masks over inputs with stated owners to all but each example's own entries."""
    masks = {key: aux for key, aux in call.layout.aux_inputs.items() if aux.form == "cross"}
    closed = {key: _mask_like(call, key, _across(call.layout, aux.owner)) for key, aux in masks.items()}
    return call.with_batch(call.batch | closed)


def _across(layout: Layout, owner: Tensor) -> Tensor:
    """Return [rows, tokens, entries] Booleans. Padding is open to the first entry, so that no softmax is empty."""
    allowed = (layout.owner[:, :, None] == owner[:, None]) & layout.real[:, :, None]
    allowed[:, :, 0] |= ~layout.real
    return allowed


def _mask_like(call: Call, key: str, allowed: Tensor) -> Tensor:
    """Build a mask: additive for transformers, and for a model of one's own in the form that it had."""
    given = call.batch.get(key)
    if call.core is None and isinstance(given, Tensor) and given.numel() == allowed.numel():
        is_additive = given.is_floating_point() and float(given.max()) <= 0
        return (additive(allowed, given.dtype) if is_additive else allowed).to(given).view_as(given)
    return additive(allowed, float_type(call)).to(call.tokens.device)


def _encoder_first(model: nn.Module, batch: dict[str, Any]) -> Any:
    source = {key: batch.pop(key) for key in ("input_ids", "inputs_embeds", "attention_mask") if key in batch}
    encoded = introspect.find_core(model).get_encoder()(**source)
    mask = batch.pop(CROSS_MASK, None)
    return model(encoder_outputs=encoded, attention_mask=mask, **batch)

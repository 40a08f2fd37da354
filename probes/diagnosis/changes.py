"""The changes to a call that fixes make. Each returns the call to try."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..layout.block_masks import BlockMaskReader, block_masks_in, is_block_mask, is_over_tokens
from ..layout.layout import Layout
from ..layout.masks import SquareMask
from ..layout.modes import SEPARATION_KEYS, VARLEN_KEYS, Batch, positions, separation
from ..layout.roles import with_role
from ..layout.stack import stacked
from ..layout.unpack import alone, with_true_offsets
from ..runtime import introspect
from ..runtime.call import Call
from ..runtime.int8 import without_outliers
from ..runtime.media.mrope import packed_positions
from ..runtime.media.unpacked_inputs import restored


def float_type(call: Call) -> torch.dtype:
    return next((p.dtype for p in call.model.parameters() if p.is_floating_point()), torch.float32)


def _marks(call: Call, mode: str, *, two_way: bool = False) -> Batch:
    options: dict[str, Any] = {"dtype": float_type(call), "device": call.tokens.device, "two_way": two_way}
    return separation(mode, call.layout, causal=bool(call.causal), **options)


def _restarting(call: Call) -> Tensor:
    """Return positions that restart at each example, with M-RoPE's rows if the model and the batch have images."""
    in_rows = packed_positions(call) if call.layout.modality.any() else None
    return positions(call.layout).to(call.tokens.device) if in_rows is None else in_rows


def with_arguments(call: Call, **changes: object) -> Call:
    return call.with_batch(call.batch | changes)


def without(call: Call, *keys: str) -> Call:
    return call.with_batch({key: value for key, value in call.batch.items() if key not in keys})


def repacked(call: Call, mode: str, *, two_way: bool = False) -> Call:
    marks = _marks(call, mode, two_way=two_way)
    if "position_ids" in marks:
        marks["position_ids"] = _restarting(call)
    return with_arguments(without(call, *SEPARATION_KEYS), **marks)


def with_block_mask(call: Call) -> Call:
    return with_arguments(call, attention_mask=_marks(call, "block-mask")["attention_mask"])


def with_offsets(call: Call) -> Call:
    return with_arguments(call, **{key: value for key, value in _marks(call, "varlen").items() if key in VARLEN_KEYS})


def restarted(call: Call, start: int = 0) -> Call:
    return with_arguments(call, position_ids=_restarting(call) + start)


def from_after_pad(call: Call) -> Call:
    return restarted(call, introspect.position_after_pad(call.config) or 0)


def with_mask_for_each_kind_of_layer(call: Call, *, two_way: bool = False) -> Call:
    call = repacked(call, "block-mask", two_way=two_way)
    full = call.batch["attention_mask"]
    window = introspect.thresholds(call.config)["sliding_window"]
    # transformers counts the token itself in a causal window, and not in one that looks both ways.
    reach = window - 1 if call.causal else window
    depth = positions(call.layout).to(full.device, torch.int32)
    distance = (depth[:, :, None] - depth[:, None])[:, None]
    near = (distance if call.causal else distance.abs()) <= reach
    sliding = full.masked_fill(~near, torch.finfo(full.dtype).min)
    return with_arguments(call, attention_mask={"full_attention": full, "sliding_attention": sliding})


def with_closed_masks(call: Call) -> Call:
    """Block the cells between examples, in each mask's own convention."""
    forbidden = ~call.layout.allowed(causal=bool(call.causal), two_way=True)[:, None]
    changes = {}
    for key, tensor in with_role(call.batch, "square-mask", call.layout).items():
        mask = SquareMask(tensor, call.layout)
        if len(mask.values) == len(forbidden):
            blocked = torch.finfo(tensor.dtype).min if mask.convention == "additive" else mask.inverted
            changes[key] = mask.values.masked_fill(forbidden.to(tensor.device), blocked).view_as(tensor)

    def closed(leaf: Any) -> Any:
        return BlockMaskReader(leaf, call.layout).closed() if is_over_tokens(leaf, call.layout) else leaf

    for key, value in call.batch.items():
        if block_masks_in(value, call.layout):
            changes[key] = tree_map(closed, value, is_leaf=is_block_mask)
    return with_arguments(call, **changes)


def with_own_offsets_rebuilt(call: Call) -> Call:
    return call.with_batch(with_true_offsets(call.batch, call.layout))


def with_own_positions_restarted(call: Call) -> Call:
    given = with_role(call.batch, "positions", call.layout)
    restarting = positions(call.layout)
    by_token = {key: value for key, value in given.items() if value.shape == call.layout.shape}
    return with_arguments(call, **{key: restarting.to(value) + value.min() for key, value in by_token.items()})


def with_no_outliers(call: Call) -> Call:
    def forward(_: nn.Module, batch: Batch) -> Any:
        with without_outliers(call.model):
            return call.invoke(batch)

    return replace(call, forward=forward)


def one_example_a_row(call: Call, examples: int = 4) -> Call:
    """Return the first few examples, unpacked and right-padded."""
    if call.layout.aux_inputs:
        return _rows_with_aux_inputs(call, call.layout.tokens[:examples])
    layout = call.layout
    lengths = call.layout.lengths[:examples]
    columns = torch.arange(max(lengths))
    picks = torch.stack([tokens[columns.clamp(max=len(tokens) - 1)] for tokens in layout.tokens[:examples]])
    unpacked = Layout.parse([[length] for length in lengths], picks.shape)
    batch = without(call, *SEPARATION_KEYS).batch
    for key, value in batch.items():
        if isinstance(value, Tensor) and call.inputs[key][0].is_plain:
            batch[key] = value.flatten(0, len(call.inputs[key][0].axes) - 1)[picks]
    return call.with_batch(batch | {"attention_mask": unpacked.real.long().to(call.tokens.device)}, unpacked)


def _rows_with_aux_inputs(call: Call, examples: list[Tensor]) -> Call:
    whole = call.batch | restored(call)
    marks = {*SEPARATION_KEYS, "decoder_attention_mask", "decoder_position_ids"}
    singles = [alone(whole, call.layout, tokens, without=marks) for tokens in examples]
    batch = stacked(singles, call.pad_id)
    layout = Layout.parse([[len(tokens)] for tokens in examples], batch[call.key].shape[:2])
    batch["decoder_attention_mask" if call.has_source else "attention_mask"] = layout.real.long().to(call.tokens.device)
    source = None
    if call.source is not None:
        is_source = batch["attention_mask"].cpu() != 0
        source = torch.where(is_source, torch.arange(len(is_source))[:, None], -1)
    return call.with_batch(batch).with_rebuilt_layout(batch, layout.owner, source)

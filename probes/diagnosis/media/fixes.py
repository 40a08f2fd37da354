"""The fixes for batches with images or audio, and for encoder-decoder models. They are tried before the others."""

from functools import partial

import torch
from torch import Tensor

from ...layout.pytrees import fingerprint
from ...runtime.media.mrope import has_mrope, own_positions
from ...runtime.media.unpacked_inputs import decoder_starts, token_types
from ..changes import repacked, with_arguments, with_mask_for_each_kind_of_layer
from ..fixes import ERASES_WINDOW, Fix, Symptoms, has_sliding_layers
from . import changes


def _mrope_rows(symptoms: Symptoms) -> int | None:
    """Count the rows of positions that a model with M-RoPE is given. None for other models, or with no positions."""
    given = symptoms.call.batch.get("position_ids")
    if not isinstance(given, Tensor) or not has_mrope(symptoms.call):
        return None
    return len(given) if given.ndim == 3 else 1


def _are_flat(symptoms: Symptoms) -> bool:
    """Return whether the positions are one row, or copies of one. That suits text, but may hide the boundaries."""
    rows = _mrope_rows(symptoms)
    has_images = bool(symptoms.call.layout.modality.any())
    if rows is None or rows == 1:
        return rows == 1 and (has_images or symptoms.crosses)
    given = symptoms.call.batch["position_ids"]
    return has_images and bool((given == given[:1]).all())


def _are_wrong(symptoms: Symptoms) -> bool:
    """Return whether M-RoPE's rows differ from each example's own. They may start anywhere, so only steps count."""
    call = symptoms.call
    layout = symptoms.call.layout
    if _mrope_rows(symptoms) in (None, 0, 1):
        return False
    own = own_positions(call)
    if own is None:
        return False
    given = call.batch["position_ids"][-len(own) :]
    if len(given) != len(own):
        return True
    shift = (given.cpu() - own.cpu()).flatten(1)
    return not all(
        torch.equal(shift[:, tokens], shift[:1, tokens[:1]].expand(len(own), len(tokens))) for tokens in layout.tokens
    )


def _lack_the_text_row(symptoms: Symptoms) -> bool:
    return _mrope_rows(symptoms) == 3 and symptoms.crosses and not symptoms.has("square-mask")


def _has_own_mask(symptoms: Symptoms) -> bool:
    return symptoms.has("square-mask") or isinstance(symptoms.call.batch.get("attention_mask"), dict)


def _has_blocks(symptoms: Symptoms) -> bool:
    layout = symptoms.call.layout
    return bool(symptoms.call.causal) and bool((layout.horizon != torch.arange(layout.shape[1])).any())


def _closes_images(symptoms: Symptoms) -> bool:
    call = symptoms.call
    if symptoms.leaks or not _has_blocks(symptoms) or not _has_own_mask(symptoms) or has_mrope(call):
        return False
    return fingerprint(changes.with_images_open(call).batch) != fingerprint(call.batch)


def _misplaces_blocks(symptoms: Symptoms) -> bool:
    """Return whether the blocks of images may be misplaced, although the token types are there and right."""
    call = symptoms.call
    has_types = any("token_type_ids" in key and value is not None for key, value in call.batch.items())
    is_suspect = has_types and not token_types(call) and not has_mrope(call)
    return is_suspect and _has_blocks(symptoms) and not _has_own_mask(symptoms) and not symptoms.crosses


_MROPE = (
    "Pass position_ids as [4, rows, tokens]: first positions that restart at each example, then the three rows "
    "that get_rope_index gives for each example by itself"
)
_TWO_WAY = "Pass restarting position_ids, and a block-diagonal 4D mask that is open both ways inside each image"
_TWO_WAY_TWICE = (
    "Pass restarting position_ids, and as attention_mask a dict of two block-diagonal 4D masks that are open both "
    'ways inside each image: "full_attention", and "sliding_attention", which also keeps to the window'
)
_ERASED = "By itself the model lets the tokens of an image see each other both ways. A causal 4D mask erases that."
_ON_OTHER_TOKENS = "The tokens that see each other both ways are not those of the images, in this packed row."
_two_way = partial(repacked, mode="block-mask", two_way=True)
_two_way_twice = partial(with_mask_for_each_kind_of_layer, two_way=True)

MISPLACED = Fix(
    "input-misplaced",
    "{misplaced}",
    "Join {misplaced_keys} in the order of the examples, each example's own and no other's",
    lambda s: s.leaks and any(aux.is_misplaced for aux in s.call.layout.aux_inputs.values()),
    changes.in_their_places,
)

FOR_STATED_OWNERS = [
    MISPLACED,
    Fix(
        "source-unmasked",
        "The cross-attention mask lets an example see the entries of other examples.",
        "Keep each example to its own entries in that mask",
        lambda s: s.crosses and any(aux.form == "cross" for aux in s.call.layout.aux_inputs.values()),
        changes.with_cross_masks,
    ),
]

FOR_MEDIA = [
    *FOR_STATED_OWNERS,
    Fix(
        "token-types-lost",
        "The model tells an image's tokens from text by {types}, which the batch lacks or has left unmarked.",
        "Pack {types} along with input_ids",
        lambda s: bool(token_types(s.call)),
        lambda call: with_arguments(call, **token_types(call)),
    ),
    Fix(
        "mrope-positions-flat",
        "The positions are flat. This model takes a row each for time, height and width, and finds the boundaries "
        "in a fourth.",
        _MROPE,
        _are_flat,
        changes.with_mrope,
    ),
    Fix(
        "mrope-positions-wrong",
        "The rows for time, height and width are not those that the model gives each example by itself.",
        _MROPE,
        _are_wrong,
        changes.with_mrope,
    ),
    Fix(
        "mrope-text-row-missing",
        "position_ids has M-RoPE's three rows, but the model finds the boundaries only in a fourth, of text positions.",
        _MROPE,
        _lack_the_text_row,
        changes.with_mrope,
    ),
    Fix(
        "mask-erases-image-block",
        _ERASED,
        "Open the mask both ways inside each image",
        _closes_images,
        changes.with_images_open,
    ),
    Fix(
        "mask-erases-image-block",
        _ERASED,
        _TWO_WAY_TWICE,
        lambda s: _closes_images(s) and has_sliding_layers(s),
        _two_way_twice,
    ),
    Fix(
        "mask-erases-window",
        ERASES_WINDOW,
        _TWO_WAY_TWICE,
        lambda s: s.lost_window and _has_blocks(s) and has_sliding_layers(s),
        _two_way_twice,
    ),
    Fix("image-blocks-misplaced", _ON_OTHER_TOKENS, _TWO_WAY, _misplaces_blocks, _two_way),
    Fix(
        "image-blocks-misplaced",
        _ON_OTHER_TOKENS,
        _TWO_WAY_TWICE,
        lambda s: _misplaces_blocks(s) and has_sliding_layers(s),
        _two_way_twice,
    ),
]

_NOT_ACTED_ON = "The model does not keep to boundaries and images that are given in this form."
MEDIA_REPACKINGS = {
    "a mask that is open inside images": Fix("boundaries-ignored", _NOT_ACTED_ON, _TWO_WAY, _has_blocks, _two_way),
    "such a mask for each kind of layer": Fix(
        "boundaries-ignored",
        _NOT_ACTED_ON,
        _TWO_WAY_TWICE,
        lambda s: _has_blocks(s) and has_sliding_layers(s),
        _two_way_twice,
    ),
}

_SOURCE_OPEN = "The encoder, or cross-attention, can see the source sequences of other examples."


def _has_one_source_mask(symptoms: Symptoms) -> bool:
    call = symptoms.call
    return call.forward is not None or "encoder_outputs" in call.batch or changes.shares_one_mask(call)


FOR_ENCODER_DECODERS = [
    MISPLACED,
    Fix(
        "decoder-start-lost",
        "The labels were shifted over the whole row, so a later target opens with the end of the one before, and "
        "not with the start token.",
        "Pass decoder_input_ids, shifted for each example by itself",
        lambda s: bool(decoder_starts(s.call)),
        lambda call: with_arguments(call, **decoder_starts(call)),
    ),
    Fix(
        "source-unmasked",
        _SOURCE_OPEN,
        "Give the encoder and cross-attention additive 4D masks that keep each example to its own source",
        lambda s: s.crosses and s.call.source is not None and _has_one_source_mask(s),
        changes.with_source_masked,
    ),
    Fix(
        "source-unmasked",
        f"{_SOURCE_OPEN} One attention_mask serves both, and cannot fit targets of other lengths than their sources.",
        "Run the encoder with a block-diagonal 4D mask. Then pass its result as encoder_outputs, with a "
        "[rows, 1, target, source] attention_mask",
        lambda s: s.crosses and s.call.source is not None and not _has_one_source_mask(s) and s.call.core is not None,
        changes.with_source_masked,
    ),
    Fix(
        "source-mask-wrong",
        "The masks hide part of an example's own source, or leave its padding open.",
        "Open the encoder both ways within each source, and cross-attention to all of that source and nothing else",
        lambda s: not s.leaks and s.call.source is not None and not decoder_starts(s.call),
        changes.with_source_masked,
    ),
    Fix(
        "decoder-unmasked",
        "The decoder's self-attention can see other examples, or later tokens.",
        "Pass as decoder_attention_mask an additive 4D mask that is block-diagonal and causal",
        lambda s: s.leaks,
        changes.with_decoder_masked,
    ),
]

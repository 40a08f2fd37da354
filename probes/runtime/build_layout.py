"""The whole layout of a call: its tokens, its placeholders, and the owners of its other inputs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..layout.layout import Layout, Lengths
from ..layout.media.aux_inputs import MEDIA
from ..layout.media.encoder_source import has_decoder, source_shape
from ..layout.media.owners import StatedOwners, read_owners, with_aux_inputs
from ..layout.modes import Batch
from ..layout.roles import IGNORED, token_key
from . import introspect

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
#: The settings that name placeholder ids, in the order of `MEDIA`.
_PLACEHOLDER_SETTINGS = (
    r"^(image|img)(_context|_patch)?_(token_)?(id|index)$",
    r"^video_token_(id|index)$",
    r"^(audio|sound)(_context)?_token_(id|index)$",
)


def placeholder_ids(config: Any) -> dict[int, int]:
    """Map each id that stands for part of an image, a video or a clip to its medium's number from 1."""
    pairs = []
    for number, pattern in enumerate(_PLACEHOLDER_SETTINGS, 1):
        pairs += [(token, number) for token in introspect.token_ids(config, pattern)]
    return dict(reversed(pairs))  # An id that serves two media counts as the first.


def modality_of(batch: Mapping[str, Any], ids: object, placeholders: Mapping[int, int]) -> Tensor | None:
    """Return `Layout.modality`, by the ids; or by what else marks placeholders, where there are no such ids."""
    if not isinstance(ids, Tensor):
        return None
    marks = ["image_embeds_position_mask"]
    if ids.is_floating_point() and placeholders:
        marks += TOKEN_TYPES
    for key in marks:
        if isinstance(batch.get(key), Tensor) and batch[key].shape == ids.shape[:2]:
            return batch[key].cpu().long().clamp(0, len(MEDIA))
    if ids.is_floating_point() or not placeholders:
        return None
    modality = torch.zeros(ids.shape, dtype=torch.long)
    for token, number in placeholders.items():
        modality[ids.cpu() == token] = number
    return modality


def with_decoder_inputs(core: Any, batch: Batch) -> Batch:
    """Return the batch with the tokens that an encoder-decoder would make for itself out of the labels."""
    labels = batch.get("labels")
    is_seq2seq = getattr(getattr(core, "config", None), "is_encoder_decoder", False) and core.can_generate()
    if has_decoder(batch) or not is_seq2seq or not isinstance(labels, Tensor) or labels.ndim != 2:
        return batch
    return batch | {"decoder_input_ids": shifted_right(core, labels)}


def shifted_right(core: Any, labels: Tensor) -> Tensor:
    """Return the decoder's tokens for these labels: the start token, then all the labels but the last."""
    if hasattr(core, "prepare_decoder_input_ids_from_labels"):
        with suppress(AttributeError):  # T5's default config names no start token.
            return core.prepare_decoder_input_ids_from_labels(labels=labels.clone())
    start = min(introspect.token_ids(core.config, "^decoder_start_token_id$"), default=0)
    pad = min(introspect.token_ids(core.config, "^pad_token_id$"), default=0)
    ids = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=start)
    return ids.masked_fill(ids == IGNORED, pad)


def parse_layout(
    batch: Batch, lengths: Lengths, placeholders: Mapping[int, int], *, decoder_lengths: Lengths | None, owners: object
) -> Layout:
    """Build the layout from the arguments of `probes.check`. With a decoder, it is that of the decoder's tokens."""
    shape = tuple(batch[token_key(batch)].shape[:2])
    encoder_shape = source_shape(batch) if has_decoder(batch) else None
    if encoder_shape is None:
        if decoder_lengths is not None and not has_decoder(batch):
            raise InputError("decoder_lengths is for an encoder-decoder, and the batch has no decoder_input_ids.")
        lengths = lengths if decoder_lengths is None else decoder_lengths
        layout = Layout.parse(lengths, shape)
        # In a tree, an example that is another's prefix owns no token, and its number would be a gap.
        owner = Layout.parse(layout.owner, shape).owner if layout.is_tree else layout.owner
        whole = build_layout(batch, owner, placeholders, read_owners(owners, batch, lengths, layout))
        if not layout.is_tree:
            return whole
        if any(aux.form != "shared" for aux in whole.aux_inputs.values()):
            raise InputError(f"Examples that share tokens cannot have inputs such as {next(iter(whole.aux_inputs))}.")
        layout.aux_inputs = whole.aux_inputs
        return layout
    source = Layout.parse(lengths, encoder_shape)
    if decoder_lengths is None:
        decoder_lengths = _decoder_owner(batch, source, shape)
    layout = Layout.parse(decoder_lengths, shape)
    if layout.is_tree or source.is_tree:
        raise InputError("An encoder-decoder's examples cannot share tokens. Pass lengths, and not Paths.")
    if layout.examples_by_row != source.examples_by_row:
        raise InputError(
            f"lengths has {source.examples_by_row} examples in its rows, and decoder_lengths {layout.examples_by_row}. "
            "Each example needs a source and a target."
        )
    return build_layout(batch, layout.owner, placeholders, read_owners(owners, batch, lengths, source), source.owner)


def _decoder_owner(batch: Batch, source: Layout, shape: tuple[int, ...]) -> Tensor:
    """Work out the decoder's example numbers, where they were not given."""
    if not source.is_packed and source.shape[0] == shape[0]:
        return one_target_per_row(batch, source.owner if source.shape == shape else None)
    if source.shape != shape:
        raise InputError(
            f"The source has shape {list(source.shape)} and the target {list(shape)}, so lengths cannot describe "
            "both. Pass the targets' lengths as decoder_lengths=."
        )
    return source.owner


def one_target_per_row(batch: Batch, otherwise: Tensor | None = None) -> Tensor:
    """Return the decoder's example numbers for one example per row, with padding as its mask or its labels show."""
    shape = batch[token_key(batch)].shape[:2]
    mask = batch.get("decoder_attention_mask")
    labels = batch.get("labels")
    if isinstance(mask, Tensor) and mask.shape == shape:
        return (mask.cpu() != 0).long() - 1
    if isinstance(labels, Tensor) and labels.shape == shape:
        up_to_last_label = (labels.cpu() != IGNORED).flip(1).cummax(1).values.flip(1)
        return up_to_last_label.long() - 1
    return torch.zeros(shape, dtype=torch.long) if otherwise is None else otherwise


def build_layout(
    batch: Batch, owner: Tensor, placeholders: Mapping[int, int], stated: StatedOwners, source: Tensor | None = None
) -> Layout:
    """Return the whole layout of a batch, with its placeholders and the owners of its other inputs.

    `owner` and `source` hold the example numbers of the tokens, and of an encoder's.
    """
    if source is None:
        modality = modality_of(batch, batch[token_key(batch)], placeholders)
        return with_aux_inputs(batch, Layout(owner, modality=modality), stated)
    source_layout = Layout(source, modality=modality_of(batch, batch.get("input_ids"), placeholders))
    return with_aux_inputs(batch, Layout(owner), stated, source_layout)

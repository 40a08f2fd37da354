"""The whole layout of a call: its tokens, its placeholders, and the owners of its other inputs."""

import re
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


def placeholder_ids(config: Any) -> dict[int, int]:
    """For each id that stands for part of an image, a video or a clip, its medium's number from 1."""
    patterns = [r"^(image|img)(_context|_patch)?_(token_)?(id|index)$", "^video_token_(id|index)$"]
    patterns.append(r"^(audio|sound)(_context)?_token_(id|index)$")
    found = [(token, number) for number, each in enumerate(patterns, 1) for token in introspect.token_ids(config, each)]
    return dict(reversed(found))


def modality_of(batch: Mapping[str, Any], ids: Any, placeholders: Mapping[int, int]) -> Tensor | None:
    """`Layout.filled`, by the ids; or by what else marks them, where there are no such ids."""
    if not isinstance(ids, Tensor):
        return None
    marks = [key for key in batch if re.fullmatch(r"image_embeds_position_mask", key)]
    if ids.is_floating_point() and placeholders:
        marks += TOKEN_TYPES
    for key in marks:
        if isinstance(batch.get(key), Tensor) and batch[key].shape == ids.shape[:2]:
            return batch[key].cpu().long().clamp(0, len(MEDIA))
    if ids.is_floating_point() or not placeholders:
        return None
    filled = torch.zeros(ids.shape, dtype=torch.long)
    for token, number in placeholders.items():
        filled[ids.cpu() == token] = number
    return filled


def with_decoder_inputs(core: Any, batch: Batch) -> Batch:
    """The batch, with the tokens that an encoder-decoder would make for itself out of the labels."""
    labels = batch.get("labels")
    makes_them = getattr(getattr(core, "config", None), "is_encoder_decoder", False) and core.can_generate()
    if has_decoder(batch) or not makes_them or not isinstance(labels, Tensor) or labels.ndim != 2:
        return batch
    return batch | {"decoder_input_ids": shifted_right(core, labels)}


def shifted_right(core: Any, labels: Tensor) -> Tensor:
    if hasattr(core, "prepare_decoder_input_ids_from_labels"):
        with suppress(AttributeError):  # T5's default config names no start token.
            return core.prepare_decoder_input_ids_from_labels(labels=labels.clone())
    start, pad = (
        min(introspect.token_ids(core.config, f"^{name}_token_id$"), default=0) for name in ("decoder_start", "pad")
    )
    ids = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=start)
    return ids.masked_fill(ids == IGNORED, pad)


def parse_layout(
    batch: Batch, lengths: Lengths, placeholders: Mapping[int, int], *, decoder_lengths: Lengths | None, owners: Any
) -> Layout:
    """From the arguments of `probes.check`. With a decoder, the layout is that of its tokens."""
    shape = tuple(batch[token_key(batch)].shape[:2])
    encoded = source_shape(batch) if has_decoder(batch) else None
    if encoded is None:
        if decoder_lengths is not None and not has_decoder(batch):
            raise InputError("decoder_lengths is for an encoder-decoder, and the batch has no decoder_input_ids.")
        lengths = lengths if decoder_lengths is None else decoder_lengths
        layout = Layout.parse(lengths, shape)
        return build_layout(batch, layout.owner, placeholders, read_owners(owners, batch, lengths, layout))
    source = Layout.parse(lengths, encoded)
    layout = Layout.parse(_targets(batch, source, shape) if decoder_lengths is None else decoder_lengths, shape)
    if layout.examples_by_row != source.examples_by_row:
        raise InputError(
            f"lengths has {source.examples_by_row} examples in its rows, and decoder_lengths {layout.examples_by_row}. "
            "Each example needs a source and a target."
        )
    return build_layout(batch, layout.owner, placeholders, read_owners(owners, batch, lengths, source), source.owner)


def _targets(batch: Batch, source: Layout, shape: tuple[int, ...]) -> Tensor:
    """The decoder's example numbers, where they were not given."""
    if not source.is_packed and source.shape[0] == shape[0]:
        return one_target_per_row(batch, source.owner if source.shape == shape else None)
    if source.shape != shape:
        raise InputError(
            f"The source has shape {list(source.shape)} and the target {list(shape)}, so lengths cannot describe "
            "both. Pass the targets' lengths as decoder_lengths=."
        )
    return source.owner


def one_target_per_row(batch: Batch, otherwise: Tensor | None = None) -> Tensor:
    """The decoder's example numbers, with padding as its mask or its labels show it."""
    shape = batch[token_key(batch)].shape[:2]
    mask = batch.get("decoder_attention_mask")
    labels = batch.get("labels")
    if isinstance(mask, Tensor) and mask.shape == shape:
        return (mask.cpu() != 0).long() - 1
    if isinstance(labels, Tensor) and labels.shape == shape:
        return (labels.cpu() != IGNORED).flip(1).cummax(1).values.flip(1).long() - 1
    return torch.zeros(shape, dtype=torch.long) if otherwise is None else otherwise


def build_layout(
    batch: Batch, owner: Tensor, placeholders: Mapping[int, int], stated: StatedOwners, source: Tensor | None = None
) -> Layout:
    """`owner` and `source` hold the example numbers of the tokens, and of an encoder's."""
    if source is None:
        filled = modality_of(batch, batch[token_key(batch)], placeholders)
        return with_aux_inputs(batch, Layout(owner, modality=filled), stated)
    encoded = Layout(source, modality=modality_of(batch, batch.get("input_ids"), placeholders))
    return with_aux_inputs(batch, Layout(owner), stated, encoded)

"""Which tokens of a dataset's row, or of a batch, are padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...layout.roles import IGNORED


def listed(values: Any) -> list[int]:
    return [] if values is None else torch.as_tensor(values).flatten().tolist()


def _column(feature: Mapping[str, Any], name: str, size: int) -> np.ndarray | None:
    values = listed(feature.get(name))
    return np.array(values) if len(values) == size else None


def marked_span(feature: Mapping[str, Any], pad: set[int]) -> tuple[int, int]:
    """Where the real tokens lie, as far as the row itself says: by its mask, or by padding at position 0."""
    row = np.array(listed(feature["input_ids"]))
    mask, positions, labels = (
        _column(feature, name, len(row)) for name in ("attention_mask", "position_ids", "labels")
    )
    real = np.ones(len(row), bool) if mask is None else mask != 0
    if positions is not None:
        filler = np.isin(row, list(pad)) | (labels is not None and labels == IGNORED)
        real &= ~np.logical_and.accumulate((~real | (filler & (positions == 0)))[::-1])[::-1]
        # Or the padding counts its own positions from 0.
        closing = np.logical_and.accumulate((np.isin(row, list(pad)) & (labels is None or labels == IGNORED))[::-1])
        real &= ~np.logical_or.accumulate(closing[::-1] & (positions == 0))
    places = np.flatnonzero(real)
    return (int(places[0]), int(places[-1]) + 1) if len(places) else (0, len(row))


def unpadded_span(feature: Mapping[str, Any], pad: set[int], eos: set[int]) -> tuple[int, int]:
    """Where the real tokens lie in a row that was padded before it reached the collator, marked or not."""
    row = listed(feature["input_ids"])
    (start, end) = marked_span(feature, pad)
    labels = _column(feature, "labels", len(row))
    untrained = np.zeros(len(row), bool) if labels is None else labels == IGNORED
    if end - start < len(row):
        return start, end
    has_mask = _column(feature, "attention_mask", len(row)) is not None
    while end > 1 and row[end - 1] in pad and (untrained[end - 1] or not has_mask):
        # The first of the run may be the example's own last token.
        if row[end - 2] not in pad and (row[end - 1] in eos or not untrained[end - 1]):
            break
        end -= 1
    return start, end


def has_square_mask(batch: Mapping[str, Any], width: int) -> bool:
    masks = batch.get("attention_mask")
    masks = masks.values() if isinstance(masks, Mapping) else [masks]
    return any(getattr(mask, "shape", ())[1:][-2:] == (width, width) for mask in masks)


def padding_of(batch: Mapping[str, Any], ids: Tensor, pad: set[int]) -> Tensor:
    mask = batch.get("attention_mask")
    labels = batch.get("labels")
    if isinstance(mask, Tensor) and mask.shape == ids.shape and not mask.all():
        return mask.cpu() == 0
    padding = torch.isin(ids, torch.tensor(sorted(pad), dtype=ids.dtype))
    if isinstance(labels, Tensor) and labels.shape == ids.shape:
        padding = labels.cpu() == IGNORED
    return padding.flip(1).cumprod(1).flip(1).bool()


def with_added_tokens(owner: Tensor, batch: Mapping[str, Any], ids: Tensor, eos: set[int], pad: set[int]) -> Tensor:
    """A collator may add tokens: EOS goes with the example before, anything else with the one after."""
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        owner[mask.cpu() == 0] = -1
    for row, column in ((owner < 0) & ~padding_of(batch, ids, pad)).nonzero().tolist():
        before = owner[row, :column]
        after = owner[row, column:]
        before = before[before >= 0]
        after = after[after >= 0]
        token = int(ids[row, column])
        if token in pad and token not in eos:
            continue
        if len(before) and (token in eos or not len(after)):
            owner[row, column] = before[-1]
        elif len(after):
            owner[row, column] = after[0]
    return with_openers(owner, batch.get("position_ids"), ids, eos)


def with_openers(owner: Tensor, positions: Any, ids: Tensor, eos: set[int]) -> Tensor:
    """GPT-2's EOS is its BOS too. In a row that opens with one, each at position 0 opens the example that follows."""
    if not isinstance(positions, Tensor) or positions.shape != ids.shape or ids.shape[1] < 2:
        return owner
    positions = positions.cpu()
    opens = torch.isin(ids[:, :-1], torch.tensor(sorted(eos), dtype=ids.dtype))
    opens &= (positions[:, :-1] == 0) & (positions[:, 1:] == 1) & (owner[:, 1:] >= 0)
    owner[:, :-1] = torch.where(opens & opens[:, :1], owner[:, 1:], owner[:, :-1])
    first = int(owner[owner >= 0].min()) if (owner >= 0).any() else 0
    return torch.where(owner >= 0, owner - first, owner)

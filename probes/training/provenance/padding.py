"""Which tokens of a dataset's row, or of a batch, are padding, and whose the tokens are that a packer added."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...layout.modes import Batch
from ...layout.roles import IGNORED
from .columns import DatasetRow, flat_list


def _column(row: DatasetRow, name: str, size: int) -> list[int] | None:
    values = row.get(name)
    if values is None or math.prod(getattr(values, "shape", [size])) != size:
        return None
    values = flat_list(values)
    return values if len(values) == size else None


def _closing_run(flags: np.ndarray) -> np.ndarray:
    """Keep only the run of True at the end."""
    return np.logical_and.accumulate(flags[::-1])[::-1]


def is_among(ids: Tensor, tokens: set[int]) -> Tensor:
    return torch.isin(ids, torch.tensor(sorted(tokens), dtype=ids.dtype))


def marked_span(row: DatasetRow, pad: set[int]) -> slice:
    """Return where the real tokens lie, as far as the row itself says: by its mask, or by padding at position 0."""
    ids = flat_list(row["input_ids"])
    mask = _column(row, "attention_mask", len(ids))
    positions = _column(row, "position_ids", len(ids))
    labels = None if positions is None else _column(row, "labels", len(ids))
    may_end_in_padding = bool(positions) and (ids[-1] in pad or (labels is not None and labels[-1] == IGNORED))
    if not may_end_in_padding and (mask is None or all(mask)):
        return slice(0, len(ids))
    real = np.ones(len(ids), bool) if mask is None else np.array(mask) != 0
    if positions is not None:
        is_first = np.array(positions) == 0
        is_pad = np.isin(ids, list(pad))
        may_be_padding = is_pad if labels is None else is_pad | (np.array(labels) == IGNORED)
        real &= ~_closing_run(~real | (may_be_padding & is_first))
        # Or the padding counts its own positions from 0.
        is_padding = is_pad if labels is None else is_pad & (np.array(labels) == IGNORED)
        real &= ~np.logical_or.accumulate(_closing_run(is_padding) & is_first)
    columns = np.flatnonzero(real)
    if not len(columns):
        return slice(0, len(ids))
    return slice(int(columns[0]), int(columns[-1]) + 1)


def unpadded_span(row: DatasetRow, pad: set[int], eos: set[int]) -> slice:
    """Return where the real tokens lie in a row that was padded before it reached the collator, marked or not."""
    ids = flat_list(row["input_ids"])
    marked = marked_span(row, pad)
    if marked != slice(0, len(ids)) or not ids or ids[-1] not in pad:
        return marked
    labels = _column(row, "labels", len(ids))
    has_mask = _column(row, "attention_mask", len(ids)) is not None
    end = len(ids)
    while end > 1 and ids[end - 1] in pad:
        is_trained = labels is None or labels[end - 1] != IGNORED
        if is_trained and has_mask:
            break
        is_first_of_the_run = ids[end - 2] not in pad
        if is_first_of_the_run and (ids[end - 1] in eos or is_trained):
            break  # It may be the example's own last token.
        end -= 1
    return slice(0, end)


def has_square_mask(batch: Batch, width: int) -> bool:
    given = batch.get("attention_mask")
    masks = given.values() if isinstance(given, Mapping) else [given]
    return any(getattr(mask, "shape", ())[1:][-2:] == (width, width) for mask in masks)


def padding_of(batch: Batch, ids: Tensor, pad: set[int]) -> Tensor:
    """Return True at a batch's padding: what its mask hides, or else each row's closing run that is not trained."""
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == ids.shape and not mask.all():
        return mask.cpu() == 0
    labels = batch.get("labels")
    if isinstance(labels, Tensor) and labels.shape == ids.shape:
        may_be_padding = labels.cpu() == IGNORED
    else:
        may_be_padding = is_among(ids, pad)
    closing_runs = np.logical_and.accumulate(may_be_padding.numpy()[:, ::-1], axis=1)
    return torch.from_numpy(closing_runs[:, ::-1].copy())


def with_added_tokens(
    owner: Tensor, batch: Batch, ids: Tensor, eos: set[int], pad: set[int], rows: Sequence[slice] = ()
) -> Tensor:
    """Give an example to each token that a collator added: an EOS to the one before, any other to the one after.

    It added none inside the dataset's `rows`.
    """
    numbers = owner.numpy()
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        numbers[(mask.cpu() == 0).numpy()] = -1
    added = numbers < 0
    if added.any():
        added &= ~padding_of(batch, ids, pad).numpy()
        for span in rows:
            added.ravel()[span] = False
    for place in np.flatnonzero(added).tolist():
        row, column = divmod(place, ids.shape[1])
        token = int(ids[row, column])
        if token in pad and token not in eos:
            continue
        before = owner[row, :column]
        before = before[before >= 0]
        after = owner[row, column:]
        after = after[after >= 0]
        if len(before) and (token in eos or not len(after)):
            owner[row, column] = before[-1]
        elif len(after) and not (token in pad and _stands_apart(batch, numbers, row, column)):
            owner[row, column] = after[0]
    return with_openers(owner, batch.get("position_ids"), ids, eos)


def _stands_apart(batch: Batch, owner: np.ndarray, row: int, column: int) -> bool:
    """Return whether the next example starts afresh after this token, which is then left padding and no BOS."""
    positions = batch.get("position_ids")
    if not isinstance(positions, Tensor) or positions.shape != owner.shape:
        return has_square_mask(batch, owner.shape[1])
    start = column + int((owner[row, column:] >= 0).argmax())
    return int(positions[row, start]) == 0


def with_openers(owner: Tensor, positions: object, ids: Tensor, eos: set[int]) -> Tensor:
    """Give each EOS at position 0 to the example that follows, in rows that open so. GPT-2's EOS is its BOS too."""
    if not isinstance(positions, Tensor) or positions.shape != ids.shape or ids.shape[1] < 2:
        return owner
    if eos.isdisjoint(ids.numpy()[:, 0].tolist()):
        return owner
    positions = positions.cpu()
    opens = is_among(ids[:, :-1], eos)
    opens &= (positions[:, :-1] == 0) & (positions[:, 1:] == 1) & (owner[:, 1:] >= 0)
    owner[:, :-1] = torch.where(opens & opens[:, :1], owner[:, 1:], owner[:, :-1])
    return owner

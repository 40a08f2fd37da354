"""Reading where the examples are from a batch's own marks. An example ends wherever any of them says so."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from ..errors import RepairError
from ..layout.masks import BLOCKED
from ..layout.modes import Batch
from ..layout.pytrees import is_cache, tensors_in
from ..layout.roles import has_tokens, named_role, token_key

#: The arguments in which models without a cache object carry state from one step of generation to the next.
_STATE = re.compile(r"(^|_)(past|cache|state|mems)$|^past_")


@dataclass(frozen=True)
class Spans:
    """The examples of a batch, in reading order. Small and hashable, so that many can be remembered."""

    shape: tuple[int, int]
    #: Indices into the flattened batch.
    starts: tuple[int, ...]
    lengths: tuple[int, ...]

    @property
    def is_packed(self) -> bool:
        """Whether any row holds several examples."""
        return len({start // self.shape[1] for start in self.starts}) < len(self.starts)

    def owner(self) -> Tensor:
        """[rows, tokens] example numbers, with -1 for padding."""
        owner = np.full(self.shape[0] * self.shape[1], -1)
        for number, (start, length) in enumerate(zip(self.starts, self.lengths, strict=True)):
            owner[start : start + length] = number
        return torch.from_numpy(owner.reshape(self.shape))


def shape_of(batch: Batch) -> tuple[int, int] | None:
    if not has_tokens(batch):
        return None
    rows, width = batch[token_key(batch)].shape[:2]
    return rows, width


def read_spans(batch: Batch, causal: bool | None) -> Spans | None:
    """Return the examples of a batch that has packing's marks, however few. None for any other, and in generation."""
    shape = shape_of(batch)
    mask = batch.get("attention_mask")
    caches = [value for value in batch.values() if is_cache(value)]
    if shape is None or _is_generating(caches, mask, shape):
        return None
    if isinstance(mask, BlockMask):
        mask = create_mask(mask.mask_mod, shape[0], 1, shape[1], shape[1], mask.kv_indices.device)
    cells = _open_cells(mask, shape)
    tokens = np.flatnonzero(_real_tokens(batch, cells, shape, causal))
    by_row = np.diff(tokens // shape[1], prepend=-1) != 0
    by_mask = by_row if cells is None else by_row | _blind_to_previous(cells, tokens)
    begins = by_mask | _marked(batch, tokens, shape)
    is_packed = begins.sum() > by_row.sum()
    if not is_packed and not (len(tokens) and _has_marks(batch, _spans(shape, tokens, begins))):
        return None

    if caches or batch.get("past_key_values") is not None:
        obstacle = "A packed batch cannot use a cache, which would join its examples. Leave the cache out."
    elif (holes := tokens[1:][(np.diff(tokens) > 1) & ~begins[1:]]).size:
        row, column = divmod(int(holes[0]) - 1, shape[1])
        obstacle = (
            f"attention_mask hides a token inside an example, at row {row}, column {column}. In a packed batch it may "
            "only mark padding between examples. If it is built from the pad id, and that is also EOS, leave it out."
        )
    elif mask is not None and not _is_flat(mask) and not _only_marks(mask, _spans(shape, tokens, by_mask), causal):
        obstacle = (
            "attention_mask says more than where the examples are, and the repair cannot keep that. "
            "Pass restarting position_ids in its place, or remove the repair."
        )
    else:
        return _spans(shape, tokens, begins)
    if is_packed:
        raise RepairError(obstacle)
    return None


def _has_marks(batch: Batch, spans: Spans) -> bool:
    """Return whether a packer could have made this batch of one example a row."""
    if comes_from_a_packer(batch):
        return True
    if has_cache(batch):
        return False
    positions = batch.get("position_ids")
    if positions is None:
        return has_square_mask(batch)
    if not isinstance(positions, Tensor) or positions.shape[-1:] != spans.shape[1:]:
        return False
    sections = _sections(_on_host(positions.float()), spans.shape)
    if spans.shape[1] == 1 and sections.any() and not torch.is_grad_enabled():
        return False  # A step of generation, in a model that keeps its cache to itself.
    # Positions that skip or repeat, as an image's do, say more than where an example is.
    return all(
        (sections[:, start : start + length] == sections[0, start] + np.arange(length)).all()
        for start, length in zip(spans.starts, spans.lengths, strict=True)
    )


def first_positions(batch: Batch, spans: Spans) -> list[float]:
    """Return the position at which each example starts. Empty if the batch gives none."""
    positions = batch.get("position_ids")
    if positions is None:
        return []
    return _sections(_on_host(positions.float()), spans.shape)[0, list(spans.starts)].tolist()


def has_cache(batch: Batch) -> bool:
    return any(is_cache(value) or (_STATE.search(key) and tensors_in(value)) for key, value in batch.items())


def has_square_mask(batch: Batch) -> bool:
    mask = batch.get("attention_mask")
    return mask is not None and not _is_flat(mask)


def has_image_grids(batch: Batch) -> bool:
    return any(value is not None for key, value in batch.items() if key.endswith("grid_thw"))


def comes_from_a_packer(batch: Batch) -> bool:
    """Return whether the batch has marks that nothing else gives: offsets, seq_idx or example numbers."""
    mask = batch.get("attention_mask")
    marks = [
        key for key, value in batch.items() if value is not None and (key == "seq_idx" or named_role(key) == "offsets")
    ]
    return bool(marks) or (mask is not None and _is_flat(mask) and bool((mask > 1).any()))


def _spans(shape: tuple[int, int], tokens: np.ndarray, begins: np.ndarray) -> Spans:
    lengths = np.diff(np.flatnonzero(begins), append=len(tokens))
    return Spans(shape, tuple(tokens[begins].tolist()), tuple(lengths.tolist()))


def _is_flat(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2


def _is_generating(caches: list[Any], mask: Any, shape: tuple[int, int]) -> bool:
    """`generate` may build masks over its cache. Continuous batching packs requests, and keeps them apart itself."""
    is_paged = any("Paged" in type(cache).__name__ for cache in caches)
    return bool(caches) and (is_paged or shape[1] == 1 or (mask is not None and not _is_flat(mask)))


def _square(mask: Any, shape: tuple[int, int]) -> Tensor | None:
    """As [rows, heads, query, key]. The model builds the masks of its other kinds of layer again."""
    if isinstance(mask, Mapping):
        mask = mask.get("full_attention")
    if not isinstance(mask, Tensor) or mask.ndim < 3 or mask.shape[-2:] != (shape[1], shape[1]):
        return None
    return mask.reshape(len(mask), -1, shape[1], shape[1]).expand(shape[0], -1, -1, -1)


def _open_cells(mask: Any, shape: tuple[int, int]) -> Tensor | None:
    square = _square(mask, shape)
    if square is None:
        return None
    is_additive = square.is_floating_point() and (square.min() < 0 or square.max() != 1)
    return square >= BLOCKED if is_additive else square != 0


def _real_tokens(batch: Batch, cells: Tensor | None, shape: tuple[int, int], causal: bool | None) -> np.ndarray:
    real = np.ones(shape, dtype=bool)
    mask = batch.get("attention_mask")
    if mask is not None and _is_flat(mask) and mask.shape[1] >= shape[1]:
        real &= _on_host(mask[:, -shape[1] :] != 0)
    if cells is not None:
        real &= _on_host(cells[:, 0].diagonal(dim1=1, dim2=2))
    if cells is not None and causal:  # transformers opens the whole row of a padding token that would see nothing.
        sees_all = _on_host(cells[:, 0].all(-1))
        real[:, :-1] &= ~sees_all[:, :-1] | sees_all.all(1, keepdims=True)
    numbers = batch.get("seq_idx")
    if isinstance(numbers, Tensor) and numbers.shape == shape:
        real &= _on_host(numbers >= 0)
    return real


def _blind_to_previous(cells: Tensor, tokens: np.ndarray) -> np.ndarray:
    rows, columns = torch.from_numpy(np.stack(np.divmod(tokens, cells.shape[-1]))).to(cells.device)
    return ~_on_host(cells[rows, 0, columns, columns.roll(1)])


def _only_marks(mask: Any, spans: Spans, causal: bool | None) -> bool:
    """Whether it opens just the cells inside each example, and adds no bias to them."""
    square = _square(mask, spans.shape)
    cells = _open_cells(mask, spans.shape)
    if square is None or cells is None or (cells & (square != square.max())).any():
        return False
    owner = spans.owner().to(cells.device)
    same = (owner[:, :, None] == owner[:, None])[:, None]
    real = (owner >= 0)[:, None, :, None]
    ways = (True, False) if causal is None else (causal,)
    return any(not ((cells != (same.tril() if way else same)) & real).any() for way in ways)


def _marked(batch: Batch, tokens: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """For each real token, whether positions, offsets or example numbers begin an example there."""
    begins = np.zeros(len(tokens), dtype=bool)
    for key, value in batch.items():
        if not isinstance(value, Tensor):
            continue
        if named_role(key) == "offsets":
            begins |= _at_offsets(key, _on_host(value).ravel(), tokens, shape)
        elif named_role(key) == "positions" and value.shape[-1:] == shape[1:]:
            begins[1:] |= _restarts(_on_host(value.float()), tokens, shape)
        elif key in ("seq_idx", "attention_mask") and value.ndim == 2:
            numbers = value[:, -shape[1] :]  # A mask also covers the cache.
            if numbers.shape == shape:
                begins[1:] |= np.diff(_on_host(numbers.float()).ravel()[tokens]) != 0
    return begins


def _sections(positions: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the positions as [sections, rows × tokens]."""
    return np.broadcast_to(positions, (*positions.shape[:-2], *shape)).reshape(-1, shape[0] * shape[1])


def _restarts(positions: np.ndarray, tokens: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """A position that falls, or stays at the lowest. Of several sections, as for images, all must be back at 0."""
    sections = _sections(positions, shape)[:, tokens]
    if len(sections) > 1:
        return np.count_nonzero(sections[:, 1:], axis=0) == 0
    return (np.diff(sections[0]) < 0) | (sections[0, 1:] == sections.min(initial=np.inf))


def _at_offsets(key: str, offsets: np.ndarray, tokens: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Offsets count every column, or else only the real tokens. Those of one row may stop before its padding."""
    end = offsets.max(initial=0)
    size = shape[0] * shape[1]
    if end == len(tokens):
        return np.isin(np.arange(len(tokens)), offsets)
    if end == size or (shape[0] == 1 and end < size):
        return np.isin(tokens, offsets)
    raise RepairError(f"{key} ends at {end}, but the batch has {shape[0]} row(s) of {shape[1]} tokens.")


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()

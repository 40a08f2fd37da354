"""Reading where the examples are from a batch's own marks. An example ends wherever any of them says so.

A prefix tree is read from its mask, and refused without one.
"""

import re
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from ..errors import RepairError
from ..layout.boundary_marks import example_starts, position_axes
from ..layout.masks import BLOCKED
from ..layout.modes import Batch
from ..layout.pytrees import is_cache, tensors_in
from ..layout.roles import has_tokens, named_role, token_key
from .spans import Spans, TreeSpans
from .tree_reading import read_tree, refuse_a_tree_of_positions

#: The arguments in which models without a cache object carry state from one step of generation to the next.
_STATE = re.compile(r"(^|_)(past|cache|state|mems)$|^past_")


def shape_of(batch: Batch) -> tuple[int, int] | None:
    """Return the rows and columns of the batch's tokens, or None if it has none."""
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
    real = _real_tokens(batch, cells, shape, causal)
    by_mask = example_starts(real)
    if cells is not None:
        by_mask[real] |= _blind_to_previous(cells, np.flatnonzero(real))
    starts = by_mask | _marked_starts(batch, real)
    spans = _spans(real, starts)
    if not spans.is_packed and not (real.any() and _has_marks(batch, spans)):
        return None

    hidden_token = _hidden_inside_an_example(real, starts)
    has_other_pattern = has_square_mask(batch) and not _only_marks_examples(mask, _spans(real, by_mask), causal)
    tree = _tree(batch, mask, cells, real) if has_other_pattern and causal is not False else None
    if caches or batch.get("past_key_values") is not None:
        obstacle = "A packed batch cannot use a cache, which would join its examples. Leave the cache out."
    elif tree is not None:
        return tree
    elif hidden_token is not None:
        row, column = divmod(hidden_token, shape[1])
        obstacle = (
            f"attention_mask hides a token inside an example, at row {row}, token {column}. In a packed batch it may "
            "only mark padding between examples. If it is built from the pad id, and that is also EOS, leave it out."
        )
    elif has_other_pattern:
        obstacle = (
            "attention_mask says more than where the examples are, and the repair cannot keep that. "
            "Pass restarting position_ids in its place, or for a tree a mask of each token's ancestors with no bias, "
            "or remove the repair."
        )
    else:
        if spans.is_packed and causal is not False:
            _refuse_an_unmarked_tree(batch, real, by_mask)
        return spans
    if spans.is_packed:
        raise RepairError(obstacle)
    return None


def _positions(batch: Batch, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the batch's positions as [axes, rows × columns], if it has any."""
    for key, value in batch.items():
        if isinstance(value, Tensor) and named_role(key) == "positions" and value.shape[-1:] == shape[1:]:
            return position_axes(_on_host(value.float()), shape)
    return None


def _tree(batch: Batch, mask: object, cells: Tensor | None, real: np.ndarray) -> TreeSpans | None:
    """Return the tree that the mask describes, if it does, and adds no bias."""
    rows, width = real.shape
    square = _square(mask, (rows, width))
    if square is None or cells is None or not real.any() or (cells & (square != square.max())).any():
        return None
    return read_tree(cells, real, _positions(batch, real.shape))


def _refuse_an_unmarked_tree(batch: Batch, real: np.ndarray, by_mask: np.ndarray) -> None:
    """Raise if only positions start an example, and they might as well start a branch."""
    positions = _positions(batch, real.shape)
    if positions is None or (positions != positions[0]).any():  # An image's positions fall back too.
        return
    others = {key: value for key, value in batch.items() if named_role(key) != "positions"}
    refuse_a_tree_of_positions(positions[0], real, by_mask | _marked_starts(others, real))


def _hidden_inside_an_example(real: np.ndarray, starts: np.ndarray) -> int | None:
    """Return a token of padding between two of one example, as an index into the flattened batch."""
    tokens = np.flatnonzero(real)
    goes_on_after_a_gap = (np.diff(tokens) > 1) & ~starts[real][1:]
    if not goes_on_after_a_gap.any():
        return None
    return int(tokens[1:][goes_on_after_a_gap][0]) - 1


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
    axes = position_axes(_on_host(positions.float()), spans.shape)
    if spans.shape[1] == 1 and axes.any() and not torch.is_grad_enabled():
        return False  # A step of generation, in a model that keeps its cache to itself.
    # Positions that skip or repeat, as an image's do, say more than where an example is.
    return all(
        (axes[:, start : start + length] == axes[0, start] + np.arange(length)).all()
        for start, length in zip(spans.starts, spans.lengths, strict=True)
    )


def first_positions(batch: Batch, spans: Spans) -> list[float]:
    """Return the position at which each example starts. Empty if the batch gives none."""
    positions = batch.get("position_ids")
    if positions is None:
        return []
    return position_axes(_on_host(positions.float()), spans.shape)[0, list(spans.starts)].tolist()


def has_cache(batch: Batch) -> bool:
    return any(is_cache(value) or (_STATE.search(key) and tensors_in(value)) for key, value in batch.items())


def has_square_mask(batch: Batch) -> bool:
    mask = batch.get("attention_mask")
    return mask is not None and not _is_flat(mask)


def has_image_grids(batch: Batch) -> bool:
    return any(value is not None for key, value in batch.items() if key.endswith("grid_thw"))


def comes_from_a_packer(batch: Batch) -> bool:
    """Return whether the batch has marks that nothing else gives: offsets, seq_idx or example numbers."""
    given = [key for key, value in batch.items() if value is not None]
    if any(key == "seq_idx" or named_role(key) == "offsets" for key in given):
        return True
    mask = batch.get("attention_mask")
    return mask is not None and _is_flat(mask) and bool((mask > 1).any())


def _spans(real: np.ndarray, starts: np.ndarray) -> Spans:
    rows, width = real.shape
    lengths = np.diff(np.flatnonzero(starts[real]), append=real.sum())
    return Spans((rows, width), tuple(np.flatnonzero(starts).tolist()), tuple(lengths.tolist()))


def _is_flat(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2


def _is_generating(caches: list[object], mask: object, shape: tuple[int, int]) -> bool:
    """Return whether this is a step of generation.

    `generate` may build masks over its cache. Continuous batching packs requests, and keeps them apart itself.
    """
    if not caches:
        return False
    is_paged = any("Paged" in type(cache).__name__ for cache in caches)
    has_mask_over_cache = mask is not None and not _is_flat(mask)
    return is_paged or shape[1] == 1 or has_mask_over_cache


def _square(mask: object, shape: tuple[int, int]) -> Tensor | None:
    """Return the mask as [rows, heads, query, key]. The model builds the masks of its other kinds of layer again."""
    if isinstance(mask, Mapping):
        mask = mask.get("full_attention")
    if not isinstance(mask, Tensor) or mask.ndim < 3 or mask.shape[-2:] != (shape[1], shape[1]):
        return None
    return mask.reshape(len(mask), -1, shape[1], shape[1]).expand(shape[0], -1, -1, -1)


def _open_cells(mask: object, shape: tuple[int, int]) -> Tensor | None:
    """Return True where a square mask lets a query see a key. None for any other mask."""
    square = _square(mask, shape)
    if square is None:
        return None
    is_additive = square.is_floating_point() and (square.min() < 0 or square.max() != 1)
    return square >= BLOCKED if is_additive else square != 0


def _real_tokens(batch: Batch, cells: Tensor | None, shape: tuple[int, int], causal: bool | None) -> np.ndarray:
    """Return True at the tokens that no mark calls padding."""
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
    """Return, for each of these tokens, whether the mask hides the one before it."""
    places = np.stack(np.divmod(tokens, cells.shape[-1]))
    rows, columns = torch.from_numpy(places).to(cells.device)
    return ~_on_host(cells[rows, 0, columns, columns.roll(1)])


def _only_marks_examples(mask: object, spans: Spans, causal: bool | None) -> bool:
    """Return whether the mask opens just the cells inside each example, and adds no bias to them."""
    square = _square(mask, spans.shape)
    cells = _open_cells(mask, spans.shape)
    if square is None or cells is None or (cells & (square != square.max())).any():
        return False
    owner = spans.owner().to(cells.device)
    same = (owner[:, :, None] == owner[:, None])[:, None]
    real = (owner >= 0)[:, None, :, None]
    for is_causal in (True, False):
        expected = same.tril() if is_causal else same
        if causal in (None, is_causal) and not ((cells != expected) & real).any():
            return True
    return False


def _marked_starts(batch: Batch, real: np.ndarray) -> np.ndarray:
    """Return True where the batch's positions, offsets or example numbers start an example."""
    positions = []
    offsets = []
    numbers = []
    for key, value in batch.items():
        if not isinstance(value, Tensor):
            continue
        if named_role(key) == "offsets":
            offsets.append(_checked_offsets(key, _on_host(value).ravel(), real))
        elif named_role(key) == "positions" and value.shape[-1:] == real.shape[1:]:
            positions.append(_on_host(value.float()))
        elif key in ("seq_idx", "attention_mask") and value.ndim == 2:
            past_the_cache = value[:, -real.shape[1] :]
            if past_the_cache.shape == real.shape:
                numbers.append(_on_host(past_the_cache.float()))
    return example_starts(real, positions=positions, offsets=offsets, numbers=numbers)


def _checked_offsets(key: str, offsets: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return the offsets if they count every column, or every real token. One row's may stop before its padding."""
    rows, width = real.shape
    end = offsets.max(initial=0)
    if end in (real.sum(), real.size) or (rows == 1 and end < width):
        return offsets
    raise RepairError(f"{key} ends at {end}, but the batch has {rows} row(s) of {width} tokens.")


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()

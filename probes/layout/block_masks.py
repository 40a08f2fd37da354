"""Reading and rebuilding flex attention's `BlockMask`.

The kernel goes by two things. Tables say which blocks it skips and which it takes whole, and only in the other blocks
does it ask `mask_mod`. The two may disagree, so everything here reads both.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils._pytree import tree_flatten

from .layout import Layout
from .masks import query_slices

#: Takes one row, head, query and key, and says whether the cell is open.
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
#: What the kernel does with a block.
_SKIPPED = 0
_FULL = 1
_PARTIAL = 2


def is_block_mask(value: object) -> bool:
    return isinstance(value, BlockMask)


def block_masks_in(value: Any, layout: Layout) -> list[BlockMask]:
    """Return the masks of tokens by tokens in an argument. It may hold one for each kind of layer."""
    leaves, _ = tree_flatten(value, is_leaf=is_block_mask)
    return [leaf for leaf in leaves if is_over_tokens(leaf, layout)]


def is_over_tokens(value: object, layout: Layout) -> bool:
    width = layout.shape[1]
    return isinstance(value, BlockMask) and tuple(value.shape[-2:]) == (width, width)


def at_every_cell(function: Callable[..., Tensor], indices: Sequence[Tensor], *scores: Tensor) -> Tensor:
    """Evaluate a `mask_mod` or `score_mod` over these rows, heads, queries and keys."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    for axis in (3, 2, 1, 0):
        dims = (0,) * len(scores) + tuple(0 if other == axis else None for other in range(4))
        function = torch.vmap(function, dims)
    with TransformGetItemToIndex():  # As torch's own does. Older versions of vmap refuse an index of one number.
        return function(*scores, *indices)


def cells_of(mask: BlockMask, indices: Sequence[Tensor]) -> Tensor:
    """Return which cells the kernel attends to, over these rows, heads, queries and keys."""
    kinds = _block_kinds(mask)
    rows, heads, queries, keys = indices
    height, width = mask.BLOCK_SIZE
    kinds = kinds[rows % len(kinds)][:, heads % kinds.shape[1]].to(torch.int8)
    kinds = kinds[:, :, queries // height][..., keys // width]
    return (kinds == _FULL) | ((kinds == _PARTIAL) & at_every_cell(mask.mask_mod, indices))


def _with_tables(mask: BlockMask) -> MaskMod:
    """Return a `mask_mod` that also does what the tables do."""
    kinds = _block_kinds(mask)
    rows, heads = kinds.shape[:2]
    height, width = mask.BLOCK_SIZE
    mask_mod = mask.mask_mod

    def is_open(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        kind = kinds[row % rows, head % heads, query // height, key // width]
        return (kind == _FULL) | ((kind == _PARTIAL) & mask_mod(row, head, query, key))

    return is_open


def _block_kinds(mask: BlockMask) -> Tensor:
    """Return what the kernel does with each block, as [rows or 1, heads or 1, query blocks, key blocks]."""
    key_blocks = max(mask.kv_indices.shape[-1], -(-mask.shape[-1] // mask.BLOCK_SIZE[1]))

    def listed(counts: Tensor, indices: Tensor) -> Tensor:
        is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        times = counts.new_zeros(*counts.shape, key_blocks)
        return times.scatter_add(-1, indices.long() * is_used, is_used.to(times.dtype)) > 0

    kinds = listed(mask.kv_num_blocks, mask.kv_indices) * _PARTIAL
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        kinds = kinds.masked_fill(listed(mask.full_kv_num_blocks, mask.full_kv_indices), _FULL)
    return kinds.reshape((1,) * (4 - kinds.ndim) + kinds.shape)


def _heads(mask: BlockMask) -> int:
    return mask.shape[-3] if len(mask.shape) > 2 else 1


def _like(mask: BlockMask, mask_mod: MaskMod, rows: int, size: int) -> BlockMask:
    device: Any = mask.kv_indices.device
    return create_block_mask(mask_mod, rows, _heads(mask), size, size, device, BLOCK_SIZE=mask.BLOCK_SIZE)


class BlockMaskReader:
    """A mask of a batch's tokens, read a few queries at a time as `SquareMask` reads a tensor."""

    def __init__(self, mask: BlockMask, layout: Layout) -> None:
        self.mask = mask
        self.layout = layout
        self.device = mask.kv_indices.device

    def open_cells(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield (queries, the cells that are open to any head, as [rows, query, key])."""
        rows, width = self.layout.shape
        columns = torch.arange(width)
        for queries in query_slices(torch.Size((rows, _heads(self.mask), width, width))):
            yield queries, self._cells(torch.arange(rows), columns[queries], columns).any(1)

    def marks_only_boundaries(self) -> bool:
        """Return whether it has no window or pattern of its own to keep for an example alone."""
        return any(self._is_inside_examples(causal=causal) for causal in (True, False))

    def repacked(self, parts: list[Tensor]) -> BlockMask:
        """Return the mask of one row that holds `parts`, each the tokens of one example."""
        tokens = torch.cat(parts).to(self.device)
        rows = tokens // self.layout.shape[1]
        columns = tokens % self.layout.shape[1]
        is_open = _with_tables(self.mask)

        def cut_out(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return is_open(rows[query], head, columns[query], columns[key])

        return _like(self.mask, cut_out, 1, len(tokens))

    def closed(self) -> BlockMask:
        """Return the mask with every cell between two examples blocked."""
        is_open = _with_tables(self.mask)
        related = self.layout.allowed(causal=self.layout.is_tree).to(self.device)

        def inside(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return is_open(row, head, query, key) & related[row, query, key]

        return _like(self.mask, inside, *self.layout.shape)

    def _cells(self, rows: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        indices = [rows, torch.arange(_heads(self.mask)), queries, keys]
        return cells_of(self.mask, [index.to(self.device) for index in indices]).cpu()

    def own_cells(self, tokens: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield (the first query, [heads, query, key]) over one example's own tokens."""
        row = tokens[:1] // self.layout.shape[1]
        columns = tokens % self.layout.shape[1]
        for queries in query_slices(torch.Size((_heads(self.mask), len(tokens), len(tokens)))):
            yield queries.start, self._cells(row, columns[queries], columns)[0]

    def _is_inside_examples(self, *, causal: bool) -> bool:
        for tokens in self.layout.tokens:
            for first, cells in self.own_cells(tokens):
                whole = torch.ones_like(cells)
                if not torch.equal(cells, whole.tril(first) if causal else whole):
                    return False
        return True


@dataclass(frozen=True)
class BlockMaskData:
    """A mask as plain tensors, to hash or to send to another rank. A `mask_mod` is a closure, and allows neither."""

    #: The arguments of `BlockMask.from_kv_blocks` that are tensors.
    tables: dict[str, Any]
    seq_lengths: tuple[int, int]
    block_size: tuple[int, int]
    #: [patterns, queries of a block, keys of a block]
    patterns: Tensor
    #: [rows, heads, query blocks, key blocks]: which of `patterns` each block has.
    pattern_of: Tensor

    @classmethod
    def of(cls, mask: BlockMask, rows: int) -> "BlockMaskData":
        """Evaluate the mask in its partial blocks. Tables of one row may serve all the `rows` of a batch."""
        kinds = _block_kinds(mask)
        kinds = kinds.expand(max(rows, len(kinds)), -1, -1, -1)
        device = kinds.device
        queries, keys = mask.shape[-2:]
        height = min(mask.BLOCK_SIZE[0], queries)
        width = min(mask.BLOCK_SIZE[1], keys)
        blocked = torch.zeros(height, width, dtype=torch.bool, device=device)
        patterns = [blocked, ~blocked]  # In the order of _SKIPPED and _FULL.
        pattern_of = kinds.clone()
        for row, head, query_block, key_block in (kinds == _PARTIAL).nonzero().tolist():
            indices = [
                torch.tensor([row], device=device),
                torch.tensor([head], device=device),
                (query_block * height + torch.arange(height, device=device)).clamp(max=queries - 1),
                (key_block * width + torch.arange(width, device=device)).clamp(max=keys - 1),
            ]
            pattern_of[row, head, query_block, key_block] = len(patterns)
            patterns.append(at_every_cell(mask.mask_mod, indices)[0, 0])
        names = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
        tables = {name: getattr(mask, name) for name in names}
        return cls(tables, (queries, keys), mask.BLOCK_SIZE, torch.stack(patterns), pattern_of)

    def as_mask(self) -> BlockMask:
        patterns = self.patterns
        pattern_of = self.pattern_of
        rows, heads = pattern_of.shape[:2]
        height, width = patterns.shape[1:]

        def looked_up(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            pattern = pattern_of[row % rows, head % heads, query // height, key // width]
            return patterns[pattern, query % height, key % width]

        return BlockMask.from_kv_blocks(
            **self.tables, BLOCK_SIZE=self.block_size, mask_mod=looked_up, seq_lengths=self.seq_lengths
        )

"""Inputs that stand beside the tokens: images, audio, an encoder's source. Each entry has an example that owns it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

#: What fills placeholder tokens, in the order in which processors number their token types from 1.
MEDIA = ("image", "video", "audio")

AuxForm = Literal[
    "values",  # What the model reads, such as pixels. The probes change these.
    "ids",  # The same, as tokens.
    "marks",  # What describes them: sizes, grids, padding masks.
    "positions",
    "square",  # A mask of entries by entries.
    "cross",  # A mask that ends in tokens by entries.
    "reach",  # A mask that begins with rows, tokens and entries.
    "shared",  # It goes to every example whole.
]


@dataclass(frozen=True, eq=False)
class AuxInput:
    """One argument of a batch. An entry counts as part of the token at which it enters the row.

    tokens          a  <img> <img>  a  |  b  b  |  <img> <img>  c
    pixel_values       0                           1                owner [0, 2], tokens [1, 6]
    """

    #: One of `MEDIA`; "source" for what an encoder reads; "input" for anything else.
    medium: str
    form: AuxForm
    #: The example of each entry, or -1. Its shape is that of the axes that count entries.
    owner: Tensor
    #: The token of each entry, as an index into the flattened batch, or -1.
    tokens: Tensor
    #: The first of those axes.
    axis: int = 0
    #: Whether the owners were stated, and not read off the placeholders.
    is_stated: bool = False
    #: Where entries do not lie in the order of their placeholders: the order that they should have.
    order: Tensor | None = None
    #: For stated owners, the example whose placeholders each entry really fills.
    lands: Tensor | None = None
    #: What the source data has for this argument, where that is something else.
    truth: Any = None

    @property
    def is_content(self) -> bool:
        return self.form in ("values", "ids")

    @property
    def is_mask(self) -> bool:
        return self.form in ("square", "cross")

    @property
    def is_misplaced(self) -> bool:
        return self.order is not None or self.truth is not None

    def entries(self, examples: Sequence[int]) -> Tensor:
        """Return the entries of these examples, in this order, as indices into the flattened `owner`."""
        return torch.cat([(self.owner.flatten() == example).nonzero()[:, 0] for example in examples])

    def at(self, tokens: Tensor, value: Tensor) -> Tensor:
        """Mark the entries that stand at these [rows, tokens] Booleans. The result broadcasts against `value`."""
        chosen = tokens.flatten()[self.tokens] & (self.tokens >= 0)
        trailing_axes = value.ndim - self.axis - chosen.ndim
        return chosen.view(*[1] * self.axis, *chosen.shape, *[1] * trailing_axes).to(value.device)

    def mapped(self, change: Callable[..., Tensor], value: Any, *others: Any) -> Any:
        """Apply `change(aux, tensor, ...)` to each tensor of the argument. A list may hold one for each entry."""
        if self._lists_entries(value):
            parts = [replace(self, owner=self.owner[entry], tokens=self.tokens[entry]) for entry in range(len(value))]
            return [part.mapped(change, *items) for part, *items in zip(parts, value, *others, strict=True)]

        def change_leaf(leaf: Any, *other_leaves: Any) -> Any:
            return change(self, leaf, *other_leaves) if torch.is_tensor(leaf) else leaf

        return tree_map(change_leaf, value, *others)

    def _lists_entries(self, value: object) -> bool:
        return isinstance(value, list) and self.owner.shape == (len(value),)

    def per_entry(self, values: Tensor) -> Tensor:
        """Sum the values of each entry, and return the sums flattened."""
        axes = tuple(range(self.axis, self.axis + self.owner.ndim))
        entries_first = values.movedim(axes, tuple(range(len(axes))))
        return entries_first.reshape(self.owner.numel(), -1).sum(1)

    def take(self, value: Any, entries: Tensor, row: int, columns: Tensor) -> Any:
        """Return these entries of the argument, for the tokens at these columns of a row."""
        if self._lists_entries(value):
            return [value[entry] for entry in entries.tolist()]
        return tree_map_only(Tensor, lambda tensor: self._take(tensor, entries, row, columns), value)

    def _take(self, value: Tensor, entries: Tensor, row: int, columns: Tensor) -> Tensor:
        if self.form in ("square", "cross", "reach"):
            return self._take_from_mask(value, entries, row, columns)
        if self.owner.ndim == 1:
            return value.index_select(self.axis, entries.to(value.device))
        taken = value.flatten(0, 1)[entries][None]
        if self.form == "positions":  # They start again where the batch's own start.
            return taken - taken[:, :1] + value.flatten()[0]
        return taken

    def _take_from_mask(self, mask: Tensor, entries: Tensor, row: int, columns: Tensor) -> Tensor:
        rows, width = self.owner.shape
        keys = entries % width
        if self.form == "reach":
            return mask[row : row + 1, columns][:, :, keys]
        if mask.ndim > 2 and len(mask) % rows == 0:
            mask = mask.chunk(rows)[int(entries[0]) // width]
        queries = keys if self.form == "square" else columns.clamp(max=mask.shape[-2] - 1)
        return mask[..., queries[:, None], keys]

    def reordered(self, value: Any) -> Any:
        """Return the argument with each entry where `order` wants it."""
        if self.order is None or self.form == "reach":
            return value
        taken = self.take(value, self.order, 0, self.order)
        return taken.reshape(value.shape) if self.owner.ndim == 2 else taken

    def repacked(self, examples: Sequence[int], new_index: Tensor) -> "AuxInput":
        """Return this input for these examples by themselves. `new_index` gives each old token's new place."""
        if self.form == "shared":
            return self
        entries = self.entries(examples)
        counts = torch.tensor([int((self.owner == example).sum()) for example in examples])
        owner = torch.arange(len(examples)).repeat_interleave(counts)
        tokens = new_index[self.tokens.flatten()[entries]]
        shape = (1, -1) if self.owner.ndim == 2 else (-1,)
        return replace(self, owner=owner.view(shape), tokens=tokens.view(shape), order=None, lands=None, truth=None)


def with_numbers_kept(changed: Tensor, value: Tensor) -> Tensor:
    """Return `changed`, with the features of `value` that are whole numbers put back.

    A patch may carry its row and column among its pixels, as in Pix2Struct. Those index a table, and must stay.
    """
    if value.ndim != 3 or not value.is_floating_point():
        return changed
    features = value.detach().flatten(0, 1)
    is_whole = (features.frac() == 0).all(0)
    if is_whole.all():
        return changed
    varies = (features != features[:1]).any(0)
    return torch.where(is_whole & varies, value, changed)


SHARED = AuxInput("input", "shared", torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.long))

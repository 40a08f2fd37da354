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
        """Theirs, in this order, as indices into the flattened `owner`."""
        return torch.cat([(self.owner.flatten() == example).nonzero()[:, 0] for example in examples])

    def at(self, tokens: Tensor, value: Tensor) -> Tensor:
        """Booleans that broadcast against `value`: the entries that stand at these [rows, tokens] Booleans."""
        chosen = tokens.flatten()[self.tokens] & (self.tokens >= 0)
        after = value.ndim - self.axis - chosen.ndim
        return chosen.view(*[1] * self.axis, *chosen.shape, *[1] * after).to(value.device)

    def mapped(self, change: Callable[..., Tensor], value: Any, *others: Any) -> Any:
        """`change(side, tensor, ...)` on each tensor of the argument. A list may hold one for each entry."""
        if isinstance(value, list) and self.owner.shape == (len(value),):
            parts = [replace(self, owner=self.owner[n], tokens=self.tokens[n]) for n in range(len(value))]
            return [part.mapped(change, *items) for part, *items in zip(parts, value, *others, strict=True)]
        return tree_map(lambda own, *rest: change(self, own, *rest) if torch.is_tensor(own) else own, value, *others)

    def per_entry(self, values: Tensor) -> Tensor:
        """The sum of each entry, flattened."""
        axes = tuple(range(self.axis, self.axis + self.owner.ndim))
        return values.movedim(axes, tuple(range(len(axes)))).reshape(self.owner.numel(), -1).sum(1)

    def take(self, value: Any, entries: Tensor, row: int, columns: Tensor) -> Any:
        """These entries of the argument, for the tokens at these columns of a row."""
        if isinstance(value, list) and self.owner.shape == (len(value),):
            return [value[entry] for entry in entries.tolist()]
        return tree_map_only(Tensor, lambda tensor: self._take(tensor, entries, row, columns), value)

    def _take(self, value: Tensor, entries: Tensor, row: int, columns: Tensor) -> Tensor:
        if self.form in ("square", "cross", "reach"):
            rows, width = self.owner.shape
            keys = entries % width
            if self.form == "reach":
                return value[row : row + 1, columns][:, :, keys]
            if value.ndim > 2 and len(value) % rows == 0:
                value = value.chunk(rows)[int(entries[0]) // width]
            queries = keys if self.form == "square" else columns.clamp(max=value.shape[-2] - 1)
            return value[..., queries[:, None], keys]
        if self.owner.ndim == 1:
            return value.index_select(self.axis, entries.to(value.device))
        taken = value.flatten(0, 1)[entries][None]
        return taken - taken[:, :1] + value.flatten()[0] if self.form == "positions" else taken

    def reordered(self, value: Any) -> Any:
        """The argument with each entry where `order` wants it."""
        if self.order is None or self.form == "reach":
            return value
        taken = self.take(value, self.order, 0, self.order)
        return taken.reshape(value.shape) if self.owner.ndim == 2 else taken

    def repacked(self, examples: Sequence[int], moved: Tensor) -> "AuxInput":
        """For these examples by themselves. `moved` gives each old token's new place."""
        if self.form == "shared":
            return self
        entries = self.entries(examples)
        counts = torch.tensor([int((self.owner == example).sum()) for example in examples])
        owner = torch.arange(len(examples)).repeat_interleave(counts)
        tokens = moved[self.tokens.flatten()[entries]]
        shape = (1, -1) if self.owner.ndim == 2 else (-1,)
        return replace(self, owner=owner.view(shape), tokens=tokens.view(shape), order=None, lands=None, truth=None)


def with_numbers_kept(changed: Tensor, value: Tensor) -> Tensor:
    """A patch may carry its row and column among its pixels, as in Pix2Struct. Those index a table, and must stay."""
    if value.ndim != 3 or not value.is_floating_point():
        return changed
    features = value.detach().flatten(0, 1)
    is_whole = (features.frac() == 0).all(0)
    return changed if is_whole.all() else torch.where(is_whole & (features != features[:1]).any(0), value, changed)


SHARED = AuxInput("input", "shared", torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.long))

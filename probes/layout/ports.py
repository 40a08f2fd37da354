"""Which example owns each entry of a tensor.

Wherever a tensor's axes have to be worked out from its shape, a `Port` does it. Code that knows a tensor by its name,
such as labels or a mask, only checks that it has the shape which that name implies. The entries of images, audio and an
encoder's source are counted in `media/`.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from math import prod
from typing import Literal

import torch
from torch import Tensor, nn

from .layout import Layout
from .trl_tree import describes_the_tree

#: What a tensor has one entry for. "real token" leaves the padding out.
Unit = Literal["token", "real token", "example", "row"]


@dataclass(frozen=True)
class Port:
    """One tensor in or out of a call. It describes the tensor under any layout, so it also fits a solo run.

    Each entry stands at the last token whose embedding it may read. For lengths [3, 2]:

        token                       0 1 2 3 4
        logits                      a a a b b
        logits[:, 1:]               . a a b b     extra -1, shift 1
        next-token log-probability  a a . b .     ahead 1
        one score an example        . . a . b
    """

    path: str
    #: None where the entries belong to nothing that the layout knows.
    unit: Unit | None = None
    #: The axes that count entries: rows and columns, or one axis for all of them.
    axes: tuple[int, ...] = ()
    #: How many more entries than tokens a row has: -1 after a shift, 3 with three virtual tokens.
    extra: int = 0
    #: Entry e stands at token e + shift.
    shift: int = 0
    #: How far ahead the token is that an entry scores. It may read that token's id, and must share its example.
    ahead: int = 0

    @property
    def by_token(self) -> bool:
        return self.unit in ("token", "real token")

    @property
    def has_owners(self) -> bool:
        return self.by_token or self.unit == "example"

    @property
    def is_plain(self) -> bool:
        """Whether it has exactly one entry for every column of every row."""
        return self.unit == "token" and not (self.extra or self.shift or self.ahead)

    def sizes(self, layout: Layout) -> tuple[int, ...]:
        """Return the sizes that `axes` have under this layout."""
        rows, width = layout.shape
        flat = len(self.axes) == 1
        if self.unit == "token":
            return (rows * (width + self.extra),) if flat else (rows, width + self.extra)
        if self.unit == "real token":
            return (sum(self._entries_per_example(layout)),)
        if self.unit == "example":
            return (layout.count,) if flat else (rows, max(layout.examples_by_row))
        return (rows,)

    def _entries_per_example(self, layout: Layout) -> list[int]:
        return [max(length + self.extra, 0) for length in layout.lengths]

    def fits(self, shape: Sequence[int], layout: Layout) -> bool:
        return max(self.axes) < len(shape) and tuple(shape[axis] for axis in self.axes) == self.sizes(layout)

    def entry_shape(self, shape: Sequence[int]) -> list[int]:
        return [size for axis, size in enumerate(shape) if axis not in self.axes]

    def width(self, shape: Sequence[int]) -> int:
        """Return how many numbers one entry holds."""
        return prod(self.entry_shape(shape))

    def view(self, tensor: Tensor) -> Tensor:
        """Return the same memory, with the axes that count entries first."""
        return tensor.movedim(self.axes, tuple(range(len(self.axes))))

    def tokens(self, layout: Layout) -> Tensor:
        """Return the token of each entry of `view`, as an index into the flattened batch, or -1."""
        rows, width = layout.shape
        if self.is_plain:
            index = torch.arange(rows * width)
        elif self.unit == "token":
            columns = torch.arange(width + self.extra) + self.shift
            row_starts = width * torch.arange(rows)[:, None]
            index = torch.where((columns >= 0) & (columns < width), columns + row_starts, -1)
        elif self.unit == "real token":
            places = [torch.arange(count) + self.shift for count in self._entries_per_example(layout)]
            index = torch.cat([_at(tokens, place) for tokens, place in zip(layout.tokens, places, strict=True)])
        elif len(self.axes) == 1:
            index = layout.last_tokens
        else:
            by_row = list(layout.last_tokens.split(layout.examples_by_row))
            index = nn.utils.rnn.pad_sequence(by_row, batch_first=True, padding_value=-1)
        if self.ahead:
            owner = layout.owner.flatten()
            index = torch.where(_at(owner, index + self.ahead) == owner[index], index, -1)
        return index.reshape(self.sizes(layout))

    def owned(self, layout: Layout) -> Tensor:
        """Mark the tokens of examples at which an entry stands, as [rows, tokens] Booleans."""
        if self.is_plain:
            return layout.real
        index = self.tokens(layout)
        return layout.marked(index[index >= 0]) & layout.real

    def lay_out(self, tensor: Tensor, layout: Layout) -> Tensor:
        """Return the entries as [rows, tokens, width], with zeros where none stands."""
        count = prod(self.sizes(layout))
        if self.fits(tensor.shape, layout):
            entries = self.view(tensor).reshape(count, self.width(tensor.shape))
        elif count == 1:  # The model squeezed its only entry.
            entries = tensor.reshape(1, -1)
        else:
            raise ValueError(f"{self.path} has shape {list(tensor.shape)}, which is not one entry per {self.unit}")
        if not self.is_plain:
            index = self.tokens(layout).flatten().to(tensor.device)
            grid = entries.new_zeros(layout.size, entries.shape[1])
            entries = grid.index_copy(0, index[index >= 0], entries[index >= 0])
        return entries.unflatten(0, layout.shape)


def _at(values: Tensor, places: Tensor) -> Tensor:
    """Return `values[places]`, and -1 for a place outside them."""
    inside = (places >= 0) & (places < len(values))
    return torch.where(inside, values[places.clamp(0, len(values) - 1)], -1)


def readings(shape: Sequence[int], layout: Layout, *, path: str = "", extras: Iterable[int] = ()) -> Iterator[Port]:
    """Yield every port that fits this shape, the most usual first. `extras` are the other row lengths to allow."""
    single: list[tuple[int, ...]] = [(axis,) for axis in range(len(shape))]
    pairs = list(permutations(range(len(shape)), 2))
    usual_first = sorted(pairs + single, key=lambda axes: (axes[0], -len(axes)))
    candidates: list[tuple[Unit, list[tuple[int, ...]], int]] = [
        ("token", usual_first, 0),
        ("real token", single, 0),
        ("example", single + pairs[:1], 0),
    ]
    for extra in filter(None, extras):
        candidates += [("token", usual_first, extra), ("real token", single, extra)]
    candidates.append(("row", single[:1], 0))
    for unit, choices, extra in candidates:
        for axes in choices:
            port = Port(path, unit, axes, extra)
            if port.fits(shape, layout):
                yield port


def is_square(shape: Sequence[int], layout: Layout) -> bool:
    """Return whether it ends in tokens by tokens, as masks and attention maps do."""
    return tuple(shape[-2:]) == (layout.shape[1], layout.shape[1])


def is_evident(shape: Sequence[int], layout: Layout) -> bool:
    """Return whether this can only be [rows, tokens, width]."""
    return len(shape) == 3 and tuple(shape[:2]) == layout.shape and layout.shape[1] not in (shape[0], shape[2])


def output_port(
    path: str, shape: Sequence[int], layout: Layout, alone: tuple[Sequence[int], Layout] | None = None
) -> Port:
    """Return the port of an output. `alone` is its shape, and the layout, when one example ran by itself.

    One shape can mislead: a width may equal the row's length, and a classifier's [rows, classes] may equal
    [rows, tokens]. The axes that count entries are those that changed to match the second layout.
    """
    if alone is not None and len(alone[0]) != len(shape):
        alone = None
    if alone is None and len(shape) > 3 and is_square(shape, layout):
        return Port(path)
    extras = [-1]
    if alone is not None:
        extras += [size - layout.shape[1] for size in shape]
    for port in readings(shape, layout, path=path, extras=extras):
        if alone is not None and not (port.fits(*alone) and port.entry_shape(alone[0]) == port.entry_shape(shape)):
            continue
        several_vectors = prod(shape[1:-1]) > 1
        if not port.by_token and several_vectors and port.sizes(layout) == layout.shape[:1]:
            continue  # Some of each row's columns, as `logits_to_keep` leaves. Which ones is unknown.
        return port
    return Port(path)


def input_port(path: str, tensor: Tensor, layout: Layout) -> Port:
    """Return the port of an argument. Inputs put rows first, and a float [tokens, width] may be a table to look up."""
    if path in layout.aux_inputs or describes_the_tree(path):
        return Port(path)
    for port in readings(tensor.shape, layout, path=path, extras=[-1]):
        flat_marks = port.is_plain and tensor.ndim == 1
        if port.axes == (0, 1) or (port.axes == (0,) and (flat_marks or not port.by_token)):
            return port
    return Port(path)


def inner_port(shape: Sequence[int], layout: Layout) -> Port | None:
    """Return the port of a tensor between two modules, if it has one entry per token."""
    if len(shape) < 2 or (len(shape) > 3 and is_square(shape, layout)):
        return None
    return next((port for port in readings(shape, layout) if port.by_token), None)


def ids_port(ids: Tensor, tokens: Tensor, layout: Layout) -> Port | None:
    """Find the batch's `tokens` among the `ids` that reach an embedding: transposed, flattened or extended."""
    tokens = tokens.to(ids).flatten()
    extra = max(ids.shape[-1:], default=0) - layout.shape[1]
    for port in readings(ids.shape, layout, extras=[max(extra, 0)]):
        if not port.by_token or port.width(ids.shape) != 1:
            continue
        for shift in dict.fromkeys((0, -port.extra)):
            shifted = dataclasses.replace(port, shift=shift)
            index = shifted.tokens(layout).flatten().to(ids.device)
            has_token = index >= 0
            if torch.equal(shifted.view(ids).flatten()[has_token], tokens[index[has_token]]):
                return shifted
    return None

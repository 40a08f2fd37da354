"""Which token belongs to which example. This truth comes from outside the batch."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .media.aux_inputs import AuxInput
from .paths import Paths, as_lists

MAX_TOKENS = 1 << 20
MAX_EXAMPLES = 1 << 15
Lengths = Sequence[int] | Sequence[Sequence[int]] | Tensor | np.ndarray | Paths


class Layout:
    """The examples of a batch, and which of its tokens may read which.

    `owner[row, column]` is the example a token belongs to, from 0, or -1 for padding. A probe does not compare owners.
    It asks `may_read`, `context_of` or `readers_of`, which alone know that a token belongs to just one example.
    In a `TreeLayout` it may belong to several.
    """

    is_tree = False

    def __init__(
        self, owner: Tensor, aux_inputs: Mapping[str, AuxInput] | None = None, modality: Tensor | None = None
    ) -> None:
        self.owner = owner
        #: By argument, who owns the entries of the inputs that stand beside the tokens.
        self.aux_inputs = dict(aux_inputs or {})
        #: For each token, 0 for text, or else the number from 1 of the medium that takes its place.
        self.modality = torch.zeros_like(owner) if modality is None else modality
        self.real = owner >= 0
        self.shape = (owner.shape[0], owner.shape[1])
        #: The number of tokens, with padding.
        self.size = owner.numel()
        self.lengths: list[int] = torch.bincount(owner[self.real]).tolist()
        self.count = len(self.lengths)

    @classmethod
    def parse(cls, lengths: Lengths, shape: Sequence[int]) -> "Layout":
        """Read each row's example lengths, a [rows, columns] tensor of example numbers, or `Paths`."""
        rows, columns = shape
        within_limits(tokens=rows * columns)
        if isinstance(lengths, Paths):
            from .tree import layout_of_paths

            return layout_of_paths(lengths, shape)
        if isinstance(lengths, Tensor | np.ndarray) and lengths.ndim == 2:
            layout = cls(_renumber(torch.as_tensor(lengths).cpu(), rows, columns))
        else:
            layout = cls(_owner_from_lengths(_rows_of(lengths), rows, columns))
        if not layout.count:
            raise InputError("lengths names no example: every token is padding.")
        within_limits(examples=layout.count)
        return layout

    @classmethod
    def single(cls, length: int) -> "Layout":
        """Return the layout of one example that fills one row."""
        return cls(torch.zeros(1, length, dtype=torch.long))

    @property
    def as_lengths(self) -> Lengths:
        """What `parse` would make this layout of."""
        return self.owner

    @cached_property
    def parent(self) -> Tensor:
        """The token before each in its example, as an index into the flattened batch; or -1."""
        parent = torch.full((self.size,), -1)
        for tokens in self.tokens:
            parent[tokens[1:]] = tokens[:-1]
        return parent.view(self.shape)

    @cached_property
    def paths_through(self) -> Tensor:
        """How many examples each token belongs to."""
        return self.real.long()

    @property
    def pairs(self) -> int:
        """How many ordered pairs of examples there are."""
        return self.count * (self.count - 1)

    @property
    def is_packed(self) -> bool:
        return max(self.examples_by_row) > 1

    @cached_property
    def examples_by_row(self) -> list[int]:
        return torch.bincount(self.last_tokens // self.shape[1], minlength=self.shape[0]).tolist()

    @cached_property
    def first_tokens(self) -> Tensor:
        return torch.stack([tokens[0] for tokens in self.tokens])

    @cached_property
    def last_tokens(self) -> Tensor:
        return torch.stack([tokens[-1] for tokens in self.tokens])

    @cached_property
    def tokens(self) -> list[Tensor]:
        """Each example's tokens, as indices into the flattened batch."""
        order = self.owner.flatten().argsort(stable=True)
        return list(order[len(order) - sum(self.lengths) :].split(self.lengths))

    @cached_property
    def offset(self) -> Tensor:
        """Each token's place in its own example; 0 for padding."""
        offset = torch.zeros(self.size, dtype=torch.long)
        for tokens in self.tokens:
            offset[tokens] = torch.arange(len(tokens))
        return offset.view(self.shape)

    @cached_property
    def starts(self) -> Tensor:
        """True where a row, an example or a stretch of padding begins."""
        return self.owner.diff(prepend=torch.full((self.shape[0], 1), -2)) != 0

    @cached_property
    def horizon(self) -> Tensor:
        """The last column that each token of a causal model may see: its own, or the last of its image."""
        next_is_same_medium = (self.modality > 0) & (self.modality == self.modality.roll(-1, 1))
        continues = next_is_same_medium & ~self.starts.roll(-1, 1)
        ends = self._columns.masked_fill(continues, self.shape[1])
        return ends.flip(1).cummin(1).values.flip(1)

    @property
    def row_lengths(self) -> list[list[int]]:
        return [[self.lengths[example] for example in self.examples_in_row(row)] for row in range(self.shape[0])]

    def of(self, examples: Iterable[int]) -> Tensor:
        """Return [rows, tokens] Booleans that are True at the tokens of these examples."""
        return torch.isin(self.owner, torch.tensor(list(examples), dtype=torch.long))

    def only_of(self, examples: Iterable[int]) -> Tensor:
        """Return the same, less any token that an example shares with another."""
        return self.of(examples) & (self.paths_through == 1)

    def shares_of(self, values: Tensor, reader: int) -> Tensor:
        """Add up one value per token by example, with each token counted once: for `reader`, if it is one of its."""
        owner = self.owner.masked_fill(self.of([reader]), reader)
        return values.new_zeros(self.count).index_add(0, owner[self.real], values[self.real])

    def example_at(self, token: Tensor | int) -> int:
        """Return the example of one index into the flattened batch, or -1 for padding."""
        return int(self.owner.flatten()[token])

    def example_numbers(self, tokens: Tensor) -> Tensor:
        """Return `example_at` for each of these indices into the flattened batch."""
        return self.owner.flatten()[tokens]

    def examples_at(self, tokens: Tensor) -> list[int]:
        """Return the examples that hold any of these [rows, tokens] Booleans, in order."""
        return self.owner[tokens & self.real].unique().tolist()

    def examples_in_row(self, row: int) -> list[int]:
        return self.owner[row][self.real[row]].unique().tolist()

    def per_token(self, values: Tensor) -> Tensor:
        """Spread one value per example over its tokens. The values at padding mean nothing."""
        return values[self.owner]

    def marked(self, tokens: Tensor | int) -> Tensor:
        """Return [rows, tokens] Booleans that are True at these indices into the flattened batch."""
        marks = torch.zeros(self.shape, dtype=torch.bool)
        marks.view(-1)[tokens] = True
        return marks

    def place(self, token: int) -> list[int]:
        """Return the [row, column] of an index into the flattened batch."""
        return list(divmod(token, self.shape[1]))

    def per_example(self, values: Tensor, reduce: str = "sum") -> Tensor:
        """Reduce one value per token to one value per example."""
        empty = values.new_zeros(self.count)
        return empty.scatter_reduce(0, self.owner[self.real], values[self.real], reduce, include_self=False)

    def last_visible(self, tokens: Tensor) -> Tensor:
        """Return the last token that each of these may see in a causal model. All index the flattened batch."""
        return tokens - tokens % self.shape[1] + self.horizon.flatten()[tokens]

    def may_read(
        self, queries: Tensor, keys: Tensor, *, causal: bool, two_way: bool = True, device: torch.device | str = "cpu"
    ) -> Tensor:
        """Return [..., query, key] Booleans: whether each query's output may depend on each key.

        Both index the flattened batch. Padding reads nothing, and is read by nothing. With `two_way`, the tokens of
        one image see each other in a causal model too.
        """
        owner = self.owner.flatten()
        query_owner = owner[queries].masked_fill(owner[queries] < 0, -2)
        last = self.last_visible(queries) if two_way else queries
        by_query = torch.stack([query_owner, last])
        by_key = torch.stack([owner[keys], keys])
        sent = torch.cat([by_query, by_key], -1).to(device)  # One copy to the device, and not four.
        by_query, by_key = sent.split([queries.shape[-1], keys.shape[-1]], -1)
        readable = by_query[0, ..., None] == by_key[0, ..., None, :]
        if causal:
            readable &= by_key[1, ..., None, :] <= by_query[1, ..., None]
        return readable

    def context_of(self, tokens: Tensor, *, causal: bool) -> Tensor:
        """Return the tokens that the outputs at `tokens` may depend on. Both are [rows, tokens] Booleans."""
        last = self.per_example(torch.where(tokens, self.horizon, -1), "amax")
        first_column = self._columns if causal else 0
        return self.real & (self.per_token(last) >= first_column)

    def readers_of(self, tokens: Tensor, *, causal: bool) -> Tensor:
        """Return the tokens whose outputs may depend on `tokens`. Both are [rows, tokens] Booleans."""
        width = self.shape[1]
        first = self.per_example(torch.where(tokens, self._columns, width), "amin")
        last_column = self.horizon if causal else width - 1
        return self.real & (self.per_token(first) <= last_column)

    @property
    def _columns(self) -> Tensor:
        return torch.arange(self.shape[1]).expand(self.shape)

    def allowed(self, *, causal: bool = True, two_way: bool = False, queries: slice = slice(None)) -> Tensor:
        """Return `may_read` as an attention mask of [rows, query, key] Booleans, in which padding sees itself.

        Lengths [2, 3]:   x . . . .
                          x x . . .
                          . . x . .
                          . . x x .
                          . . x x x
        """
        tokens = torch.arange(self.size).view(self.shape)
        mask = self.may_read(tokens[:, queries], tokens, causal=causal, two_way=two_way)
        mask.diagonal(queries.start or 0, dim1=1, dim2=2).fill_(True)
        return mask

    def repacked(self, examples: Sequence[int]) -> "Layout":
        """Return the layout of these examples, in this order, as one row."""
        tokens = torch.cat([self.tokens[example] for example in examples])
        lengths = torch.tensor([self.lengths[example] for example in examples])
        owner = torch.arange(len(examples)).repeat_interleave(lengths)
        new_index = torch.full((self.size,), -1).index_copy(0, tokens, torch.arange(len(tokens)))
        aux_inputs = {}
        for key, aux in self.aux_inputs.items():
            if aux.form == "shared" or len(aux.entries(examples)):
                aux_inputs[key] = aux.repacked(examples, new_index)
        return Layout(owner[None], aux_inputs, self.modality.flatten()[tokens][None])


def within_limits(*, tokens: int = 0, examples: int = 0) -> None:
    """Raise `InputError` if a batch has too many tokens or examples."""
    if tokens > MAX_TOKENS:
        raise InputError(f"{tokens:,} tokens are past the limit of {MAX_TOKENS:,} per batch. Lower --length.")
    if examples > MAX_EXAMPLES:
        raise InputError(f"{examples:,} examples are past the limit of {MAX_EXAMPLES:,} per batch. Lower --examples.")


def _rows_of(lengths: object) -> list[list[int]]:
    """Return the example lengths of each row, after checking them."""
    rows = as_lists(lengths)
    if not isinstance(rows, list) or not rows:
        raise InputError(f"lengths must list each row's example lengths, like [[9, 6], [4]]; got {rows!r}.")
    if not all(isinstance(row, list) for row in rows):
        rows = [rows]
    for length in chain.from_iterable(rows):
        if type(length) is not int or length < 1:
            raise InputError(
                f"lengths holds {length!r}; each length must be a whole number of 1 or more. To give example numbers "
                "instead, pass a tensor; for each example's token numbers in the row, probes.Paths."
            )
    return rows


def _owner_from_lengths(lengths: list[list[int]], rows: int, columns: int) -> Tensor:
    if len(lengths) != rows:
        raise InputError(f"lengths describes {len(lengths)} row(s), but the batch has {rows}.")
    owner = torch.full((rows, columns), -1)
    first = 0
    for index, row in enumerate(lengths):
        if sum(row) > columns:
            raise InputError(f"The lengths of row {index} add up to {sum(row)}, but it has {columns} tokens.")
        repeats = torch.tensor(row, dtype=torch.long)
        owner[index, : sum(row)] = torch.arange(first, first + len(row)).repeat_interleave(repeats)
        first += len(row)
    return owner


def _renumber(numbers: Tensor, rows: int, columns: int) -> Tensor:
    """Number examples in reading order. The same number in two rows is two examples."""
    if tuple(numbers.shape) != (rows, columns):
        raise InputError(
            "A 2D lengths tensor holds one example number per token, so it must have the batch's shape "
            f"{[rows, columns]}, not {list(numbers.shape)}. To give lengths, pass lists."
        )
    if numbers.is_floating_point() or numbers.dtype == torch.bool or int(numbers.min()) < -1:
        raise InputError("A lengths tensor must hold whole example numbers, with -1 for padding.")
    examples: dict[tuple[int, int], int] = {}
    owner = []
    for index, row in enumerate(numbers.tolist()):
        owner.append([-1 if number < 0 else examples.setdefault((index, number), len(examples)) for number in row])
    return torch.tensor(owner)

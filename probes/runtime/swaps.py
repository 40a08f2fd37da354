"""Batches that hold other tokens in chosen places, and keep every shape."""

from collections import Counter
from collections.abc import Collection
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..layout.layout import Layout
from ..layout.media.aux_inputs import AuxInput, with_numbers_kept
from ..layout.modes import Batch
from ..layout.roles import role
from .call import Call

#: With fewer different ids than this in the batch, replacements are also drawn from the start of the vocabulary.
_FEW_IDS = 8
_VOCABULARY_START = 1024


class Swaps:
    """Special, padding and placeholder tokens stay. Other inputs with a vector for each token change at any token.

    An image, a clip or an encoder's source changes with the token at which it enters the row.
    """

    def __init__(self, call: Call, seed: int) -> None:
        self.call = call
        tokens = call.tokens.cpu()
        generator = torch.Generator().manual_seed(seed)
        #: For each argument that is swapped, what it holds at a token that is.
        self.others: dict[str, Tensor] = {}
        self.movable = call.layout.real
        if not tokens.is_floating_point():
            self.movable, self.others[call.key] = self._other_ids(tokens, call.layout, generator)
        for key, value in call.batch.items():
            if self._is_vector_a_token(key):
                self.others[key] = other_values(value, generator)
        self._sides = {key: aux for key, aux in call.layout.aux_inputs.items() if aux.is_content and key in call.batch}
        self._other_sides = {key: self._other_side(call.batch[key], aux, generator) for key, aux in self._sides.items()}

    @property
    def changeable(self) -> Tensor:
        """The tokens at which anything is swapped."""
        entered = [aux.tokens[aux.tokens >= 0] for aux in self._sides.values()]
        return self.movable | (
            self.call.layout.marked(torch.cat(entered)) & self.call.layout.real if entered else False
        )

    def _other_side(self, value: Any, aux: AuxInput, generator: torch.Generator) -> Any:
        if aux.form == "values":
            return tree_map_only(Tensor, lambda own: with_numbers_kept(other_values(own, generator), own), value)
        movable, others = self._other_ids(value.cpu(), Layout(aux.owner), generator)
        return others.where(movable, value.cpu())

    def _is_vector_a_token(self, key: str) -> bool:
        value = self.call.batch[key]
        ports = self.call.inputs[key]
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim < 3:
            return False
        if key == self.call.key:
            return True
        # Whole numbers in a float tensor are marks, such as one-hot example numbers.
        return ports[0].is_plain and not role(key, value, self.call.layout) and bool(value.frac().any())

    def _other_ids(self, tokens: Tensor, layout: Layout, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        def all_but(ids: frozenset[int]) -> Tensor:
            return layout.real & ~torch.isin(tokens, torch.tensor(sorted(ids), dtype=tokens.dtype))

        special = self.call.special | self._delimiters(tokens, layout)
        if not all_but(special).any():  # What makes up the examples is no delimiter.
            special = self.call.special
        movable = all_but(special) & (layout.modality == 0)
        pool = tokens[movable].unique()
        if len(pool) < _FEW_IDS:
            size = min(getattr(self.call.embedding, "num_embeddings", int(tokens.max()) + 1), _VOCABULARY_START)
            pool = torch.tensor(sorted((set(range(size)) - special) | set(pool.tolist())), dtype=tokens.dtype)
        if len(pool) < 2:
            return movable, tokens
        step = torch.randint(1, len(pool), tokens.shape, generator=generator)
        return movable, pool[(torch.searchsorted(pool, tokens.contiguous()) + step) % len(pool)]

    def _delimiters(self, tokens: Tensor, layout: Layout) -> set[int]:
        """A token that opens or closes most examples is a delimiter, whether or not a config says so."""
        found = set()
        several = [indices for indices in layout.tokens if len(indices) > 1]
        # The last example of a row may have been cut short of its delimiter.
        closing = {total - 1 for total in accumulate(layout.examples_by_row)}
        followed = [indices for e, indices in enumerate(layout.tokens) if len(indices) > 1 and e not in closing]
        for examples, end in ((several, 0), (several, -1), (followed, -1)):
            for token, times in Counter(int(tokens.flatten()[indices[end]]) for indices in examples).most_common(1):
                mostly_there = (tokens[layout.real] == token).sum() <= 2 * layout.count
                if times > max(1, len(examples) / 2) and mostly_there:
                    found.add(token)
        return found

    def batch(self, where: Tensor, *, aux_inputs: bool = True) -> Batch:
        """The call's batch, with the movable tokens among `where` swapped."""
        batch = self.aux_inputs(where) if aux_inputs else dict(self.call.batch)
        for key, others in self.others.items():
            value = batch[key]
            chosen = where & (self.movable if key == self.call.key else self.call.layout.real)
            chosen = chosen.to(value.device).view(*where.shape, *[1] * (value.ndim - 2))
            batch[key] = torch.where(chosen, others.to(value.device), value)
        return batch

    def aux_inputs(self, where: Tensor, keys: Collection[str] | None = None) -> Batch:
        """The call's batch, with its tokens as they are and the side inputs that enter at `where` swapped."""

        def swapped(aux: AuxInput, value: Tensor, other: Tensor) -> Tensor:
            return torch.where(aux.at(where, value), other.to(value.device), value)

        batch = dict(self.call.batch)
        for key, aux in self._sides.items():
            if keys is None or key in keys:
                batch[key] = aux.mapped(swapped, batch[key], self._other_sides[key])
        return batch


def other_values(value: Tensor, generator: torch.Generator) -> Tensor:
    """Floats of about the same size. Those that are never negative stay so, since they may be probabilities."""
    if not value.is_floating_point():  # Pixels as bytes.
        return torch.randint(int(value.max()) + 1, value.shape, generator=generator).to(value)
    size = value.float().std().nan_to_num(1).clamp(min=1e-3)
    drawn = (torch.randn(value.shape, generator=generator).to(value.device) * size).to(value.dtype)
    return drawn.abs() if value.min() >= 0 else drawn

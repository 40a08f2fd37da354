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
    """Draws the replacements for one call, and builds batches that hold them.

    Special, padding and placeholder tokens stay. Other inputs with a vector per token change at any token.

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
            if self._has_vector_per_token(key):
                self.others[key] = other_values(value, generator)
        self._aux_inputs = {
            key: aux for key, aux in call.layout.aux_inputs.items() if aux.is_content and key in call.batch
        }
        self._other_aux_values = {
            key: self._other_aux_value(call.batch[key], aux, generator) for key, aux in self._aux_inputs.items()
        }

    @property
    def changeable(self) -> Tensor:
        """The tokens at which anything is swapped."""
        if not self._aux_inputs:
            return self.movable.clone()
        layout = self.call.layout
        entry_tokens = torch.cat([aux.tokens[aux.tokens >= 0] for aux in self._aux_inputs.values()])
        return self.movable | (layout.marked(entry_tokens) & layout.real)

    def _other_aux_value(self, value: Any, aux: AuxInput, generator: torch.Generator) -> Any:
        if aux.form == "values":
            return tree_map_only(Tensor, lambda own: with_numbers_kept(other_values(own, generator), own), value)
        movable, others = self._other_ids(value.cpu(), Layout(aux.owner), generator)
        return others.where(movable, value.cpu())

    def _has_vector_per_token(self, key: str) -> bool:
        value = self.call.batch[key]
        ports = self.call.inputs[key]
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim < 3:
            return False
        if key == self.call.key:
            return True
        # Whole numbers in a float tensor are marks, such as one-hot example numbers.
        return ports[0].is_plain and not role(key, value, self.call.layout) and bool(value.frac().any())

    def _other_ids(self, tokens: Tensor, layout: Layout, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return (the tokens that may be swapped, another id for each token)."""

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
        """Return the ids that open or close most examples. They are delimiters, whether or not a config says so."""
        ids = tokens.flatten()
        examples = [example for example, length in enumerate(layout.lengths) if length > 1]
        # The last example of a row may have been cut short of its delimiter.
        last_of_row = {total - 1 for total in accumulate(layout.examples_by_row)}
        followed = [example for example in examples if example not in last_of_row]
        delimiters = set()
        for places in (layout.first_tokens[examples], layout.last_tokens[examples], layout.last_tokens[followed]):
            for token, times in Counter(ids[places].tolist()).most_common(1):
                is_rare_elsewhere = (tokens[layout.real] == token).sum() <= 2 * layout.count
                if times > max(1, len(places) / 2) and is_rare_elsewhere:
                    delimiters.add(token)
        return delimiters

    def batch(self, where: Tensor, *, aux_inputs: bool = True) -> Batch:
        """Return the call's batch, with the movable tokens among `where` swapped."""
        batch = self.aux_inputs(where) if aux_inputs else dict(self.call.batch)
        for key, others in self.others.items():
            value = batch[key]
            chosen = where & (self.movable if key == self.call.key else self.call.layout.real)
            chosen = chosen.to(value.device).view(*where.shape, *[1] * (value.ndim - 2))
            batch[key] = torch.where(chosen, others.to(value.device), value)
        return batch

    def aux_inputs(self, where: Tensor, keys: Collection[str] | None = None) -> Batch:
        """Return the call's batch with the auxiliary inputs that enter at `where` swapped, and no token changed."""

        def swapped(aux: AuxInput, value: Tensor, other: Tensor) -> Tensor:
            return torch.where(aux.at(where, value), other.to(value.device), value)

        batch = dict(self.call.batch)
        for key, aux in self._aux_inputs.items():
            if keys is None or key in keys:
                batch[key] = aux.mapped(swapped, batch[key], self._other_aux_values[key])
        return batch


def other_values(value: Tensor, generator: torch.Generator) -> Tensor:
    """Draw floats of about the same size. Those that are never negative stay so, since they may be probabilities."""
    if not value.is_floating_point():  # Pixels as bytes.
        return torch.randint(int(value.max()) + 1, value.shape, generator=generator).to(value)
    size = value.float().std().nan_to_num(1).clamp(min=1e-3)
    drawn = (torch.randn(value.shape, generator=generator).to(value.device) * size).to(value.dtype)
    return drawn.abs() if value.min() >= 0 else drawn

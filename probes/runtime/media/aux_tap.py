"""Reaching images, audio and an encoder's source during a pass: to collect their gradient, or perturb them.

Each entry counts as part of the token at which it enters the row: an image's first placeholder, or the first token of a
source's target. Its gradient is added to that token's, so the share of a gradient only ranks leaks. A tower that runs
without gradients is probed by changing its pixels alone.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...layout.media.aux_inputs import AuxInput, with_numbers_kept
from ...layout.modes import Batch
from ..embedding_tap import first_tensor, perturbed
from ..precision import exact

#: Zeros that were added to an auxiliary input, and collect its gradient.
Leaves = list[tuple[AuxInput, Tensor]]


@dataclass
class AuxTap:
    """What one pass does at the auxiliary inputs, as `EmbeddingTap` does for the tokens."""

    aux_inputs: Mapping[str, AuxInput]
    differentiable: bool
    perturbation: int
    step: float
    leaves: Leaves = field(default_factory=list)
    _embedded: bool = False

    def given(self, batch: Batch, embeddings: Iterable[nn.Module]) -> Batch:
        """Return the batch to pass, and hook the `embeddings` that may embed a source's ids.

        Call inside `preserved`, which unhooks them.
        """
        if not self.differentiable and not self.perturbation:
            return batch
        batch = dict(batch)
        for key, aux in self.aux_inputs.items():
            if key not in batch:
                continue
            if aux.form == "values":
                batch[key] = aux.mapped(self._changed, batch[key])
            elif aux.form == "ids":
                for embedding in embeddings:
                    embedding.register_forward_hook(partial(self._after, aux, batch[key]), with_kwargs=True)
        return batch

    def _after(self, aux: AuxInput, source: Tensor, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        """Change the first embedding of the source's shape.

        The encoder goes first, and the decoder may share its table.
        """
        ids = first_tensor(args, kwargs)
        if self._embedded or ids is None or ids.shape != source.shape or not isinstance(output, Tensor):
            return None
        self._embedded = True
        return self._changed(aux, output)

    def _changed(self, aux: AuxInput, values: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values
        if self.perturbation:
            values = with_numbers_kept(perturbed(values, self.perturbation, self.step), values)
        if not self.differentiable:
            return values
        leaf = torch.zeros_like(values).requires_grad_()
        self.leaves.append((aux, leaf))
        return values + leaf


def at_tokens(leaves: Leaves, shape: torch.Size) -> Tensor:
    """Return the size of each entry's gradient, at the token that it stands at, as [rows, tokens]."""
    sizes = torch.zeros(shape.numel(), dtype=torch.double)
    for aux, leaf in leaves:
        if leaf.grad is not None:
            size = aux.per_entry(exact(leaf.grad).abs()).cpu()
            tokens = aux.tokens.flatten()
            sizes.index_add_(0, tokens[tokens >= 0], size[tokens >= 0])
    return sizes.view(shape)

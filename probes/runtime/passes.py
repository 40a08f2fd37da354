"""How a pass is made, and what it gives."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..layout.layout import Layout
from .backward import Graph
from .distributed.lockstep import largest_on_any_rank
from .forward_state import Attribute
from .media.aux_tap import Leaves
from .precision import exact
from .rng import DrawLevel

#: Tokens that are compared in float64 at one time.
_CHUNK = 256


@dataclass(frozen=True)
class Conditions:
    """How a pass departs from the real call."""

    #: Compute in this float type.
    dtype: torch.dtype | None = None
    #: Show Python code the model's own dtype, so that it takes the branches and passes the assertions that it would.
    hides_dtype: bool = False
    #: Put reference kernels in place of those that refuse the wider type.
    reference: bool = False
    #: The classes of module whose own code refuses float64, and runs in float32 in a float64 pass.
    in_float32: frozenset[type] = frozenset()
    #: Freeze torch's random draws at this level of their range.
    rng_level: DrawLevel | None = None
    #: Added to the seed.
    reseed: int = 0


AS_CALLED = Conditions()


class Perturbation(NamedTuple):
    """A numbered draw of signs, and by how many rounding steps it moves each value."""

    draw: int
    steps: float = 1.0


@dataclass(frozen=True)
class RawPass:
    """The tensors of one pass by path, as the model left them."""

    returned: dict[str, Tensor]
    #: The outputs of the watched modules.
    inner: dict[str, Tensor]
    #: The paths at which the head's input stands in for logits.
    unbuilt: list[str]
    leaf: Tensor | None
    aux_inputs: Leaves
    #: What the pass left in the model's modules, if it kept its graph.
    left_in_model: list[Attribute]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.returned | self.inner


@dataclass(frozen=True)
class Pass:
    """The outputs of one pass, a port at a time."""

    #: [rows, tokens, width]
    values: list[Tensor]
    #: [rows, tokens]: where each port has an entry that an example owns.
    owned: list[Tensor]
    conditions: Conditions
    #: Only where the pass kept its graph.
    graph: Graph | None = None

    def detached(self) -> "Pass":
        return replace(self, graph=None)

    def at(self, tokens: Tensor) -> "Pass":
        """Return these tokens, which index the flattened batch, as a row by themselves."""
        values = [value.flatten(0, 1)[tokens][None] for value in self.values]
        owned = [mask.flatten(0, 1)[tokens][None] for mask in self.owned]
        return Pass(values, owned, self.conditions)

    def in_rows(self, tokens: Tensor) -> "Pass":
        """Return these [rows, columns] tokens, which index the flattened batch."""
        values = [value.flatten(0, 1)[tokens] for value in self.values]
        return Pass(values, [mask.flatten()[tokens] for mask in self.owned], self.conditions)

    def has_entries(self, layout: Layout) -> Tensor:
        """Return, for each example, whether any output is its own. One of a single token has no next token to score."""
        return layout.per_example(torch.stack(self.owned).any(0).long()) > 0

    def is_finite(self) -> bool:
        non_finite = []
        for value, owned in zip(self.values, self.owned, strict=True):
            non_finite.append(~value.isfinite().all(-1).cpu() & owned)
        return not largest_on_any_rank(torch.stack(non_finite)).any()


def relative_change(new: Tensor, old: Tensor, owned: Tensor, *, by_row: bool = False) -> Tensor:
    """Return how far each token's entry moved, relative to its size, as [rows, tokens]."""
    norms = []
    for after, before in zip(new.detach().split(_CHUNK, 1), old.detach().split(_CHUNK, 1), strict=True):
        after = exact(after)
        before = exact(before)
        norms.append(torch.stack([part.norm(dim=-1) for part in (after - before, after, before)]))
    distance, new_size, old_size = torch.cat(norms, 2).cpu().double().masked_fill(~owned, 0)
    # An entry of one number can be near 0 by chance, so none counts as smaller than is typical.
    nonzero = old_size.masked_fill(~(old_size > 0), torch.nan)
    typical = nonzero.nanmedian(1, keepdim=True).values if by_row else nonzero.nanmedian()
    return distance / torch.maximum(new_size, old_size).clamp(min=typical.nan_to_num(1e-300))

"""What a run showed at each token of the examples, wherever that token was, and how far two runs are apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .examples import StepExamples
from .tap import FORWARD, Channel

#: What is compared: a channel, or the factor by which an example's whole gradient changed.
Compared = Literal["hidden", "scored", "top", "gradient", "weight"]
BACKWARD: tuple[Compared, ...] = ("top", "gradient", "weight")
Sizes = Mapping[Compared, float]


@dataclass(frozen=True, eq=False)
class Tables:
    """The same on every rank. A token that ran twice has the mean of its states and the sum of its gradients."""

    #: By channel, [tokens, sketch], and whether each token was seen.
    values: Mapping[Channel, np.ndarray]
    seen: Mapping[Channel, np.ndarray]

    def nonzero(self, channel: Channel) -> np.ndarray:
        return np.abs(self.values[channel]).sum(1) != 0

    @property
    def has_forward(self) -> bool:
        return any(self.seen[channel].any() for channel in FORWARD)

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in self.values.values())


@dataclass(frozen=True, eq=False)
class Differences:
    """How far each token moved, as a share of what its example's tokens typically hold. 0 is exact.

    Gradients are compared up to one factor for each example, which is in `factors`.
    """

    by_token: Mapping[Compared, np.ndarray]
    factors: np.ndarray

    @classmethod
    def between(cls, before: Tables, after: Tables, examples: StepExamples) -> "Differences":
        by_token: dict[Compared, np.ndarray] = {}
        factors = np.ones(examples.count)
        has_factor = np.zeros(examples.count, dtype=bool)
        for channel, old in before.values.items():
            common = (before.seen[channel] & after.seen[channel])[:, None]
            old = np.where(common, old, 0)
            new = np.where(common, after.values[channel], 0)
            old_size = examples.total((old * old).sum(1))
            new_size = examples.total((new * new).sum(1))
            if channel not in FORWARD:
                both = (old_size > 0) & (new_size > 0)
                fitted = np.divide(examples.total((new * old).sum(1)), old_size, np.ones(examples.count), where=both)
                old = old * fitted[examples.owner, None]
                factors = np.where(has_factor, factors, fitted)  # The top comes first. No side loss is in it.
                has_factor |= both
            size = np.where(new_size > 0, new_size, old_size) / examples.total(common[:, 0]).clip(1)
            distance = np.linalg.norm(new - old, axis=1)
            moved = np.divide(distance, np.sqrt(size)[examples.owner], np.zeros_like(distance), where=distance != 0)
            by_token[channel] = np.nan_to_num(moved, nan=0.0, posinf=0.0)
        by_token["weight"] = np.nan_to_num(np.abs(factors - 1))[examples.owner]
        return cls(by_token, factors)

    def within(self, forward: np.ndarray, backward: np.ndarray) -> "Differences":
        """Keep the hidden states' differences at some tokens, and the gradients' at others."""
        kept = {name: moved * (backward if name in BACKWARD else forward) for name, moved in self.by_token.items()}
        return Differences(kept, self.factors)

    def without(self, *names: Compared) -> "Differences":
        return Differences({name: moved * (name not in names) for name, moved in self.by_token.items()}, self.factors)

    @property
    def sizes(self) -> dict[Compared, float]:
        return {name: float(moved.max()) for name, moved in self.by_token.items()}

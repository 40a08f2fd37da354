"""Two runs of a loss, token by token."""

from dataclasses import dataclass, field
from statistics import median

import torch
from torch import Tensor

from .lessons import Key, Run


@dataclass
class Comparison:
    #: Each example's gradient as a multiple of the other run's. Absent where no token is trained in both.
    ratios: dict[Key, float] = field(default_factory=dict)
    #: The same for calls made without gradients. A term that they share, such as KTO's KL, makes these vary.
    frozen_ratios: dict[Key, float] = field(default_factory=dict)
    #: For each token, what is left once that factor is taken out, as a share of its gradient.
    gaps: dict[Key, Tensor] = field(default_factory=dict)
    #: The examples whose last token is trained in the first run alone.
    ends: list[Key] = field(default_factory=list)

    @property
    def largest(self) -> float:
        return max((float(gaps.max()) for gaps in self.gaps.values()), default=0.0)

    @property
    def spread(self) -> float:
        """How far the ratios are from one common factor."""
        return spread(list(self.ratios.values()))

    @property
    def reversed(self) -> list[Key]:
        """The examples that one run pushes up and the other down."""
        return [key for key, ratio in (self.ratios | self.frozen_ratios).items() if ratio < 0]

    def over(self, limit: float) -> dict[Key, Tensor]:
        """For each example that has any, the tokens whose gap is past the limit."""
        return {key: gaps > limit for key, gaps in self.gaps.items() if (gaps > limit).any()}


def spread(ratios: list[float]) -> float:
    if not ratios:
        return 0.0
    return max(ratios) / min(ratios) - 1 if min(ratios) > 0 else float("inf")


def compare(first: Run, second: Run, *, below: bool = False) -> Comparison:
    """With `below`, the gradients that go round the last hidden state are compared in its place."""
    found = Comparison()
    trained = {visit.role for visit in first.visits if visit.grad}
    for key, lesson in first.lessons.items():
        other = second.lessons.get(key)
        if other is None or not (key.role in trained or key.role in first.taught & second.taught):
            continue
        ours, theirs = (lesson.below, other.below) if below else (lesson.sent, other.sent)
        if ours is None or not (ours.any() or (theirs is not None and theirs.any())):
            continue
        theirs = torch.zeros_like(ours) if theirs is None else theirs
        if key.role not in trained and not (ours.any() and theirs.any()):
            continue
        ratio, found.gaps[key] = _apart(ours.double(), theirs.double())
        if ratio is not None:
            (found.ratios if key.role in trained else found.frozen_ratios)[key] = ratio
        if ours[-1].any() and not theirs[-1].any():
            found.ends.append(key)
    return found


def _apart(ours: Tensor, theirs: Tensor) -> tuple[float | None, Tensor]:
    both = ours.any(-1) & theirs.any(-1)
    if not both.any():
        return None, (ours.any(-1) | theirs.any(-1)).double()
    sizes = theirs.norm(dim=-1)
    # A token that the model is sure of has a gradient near 0, which is mostly rounding.
    telling = both & (sizes >= sizes[both].median() / 10)
    ratio = median(((ours * theirs).sum(-1) / sizes**2)[telling].tolist())
    larger = torch.maximum(ours.norm(dim=-1), abs(ratio) * sizes)
    return ratio, (ours - ratio * theirs).norm(dim=-1) / larger.clamp(min=float(larger[both].median()))

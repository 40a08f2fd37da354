"""Two runs of a loss, token by token."""

from dataclasses import dataclass, field
from statistics import median

import torch
from torch import Tensor

from .fetching import fetched, products
from .token_grads import Key, LossRun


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


def compare(first: LossRun, second: LossRun, *, below: bool = False) -> Comparison:
    """With `below`, the gradients that go round the last hidden state are compared in its place."""
    found = Comparison()
    pairs = _pairs(first, second, below)
    trained = {forward.role for forward in first.forwards if forward.grad}
    scaled: dict[Key, tuple[float, Tensor]] = {}
    for key, measured in zip(pairs, fetched([products(*pair) for pair in pairs.values()]), strict=True):
        our_sizes, their_sizes, dots = measured.unbind(-1)
        ours = our_sizes != 0
        theirs = their_sizes != 0
        if not (ours.any() or theirs.any()) or (key.role not in trained and not (ours.any() and theirs.any())):
            continue
        if ours[-1] and not theirs[-1]:
            found.ends.append(key)
        found.gaps[key] = (ours | theirs).double()
        both = ours & theirs
        if both.any():
            # A token that the model is sure of has a gradient near 0, which is mostly rounding.
            telling = both & (their_sizes >= their_sizes[both].median() / 10)
            ratio = median((dots / their_sizes**2)[telling].tolist())
            (found.ratios if key.role in trained else found.frozen_ratios)[key] = ratio
            larger = torch.maximum(our_sizes, abs(ratio) * their_sizes)
            scaled[key] = ratio, larger.clamp(min=float(larger[both].median()))
    rests = fetched([_rest(*pairs[key], ratio) for key, (ratio, _) in scaled.items()])
    found.gaps |= {key: rest / scaled[key][1] for key, rest in zip(scaled, rests, strict=True)}
    return found


def _pairs(first: LossRun, second: LossRun, below: bool) -> dict[Key, tuple[Tensor, Tensor]]:
    """Both runs' gradients for each example that they share."""
    roles = {forward.role for forward in first.forwards if forward.grad} | (
        first.roles_with_grad & second.roles_with_grad
    )
    pairs = {}
    for key, lesson in first.grads.items():
        other = second.grads.get(key)
        if other is None or key.role not in roles:
            continue
        ours, theirs = (lesson.below, other.below) if below else (lesson.sent, other.sent)
        if ours is not None:
            pairs[key] = ours, torch.zeros_like(ours) if theirs is None else theirs
    return pairs


def _rest(ours: Tensor, theirs: Tensor, ratio: float) -> Tensor:
    return (ours.double() - ratio * theirs.double()).norm(dim=-1)

"""Comparing the gradients of two runs of a loss, token by token."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median

import torch
from torch import Tensor

from .compare_paths import compare_paths
from .thresholds import SMALL_GRADIENT
from .token_grads import ExampleKey, LossRun, TokenMasks, norms_and_dots, to_host


@dataclass
class GradComparison:
    """How the first run's gradients differ from the second's: by one factor per example, and by what is left."""

    #: Each example's gradient as a multiple of the second run's. Absent where no token is trained in both.
    ratios: dict[ExampleKey, float] = field(default_factory=dict)
    #: The same for calls made without gradients. A term that they share, such as KTO's KL, makes these vary.
    frozen_ratios: dict[ExampleKey, float] = field(default_factory=dict)
    #: For each token, what is left once that factor is taken out, as a share of its gradient.
    residuals: dict[ExampleKey, Tensor] = field(default_factory=dict)
    #: The examples whose last token is trained in the first run alone.
    extra_last_tokens: list[ExampleKey] = field(default_factory=list)

    @property
    def largest_residual(self) -> float:
        return max((float(residuals.max()) for residuals in self.residuals.values()), default=0.0)

    @property
    def spread(self) -> float:
        """How far the ratios are from one common factor."""
        return spread(self.ratios.values())

    @property
    def keeps_signs(self) -> bool:
        """Whether both runs push each trained example the same way."""
        return self.spread < math.inf

    @property
    def opposite_signs(self) -> list[ExampleKey]:
        """The examples that one run pushes up and the other down, also in calls made without gradients."""
        return [key for key, ratio in (self.ratios | self.frozen_ratios).items() if ratio < 0]

    def tokens_over(self, limit: float) -> TokenMasks:
        """Return the tokens whose residual is past the limit, for each example that has any."""
        masks = {key: residuals > limit for key, residuals in self.residuals.items()}
        return {key: mask for key, mask in masks.items() if mask.any()}


def spread(ratios: Collection[float]) -> float:
    """Return the share by which the largest ratio exceeds the smallest. Infinite unless all are positive."""
    if not ratios:
        return 0.0
    return max(ratios) / min(ratios) - 1 if min(ratios) > 0 else math.inf


def compare(first: LossRun, second: LossRun, *, bypass: bool = False) -> GradComparison:
    """Compare the gradients at the last hidden state, or with `bypass` those that go round it."""
    if first.has_a_tree or second.has_a_tree:
        return _compare_trees(first, second, bypass)
    comparison = GradComparison()
    pairs = _shared_gradients(first, second, bypass)
    trained_roles = {forward.role for forward in first.forwards if forward.grad_enabled}
    measured = to_host([norms_and_dots(*pair) for pair in pairs.values()])
    residual_norms = []
    scales = {}
    for key, numbers in zip(pairs, measured, strict=True):
        first_norms, second_norms, dots = numbers.unbind(-1)
        in_first = first_norms != 0
        in_second = second_norms != 0
        in_either = in_first | in_second
        in_both = in_first & in_second
        is_frozen = key.role not in trained_roles
        if not in_either.any():
            continue
        if is_frozen and not (in_first.any() and in_second.any()):
            continue
        if in_first[-1] and not in_second[-1]:
            comparison.extra_last_tokens.append(key)
        comparison.residuals[key] = in_either.double()  # With no token in common, all of each gradient is left.
        if not in_both.any():
            continue

        is_large = in_both & (second_norms >= SMALL_GRADIENT * second_norms[in_both].median())
        ratio = median((dots / second_norms**2)[is_large].tolist())
        ratios = comparison.frozen_ratios if is_frozen else comparison.ratios
        ratios[key] = ratio
        larger_norms = torch.maximum(first_norms, abs(ratio) * second_norms)
        scales[key] = larger_norms.clamp(min=float(larger_norms[in_both].median()))
        residual_norms.append(_residual_norms(*pairs[key], ratio))

    for key, norms in zip(scales, to_host(residual_norms), strict=True):
        comparison.residuals[key] = norms / scales[key]
    return comparison


def _compare_trees(first: LossRun, second: LossRun, bypass: bool) -> GradComparison:
    comparison = GradComparison()
    trained_roles = {forward.role for forward in first.forwards if forward.grad_enabled}
    for role in dict.fromkeys(forward.role for forward in first.forwards):
        if role in trained_roles or role in first.roles_with_grad & second.roles_with_grad:
            of_role = compare_paths(first.forwards, second.forwards, role, bypass=bypass)
            ratios = comparison.ratios if role in trained_roles else comparison.frozen_ratios
            ratios.update(of_role.ratios)
            comparison.residuals.update(of_role.residuals)
            comparison.extra_last_tokens += of_role.extra_last_tokens
    return comparison


def _shared_gradients(first: LossRun, second: LossRun, bypass: bool) -> dict[ExampleKey, tuple[Tensor, Tensor]]:
    """Return both runs' gradients for each example that they share."""
    roles = {forward.role for forward in first.forwards if forward.grad_enabled}
    roles |= first.roles_with_grad & second.roles_with_grad
    pairs = {}
    for key in first.grads:
        if key not in second.grads or key.role not in roles:
            continue
        first_grad = first.grads[key].bypass_grad if bypass else first.grads[key].grad
        second_grad = second.grads[key].bypass_grad if bypass else second.grads[key].grad
        if first_grad is None:
            continue
        if second_grad is None:
            second_grad = torch.zeros_like(first_grad)
        pairs[key] = (first_grad, second_grad)
    return pairs


def _residual_norms(first: Tensor, second: Tensor, ratio: float) -> Tensor:
    return (first.double() - ratio * second.double()).norm(dim=-1)

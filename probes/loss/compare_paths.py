"""Comparing two runs of a loss where examples share tokens.

A shared token's gradient is the sum of those of its examples. So both runs' gradients are added up by prefix, which
does not depend on how either run was packed.
"""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from .thresholds import SAME_WEIGHT, SMALL_GRADIENT
from .token_grads import ExampleKey, ForwardRecord, ModelRole


@dataclass(frozen=True)
class PathComparison:
    """For each example, its weight in the first run as a multiple of the second's, and what that leaves unexplained."""

    ratios: dict[ExampleKey, float]
    residuals: dict[ExampleKey, Tensor]
    extra_last_tokens: list[ExampleKey]


@dataclass(frozen=True)
class _Share:
    """What one example adds to the gradient at each of its prefixes. All on the host."""

    key: ExampleKey
    prefixes: Tensor
    grad: Tensor


class _Prefixes:
    """Numbers the distinct prefixes of the examples."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, int], int] = {}
        self.of: dict[ExampleKey, Tensor] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, key: ExampleKey) -> Tensor:
        if key not in self.of:
            numbers = [-1]
            for token in key.example:
                numbers.append(self._numbers.setdefault((numbers[-1], token), len(self._numbers)))
            self.of[key] = torch.tensor(numbers[1:])
        return self.of[key]


def compare_paths(
    first: list[ForwardRecord], second: list[ForwardRecord], role: ModelRole, *, bypass: bool
) -> PathComparison:
    """Compare what two runs' calls of one model get back. The second may hold only some of the examples."""
    prefixes = _Prefixes()
    in_first = [share for forward in first if forward.role == role for share in _shares(forward, prefixes, bypass)]
    in_second = [share for forward in second if forward.role == role for share in _shares(forward, prefixes, bypass)]
    first_keys = list(dict.fromkeys(share.key for share in in_first))
    second_keys = {share.key for share in in_second}
    if not in_first or not in_second:
        return PathComparison({}, {}, [])
    first_sums = _summed(in_first, len(prefixes), {})
    second_sums = _summed(in_second, len(prefixes), {})
    sizes = _summed_norms(in_second, len(prefixes), {})
    examples_through = torch.bincount(torch.cat(list(prefixes.of.values())))

    is_telling = (examples_through == 1) & (second_sums.norm(dim=-1) > SMALL_GRADIENT * sizes) & first_sums.any(-1)
    ratios = {}
    for key in first_keys:
        own = prefixes.of[key][is_telling[prefixes.of[key]]]
        if len(own):
            ratios[key] = _ratio(first_sums[own], second_sums[own])
    typical = median(ratios.values() or [1.0])
    weights = dict.fromkeys(second_keys, typical) | ratios
    absent = [prefixes.of[key] for key in first_keys if key not in second_keys]
    is_known = torch.ones(len(prefixes), dtype=torch.bool)
    for numbers in absent:
        is_known[numbers] = False
    unread = [share for share in in_second if share.key not in ratios and share.grad.any()]
    if unread and not absent:
        left = first_sums - _summed(in_second, len(prefixes), weights)
        for key, step in _fitted(unread, left).items():
            if abs(step) > SAME_WEIGHT * abs(typical) or not ratios:
                weights[key] += step
        ratios |= {share.key: weights[share.key] for share in unread if share.key in first_keys}

    left = (first_sums - _summed(in_second, len(prefixes), weights)).norm(dim=-1) * is_known
    scales = torch.maximum(first_sums.norm(dim=-1), _summed_norms(in_second, len(prefixes), weights))
    residuals = {}
    extra_last_tokens = []
    for key in first_keys:
        numbers = prefixes.of[key]
        scale = scales[numbers]
        if key in second_keys and scale.any():
            residuals[key] = (left[numbers] / scale.clamp(min=float(scale[scale > 0].median()))).double()
            if is_known[numbers[-1]] and scale[-1] and not sizes[numbers[-1]]:
                extra_last_tokens.append(key)
    return PathComparison(ratios, residuals, extra_last_tokens)


def _shares(forward: ForwardRecord, prefixes: _Prefixes, bypass: bool) -> list[_Share]:
    """Deal each token's gradient out equally among the examples that hold it."""
    grad = forward.bypass_grad if bypass else forward.token_grad
    if grad is None:
        if forward.hidden is None:
            return []
        grad = torch.zeros(forward.hidden.shape)
    holders = torch.bincount(torch.cat([alignment.tokens for alignment in forward.alignments]))
    by_token = grad.flatten(0, 1).cpu()
    shares = []
    for key, alignment in forward.examples:
        own = by_token[alignment.tokens] / holders[alignment.tokens, None]
        shares.append(_Share(key, prefixes.add(key)[alignment.span], own))
    return shares


def _summed(shares: list[_Share], count: int, weights: dict[ExampleKey, float]) -> Tensor:
    sums = shares[0].grad.new_zeros(count, shares[0].grad.shape[-1])
    for share in shares:
        sums.index_add_(0, share.prefixes, share.grad, alpha=weights.get(share.key, 1.0))
    return sums


def _summed_norms(shares: list[_Share], count: int, weights: dict[ExampleKey, float]) -> Tensor:
    """Return the size that each sum would have if nothing cancelled, as opposite advantages do."""
    sums = shares[0].grad.new_zeros(count)
    for share in shares:
        sums.index_add_(0, share.prefixes, share.grad.norm(dim=-1), alpha=abs(weights.get(share.key, 1.0)))
    return sums


def _ratio(first: Tensor, second: Tensor) -> float:
    first = first.double()
    second = second.double()
    norms = second.norm(dim=-1)
    is_large = norms >= SMALL_GRADIENT * norms.median()
    return median(((first * second).sum(-1) / norms**2)[is_large].tolist())


def _fitted(shares: list[_Share], left: Tensor) -> dict[ExampleKey, float]:
    """Return how much more of each example explains most of what is `left`. These train no token of their own."""
    by_key: dict[ExampleKey, list[_Share]] = defaultdict(list)
    for share in shares:
        by_key[share.key].append(share)
    products = []
    targets = []
    for own in by_key.values():
        grad = _summed(own, len(left), {})
        targets.append(_dot(own, left))
        products.append([_dot(other, grad) for other in by_key.values()])
    inverse = torch.linalg.pinv(torch.tensor(products, dtype=torch.float64), rtol=SAME_WEIGHT**2)
    return dict(zip(by_key, (inverse @ torch.tensor(targets, dtype=torch.float64)).tolist(), strict=True))


def _dot(shares: list[_Share], by_prefix: Tensor) -> float:
    return sum(float((share.grad.double() * by_prefix[share.prefixes]).sum()) for share in shares)

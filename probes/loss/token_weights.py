"""Reading each token's weight and target from its gradient, and the faults that this shows with no unpacked run.

A loss that is made of log-probabilities sends a token its weight times the gradient of that token's own
cross-entropy. So the weight is a projection, and the cosine tells whether the target is the one assumed.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ..runtime.call import Call
from ..runtime.labels import closing_targets
from ..runtime.lm_head import scoring_head
from ..runtime.skip_logits import logits
from .thresholds import ON_TARGET_COSINE, OTHER_WEIGHT, SAME_WEIGHT
from .token_grads import ExampleKey, ForwardRecord, TokenMasks, norms_and_dots

#: Tokens whose logits are built at one time.
_CHUNK = 256


@dataclass(frozen=True)
class TokenWeights:
    """Each token's gradient, as a multiple of its cross-entropy's. All on the host."""

    weights: Tensor
    #: Whether each token is trained on the target that was assumed.
    on_target: Tensor
    grad_norms: Tensor
    cross_entropy_norms: Tensor

    @classmethod
    def from_norms_and_dots(cls, numbers: Tensor) -> "TokenWeights":
        grad_norms, cross_entropy_norms, dots = numbers.unbind(-1)
        weights = (dots / cross_entropy_norms**2).nan_to_num(0, 0, 0)
        on_target = dots.abs() > ON_TARGET_COSINE * cross_entropy_norms * grad_norms
        return cls(weights, on_target, grad_norms, cross_entropy_norms)

    @classmethod
    def from_grads(cls, grad: Tensor, cross_entropy_grad: Tensor) -> "TokenWeights":
        return cls.from_norms_and_dots(norms_and_dots(grad, cross_entropy_grad).cpu())


def cross_entropy_grads(call: Call, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor | None:
    """Return the gradient of each token's cross-entropy at its hidden state. None if the model scores no vocabulary."""
    head = scoring_head(call)
    if head is None or call.tokens.is_floating_point() or getattr(head, "in_features", None) != hidden.shape[-1]:
        return None
    device = call.tokens.device
    grads = [hidden.new_zeros(0, hidden.shape[-1], dtype=torch.float32)]
    for states, labels in zip(hidden.split(_CHUNK), targets.to(device).split(_CHUNK), strict=True):
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            states = states.detach().to(device).requires_grad_()
            scores = logits(head, call.config, states) / temperature
            labels = labels.to(scores.device).long().clamp(min=0) % scores.shape[-1]
            loss = torch.nn.functional.cross_entropy(scores, labels, reduction="sum")
            (grad,) = torch.autograd.grad(loss, states)
            grads.append(grad.to(hidden.device).float())
    return torch.cat(grads)


def _next_token_weights(forward: ForwardRecord, tokens: Tensor, temperature: float) -> TokenWeights | None:
    """Read these tokens of the flattened batch, taking the token that follows each there for its target."""
    return weights_towards(forward, tokens, (tokens + 1) % forward.ids.numel(), temperature)


def weights_towards(
    forward: ForwardRecord, tokens: Tensor, places: Tensor, temperature: float = 1.0
) -> TokenWeights | None:
    """Read these tokens of the flattened batch, taking the ids at `places` for their targets."""
    if forward.hidden is None or forward.hidden_grad is None or forward.call.causal is False:
        return None
    targets = forward.ids.flatten()[places]
    expected = cross_entropy_grads(forward.call, forward.hidden.flatten(0, 1)[tokens], targets, temperature)
    if expected is None:
        return None
    return TokenWeights.from_grads(forward.hidden_grad.flatten(0, 1)[tokens], expected)


def trained_on_next_example(forward: ForwardRecord, temperature: float) -> list[ExampleKey]:
    """Return the examples whose last token has the first token of the next example for its target."""
    if forward.hidden_grad is None:
        return []
    if forward.call.has_source:  # A decoder's examples open with a start token, which may also close a target.
        return []
    first_tokens = {int(alignment.tokens[0]) for alignment in forward.alignments}
    if forward.call.rows_run_on:
        first_tokens = {token for token in first_tokens if token % forward.ids.shape[1]}
    by_last_token = {int(alignment.tokens[-1]): key for key, alignment in forward.examples}
    suspects = torch.tensor([last for last in by_last_token if last + 1 in first_tokens and forward.trained[last]])
    if not len(suspects):
        return []
    weights = _next_token_weights(forward, suspects, temperature)
    if weights is None:
        return []
    crossing = suspects[weights.on_target]
    ends_row = (crossing + 1) % forward.ids.shape[1] == 0
    if ends_row.any() and _is_cut_from_a_stream(forward, temperature):
        crossing = crossing[~ends_row]  # The next row holds the rest of that document.
    targets = set(forward.ids.flatten()[crossing + 1].tolist())
    if forward.trained[max(by_last_token)] and targets <= closing_targets(forward.call):
        return []  # Each example is trained to end, and the next begins with that same token.
    return [by_last_token[last] for last in crossing.tolist()]


def _is_cut_from_a_stream(forward: ForwardRecord, temperature: float) -> bool:
    """Return whether the last row ends on a target from outside the batch, as a row cut out of longer text does."""
    last = torch.tensor([forward.ids.numel() - 1])
    if not forward.trained[last] or forward.padding[last]:
        return False
    wrapped_round = _next_token_weights(forward, last, temperature)
    return wrapped_round is not None and not wrapped_round.on_target.any()


def count_trained_padding(forward: ForwardRecord, temperature: float) -> int:
    """Return how many padding tokens are trained to predict more padding."""
    if forward.hidden_grad is None:
        return 0
    suspects = (forward.padding & forward.padding.roll(-1) & forward.trained).nonzero()[:, 0]
    if not len(suspects):
        return 0
    weights = _next_token_weights(forward, suspects, temperature)
    return 0 if weights is None else int(weights.on_target.sum())


def summed_with_a_neighbour(forward: ForwardRecord, temperature: float) -> TokenMasks:
    """Return the tokens at an example's edge that have the neighbouring example's weight, and not their own.

    sums at the right offsets    . + + +|. . - - -|
    one token early              . + + -|. . - - .|
    """
    if forward.hidden_grad is None:
        return {}
    trained = forward.trained & ~forward.padding
    reading = _next_token_weights(forward, trained.nonzero()[:, 0], temperature)
    if reading is None or not reading.on_target.all():
        return {}
    batch_weights = torch.zeros(len(trained), dtype=torch.double).masked_scatter(trained, reading.weights)
    weights = [batch_weights[alignment.tokens] for alignment in forward.alignments]
    levels = [_weight_levels(example_weights) for example_weights in weights]

    strays = {}
    for left, right in pairwise(range(len(weights))):
        if not levels[left] or not levels[right]:
            continue
        if not _is_close(levels[left][-1], levels[right][0], SAME_WEIGHT):
            continue
        for example, edge_weight in ((left, levels[left][-1]), (right, levels[right][0])):
            own_levels = levels[example]
            if len(own_levels) != 2 or _is_close(own_levels[0], own_levels[1], OTHER_WEIGHT):
                continue
            mask = torch.tensor([_is_close(weight, edge_weight, SAME_WEIGHT) for weight in weights[example].tolist()])
            if mask.sum() <= weights[example].count_nonzero() / 2:
                strays[forward.keys[example]] = mask
    return strays


def _weight_levels(weights: Tensor) -> list[float]:
    """Return the weight of each stretch of trained tokens that weigh alike."""
    levels: list[float] = []
    for weight in weights[weights != 0].tolist():
        if not levels or not _is_close(levels[-1], weight, SAME_WEIGHT):
            levels.append(weight)
    return levels


def _is_close(first: float, second: float, share: float) -> bool:
    return abs(first - second) <= share * max(abs(first), abs(second))

"""Reading each token's weight in the loss, and its target, from the gradient at the last hidden state.

A loss that is made of log-probabilities sends a token its weight times the gradient of that token's own
cross-entropy. So the weight is a projection, and the cosine tells whether the target is the one assumed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.call import Call
from ..runtime.lm_head import vocabulary_head
from ..runtime.skip_logits import logits
from .fetching import products

#: Past this cosine a gradient is taken to train that target. Label smoothing of 0.1 keeps well above it, and
#: another target's direction, in 32 dimensions or more, well under.
_ALONG = 0.9
#: Tokens whose logits are built at one time.
_CHUNK = 256


@dataclass(frozen=True)
class TokenWeights:
    weights: Tensor
    #: Whether each token is trained on the target that was assumed.
    on_target: Tensor
    #: The size of each token's gradient, and of its cross-entropy's.
    sizes: Tensor
    direction_sizes: Tensor

    @classmethod
    def of(cls, measured: Tensor) -> "TokenWeights":
        """From the `products` of gradients and directions, once they are on the host."""
        sizes, direction_sizes, along = measured.unbind(-1)
        weights = (along / direction_sizes**2).nan_to_num(0, 0, 0)
        return cls(weights, along.abs() > _ALONG * direction_sizes * sizes, sizes, direction_sizes)


def directions(call: Call, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor | None:
    """The gradient of each token's cross-entropy at its hidden state. None if the model scores no vocabulary."""
    head = vocabulary_head(call)
    if head is None or call.tokens.is_floating_point() or getattr(head, "in_features", None) != hidden.shape[-1]:
        return None
    found = [hidden.new_zeros(0, hidden.shape[-1], dtype=torch.float32)]
    targets = targets.to(call.tokens.device)
    for states, wanted in zip(hidden.split(_CHUNK), targets.split(_CHUNK), strict=True):
        with torch.enable_grad(), torch.autocast(call.tokens.device.type, enabled=False):
            states = states.detach().to(call.tokens.device).requires_grad_()
            scores = logits(head, call.config, states) / temperature
            wanted = wanted.to(scores.device).long().clamp(0, scores.shape[-1] - 1)
            loss = torch.nn.functional.cross_entropy(scores, wanted, reduction="sum")
            found.append(torch.autograd.grad(loss, states)[0].to(hidden.device).float())
    return torch.cat(found)


def read(sent: Tensor, direction: Tensor) -> TokenWeights:
    return TokenWeights.of(products(sent, direction).cpu())

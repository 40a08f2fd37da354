"""Parameter gradients, kept as samples, so that comparing two takes no more memory than one step does."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor

#: About this many values are kept of each parameter's gradient.
_SAMPLE = 1 << 16


def sampled_gradients(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A dict that fills as backward passes reach these parameters, which must be our own leaves."""
    samples: dict[str, Tensor] = {}

    def take(name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            step = parameter.numel() // _SAMPLE | 1  # An odd step does not keep to a few columns.
            sample = parameter.grad.to_dense().flatten()[::step].cpu().double() * step**0.5
            samples[name], parameter.grad = samples.get(name, 0) + sample, None

    for name, parameter in parameters.items():
        parameter.register_post_accumulate_grad_hook(partial(take, name))
    return samples


def distances(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, float]:
    """How far each parameter's gradient moved. One that is next to nothing is all rounding, and counts as larger."""
    least = 1e-4 * whole_norm(first)
    return {
        name: float((gradient - second.get(name, 0)).norm()) / max(float(gradient.norm()), least, 1e-300)
        for name, gradient in first.items()
    }


def whole_norm(gradients: Mapping[str, Tensor]) -> float:
    return sum(float(gradient.norm()) ** 2 for gradient in gradients.values()) ** 0.5

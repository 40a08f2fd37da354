"""Parameter gradients, kept as samples, so that comparing two takes no more memory than one step does."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from .distributed.lockstep import from_every_rank, is_following
from .distributed.sharding import local
from .precision import exact

#: About this many values are kept of each parameter's gradient.
_SAMPLE = 1 << 16


@contextmanager
def sampled_gradients(parameters: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that fills as backward passes reach these parameters. Use it inside `with_own_leaves`."""
    samples: dict[str, Tensor] = {}

    def take(name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            step = parameter.numel() // _SAMPLE | 1  # An odd step does not keep to a few columns.
            sample = local(parameter.grad).to_dense().flatten()[::step]
            sample = sample.to(torch.promote_types(sample.dtype, torch.float32)) * step**0.5
            samples[name] = samples.get(name, 0) + sample
            parameter.grad = None

    with ExitStack() as hooks:
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, name)))
        yield samples
    if is_following():  # Each rank has sampled its own shard.
        ranks = from_every_rank({name: sample.cpu().numpy() for name, sample in samples.items()})
        samples |= {name: torch.cat([torch.from_numpy(rank[name]) for rank in ranks]) for name in samples}


def distances(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, float]:
    """Return how far each parameter's gradient moved, relative to its size.

    One that is next to nothing is all rounding, and counts as larger than it is.
    """
    least = 1e-4 * whole_norm(first)
    sizes = _norms(first.values())
    apart = _norms(gradient - second.get(name, 0) for name, gradient in first.items())
    return {name: moved / max(size, least, 1e-300) for name, moved, size in zip(first, apart, sizes, strict=True)}


def whole_norm(gradients: Mapping[str, Tensor]) -> float:
    return sum(size**2 for size in _norms(gradients.values())) ** 0.5


def _norms(tensors: Iterable[Tensor]) -> list[float]:
    """Return each tensor's norm, in one transfer from the device."""
    norms = [exact(tensor).norm() for tensor in tensors]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).tolist() if norms else []

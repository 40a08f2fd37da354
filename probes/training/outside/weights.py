"""The weights in a run of the step: a sample of their gradients, and whether the step has moved them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ...runtime.distributed import sharding

#: The gradients are kept as so many values for each of so many weights. More weights share the rows.
_ROWS = 512
_WIDTH = 64


class WeightGradients:
    """Each gradient is sampled as it arrives, and then set to 0.

    So clipping does not bend the sample, and an update that is written by hand has nothing to add.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._samples: list[tuple[int, Tensor]] = []

    def _trained(self) -> list[tuple[int, nn.Parameter]]:
        return [(number, weight) for number, weight in enumerate(self._model.parameters()) if weight.requires_grad]

    @contextmanager
    def sampling(self) -> Iterator[None]:
        with ExitStack() as hooks:
            if not sharding.is_sharded(self._model):  # A sharded model's gradients are whole only after the step.
                for number, weight in self._trained():
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(self._take, number)))
            yield

    def _take(self, number: int, weight: Tensor) -> None:
        if weight.grad is not None:
            with torch._C.DisableTorchFunction():
                self._samples.append((number % _ROWS, _sample(weight.grad).to(self._device)))
                weight.grad.zero_()

    def table(self) -> np.ndarray:
        """Return the sum of the samples, and free the gradients."""
        for number, weight in self._trained():
            self._take(number, weight)
            weight.grad = None
        table = np.zeros((_ROWS, _WIDTH))
        if self._samples:
            rows, samples = zip(*self._samples, strict=True)
            np.add.at(table, list(rows), torch.stack(samples).cpu().numpy())
        return table


def fingerprint(model: nn.Module, device: torch.device) -> Tensor:
    """Return a sample of the weights that are trained."""
    samples = [_sample(weight).to(device) for weight in model.parameters() if weight.requires_grad]
    return torch.stack(samples).nan_to_num() if samples else torch.zeros(0)


def _sample(tensor: Tensor) -> Tensor:
    values = sharding.local(tensor.detach()).to_dense().flatten()
    values = values[:: (len(values) // _WIDTH) | 1][:_WIDTH].to(torch.float32, copy=True)
    return nn.functional.pad(values, (0, _WIDTH - len(values)))

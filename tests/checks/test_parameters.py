import pytest
import torch

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny
from fixtures.faults.planting import previous
from probes.runtime import budget


class Shift(torch.autograd.Function):
    """A short convolution whose forward and input gradient stop at the boundaries."""

    @staticmethod
    def forward(ctx, hidden, weight, keep, fault):
        ctx.save_for_backward(hidden, weight, keep)
        ctx.fault = fault
        return hidden + weight * previous(hidden) * keep

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight, keep = ctx.saved_tensors
        earlier = torch.nn.functional.pad(gradient * weight * keep, (0, 0, 0, 1))[:, 1:]
        return gradient + earlier, (gradient * previous(hidden) * (1 if ctx.fault else keep)).sum((0, 1)), None, None


class Shifting(torch.nn.Module):
    def __init__(self, kind, fault):
        super().__init__()
        self.model, self.kind, self.fault = tiny(num_hidden_layers=1), kind, fault
        self.weight = torch.nn.Parameter(torch.full((48,), 0.5 if kind == "kernel" else 0.0))

    def forward(self, input_ids, position_ids=None, use_cache=False):
        hidden = self.model.model(input_ids, position_ids=position_ids, use_cache=False)[0]
        keep = (torch.arange(input_ids.shape[1])[None] if position_ids is None else position_ids)[..., None] > 0
        if self.kind == "kernel":
            return self.model.lm_head(Shift.apply(hidden, self.weight, keep, self.fault))
        return self.model.lm_head(hidden + self.weight * previous(hidden) * (keep | self.fault))


@pytest.mark.parametrize("how", ["float32", "bfloat16", "costly"])
@pytest.mark.parametrize("kind", ["kernel", "behind a weight of 0"])
@pytest.mark.parametrize("fault", [False, True])
def test_a_weight_gradient_that_crosses(kind, fault, how, monkeypatch):
    if how == "costly":
        monkeypatch.setattr(budget, "_FREE_ON_A_CPU", 0)
    model = Shifting(kind, fault).to(torch.bfloat16 if how == "bfloat16" else torch.float32)
    result = probes.check(model, batch_for(), LENGTHS)
    assert (result.status, "parameter-gradient-crosses" in result.codes) == (fault, fault), result
    assert (result.measures["parameter_change"] > 0) == fault
    assert all(parameter.grad is None for parameter in model.parameters())

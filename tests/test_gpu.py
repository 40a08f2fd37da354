"""Real kernels on a CUDA device. Nothing here downloads anything."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.utils import is_flash_attn_2_available

import probes
from fixtures import faults
from fixtures.cases import half
from fixtures.models import batch_for
from probes.studies.ab.arms import on_device

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])]
LENGTHS = [72, 40, 120, 24]
MODES = pytest.mark.parametrize("mode, verdict", [("position-ids", "isolated"), ("naive", "leaks")])


def check(dtype, mode, *, plant=lambda model: model, **settings):
    model = plant(half(dtype, hidden_size=256, num_key_value_heads=4, **settings)().cuda())
    return probes.check(model, on_device(batch_for(mode, LENGTHS, dtype=dtype), "cuda"), LENGTHS, explain=True)


@MODES
@pytest.mark.parametrize("kernel", ["MATH", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "FLASH_ATTENTION", None])
def test_each_sdpa_kernel(dtype, mode, verdict, kernel):
    with sdpa_kernel(getattr(SDPBackend, kernel)) if kernel else nullcontext():
        result = check(dtype, mode)
    takes_no_mask = kernel == "FLASH_ATTENTION" and mode == "position-ids"
    assert result.verdict == ("unsupported" if takes_no_mask else verdict), result


@MODES
@pytest.mark.parametrize("backend", ["eager", "flex_attention", "flash_attention_2"])
def test_other_backends(dtype, mode, verdict, backend):
    if backend == "flash_attention_2" and not is_flash_attn_2_available():
        pytest.skip("flash-attn is not installed")
    result = check(dtype, mode, attn=backend)
    assert result.verdict == verdict and "explanation-failed" not in result.codes, result
    assert not any("reference kernel" in name for name in result.measures["stand_ins"])


@pytest.mark.parametrize("leak, verdict", [(0.0, "isolated"), (0.3, "leaks")])
def test_atomic_additions(dtype, leak, verdict):
    def add_in_any_order(hidden):
        parts = torch.cat([hidden * weight for weight in (0.1, 0.2, 0.3, 0.4)], 1)
        places = torch.arange(hidden.shape[1], device=hidden.device).repeat(4)
        return torch.zeros_like(hidden).index_add(1, places, parts) + leak * faults.previous(hidden.detach())

    assert (
        check(dtype, "position-ids", plant=lambda model: faults.after_mlp(model, add_in_any_order)).verdict == verdict
    )


@MODES
def test_experts(dtype, mode, verdict):
    assert check(dtype, mode, model_type="mixtral", num_local_experts=4).verdict == verdict

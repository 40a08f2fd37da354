"""Real kernels on a CUDA device. Nothing here downloads anything."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama import modeling_llama
from transformers.utils import is_flash_attn_2_available

import probes
from fixtures.builders.models import batch_for
from fixtures.builders.repairs import hybrid, pair
from fixtures.faults import planting
from fixtures.faults.cases import half
from fixtures.oracles.repair import alone, gap, gaps, gradients, packed
from probes.runtime.state import attributes_kept, replaced
from probes.studies.ab.arms import on_device

pytestmark = pytest.mark.gpu
LENGTHS = [72, 40, 120, 24]
HALF = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
MODES = pytest.mark.parametrize("mode, verdict", [("position-ids", "isolated"), ("naive", "leaks")])


def check(dtype, mode, *, plant=lambda model: model, labels=False, **settings):
    model = plant(half(dtype, hidden_size=256, num_key_value_heads=4, **settings)().cuda())
    batch = batch_for(mode, LENGTHS, dtype=dtype)
    if labels:
        batch["labels"] = batch["input_ids"].masked_fill(batch_for(lengths=LENGTHS)["position_ids"] == 0, -100)
    return probes.check(model, on_device(batch, "cuda"), LENGTHS, explain=True)


def larger_when_packed(model, share):
    """No example reads another, so only the comparison with solo runs can see this."""

    def scale(module, args, hidden):
        return hidden * (1 + share) if hidden.shape[1] > max(LENGTHS) else hidden

    model.model.norm.register_forward_hook(scale)
    return model


@HALF
@MODES
@pytest.mark.parametrize("kernel", ["MATH", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "FLASH_ATTENTION", None])
def test_each_sdpa_kernel(dtype, mode, verdict, kernel):
    with sdpa_kernel(getattr(SDPBackend, kernel)) if kernel else nullcontext():
        result = check(dtype, mode)
    takes_no_mask = kernel == "FLASH_ATTENTION" and mode == "position-ids"
    assert result.verdict == ("unsupported" if takes_no_mask else verdict), result


@HALF
@MODES
@pytest.mark.parametrize("backend", ["eager", "flex_attention", "flash_attention_2"])
def test_other_backends(dtype, mode, verdict, backend):
    if backend == "flash_attention_2" and not is_flash_attn_2_available():
        pytest.skip("flash-attn is not installed")
    result = check(dtype, mode, attn=backend)
    assert result.verdict == verdict and "explanation-failed" not in result.codes, result
    assert not any("reference kernel" in name for name in result.measures["stand_ins"])


@HALF
@pytest.mark.parametrize("leak, verdict", [(0.0, "isolated"), (0.3, "leaks")])
def test_atomic_additions(dtype, leak, verdict):
    def add_in_any_order(hidden):
        parts = torch.cat([hidden * weight for weight in (0.1, 0.2, 0.3, 0.4)], 1)
        places = torch.arange(hidden.shape[1], device=hidden.device).repeat(4)
        return torch.zeros_like(hidden).index_add(1, places, parts) + leak * planting.previous(hidden.detach())

    assert (
        check(dtype, "position-ids", plant=lambda model: planting.after_mlp(model, add_in_any_order)).verdict == verdict
    )


@HALF
@MODES
def test_experts(dtype, mode, verdict):
    assert check(dtype, mode, model_type="mixtral", num_local_experts=4).verdict == verdict


@HALF
@MODES
def test_liger(dtype, mode, verdict):
    """Its SwiGLU writes gradients over the tensors that it saved, and its loss never builds the logits."""
    liger = pytest.importorskip("liger_kernel.transformers")

    def patched(model):
        liger.apply_liger_kernel_to_llama(model=model)
        return model.train()

    llama = modeling_llama.LlamaForCausalLM
    with attributes_kept(modeling_llama), replaced(llama, forward=llama.forward):
        result = check(dtype, mode, plant=patched, labels=True)
    assert result.verdict == verdict and result.status == (verdict == "leaks"), result
    assert not {"non-finite", "probe-failed", "loss-not-probed", "explanation-failed"} & set(result.codes), result


@pytest.fixture(params=["allow_tf32", "fp32_precision"])
def tf32(request):
    """Switched on by torch's old setting, or by the new one, after which reading the old one raises."""
    matmul, old = torch.backends.cuda.matmul, torch.get_float32_matmul_precision()
    new = getattr(matmul, "fp32_precision", None)
    if request.param == "fp32_precision" and new is None:
        pytest.skip("this torch has only the old setting")
    setattr(matmul, request.param, True if request.param == "allow_tf32" else "tf32")
    yield
    torch.set_float32_matmul_precision(old)
    if new is not None:
        matmul.fp32_precision = new


@MODES
def test_tf32(tf32, mode, verdict):
    result = check(torch.float32, mode, labels=True)
    assert result.verdict == verdict and result.status == (verdict == "leaks"), result
    assert not {"solo-failed", "solo-coarse", "loss-not-probed"} & set(result.codes), result


@pytest.mark.skipif(not is_flash_attn_2_available(), reason="flash-attn is not installed")
@pytest.mark.parametrize("share", [0.0, 0.05])
def test_a_small_fault_under_flash_in_bfloat16(share):
    """The real kernel refuses float32, and bfloat16 rounds by about as much as the fault."""
    result = check(
        torch.bfloat16, "position-ids", plant=lambda model: larger_when_packed(model, share), attn="flash_attention_2"
    )
    assert (result.verdict == "isolated") == (not share), result


@pytest.mark.parametrize("backend", ["sdpa", "flex_attention", "flash_attention_2"])
def test_a_hybrid_is_repaired_in_bfloat16(backend):
    if backend == "flash_attention_2" and not is_flash_attn_2_available():
        pytest.skip("flash-attn is not installed")
    plain, repaired = (hybrid(attn=backend, hidden_size=256).cuda().bfloat16() for _ in range(2))
    rows = [LENGTHS, [100, 1, 30]]
    batch = on_device(batch_for(lengths=rows), "cuda")
    assert probes.isolate(repaired).remedy == "modules"
    assert probes.check(repaired, batch, rows).verdict == "isolated"
    plain.set_attn_implementation("sdpa")
    assert max(gaps(plain, repaired, batch, rows)) < 0.05 < min(gaps(plain, plain, batch, rows))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["lfm2", "bloom"])
def test_a_repair_is_recomputed_on_the_devices_own_thread(name, reentrant):
    plain, repaired = (model.cuda() for model in pair(name))
    repaired.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    batches = [(on_device(batch_for(lengths=each), "cuda"), each) for each in ([9, 6, 25], [40], [3, 30, 7])]
    found, wanted = (
        sum(run(model, *each)[1] for each in batches) for run, model in ((packed, repaired), (alone, plain))
    )
    assert gap(gradients(repaired, found), gradients(plain, wanted)) < 1e-4

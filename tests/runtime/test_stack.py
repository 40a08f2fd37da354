"""What training on a GPU brings with it. The kernels planted in stack_cases.py run with the other faults."""

import json
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils._python_dispatch import _get_current_dispatch_mode

import probes
from fixtures.builders.far_device import FAR, far_device, is_far
from fixtures.builders.models import LENGTHS, batch_for, tiny, twin
from fixtures.builders.trainers import plain_trainer, sft_trainer, token_data
from fixtures.faults import planting, stack_cases
from fixtures.faults.cases import half, mix, moe
from fixtures.faults.stack_cases import LONG, off_when_packed, refusing_float64, scanning
from fixtures.workers.real_kernels import stack_environment
from probes.runtime import budget, kernels, reference_attention
from probes.runtime.distributed.sharding import compute_device
from probes.runtime.precision import TF32_EPSILON, float32_epsilon


def on_long(model, **options):
    return probes.check(model, batch_for(lengths=LONG), LONG, **options)


@pytest.mark.stack
def test_the_real_libraries():
    argv = [sys.executable, "-m", "fixtures.workers.real_kernels"]
    env = os.environ | stack_environment()
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen.pop("int8") == ["leaks", ["crosses-boundary", "batch-coupled"], ["isolated"]]
    for name, (verdict, *_) in seen.items():
        assert verdict == ("isolated" if "," not in name else "differs" if "5%" in name else "leaks"), seen


@pytest.fixture
def flash_that_refuses_float32(monkeypatch):
    """As on a GPU: the kernel is in place, so none is put there, and it takes only half precision."""

    def strictly(kernel):
        def run(q, k, v, *args, causal=False, softmax_scale=None, **options):
            if q.element_size() != 2:
                raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
            return kernel(q, k, v, *args, causal=causal, softmax_scale=softmax_scale, **options)

        return run

    ((module, names),) = kernels._flash_patches(50)
    leaves = [strictly(f) if isinstance(f, partial) else f for f in names["_lazy_imports"]()]
    for name, value in (names | {"_lazy_imports": lambda *_, **__: tuple(leaves)}).items():
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(kernels, "needs_reference", lambda *_: False)
    monkeypatch.setattr(reference_attention, "WHOLE", 50)


@pytest.mark.parametrize("fault", [False, True])
def test_the_fine_pass_runs_on_the_reference_kernel(fault, flash_that_refuses_float32):
    model = half(attn="flash_attention_2")()
    result = on_long(off_when_packed(model) if fault else model, diagnose=False)
    assert result.verdict == ("differs" if fault else "isolated") and result.measures["solo_floor"] < 1e-4
    assert any("refuses it" in note for note in result.measures["stand_ins"])


def test_a_trace_cleared_on_the_reference_kernel_leaves_the_real_one_in_doubt(flash_that_refuses_float32):
    result = on_long(stack_cases.scanning(half(attn="flash_attention_2"))(), diagnose=False)
    assert (
        result.verdict == "isolated" and "faint leaks made by the flash_attention_2 kernel itself" in result.not_covered
    )


def test_a_hub_kernel_that_was_never_fetched_is_named_as_stood_in_for(monkeypatch):
    monkeypatch.setattr(kernels, "needs_reference", lambda *_: False)  # As on a GPU.
    result = probes.check(tiny(attn="kernels-community/flash-attn9"), batch_for(), LENGTHS)
    assert result.verdict == "isolated" and "kernel is not tested here" in result.measures["stand_ins"][0]


@pytest.mark.parametrize("fault", [False, True])
def test_a_floor_that_would_hide_a_fault_never_gives_isolated(fault):
    model = stack_cases.insisting(half(), stack_cases.is_half_in_memory)()
    assert on_long(off_when_packed(model) if fault else model).verdict == "inconclusive"


@pytest.mark.parametrize("model", [tiny, pytest.param(half(), marks=pytest.mark.slow)], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("native", [False, True])
def test_a_scans_rounding_is_cleared_beside_a_kernel_that_refuses_float64(model, native):
    result = on_long(refusing_float64(scanning(model, native=native))(), diagnose=False)
    assert result.verdict == "isolated" and bool(result.not_covered) == native, result


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_scans_rounding_is_cleared_under_checkpointing(reentrant):
    model = refusing_float64(scanning(half()))().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    result = on_long(model, quick=True, diagnose=False)
    assert result.verdict == "isolated" and "rounding-crosses" in result.codes, result


def in_the_refusing_module(change):
    model = refusing_float64(scanning())()
    model.model.layers[0].mlp.register_forward_hook(lambda *given: change(given[2]))
    return model


def in_a_later_module(change):
    model = refusing_float64(scanning())()
    model.model.layers[1].mlp.register_forward_hook(lambda *given: change(given[2]))
    return model


def only_in_four_bytes(change):
    return lambda hidden: change(hidden) if hidden.element_size() == 4 else hidden


@pytest.mark.parametrize(
    "plant, change, verdict",
    [
        (in_a_later_module, mix(1e-9), "leaks"),
        (in_a_later_module, mix(1e-5, detach=True), "leaks"),
        (in_a_later_module, only_in_four_bytes(mix(1e-2, detach=True)), "leaks"),
        (in_a_later_module, only_in_four_bytes(mix(3e-4, detach=True)), "differs"),
        (in_the_refusing_module, mix(1e-2, detach=True), "leaks"),
        (in_the_refusing_module, mix(1e-9), "inconclusive"),
        (in_the_refusing_module, mix(1e-6, detach=True), "inconclusive"),
    ],
)
@pytest.mark.sampled(3)
def test_no_faint_leak_passes_beside_a_kernel_that_refuses_float64(plant, change, verdict):
    assert on_long(plant(change), diagnose=False).verdict == verdict


def test_a_leak_at_the_edge_of_proof_is_no_pass():
    """It is about 32 rounding floors, and on which side of that depends on the processor."""
    result = on_long(in_a_later_module(only_in_four_bytes(mix(1e-4, detach=True))), diagnose=False)
    assert result.verdict in ("differs", "inconclusive")


@pytest.mark.parametrize("resets, verdict", [(True, "inconclusive"), (False, "leaks")])
def test_a_trace_is_no_leak_where_the_scan_itself_refuses_float64(resets, verdict, monkeypatch):
    scan = stack_cases.Scan.forward

    def forward(self, hidden):
        if hidden.element_size() > 4:
            raise RuntimeError("This kernel does not take float64.")
        return scan(self, hidden)

    monkeypatch.setattr(stack_cases.Scan, "forward", forward)
    assert on_long(scanning(resets=resets)(), diagnose=False).verdict == verdict


@pytest.mark.parametrize("resets, verdict", [(True, "inconclusive"), (False, "leaks")])
def test_a_trace_is_no_leak_where_float64_does_not_fit(resets, verdict, monkeypatch):
    monkeypatch.setattr("probes.checks.float64_recheck.available_bytes", lambda _: 0)
    result = on_long(scanning(resets=resets)(), diagnose=False)
    assert result.verdict == verdict and ("crossing-unclear" in result.codes) == resets, result


@pytest.mark.parametrize("resets, verdict", [(True, "inconclusive"), (False, "leaks")])
def test_a_trace_is_no_leak_where_no_finer_type_runs(resets, verdict):
    model = stack_cases.insisting(scanning(half(), resets=resets), stack_cases.is_half_in_memory)()
    assert on_long(model, diagnose=False).verdict == verdict


@pytest.mark.parametrize("data", [3, 19, 20, 21])
def test_no_draw_of_clean_fp8_differs(data):
    ids = torch.randint(20, 250, (1, sum(LONG)), generator=torch.Generator().manual_seed(data))
    assert probes.check(stack_cases.fp8(False), batch_for(lengths=LONG) | {"input_ids": ids}, LONG, seed=data)


def test_a_value_on_the_edge_of_a_bin_is_no_difference():
    """The pack is one rounding step from the solo run, and a quantiser's edge lies between the two."""
    model = tiny()
    batch = batch_for()
    seen = []
    handle = model.model.layers[1].mlp.register_forward_hook(lambda *given: seen.append(given[2][0, 20, 0].item()))
    model(**batch), handle.remove()

    def quantise(hidden):
        step = 3e-7 * abs(seen[0]) * (1 if hidden.shape[1] == sum(LENGTHS) else -1) * (hidden.element_size() == 4)
        return hidden + 0.1 * (hidden.detach() + step > seen[0])

    assert probes.check(planting.after_mlp(model, quantise), batch, LENGTHS)


def test_coupling_beside_a_leak_of_the_pack_names_both():
    result = probes.check(stack_cases.fp8(True), batch_for("naive"), LENGTHS)
    assert {"no-boundaries", "batch-coupled"} <= set(result.codes), result
    assert "Put one example" not in repr(result)


@pytest.fixture
def tf32_settings():
    """Reads each of torch's settings for TF32. Reading the older raises where only the newer was written."""
    has_newer = hasattr(torch.backends, "fp32_precision")
    newer = [torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul] if has_newer else []

    def read():
        try:
            older = torch.get_float32_matmul_precision()
        except RuntimeError:
            older = None
        return older, [backend.fp32_precision for backend in newer]

    yield read
    torch.set_float32_matmul_precision("highest")
    for backend in newer:
        backend.fp32_precision = "none"


@pytest.mark.parametrize(
    "owner, setting, value",
    [
        (torch.backends, "fp32_precision", "tf32"),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.cuda.matmul, "allow_tf32", True),
    ],
    ids=["general", "newer", "older"],
)
def test_tf32_is_off_in_the_finer_pass_and_on_again_after_it(owner, setting, value, tf32_settings):
    if setting == "fp32_precision" and not hasattr(torch.backends, setting):
        pytest.skip("this torch has only the older setting")
    assert float32_epsilon(torch.device("cuda")) == torch.finfo(torch.float32).eps
    setattr(owner, setting, value)
    before = tf32_settings()
    steps = set()

    def note(module, args, output):
        steps.add((output.element_size(), float32_epsilon(torch.device("cuda"))))

    model = half()()
    model.model.layers[0].mlp.register_forward_hook(note)
    assert probes.check(model, batch_for(), LENGTHS).verdict == "isolated"
    assert steps == {(2, TF32_EPSILON), (4, torch.finfo(torch.float32).eps)}
    assert tf32_settings() == before


@pytest.mark.parametrize("model", [tiny, half()], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("fault", [False, True])
@pytest.mark.sampled(2, rest="long")
def test_under_tf32_a_model_that_refuses_float64_gets_a_verdict(model, fault, monkeypatch):
    monkeypatch.setattr("probes.runtime.runner.float32_epsilon", lambda _: TF32_EPSILON)
    built = refusing_float64(model)()
    result = on_long(off_when_packed(built) if fault else built, diagnose=False)
    assert result.verdict == ("differs" if fault else "isolated") and not result.not_covered, result


@pytest.mark.parametrize("fault", [False, True])
def test_under_tf32_the_fine_pass_is_in_float64(fault, monkeypatch):
    monkeypatch.setattr("probes.runtime.runner.float32_epsilon", lambda _: TF32_EPSILON)
    result = on_long(off_when_packed(tiny(), 0.01) if fault else tiny(), diagnose=False)
    assert result.verdict == ("differs" if fault else "isolated") and "float64" in str(result.measures["stand_ins"])


@pytest.fixture
def compiled_flex(monkeypatch):
    """The functions that were compiled. A CPU has no backward pass for the real kernel, so its ways are planted."""
    compiled = []

    def kernel(q, *args, **options):
        if _get_current_dispatch_mode() is not None:
            raise RuntimeError("non-infra torch dispatch mode present")
        return reference_attention.flex(stack_cases.Donating.apply(q), *args, **options)

    def compile_(function):
        compiled.append(function)
        return kernel

    monkeypatch.setattr(kernels, "needs_reference", lambda *_: False)
    monkeypatch.setattr(torch, "compile", compile_)
    return compiled


@pytest.mark.parametrize("mode, verdict", [("position-ids", "isolated"), ("naive", "leaks")])
@pytest.mark.long
def test_flex_attention_is_compiled_apart_from_transformers_own(mode, verdict, compiled_flex):
    result = probes.check(tiny(attn="flex_attention"), batch_for(mode), LENGTHS)
    assert result.verdict == verdict and not {"probe-failed", "explanation-failed"} & set(result.codes), result
    assert set(compiled_flex) == {kernels._plain_flex}


@pytest.mark.slow
@pytest.mark.parametrize("fault", [False, True])
def test_compiled_flex_attention_beside_dropout(fault, compiled_flex):
    model = tiny(attn="flex_attention")
    model = off_when_packed(model) if fault else model
    model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1, init_lora_weights=False)).train()
    batch = batch_for(lengths=LONG)
    batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    result = probes.check(model, batch, LONG, diagnose=False)
    assert (result.verdict, result.status) == (("differs", 1) if fault else ("isolated", 0)), result
    assert any("reference kernel" in note for note in result.measures["stand_ins"])


@pytest.mark.slow
@pytest.mark.parametrize("fault", [False, True])
def test_compiled_flex_attention_beside_experts(fault, compiled_flex):
    model = moe(attn="flex_attention")
    model = planting.after_mlp(model, mix(1e-3, detach=True)) if fault else model
    assert probes.check(model, batch_for(), LENGTHS, diagnose=False).verdict == ("leaks" if fault else "isolated")


def test_a_twin_is_tried_on_the_device_that_it_is_for(monkeypatch):
    """Some versions of transformers call a GPU's kernels wherever they are installed."""
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    plain = mlp.forward
    config = tiny().config

    def forward(self, hidden):
        if not is_far(hidden) or hidden.dtype != torch.bfloat16:
            raise RuntimeError("This kernel takes only bfloat16 on a GPU.")
        return plain(self, hidden)

    monkeypatch.setattr(mlp, "forward", forward)
    with pytest.raises(probes.InputError, match="on a GPU"):
        probes.tiny_twin(config)
    with far_device():
        assert probes.tiny_twin(config, dtype=torch.bfloat16, device=FAR).device == FAR


def test_a_check_leaves_nothing_in_an_activation_offloader():
    """TRL's holds what a forward pass saves until a backward pass takes it out."""
    held = []

    def offload(tensor):
        held.append(tensor)
        return len(held) - 1

    trainer = sft_trainer(packing=True)
    trainer.maybe_activation_offload_context = torch.autograd.graph.saved_tensors_hooks(offload, held.__getitem__)
    assert probes.check_trainer(trainer, quick=True)["train"].verdict == "isolated"
    assert not held
    trainer.train()
    assert held


@pytest.mark.slow
@pytest.mark.parametrize("strategy, verdict", [("bfd", "isolated"), ("wrapped", "leaks")])
def test_trls_selective_checkpointing(strategy, verdict):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"selective": True}}
    result = probes.check_trainer(sft_trainer(packing=True, packing_strategy=strategy, **settings))["train"]
    assert result.verdict == verdict and not {"probe-failed", "loss-not-probed"} & set(result.codes), result


@pytest.mark.parametrize("replicas, verdict", [(2, "isolated"), (1, "leaks")])
def test_a_trainer_is_judged_on_what_each_replica_gets(replicas, verdict):
    def two_rows(features):
        ids = [each["input_ids"][:8] for each in features]
        rows = [
            transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in half]) for half in (ids[:2], ids[2:])
        ]
        return {key: torch.cat([row[key] for row in rows]) for key in rows[0]}

    data = token_data().map(lambda row: {"input_ids": row["input_ids"][:7] + [2]})
    model = tiny(attn="flash_attention_2")
    trainer = plain_trainer(model, data, two_rows, per_device_train_batch_size=4 // replicas)
    trainer.eval_dataset = None
    trainer.args._n_gpu = replicas
    trainer._train_batch_size = 4
    result = probes.check_trainer(trainer)["train"]
    assert (result.verdict, result.status) == (verdict, int(verdict == "leaks")), result


def test_a_model_that_train_has_yet_to_place(monkeypatch):
    trainer = plain_trainer()
    trainer.is_deepspeed_enabled = True
    monkeypatch.setattr(type(trainer.args), "device", torch.device("cuda"))
    result = probes.check_trainer(trainer)["train"]
    assert result.verdict == "inconclusive" and "PackingGuard" in result.findings[0].message


def test_offloaded_shards_compute_on_their_mesh():
    from torch.distributed.fsdp import FSDPModule

    class Offloaded(FSDPModule, torch.nn.Linear):
        def _get_fsdp_state(self):
            return SimpleNamespace(_device=torch.device("cuda", 1))

    module = torch.nn.Linear(1, 1)
    module.__class__ = Offloaded
    assert compute_device(module) == torch.device("cuda", 1)


def test_logits_are_whole_before_anything_indexes_them():
    """On a GPU an index past the end kills the process."""

    def scores(model, batch):
        logits = model(**batch).logits
        assert logits.shape[-1] == 260
        return logits.gather(-1, batch["input_ids"][..., None])

    assert probes.check(tiny(), batch_for(), LENGTHS, call=scores)


def test_the_package_whose_kernel_would_help_is_named():
    result = probes.check(twin("lfm2"), batch_for(), LENGTHS)
    assert result.verdict == "leaks" and "pip install causal-conv1d" in repr(result)


def short_of_memory(model, tokens, *, only_graphs):
    def hook(_, args, output):
        if output.shape[:2].numel() > tokens and (output.requires_grad or not only_graphs):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    model.model.layers[2].mlp.register_forward_hook(hook)
    return model.train()


@pytest.mark.parametrize(
    "tokens, only_graphs, clean, leaking",
    [(20, True, "isolated", "leaks"), (20, False, "inconclusive", "leaks"), (4, False, "inconclusive", "inconclusive")],
)
@pytest.mark.usefixtures("no_repair_search")
def test_running_out_of_memory(tokens, only_graphs, clean, leaking):
    model = short_of_memory(tiny(), tokens, only_graphs=only_graphs)
    result = probes.check(model, batch_for(), LENGTHS)
    assert result.verdict == clean and ("smaller-pass" if only_graphs else "out-of-memory") in result.codes, result
    assert bool(result.not_covered) or not only_graphs
    for model_, mode in ((model, "naive"), (planting.after_mlp(model, planting.backward_only), "position-ids")):
        assert probes.check(model_, batch_for(mode), LENGTHS).verdict == leaking
    logits = model(input_ids=torch.tensor([[5, 6, 7]])).logits
    functional.cross_entropy(logits[0], torch.tensor([6, 7, 8])).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.long
def test_a_far_leak_is_found_where_only_the_graph_does_not_fit():
    model = short_of_memory(planting.after_mlp(tiny(), planting.copy_token(1, 38, scale=1e-4)), 20, only_graphs=True)
    assert probes.check(model, batch_for(), LENGTHS).verdict == "leaks"


def test_the_budget_is_in_steps_and_a_small_job_gets_more():
    on_a_gpu, on_a_cpu = (budget.Budget.of(10**12, torch.device(kind)) for kind in ("cuda", "cpu"))
    assert on_a_cpu.passes == budget.STEPS * budget.PASSES_PER_STEP < on_a_gpu.passes
    assert (on_a_cpu.is_tight, on_a_gpu.is_tight) == (True, False)

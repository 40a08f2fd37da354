"""Which remedy is taken, and where it is offered."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn

import probes
from fixtures.builders.models import LENGTHS, Plain, batch_for, tiny, twin
from fixtures.builders.repairs import MODELS, Recurrent, WithTotals, hybrid, pair, repair_of
from fixtures.builders.trainers import dpo_trainer, plain_trainer, sft_trainer, text_data
from fixtures.faults import planting
from fixtures.oracles.repair import gap, gaps, gradients
from probes.repair.groups import _cheapest_ranges
from probes.runtime.kernels import reference_kernels


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(7, rest="long")
def test_the_lightest_remedy(name):
    repair = repair_of(name)
    assert repair.remedy == MODELS[name][1] and bool(repair.modules) == (name != "llama")
    assert set(repair.modules) <= dict(repair.model.named_modules()).keys()
    assert all(why in repr(repair) for why in repair.modules.values())


@pytest.mark.slow
def test_a_module_that_refuses_offsets_is_the_only_one_changed():
    """Flash attention needs offsets, and the linear attention beside it raises on them."""
    plain = twin("qwen3_5_text")
    repaired = twin("qwen3_5_text", attn="flash_attention_2")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs unpacked")
        repair = probes.isolate(repaired)
    assert repair.remedy == "modules" and all(name.endswith(".linear_attn") for name in repair.modules)
    lengths = [[9, 6, 20], [30, 1]]
    with reference_kernels("flash_attention_2", torch.device("cpu")):
        assert max(gaps(plain, repaired, batch_for(lengths=lengths), lengths)) < 2e-5


def test_isolate_warns_when_the_whole_model_runs_unpacked():
    with pytest.warns(UserWarning, match="runs unpacked, so most of packing's speed is lost"):
        probes.isolate(tiny("bloom", attn="eager", num_hidden_layers=1))


@pytest.mark.slow
def test_the_fix_and_the_guard_say_when_the_whole_model_runs_unpacked(capsys):
    cost = "runs unpacked, so most of packing's speed is lost"
    assert cost in repr(probes.check(tiny("bloom", attn="eager"), batch_for(), LENGTHS, quick=True))
    trained(plain_trainer(tiny("bloom", attn="eager")), repair=True, quick=True)
    assert cost in capsys.readouterr().err


@pytest.mark.slow
def test_only_the_guilty_module_is_changed():
    model = planting.after_mlp(tiny(num_hidden_layers=2), lambda hidden: hidden + planting.previous(hidden.detach()))
    assert list(probes.isolate(model).modules) == ["model.layers.1.mlp"]


@pytest.mark.parametrize(
    "change",
    [
        lambda hidden: hidden * (1 + hidden.shape[1] / 20),
        lambda hidden: hidden * (1 + hidden.shape[0] / 4) + planting.previous(hidden),
    ],
    ids=["by the row's length", "by the number of rows"],
)
@pytest.mark.slow
def test_a_module_that_padding_or_company_changes_gets_a_call_for_each_example(change):
    plain = planting.after_mlp(tiny(num_hidden_layers=2), change)
    repaired = copy.deepcopy(plain)
    assert probes.isolate(repaired).remedy == "modules"
    assert max(gaps(plain, repaired, batch_for(lengths=[7, 7, 8, 30]), [7, 7, 8, 30])) < 2e-5


@pytest.mark.parametrize("frozen", [False, True])
def test_a_leak_behind_a_weight_of_zero_is_mended(frozen):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(()))

        def forward(self, hidden):
            return hidden + self.gate * planting.previous(hidden)

    model = planting.after_mlp(tiny(num_hidden_layers=2), Gated()).requires_grad_(not frozen)
    assert list(probes.isolate(model).modules) == ["model.layers.1.mlp"]
    model.model.layers[1].mlp.change.gate.data.fill_(1)
    assert probes.check(model, batch_for(), LENGTHS).verdict == "isolated"


@pytest.mark.slow
def test_a_switch_that_only_long_examples_reach_is_found_on_a_twin():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    plain = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=600, max_position_embeddings=2400)
    repaired = copy.deepcopy(plain)
    batch = batch_for(lengths=[610, 12])
    assert gaps(plain, repaired, batch, [610, 12])[0] > 1e-2
    assert list(probes.isolate(repaired).modules) == ["model.rotary_emb"]
    assert max(gaps(plain, repaired, batch, [610, 12])) < 2e-5


@pytest.mark.parametrize("context", [40, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_dynamic_rope_forgets_each_long_example(context):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    plain = tiny(rope_parameters=rope, max_position_embeddings=context, num_hidden_layers=1)
    repaired = copy.deepcopy(plain)
    assert list(probes.isolate(repaired).modules) == ["model.rotary_emb"]
    for extras in ([[60, 20, -30, 0]], [[10]], [[30], [5]], [[2, 1]], [[0]]):
        lengths = [[context + extra for extra in row] for row in extras]
        batch = batch_for("position-ids-masked", lengths)
        real = batch["attention_mask"].bool()
        examples = batch["input_ids"][real].split(sum(lengths, []))
        wanted = torch.cat([copy.deepcopy(plain)(ids[None]).logits[0] for ids in examples])
        assert gap(repaired(**batch).logits[real], wanted) < 2e-5


def test_a_switch_that_no_twin_could_try_is_refused(monkeypatch):
    def no_twin(*args, **kwargs):
        raise probes.InputError("No tiny twin could be built.")

    monkeypatch.setattr("probes.repair.search.tiny_twin", no_twin)
    plain = tiny(
        rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}, max_position_embeddings=600
    )
    repaired = copy.deepcopy(plain)
    probes.isolate(repaired)
    assert max(gaps(plain, repaired, batch_for(lengths=[590, 30]), [590, 30])) < 2e-5
    with pytest.raises(probes.RepairError, match="longest example has 610 tokens"):
        repaired(**batch_for(lengths=[610, 12]))


def encoder(model_type, **settings):
    sizes = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
    config = transformers.AutoConfig.for_model(
        model_type, num_attention_heads=2, initializer_range=0.2, **sizes | tokens | settings
    )
    torch.manual_seed(0)
    return transformers.AutoModelForMaskedLM.from_config(config).eval()


def falcon_with_alibi():
    sizes = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.FalconForCausalLM(transformers.FalconConfig(alibi=True, initializer_range=0.2, **sizes)).eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    "build, lengths",
    [
        (lambda: encoder("modernbert"), [100, 130]),
        (lambda: encoder("modernbert", local_attention=1200), [650, 30]),
        (lambda: encoder("esm", position_embedding_type="rotary", token_dropout=True, mask_token_id=40), [200, 30]),
        (falcon_with_alibi, [400, 300, 300]),
    ],
    ids=["a window", "a long window", "a special token", "a late column"],
)
@pytest.mark.sampled(4, rest="long")
def test_faults_that_a_short_batch_of_ordinary_tokens_would_hide(build, lengths):
    plain = build()
    batch = batch_for(lengths=lengths)
    repaired = copy.deepcopy(plain)
    probes.isolate(repaired)
    assert max(gaps(plain, repaired, batch, lengths)) < 1e-4


@pytest.mark.parametrize("kind", ["mean", "sum", "vector", "stored"])
def test_a_modules_own_total_is_that_of_the_examples_alone(kind):
    plain = WithTotals(kind)
    lengths = [80, 3, 9, 50, 60]
    repaired = copy.deepcopy(plain)
    batch = batch_for(lengths=lengths)
    probes.isolate(repaired, causal=True)
    found = repaired(**batch)["total"]
    examples = batch["input_ids"].split(lengths, 1)
    wanted = sum(plain(ids)["total"] * (1 if kind == "sum" else ids.numel() / sum(lengths)) for ids in examples)
    assert gap(found, wanted) < 2e-5 and gap(gradients(repaired, found), gradients(plain, wanted)) < 2e-5


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["doge", "glm_moe_dsa", "qwen4_exp"])
def test_ties_in_a_top_k_are_broken_as_they_are_alone(model_type):
    plain = twin(model_type)
    lengths = [50, 31, 44, 38]
    repaired = copy.deepcopy(plain)
    batch = batch_for(lengths=lengths)
    probes.isolate(repaired)
    assert max(gaps(plain, repaired, batch | {"input_ids": batch["input_ids"] % 9 + 20}, lengths)) < 2e-5


def test_a_module_that_picks_tokens_is_never_padded():
    def change(hidden):
        hidden.topk(1, dim=1)
        return hidden + planting.previous(hidden)

    model = planting.after_mlp(tiny(num_hidden_layers=2), change)
    shapes = []
    probes.isolate(model)
    model.model.layers[1].mlp.inner.register_forward_hook(lambda _, args, output: shapes.append(output.shape[:2]))
    model(**batch_for())
    assert shapes == [(1, length) for length in LENGTHS]


def test_a_model_of_ones_own():
    plain = Recurrent()
    batch = batch_for()
    repaired = copy.deepcopy(plain)
    assert list(probes.isolate(repaired, causal=True).modules) == ["gru"]
    wanted = torch.cat([plain(ids) for ids in batch["input_ids"].split(LENGTHS, 1)], 1)
    torch.testing.assert_close(repaired(batch["input_ids"], position_ids=batch["position_ids"]), wanted)


def test_where_nothing_is_confirmed_the_model_is_as_it_was():
    model = planting.after_mlp(tiny(num_hidden_layers=2), lambda hidden: hidden + planting.following(hidden))
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(probes.RepairError, match="backbone gives leaks.*later tokens"):
        probes.isolate(model)
    assert [vars(module) for module in model.modules()] == before


@pytest.mark.parametrize(
    "model, message",
    [("gpt2", "torch.nn.Module, not str"), (nn.Linear(2, 2), "no embedding"), (Plain(), "token ids alone")],
)
def test_bad_input(model, message):
    with pytest.raises(probes.InputError, match=message):
        probes.isolate(model)


def test_groups_trade_padding_against_calls():
    lengths = torch.tensor([100, 98, 50, 49, 48, 3]).numpy()
    assert _cheapest_ranges(lengths, 32) == [(98, 100), (48, 50), (3, 3)]
    assert _cheapest_ranges(lengths, 2048) == [(48, 100), (3, 3)]


@pytest.mark.parametrize(
    "mode, verdict, fix",
    [
        ("position-ids", "leaks", "Call probes.isolate(model). Tried on this batch: isolated."),
        ("varlen", "unsupported", "Call probes.isolate(model). Tried on this batch: isolated."),
        ("naive", "leaks", "restart at each example, and call probes.isolate(model). Tried on this batch: isolated."),
    ],
)
@pytest.mark.sampled(3)
def test_it_is_offered_where_no_batch_helps(mode, verdict, fix):
    model = hybrid()
    result = probes.check(model, batch_for(mode), LENGTHS)
    assert result.verdict == verdict and fix in repr(result) and "pip install causal-conv1d" in repr(result)
    assert "forward" not in vars(model)


def test_the_offer_names_the_mask_that_its_trial_dropped():
    batch = batch_for("naive")
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    result = probes.check(hybrid(), batch, LENGTHS)
    assert "in place of attention_mask, and call probes.isolate(model). Tried on this batch: isolated." in repr(result)


def test_it_is_not_offered_where_a_batch_helps_or_it_does_not():
    future = planting.after_mlp(tiny(num_hidden_layers=2), lambda hidden: hidden + planting.following(hidden))
    for model, batch in ((tiny(), batch_for("naive")), (future, batch_for()), (tiny(), batch_for() | {"labels": 3})):
        result = probes.check(model, batch, LENGTHS)
        assert result.status and "probes.isolate" not in repr(result)


def test_a_repair_hides_no_fault_of_the_batch():
    _, repaired = pair("bloom")
    for wrong, verdict in (([15, 20, 5], "leaks"), ([4, 5, 6, 20, 5], "differs")):
        batch = batch_for() | {"position_ids": batch_for(lengths=wrong)["position_ids"]}
        assert probes.check(repaired, batch, LENGTHS, diagnose=False).verdict == verdict


def trained(trainer, **options):
    trainer.add_callback(guard := probes.PackingGuard(**options))
    trainer.train()
    return guard.report


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"bf16": True, "gradient_checkpointing": True}, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_the_guard_repairs_an_sft_trainer_whose_batch_is_refused(settings, capsys):
    trainer = sft_trainer(hybrid(), evaluation=text_data(8, 1), packing=True, **settings)
    report = trained(trainer, repair=True)
    assert [result.verdict for result in report] == ["isolated"] * 2 and trainer.state.global_step == 2
    assert "since train gave unsupported" in (said := capsys.readouterr().err) and "model.layers.*.conv" in said
    assert report.environment["repairs"]["model"]["remedy"] == "modules"


@pytest.mark.slow
def test_a_repaired_run_trains_as_an_unpacked_one():
    from transformers import DataCollatorForSeq2Seq

    def padded(features):
        labelled = [each | {"labels": each["input_ids"]} for each in features]
        return DataCollatorForSeq2Seq(unpacked.processing_class)(labelled)

    unpacked = plain_trainer(hybrid(), collator=padded, optim="sgd", learning_rate=0.1)
    repaired = plain_trainer(hybrid(), optim="sgd", learning_rate=0.1)
    unpacked.train()
    assert "repaired" in trained(repaired, repair=True)["train"].codes
    torch.testing.assert_close(repaired.model.state_dict(), unpacked.model.state_dict())


def test_the_guard_leaves_a_sound_trainer_alone():
    trainer = dpo_trainer(hybrid())
    assert "repairs" not in trained(trainer, repair=True, quick=True).environment
    assert "_probes_patch" not in vars(trainer.model)


@pytest.mark.slow
def test_the_guard_takes_off_a_repair_that_does_not_help():
    trainer = sft_trainer(hybrid(), packing=True, packing_strategy="wrapped")
    with pytest.raises(probes.PackingError, match="The repair did not help, and was taken off"):
        trained(trainer, repair=True, quick=True)
    assert trainer.state.global_step == 0 and not any("_probes_patch" in vars(m) for m in trainer.model.modules())


def test_a_survey_ends_on_the_repair_and_names_the_kernel():
    shown = repr(probes.survey(twin("lfm2"), modes=["position-ids", "varlen"], explain=False).to_dict())
    assert "No mode probed here is isolated. Start from restarting" in shown and "(the mode position-ids)" in shown
    assert "make this change: Call probes.isolate(model)" in shown and "causal-conv1d" in shown

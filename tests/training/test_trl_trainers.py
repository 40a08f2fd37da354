"""TRL's preference, reward, reinforcement and distillation trainers. The brute force is the stock trainer."""

from functools import cache

import pytest
import torch
import trl

import probes
from fixtures.builders.models import LENGTHS, batch_for, byte_tokenizer, tiny
from fixtures.builders.padding_free import TRAINERS, build, reward_model, rows
from fixtures.oracles.losses import first_gradient

pytestmark = pytest.mark.usefixtures("no_repair_search")
FAULTS = [(name, fault) for name, (*_, calls) in TRAINERS.items() for fault in (*calls, "loss")]
FAULTS += [("DPO", "reference sums"), ("KTO", "reference sums")]
with_and_without_lora = pytest.mark.parametrize("lora", [False, True])


@cache
def stock_gradient(name, lora):
    return first_gradient(build(name, lora=lora))


def gap_to_stock(name, lora, fault):
    wanted = stock_gradient(name, lora)
    return (first_gradient(build(name, flat=True, lora=lora, fault=fault)) - wanted).norm() / wanted.norm()


@with_and_without_lora
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.sampled(15, rest="long")
def test_a_clean_trainer_is_isolated(name, flat, lora):
    assert not flat or gap_to_stock(name, lora, None) < 3e-6
    for result in probes.check_trainer(build(name, flat=flat, lora=lora, evaluation=True)):
        assert result.status == 0 and result.measures["packed"] == flat, result
        assert not [each for each in result.findings if each.severity != "info" and "loss" in each.code], result
        assert len(result.measures["calls"]) >= len(TRAINERS[name][3])
        assert "the loss" not in result.not_covered


@with_and_without_lora
@pytest.mark.parametrize("name, fault", FAULTS)
@pytest.mark.sampled(15, rest="long")
def test_a_planted_fault_is_found_in_its_own_call(name, fault, lora):
    if gap_to_stock(name, lora, fault) < 1e-5:
        assert "KL" in fault  # KTO clamps that estimate at 0, which may hide it from this one step.
    result = probes.check_trainer(build(name, flat=True, lora=lora, fault=fault))["train"]
    assert result.status == 1, result
    leaking = [call for call in result.measures["calls"] if call["verdict"] != "isolated"]
    if fault in ("loss", "reference sums"):
        assert not leaking and result.findings[0].code.startswith("loss-"), result
    else:
        assert result.findings[0].call == leaking[0]["name"]
        assert leaking[0]["name"] in repr(result) or len(result.measures["calls"]) == 1
        assert all(call["trained"] == (fault == "policy") for call in leaking)
        assert ("adapter off" in leaking[0]["name"]) == (lora and fault.startswith("reference")) or name == "RLOO"


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.sampled(7, rest="long")
def test_training_afterwards_is_bit_for_bit_the_same(name):
    outcomes = []
    for how in ("nothing", "check", "guard"):
        trainer = build(name, flat=True, lora=True, logging_steps=1, **({"lmbda": 1.0} if name == "GKD" else {}))
        if how == "check":
            assert probes.check_trainer(trainer).status == 0
        if how == "guard":
            trainer.add_callback(probes.PackingGuard())
        trainer.train()
        logs = [entry for entry in trainer.state.log_history if "loss" in entry]
        logs = [{key: value for key, value in entry.items() if "time" not in key} for entry in logs]
        outcomes.append((repr(logs), [parameter.tolist() for parameter in trainer.model.parameters()]))
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_the_reference_is_replayed_with_the_cache_that_it_had():
    """Trainer turns the cache off in the policy's config alone."""

    class Forgetful(trl.DPOTrainer):
        def compute_loss(self, model, inputs, **_):
            mask = inputs["attention_mask"].bool()
            batch = {"input_ids": inputs["input_ids"][mask][None], "position_ids": (mask.cumsum(1) - 1)[mask][None]}
            with torch.no_grad():
                reference = self.ref_model(**batch).logits
            return (model(**batch).logits - reference).square().mean()

    trainer = build("DPO")
    trainer.__class__ = Forgetful
    result = probes.check_trainer(trainer)["train"]
    assert [call["verdict"] for call in result.measures["calls"]] == ["leaks", "isolated"]
    assert "cache-hides-positions" in result.codes
    assert "set use_cache in its config" in {item.code: item.fix for item in result.findings}["cache-hides-positions"]
    trainer.ref_model.config.use_cache = False
    assert probes.check_trainer(trainer).status == 0


@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward"])
def test_source_takes_preference_data(name):
    result = probes.check_trainer(build(name, flat=True), source=rows(name))["train"]
    assert result.status == 0 and "the source examples" in result.measures["boundaries"], result


def test_pairs_that_are_matched_wrongly():
    trainer = build("DPO", flat=True)
    sums = trainer.sums
    trainer.sums = lambda *args: sums(*args).view(-1, 2).T.flatten()  # As if chosen and rejected took turns.
    assert "loss-wrong-offsets" in probes.check_trainer(trainer)["train"].codes


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("mix_up", ["flipped", "sorted"])
@pytest.mark.sampled(3, rest="long")
def test_scores_that_are_not_put_back_in_order(mix_up, size):
    trainer = build("DPO", flat=True, per_device_train_batch_size=size)
    sums = trainer.sums

    def mixed_up(model, inputs, *args):
        order = inputs["attention_mask"].sum(1).argsort(stable=True)
        return sums(model, inputs, *args).flip(0) if mix_up == "flipped" else sums(model, inputs, *args)[order]

    trainer.sums = mixed_up
    assert "loss-wrong-offsets" in probes.check_trainer(trainer)["train"].codes


def test_a_teacher_that_is_unpacked_one_token_late():
    trainer = build("Distillation", flat=True)
    states = trainer._get_last_hidden_state
    trainer._get_last_hidden_state = lambda model, *args, **_: states(model, *args).roll(
        int(model is not trainer.model), 1
    )
    assert "loss-wrong-offsets" in probes.check_trainer(trainer)["train"].codes


def test_a_term_that_the_whole_batch_shares_is_no_alarm():
    trainer = build("KTO", flat=True)
    trainer.ref_model.lm_head.weight.data *= 4  # So that the KL is above 0, where it is clamped.
    result = probes.check_trainer(trainer, strict=True)["train"]
    assert result.status == 0 and all(each.severity == "info" for each in result.findings), result


def test_a_loss_that_is_not_the_stock_one_is_said_to_differ():
    trainer = build("GRPO", flat=True, temperature=0.5)  # The subclass forgets to divide by it.
    result = probes.check_trainer(trainer)["train"]
    assert result.status == 0 and "whether the loss is meant to differ from the stock trainer's" in result.not_covered


@pytest.mark.parametrize("fault", [None, "loss"])
def test_one_pair_a_batch(fault):
    trainer = build("DPO", flat=True, fault=fault, per_device_train_batch_size=1)
    assert probes.check_trainer(trainer).status == bool(fault)


@pytest.mark.parametrize("fault", [None, "loss"])
def test_rewards_that_are_all_equal_hide_nothing(fault):
    trainer = build("GRPO", flat=True, fault=fault, beta=0.0, gradient_accumulation_steps=2)
    trainer.reward_funcs[0] = lambda completions, **_: [1.0] * len(completions)
    assert probes.check_trainer(trainer).status == bool(fault)


def test_a_reward_model_of_the_trainer_is_probed():
    trainer = build("GRPO", beta=0.0)
    trainer.reward_funcs[0], trainer.reward_processing_classes[0] = reward_model(), byte_tokenizer()
    result = probes.check_trainer(trainer)["train"]
    assert result.status == 0 and result.measures["calls"][0]["name"] == "call 1 (reward_funcs[0], no gradient)"


@pytest.mark.parametrize("mode, verdict", [("position-ids", "isolated"), ("naive", "leaks")])
def test_capture_finds_a_model_that_it_was_not_given(mode, verdict):
    student, teacher = tiny(), tiny(num_hidden_layers=1)
    order = torch.cat(torch.arange(sum(LENGTHS)).split(LENGTHS)[::-1])
    with probes.capture(student, LENGTHS) as seen:
        student(**batch_for())
        with torch.no_grad():
            teacher(**{key: v[:, order] if torch.is_tensor(v) else v for key, v in batch_for(mode).items()})
    assert [call["verdict"] for call in seen.result.measures["calls"]] == ["isolated", verdict]
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_call_on_unknown_tokens_gives_no_verdict():
    model = tiny()
    with probes.capture(model, LENGTHS) as seen:
        model(**batch_for())
        model(input_ids=torch.arange(30, 60)[None])
    assert (seen.result.verdict, seen.result.codes[0]) == ("inconclusive", "boundaries-unknown")

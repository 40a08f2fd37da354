"""What makes a large job bearable on a CPU must change no verdict."""

import random

import datasets
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import probes
from fixtures.builders.models import byte_tokenizer, tiny
from fixtures.builders.trainers import plain_trainer, sft_trainer
from fixtures.faults.stack_cases import LONG, off_when_packed
from probes.dataset import crafted
from probes.diagnosis import few_neighbours
from probes.diagnosis.explain import attention
from probes.models.twins import narrow_head
from probes.runtime import half_products
from probes.runtime.build_call import new_call
from probes.runtime.runner import Runner
from probes.runtime.skip_zeros import SkipZeros
from probes.studies.survey import choose_examples
from probes.training.hf import trl_preparation
from probes.training.provenance import tables
from probes.training.provenance.packed_sources import unpacked


@pytest.mark.parametrize("fault", [False, True])
def test_a_fault_of_bfloat16_stays_under_float32_products(fault, monkeypatch):
    monkeypatch.setattr(half_products, "_WORTHWHILE", 0)
    monkeypatch.setattr(half_products, "_is_slow", lambda dtype: True)
    model = tiny().to(torch.bfloat16)
    if fault:
        model = off_when_packed(model, dtype=torch.bfloat16)
    draw = random.Random(0)
    examples = [draw.choices(range(10, 100), k=length) for length in LONG]
    result = probes.check(model, *probes.pack(examples, "position-ids"), diagnose=False)
    assert result.verdict == ("differs" if fault else "isolated")
    assert any("rounded to bfloat16" in note for note in result.measures["stand_ins"])


def test_products_of_mixed_types_still_raise(monkeypatch):
    monkeypatch.setattr(half_products, "_is_slow", lambda dtype: True)
    with half_products.HalfProducts(), pytest.raises(RuntimeError):
        torch.ones(2, 2, dtype=torch.bfloat16) @ torch.ones(2, 2)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: functional.cross_entropy(logits, labels, reduction="sum"),
        lambda logits, labels: functional.cross_entropy(logits.T[None], labels[None], reduction="sum"),
        lambda logits, labels: -logits.log_softmax(1).gather(1, labels.clamp(min=0)[:, None])[1:].sum(),
        lambda logits, labels: -logits.log_softmax(1)[torch.arange(1, 4), labels[1:]].sum(),
    ],
)
def test_each_way_to_look_a_target_up_wraps_round(loss):
    logits = torch.randn(4, narrow_head.CLASSES, requires_grad=True)
    labels = torch.tensor([-100, 3, 128_000, 509])
    (expected,) = torch.autograd.grad(loss(logits, torch.tensor([-100, 3, 128_000 % 509, 0])), logits)
    with narrow_head._WrappedTargets():
        (gradient,) = torch.autograd.grad(loss(logits, labels), logits)
    assert torch.equal(gradient, expected)


@pytest.mark.parametrize("fault", [None, "labels"])
def test_a_trainer_with_a_narrow_head(fault, monkeypatch):
    monkeypatch.setattr(narrow_head, "_MOST_LOGITS", 0)
    config = transformers.LlamaConfig(vocab_size=3000, tie_word_embeddings=True)
    model = probes.tiny_twin(config, keep_vocabulary=True)
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(600, 3000), k=draw.randint(4, 9))} for _ in range(8)]

    def collate(features):
        batch = transformers.DataCollatorWithFlattening()(features)
        return batch | {"labels": batch["input_ids"].clone()} if fault else batch

    trainer = plain_trainer(model, datasets.Dataset.from_list(rows), collate)
    trainer.eval_dataset = None
    result = probes.check_trainer(trainer)["train"]
    assert result.verdict == ("leaks" if fault else "isolated"), result
    assert ("loss-crosses-boundary" in result.codes) == bool(fault)
    assert fault or not result.not_covered
    assert any("modulo 509" in note for note in result.measures["stand_ins"])
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.config.vocab_size == 3000
    assert not hasattr(model.config, "probes_embedded_ids")


def test_only_a_twin_is_narrowed_also_under_peft():
    assert narrow_head.NarrowHeads.if_worthwhile([tiny(vocab_size=1000)], 1 << 20) is None
    twin = probes.tiny_twin(transformers.LlamaConfig(vocab_size=3000), keep_vocabulary=True)
    model = peft.get_peft_model(twin, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    with narrow_head.NarrowHeads.if_worthwhile([model], 1 << 20).applied():
        assert model(input_ids=torch.tensor([[2999, 5]])).logits.shape[-1] == narrow_head.CLASSES


@pytest.mark.parametrize(
    ("loss", "fits", "verdict"),
    [("drops", True, "leaks"), ("drops", False, "inconclusive"), ("one hot", True, "leaks")],
)
@pytest.mark.sampled(3, rest="long")
def test_a_loss_that_goes_by_the_number_of_classes_gets_the_whole_head(loss, fits, verdict, monkeypatch):
    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(inputs["input_ids"], position_ids=inputs["position_ids"], use_cache=False).logits[0, :-1]
            targets = inputs["input_ids"][0, 1:]
            if loss == "drops":
                targets = targets.masked_fill(targets >= logits.shape[-1], -100)
                return functional.cross_entropy(logits, targets)
            return functional.cross_entropy(logits, functional.one_hot(targets, logits.shape[-1]).float())

    monkeypatch.setattr(narrow_head, "_MOST_LOGITS", 0)
    if not fits:
        monkeypatch.setattr("probes.diagnosis.speeding.available_bytes", lambda device: 0)
    model = probes.tiny_twin(transformers.LlamaConfig(vocab_size=3000), keep_vocabulary=True)
    rows = [{"input_ids": [600 + number, 20 + number, 30, 40 + number]} for number in range(8)]
    trainer = plain_trainer(model, rows, transformers.DataCollatorWithFlattening(), kind=OwnLoss)
    trainer.eval_dataset = None
    assert probes.check_trainer(trainer)["train"].verdict == verdict


def _masked(logits, targets):
    return functional.cross_entropy(logits, targets.masked_fill(targets >= logits.shape[-1], -100))


def _matched(logits, targets):
    return -(logits.log_softmax(-1) * (targets[:, None] == torch.arange(logits.shape[-1]))).sum(-1).mean()


@pytest.mark.parametrize(("column", "verdict"), [("input_ids", "leaks"), ("labels", "isolated")])
@pytest.mark.parametrize("loss", [_masked, _matched])
@pytest.mark.sampled(3, rest="long")
def test_the_models_own_loss_does_not_vouch_for_another(loss, column, verdict, monkeypatch):
    """Every example begins with an id past the classes, so a narrow head would hide the targets that cross."""

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model(**inputs, use_cache=False).logits[0, :-1], inputs[column][0, 1:])

    monkeypatch.setattr(narrow_head, "_MOST_LOGITS", 0)
    model = probes.tiny_twin(transformers.LlamaConfig(vocab_size=3000), keep_vocabulary=True)
    rows = [{"input_ids": [600 + number, 20 + number, 900, 40 + number]} for number in range(8)]
    trainer = plain_trainer(model, rows, transformers.DataCollatorWithFlattening(), kind=OwnLoss)
    trainer.eval_dataset = None
    result = probes.check_trainer(trainer, source=rows)["train"]
    assert result.verdict == verdict
    assert not any("modulo" in note for note in result.measures["stand_ins"])


@pytest.mark.parametrize("causal", [False, True])
def test_unmasked_attention_skips_only_zeros(causal):
    states = torch.randn(3, 1, 1100, 4, requires_grad=True)
    output = functional.scaled_dot_product_attention(states, states, states, is_causal=causal)
    cotangent = torch.zeros_like(output)
    cotangent[0, 0, 700] = 1
    cotangent[2] = 1
    (expected,) = torch.autograd.grad(output, states, cotangent, retain_graph=True)
    with SkipZeros():
        (gradient,) = torch.autograd.grad(output, states, cotangent)
    torch.testing.assert_close(gradient, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(gradient == 0, expected == 0)


@pytest.mark.parametrize("mode", ["position-ids", "tree"])
def test_the_intended_mask_is_that_of_all_the_cells(mode, monkeypatch):
    monkeypatch.setattr(attention, "SIDE", 7)
    monkeypatch.setattr(attention.maps, "to_json", lambda cells, step: (torch.from_numpy(cells) > 0, step))
    call = new_call(tiny(), *probes.pack(crafted.crafted_tree(iter([range(10, 99)] * 9), 70), mode))
    cells, step = attention.intended_mask(Runner(call, 0))
    allowed = call.layout.allowed(causal=True).float()
    assert torch.equal(cells, functional.max_pool2d(allowed, step, ceil_mode=True)[0] > 0)


@given(st.integers(50, 9000), st.none() | st.integers(2, 20))
def test_a_row_of_any_length_is_full_and_has_a_long_example(length, examples):
    config = transformers.LlamaConfig(max_position_embeddings=9000)
    lengths = list(map(len, choose_examples(config, None, examples=examples, length=length)))
    assert sum(lengths) == length and min(lengths) >= 2 and len(lengths) == (examples or len(lengths))
    assert length < 400 or max(lengths) >= length // 4


def test_the_longest_example_passes_a_window_and_the_planted_fact_stays():
    tokenizer = byte_tokenizer()
    row = choose_examples(transformers.MistralConfig(sliding_window=4096), tokenizer, length=8192)
    assert max(map(len, row)) > 4096 and crafted.planted_fact(tokenizer, row).example == 3


@pytest.mark.parametrize("masks", [(), ("completion_mask",), ("completion_mask", "assistant_masks")])
def test_labels_made_at_once_are_those_that_trl_makes(masks, monkeypatch):
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(10, 99), k=draw.randint(4, 9))} for _ in range(40)]
    rows = [row | {name: draw.choices([0, 1], k=len(row["input_ids"])) for name in masks} for row in rows]
    source = datasets.Dataset.from_list(rows).shuffle(0)
    trainer = sft_trainer(completion_only_loss=True)
    expected = trl_preparation.prepare_unpacked(trainer, source)
    monkeypatch.setattr(trl_preparation, "_MANY_ROWS", 10)
    monkeypatch.setattr(trl_preparation, "_SAMPLE", 10)
    labelled = trl_preparation.prepare_unpacked(trainer, source)
    assert labelled._fingerprint != expected._fingerprint and labelled[:] == expected[:]


@pytest.mark.parametrize(
    ("name", "plain", "packed"),
    [("attention_mask", [1, 1, 0], [1, 1, 2]), ("position_ids", [0, 1, 2], [0, 1, 0]), ("seq_lengths", [3], [2, 1])],
)
def test_one_packed_row_among_many_is_taken_apart(name, plain, packed):
    def table(last):
        return datasets.Dataset.from_dict({"input_ids": [[5, 6, 7]] * 9, name: [plain] * 8 + [last]})

    assert tables.marks_one_example_a_row(table(plain), name)
    assert len(unpacked(table(packed), 0)) == 10


@pytest.mark.parametrize(("mode", "verdict", "examples"), [("naive", "leaks", 4), ("position-ids", "isolated", 7)])
def test_a_leak_in_a_long_row_is_explained_on_a_few_neighbours(mode, verdict, examples, monkeypatch):
    monkeypatch.setattr(few_neighbours, "_LONG_ROW", 50)
    monkeypatch.setattr(few_neighbours, "_SHORT", 10)
    draw = random.Random(0)
    row = [draw.choices(range(10, 99), k=length) for length in (30, 20, 5, 4, 6, 5, 20)]
    result = probes.check(tiny(num_hidden_layers=1), *probes.pack(row, mode))
    assert (result.verdict, result.measures["examples"]) == (verdict, examples)
    assert ("examples 3, 4, 5 and 6 of 7" in result.measures["stand_ins"]) == (verdict == "leaks")


def test_a_leak_that_only_the_cut_row_has_is_not_reported(monkeypatch):
    monkeypatch.setattr(few_neighbours, "_LONG_ROW", 50)
    monkeypatch.setattr(few_neighbours, "_SHORT", 10)
    draw = random.Random(0)
    row = [draw.choices(range(10, 99), k=length) for length in (30, 20, 5, 4, 6, 5, 20)]

    def call(model, batch):
        is_cut = batch["input_ids"].shape[1] == 20 and int((batch.get("position_ids", torch.ones(1)) == 0).sum()) > 1
        return model(input_ids=batch["input_ids"]) if is_cut else model(**batch)

    result = probes.check(tiny(num_hidden_layers=1), *probes.pack(row, "position-ids"), call=call, quick=True)
    assert result.verdict == "isolated"


def test_a_few_neighbours_never_earn_a_pass(monkeypatch):
    """Their leak shows only at the first look, while the whole row always leaks."""
    monkeypatch.setattr(few_neighbours, "_LONG_ROW", 50)
    monkeypatch.setattr(few_neighbours, "_SHORT", 10)
    draw = random.Random(0)
    row = [draw.choices(range(10, 99), k=length) for length in (30, 20, 5, 4, 6, 5, 20)]
    whole_rows = []

    def call(model, batch):
        is_whole = batch["input_ids"].shape[1] == 90
        whole_rows.append(is_whole)
        has_mended = any(whole_rows) and not is_whole
        return model(**batch) if has_mended else model(input_ids=batch["input_ids"])

    result = probes.check(tiny(num_hidden_layers=1), *probes.pack(row, "position-ids"), call=call)
    assert result.verdict == "inconclusive" and "smaller-pass" in result.codes, result

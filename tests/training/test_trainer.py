import gc
import json
import random

import datasets
import pytest
import torch
import transformers
import trl

import probes
from fixtures.builders.models import EOS, byte_tokenizer, tiny
from fixtures.builders.trainers import chat_data, plain_trainer, sentences, sft_trainer, text_data, token_data
from fixtures.faults import trainer_table

pytestmark = pytest.mark.usefixtures("no_repair_search")
WRAPPED = {"packing": True, "packing_strategy": "wrapped"}
VERSIONS = (trl.__version__, transformers.__version__)


@pytest.mark.skipif(VERSIONS not in trainer_table.PAIRS, reason="the table has no column for these versions")
@pytest.mark.parametrize("name, backend, cells", trainer_table.TABLE)
@pytest.mark.sampled(7, rest="long")
def test_the_published_table(name, backend, cells):
    assert trainer_table.measure(name, backend)[0] == cells[trainer_table.PAIRS.index(VERSIONS)]


def test_bloom_leaks_under_default_packing():
    result = probes.check_trainer(sft_trainer(tiny("bloom", attn="eager"), packing=True))["train"]
    assert result.verdict == "leaks" and result.findings[0].module == "transformer.h.0.self_attention"


def test_training_isolated_while_evaluation_leaks():
    trainer = plain_trainer(gradient_checkpointing=True)
    trainer.model.config.use_cache = True
    report = probes.check_trainer(trainer)
    assert [(r.name, r.verdict) for r in report] == [("train", "isolated"), ("eval", "leaks")]
    assert {"cache-hides-positions", "eval-packed-differently"} <= set(report["eval"].codes)
    assert not trainer.model.is_gradient_checkpointing


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("data", [text_data, chat_data])
def test_an_unpacked_phase_is_no_error(batch_size, data):
    report = probes.check_trainer(
        sft_trainer(data=data(), tokenizer=byte_tokenizer(chat=True), per_device_train_batch_size=batch_size)
    )
    assert [result.name for result in report] == ["train"]
    assert report.status == 0 and "not-packed" in report["train"].codes


def source_lengths(data, tokenizer):
    if "text" in data.column_names:
        return [len(text) + 1 for text in data["text"]]
    return [len(tokenizer(tokenizer.apply_chat_template(m, tokenize=False))["input_ids"]) for m in data["messages"]]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("make", [text_data, chat_data])
@pytest.mark.sampled(3)
def test_wrapped_boundaries_come_from_the_source(make, streamed):
    data, tokenizer = make(), byte_tokenizer(chat=True, pad="</s>")
    given = data.to_iterable_dataset() if streamed else data
    trainer = sft_trainer(data=given, tokenizer=tokenizer, max_length=150, **WRAPPED)
    result = probes.check_trainer(trainer)["train"]
    assert result.verdict == "leaks" and result.measures["boundaries"] == ["the source examples"]
    owner = torch.arange(len(data)).repeat_interleave(torch.tensor(source_lengths(data, tokenizer)))
    true_rows = [row.unique(return_counts=True)[1].tolist() for row in owner.split(150)]
    assert all(row in true_rows for row in result.measures["lengths"])


@pytest.mark.parametrize("streamed", [False, True])
def test_multi_turn_chat_with_pad_equal_to_eos_is_no_false_alarm(streamed):
    data = chat_data().to_iterable_dataset() if streamed else chat_data()
    trainer = sft_trainer(data=data, tokenizer=byte_tokenizer(chat=True, pad="</s>"), packing=True, max_length=200)
    report = probes.check_trainer(trainer)
    assert report.status == 0 and report["train"].measures["packed"], report


def test_a_lost_source_is_said_to_be_lost():
    trainer = sft_trainer(data=text_data(seed=77), **WRAPPED)
    gc.collect()
    result = probes.check_trainer(trainer)["train"]
    assert result.verdict == "leaks" and result.measures["boundaries"] == ["the EOS tokens"]
    assert "boundaries-trusted" in result.codes
    assert "boundaries-trusted" not in probes.check_trainer(trainer, source=text_data(seed=77))["train"].codes


@pytest.mark.parametrize("build", [plain_trainer, sft_trainer])
@pytest.mark.parametrize("even, verdict", [(True, "leaks"), (False, "inconclusive")])
@pytest.mark.sampled(3)
def test_rows_packed_beforehand_are_never_called_isolated(build, even, verdict):
    source = list(token_data()["input_ids"])
    stream = sum(source, [])
    rows = (
        [stream[i : i + 64] for i in range(0, 448, 64)]
        if even
        else [a + b for a, b in zip(source[::2], source[1::2], strict=True)]
    )
    padding = transformers.DataCollatorForLanguageModeling(byte_tokenizer(), mlm=False)
    options = {"collator": padding} if build is plain_trainer else {}
    trainer = build(data=datasets.Dataset.from_dict({"input_ids": rows}), **options)
    assert probes.check_trainer(trainer)["train"].verdict == verdict
    assert probes.check_trainer(trainer, source=source)["train"].verdict == "leaks"


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("columns", [["text"], ["input_ids"], ["text", "input_ids"]])
@pytest.mark.sampled(4, rest="long")
def test_examples_joined_before_trl_sees_them(packing, columns):
    texts = ["</s>".join(sentences()[i : i + 2]) + "</s>" for i in range(0, 24, 2)]
    data = {"text": texts, "input_ids": byte_tokenizer()(texts)["input_ids"]}
    data = datasets.Dataset.from_dict({name: data[name] for name in columns})
    trainer = sft_trainer(data=data, packing=packing, max_length=160)
    assert probes.check_trainer(trainer)["train"].verdict == "inconclusive"
    assert probes.check_trainer(trainer, source=list(token_data()["input_ids"]))["train"].verdict == "leaks"


@pytest.mark.parametrize("how", ["streamed", "tokenized", "padded"])
def test_unpacked_chats_are_single_examples(how):
    tokenizer, data = byte_tokenizer(chat=True), chat_data()
    if how == "streamed":
        trainer = sft_trainer(data=data.to_iterable_dataset(), tokenizer=tokenizer)
    else:
        system = [{"role": "system", "content": "Be brief."}]
        texts = [tokenizer.apply_chat_template(system + turns, tokenize=False) for turns in data["messages"]]
        rows = tokenizer(texts, padding="max_length" if how == "padded" else False, max_length=120)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = plain_trainer(data=datasets.Dataset.from_dict(dict(rows)), collator=collator)
        trainer.processing_class = tokenizer
    report = probes.check_trainer(trainer)
    assert report["train"].status == 0 and "not-packed" in report["train"].codes, report


def test_the_trained_call_is_probed_and_not_a_reference_pass():
    class WithReference(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                model(**inputs)
            return model(input_ids=inputs["input_ids"], labels=inputs["labels"]).loss

    assert probes.check_trainer(plain_trainer(kind=WithReference))["train"].verdict == "leaks"


@pytest.mark.parametrize("source", [{"training": []}, "data.jsonl"])
def test_a_source_that_would_be_ignored_is_refused(source):
    with pytest.raises(probes.InputError, match="source"):
        probes.check_trainer(plain_trainer(), source=source)


def test_a_collator_that_joins_and_reorders():
    def join(features):
        ids = [token for feature in features[::-1] for token in [*feature["input_ids"], EOS]]
        return {"input_ids": torch.tensor([ids]), "labels": torch.tensor([ids])}

    data = datasets.Dataset.from_dict({"input_ids": [ids[:-1] for ids in token_data()["input_ids"]]})
    result = probes.check_trainer(plain_trainer(data=data, collator=join))["train"]
    assert (result.verdict, result.measures["examples"]) == ("leaks", 3)
    assert result.measures["tokens"] == result.measures["shape"][1]


@pytest.mark.parametrize("strategy, counts", [("bfd", (1, 0, 40)), ("bfd_split", (0, 1, 0))])
def test_examples_cut_or_split_are_counted(strategy, counts):
    data = datasets.Dataset.from_dict({"text": [*sentences(12), "x" * 103]})
    result = probes.check_trainer(sft_trainer(data=data, packing=True, packing_strategy=strategy, max_length=64))[
        "train"
    ]
    assert tuple(result.measures[key] for key in ("truncated", "split", "tokens_lost")) == counts
    assert result.verdict == "isolated"


@pytest.mark.parametrize("packing, message", [(True, "At least 1 example"), (False, "41 tokens are never trained")])
def test_a_cut_is_reported_after_the_source_is_gone(packing, message):
    trainer = sft_trainer(
        data=datasets.Dataset.from_dict({"text": [*sentences(11), "y" * 104]}), packing=packing, max_length=64
    )
    gc.collect()
    assert message in repr(probes.check_trainer(trainer))


def test_a_leak_in_padded_batches_only_is_found():
    calls = []

    def now_and_then_padded(features):
        calls.append(1)
        batch, extra = transformers.DataCollatorWithFlattening()(features), int(len(calls) % 8 == 5)
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        fills = {"input_ids": 1, "labels": -100, "position_ids": 0, "attention_mask": 0}
        return {key: torch.nn.functional.pad(batch[key], (0, extra), value=fill) for key, fill in fills.items()}

    trainer = plain_trainer(tiny(attn="flash_attention_2"), collator=now_and_then_padded)
    assert "mask-hides-positions" in probes.check_trainer(trainer)["train"].codes


def test_lost_eos_labels():
    for pad, lost in (("</s>", True), ("<pad>", False)):
        collator = transformers.DataCollatorForLanguageModeling(byte_tokenizer(pad=pad), mlm=False)
        result = probes.check_trainer(plain_trainer(collator=collator))["train"]
        assert (result.verdict, "eos-labels-lost" in result.codes, result.status) == ("isolated", lost, int(lost))


def test_token_count_over_accumulated_batches():
    class Miscounting(transformers.Trainer):
        def get_batch_samples(self, iterator, count, device):
            batches, items = super().get_batch_samples(iterator, count, device)
            return batches, items + 7

    assert probes.check_trainer(plain_trainer(gradient_accumulation_steps=3)).status == 0
    report = probes.check_trainer(plain_trainer(kind=Miscounting, gradient_accumulation_steps=3))
    assert report.status == 1 and "token-count" in report["train"].codes


def test_the_gap_to_unpacked_is_measured_and_explained():
    assert probes.check_trainer(plain_trainer())["train"].measures["gradient_gap"] < 1e-5
    result = probes.check_trainer(plain_trainer(collator=transformers.DataCollatorWithFlattening(separator_id=EOS)))[
        "train"
    ]
    assert result.verdict == "leaks" and result.measures["gradient_gap"] > 0.05
    assert "labels across boundaries" in next(f.message for f in result.findings if f.code == "loss-gap")


def test_rows_past_the_context():
    report = probes.check_trainer(sft_trainer(tiny(max_position_embeddings=64), packing=True))
    assert "row-past-context" in report["train"].codes


class Counting:
    """A collator with state of its own, which also draws from the global generator."""

    calls = 0

    def __call__(self, features):
        self.calls += 1
        random.shuffle(features)
        return transformers.DataCollatorWithFlattening()(features[:: 1 if self.calls % 2 else -1])


def lora():
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.2)


def noisy():
    return tiny(attention_dropout=0.2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: sft_trainer(noisy(), evaluation=text_data(8), packing=True, neftune_noise_alpha=5),
        lambda: sft_trainer(packing=True, peft_config=lora(), gradient_checkpointing=True, bf16=True),
        lambda: sft_trainer(noisy(), data=text_data().to_iterable_dataset().shuffle(seed=1), packing=True),
        lambda: plain_trainer(noisy(), collator=Counting(), gradient_accumulation_steps=2),
    ],
    ids=["neftune", "lora", "streamed", "collator"],
)
@pytest.mark.sampled(7, rest="long")
def test_training_afterwards_is_bit_for_bit_the_same(build):
    outcomes = []
    for how in ("nothing", "check", "guard"):
        trainer = build()
        if how == "check":
            assert (report := probes.check_trainer(trainer)).status == 0, report
        if how == "guard":
            trainer.add_callback(guard := probes.PackingGuard())
        loss = trainer.train().training_loss
        outcomes.append((loss, [parameter.tolist() for parameter in trainer.model.parameters()]))
    assert guard.report.status == 0
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_a_stream_that_cannot_be_copied_is_not_used_up():
    class Once(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = (row for row in token_data())

        def __iter__(self):
            return self.rows

    data = Once()
    assert probes.check_trainer(plain_trainer(data=data))["train"].verdict == "inconclusive"
    assert len(list(data)) == 24


def test_the_guard_stops_a_leak_before_the_first_update(tmp_path):
    trainer = sft_trainer(output_dir=str(tmp_path), hub_token="hf_secret", **WRAPPED)
    before = trainer.model.lm_head.weight.clone()
    trainer.add_callback(probes.PackingGuard())
    with pytest.raises(probes.PackingError, match="LEAKS"):
        trainer.train()
    assert torch.equal(trainer.model.lm_head.weight, before)
    record = json.loads((tmp_path / "probes/report.json").read_text())
    assert record["environment"]["packing"]["packing_strategy"] == "wrapped"
    assert record["environment"]["versions"]["trl"] == trl.__version__
    assert not any(b"hf_secret" in path.read_bytes() for path in (tmp_path / "probes").iterdir())
    assert trainer.state.log_history[0]["probes/train_isolated"] == 0


def test_the_guard_warns_if_asked():
    trainer = sft_trainer(**WRAPPED)
    trainer.add_callback(probes.PackingGuard(warn=True))
    with pytest.warns(UserWarning, match="LEAKS"):
        assert trainer.train().global_step == 2


@pytest.mark.parametrize("build", [plain_trainer, lambda: sft_trainer(packing=True, evaluation=text_data(8))])
def test_the_whole_step_is_covered(build):
    assert (report := probes.check_trainer(build(), strict=True)).status == 0, report


def test_a_trainer_says_what_of_its_step_is_not_covered():
    with pytest.warns(probes.CoverageWarning, match="the loss"):
        assert probes.check_trainer(plain_trainer(), quick=True).status == 0


def test_a_strict_guard_stops_on_what_is_not_covered():
    trainer = plain_trainer()
    trainer.add_callback(probes.PackingGuard(quick=True, strict=True))
    with pytest.raises(probes.PackingError, match="Not covered: .*the loss"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_an_override_that_forwards_its_arguments():
    class Forwarding(transformers.Trainer):
        def get_batch_samples(self, *args, **kwargs):
            return super().get_batch_samples(*args, **kwargs)

    assert probes.check_trainer(plain_trainer(kind=Forwarding)).status == 0


@pytest.mark.parametrize("factor, status", [(1, 0), (2, 3)])
def test_an_evaluation_with_its_own_way_to_the_loss(factor, status):
    class Own(transformers.Trainer):
        @torch.no_grad()
        def prediction_step(self, model, inputs, *_, **__):
            return model(**inputs).loss * factor, None, None

    assert probes.check_trainer(plain_trainer(kind=Own))["eval"].status == status

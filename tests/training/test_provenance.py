"""The ways in which frameworks hand examples to a collator, on a real Trainer."""

import gc
from itertools import chain

import datasets
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import probes
from fixtures.builders.models import EOS, byte_tokenizer, tiny
from fixtures.builders.trainers import plain_trainer, sentences, sft_trainer, text_data, token_data
from probes.layout.align import ExampleIndex, split_row

pytestmark = pytest.mark.usefixtures("no_repair_search")
flattening = transformers.DataCollatorWithFlattening()
EXAMPLES = [{"input_ids": ids} for ids in token_data()["input_ids"]]
THREES = [EXAMPLES[start : start + 3] for start in range(0, 24, 3)]


def train_result(trainer, **options):
    trainer.eval_dataset = None
    return probes.check_trainer(trainer, **options)["train"]


def without_positions(examples):
    return {key: value for key, value in flattening(examples).items() if key != "position_ids"}


@pytest.mark.parametrize("pack, verdict", [(flattening, "isolated"), (without_positions, "leaks")])
def test_a_collator_that_gets_lists_of_lists(pack, verdict):
    settings = {"per_device_train_batch_size": 1, "remove_unused_columns": False}
    result = train_result(plain_trainer(data=THREES, collator=lambda rows: pack(list(chain(*rows))), **settings))
    assert (result.verdict, result.measures["examples"], result.not_covered) == (verdict, 3, [])


@pytest.mark.parametrize("pack, verdict", [(flattening, "isolated"), (without_positions, "leaks")])
def test_evaluation_with_a_collator_of_its_own(pack, verdict):
    class Separate(transformers.Trainer):
        def get_eval_dataloader(self, dataset=None):
            return self.accelerator.prepare(torch.utils.data.DataLoader(dataset, 2, collate_fn=pack, num_workers=1))

    result = probes.check_trainer(plain_trainer(kind=Separate), quick=True)["eval"]
    assert (result.verdict, result.measures["examples"]) == (verdict, 2)


def padded_row(examples, pad, numbered):
    row = {key: value[0].tolist() for key, value in flattening(examples).items()}
    row["attention_mask"] = [n if numbered else 1 for n, each in enumerate(examples, 1) for _ in each["input_ids"]]
    fills = {"input_ids": pad, "labels": -100, "position_ids": 0, "attention_mask": int(not numbered)}
    return {key: row[key] + [fill] * (110 - len(row[key])) for key, fill in fills.items()}


def with_square_mask(rows):
    batch = transformers.default_data_collator(rows)
    numbers = batch["attention_mask"]
    allowed = ((numbers[:, :, None] == numbers[:, None]) & (numbers > 0)[:, None]).tril()
    return batch | {"attention_mask": torch.where(allowed, 0.0, torch.finfo(torch.float32).min)[:, None]}


@pytest.mark.parametrize("pad", ["<pad>", "</s>"])
@pytest.mark.parametrize("square, verdict", [(True, "isolated"), (False, "leaks")])
def test_padding_under_a_4d_mask_or_at_position_0_is_padding(pad, square, verdict):
    tokenizer = byte_tokenizer(pad=pad)
    rows = [padded_row(three, tokenizer.pad_token_id, square) for three in THREES]
    collator = with_square_mask if square else transformers.default_data_collator
    trainer = plain_trainer(data=rows, collator=collator, per_device_train_batch_size=1)
    trainer.processing_class = tokenizer
    result = train_result(trainer)
    assert (result.verdict, result.status) == (verdict, int(verdict == "leaks")), result
    assert result.measures["lengths"][0] in [[len(each["input_ids"]) for each in three] for three in THREES]


def on_texts(texts, *, chunks=None, cut=None):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end_of_text|>", "<|next|>"]})
    rows = [ids[:cut] for ids in tokenizer(texts)["input_ids"]]
    if chunks:
        rows = torch.tensor(list(chain(*rows))).split(chunks)
    data = datasets.Dataset.from_dict({"input_ids": rows})
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = plain_trainer(tiny(vocab_size=264), data, collator, per_device_train_batch_size=2)
    trainer.processing_class = tokenizer
    return trainer


@pytest.mark.parametrize("form", ["{}<|end_of_text|>", "{}<|next|>", "<s>{}", "{}"])
@pytest.mark.parametrize("chunks", [64, None])
@pytest.mark.sampled(2, rest="long")
def test_joined_rows_are_never_called_unpacked(form, chunks):
    texts = [form.format(text) for text in sentences()]
    trainer = on_texts(
        texts if chunks else list(map("".join, zip(texts[::2], texts[1::2], strict=True))), chunks=chunks
    )
    if chunks or form != "{}":  # Uneven rows with no mark at all look just like examples.
        assert train_result(trainer, quick=True).verdict == ("leaks" if chunks and form != "{}" else "inconclusive")
    assert train_result(trainer, quick=True, source=texts if "next" in form else sentences()).verdict == "leaks"


@pytest.mark.parametrize("form, cut", [("{}<|end_of_text|>", None), ("<s><s>{}", None), ("{}", None), ("<s>{}", 9)])
def test_single_examples_are(form, cut):
    result = train_result(on_texts([form.format(text) for text in sentences()], cut=cut), quick=True)
    assert result.status == 0 and "not-packed" in result.codes, result


@pytest.mark.parametrize("source", [sentences(seed=5), [], [{"words": "none"}]])
def test_a_source_that_is_not_used_is_never_passed_over(source):
    result = train_result(on_texts(sentences()), quick=True, source=source)
    assert result.verdict == "inconclusive" and "source-unusable" in result.codes


def test_a_source_for_a_phase_that_is_absent():
    assert "source-unusable" in train_result(plain_trainer(), quick=True, source={"eval": EXAMPLES}).codes


def test_a_source_is_used_where_the_collator_tokenizes():
    def collate(rows):
        return dict(byte_tokenizer()([rows[0]["first"] + rows[0]["second"]], return_tensors="pt"))

    data = [{"first": a, "second": b} for a, b in zip(sentences()[::2], sentences()[1::2], strict=True)]
    trainer = plain_trainer(
        data=data,
        collator=lambda rows: (batch := collate(rows)) | {"labels": batch["input_ids"]},
        per_device_train_batch_size=1,
        remove_unused_columns=False,
    )
    assert train_result(trainer, quick=True, source=sentences()).verdict == "leaks"


def test_a_dataset_that_is_merely_not_freed_yet_does_not_count():
    gc.disable()
    try:
        cycle = [text_data(seed=78)]
        cycle.append(cycle)
        trainer = sft_trainer(data=cycle[0], packing=True, packing_strategy="wrapped")
        del cycle
        assert train_result(trainer, quick=True).measures["boundaries"] == ["the EOS tokens"]
    finally:
        gc.enable()


@given(st.lists(st.lists(st.integers(20, 25), min_size=1, max_size=6), min_size=1, max_size=6), st.booleans())
def test_a_row_is_split_whatever_marks_the_packer_adds(examples, opens):
    examples = [[30 + number, *ids] for number, ids in enumerate(examples)]
    marked = [[0] * opens + ids + [EOS] for ids in examples]
    index = ExampleIndex(examples)
    assert split_row(index, list(chain(*marked)), closers={EOS}, openers={0}).lengths == list(map(len, marked))
    assert split_row(index, [*chain(*marked), 99], closers={EOS}, openers={0}) is None


def test_the_guard_does_not_log_before_the_other_callbacks_have_begun():
    class Progress(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.lines = []

        def on_log(self, *_, logs, **__):
            self.lines.append(logs)

    trainer = plain_trainer()
    trainer.add_callback(probes.PackingGuard(quick=True))
    trainer.add_callback(progress := Progress())
    trainer.train()
    assert progress.lines[0]["probes/train_isolated"] == 1


def test_a_guard_that_only_warns_survives_a_check_that_cannot_start():
    trainer = plain_trainer()
    trainer.add_callback(probes.PackingGuard(warn=True, source="data.jsonl"))
    with pytest.warns(UserWarning, match="INCONCLUSIVE"):
        assert trainer.train().global_step == 2


DOCUMENTS = [each["input_ids"] for each in EXAMPLES]
STREAM = list(chain(*DOCUMENTS))
CHUNKS = [STREAM[start : start + 40] for start in range(0, len(STREAM) - 39, 40)]
AS_GIVEN = {"remove_unused_columns": False, "per_device_train_batch_size": 2}


def padded_batch(rows):
    batch = byte_tokenizer().pad({"input_ids": rows}, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["input_ids"] == 1, -100)}


@pytest.mark.parametrize(
    "data, rows",
    [
        (list(map(torch.tensor, CHUNKS)), lambda given: [row.tolist() for row in given]),
        ([[5 if token == EOS else token for token in chunk] for chunk in CHUNKS], list),
        ([{"tokens": chunk} for chunk in CHUNKS], lambda given: [row["tokens"] for row in given]),
        ([f"{text}</s>more</s>" for text in sentences()], lambda given: byte_tokenizer()(given)["input_ids"]),
        ([{"input_ids": [*ids, 1, 1, *DOCUMENTS[0]]} for ids in DOCUMENTS], lambda g: [r["input_ids"] for r in g]),
    ],
)
def test_joined_rows_are_not_called_unpacked_in_any_form(data, rows):
    result = train_result(plain_trainer(data=data, collator=lambda given: padded_batch(rows(given)), **AS_GIVEN))
    assert result.status and "not-packed" not in result.codes, result


def test_single_texts_that_the_collator_tokenizes_are():
    def collate(given):
        return padded_batch(byte_tokenizer()([f"{text}</s>" for text in given])["input_ids"])

    result = train_result(plain_trainer(data=sentences(), collator=collate, **AS_GIVEN))
    assert result and "not-packed" in result.codes, result


@pytest.mark.parametrize("pack, verdict", [(flattening, "isolated"), (without_positions, "leaks")])
def test_an_eos_that_opens_each_example(pack, verdict):
    def collate(given):
        return pack([{"input_ids": [EOS, *each["input_ids"]]} for each in given])

    bodies = [{"input_ids": ids[:-1]} for ids in DOCUMENTS]
    assert train_result(plain_trainer(data=bodies, collator=collate)).verdict == verdict


def test_padding_that_counts_its_own_positions():
    def row(examples):
        made = {key: value[0].tolist() for key, value in flattening(examples).items()}
        extra = 110 - len(made["input_ids"])
        fills = {"input_ids": [1] * extra, "labels": [-100] * extra, "position_ids": list(range(extra))}
        return {key: made[key] + fill for key, fill in fills.items()}

    trainer = plain_trainer(data=list(map(row, THREES)), collator=transformers.default_data_collator, **AS_GIVEN)
    result = train_result(trainer, source=DOCUMENTS)
    assert (result.status, result.measures["examples"]) == (0, 6), result


@pytest.mark.parametrize("positions, lengths", [([0, 1, 2, 2, 2, 3, 4], [7]), ([0, 1, 2, 0, 0, 1, 2], [3, 1, 3])])
def test_a_position_that_only_repeats_starts_no_example(positions, lengths):
    ids = list(range(30, 37))
    labels = [token if position else -100 for token, position in zip(ids, positions, strict=True)]
    rows = [{"input_ids": ids, "position_ids": positions, "labels": labels}]
    result = train_result(plain_trainer(data=rows, collator=transformers.default_data_collator), quick=True)
    assert result.measures["lengths"] == [lengths], result


def test_a_row_padded_on_the_left_with_positions_is_one_example():
    def row(ids):
        padding = [1] * (40 - len(ids))
        return {
            "input_ids": padding + ids,
            "attention_mask": [0] * len(padding) + [1] * len(ids),
            "position_ids": padding + list(range(len(ids))),
            "labels": [-100] * (len(padding) + 1) + ids[1:],
        }

    rows = [row(ids) for ids in DOCUMENTS if len(ids) < 40]
    result = train_result(plain_trainer(data=rows, collator=transformers.default_data_collator), quick=True)
    assert result.status == 0 and "not-packed" in result.codes, result

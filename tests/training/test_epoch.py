"""The audit of a whole epoch: faults in a few batches, kinds of batch, sampling, and the data that never arrives."""

import random
import warnings

import datasets
import pytest
import torch
import transformers
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

import probes
from fixtures.builders.models import EOS, byte_tokenizer, tiny
from fixtures.builders.trainers import plain_trainer, sentences, sft_trainer, text_data, token_data
from fixtures.faults.epochs import FAULTS, Collator, examples, own_trainer, packed_rows
from probes.report.comparison import compare_records

pytestmark = pytest.mark.usefixtures("no_repair_search")
DATA = examples()
ROWS = packed_rows(DATA)


def checked(trainer, source=DATA, **options):
    return probes.check_trainer(trainer, source=source, **options)["train"]


def errors(result):
    return {finding.code for finding in result.findings if finding.severity == "error"}


@pytest.mark.parametrize("marks", ["positions", "mask", "offsets"])
@pytest.mark.sampled(2, rest="long")
def test_a_sound_epoch_says_how_far_its_verdict_reaches(marks):
    result = checked(own_trainer(ROWS, Collator(marks)), strict=True)
    batches = result.measures["batches"]
    assert result.status == 0 and not result.not_covered, result
    assert batches["audited"] == batches["total"] == len(ROWS) and 1 <= batches["probed"] <= 3
    assert f"all {len(ROWS)} batches audited, {batches['probed']} probed" in repr(result).splitlines()[1]
    assert (result.measures["lost"], result.measures["repeated"]) == (0, 0)


@pytest.mark.sampled(5, rest="long")
def test_each_fault_in_one_batch_is_found(fault):
    marks, spoil = FAULTS[fault]
    victim = random.Random(fault).choice(ROWS[:-1])
    result = checked(own_trainer(ROWS, Collator(marks, spoil, victim)))
    assert result.status == 1, result
    assert result.measures["lengths"] == [victim["seq_lengths"]]
    assert f"1 of the {len(ROWS)} batches audited, like this one" in repr(result)


@pytest.fixture(params=FAULTS)
def fault(request):
    return request.param


def finds_a_random_fault(name, seed, by_call):
    data = examples(seed % 200 + 8, seed)
    rows = packed_rows(data)
    rows = [row for row in rows if len(row["seq_lengths"]) > 1]
    number = seed % len(rows)
    marks, spoil = FAULTS[name]
    trainer = own_trainer(rows, Collator(marks, spoil, number if by_call else rows[number]), seed=seed)
    result = checked(trainer, data[: sum(len(row["seq_lengths"]) for row in rows)])
    assert result.status == 1 and "examples-lost" not in result.codes, result


def test_a_label_that_the_collator_changes_only_once():
    finds_a_random_fault("a label changed", 1, by_call=True)


RANDOM_FAULTS = (st.sampled_from(list(FAULTS)), st.integers(0, 10_000), st.booleans())


@settings(max_examples=6)
@given(*RANDOM_FAULTS)
def test_a_fault_in_a_random_batch_is_always_found(name, seed, by_call):
    finds_a_random_fault(name, seed, by_call)


@pytest.mark.long
@settings(max_examples=150)
@given(*RANDOM_FAULTS)
def test_many_faults_in_random_batches(name, seed, by_call):
    finds_a_random_fault(name, seed, by_call)


def test_a_harmless_doubt_is_cleared_by_a_probe():
    """Under a block mask, rotary positions may run on."""
    _, run_on = FAULTS["positions run on"]

    def all_run_on(batch, start):
        run_on(batch, 0)

    result = checked(own_trainer(ROWS, Collator("mask", all_run_on, ROWS[3])))
    assert result.status == 0 and "positions-disagree" in result.codes, result


@pytest.mark.parametrize("longest, verdict", [(9, "isolated"), (30, "differs")])
def test_one_example_past_a_window_is_found(longest, verdict):
    long = {"input_ids": [*range(30, 30 + longest), EOS], "labels": [-100, *range(31, 30 + longest), EOS]}
    data = [*examples(300), long]
    model = tiny("mistral", sliding_window=16, num_hidden_layers=1)
    result = checked(own_trainer(packed_rows(data), Collator("mask"), model), data, strict=True)
    assert result.verdict == verdict and ("mask-erases-window" in result.codes) == (verdict == "differs"), result


def test_where_few_rows_are_packed_one_is_found():
    rows = [row for example in examples(90, seed=1) for row in packed_rows([example])] + ROWS[:1]
    data = examples(90, seed=1) + DATA[: len(ROWS[0]["seq_lengths"])]

    def unmarked(features):
        return {key: torch.tensor([features[0][key]]) for key in ("input_ids", "labels")}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return None

    result = checked(own_trainer(rows, unmarked, kind=InOrder), data)
    assert result.verdict == "leaks" and "This is batch 91 of the epoch" in repr(result)


@pytest.fixture
def no_time(monkeypatch):
    monkeypatch.setattr("probes.training.audit.SECONDS", 1e-9)
    monkeypatch.setattr("probes.training.audit._COUNTING_TIME", 1e12)


def test_a_large_epoch_is_sampled_and_says_so(no_time):
    data = examples(900)
    rows = packed_rows(data)
    with pytest.warns(probes.CoverageWarning, match="the batches that were not audited"):
        sampled = checked(own_trainer(rows), data)
    assert sampled.measures["batches"]["audited"] < 75 < sampled.measures["batches"]["total"] == len(rows)
    whole = checked(own_trainer(rows), data, audit_all=True)
    assert whole.measures["batches"]["audited"] == len(rows) and not whole.not_covered


def test_a_sample_holds_the_last_batch_and_still_counts_the_data(no_time):
    data = examples(900)
    rows = packed_rows(data)
    last = list(own_trainer(rows, lambda features: features).get_train_dataloader())[-1][0]
    assert checked(own_trainer(rows, Collator(*FAULTS["positions run on"], last)), data).verdict == "leaks"
    result = checked(own_trainer(rows[:-3] + rows[:3]), data)
    assert errors(result) == {"examples-lost", "examples-repeated"}


def test_an_endless_stream_is_read_as_far_as_the_run_goes():
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield from ROWS

    def without_switches(features):
        return {key: value for key, value in Collator()(features).items() if key != "use_cache"}

    result = checked(own_trainer(Endless(), without_switches, max_steps=1100))
    assert result.measures["batches"] | {"probed": 0} == {"audited": 1100, "probed": 0, "total": None}
    assert result.status == 0 and not result.not_covered, result


@pytest.mark.parametrize(
    "rows, lost, repeated", [(ROWS[1:], 1, 0), (ROWS + ROWS[:1], 0, 1), (ROWS[:1] + ROWS[:-1], 0, 1)]
)
def test_rows_that_are_lost_or_repeated(rows, lost, repeated):
    trained = [tuple(row["input_ids"]) for row in rows]
    truly_lost = sum(len(row["seq_lengths"]) for row in ROWS if tuple(row["input_ids"]) not in trained)
    result = checked(own_trainer(rows), quick=True)
    assert result.verdict == "isolated" and result.status == 1
    assert (result.measures["lost"], result.measures["repeated"]) == (
        truly_lost,
        repeated * len(ROWS[0]["seq_lengths"]),
    )


def test_a_sampler_that_loses_rows_is_seen_without_a_source():
    class Skipping(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return range(0, len(ROWS), 2)

    result = checked(own_trainer(ROWS, kind=Skipping), None, quick=True)
    assert errors(result) == {"examples-lost"} and result.measures["lost"] == len(ROWS) // 2


def test_a_packer_of_trls_that_loses_examples(monkeypatch):
    pack = trl.trainer.sft_trainer.pack_dataset
    monkeypatch.setattr(
        "trl.trainer.sft_trainer.pack_dataset", lambda data, *rest: pack(data.take(min(15, len(data))), *rest)
    )
    data = text_data()
    result = checked(sft_trainer(data=data, packing=True), None, quick=True)
    assert errors(result) == {"examples-lost"} and "9 of 24 examples are in no batch" in repr(result)


def explained_by_drop_last():
    return own_trainer(ROWS, per_device_train_batch_size=len(ROWS) // 2 + 1, dataloader_drop_last=True), DATA


def explained_by_length():
    return own_trainer(ROWS), [*DATA, {"input_ids": list(range(20, 90)), "labels": list(range(20, 90))}]


def explained_by_having_no_label():
    return own_trainer(ROWS), [*DATA, {"input_ids": [21, 22, 23], "labels": [-100] * 3}]


def explained_by_the_evaluation_set():
    trainer = plain_trainer(tiny(num_hidden_layers=1))
    return trainer, [*token_data(), *trainer.eval_dataset]


def explained_by_a_random_sampler():
    class Random(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.RandomSampler(ROWS, replacement=True)

    return own_trainer(ROWS, kind=Random), DATA


@pytest.mark.parametrize(
    "build",
    [
        explained_by_drop_last,
        explained_by_length,
        explained_by_having_no_label,
        explained_by_the_evaluation_set,
        explained_by_a_random_sampler,
    ],
)
def test_a_loss_that_the_settings_explain_is_counted_and_no_error(build):
    result = checked(*build(), quick=True)
    assert result.status == 0 and result.measures["lost"] > 0 and "examples-lost" in result.codes, result


def test_a_source_of_which_trl_was_given_a_part():
    part = text_data().select(range(12))
    result = checked(sft_trainer(data=part, packing=True), text_data(), quick=True)
    assert result.status == 0 and result.measures["lost"] == 0


def test_packing_that_packs_little_is_a_warning_that_compare_sees():
    data = datasets.Dataset.from_dict({"text": [f"{text:.<40}" for text in sentences(30)] + ["a", "b"]})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        old, new = (
            probes.check_trainer(sft_trainer(data=data, packing=True, max_length=n), quick=True) for n in (96, 64)
        )
    assert "packs-little" not in old["train"].codes and "packs-little" in new["train"].codes and new.status == 0
    lines, status = compare_records(old.to_dict(), new.to_dict())
    assert status == 1 and any("packs-little" in line for line in lines)


def test_drop_last_does_not_excuse_the_packer():
    result = checked(own_trainer(ROWS[:-1], per_device_train_batch_size=4, dataloader_drop_last=True), quick=True)
    assert errors(result) == {"examples-lost"} and result.measures["lost"] == len(ROWS[-1]["seq_lengths"])


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_stream_that_every_worker_repeats(is_sharded):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(DATA[torch.utils.data.get_worker_info().id :: 2] if is_sharded else DATA)

    collator = transformers.DataCollatorWithFlattening()
    result = checked(
        own_trainer(Stream(), collator, per_device_train_batch_size=4, dataloader_num_workers=2), quick=True
    )
    assert (result.status, result.measures["repeated"]) == ((0, 0) if is_sharded else (1, len(DATA))), result


def with_positions(rows):
    return [
        {"input_ids": list(row["input_ids"]), "labels": list(row["labels"])}
        | {"position_ids": [place for length in row["seq_lengths"] for place in range(length)]}
        for row in rows
    ]


def joins_in_place(rows):
    for row in rows[1:]:
        for key in row:
            rows[0][key] += row[key]
    return {key: torch.tensor([values]) for key, values in rows[0].items()}


def test_a_collator_that_changes_its_rows_leaves_the_dataset_alone():
    rows = with_positions(ROWS)
    assert checked(own_trainer(rows, joins_in_place, per_device_train_batch_size=2), quick=True).status == 0
    assert rows == with_positions(ROWS)


def test_a_row_that_ends_in_one_token_of_the_next_example():
    stub = {"input_ids": [77], "labels": [-100]}
    rows = with_positions([packed_rows([*DATA[start : start + 2], stub])[0] for start in range(0, 12, 2)])
    trainer = own_trainer(rows, joins_in_place, per_device_train_batch_size=2)
    assert checked(trainer, None).status == 0
    whole = [{"input_ids": [77, number, EOS], "labels": [-100, number, EOS]} for number in range(30, 36)]
    result = checked(trainer, [*DATA[:12], *whole])
    assert (result.status, result.measures["truncated"], result.measures["lost"]) == (0, 6, 0), result


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("pad", ["<pad>", "</s>"])
@pytest.mark.sampled(3)
def test_packed_rows_that_are_padded_on_the_left(pad, has_mask):
    tokenizer = byte_tokenizer(pad=pad)

    def pads_left(rows):
        fills = {"input_ids": tokenizer.pad_token_id, "labels": -100, "position_ids": 0}
        batch = {
            key: torch.tensor([[fill] * (40 - len(row[key])) + row[key] for row in rows]) for key, fill in fills.items()
        }
        numbers = (batch["position_ids"] == 0).cumsum(1)
        return batch | (
            {"attention_mask": (numbers[:, :, None] == numbers[:, None]).tril()[:, None]} if has_mask else {}
        )

    trainer = own_trainer(with_positions(ROWS), pads_left, per_device_train_batch_size=2)
    trainer.processing_class = tokenizer
    result = checked(trainer)
    assert (result.status, result.measures["lost"]) == (0, 0), result


def test_a_collator_that_holds_an_example_over():
    class HoldsOver:
        held = None

        def __call__(self, rows):
            rows = [self.held, *rows] if self.held else rows
            self.held = None if self.held else rows.pop()
            return transformers.DataCollatorWithFlattening()(rows)

    result = checked(own_trainer(DATA, HoldsOver(), per_device_train_batch_size=4))
    assert (result.status, result.measures["lost"]) == (0, 0), result

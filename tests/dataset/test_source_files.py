"""A file as the trainer check's source: it gives neither a wrong `isolated` nor a false alarm."""

import json

import datasets
import pandas
import pytest
import transformers

import probes
from fixtures.builders.models import byte_tokenizer
from fixtures.builders.trainers import chat_data, plain_trainer, sentences, sft_trainer, token_data
from probes import InputError, cli
from probes.dataset.source import Source
from probes.dataset.trainer_rows import trainer_rows
from probes.training.provenance.packed_sources import unpacked

FLATTENING = transformers.DataCollatorWithFlattening()
EXAMPLES = [{"input_ids": ids} for ids in token_data(6)["input_ids"]]


def checked(trainer, path):
    trainer.eval_dataset = None
    return probes.check_trainer(trainer, source=trainer_rows(Source(str(path))), quick=True)["train"]


def joined(examples):
    return {key: value[0].tolist() for key, value in FLATTENING(examples).items()}


def on_rows(rows):
    return plain_trainer(data=rows, collator=transformers.default_data_collator, per_device_train_batch_size=1)


@pytest.mark.parametrize("columns, verdict", [(["input_ids", "labels"], "leaks"), (None, "isolated")])
def test_a_packed_source_is_taken_apart(tmp_path, columns, verdict):
    rows, lengths = [joined(EXAMPLES)], [len(each["input_ids"]) for each in EXAMPLES]
    pandas.DataFrame([{"input_ids": rows[0]["input_ids"], "seq_lengths": lengths}]).to_csv(tmp_path / "a.csv")
    result = checked(on_rows([{key: rows[0][key] for key in columns or rows[0]}]), tmp_path / "a.csv")
    assert (result.verdict, result.status, result.measures["lengths"]) == (verdict, int(bool(columns)), [lengths])


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
def test_only_rows_that_hold_several_examples_are_taken_apart(form):
    padded = form([{"input_ids": [5, 6, 1, 1], "position_ids": [0, 1, 0, 0], "attention_mask": [1] * 4}])
    assert unpacked(padded, 1) is padded
    packed = {
        "input_ids": [5, 6, 2, 7, 8, 1, 1],
        "labels": [0, 1, 2, 3, 4, 5, 6],
        "position_ids": [0, 1, 0, 0, 1, 0, 1],
    }
    assert [row["labels"] for row in unpacked(form([packed]), 1)] == [[0, 1], [2], [3, 4]]
    with pytest.raises(ValueError, match="which example each image"):
        unpacked(form([packed | {"pixel_values": [[0.5]]}]), 1)


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("is_trained", [True, False])
def test_a_blank_row_that_the_trainer_may_have_kept(tmp_path, name, is_trained):
    texts = [*sentences(2), "", *sentences(2, seed=1)]
    (tmp_path / name).write_text(
        "\n".join(texts) if name == "a.txt" else pandas.DataFrame({"text": texts}).to_csv(index=False)
    )
    examples = [byte_tokenizer()(f"{text}</s>") for text in texts if text or is_trained]
    result = checked(on_rows([joined(examples)]), tmp_path / name)
    assert result.status == 0 and result.measures["examples"] == len(examples), result
    assert "source-unusable" not in result.codes


@pytest.mark.parametrize("source", [["a", "", "b"], [[68], [], [69]]])
def test_a_blank_row_hides_no_leak(source):
    result = probes.check_trainer(on_rows([{"input_ids": [68, 2, 2, 69, 2]}]), source={"train": source}, quick=True)
    assert result["train"].verdict == "leaks"


@pytest.mark.parametrize("positions, verdict", [([0, 1, 0, 1], "isolated"), ([0, 0, 0, 0], "differs")])
def test_an_eos_that_is_parted_from_its_example_is_no_blank_one(positions, verdict):
    rows = [{"input_ids": [68, 2, 69, 2], "position_ids": positions, "labels": [-100, 2, -100, 2]}]
    report = probes.check_trainer(on_rows(rows), source={"train": ["a", "", "b"]}, quick=True)
    assert report["train"].verdict == verdict


def test_an_empty_text_under_trls_packing_with_eos_for_padding():
    data = datasets.Dataset.from_dict({"text": [*sentences(2), ""]})
    trainer = sft_trainer(data=data, tokenizer=byte_tokenizer(pad="</s>"), packing=True)
    result = probes.check_trainer(trainer)["train"]
    assert (result.status, result.measures["lengths"][0][-1]) == (0, 1), result


def test_blank_text_in_an_unpacked_run():
    texts = [*sentences(2), "", " \n"]
    tokenizer = byte_tokenizer()
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = plain_trainer(data=list(map(tokenizer, texts)), collator=collator, per_device_train_batch_size=4)
    result = probes.check_trainer(trainer, source={"train": texts}, quick=True)["train"]
    assert result.status == 0 and "source-unusable" not in result.codes, result


@pytest.mark.parametrize(
    "marks",
    [
        {"position_ids": [[0, 1, 2, 0, 1]]},
        {"position_ids": [[0, 1, 1, 0, 1], [0, 1, 2, 0, 1], [0, 1, 1, 0, 1]]},
        {"cu_seqlens": [0, 3, 5]},
        {"seq_lengths": [5], "position_ids": [0, 1, 2, 0, 1]},
    ],
)
def test_each_mark_of_a_packed_source(marks):
    rows = datasets.Dataset.from_list([{"input_ids": [5, 6, 7, 8, 8], **marks}])
    made = datasets.Dataset.from_dict({"n": [0]}).with_transform(lambda _: rows[:])
    for source in (rows, rows.with_format("torch", columns=["input_ids"]), made, list(rows)):
        assert [row["input_ids"] for row in unpacked(source, 1)] == [[5, 6, 7], [8, 8]]


def test_a_trainer_finds_the_columns_as_the_file_spells_them(tmp_path):
    (tmp_path / "a.csv").write_text("Question,Answer\nQ,A\n")
    assert trainer_rows(Source(str(tmp_path / "a.csv"))) == [
        {"question": "Q", "answer": "A", "Question": "Q", "Answer": "A"}
    ]


def test_trl_prepares_the_chats_of_a_table(tmp_path):
    chats = chat_data(6)
    chats.to_csv(tmp_path / "a.csv")
    trainer = sft_trainer(data=chats, tokenizer=byte_tokenizer(chat=True), packing=True, packing_strategy="wrapped")
    result = checked(trainer, tmp_path / "a.csv")
    assert result.verdict == "leaks" and "source-unusable" not in result.codes, result


def test_rows_are_left_as_the_trainer_got_them(tmp_path):
    rows = [{"text": ""}, {"mine": "[1]", "input": None}, {"conversations": [{"from": "human", "value": "Q"}]}]
    (tmp_path / "a.json").write_text(json.dumps([*rows, {"text": None, "id": 4}]))
    source = Source(str(tmp_path / "a.json"))
    assert trainer_rows(source) == [*rows, {}]
    assert [source.account.record()[key] for key in ("rows_kept", "rows_skipped", "whole")] == [3, 1, True]
    (tmp_path / "a.json").write_text(json.dumps([{"messages": [{"role": "user", "content": "a" * 10**7}]}]))
    with pytest.raises(InputError, match="item 1: .*past the limit"):
        trainer_rows(source)


def test_each_phase_takes_its_own_split(tmp_path):
    for name in ("train", "test"):
        (tmp_path / f"{name}.txt").write_text(name)
    parser = cli.new_parser("trainer", None)
    cli.add_training_command(parser)

    def texts(*flags):
        sources = cli.source_files(parser.parse_args([*map(str, flags), "train.py"]))
        return [trainer_rows(Source(**arguments))[0]["text"] for arguments in sources.values()]

    assert texts("--source", tmp_path, "--eval-source", tmp_path) == ["train", "test"]
    assert texts("--source", tmp_path / "*.txt", "--split", "test") == ["test"]
    for flags in (["--eval-source", tmp_path, "--eval-split", "dev"], ["--eval-split", "test"]):
        with pytest.raises(InputError, match="--eval-split"):
            texts(*flags)


@pytest.mark.parametrize("blanks", [[], [[]]])
@pytest.mark.parametrize("positions, status", [([0, 1, 2, 0, 1, 2], 0), ([0, 0, 1, 0, 0, 1], 1)])
def test_a_bos_that_is_parted_from_its_example_is_no_blank_one(positions, status, blanks):
    labels = [token if place else -100 for token, place in zip([0, 68, 2, 0, 69, 2], positions, strict=True)]
    rows = [{"input_ids": [0, 68, 2, 0, 69, 2], "position_ids": positions, "labels": labels}]
    source = {"train": [[0, 68, 2], *blanks, [0, 69, 2]]}
    result = probes.check_trainer(on_rows(rows), source=source, quick=True)["train"]
    assert (result.status, result.measures["lengths"]) == (status, [[3, 3]]), result


def test_a_source_with_no_blank_row_keeps_an_examples_second_eos():
    rows = [{"input_ids": [68, 2, 2, 69, 2], "position_ids": [0, 1, 0, 0, 1], "labels": [-100, 2, -100, -100, 2]}]
    result = probes.check_trainer(on_rows(rows), source={"train": [[68, 2, 2], [69, 2]]}, quick=True)["train"]
    assert (result.verdict, result.measures["lengths"]) == ("differs", [[3, 2]]), result

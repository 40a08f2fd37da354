"""Files, folders and splits: the same rows come out however they were saved, and the account says what was read."""

import json
import re

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures.builders.models import byte_tokenizer
from probes import InputError
from probes.dataset.formats.cells import parse_cell
from probes.dataset.load import json_files
from probes.dataset.source import Source, read_examples

CHAT = byte_tokenizer(chat=True)
PAIRS = [('Say "hi", it\'s é', "hi\nhi \\n"), ("NA", "007"), ("[1, 2]", "nan")]
TEXTS = [f"<user>{question}</s><assistant>{answer}</s>" for question, answer in PAIRS]
TURNS = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS]
FRAMES = {
    "strings": pandas.DataFrame(PAIRS, columns=["query", "response"]),
    "messages": pandas.DataFrame({"messages": TURNS}),
    "prompts": pandas.DataFrame({"prompt": [t[:1] for t in TURNS], "completion": [t[1:] for t in TURNS]}),
    "ids": pandas.DataFrame({"input_ids": CHAT(TEXTS)["input_ids"]}),
}


def read(path, **options):
    source = Source(str(path), **options)
    return [CHAT.decode(example.ids) for example in read_examples(source, CHAT)], source.account.record()


def write(folder, files):
    """Each file gets one row, which holds its own name."""
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = {"csv": f"text\n{name}\n", "txt": name}.get(name.rpartition(".")[2], json.dumps({"text": name}) + "\n")
        (folder / name).write_text(text)


def names(path, **options):
    texts, account = read(path, **options)
    return [text.removesuffix("</s>") for text in texts], account


@pytest.mark.parametrize("kind", FRAMES)
def test_whatever_pandas_writes(tmp_path, kind):
    frame = FRAMES[kind].set_axis([7, 3, 11])
    frame.to_json(tmp_path / "default.json")
    frame.to_json(tmp_path / "lines.json", orient="records", lines=True)
    for orient in ("records", "index", "columns", "split", "table"):
        frame.to_json(tmp_path / f"{orient}.json", orient=orient, indent=1)
    frame.set_axis(["a", "b", "c"]).to_json(tmp_path / "named-index.jsonl", orient="index")
    (tmp_path / "lists.json").write_text(json.dumps(frame.to_dict("list")))
    frame.to_csv(tmp_path / "default.csv")
    frame.to_csv(tmp_path / "tabs.tsv", sep="\t", index=False)
    frame.to_feather(tmp_path / "a.feather")
    frame.to_parquet(tmp_path / "a.parquet")
    pandas.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "numpy-arrays.csv")
    for path in tmp_path.iterdir():
        assert read(path)[0] == TEXTS, path.name


@pytest.mark.parametrize("kind", FRAMES)
def test_whatever_datasets_writes(tmp_path, kind):
    rows = datasets.Dataset.from_pandas(FRAMES[kind])
    rows.to_json(tmp_path / "a.json")
    rows.to_csv(tmp_path / "a.csv")
    rows.save_to_disk(tmp_path / "saved", num_shards=2)
    for name in ("a.json", "a.csv", "saved", "saved/*.arrow"):
        assert read(tmp_path / name)[0] == TEXTS, name


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zip", "zst", "lz4"])
def test_compressed_files(tmp_path, ending):
    for name, text in (("a.jsonl", FRAMES["strings"].to_json(orient="records", lines=True)), ("a.csv", None)):
        path, text = tmp_path / f"{name}.{ending}", text or FRAMES["strings"].to_csv()
        if ending in ("zst", "lz4"):
            with pyarrow.output_stream(str(path), compression="detect") as file:
                file.write(text.encode())
        elif name == "a.csv":
            FRAMES["strings"].to_csv(path)
        else:
            FRAMES["strings"].to_json(path, orient="records", lines=True)
        assert read(path)[0] == TEXTS
        path.write_bytes(path.read_bytes()[:-25])
        with pytest.raises(InputError, match="Cannot read"):
            read(path)


@pytest.mark.parametrize("block", [1, 7, 1 << 20])
def test_a_json_list_is_read_in_blocks_of_any_size(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_files, "_BLOCK", block)
    (tmp_path / "a.json").write_text(" \n" + json.dumps([{"messages": turns} for turns in TURNS], indent=2) + "\n\n")
    assert read(tmp_path / "a.json")[0] == TEXTS


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-200, 10**6) | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=10,
)


@given(st.lists(VALUES, max_size=4), st.lists(st.integers(-100, 200_000), max_size=60))
def test_lists_as_python_and_numpy_print_them(values, numbers):
    assert parse_cell(repr(values)) == values
    array = np.array(numbers, dtype=np.int32)
    assert (
        parse_cell(str(array)) == parse_cell(repr(list(array))) == parse_cell(repr([{"a": array}]))[0]["a"] == numbers
    )


@pytest.mark.parametrize(
    "text, value",
    [
        ("['a' 'b 1 2'\n 'np.int64(3)']", ["a", "b 1 2", "np.int64(3)"]),
        ("[[   1 -100]\n [   3    4]]", [[1, -100], [3, 4]]),
        ("[1. 2. nan]", [1, 2, None]),
        ("[ True False]", [True, False]),
        ("[np.True_, np.str_('a'), np.float32(0.5)]", [True, "a", 0.5]),
        ("[array(['q', 'a'], dtype=object)\n list(['r', 'b'])]", [["q", "a"], ["r", "b"]]),
        ("tensor([5, 6], device='cuda:0')", [5, 6]),
        ("[('q', '...')]", [["q", "..."]]),
    ],
)
def test_other_lists_in_a_cell(text, value):
    assert parse_cell(text) == value


@pytest.mark.parametrize(
    "text",
    ["[1, 2", "['a]", "[len('a')]", "[1 + 2]", "{[1]: 2}", "[" * 5000, "['a\0']"],
    ids=lambda text: ascii(text[:12]),
)
def test_a_cell_that_spells_no_list_is_refused(text):
    with pytest.raises(InputError, match="no whole list"):
        parse_cell(text)


def test_the_values_of_a_json_table_are_not_converted(tmp_path):
    columns = {"question": ["2020-01-01", "007"], "answer": [2**70, 1.5]}
    by_index = {name: dict(zip(["9", "10"], values, strict=True)) for name, values in columns.items()}
    split = {"columns": list(columns), "data": list(zip(*columns.values(), strict=True))}
    records = [dict(zip(columns, row, strict=True)) | {"score": float("nan")} for row in split["data"]]
    for content in (columns, by_index, split, records):
        (tmp_path / "a.json").write_text(json.dumps(content))
        rows = [(row["question"], row["answer"]) for _, row in Source(str(tmp_path / "a.json")).rows()]
        assert rows == [("2020-01-01", 2**70), ("007", 1.5)]


@pytest.mark.parametrize(
    "name, text, place",
    [
        ("a.jsonl", '{"text": "a"}\n{"text": " ", "id": 2}\n\n{}\nnull\n{"text": NaN}\n{"text": "b"}\n', "line 2"),
        ("a.csv", 'id,text\n1,a\n2,\n\n,\n3," "\n,,\n4,b\n', "row 3"),
        ("a.txt", "a\r\n\r\n \r\n\r\n\r\n\r\nb", "line 2"),
        (
            "a.json",
            json.dumps([{"text": "a"}, *[{"messages": []}, {"input_ids": []}] * 2, None, {"text": "b"}]),
            "item 2",
        ),
    ],
)
def test_blank_rows_are_skipped_and_counted(tmp_path, name, text, place):
    (tmp_path / name).write_bytes(text.encode())
    texts, account = names(tmp_path / name)
    assert (texts, account["rows_kept"], account["whole"]) == (["a", "b"], 2, True)
    assert account["skipped"] == [{"reason": "blank", "rows": 5, "first": f"{tmp_path / name}, {place}"}]


def test_bad_rows_are_skipped_only_if_asked(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nq,a\nq,\nq,b\n")
    with pytest.raises(InputError, match="row 3: 'answer' is missing. --skip-bad-rows"):
        read(tmp_path / "a.csv")
    texts, account = read(tmp_path / "a.csv", skip_bad_rows=True)
    assert (len(texts), account["rows_skipped"]) == (2, 1)
    with pytest.raises(InputError, match="No row can be used.*--text-column"):
        read(tmp_path / "a.csv", skip_bad_rows=True, text_column="body")


@pytest.mark.parametrize(
    "files, split, wanted",
    [
        (["a.jsonl", "b.csv", "test.jsonl"], None, ["a.jsonl", "b.csv"]),
        (["a.jsonl", "code_eval.jsonl"], None, ["a.jsonl"]),
        (["a.jsonl", "code_eval.jsonl"], "eval", ["code_eval.jsonl"]),
        (["contest.jsonl", "latest.jsonl", "notes.txt"], None, ["contest.jsonl", "latest.jsonl"]),
        (["extra.jsonl", "train-1.jsonl", "train-2.jsonl"], None, ["train-1.jsonl", "train-2.jsonl"]),
        (["dev/a.jsonl", "train/a.jsonl"], "validation", ["dev/a.jsonl"]),
        (["hard.jsonl", "soft.jsonl"], "hard", ["hard.jsonl"]),
        (["a-00000-of-00001.json", "b-00000-of-00001.json"], None, ["a-00000-of-00001.json", "b-00000-of-00001.json"]),
        (["test.jsonl"], None, ["test.jsonl"]),
        (
            ["train_gen-00000-of-00001.json", "train_sft-00000-of-00001.json"],
            "train_sft",
            ["train_sft-00000-of-00001.json"],
        ),
    ],
)
def test_a_folder_is_read_or_named_file_by_file(tmp_path, files, split, wanted):
    write(
        tmp_path / "test",
        [*files, ".cache/a.jsonl", "cache-1f.arrow", "probes-report/report.json", "README.md", "LICENSE.txt"],
    )
    texts, account = names(tmp_path / "test", split=split)
    assert texts == account["files"] == wanted
    assert account["files_unread"] == [name for name in files if name not in wanted]


def test_patterns(tmp_path):
    write(tmp_path, ["a/test.jsonl", "a/train.jsonl", "b/[c].jsonl", "b/d.csv"])
    assert names(tmp_path / "**/*.jsonl")[0] == ["a/test.jsonl", "a/train.jsonl", "b/[c].jsonl"]
    assert names(tmp_path / "a/*", split="test")[0] == ["a/test.jsonl"]
    assert names(tmp_path / "b/[c].jsonl")[0] == ["b/[c].jsonl"]
    assert names(tmp_path / "a", evaluation=True)[0] == ["a/test.jsonl"]


def test_the_splits_of_one_file(tmp_path):
    write(tmp_path, ["a.jsonl", "test.jsonl"])
    assert names(tmp_path / "a.jsonl", split="train")[0] and names(tmp_path / "test.jsonl", split="test")[0]
    (tmp_path / "keys.json").write_text(json.dumps({"train": [{"text": "a"}], "dev": [{"text": "b"}]}))
    (tmp_path / "column.csv").write_text("text,split\na,train\nb,dev\n")
    for name in ("keys.json", "column.csv"):
        texts, account = names(tmp_path / name, split="validation")
        assert (texts, account["other_splits"]) == (["b"], ["train"])
    assert names(tmp_path / "keys.json")[0] == ["a"]
    texts, account = names(tmp_path / "column.csv")
    assert texts == ["a", "b"] and "--split" in account["warnings"][0]["message"]
    for name, split in (("a.jsonl", "test"), ("test.jsonl", "train"), ("keys.json", "test"), ("column.csv", "test")):
        with pytest.raises(InputError, match=f"has no split '{split}'.*--split"):
            read(tmp_path / name, split=split)


def test_the_configs_of_a_dataset_card(tmp_path):
    write(tmp_path, ["en/a.jsonl", "en/b.jsonl", "fr/a.jsonl"])
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n"
        "- config_name: en\n  data_files:\n  - {split: train, path: en/a.jsonl}\n  - {split: test, path: en/b.jsonl}\n"
        "- config_name: fr\n  data_files: fr/*.jsonl\n---\n"
    )
    assert names(tmp_path, config="fr")[0] == ["fr/a.jsonl"]
    texts, account = names(tmp_path, config="en", split="test")
    assert texts == account["files"] == ["en/b.jsonl"] and (account["config"], account["split"]) == ("en", "test")
    for config in (None, "de"):
        with pytest.raises(InputError, match=re.escape("--dataset-config with one of ['en', 'fr']")):
            read(tmp_path, config=config)
    with pytest.raises(InputError, match="Drop --dataset-config"):
        read(tmp_path / "en", config="en")


@pytest.mark.parametrize(
    "files, message",
    [
        ({"a.json": FRAMES["strings"].to_json(orient="values")}, 'orient="records"'),
        ({"a.json": '{"columns": ["text", "text"], "data": [["a", "b"]]}'}, "the same name"),
        ({"a.csv": 'text\n"Hi" she said\n'}, "row 2: .*must be in quotes"),
        ({"a.json": '{"x": {"y": "a"}}'}, "cannot tell whether the columns are"),
        ({"a.json": '{"prompt": ["a", "b"], "completion": ["c"]}'}, "not equally long"),
        ({"a.json": '{"x": [{"text": "a"}], "y": [{"text": "b"}]}'}, "several lists. Pass --split"),
        ({"a.json": '[{"text": "a"}, {"text": "b"'}, "item 2: not JSON"),
        ({"a.json": '[{"text": "a"}'}, "closing bracket"),
        ({"a.json": '[{"text": "a"}]\n[{"text": "b"}]'}, "goes on after its list"),
        ({"a.json": "[" * 100_000}, "Cannot read"),
        ({"a.csv": f'input_ids\n"{np.arange(2000)}"\n'}, "shortened with '...'"),
        ({"a.csv": f'prompt,completion\n"{str(TURNS[1])[:50]}",a\n'}, "no whole list"),
        ({"a.csv": "messages\n[__import__('os')]\n"}, "row 2: "),
        ({"a.csv": "text\na\n", "a.jsonl": '{"text": "a"}'}, "may hold the same rows"),
        ({"dev.csv": "text\na\n", "test.csv": "text\na\n"}, "--split with one of"),
        ({"a.pdf": ""}, "holds no .jsonl"),
    ],
)
def test_what_is_ambiguous_or_damaged_is_refused(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_the_account_counts_only_the_rows_that_were_handed_out(tmp_path):
    (tmp_path / "a.txt").write_text("a\n\nb\n\nc\n")
    source = Source(str(tmp_path / "a.txt"))
    examples = read_examples(source, CHAT, chunk=32)
    next(examples), next(examples)
    account = source.account.record()
    assert (account["rows_kept"], account["rows_skipped"], account["whole"]) == (2, 1, False)


@pytest.mark.parametrize(
    "files, split",
    [(["train_sft-00000.jsonl", "train_gen-00000.jsonl"], "train_sft"), (["trainset.jsonl", "testset.jsonl"], None)],
)
def test_splits_with_longer_names(tmp_path, files, split):
    write(tmp_path, files)
    assert read(tmp_path, split=split)[1]["files"] == files[:1]


def test_padding_at_position_0_is_no_example(tmp_path):
    row = {"input_ids": [68, 2, 69, 2, 1, 1], "position_ids": [[0, 1, 0, 1, 0, 0]]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert read(tmp_path / "a.jsonl")[0] == ["a</s>", "b</s>"]

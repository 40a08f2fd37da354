import csv
import gzip
import html
import io
import json
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st

from fixtures.builders.models import byte_tokenizer
from probes import InputError, data
from probes.dataset import strategies
from probes.dataset.source import Source, read_examples
from probes.report.summary import summarize
from probes.studies.data_audit import audit_data

SHARED = Path(__file__).parents[3] / "shared" / "data"
CHAT, PLAIN = byte_tokenizer(chat=True), byte_tokenizer()
ROWS = [{"question": 'Say "hi", twice; now', "answer": "hi\nhi"}, {"question": "NA", "answer": "007"}]
TEXTS = ['<user>Say "hi", twice; now</s><assistant>hi\nhi</s>', "<user>NA</s><assistant>007</s>"]
TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


def read(path, tokenizer=CHAT, **columns):
    return [tokenizer.decode(example.ids) for example in read_examples(Source(str(path), **columns), tokenizer)]


def table(separator=",", header=("question", "answer"), newline="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=newline).writerows([header, *(r.values() for r in ROWS)])
    return text.getvalue()


JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").replace("question", "Question")),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.json", "\ufeff" + json.dumps({"version": 1, "data": ROWS})),
        ("a.json", JSONL),
        ("a.csv", table()),
        ("a.csv", "\ufeff" + table(";", (" QUESTION", "Answer "), "\r\n") + ";\r\n\r\n"),
        ("a.csv", "My data, March\n\n" + table()),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", 'question, answer\n"Say ""hi"", twice; now", "hi\nhi"\nNA, 007\n'),
        ("a.tsv", table("\t")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == TEXTS


def test_parquet_and_saved_datasets(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(a=rows.select([0]), b=rows).save_to_disk(tmp_path / "splits")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == read(tmp_path / "splits", split="b") == TEXTS
    with pytest.raises(InputError, match="--split"):
        read(tmp_path / "splits")
    assert len(read("fixtures/chat")) == 24


@pytest.mark.parametrize(
    "row, columns, text, prompt",
    [
        ({"text": "Q A"}, {}, "Q A</s>", ""),
        ({"prompt": "Q ", "completion": "A"}, {}, "Q A</s>", "Q "),
        ({"prompt": TURNS[:1], "completion": TURNS[1:]}, {}, "<user>Q</s><assistant>A</s>", "<user>Q</s><assistant>"),
        ({"messages": TURNS}, {}, "<user>Q</s><assistant>A</s>", ""),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            {},
            "<user>Q</s><assistant>A</s>",
            "",
        ),
        (
            {"instruction": "Q", "input": "I", "output": "A"},
            {},
            "<user>Q\n\nI</s><assistant>A</s>",
            "<user>Q\n\nI</s><assistant>",
        ),
        (
            {"instruction": "Q", "instances": [{"input": "", "output": "A"}]},
            {},
            "<user>Q</s><assistant>A</s>",
            "<user>Q</s><assistant>",
        ),
        ({"input_ids": [0, 2, 1], "labels": [-100, -100, 1]}, {}, "<s></s><pad>", "<s></s>"),
        ({"Body": "B", "text": "T"}, {"text_column": "BODY"}, "B</s>", ""),
    ],
)
def test_formats(tmp_path, row, columns, text, prompt):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (example,) = read_examples(Source(str(tmp_path / "a.jsonl"), **columns), CHAT)
    assert (CHAT.decode(example.ids), CHAT.decode(example.ids[: example.prompt_length])) == (text, prompt)


def test_no_chat_template(tmp_path):
    (tmp_path / "a.jsonl").write_text(JSONL)
    assert read(tmp_path / "a.jsonl", PLAIN)[1] == "NA\n007</s>"


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.jsonl", JSONL + "\n{broken\n", "line 4: not JSON"),
        ("a.jsonl", JSONL + '{"question": "Q"}', "line 3: 'answer' is missing"),
        ("a.jsonl", JSONL + "[1]", "line 3: expected an object"),
        ("a.jsonl", '{"text": ""}\n{"text": " "}', "holds no examples. 2 row.s. are blank"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: UnicodeEncodeError"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: each message"),
        ("a.jsonl", '{"input_ids": [1, -2]}', "line 1: token ids"),
        ("a.jsonl", '{"body": "a"}', "--text-column"),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "letter case"),
        ("a.csv", "text\nfine\none, two\n", "row 3"),
        ("a.csv", "question,answer\nq,a\nq\n", "row 3: 'answer' is missing"),
        ("a.csv", "question,answer\nq,a\nq,\n", "row 3: 'answer' is missing"),
        ("a.csv", 'question,answer\nq,"open\nq,a\n', "quote"),
        ("a.csv", "text\ncafé".encode("cp1252"), "not UTF-8"),
        ("a.parquet", "text", "Cannot read"),
        ("a.xlsx", "text", "is not a .jsonl"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=30),
    st.integers(4, 32),
    st.sampled_from(["bfd", "bfd_split", "wrapped"]),
)
def test_counts_match_what_trl_does_to_real_tokens(lengths, limit, strategy):
    examples = [[100 * index + offset for offset in range(length)] for index, length in enumerate(lengths)]
    rows = list(trl.pack_dataset(datasets.Dataset.from_dict({"input_ids": examples}), limit, strategy)["input_ids"])
    outcome = strategies.packed(np.array(lengths), np.zeros(len(lengths), int), limit, strategy)
    kept = {token for row in rows for token in row}
    assert (outcome.rows, outcome.tokens) == (len(rows), len(kept))
    assert outcome.truncated == sum(not kept >= set(example) for example in examples)
    assert outcome.split == sum(sum(bool(set(row) & set(example)) for row in rows) > 1 for example in examples)


def audit(capsys, tmp_path, model, path, length):
    status = data.main([model, "--data", str(path), "--length", str(length), "--json", "--out", str(tmp_path)])
    return status, json.loads(capsys.readouterr().out)


def test_command(capsys, tmp_path, model_folder):
    rows = [{"prompt": "p" * 70, "completion": "c" * 33}, *[{"prompt": "p", "completion": "c" * 14}] * 8]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    status, record = audit(capsys, tmp_path, model_folder, tmp_path / "a.json", 64)
    keys = ("rows", "truncated", "split", "tokens_lost", "untrained")
    assert (status, record["examples"], record["tokens"]) == (0, 9, 232)
    assert {entry["name"]: [entry[key] for key in keys] for entry in record["strategies"]} == {
        "padding": [9, 1, 0, 40, 1],
        "bfd": [3, 1, 0, 40, 1],
        "bfd_split": [4, 0, 1, 0, 0],
        "wrapped": [4, 0, 3, 0, 0],
    }
    assert record["strategies"][1]["speedup"] == pytest.approx(3) and record["recommended"]["length"] == 128
    assert (tmp_path / "lengths.png").exists() and (tmp_path / "rows.png").exists()
    assert audit(capsys, tmp_path, model_folder, tmp_path / "a.json", 8)[1]["recommended"] == record["recommended"]
    status, record = audit(capsys, tmp_path, model_folder, tmp_path / "a.json", 1100)
    assert (status, record["findings"][0]["code"]) == (1, "row-past-context")


def test_an_assistant_only_loss_and_what_was_read(capsys, tmp_path, model_folder):
    late = [{"role": "user", "content": "Q" * 70}, TURNS[1]]
    rows = [{"messages": turns, "<b>": "word " * 9} for turns in [TURNS] * 5 + [late] * 2 + [TURNS[:1], []]]
    (tmp_path / "chats").mkdir()
    for name in ("a.json", "test.json"):
        (tmp_path / "chats" / name).write_text(json.dumps(rows))
    argv = [model_folder, "--data", str(tmp_path / "chats"), "--length", "64", "--out", str(tmp_path)]
    assert data.main([*argv, "--assistant-only-loss"]) == 0
    record = json.loads((tmp_path / "report.json").read_text())
    assert [entry["untrained"] for entry in record["strategies"]] == [3, 3, 1, 1]
    assert "1 have none at any length" in record["findings"][0]["fix"]
    (account,) = record["environment"]["read"]
    assert (account["files"], account["rows_kept"], account["rows_skipped"]) == (["a.json"], 8, 1)
    page = (tmp_path / "report.html").read_text()
    for shown in (" ".join(capsys.readouterr().out.split()), html.unescape(page)):
        assert "split train (not test), 1 file: a.json. Files not read: test.json. 8 rows kept as chats" in shown
        assert "1 skipped (1 blank, first at a.json, item 9). Columns read: messages. Not read: <b>." in shown
    assert "Not read: <b>" not in page


def test_packing_in_smaller_chunks_changes_nothing(monkeypatch):
    lengths = np.random.default_rng(0).integers(1, 40, 2500)
    prompts, found = lengths // 2, []
    for most in (10**9, 1):
        monkeypatch.setattr(strategies, "_MOST_TOKENS", most)
        found.append(
            [vars(strategies.packed(lengths, prompts, 16, name)) | {"sample_rows": []} for name in ("bfd", "wrapped")]
        )
    assert found[0] == found[1] and strategies.bytes_needed(lengths) < 5 * lengths.sum()


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's cap on memory")
def test_sizes_under_a_cap_on_memory(tmp_path, model_folder):
    def run(name):
        argv = [sys.executable, "-m", "probes.data", model_folder, "--data", tmp_path / name, "--length", "1024"]
        capped = ["sh", "-c", 'ulimit -d 4194304 && exec "$@"', "sh", *argv, "--json", "--out", tmp_path]
        return subprocess.run(capped, capture_output=True, text=True)

    (tmp_path / "huge.jsonl").write_text(json.dumps({"text": "word " * 6_000_000}))
    done = run("huge.jsonl")
    assert done.returncode == 2 and "past the limit" in done.stderr
    with gzip.open(tmp_path / "many.jsonl.gz", "wt", compresslevel=1) as file:
        file.writelines([json.dumps({"input_ids": [259] * 16_000}) + "\n"] * 10_000)
    done = run("many.jsonl.gz")
    assert done.returncode == 0 and json.loads(done.stdout)["tokens"] == 160_000_000, done.stderr


def test_a_histogram(capsys, tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr("probes.studies.data_audit.SAMPLE", 2000)
    (tmp_path / "a.csv").write_text("Length;Count;Share\n8;3000000;75%\n;;\n24;1e+06;25%\n")
    _, record = audit(capsys, tmp_path, model_folder, tmp_path / "a.csv", 48)
    assert (record["examples"], record["speedup_limit"]) == (4_000_000, 4.0)
    assert [record["environment"]["read"][0][key] for key in ("columns_unread", "rows_skipped")] == [["share"], 1]


@pytest.mark.skipif(not SHARED.exists(), reason="the real data is not beside the checkout")
@pytest.mark.long
def test_real_files(capsys, tmp_path, model_folder):
    _, record = audit(capsys, tmp_path, model_folder, SHARED / "krell-histograms/wikipedia.csv", 512)
    assert round(record["speedup_limit"], 4) == 2.0013
    assert [len(read(SHARED / name)) for name in ("gsm8k/test.jsonl", "self-instruct/seed_tasks.jsonl")] == [1319, 175]


def test_a_packer_that_loses_and_repeats_examples_is_an_error(model_folder, tmp_path, monkeypatch):
    pack = trl.pack_dataset

    def with_the_first_again(table, length, strategy, *rest):
        rows = [0, *range(len(table) - 1)] if strategy == "bfd" else range(len(table))
        return pack(table.select(rows).flatten_indices(), length, strategy, *rest)

    path = tmp_path / "data.jsonl"
    path.write_text("".join(f'{{"text": "{"word " * (number % 9 + 1)}"}}\n' for number in range(30)))
    sound = audit_data(model_folder, str(path), 64)
    monkeypatch.setattr(trl, "pack_dataset", with_the_first_again)
    faulty = audit_data(model_folder, str(path), 64)
    assert sound["findings"] == [] and sound["recommended"]["strategy"] == "bfd"
    assert [finding["code"] for finding in faulty["findings"]] == ["examples-lost", "examples-repeated"]
    assert (faulty["strategies"][1]["lost"], faulty["recommended"]["strategy"]) == (1, "bfd_split")
    assert "packs-little" in [finding["code"] for finding in audit_data(model_folder, str(path), 6)["findings"]]


def test_advice_to_pack_beside_a_speed_up_under_one_is_explained(model_folder, tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text("".join(f'{{"input_ids": {[9] * (44 + number % 16)}}}\n' for number in range(64)))
    record = audit_data(model_folder, str(path), 128)
    gain = record["strategies"][1]["speedup_over_dynamic"]
    assert gain < 1 and record["recommended"]["strategy"] == "bfd"
    assert f"The table's {gain:.2f} counts each row's empty end" in summarize(record).conclusion
    assert "shortest power of two" in summarize(audit_data(model_folder, str(path), 200)).conclusion

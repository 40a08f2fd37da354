"""What all commands share: the ways to type them, the values that they take, and their one JSON object."""

import json
import os
import shlex
import signal
import subprocess
import sys
from argparse import ArgumentTypeError
from pathlib import Path

import pytest

import probes
from probes import census, leak
from probes.__main__ import main
from probes.cli import values
from probes.cli.commands import COMMANDS

ROOT = Path(__file__).parents[2]
RECORDS = ROOT / "tests/released/c1e29a1/records"


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Runs `probes WORDS` in an empty folder, and returns its status and both outputs."""
    monkeypatch.chdir(tmp_path)

    def run(*words, command=main):
        try:
            status = command(list(map(str, words)))
        except SystemExit as ending:
            status = ending.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def reply(run):
    """Runs a command whose words include --json, and returns the object."""

    def reply(*words):
        status, out, _ = run(*words)
        printed = json.loads(out)
        assert printed["status"] == status and printed["headline"] and "evidence" not in printed
        return printed

    return reply


def test_the_commands_are_listed(run, reply):
    status, out, _ = run()
    assert status == 0 and all(f"\n  {name} " in out for name in COMMANDS)
    assert list(reply("--json")["commands"]) == list(COMMANDS)
    assert run("help", "leak")[1].startswith("usage: probes leak MODEL")
    assert run("--help", command=leak.main)[1].startswith("usage: python -m probes.leak MODEL")


@pytest.mark.parametrize(
    "typed, meant", [("leek", "leak"), ("train", "trainer"), ("diff", "compare"), ("a.py", "probes trainer a.py")]
)
def test_an_unknown_command_gets_the_one_that_was_meant(reply, typed, meant):
    printed = reply(typed, "--json")
    assert printed["status"] == 2 and f"Did you mean `{meant}`?" in printed["headline"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_given_nothing_prints_an_example_that_it_takes(run, reply, monkeypatch, name):
    status, _, err = run(name)
    (example,) = (line for line in err.splitlines() if line.startswith(f"  probes {name} "))
    assert status == 2 and example.strip() in reply(name, "--json")["headline"]

    def work(args):
        raise probes.InputError("The words were read.")

    Path("train.py").touch()
    monkeypatch.setattr(f"probes.{name}._work", work)
    assert "The words were read." in run(*shlex.split(example)[1:])[2]


def test_the_old_form_of_the_census_still_takes_every_type(run, monkeypatch):
    def take_census(types, *args, **options):
        raise probes.InputError(f"Asked for {types}.")

    monkeypatch.setattr("probes.studies.census.take_census", take_census)
    err = run(command=census.main)[2]
    assert "python -m probes.census llama" in err and "Asked for []." in err
    assert "Asked for []." in run("census", "--all")[2]


@pytest.mark.parametrize(
    "read, spellings, value",
    [
        (values.token_count(4), ["8k", "8K", "8,192", "8_192", "8192"], 8192),
        (values.token_count(4), ["1M", "1024k"], 2**20),
        (values.token_count(4), ["1.5k"], 1536),
        (values.dtype_name, ["bf16", "BF16", "torch.bfloat16"], "bfloat16"),
        (values.dtype_name, ["fp16", "torch.half"], "float16"),
        (values.dtype_name, ["fp32", "float32"], "float32"),
        (values.backend_name, ["flash", "FA2", "flash-attn", "flash_attention_2"], "flash_attention_2"),
        (values.mode_name, ["position_ids"], "position-ids"),
    ],
)
def test_values_are_taken_as_people_type_them(read, spellings, value):
    assert set(map(read, spellings)) == {value}


@pytest.mark.parametrize("text", ["", "k", "8kb", "8.192", "81,92", "-8k", "0k", "9999999M", "nan"])
def test_a_length_in_doubt_is_refused(text):
    with pytest.raises(ArgumentTypeError, match="must be"):
        values.token_count(4)(text)


@pytest.mark.parametrize(
    "words, message",
    [
        ("leak llama --lenght 8k --json", "Did you mean `--length`?"),
        ("leak llama --dtype bfloat --json", "Did you mean `bfloat16`?"),
        ("leak llama --json --attn fa3", "not one of"),
        ("leak model.Q4_K_M.gguf --json", "GGUF is a format for inference"),
        ("data m --json", "required"),
        ("ab m --data d --learning-rate 2 --json", "between 0 and 1"),
        ("census qwen3_5_txt --json", "Did you mean `qwen3_5_text`"),
        ("compare a b --json", "Cannot read a"),
        ("render a --json", "Cannot read a"),
        ("trainer --json train.ipynb", "probes.check_trainer(trainer)"),
        ("trainer --json python train.ipynb", "is a notebook"),
        ("trainer no-such-run --json", "no script or folder"),
        ("trainer --json --token=abc a.py", "There is no flag --token. "),
        ("guard --json sft.yaml", ": probes trainer --config sft.yaml"),
        ("--json guard --warn", "Add the command that trains"),
    ],
)
def test_bad_input_is_one_object(reply, words, message):
    printed = reply(*words.split())
    assert printed["status"] == 2 and message in printed["headline"]


@pytest.mark.parametrize(
    "name, flags, message",
    [
        ("llama", [], "architecture: probes leak llama --tiny"),
        ("qwen3.5_txt", ["--tiny"], "Did you mean `qwen3_5_text`"),
        ("org/model-GGUF", [], "converted from"),
        ("quantized", [], "converted from"),
        ("model.safetensors", [], "Pass the folder"),
    ],
)
def test_a_model_that_cannot_be_loaded(reply, monkeypatch, tmp_path, name, flags, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("quantized").mkdir()
    Path("quantized/model.gguf").write_bytes(b"GGUF")
    Path("model.safetensors").write_bytes(b"\xff")
    printed = reply("leak", name, "--json", *flags)
    assert printed["status"] == 2 and message in printed["headline"]


@pytest.mark.parametrize(
    "ending, status",
    [(lambda: 1 / 0, 3), (lambda: sys.exit(1), 3), (lambda: signal.raise_signal(signal.SIGTERM), 130)],
)
def test_noisy_work_that_crashes_or_is_killed_is_one_object(reply, monkeypatch, ending, status):
    def work(args):
        print("from Python")
        os.write(1, b"from native code\n")
        ending()

    monkeypatch.setattr(leak, "_work", work)
    assert reply("leak", "llama", "--json")["status"] == status


def test_a_json_flag_after_the_script_is_the_scripts(run):
    Path("train.py").touch()
    status, out, _ = run("trainer", "--tiyn", "train.py", "--json")
    assert (status, out) == (2, "")


@pytest.mark.parametrize("kind", ["leak", "data"])
def test_what_is_printed_is_the_record_less_its_figures(reply, monkeypatch, kind):
    record = probes.read_record(RECORDS / f"{kind}.json")
    monkeypatch.setattr(leak, "_work", lambda args: (record, 1))
    monkeypatch.setattr("probes.cli.reporting.write_report", lambda *args: None)
    printed = reply("leak", "llama", "--json")
    assert record["evidence"] and all(printed[key] == record[key] for key in record.keys() - {"evidence"})
    Path("printed.json").write_text(json.dumps(printed))
    assert reply("compare", RECORDS / f"{kind}.json", "printed.json", "--json")["changes"] == []
    assert all(map(os.path.isfile, reply("render", "printed.json", "--json")["files"]))


def test_compare_says_what_still_leaks(run, reply):
    for name, version, verdict in (("old", "1", "differs"), ("new", "2", "isolated")):
        results = [{"name": "train", "verdict": "leaks"}, {"name": "eval", "verdict": verdict}]
        Path(name).write_text(json.dumps({"schema": 1, "environment": {"trl": version}, "results": results}))
    assert run("compare", "new", "new")[:2] == (0, "Nothing changed. train still leaks.\n")
    assert reply("compare", "old", "new", "--json")["headline"] == "Nothing got worse. train still leaks."
    assert reply("compare", "new", "old", "--json")["headline"] == "A result got worse. train still leaks."


@pytest.mark.parametrize("script, status", [("print('trained')", 0), ("import os; os.kill(os.getpid(), 9)", 137)])
def test_the_guard_gives_the_status_of_the_run_and_claims_no_verdict(reply, script, status):
    Path("train.py").write_text(script)
    printed = reply("guard", "--json", "train.py")
    assert printed["status"] == status and "no verdict" in printed["headline"]


@pytest.mark.long
def test_the_guard_gives_its_verdict_and_to_reproduce_reproduces(tmp_path):
    from fixtures.builders.plain_loop import documents

    def run(*words):
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "stdout": subprocess.PIPE}
        return json.loads(subprocess.run([sys.executable, *words], timeout=300, **options).stdout)

    (tmp_path / "my ids.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents()))
    words = ["--json", "--quick", "--source", "my ids.jsonl", "-m", "fixtures.workers.plain_loop", "unmasked"]
    guarded = run("-m", "probes", "guard", *words)
    assert (guarded["status"], guarded["results"][0]["verdict"]) == (1, "leaks")

    first = run("-m", "probes", "trainer", "--no-figures", *words, "--api-key", "s3cret")
    folder = Path(first["report"]).parent
    assert not any(b"s3cret" in file.read_bytes() for file in folder.iterdir())
    command = (folder / "summary.md").read_text().partition("To reproduce")[2].split("```")[1]
    again = run(*shlex.split(command)[1:])
    assert first["status"] == 1 and again["results"][0]["findings"] == first["results"][0]["findings"]

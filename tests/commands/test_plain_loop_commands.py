"""Both commands on a script with no Trainer, alone and under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import probes
from fixtures.builders.plain_loop import documents
from fixtures.stacks.data import SPECIAL, WORDS, word_tokenizer

ROOT = Path(__file__).parents[2]
SCRIPT = ["-m", "fixtures.workers.plain_loop"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
ON_TWO_RANKS = [*TORCHRUN, "--nproc-per-node=2", *SCRIPT]


@pytest.fixture
def command(tmp_path):
    texts = [" ".join(WORDS[token - len(SPECIAL)] for token in document) for document in documents()]
    (tmp_path / "ids.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents()))
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def run(name, *words):
        flags = ["--json", "--no-figures"] if name == "trainer" else []
        variables = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        line = [sys.executable, "-m", f"probes.{name}", *flags, *words]
        return subprocess.run(line, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300)

    return run


def result_of(done):
    assert "update 1" not in done.stderr
    assert done.returncode != 2, done.stderr
    return probes.Report.from_dict(json.loads(done.stdout))["train"]


@pytest.mark.slow
def test_the_first_step_is_judged_by_a_source_of_text_and_the_scripts_own_tokenizer(command):
    done = command("trainer", "--source", "texts.jsonl", *SCRIPT, "tokenizer")
    result = result_of(done)
    assert done.returncode == 0 and result.measures["boundaries"] == ["the source examples"]
    assert {"later batches", "evaluation"} <= set(result.not_covered)


@pytest.mark.long
def test_a_named_tokenizer_is_used_and_none_is_refused(command, tmp_path):
    word_tokenizer().save_pretrained(tmp_path / "words")
    done = command("trainer", "--source", "texts.jsonl", "--tokenizer", "words", *SCRIPT, "unmasked", "compile")
    assert done.returncode == 1 and result_of(done).verdict == "leaks"
    done = command("trainer", "--source", "texts.jsonl", *SCRIPT)
    assert done.returncode == 2 and "--tokenizer" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize(("fault", "verdict"), [("", "isolated"), ("unmasked", "leaks")])
def test_the_first_step_is_judged_under_torchrun(command, wrapper, fault, verdict):
    result = result_of(command("trainer", "--source", "ids.jsonl", *ON_TWO_RANKS, wrapper, fault))
    assert result.verdict == verdict, result
    assert result.measures["batches"]["audited"] == 4


@pytest.mark.long
def test_the_guard_watches_a_compiled_run_to_its_end(command, tmp_path):
    done = command("guard", "--source", "ids.jsonl", *SCRIPT, "compile")
    assert done.returncode == 0 and "update 4" in done.stdout, done.stderr
    (result,) = probes.read_record(tmp_path / "probes-guard")["results"]
    assert (result["verdict"], result["measures"]["watched"]["steps"]) == ("isolated", 4)


@pytest.mark.long
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_guard_stops_every_rank_when_one_goes_wrong_later(command, tmp_path, wrapper):
    done = command("guard", "--source", "ids.jsonl", *ON_TWO_RANKS, wrapper, "later")
    assert done.stdout.count("update 2") == 2 and "update 3" not in done.stdout, done.stderr
    assert "Stopped before the update of step 3" in done.stderr
    assert probes.read_record(tmp_path / "probes-guard")["results"][0]["verdict"] == "leaks"


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "words", "verdict"),
    [
        (["--source", "ids.jsonl"], ["zigzag"], "isolated"),
        (["--source", "ids.jsonl"], ["zigzag", "unmasked"], "leaks"),
        ([], ["halves"], "isolated"),
        ([], ["halves", "unmasked"], "leaks"),
        ([], ["zigzag"], "inconclusive"),
    ],
)
def test_rows_that_are_split_over_ranks_are_judged_from_outside(command, flags, words, verdict):
    result = result_of(command("trainer", *flags, *ON_TWO_RANKS, *words))
    assert result.verdict == verdict, result
    assert verdict != "inconclusive" or "--source" in repr(result)

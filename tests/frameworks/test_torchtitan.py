"""The plug-in and both commands in real torchtitan."""

import json
import sys

import pytest

import probes
from fixtures.stacks.data import write_all
from fixtures.stacks.environment import run, run_ranks

pytestmark = pytest.mark.frameworks
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return ["-m", "fixtures.stacks.torchtitan", write_all(tmp_path_factory.mktemp("data"))]


def recorded(folder):
    return probes.Report.from_dict(probes.read_record(folder / "outputs" / "probes"))


def first_step(folder, *words):
    done = run("torchtitan", "-m", "probes.trainer", "--json", "--no-figures", *words, cwd=folder)
    assert done.returncode != 2, done.stderr[-3000:]
    assert "update 1" not in done.stderr and not (folder / "outputs").exists()
    return probes.Report.from_dict(json.loads(done.stdout))["train"]


def test_a_guarded_run_ends_with_the_weights_of_an_unguarded_one(script, tmp_path):
    unguarded = run("torchtitan", *script, "workers", cwd=tmp_path)
    guarded = run("torchtitan", *script, "workers", "plug-in", cwd=tmp_path)
    assert guarded.returncode == 0, guarded.stderr[-3000:]
    assert "trained on" in guarded.stdout and guarded.stdout.splitlines()[-1] == unguarded.stdout.splitlines()[-1]
    report = recorded(tmp_path)
    assert report and report.environment["packing"]["attention"] == "FlexAttention"
    assert report["train"].measures["boundaries"] == ["the source examples"]
    assert report["train"].measures["watched"]["steps"] == 4


@pytest.mark.parametrize("words", [["varlen"], ["chat"]])
def test_the_trainer_command_passes_a_sound_run(script, tmp_path, words):
    result = first_step(tmp_path, *script, *words)
    assert result and result.measures["boundaries"] == ["the source examples"], result


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["causal-mask"], "crosses-boundary"),
        (["varlen", "positions-run-on"], "positions-run-on"),
        (["labels-cross"], "loss-crosses-boundary"),
    ],
)
def test_the_trainer_command_finds_a_fault_and_words_the_fix_for_torchtitan(script, tmp_path, words, code):
    result = first_step(tmp_path, *script, *words)
    assert result.verdict == "leaks" and code in result.codes and "In torchtitan" in repr(result), result


@pytest.mark.parametrize("fault", ["positions-run-on", "labels-cross"])
def test_the_guard_command_stops_two_sharded_ranks_at_a_later_fault(script, tmp_path, fault):
    for done in run_ranks("torchtitan", "-m", "probes.guard", "--quick", *script, fault, "later", cwd=tmp_path):
        assert "Stopped before the update of step 3" in done.stderr, done.stderr[-3000:]
        assert "update 2" in done.stdout and "update 3" not in done.stdout
    assert recorded(tmp_path)["train"].verdict == "leaks"


@pytest.mark.parametrize("split", ["cp", "pp", "tp"])
@pytest.mark.parametrize(("fault", "verdict"), [("", "isolated"), ("causal-mask", "leaks")])
def test_a_model_or_rows_split_over_ranks_are_judged_from_outside(script, tmp_path, split, fault, verdict):
    result = first_step(tmp_path, sys.executable, *TORCHRUN, *script, split, fault)
    assert result.verdict == verdict, result

"""The callback and both commands in real Lightning."""

import json

import pytest

import probes
from fixtures.stacks.data import write_all
from fixtures.stacks.environment import run, run_ranks
from fixtures.stacks.lightning import EXAMPLES

pytestmark = pytest.mark.frameworks
NEW, OLD = "lightning.pytorch", "pytorch_lightning"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_all(tmp_path_factory.mktemp("data"))
    (folder / "ids.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in EXAMPLES))
    return folder


def script(package, data, *words):
    return ["-m", "fixtures.stacks.lightning", package, data, *words]


def recorded(folder):
    return probes.Report.from_dict(probes.read_record(folder / "outputs" / "probes"))


@pytest.mark.parametrize("package", [NEW, OLD])
def test_the_callback_watches_a_sound_run_to_its_end(data, tmp_path, package):
    done = run("lightning", *script(package, data, "llama", "callback"), cwd=tmp_path)
    assert done.returncode == 0 and "update 4" in done.stdout, done.stderr[-3000:]
    report = recorded(tmp_path)
    assert report and report.environment["packing"]["stack"] == "Lightning"
    assert report["train"].measures["watched"]["batches"] == 8


@pytest.mark.parametrize(
    ("package", "words", "code"),
    [
        (NEW, ["llama"], None),
        (OLD, ["lfm2"], "crosses-boundary"),
        (NEW, ["llama", "labels-cross", "callback"], "loss-crosses-boundary"),
    ],
)
def test_the_trainer_command_judges_the_first_step(data, tmp_path, package, words, code):
    flags = ["--json", "--no-figures", "--source", data / "ids.jsonl"]
    done = run("lightning", "-m", "probes.trainer", *flags, *script(package, data, *words), cwd=tmp_path)
    assert done.returncode == (1 if code else 0), done.stdout[-3000:] + done.stderr[-3000:]
    assert code is None or code in probes.Report.from_dict(json.loads(done.stdout))["train"].codes
    assert "update 1" not in done.stderr and not (tmp_path / "outputs").exists()


def test_the_guard_command_stops_two_ranks_at_a_later_fault(data, tmp_path):
    words = script(OLD, data, "llama", "ddp", "positions-run-on", "later")
    for done in run_ranks("lightning", "-m", "probes.guard", "--source", data / "ids.jsonl", *words, cwd=tmp_path):
        assert "Stopped before the update of step 3" in done.stderr, done.stderr[-3000:]
        assert "update 2" in done.stdout and "update 3" not in done.stdout
    assert recorded(tmp_path)["train"].verdict == "leaks"


def test_a_hybrid_model_is_repaired_and_trains_on(data, tmp_path):
    done = run("lightning", *script(NEW, data, "lfm2", "callback", "repair"), cwd=tmp_path)
    assert done.returncode == 0 and "update 4" in done.stdout, done.stderr[-3000:]
    result = recorded(tmp_path)["train"]
    assert result and "repaired" in result.codes

"""The plug-in and both commands in real OpenRLHF under DeepSpeed, against a brute force."""

import json

import pytest

import probes
from fixtures.stacks.data import write_all
from fixtures.stacks.environment import reported, run, run_ranks
from fixtures.stacks.openrlhf import STEPS, variables

pytestmark = pytest.mark.frameworks
#: OpenRLHF trains in bfloat16.
ROUNDING = 0.02

#: The number of ranks, and the case.
SOUND = [
    (1, "sft"),
    (1, "sft-lora"),
    (1, "sft-lfm2-padded"),
    (1, "actor"),
    (1, "actor-gspo-dynamic"),
    (2, "actor"),
    (2, "sft-zero3"),
    (2, "actor-zero3"),
]
#: Also the finding, the updates that are made before the stop, and words of the fix.
FAULTY = [
    (1, "sft-lfm2", "state-carried-over", 0, "Leave out --ds.packing_samples. Tried on this batch: isolated."),
    (1, "actor-lfm2", "state-carried-over", 0, "probes.isolate"),
    (1, "sft-targets-cross", "loss-crosses-boundary", 0, "must be 0 at each example's last token"),
    (1, "actor-targets-cross-later", "loss-crosses-boundary", 1, "must be 0 at each example's last token"),
    (2, "sft-targets-cross-later", "loss-crosses-boundary", 2, "must be 0 at each example's last token"),
]
REPAIRED = [(1, "sft-lfm2-repaired"), (1, "actor-lfm2-repaired")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def outcome(data):
    """Return what became of a case on each rank. All the cases for one number of ranks share their processes."""
    finished = {}

    def of(ranks, name):
        if ranks not in finished:
            names = [case[1] for case in SOUND + FAULTY + REPAIRED if case[0] == ranks]
            arguments = script(data, "cases", *names)
            finished[ranks] = run_ranks(
                "openrlhf", *arguments, ranks=ranks, cwd=data, env=variables(data), timeout=1200
            )
        return [reported(done)[name] for done in finished[ranks]]

    return of


def script(data, *words):
    return ["-m", "fixtures.stacks.openrlhf", data, *words]


@pytest.mark.parametrize(("ranks", "name"), SOUND)
def test_a_sound_run_is_isolated_and_trains_bit_for_bit_as_without_the_guard(outcome, ranks, name):
    by_rank = outcome(ranks, name)
    first = by_rank[0]
    assert first["gap"] < ROUNDING and not first["crossing_targets"]
    assert first["verdict"] == "isolated", first["text"]
    assert first["steps"] == STEPS and "verdict" not in first["unguarded"]
    for own in by_rank:
        assert own["updates"] == STEPS and own["state"] == own["unguarded"]["state"]


@pytest.mark.parametrize(("ranks", "name", "code", "updates", "fix"), FAULTY)
def test_a_fault_stops_every_rank_before_its_update(outcome, ranks, name, code, updates, fix):
    by_rank = outcome(ranks, name)
    first = by_rank[0]
    assert first["crossing_targets"] if code == "loss-crosses-boundary" else first["gap"] > 3 * ROUNDING
    assert first["verdict"] == "leaks" and code in first["codes"], first["text"]
    for own in by_rank:
        assert own["updates"] == updates and fix in own["stopped"]


@pytest.mark.parametrize(("ranks", "name"), REPAIRED)
def test_the_repair_mends_lfm2(outcome, ranks, name):
    first = outcome(ranks, name)[0]
    assert first["verdict"] == "isolated" and "repaired" in first["codes"]
    assert first["updates"] == STEPS and first["gap"] < ROUNDING


def test_what_stands_in_and_what_is_left_out_are_named(outcome):
    coverage = outcome(2, "actor")[0]["coverage"]
    assert coverage["the advantages"] == coverage["the examples of each rank"] == "stand-in"
    assert coverage["rollouts"] == coverage["a critic or a reward model"] == "not-covered"


@pytest.mark.parametrize(("name", "status", "code"), [("actor", 0, None), ("sft-lfm2", 1, "crosses-boundary")])
def test_the_trainer_command_judges_the_first_step_and_writes_nothing(data, tmp_path, name, status, code):
    done = run(
        "openrlhf",
        "-m",
        "probes.trainer",
        "--json",
        "--no-figures",
        *script(data, "fit", name),
        cwd=tmp_path,
        env=variables(data),
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    report = probes.Report.from_dict(json.loads(done.stdout))
    assert report.environment["packing"]["stack"] == "openrlhf"
    assert code is None or code in report["train"].codes
    assert not (tmp_path / "output").exists()


def test_the_guard_command_stops_at_a_later_fault(data, tmp_path):
    done = run(
        "openrlhf",
        "-m",
        "probes.guard",
        *script(data, "fit", "sft-targets-cross-later"),
        cwd=tmp_path,
        env=variables(data),
    )
    assert done.returncode == 1 and "Stopped before the update of step 3" in done.stderr, done.stderr[-3000:]
    report = probes.Report.from_dict(probes.read_record(tmp_path / "output" / "probes"))
    assert "loss-crosses-boundary" in report["train"].codes

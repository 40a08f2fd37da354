"""The plug-in and both commands in real verl, against a brute force."""

import json

import pytest

import probes
from fixtures.stacks.data import write_all
from fixtures.stacks.environment import reported, run, run_ranks
from fixtures.stacks.verl import STEPS
from probes.measures import THE_LOSS

pytestmark = pytest.mark.frameworks
PLUG_IN = {"VERL_USE_EXTERNAL_MODULES": "probes.plugins.verl_guard"}
ROUNDING = 1e-4

#: The number of ranks, and the case. On two, a case without Ulysses is data parallel.
SOUND = [
    (1, "sft"),
    (1, "sft-bfloat16"),
    (1, "sft-micro-batches"),
    (1, "sft-lora-static"),
    (1, "sft-fsdp1"),
    (1, "sft-lfm2-padded"),
    (1, "actor"),
    (1, "actor-bfloat16-nested"),
    (1, "actor-gspo"),
    (1, "actor-coupled"),
    (2, "actor"),
    (2, "sft-fsdp1"),
    (2, "ulysses"),
    (2, "ulysses-actor-coupled"),
]
#: Also the finding, the updates that are made before the stop, and words of the fix.
FAULTY = [
    (1, "sft-lfm2", "state-carried-over", 0, "Set model.use_remove_padding=False. Tried on this batch: isolated."),
    (1, "actor-lfm2", "state-carried-over", 0, "actor_rollout_ref.model.use_remove_padding=False"),
    (1, "sft-targets-cross", "loss-crosses-boundary", 0, "a loss_mask of 0"),
    (1, "actor-positions-later", "crosses-boundary", 1, "use_remove_padding=False"),
    (2, "sft-lfm2", "state-carried-over", 0, "probes.isolate"),
    (2, "sft-targets-cross-later", "loss-crosses-boundary", 2, "a loss_mask of 0"),
    (2, "ulysses-positions-lost", "crosses-boundary", 0, "position_ids after the all-to-all"),
]
REPAIRED = [(1, "sft-lfm2-repaired"), (2, "sft-lfm2-repaired")]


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
            finished[ranks] = run_ranks("verl", *arguments, ranks=ranks, cwd=data, env=PLUG_IN, timeout=1200)
        return [reported(done)[name] for done in finished[ranks]]

    return of


def script(data, *words):
    return ["-m", "fixtures.stacks.verl", data, *words]


@pytest.mark.parametrize(("ranks", "name"), SOUND)
def test_a_sound_run_is_isolated_and_trains_bit_for_bit_as_without_the_guard(outcome, ranks, name):
    by_rank = outcome(ranks, name)
    first = by_rank[0]
    assert first["gap"] < (0.05 if "bfloat16" in name else ROUNDING) and not first["crossing_targets"]
    assert first["verdict"] == "isolated", first["text"]
    assert first["steps"] == STEPS and "verdict" not in first["unguarded"]
    for own in by_rank:
        assert own["updates"] == STEPS and own["state"] == own["unguarded"]["state"]


@pytest.mark.parametrize(("ranks", "name", "code", "updates", "fix"), FAULTY)
def test_a_fault_stops_every_rank_before_its_update(outcome, ranks, name, code, updates, fix):
    by_rank = outcome(ranks, name)
    first = by_rank[0]
    assert first["crossing_targets"] if code == "loss-crosses-boundary" else first["gap"] > 100 * ROUNDING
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


def test_a_loss_that_couples_examples_is_covered_only_where_verl_can_run_it_unpacked(outcome):
    assert outcome(1, "actor-coupled")[0]["coverage"].get(THE_LOSS.phrase) != "not-covered"
    assert outcome(2, "ulysses-actor-coupled")[0]["coverage"][THE_LOSS.phrase] == "not-covered"


@pytest.mark.parametrize(
    ("name", "status", "code"),
    [("actor", 0, None), ("sft-lfm2", 1, "crosses-boundary"), ("sft-lfm2-one-a-row", 3, "one-example")],
)
def test_the_trainer_command_judges_the_first_step_and_writes_nothing(data, tmp_path, name, status, code):
    done = run("verl", "-m", "probes.trainer", "--json", "--no-figures", *script(data, "fit", name), cwd=tmp_path)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    report = probes.Report.from_dict(json.loads(done.stdout))
    assert report.environment["packing"]["stack"] == "verl"
    assert code is None or code in report["train"].codes
    assert not (tmp_path / "output").exists()


def test_the_guard_command_stops_at_a_later_fault(data, tmp_path):
    done = run("verl", "-m", "probes.guard", *script(data, "fit", "sft-targets-cross-later"), cwd=tmp_path)
    assert done.returncode == 1 and "Stopped before the update of step 3" in done.stderr, done.stderr[-3000:]
    report = probes.Report.from_dict(probes.read_record(tmp_path / "output" / "probes"))
    assert "loss-crosses-boundary" in report["train"].codes

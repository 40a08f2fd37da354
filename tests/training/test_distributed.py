"""Two real processes on gloo, over loopback."""

import json
import sys

import pytest

from fixtures.workers.real_kernels import stack_environment
from fixtures.workers.two_ranks import on_two_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.mark.parametrize(
    "launcher, kind",
    [
        pytest.param("torchrun", "ddp", marks=pytest.mark.slow),
        pytest.param("torchrun", "fsdp", marks=pytest.mark.long),
        pytest.param("accelerate", "ddp", marks=pytest.mark.long),
        pytest.param("accelerate", "fsdp", marks=pytest.mark.long),
    ],
)
def test_two_ranks(launcher, kind, tmp_path):
    for seen in on_two_ranks("fixtures.workers.ranks", tmp_path, "before", kind, launcher=launcher):
        assert seen["verdicts"] == ["isolated"] * 4
        assert "weights" in seen["plain"]
        assert seen["plain"] == seen["checked"] == seen["guarded"]
        assert seen["leak"] == {"stopped": 0, "rank": 1}
        batches, lost = seen["counts"]
        assert batches["audited"] == batches["total"] and lost == 0
        assert len(list((tmp_path / "run").rglob("report.json"))) == 1


@pytest.mark.long
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks_probe_and_stop_together_during_the_run(kind, tmp_path):
    for seen in on_two_ranks("fixtures.workers.ranks", tmp_path, "during", kind):
        assert "weights" in seen["plain"] and seen["plain"] == seen["guarded"]
        assert seen["watched"]["steps"] == 3 and seen["watched"]["spot_checks"] >= 2
        assert seen["stopped"] == [2, 2]


@pytest.mark.slow
def test_a_row_that_is_split_over_ranks_gets_no_verdict(tmp_path):
    for seen in on_two_ranks("fixtures.workers.sharded", tmp_path, "split"):
        assert [(each["verdict"], "part of the row" in each["text"]) for each in seen["split"]] == [
            ("inconclusive", True)
        ] * 4


@pytest.mark.slow
def test_all_ranks_go_on_together_after_one_failed(tmp_path):
    reasons = {"guarded_step": "no room for the loss", "checked_trainer": "no room for the epoch"}
    for seen in on_two_ranks("fixtures.workers.one_rank_fails", tmp_path):
        for judge, reason in reasons.items():
            failed, again = seen[judge]
            assert failed["verdict"] == "inconclusive" and reason in failed["text"], failed
            assert again["verdict"] == "isolated", again


@pytest.mark.slow
@pytest.mark.parametrize("use", ["check", "check_step"])
def test_a_rank_exits_cleanly_while_gloo_still_frees_a_collective(use, tmp_path):
    assert on_two_ranks("fixtures.workers.late_exit", tmp_path, use) == ["isolated"] * 2


@pytest.mark.stack
@pytest.mark.parametrize(
    "kind", ["fsdp2", "fsdp2-mixed", "fsdp1", "fsdp1-own-parameters", "tensor-parallel", "zero2", "zero3"]
)
def test_a_sharded_model_as_it_stands(kind, tmp_path):
    variables = stack_environment() if kind.startswith("zero") else {}
    for rank, found in enumerate(on_two_ranks("fixtures.workers.sharded", tmp_path, kind, variables=variables)):
        seen, by_itself = found[kind], kind == "zero2"
        wanted = dict.fromkeys(("clean", "clean in bfloat16", "checkpointed", "captured"), "isolated")
        wanted |= {"crossing labels": "leaks", "detached": "leaks", "5% off in bfloat16": "differs"}
        wanted |= {"naive on rank 1": "leaks" if rank else "isolated"}
        wanted |= {"one rank fails": "isolated" if by_itself and not rank else "inconclusive"}
        assert {name: seen[name]["verdict"] for name in wanted} == wanted, seen
        assert "explanation-failed" not in json.dumps(seen)
        assert [name.rpartition(".")[2] for name in seen["detached"]["modules"]] == ["mlp"]
        assert by_itself or "Rank 1 failed: RuntimeError: the disk is full" in seen["one rank fails"]["text"]
        assert seen["plain"] == seen["checked"] and seen["without a failure"] == seen["after the failure"]
        assert seen["gathered in a check"] <= seen["gathered in training"]
        assert by_itself or seen["gathered in a check"] < 6
        assert [each["verdict"] for each in seen["trainer"]] == ["isolated"] * 2, seen["trainer"]
        assert [each["verdict"] for each in seen["trainer, leaking on rank 1"]] == ["leaks"] * 2
        named = "Not covered: parameter gradients" in seen["trainer"][0]["text"]
        assert named == kind.startswith(("fsdp1", "zero3"))


@pytest.mark.parametrize(
    "kinds",
    [
        pytest.param("ddp reentrant-ddp fsdp2", marks=pytest.mark.long),
        pytest.param("fsdp1", marks=pytest.mark.stack),
        pytest.param("zero3", marks=pytest.mark.stack),
    ],
)
def test_a_repaired_model_trains_as_its_examples_do_alone(kinds, tmp_path):
    variables = stack_environment() if kinds == "zero3" else {}
    for seen in on_two_ranks("fixtures.workers.repaired_ranks", tmp_path, *kinds.split(), variables=variables):
        assert "ddp" not in kinds or seen.pop("guarded") == ["isolated", True, 2]
        assert len(seen) == 4 * len(kinds.split())
        for name, found in seen.items():
            assert found["remedy"] == ("modules" if "lfm2" in name else "backbone"), seen
            assert found["verdict"] == "isolated" and found["gap"] < 1e-3, seen

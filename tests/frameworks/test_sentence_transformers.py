"""The real SentenceTransformerTrainer, which flattens its batches under flash attention."""

import json

import pytest

from fixtures.stacks.environment import reported, run

pytestmark = pytest.mark.frameworks
STACK = "sentence-transformers"
FIXTURE = "fixtures.stacks.sentence_transformers"


def test_check_trainer_agrees_with_each_text_alone(tmp_path):
    seen = reported(run(STACK, "-m", FIXTURE, tmp_path, "check"))
    assert sum(case["gap"] > 1e-3 for case in seen.values()) == 3
    for case in seen.values():
        if case["gap"] > 1e-3:
            assert case["verdicts"][0] in ("leaks", "differs") and "unpad_inputs = False" in case["text"], case
        else:
            assert set(case["verdicts"]) == {"isolated"} and "Not covered" not in case["text"], case
    assert "not packed" in seen["not flattened"]["text"]


def test_the_guard_changes_nothing_and_stops_a_later_fault(tmp_path):
    seen = reported(run(STACK, "-m", FIXTURE, tmp_path, "guard"))
    assert seen["same weights"] and seen["status"] == 0 and seen["stopped after"] == 2


@pytest.mark.parametrize("case, status", [("sound", 0), ("no boundaries", 1)])
def test_the_command_flattens_as_a_gpu_would(case, status, tmp_path):
    from fixtures.stacks.data import write_checkpoint

    write_checkpoint(tmp_path / "modernbert", "modernbert")
    words = ["-m", "probes.trainer", "--json", "--no-figures", "-m", FIXTURE, tmp_path, "train", case]
    done = run(STACK, *words, cwd=tmp_path)
    assert done.returncode == status, done.stderr[-3000:]
    assert json.loads(done.stdout)["results"][0]["measures"]["packed"]

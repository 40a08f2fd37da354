"""`capture` and `check` in real stacks, beside a brute force: `scripts/frameworks && scripts/test -m frameworks`."""

import pytest

from fixtures.stacks.data import write_all
from fixtures.stacks.environment import reported, run

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("data"))


def answers_in(stack, *arguments, cwd):
    return reported(run(stack, "-m", f"fixtures.stacks.captured.{stack.replace('-', '_')}", *arguments, cwd=cwd))


def assert_verdicts(answers, expected):
    """Each verdict is as expected, and the brute force on the model's outputs agrees with it."""
    assert {name: answer["verdict"] for name, answer in answers.items()} == expected, answers
    for answer in answers.values():
        assert answer["gap"] < 1e-4 if answer["verdict"] == "isolated" else answer["gap"] > 1e-3


@pytest.mark.parametrize("backend, kernel", [("flex", "flex_attention"), ("varlen", "varlen_attn")])
def test_torchtitan_under_fsdp2(backend, kernel, data, tmp_path):
    answers = answers_in("torchtitan", data, backend, cwd=tmp_path)
    assert all(f"your {kernel} kernel is not tested" in answer["text"] for answer in answers.values())
    crossing = answers.pop("labels cross")
    assert crossing["verdict"] == "leaks"
    assert "loss-crosses-boundary" in crossing["codes"]
    sound = dict.fromkeys(["sound", "sound, by check"], "isolated")
    assert_verdicts(answers, sound | dict.fromkeys(["positions run on", "positions run on, by check"], "leaks"))


def test_sentence_transformers(data, tmp_path):
    answers = answers_in("sentence-transformers", data, cwd=tmp_path)
    assert_verdicts(answers, {"sound": "isolated", "no boundaries": "leaks", "pooling late": "leaks"})


@pytest.mark.parametrize("stack", ["openrlhf", "verl"])
def test_an_unmodified_convolution_leaks_where_llama_does_not(stack, data, tmp_path):
    assert_verdicts(answers_in(stack, data, cwd=tmp_path), {"llama": "isolated", "lfm2": "leaks"})

"""The real megatron-core: `scripts/frameworks megatron && scripts/test -m frameworks -k megatron`."""

import pytest

from fixtures.stacks.environment import reported, run

pytestmark = pytest.mark.frameworks
ENTRY_POINTS = ["check", "capture", "check_step"]
VERDICTS = {
    "sound": "isolated",
    "sound, tied head": "isolated",
    "sound, offsets": "isolated",
    "no flags": "leaks",
    "no reset_attention_mask": "leaks",
    "no reset_position_ids": "differs",
    "no eod_mask_loss": "leaks",
    "no eod_mask_loss, tied head": "leaks",
    "the kernel ignores the mask": "leaks",
    "an offset late": "leaks",
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    return reported(run("megatron", "-m", "fixtures.stacks.megatron", folder, *ENTRY_POINTS, cwd=folder))


@pytest.mark.parametrize("case", VERDICTS)
def test_the_brute_force_agrees_with_the_table(case, answers):
    gap = answers[case]["gap"]
    assert gap < 1e-5 if VERDICTS[case] == "isolated" else gap > 1e-2


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("case", VERDICTS)
def test_the_verdict_needs_no_word_on_the_embedding_or_the_head(case, entry_point, answers):
    answer = answers[case][entry_point]
    assert answer["verdict"] == VERDICTS[case], answer["text"]


@pytest.mark.parametrize("entry_point", ["check", "capture"])
@pytest.mark.parametrize("case", ["no eod_mask_loss", "no eod_mask_loss, tied head"])
def test_targets_that_cross_are_named(case, entry_point, answers):
    assert "loss-crosses-boundary" in answers[case][entry_point]["codes"]


@pytest.mark.parametrize("case", ["sound", "sound, tied head", "sound, offsets"])
def test_a_sound_loss_is_the_same_unpacked(case, answers):
    packed, unpacked = answers[case]["check"]["losses"]
    assert unpacked == pytest.approx(packed, rel=1e-5)


def test_a_late_offset_is_found_inside_packed_seq_params(answers):
    answer = answers["an offset late"]["capture"]
    assert "packed_seq_params.cu_seqlens_q" in answer["text"]
    assert "Tried on this batch: isolated" in answer["text"]

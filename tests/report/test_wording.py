"""Results lead with the user's own settings, and state sizes as a reader would."""

import pytest
import torch

import probes
from probes.layout.mode_names import MODES
from probes.measures import percent
from probes.report.comparison import newly_lost_tokens
from probes.report.recipes import CALLS
from probes.report.summary import summarize
from probes.report.wording import inputs_in_words, packing_setting

EXAMPLES = [[5, 6, 7, 8], [9, 10, 11]]


@pytest.mark.parametrize(
    "share, text", [(0, "0%"), (0.59, "59%"), (1.9e-3, "0.2%"), (9.7e-4, "0.1%"), (2.7e-5, "0.003%"), (3e-12, "3e-10%")]
)
def test_a_small_share_is_never_shown_as_zero(share, text):
    assert percent(share) == text


@pytest.mark.parametrize("mode", MODES)
def test_a_modes_line_of_code_names_what_its_batch_holds(mode):
    batch, _ = probes.pack(EXAMPLES, mode)
    for argument in ("position_ids", "attention_mask", "cu_seq_lens_q", "seq_idx"):
        assert (f"{argument}=" in CALLS[mode]) == (argument in batch)
    assert ("use_cache=True" in CALLS[mode]) == batch["use_cache"]


@pytest.mark.parametrize(
    "settings, quoted",
    [
        ({"packing": True, "packing_strategy": "bfd", "collator": "C"}, 'packing=True, packing_strategy="bfd"'),
        ({"packing": False, "packing_strategy": "bfd", "padding_free": True}, "padding_free=True"),
        ({"packing": False, "packing_strategy": "bfd", "collator": "C"}, "packing=False, data_collator=C"),
    ],
)
def test_a_trainers_result_leads_with_its_own_settings(settings, quoted):
    report = probes.Report({"packing": settings}, [probes.Result("train", "isolated")], "trainer")
    assert repr(report).splitlines()[0] == summarize(report.to_dict()).finding == f"Your settings: {quoted}."
    assert packing_setting({}) == ""


def test_the_inputs_of_any_record_are_named_as_arguments():
    inputs = inputs_in_words("no mark of the boundaries, a 2D mask, cache off")
    assert inputs == "no position_ids, a 2D attention_mask, use_cache=False"


def test_a_lower_loss_reads_as_a_symptom():
    result = probes.Result("naive", "leaks", measures={"loss_change": -4.527})
    summary = summarize(probes.Report({}, [result]).to_dict())
    assert "4.5 lower than alone" in summary.rows[0]
    assert any("Lower is a symptom" in note for note in summary.notes)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.filterwarnings("ignore::probes.CoverageWarning")
def test_autocast_is_named_where_it_is_on(enabled):
    model = probes.tiny_twin("llama")
    with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
        result = probes.check(model, *probes.pack(EXAMPLES, "position-ids"), quick=True)
    record = probes.Report({}, [result]).to_dict()
    assert record["environment"].get("autocast") == ("bfloat16" if enabled else None)
    assert ("autocast to bfloat16" in summarize(record).setting) == enabled


@pytest.mark.filterwarnings("ignore::probes.CoverageWarning")
def test_autocast_is_seen_inside_a_step():
    model = probes.tiny_twin("llama")

    def step(examples):
        batch, _ = probes.pack(examples, "position-ids")
        labels = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
        with torch.autocast("cpu", torch.bfloat16):
            return model(**batch, labels=labels).loss

    assert probes.check_step(model, step, EXAMPLES, quick=True).measures["autocast"] == "bfloat16"


def test_compare_says_when_more_tokens_are_lost():
    def record(lost):
        return probes.Report({}, [probes.Result("train", "isolated", measures={"tokens_lost": lost})]).to_dict()

    assert newly_lost_tokens(record(0), record(125)) == ["But train now leaves 125 tokens untrained, where it left 0."]
    assert not newly_lost_tokens(record(125), record(0))

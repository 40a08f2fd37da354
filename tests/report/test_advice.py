"""Advice that is followed to the letter gives the batch that was probed."""

import pytest
import torch
import transformers

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny
from fixtures.builders.trainers import plain_trainer, sft_trainer
from probes.report.recipes import collator_code
from probes.report.summary import summarize

EXAMPLES = [[21, 22, 23, 24, 25], [31, 32, 33], [41, 42, 43, 44]]


def collator_in(code):
    names = {}
    exec(code, names)
    return names["collate"]


@pytest.mark.parametrize("mode", probes.MODES)
@pytest.mark.parametrize("causal, dtype", [(True, "float32"), (False, "bfloat16")])
def test_the_code_for_each_mode_makes_that_modes_batch(mode, causal, dtype):
    code = collator_code(probes.Result(mode, "isolated", measures={"causal": causal}), dtype)
    made = collator_in(code)([{"input_ids": ids} for ids in EXAMPLES])
    wanted, _ = probes.pack(EXAMPLES, mode, causal=causal, dtype=getattr(torch, dtype))
    assert (made.pop("labels", None) is not None) == causal
    torch.testing.assert_close(made, wanted, rtol=0, atol=0)


def test_the_headline_is_complete_and_its_code_and_setting_are_isolated_in_a_trainer():
    report = probes.survey(tiny(), examples=EXAMPLES, modes=["position-ids", "position-ids-masked"], explain=False)
    summary = summarize(report.to_dict())
    assert all(words in summary.conclusion for words in ("position_ids", "no attention_mask", "use_cache=False"))
    assert "DataCollatorWithFlattening()" in summary.how
    assert summary.conclusion.startswith('Use packing=True, packing_strategy="bfd"')
    assert summary.code in repr(report.to_dict()) and "def collate" in report._repr_html_()
    for collator in (collator_in(summary.code), transformers.DataCollatorWithFlattening()):
        assert probes.check_trainer(plain_trainer(collator=collator), strict=True).status == 0


def test_a_fix_says_which_mode_it_starts_from():
    report = probes.survey(tiny(), examples=EXAMPLES, modes=["position-ids-masked"], explain=False)
    conclusion = summarize(report.to_dict()).conclusion
    assert (
        "(the mode position-ids-masked), and make this change" in conclusion and "Remove attention_mask" in conclusion
    )


def test_a_fix_names_all_that_its_trial_changed():
    result = probes.check(tiny("mistral", sliding_window=8), batch_for("varlen") | batch_for("block-mask"), LENGTHS)
    fix = next(each.fix for each in result.findings if each.tried == "isolated")
    assert "no attention_mask" in fix and "Leave out cu_seq_lens_k, cu_seq_lens_q" in fix


@pytest.mark.parametrize("images", [False, True])
def test_who_trains_an_image_text_model_on_text_is_told_of_text_only(images):
    model = probes.tiny_twin("gemma3", images=images)
    report = probes.survey(model, modes=["position-ids"], images=images, explain=False, try_fixes=False)
    assert bool(report.status) == images == ("--text-only" in summarize(report.to_dict()).conclusion), report


def test_the_worst_example_is_one_that_has_a_loss():
    result = probes.check(tiny(), *probes.pack([[21, 22, 23, 24, 25], [31, 32, 33], [41]], "naive"))
    assert result.measures["worst_pair"] == [2, 1]
    only_a_token = probes.check(tiny(), *probes.pack([[21, 22, 23], [41]], "naive"))
    assert only_a_token.measures["worst_pair"] == [2, 1]


def test_wrapped_rows_are_first_told_trls_own_setting():
    result = probes.check_trainer(sft_trainer(packing=True, packing_strategy="wrapped"), quick=True)["train"]
    fixes = [finding.fix for finding in result.findings if finding.severity == "error" and finding.fix]
    assert len(fixes) > 1 and all(fix.startswith('Set packing_strategy="bfd"') for fix in fixes), result

import pytest
import torch

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny, twin
from fixtures.faults import hidden_cases, planting


def cause(result):
    (found,) = (finding for finding in result.findings if finding.fix and finding.severity == "error")
    return found


@pytest.mark.parametrize("mode", ["block-mask", "naive"])
def test_modernbert_is_mended_by_a_mask_for_each_kind_of_layer(mode):
    found = cause(probes.check(hidden_cases.modernbert(True).model, batch_for(mode, causal=False), LENGTHS))
    assert found.tried == "isolated" and "sliding_attention" in found.fix


def test_roberta_with_no_boundaries_is_not_blamed_for_ignoring_them():
    found = cause(probes.check(tiny("roberta"), batch_for("naive"), LENGTHS))
    assert (found.code, found.tried) == ("no-boundaries", "isolated") and "restart at 2" in found.fix


def test_a_fix_that_stops_the_leak_is_given_even_with_no_verdict():
    def only_packed(model, batch):
        assert batch["input_ids"].shape[1] == 40
        return model(**batch)

    found = cause(probes.check(tiny(), batch_for("position-ids-masked"), LENGTHS, call=only_packed))
    assert (found.code, found.tried) == ("mask-hides-positions", "inconclusive")


def test_a_trial_with_no_answer_is_no_failed_fix():
    def blind_without_the_mask(model, batch):
        logits = model(**batch).logits
        return logits if batch.get("attention_mask", logits).ndim == 2 else logits.detach()

    found = cause(probes.check(tiny(), batch_for("position-ids-masked"), LENGTHS, call=blind_without_the_mask))
    assert found.code == "cause-unknown" and "no answer" in found.message and "did not fix" not in found.message


def test_a_shift_inside_an_attention_module_is_not_called_attention():
    model = tiny()
    attention = model.model.layers[1].self_attn
    attention.register_forward_hook(lambda module, args, output: (output[0] + planting.previous(output[0]), None))
    found = cause(probes.check(model, batch_for(), LENGTHS))
    assert (found.code, found.module) == ("state-carried-over", "model.layers.1.self_attn")


def test_outputs_that_turn_nan_name_their_module():
    model = planting.after_mlp(twin("llama"), lambda hidden: hidden * torch.nan, layer=0)
    result = probes.check(model, batch_for(), LENGTHS)
    assert (result.codes[0], result.findings[0].module) == ("non-finite", "model.layers.0.mlp")

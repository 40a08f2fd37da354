import json

import numpy as np
import pytest
import torch

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny, twin
from fixtures.faults import planting
from probes.diagnosis.explain import maps
from probes.runtime.kernels import reference_kernels

FLASH = "flash_attention_2"
FLEX = "flex_attention"
TWO_ROWS = [[9, 6], [4, 11]]
BACKENDS = ["sdpa", "eager", FLASH, FLEX]


def one_pad_token(mode):
    return batch_for(mode, width=41) | {"attention_mask": (torch.arange(41) < 40).long()[None]}


def second_from_one():
    batch = batch_for()
    batch["position_ids"][0, 9:15] += 1
    return batch


@pytest.mark.parametrize(
    "batch, lengths, flash, sdpa",
    [
        (batch_for(), LENGTHS, "isolated", "isolated"),
        (batch_for("position-ids-cached"), LENGTHS, "isolated", "leaks"),
        (batch_for("position-ids-masked"), LENGTHS, "isolated", "leaks"),
        (batch_for("segment-mask"), LENGTHS, "isolated", "leaks"),
        (one_pad_token("position-ids"), LENGTHS, "leaks", "leaks"),
        (one_pad_token("varlen"), LENGTHS, "leaks", "leaks"),
        (batch_for(lengths=TWO_ROWS), TWO_ROWS, "leaks", "isolated"),
        (batch_for("varlen", TWO_ROWS), TWO_ROWS, "isolated", "isolated"),
        (batch_for("varlen") | {"position_ids": None}, LENGTHS, "isolated", "leaks"),
        (second_from_one(), LENGTHS, "leaks", "isolated"),
    ],
)
@pytest.mark.sampled(7, rest="long")
def test_flash_dispatch_against_sdpa(batch, lengths, flash, sdpa):
    result = probes.check(tiny(attn=FLASH), batch, lengths, explain=True)
    assert result.verdict == flash and "reference kernel" in result.measures["stand_ins"][0]
    assert (result.measures["attention_crossing"] > 0) == (flash == "leaks")
    assert flash == "isolated" or "isolated" in [finding.tried for finding in result.findings]
    assert probes.check(tiny(), batch, lengths).verdict == sdpa


@pytest.mark.parametrize("backend", [FLASH, FLEX])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
def test_reference_kernels_compute_what_eager_does(backend, model_type):
    batch = batch_for()
    with reference_kernels(backend, torch.device("cpu")):
        logits = twin(model_type, backend)(**batch).logits
    torch.testing.assert_close(logits, twin(model_type, "eager")(**batch).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode, verdict", [("naive", "leaks"), ("varlen", "isolated"), ("block-mask", "isolated")])
@pytest.mark.sampled(2, rest="long")
def test_flex(mode, verdict):
    assert probes.check(tiny(attn=FLEX), batch_for(mode), LENGTHS).verdict == verdict


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.sampled(2, rest="long")
def test_attention_shares_match_the_models_own_maps(backend):
    batch = batch_for("naive")
    weights = torch.cat(tiny(attn="eager")(**batch, output_attentions=True).attentions).detach()
    owner = torch.arange(4).repeat_interleave(torch.tensor(LENGTHS))
    other = owner[:, None] != owner
    sinks = (batch["input_ids"][0] == 2) | (batch_for()["position_ids"][0] == 0)
    result = probes.check(tiny(attn=backend), batch, LENGTHS, explain=True)
    attention = result.evidence["attention"]
    for key, cells in (("crossing", other), ("sinks", other & sinks)):
        found = [layer[key] for layer in attention["layers"]]
        np.testing.assert_allclose(found, (weights * cells).sum(-1).mean(-1), rtol=0.01)
    uniform = (other.tril().sum(1) / torch.arange(1, 41)).mean()
    assert result.measures["attention_if_uniform"] == pytest.approx(float(uniform), rel=0.01)
    assert attention["capture_error"] < 1e-5
    assert [layer["future"] for layer in attention["layers"]] == [[0.0] * 4] * 3
    assert json.loads(json.dumps(result.evidence)) == result.evidence


@pytest.mark.long
def test_one_leaking_cell_survives_shrinking():
    lengths = [500, 400, 300]
    model = planting.edit_attention(tiny(), planting.open_cell(1000, 17))
    attention = probes.check(model, batch_for(lengths=lengths), lengths, explain=True).evidence["attention"]
    step = attention["map"]["step"]
    assert step > 1
    assert np.argwhere(maps.from_json(attention["map"]) > maps.CROSSED).tolist() == [[1000 // step, 17 // step]]
    assert [(query, key, layer) for query, key, _, layer, _ in attention["strongest"]] == [(1000, 17, 1)]


def test_losses_and_influence_match_the_plain_computation():
    model = tiny()
    batch = batch_for("naive")
    result = probes.check(model, batch, LENGTHS, explain=True)
    ids = batch["input_ids"]
    packed = model(**batch).logits[0, 9:14].log_softmax(-1)
    alone = model(ids[:, 9:15]).logits[0, :-1].log_softmax(-1)
    for how, log_probs in (("packed", packed), ("alone", alone)):
        expected = -log_probs[range(5), ids[0, 10:15]].detach()
        np.testing.assert_allclose(result.evidence["losses"]["2"][how], expected, rtol=0.01)
    assert result.measures["kl_divergence"] >= float((alone.exp() * (alone - packed)).sum(-1).mean().detach()) - 1e-5
    matrix = np.array(result.evidence["influence"]["matrix"])
    assert not np.triu(matrix, 1).any() and matrix[np.tril_indices(4)].all()
    assert any(result.evidence["attributions"]["values"])

"""The verdicts that brute force gave on real checkpoints."""

import pytest

import probes
from probes.studies.survey import choose_examples

pytestmark = pytest.mark.hub
ISOLATED = {"position-ids", "varlen", "block-mask"}


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("name, rotary", [("distilbert/distilgpt2", False), ("EleutherAI/pythia-70m", True)])
@pytest.mark.slow
@pytest.mark.sampled(4, rest="long")
def test_modes(name, rotary, backend):
    model, tokenizer = probes.load(name, attn=backend, device="cpu")
    examples = choose_examples(model.config, tokenizer)
    expected = {mode: "isolated" if mode in ISOLATED else "leaks" for mode in probes.MODES}
    expected["bool-mask"] = "isolated" if backend == "sdpa" else "leaks"
    expected["block-mask-only"] = "isolated" if rotary else "differs"
    results = {mode: probes.check(model, *probes.pack(examples, mode), diagnose=False) for mode in probes.MODES}
    assert {mode: result.verdict for mode, result in results.items()} == expected
    assert ("sees-future" in results["bool-mask"].codes) == (backend == "eager")

    batch, lengths = probes.pack(examples, "bool-mask")
    batch["attention_mask"] = batch["attention_mask"].float()
    assert {"crosses-boundary", "sees-future"} <= set(probes.check(model, batch, lengths, diagnose=False).codes)


@pytest.mark.slow
def test_eos_does_not_block_a_planted_fact():
    report = probes.survey(*probes.load("distilbert/distilgpt2", device="cpu"), modes=["naive", "position-ids"])
    leaking, isolated = (result.measures["planted_fact"] for result in report)
    assert leaking["packed"] > 100 * leaking["alone"]
    assert isolated["packed"] == pytest.approx(isolated["alone"], rel=0.2)

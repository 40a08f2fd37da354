import pickle
import random
import warnings

import pytest
import torch
import transformers

import probes
from fixtures.builders.models import LENGTHS, Plain, batch_for, tiny
from fixtures.faults import hidden_cases, output_cases, planting
from fixtures.faults.cases import Setup
from probes.runtime import budget


def check(setup, **more):
    return probes.check(setup.model, setup.batch, setup.lengths, **setup.options | more)


def states(result):
    return {entry["part"]: entry["state"] for entry in result.measures["coverage"]}


def labelled():
    batch = batch_for()
    labels = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    return Setup(tiny().model, batch | {"labels": labels})  # A backbone computes no loss.


def undeclared():
    given = batch_for("bool-mask")
    return Setup(
        Plain(), {"tokens": given["input_ids"], "input_pos": given["position_ids"], "mask": given["attention_mask"]}
    )


GAPS = {
    "the loss": labelled,
    "output pooler_output": lambda: Setup(
        transformers.BertModel(tiny("bert").config).eval(), batch_for("block-mask", causal=False)
    ),
    "output attentions[*]": lambda: Setup(tiny(attn="eager"), batch_for() | {"output_attentions": True}),
    "output[1]": lambda: output_cases.second_output(lambda m, z, x: (z, z.argmax(-1)))(False),
    "the entry of output log_probs at each boundary": lambda: output_cases.scores(output_cases.one_short)(False),
    "whether output[1] sees the next token": lambda: output_cases.returning(
        lambda m, h, ids, at: (h, (h * (at > 0)[..., None])[:, 1:])
    )(False),
    "input grid": lambda: Setup(tiny(), batch_for() | {"grid": torch.ones(7, 3, dtype=torch.long)}),
    "seeing later tokens": undeclared,
    "examples longer than sliding_window": lambda: Setup(tiny("mistral", sliding_window=64)),
    "what the quick check skips": lambda: Setup(tiny(), options={"quick": True}),
    "the model's other random choices": lambda: hidden_cases.noisy(lambda h: h * random.choice([1, 2]))(False),
}


@pytest.mark.parametrize("part", GAPS)
@pytest.mark.sampled(2, rest="long")
def test_what_is_not_covered_is_named_everywhere(part, tmp_path):
    with pytest.warns(probes.CoverageWarning) as caught:
        result = check(GAPS[part]())
    assert (result.verdict, result.status, result.not_covered) == ("isolated", 0, [part])
    assert [
        (part in str(each.message), each.filename) for each in caught if each.category is probes.CoverageWarning
    ] == [(True, __file__)]
    assert f"Not covered: {part}." in repr(result).splitlines()[1]

    strict = check(GAPS[part](), strict=True)
    assert (strict.verdict, strict.status) == ("inconclusive", 3)
    assert part in repr(strict).splitlines()[1]
    probes.Report({}, [strict]).save(tmp_path)
    assert probes.Report.from_dict(probes.read_record(tmp_path)).status == 3
    assert "not covered</th>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("mode", ["position-ids", "varlen", "block-mask"])
def test_a_call_that_is_covered_whole_passes_strict_in_silence(mode):
    with warnings.catch_warnings():
        warnings.simplefilter("error", probes.CoverageWarning)
        result = probes.assert_isolated(tiny(attention_dropout=0.1).train(), batch_for(mode), LENGTHS, strict=True)
    tensors = [f"input {key}" for key, value in batch_for(mode).items() if torch.is_tensor(value)]
    assert {states(result)[part] for part in [*tensors, "output logits"]} == {"probed"}
    assert states(result)["the head"] == states(result)["random draws when each example runs alone"] == "stand-in"


def test_strict_never_softens_a_leak():
    setup = labelled()
    del setup.batch["position_ids"]
    assert check(setup, strict=True).status == 1


def test_the_error_carries_the_result():
    with pytest.raises(AssertionError) as failure:
        probes.assert_isolated(tiny(), batch_for("naive"), LENGTHS)
    assert pickle.loads(pickle.dumps(failure.value)).result.verdict == "leaks"


def test_an_error_comes_before_the_all_clear():
    batch = batch_for()
    _, first, *rest = repr(probes.check(tiny().model, batch | {"labels": batch["input_ids"]}, LENGTHS)).splitlines()
    assert first.startswith("ERROR") and "labels-cross-boundary" in first
    assert any(line.startswith("isolated") for line in rest)


def test_an_input_that_every_example_reads_needs_an_owner():
    model = tiny("gpt2", add_cross_attention=True)
    result = probes.check(model, batch_for() | {"encoder_hidden_states": torch.randn(1, 7, 48)}, LENGTHS)
    assert (result.verdict, result.codes[0]) == ("inconclusive", "input-without-owner")
    assert "examples 1, 2, 3 and 4" in result.findings[0].message
    shared = torch.randn(1, 7, 48)
    assert probes.check(model, batch_for(), LENGTHS, call=lambda m, b: m(**b, encoder_hidden_states=shared))


def test_a_difference_from_solo_is_not_blamed_on_the_model_while_an_argument_is_not_understood():
    def by_tens(model, batch):
        positions = torch.cat([torch.arange(length) for length in batch["tens"] // 10])
        return model(batch["input_ids"], position_ids=positions[None, -batch["input_ids"].shape[1] :], use_cache=False)

    batch = {"input_ids": batch_for()["input_ids"], "tens": torch.tensor([90, 60, 200, 50, 0])}
    result = probes.check(tiny("gpt2"), batch, LENGTHS, call=by_tens)
    assert (result.verdict, result.codes) == ("inconclusive", ["input-without-owner"])


def test_layerdrop_at_a_rate_of_zero_leaves_nothing_out():
    assert probes.check(tiny("opt", ffn_dim=64).train(), batch_for(), LENGTHS, strict=True)


@pytest.fixture
def costly(monkeypatch):
    monkeypatch.setattr(budget, "_FREE_ON_A_CPU", 0)


def test_a_partial_swap_says_so_and_strict_completes_it(costly):
    setup = Setup(tiny(), batch_for(lengths=[7] * 40), [7] * 40)
    partial = check(setup)
    whole = check(setup, strict=True)
    assert partial.status == whole.status == 0
    assert partial.measures["swap_pairs"] < whole.measures["swap_pairs"] == 1560
    assert (len(partial.not_covered), whole.not_covered) == (1, [])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled(3, rest="long")
def test_a_partial_swap_finds_a_faint_read_six_examples_back(seed, costly):
    model = planting.after_mlp(tiny(), hidden_cases.six_back(1e-5))
    assert probes.check(model, batch_for(lengths=[7] * 40), [7] * 40, diagnose=False, seed=seed).codes == [
        "crosses-boundary"
    ]


@pytest.mark.parametrize("source", range(8))
@pytest.mark.usefixtures("no_repair_search")
@pytest.mark.sampled(4, rest="long")
def test_a_strong_leak_in_a_pair_that_swap_left_out_is_still_a_leak(source, costly):
    model = planting.after_mlp(tiny(), planting.copy_token(7 * source + 4, 7 * 20 + 1))
    result = probes.check(model, batch_for(lengths=[7] * 40), [7] * 40)
    assert result.codes[0] == "crosses-boundary" and "sees-future" not in result.codes
    assert result.measures["worst_pair"] == [21, source + 1]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("basis", [0, 1], ids=["from the example's start", "from the row's"])
def test_a_chunk_edge_is_found_on_every_seed_with_the_fewest_passes(basis, seed, costly):
    setup = hidden_cases.look_ahead(lambda *counts: counts[basis] % 64 == 63, detach=bool(seed % 2))(True)
    assert check(setup, seed=seed, diagnose=False).codes == ["sees-future"]


def test_measures_are_given_only_where_they_were_measured():
    cut_off = tiny()
    cut_off.model.norm.register_forward_hook(lambda module, args, output: output.detach())
    blind = probes.check(cut_off, batch_for(), LENGTHS).measures
    assert blind["gradient_pairs"] == 0 and "gradient_share" not in blind
    assert "gradient_share" not in probes.check(tiny(), batch_for("naive"), LENGTHS, diagnose=False).measures
    quick = probes.check(tiny(), batch_for(), LENGTHS, quick=True).measures
    assert (quick["pairs"], quick["gradient_pairs"], quick["gradient_share"]) == (12, 8, 0)

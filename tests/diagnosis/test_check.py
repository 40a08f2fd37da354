import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import probes
from fixtures.builders.models import LENGTHS, Plain, batch_for, tiny
from fixtures.faults import planting
from fixtures.faults.cases import MANY, half
from fixtures.oracles.pairs import leaking_pairs
from probes.layout.layout import Layout

MODEL = tiny(num_hidden_layers=2)
layouts = st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=4), min_size=1, max_size=3)


@given(layouts.filter(lambda rows: sum(map(len, rows)) > 1 and max(map(max, rows)) > 1), st.data())
def test_all_pairs_probe_agrees_with_one_backward_pass_each(lengths, data):
    batch = batch_for("block-mask", lengths)
    layout = Layout.parse(lengths, batch["input_ids"].shape)
    cells = (layout.real[:, :, None] & layout.real[:, None] & ~layout.allowed(causal=False)).nonzero().tolist()
    for row, query, key in data.draw(st.lists(st.sampled_from(cells), max_size=3)) if cells else ():
        batch["attention_mask"][row, 0, query, key] = 0
    expected = leaking_pairs(MODEL, batch, layout.owner)
    result = probes.check(MODEL, batch, lengths)
    assert result.verdict == ("leaks" if expected else "isolated")
    assert result.measures.get("leaking_pairs", []) == expected


def test_one_pair_among_640_examples_is_found_in_few_backward_passes():
    model = tiny(num_hidden_layers=2)
    backward = []
    planting.after_mlp(model, planting.copy_token(3 * 17, 3 * 601, detach=False))

    def counted(module, args, output):
        if output.requires_grad:
            output.register_hook(lambda _: backward.append(1))

    model.model.norm.register_forward_hook(counted)
    result = probes.check(model, batch_for(lengths=[3] * 640), [3] * 640, diagnose=False)
    assert result.verdict == "leaks"
    assert len(backward) == result.measures["passes"]["backward"] < 20


def test_a_stray_cell_among_many_examples_is_named():
    batch = batch_for("block-mask", MANY)
    batch["attention_mask"][0, 0, 100, 13] = 0
    measures = probes.check(tiny(num_hidden_layers=1), batch, MANY).measures
    assert measures["leaking_pairs"] == [[26, 4]]
    assert measures["worst_tokens"] == {"reader": [0, 100], "source": [0, 13]}
    assert measures["reach"] == 2


def test_a_wide_leak_says_its_pairs_are_partial():
    measures = probes.check(MODEL, batch_for("naive", MANY), MANY).measures
    assert not measures["leaking_pairs_complete"]
    readers = {reader for reader, _ in measures["leaking_pairs"]}
    assert 1 < len(readers) <= 12
    assert measures["leaking_pairs"] == [[reader, source] for reader in sorted(readers) for source in range(1, reader)]


@pytest.mark.usefixtures("no_repair_search")
def test_a_detached_leak_is_traced_to_its_tokens():
    model = planting.after_mlp(tiny(), planting.copy_token(4, 17), layer=2)
    measures = probes.check(model, batch_for(), LENGTHS).measures
    assert measures["leaking_pairs"] == [[3, 1]]
    assert measures["worst_tokens"]["reader"] == [0, 17]


@pytest.mark.parametrize("mode, verdict", [("position-ids", "isolated"), ("naive", "leaks")])
class TestAnyBatchAsItStands:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @pytest.mark.sampled(2, rest="long")
    def test_autocast(self, mode, verdict, dtype):
        with torch.autocast("cpu", dtype=dtype):
            result = probes.check(MODEL, batch_for(mode), LENGTHS)
        assert (result.verdict, result.measures["dtype"]) == (verdict, str(dtype).removeprefix("torch."))

    @pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
    def test_gradients_switched_off(self, mode, verdict, context):
        with context():
            assert probes.check(MODEL, batch_for(mode), LENGTHS).verdict == verdict

    def test_embeddings_in_place_of_ids(self, mode, verdict):
        batch = batch_for(mode)
        batch["inputs_embeds"] = MODEL.get_input_embeddings()(batch.pop("input_ids"))
        result = probes.check(MODEL, batch, LENGTHS, explain=True)
        assert result.verdict == verdict and "explanation-failed" not in result.codes

    def test_rows_with_padding(self, mode, verdict):
        lengths = [[9, 6, 11], [4, 12]]
        result = probes.check(MODEL, batch_for(mode, lengths), lengths, explain=True)
        assert result.verdict == verdict and "explanation-failed" not in result.codes

    def test_backbone_without_a_head(self, mode, verdict):
        assert probes.check(MODEL.model, batch_for(mode), LENGTHS, explain=True).verdict == verdict

    @pytest.mark.parametrize("how", ["wrapper", "in place", "forward"])
    @pytest.mark.sampled(2, rest="long")
    def test_compiled(self, mode, verdict, how):
        model = tiny(num_hidden_layers=1)
        batch = batch_for(mode)
        if how == "wrapper":
            model = torch.compile(model, backend="aot_eager")
        elif how == "in place":
            model.compile(backend="aot_eager")
        else:
            model.forward = torch.compile(model.forward, backend="aot_eager")
        expected = model(**batch).logits
        result = probes.check(model, batch, LENGTHS)
        assert result.verdict == verdict and "stand-in" in result.codes
        attention = [name for name, _ in model.named_modules() if name.endswith("self_attn")]
        assert result.measures["modules"] == (attention if verdict == "leaks" else [])
        assert torch.equal(model(**batch).logits, expected)

    @pytest.mark.parametrize("where", ["cpu", "disk"])
    @pytest.mark.sampled(2, rest="long")
    def test_offloaded(self, mode, verdict, where, model_folder, tmp_path):
        if where == "cpu":
            from accelerate import cpu_offload

            model = cpu_offload(tiny(), torch.device("cpu"))
        else:
            places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.norm": "cpu"}
            places |= {"model.layers": "disk", "lm_head": "disk"}
            model, _ = probes.load(model_folder, device="auto", device_map=places, offload_folder=tmp_path)
        assert any(parameter.is_meta for parameter in model.parameters())
        (result,) = probes.survey(model, modes=[mode])
        assert result.verdict == verdict and "explanation-failed" not in result.codes, result
        assert all(parameter.requires_grad for parameter in model.parameters())

    def test_float16_gradients_that_overflow(self, mode, verdict):
        model = half(torch.float16)()
        model.model.embed_tokens.weight.data *= 0.02
        model.model.norm.weight.data *= 300
        assert probes.check(model, batch_for(mode), LENGTHS).verdict == verdict


def test_float16_outputs_that_overflow_give_no_verdict():
    model = planting.after_mlp(half(torch.float16)(), lambda hidden: hidden * 1e4 * 1e4)
    result = probes.check(model, batch_for(), LENGTHS)
    assert (result.verdict, result.status) == ("inconclusive", 1)


def test_interior_padding_by_example_numbers():
    owner = torch.tensor([[-1, 5, 5, 5, -1, -1, 2, 2, 2, 2]])
    layout = Layout.parse(owner, owner.shape)
    batch = {"input_ids": torch.arange(30, 40)[None], "position_ids": layout.offset}
    assert probes.check(MODEL, batch | {"attention_mask": layout.allowed()[:, None]}, owner).verdict == "isolated"


def test_plain_module_with_its_embedding_and_call_named():
    given = batch_for("bool-mask")
    batch = {"x": given["input_ids"], "pos": given["position_ids"], "mask": given["attention_mask"]}
    options = {"embedding": "words", "call": lambda model, b: model(b["x"], b["pos"], b["mask"])}
    result = probes.check(Plain(), batch, LENGTHS, **options)
    assert result.verdict == "isolated" and "causality-undeclared" in result.codes
    running_on = batch | {"pos": torch.arange(40)[None]}
    assert probes.check(Plain(), running_on, LENGTHS, **options).measures["modules"] == ["positions"]


@pytest.mark.usefixtures("no_repair_search")
def test_causal_overrides_what_the_model_declares():
    model = tiny("bert")
    batch = batch_for("block-mask", causal=False)
    assert "sees-future" in probes.check(model, batch, LENGTHS, causal=True).codes
    assert probes.check(model, batch, LENGTHS).measures["causal"] is False


def test_a_check_that_could_not_have_failed_is_inconclusive():
    assert probes.check(MODEL, batch_for(lengths=[12]), [12]).verdict == "inconclusive"
    only_eos = batch_for() | {"input_ids": torch.full((1, 40), 2)}
    assert "dead-swap" in probes.check(MODEL, only_eos, LENGTHS).codes
    unheld = planting.after_mlp(tiny(), lambda hidden: hidden + torch.tensor(np.random.randn(*hidden.shape)).float())
    assert probes.check(unheld, batch_for(), LENGTHS).verdict == "inconclusive"


def test_a_delimiter_that_no_config_names_stays_although_rows_end_without_it():
    model = planting.BoundariesFromEos(tiny(eos_token_id=3))
    lengths = [[9, 17], [14, 12]]
    ids = batch_for(lengths=lengths)["input_ids"]
    ids[:, -1] = torch.tensor([77, 78])
    assert probes.check(model, {"input_ids": ids}, lengths)


def test_lengths_under_a_window_are_warned_of():
    assert "under-threshold" in probes.check(tiny("mistral", sliding_window=64), batch_for(), LENGTHS).codes


def test_a_refusal_is_quoted():
    result = probes.check(tiny("bloom", attn="eager"), batch_for("block-mask"), LENGTHS)
    assert (result.verdict, result.status) == ("unsupported", 3)
    assert "Error" in result.findings[0].message


def test_assert_isolated():
    assert probes.assert_isolated(MODEL, batch_for(), LENGTHS).verdict == "isolated"
    with pytest.raises(AssertionError, match="(?s)LEAKS.*self_attn.*Tried on this batch: isolated"):
        probes.assert_isolated(MODEL, batch_for("naive"), LENGTHS)
    batch = batch_for()
    with pytest.raises(AssertionError, match="labels-cross-boundary"):
        probes.assert_isolated(MODEL, batch | {"labels": batch["input_ids"]}, LENGTHS)
    with pytest.raises(AssertionError, match="one example"):
        probes.assert_isolated(MODEL, batch, [40])


@pytest.mark.parametrize(
    "lengths, message",
    [
        ([30, 30], "add up to 60"),
        ([[9], [6]], "2 row"),
        ([9, 0], "1 or more"),
        ([4.5], "whole number"),
        ([], "must list"),
        (torch.zeros(2, 3, dtype=torch.long), "batch's shape"),
        (torch.full((1, 40), -1), "every token is padding"),
    ],
)
def test_bad_lengths_are_refused(lengths, message):
    with pytest.raises(probes.InputError, match=message):
        probes.check(MODEL, batch_for(), lengths)


@pytest.mark.parametrize(
    "name, value",
    [
        *[("seed", bad) for bad in (None, 1.5, "0", 2**70)],
        *[("call", bad) for bad in (3, lambda batch: batch)],
        *[("keep_tokens", bad) for bad in (2, None, ["</s>"])],
        *[(flag, "no") for flag in ("causal", "quick", "strict", "diagnose", "explain")],
        ("causal", torch.ones(3)),
        ("embedding", 3),
        ("tokenizer", "gpt2"),
        ("name", None),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_usage_error(name, value):
    with pytest.raises(probes.InputError, match=name):
        probes.check(MODEL, batch_for(), LENGTHS, **{name: value})


class WithHead(torch.nn.Module):
    """A backbone and a value head, which is recurrent or not. `returns` picks what the forward gives back."""

    def __init__(self, recurrent, returns):
        super().__init__()
        self.backbone = tiny(num_hidden_layers=1).model
        self.returns = returns
        self.head = torch.nn.GRU(48, 1, batch_first=True) if recurrent else torch.nn.Linear(48, 1)

    def forward(self, **batch):
        hidden = self.backbone(**batch).last_hidden_state
        values = self.head(hidden)
        return self.returns(hidden, values[0] if isinstance(values, tuple) else values)


@pytest.mark.parametrize(
    "returns",
    [
        lambda h, v: v,
        lambda h, v: v[..., 0],
        lambda h, v: (h, v),
        lambda h, v: {"logits": h, "v": v},
        lambda h, v: v.sum(),
    ],
    ids=["one wide", "no width", "second", "named", "loss only"],
)
@pytest.mark.usefixtures("no_repair_search")
@pytest.mark.sampled(3)
def test_a_leak_in_a_head_above_the_backbone(returns):
    assert probes.check(WithHead(False, returns), batch_for(), LENGTHS).verdict == "isolated"
    result = probes.check(WithHead(True, returns), batch_for(), LENGTHS)
    assert (result.verdict, result.measures["modules"]) == ("leaks", ["head"])


def test_prompt_tuning():
    from peft import PromptTuningConfig, get_peft_model

    model = get_peft_model(tiny(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    for lengths, verdict in (([[9], [6]], "isolated"), ([[4, 5], [6]], "leaks")):
        ids = batch_for(lengths=lengths)["input_ids"]
        result = probes.check(model, {"input_ids": ids, "attention_mask": (ids != 1).long()}, lengths, explain=True)
        assert result.verdict == verdict and "explanation-failed" not in result.codes, result


def test_torchs_own_encoder_gets_its_mask_mended():
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding(260, 16)
            self.layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

        def forward(self, ids, mask):
            return self.layer(self.words(ids), mask)

    batch = {"ids": batch_for()["input_ids"], "mask": torch.ones(40, 40, dtype=torch.bool).triu(1)}
    result = probes.check(Encoder(), batch, LENGTHS, causal=True)
    assert [(f.code, f.module, f.tried) for f in result.findings if f.fix] == [
        ("mask-open-cells", "layer.self_attn", "isolated")
    ]

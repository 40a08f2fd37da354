"""Capturing a call made in a loop of one's own, however its arguments mark the boundaries."""

from types import SimpleNamespace

import pytest
import torch
import transformers

import probes
from fixtures.builders.models import LENGTHS, Plain, batch_for, tiny
from fixtures.faults.planting import previous
from probes.layout.layout import Layout
from probes.layout.modes import positions


class TakesLengths(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = tiny()

    def forward(self, input_ids, packed_seq_lengths):
        layout = Layout.parse(packed_seq_lengths.tolist(), input_ids.shape)
        return self.model(input_ids, position_ids=positions(layout), use_cache=False)


class TakesOffsets(Plain):
    def forward(self, tokens, packed_seq_params):
        layout = Layout.parse(packed_seq_params.cu_seqlens_q.diff().tolist(), tokens.shape)
        return super().forward(tokens, layout.offset, layout.allowed())


def flash():
    return tiny(attn="flash_attention_2")


def plain_arguments(batch, mask):
    return batch["input_ids"], batch["position_ids"], mask(batch["attention_mask"])


def shapes(lengths):
    """(model, positional arguments, keyword arguments) for a batch that claims these lengths."""
    given, varlen = batch_for("bool-mask", lengths), batch_for("varlen", lengths)
    offsets = SimpleNamespace(cu_seqlens_q=varlen["cu_seq_lens_q"])
    return {
        "an all-ones mask, under flash": (flash, (), batch_for("position-ids-masked", lengths)),
        "lengths": (TakesLengths, (given["input_ids"],), {"packed_seq_lengths": torch.tensor(lengths)}),
        "positional, with a 3D mask": (Plain, plain_arguments(given, lambda mask: mask[:, 0]), {}),
        "a mask in which True blocks": (
            lambda: Plain(blocked_is_true=True),
            plain_arguments(given, torch.logical_not),
            {},
        ),
        "offsets in an object": (TakesOffsets, (given["input_ids"], offsets), {}),
    }


@pytest.mark.parametrize("name", shapes(LENGTHS))
@pytest.mark.parametrize("claimed, verdict", [(LENGTHS, "isolated"), ([15, 20, 5], "leaks")])
def test_each_way_to_mark_boundaries(name, claimed, verdict):
    build, args, kwargs = shapes(claimed)[name]
    model = build().train()
    with probes.capture(model, LENGTHS, causal=True) as seen:
        model(*args, **kwargs)
    assert (seen.result.verdict, seen.result.status) == (verdict, int(verdict == "leaks")), seen.result
    assert verdict == "leaks" or not seen.result.codes or seen.result.codes == ["stand-in"]


def test_an_all_ones_mask_leaks_under_sdpa():
    model = tiny()
    with probes.capture(model, LENGTHS) as seen:
        model(**batch_for("position-ids-masked"))
    assert "mask-hides-positions" in seen.result.codes


def test_the_call_is_replayed_in_its_own_mode_and_autocast():
    model = tiny().train()
    with probes.capture(model) as seen, torch.autocast("cpu", torch.bfloat16):
        model.model(**batch_for()).last_hidden_state.sum().backward()
    model.eval()
    result = seen.check(LENGTHS)
    assert (result.verdict, result.measures["training"], result.measures["dtype"]) == ("isolated", True, "bfloat16")
    assert not model.training


def test_the_call_is_replayed_with_the_switches_that_it_had():
    model, batch = tiny(), batch_for()
    del batch["use_cache"]
    with probes.capture(model) as seen:
        model(**batch)
    model.config.use_cache = False
    assert "cache-hides-positions" in seen.check(LENGTHS).codes
    assert model.config.use_cache is False


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_a_replay_that_is_not_the_real_call_gives_no_verdict(dropout):
    model = tiny(attention_dropout=dropout).train()
    with (
        probes.capture(model, LENGTHS) as seen,
        model.model.norm.register_forward_hook(lambda m, a, h: h + previous(h)),
    ):
        model(**batch_for())
    assert (seen.result.verdict, seen.result.codes) == ("inconclusive", ["replay-differs"])


@pytest.mark.parametrize("step", ["none", "optimizer", "by hand"])
def test_a_whole_step_in_the_block_is_no_false_alarm(step):
    model = tiny(attention_dropout=0.2).train()
    with pytest.warns(probes.CoverageWarning, match="the loss"), probes.capture(model, LENGTHS) as seen:
        model(**batch_for()).logits.square().mean().backward()
        if step == "optimizer":
            torch.optim.AdamW(model.parameters()).step()
        for parameter in model.parameters() if step == "by hand" else ():
            parameter.data -= parameter.grad
    assert seen.result.status == 0


def test_a_second_call_is_probed():
    model = tiny()
    with probes.capture(model) as seen:
        model(**batch_for())
        model(**batch_for("naive"))
    result = seen.check(LENGTHS)
    assert [call["verdict"] for call in result.measures["calls"]] == ["isolated", "leaks"]
    assert (result.verdict, result.findings[0].call) == ("leaks", "call 2 (model)")


class TakesADict(torch.nn.Module):
    """As in sentence-transformers: one dict goes in, and the body's hooks never run."""

    def __init__(self):
        super().__init__()
        self.body = tiny("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0).bert

    def forward(self, features, scale=1.0):
        features["token_embeddings"] = scale * self.body.forward(**features).last_hidden_state
        return features


@pytest.mark.parametrize("container", [dict, transformers.BatchEncoding])
@pytest.mark.parametrize("mode, verdict", [("block-mask", "isolated"), ("position-ids-masked", "leaks")])
def test_a_wrapper_that_takes_a_dict_is_probed_whole(container, mode, verdict):
    model = TakesADict()
    with probes.capture(model, LENGTHS) as seen:
        model(container(batch_for(mode, causal=False)), scale=2.0)["token_embeddings"].square().sum().backward()
    assert seen.result.verdict == verdict and "output input_ids" not in seen.result.not_covered, seen.result


def test_an_embedding_block_does_not_pass_for_the_model():
    model = TakesADict()
    with probes.capture(model, LENGTHS) as seen:
        model.forward(batch_for("position-ids-masked", causal=False))
    assert seen.result.verdict == "inconclusive" and "body.encoder.layer.0" in repr(seen.result)


@pytest.mark.parametrize("with_last_layer", [False, True])
def test_what_runs_outside_the_backbone_is_named(with_last_layer):
    model = tiny()
    model.last = torch.nn.Conv1d(48, 48, 1)
    with probes.capture(model, LENGTHS) as seen:
        hidden = model.model(**batch_for()).last_hidden_state
        model.lm_head(model.last(hidden.mT).mT if with_last_layer else hidden)
    assert seen.result.not_covered == ["the modules outside the model's call"] * with_last_layer


def test_no_call_is_an_error():
    with pytest.raises(probes.InputError, match="not called"), probes.capture(tiny(), LENGTHS):
        pass

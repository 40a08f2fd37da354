"""Who owns a side input: by its placeholders, or as `owners=` says."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import probes
from fixtures.builders.models import batch_for, tiny
from fixtures.builders.multimodal import additive, same_example
from probes.layout.layout import Layout
from probes.layout.unpack import repacked
from probes.runtime.build_layout import build_layout

pytestmark = pytest.mark.filterwarnings("ignore::probes.CoverageWarning")
LENGTHS = [9, 6, 20, 5]
STATES = [3, 1, 2, 5]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(1, 4), max_size=3), min_size=2, max_size=5).filter(any), st.booleans(), st.randoms()
)
def test_patches_go_with_their_placeholders(sizes, parted, draw):
    rows = [[5, *(token for size in own for token in [9] * size + [6] * parted), 7] for own in sizes]
    owners = torch.tensor([example for example, own in enumerate(sizes) for size in own for _ in range(4 * size)])
    grid = torch.tensor([[1, 2, 2 * size] for own in sizes for size in own])
    batch = {
        "input_ids": torch.tensor([sum(rows, [])]),
        "pixel_values": owners[:, None] + torch.rand(1, 3),
        "image_grid_thw": grid,
    }
    layout = build_layout(batch, Layout.parse(list(map(len, rows)), batch["input_ids"].shape).owner, {9: 1}, {})
    assert torch.equal(layout.aux_inputs["pixel_values"].owner, owners)
    chosen = draw.sample(range(len(sizes)), draw.randint(1, len(sizes)))
    cut, smaller = repacked(batch, layout, chosen)
    wanted = [example for example in chosen for size in sizes[example] for _ in range(4 * size)]
    assert cut.get("pixel_values", torch.zeros(0, 1))[:, 0].long().tolist() == wanted
    if wanted:
        assert int(cut["image_grid_thw"].prod(-1).sum()) == len(wanted)
        assert (cut["input_ids"][0, smaller.aux_inputs["pixel_values"].tokens] == 9).all()


def cross_attending(masked):
    batch = batch_for("position-ids") | {"encoder_hidden_states": torch.randn(1, sum(STATES), 48)}
    if masked:
        batch["encoder_attention_mask"] = additive(same_example(LENGTHS, STATES))
    return tiny("gpt2", add_cross_attention=True), batch


def test_states_that_reach_several_examples_need_an_owner():
    model, batch = cross_attending(masked=False)
    result = probes.check(model, batch, LENGTHS)
    assert (result.verdict, result.codes[0]) == ("inconclusive", "input-without-owner")
    assert "owners={'encoder_hidden_states'" in result.findings[0].fix
    assert probes.check(model, batch, LENGTHS, owners={"encoder_hidden_states": "shared"}, strict=True)


@pytest.mark.parametrize("masked", [True, False])
def test_states_with_owners(masked):
    owners = {"encoder_hidden_states": torch.arange(4).repeat_interleave(torch.tensor(STATES))}
    result = probes.check(*cross_attending(masked), LENGTHS, owners=owners, strict=True)
    assert result.verdict == ("isolated" if masked else "leaks"), result
    assert result.measures["modules"] == ([] if masked else ["transformer.h.0.crossattention"])


def test_one_open_cell_of_a_cross_mask():
    model, batch = cross_attending(masked=True)
    batch["encoder_attention_mask"][0, 0, -1, 0] = 0
    owners = {"encoder_hidden_states": torch.arange(4).repeat_interleave(torch.tensor(STATES))}
    result = probes.check(model, batch, LENGTHS, owners=owners)
    assert {each.code: each.tried for each in result.findings}["source-unmasked"] == "isolated", result


class Own(nn.Module):
    """It declares no placeholder. Each picture takes two tokens of id 9."""

    def __init__(self, mixes, adds=False):
        super().__init__()
        self.adds = adds
        torch.manual_seed(0)
        self.words = nn.Embedding(40, 8)
        self.eye = nn.Linear(12, 16)
        self.out = nn.Linear(8, 40)
        self.norm = nn.BatchNorm1d(16, track_running_stats=False) if mixes else nn.LayerNorm(16)

    def forward(self, input_ids, mask, **pictures):
        hidden = self.words(input_ids)
        filled = (input_ids == 9)[..., None]
        for pixels in pictures.values():
            features = self.norm(self.eye(torch.stack(list(pixels)).flatten(1)))
            hidden = hidden.masked_scatter(filled, features) + self.adds * filled * hidden
        return self.out(nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, mask))


def own_batch():
    ids = torch.tensor([[11, 12, 13, 14, 9, 9, 15, 9, 9, 16, 17, 9, 9, 18, 19]])
    return {
        "input_ids": ids,
        "mask": same_example([3, 7, 5], [3, 7, 5]).tril()[None],
        "pixel_values": torch.randn(3, 3, 2, 2),
    }


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("key, form", [("pixel_values", torch.clone), ("images", list), ("scans", torch.clone)])
def test_the_placeholders_of_a_model_of_ones_own_are_measured(key, form, adds):
    batch = own_batch()
    batch[key] = form(batch.pop("pixel_values"))
    result = probes.check(Own(mixes=False, adds=adds), batch, [3, 7, 5], causal=True)
    assert (result.verdict, result.measures["side_inputs"]) == ("isolated", {key: [2, 3]}), result
    result = probes.check(Own(mixes=True, adds=adds), batch, [3, 7, 5], causal=True)
    assert (result.verdict, result.measures["modules"]) == ("leaks", ["norm"]), result


@pytest.mark.parametrize("shape", [(2, 8), (1, 2, 8)])
def test_a_prompt_that_fills_every_examples_placeholders_has_no_owner(shape):
    def prompted(model, batch):
        ids = batch["input_ids"]
        filled = (batch["input_ids"] == 9)[..., None]
        hidden = model.words(ids).masked_scatter(filled, batch["prompt"].view(2, 8).repeat(3, 1))
        return nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, batch.get("mask"))

    batch = {"input_ids": own_batch()["input_ids"], "mask": own_batch()["mask"], "prompt": torch.randn(shape)}
    assert probes.check(Own(mixes=False), batch, [3, 7, 5], call=prompted).codes[0] == "input-without-owner"


def test_owners_use_the_numbers_of_a_lengths_tensor():
    numbers = torch.tensor([[7] * 3 + [4] * 7 + [5] * 5])
    assert probes.check(Own(mixes=False), own_batch(), numbers, owners={"pixel_values": [4, 4, 5]})
    assert probes.check(Own(mixes=False), own_batch(), numbers, owners={"pixel_values": [4, 5, 4]}).verdict == "leaks"


@pytest.mark.parametrize(
    "options, said",
    [
        ({"owners": "shared"}, "must map arguments"),
        ({"owners": {"pixels": [0]}}, "names 'pixels'"),
        ({"owners": {"input_ids": [0]}}, "names 'input_ids'"),
        ({"owners": {"pixel_values": "all"}}, "whole example number"),
        ({"owners": {"pixel_values": [0.0, 1.0, 2.0]}}, "whole example number"),
        ({"owners": {"pixel_values": [1, 2, 3]}}, "numbered from 0 to 2"),
        ({"owners": {"pixel_values": [1, 2]}}, r"has shape \[2\]"),
        ({"decoder_lengths": [3, 7, 5]}, "no decoder_input_ids"),
    ],
)
def test_bad_options(options, said):
    with pytest.raises(probes.InputError, match=said):
        probes.check(Own(mixes=False), own_batch(), [3, 7, 5], **options)

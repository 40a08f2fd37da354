import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures.builders.models import LENGTHS, batch_for
from probes.layout.align import Tracker, find_rows
from probes.layout.layout import Layout
from probes.layout.unpack import repacked

# Few different tokens, so that examples begin and end like each other.
examples = st.lists(
    st.lists(st.integers(3, 5), min_size=1, max_size=4).map(lambda ids: (*ids, 2)), min_size=1, max_size=6
)


@given(examples, st.integers(0, 3), st.data())
def test_examples_are_found_in_any_order(known, padding, data):
    order = data.draw(st.permutations(known))
    ids = torch.tensor([[token for example in order for token in example] + [1] * padding])
    placed = Tracker(known, {1}).find(ids, torch.ones_like(ids, dtype=torch.bool))
    assert [each.example for each in placed] == order


def test_a_dead_end_is_backed_out_of():
    ids = torch.tensor([[5, 6, 7, 8]])
    placed = Tracker([(5, 6, 7), (5, 6), (7, 8)]).find(ids, ids > 0)
    assert [each.example for each in placed] == [(5, 6), (7, 8)]
    assert Tracker([(5, 6, 7)]).find(ids, ids > 0) is None


@pytest.mark.parametrize(
    "batch, spans",
    [
        ([[5, 6, 7, 2, 5, 6]], [(4, 6), (0, 4)]),
        ([[1, 1, 5, 6], [5, 6, 7, 2]], [(2, 4), (4, 8)]),
        ([[5, 6, 7, 7, 5, 6, 7, 2, 7]], [(0, 2), (4, 8)]),
        ([[5, 6, 5, 6, 7]], [(0, 2), (2, 5)]),
        ([[5, 6, 7, 2]], None),
        ([[5, 6, 5, 6, 9, 2]], None),
    ],
    ids=["reordered", "padded", "separated", "cut", "dropped", "changed"],
)
def test_a_datasets_rows_are_found_in_its_batch(batch, spans):
    assert find_rows([[5, 6], [5, 6, 7, 2]], torch.tensor(batch)) == (spans and [slice(*span) for span in spans])


@given(st.sampled_from(["position-ids", "varlen", "block-mask", "segment-mask"]), st.integers(2, 4))
def test_the_first_examples_packed_again_are_marked_as_if_packed_afresh(mode, count):
    batch = batch_for(mode)
    again, _ = repacked(batch, Layout.parse(LENGTHS, batch["input_ids"].shape), range(count))
    for key, wanted in batch_for(mode, LENGTHS[:count]).items():
        assert torch.equal(torch.as_tensor(again[key]), torch.as_tensor(wanted)), key

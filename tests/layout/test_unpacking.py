import pytest
import torch

from fixtures.builders.models import LENGTHS, batch_for
from probes.layout.layout import Layout
from probes.layout.unpack import alone, packing_arguments

LAYOUT = Layout.parse(LENGTHS, (1, 40))


@pytest.mark.parametrize(
    "key, packed, single",
    [
        ("cu_seqlens", [0, 9, 15, 35, 40], [0, 6]),
        ("edges", [0, 9, 15, 35, 40], [0, 6]),
        ("sizes", [[9, 6, 20, 5]], [[6]]),
        ("cls_positions", [0, 9, 15, 35], [0]),
        ("pool_at", [8, 14, 34, 39], [5]),
        ("labels", [3, 1, 4, 1], [1]),
        ("targets", [list(range(39))], [[9, 10, 11, 12, 13]]),
        ("input_pos", [list(range(2, 42))], [[2, 3, 4, 5, 6, 7]]),
    ],
)
def test_the_second_example_by_itself(key, packed, single):
    batch = {"input_ids": batch_for()["input_ids"], key: torch.tensor(packed)}
    assert alone(batch, LAYOUT, LAYOUT.tokens[1])[key].tolist() == single


def test_what_says_more_than_the_boundaries_is_no_packing_argument():
    allowed = batch_for("bool-mask")["attention_mask"]
    batch = {"mask": allowed, "doc_ids": LAYOUT.owner, "packed": True}
    assert packing_arguments(batch, LAYOUT).all == set(batch)
    batch = {"mask": allowed.triu(-3), "segment_ids": (LAYOUT.offset > 2).long(), "loss_mask": LAYOUT.real}
    assert packing_arguments(batch, LAYOUT).all == set()

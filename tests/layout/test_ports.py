from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probes.layout.layout import Layout
from probes.layout.ports import output_port
from probes.layout.pytrees import tensors_in

layouts = st.lists(st.lists(st.integers(3, 7), min_size=1, max_size=3), min_size=1, max_size=3)
ARRANGEMENTS = {
    "plain": lambda x, layout: x,
    "no width": lambda x, layout: x[..., 0],
    "flattened": lambda x, layout: x.flatten(0, 1),
    "tokens first": lambda x, layout: x.transpose(0, 1),
    "tokens last": lambda x, layout: x.mT,
    "stacked": lambda x, layout: torch.stack([x, x, x]),
    "heads second": lambda x, layout: torch.stack([x, x], 1),
    "one short": lambda x, layout: x[:, :-1],
    "unpadded": lambda x, layout: x[layout.real],
    "pooled": lambda x, layout: x.flatten(0, 1)[layout.last_tokens],
}


def layout_of(lengths):
    return Layout.parse(lengths, (len(lengths), max(map(sum, lengths))))


def owners(layout, width):
    """[rows, tokens, width], each value the number of its example, from 1."""
    return (layout.owner + 1.0)[..., None].expand(*layout.shape, width)


@pytest.mark.parametrize("name", ARRANGEMENTS)
@given(lengths=layouts.filter(lambda rows: max(map(len, rows)) > 1), same_as_row=st.booleans())
def test_each_entry_is_given_to_the_example_that_made_it(name, lengths, same_as_row):
    layout, single, arrange = layout_of(lengths), Layout.single(2), ARRANGEMENTS[name]
    width = layout.shape[1] if same_as_row else 4
    tensor = arrange(owners(layout, width), layout)
    port = output_port("", tensor.shape, layout, (arrange(owners(single, width), single).shape, single))
    owned = port.owned(layout)
    assert layout.owner[owned].unique().tolist() == list(range(layout.count))
    assert (port.lay_out(tensor, layout)[owned] == layout.owner[owned][:, None] + 1).all()


@pytest.mark.parametrize(
    "packed, alone, unit",
    [
        ((1, 12), (1, 12), "row"),
        ((1, 12), (1, 3), "token"),
        ((3,), (3,), None),
        ((3,), (1,), "example"),
        ((3, 3), (1, 1), None),
        ((1, 4, 12, 12), (1, 4, 3, 3), None),
        ((1, 2, 260), (1, 2, 260), None),
    ],
    ids=["classes", "values", "one a layer", "scores", "similarities", "attention", "last logits"],
)
def test_a_shape_that_matches_by_chance_is_not_taken_for_tokens(packed, alone, unit):
    assert output_port("", packed, layout_of([[3, 4, 5]]), (alone, Layout.single(3))).unit == unit


def test_tensors_are_found_however_they_are_nested():
    @dataclass(slots=True)
    class Slotted:
        value: object

    one = torch.ones(1)
    cycle = {"self": None, "x": one}
    cycle["self"] = cycle
    nested = {"a": [one, (None, one)], "b": Slotted(namedtuple("Pair", "left right")(one, "text")), "c": cycle}
    assert list(tensors_in(nested)) == ["a[0]", "a[1][1]", "b.value.left", "c.x"]

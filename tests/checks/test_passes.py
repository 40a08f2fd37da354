import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probes.checks.cuts import choose_cuts
from probes.checks.plans import every_pair, near_pairs, neighbours
from probes.layout.layout import Layout


def row(lengths):
    return Layout.parse(lengths, (1, sum(lengths)))


def separated(plan):
    """[i, j]: whether some pass has example i in it and j out of it, read from the passes' own tokens."""
    inside = torch.stack([tokens.flatten()[plan.layout.last_tokens] for tokens in plan.sets], 1)
    return (inside[:, None] & ~inside[None]).any(-1)


@given(st.integers(2, 300))
def test_some_pass_separates_every_ordered_pair(examples):
    assert torch.equal(separated(every_pair(row([1] * examples))), ~torch.eye(examples, dtype=torch.bool))


@given(st.integers(2, 60), st.integers(0, 9), st.sets(st.integers(0, 1)))
def test_the_pairs_that_are_claimed_are_those_that_are_separated(examples, seed, blind):
    layout = row([2] * examples)
    for plan in (every_pair(layout), neighbours(layout), near_pairs(layout, seed)):
        assert plan.pairs(list(blind)) == sum(
            int(each.sum()) for i, each in enumerate(separated(plan)) if i not in blind
        )


@pytest.mark.parametrize("seed", range(20))
def test_four_passes_leave_out_no_distance(seed):
    plan = near_pairs(row([1] * 64), seed)
    apart = separated(plan)
    assert len(plan.sets) == 4
    assert all(apart.diagonal(distance).all() for distance in range(1, 5))
    assert all(apart.diagonal(distance).float().mean() > 0.25 for distance in range(5, 48))


def cut_after(layout, prefixes):
    """(offset, column) of the last token before each cut."""
    ends = torch.stack([prefix & ~prefix.roll(-1, 1) for prefix in prefixes]).any(0) & ~layout.marked(
        layout.last_tokens
    )
    return [(int(layout.offset[0, column]), column) for column in ends[0].nonzero()[:, 0].tolist()]


@given(st.lists(st.integers(1, 300), min_size=2, max_size=9), st.integers(0, 99))
def test_one_pass_and_its_spares_reach_an_edge_of_every_power_of_two(lengths, seed):
    layout = row(lengths)
    prefixes = choose_cuts(layout, 1, spare=2, sizes=[], seed=seed)
    cuts = cut_after(layout, prefixes) if prefixes else []
    possible = [(offset, sum(lengths[:i]) + offset) for i, n in enumerate(lengths) for offset in range(n - 1)]
    assert len(prefixes) <= 3
    for size in (2, 8, 16, 64, 128, 256):
        for basis in (0, 1):
            at_edge = [any(place[basis] % size == size - 1 for place in places) for places in (cuts, possible)]
            assert at_edge[0] == at_edge[1]


def test_enough_passes_cut_everywhere_once():
    layout = row([5, 1, 3])
    prefixes = choose_cuts(layout, 9, spare=0, sizes=[], seed=0)
    assert len(prefixes) == 4
    assert [column for _, column in cut_after(layout, prefixes)] == [0, 1, 2, 3, 6, 7]

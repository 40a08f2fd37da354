"""Rows, experts and layers that are split over two real processes."""

import sys

import pytest

from fixtures.workers.split_rows import CASES, PACKED_CASES
from fixtures.workers.two_ranks import on_two_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
#: In stripes no token stands beside the next of its example, so the targets cannot be read.
GAPS = {
    "more: stripes": [
        "faults of the padding or the split that an example has alone too",
        "targets that are shifted inside each shard, and so also alone",
    ]
}


@pytest.mark.parametrize(
    "prefixes",
    [
        "ulysses zigzag",
        *(pytest.param(names, marks=pytest.mark.long) for names in ("each even experts packed", "more")),
    ],
)
def test_check_step_on_two_ranks(prefixes, tmp_path):
    first, second = on_two_ranks("fixtures.workers.split_rows", tmp_path, *prefixes.split())
    assert first == second
    for name, (_, _, verdict, code) in CASES.items():
        if name.startswith(tuple(prefixes.split())):
            seen = first[name]
            assert seen["verdict"] == verdict and seen["as found"], seen["text"]
            assert code in seen["codes"] if code else seen["gaps"] == GAPS.get(name, []), seen["text"]
    if "ulysses" in prefixes:
        assert first["ulysses, rolled"]["fault"] == {"example": 3, "tokens": [5], "ranks": [0]}
    elif "packed" in prefixes:
        for name, (_, verdict) in PACKED_CASES.items():
            assert [seen["verdict"] for seen in first[name]] == [verdict, verdict], first[name]
    else:
        assert first["more: ddp, rank 1 leaks"]["modules"][0] == "module.blocks.0"
        assert "stage of rank 1" in first["more: pipeline, last stage leaks"]["text"]


@pytest.mark.long
def test_a_trainer_with_sequence_parallelism(tmp_path):
    for seen in on_two_ranks("fixtures.workers.split_trainer", tmp_path):
        for sharded in (False, True):
            names = ("sound", "shifted in each shard", "loses positions")
            assert [seen[f"{name} {sharded}"]["verdict"] for name in names] == ["isolated", "differs", "leaks"], seen
            assert seen[f"sound {sharded}"]["status"] == 0
        assert seen["guarded"]["same weights"] and seen["guarded"]["status"] == 0
        assert seen["later"]["verdict"] == "leaks" and seen["later"]["steps"] == 2

"""One reading of a packer's marks, for the repair and the data formats alike."""

import numpy as np
import pytest
import torch

from probes.dataset.formats.columns import Fields
from probes.dataset.formats.tokens import pieces_of
from probes.layout.boundary_marks import example_starts
from probes.repair.boundaries import read_spans

POSITIONS = [
    ([0, 1, 2, 0, 0, 1], [3, 1, 2]),
    ([2, 3, 4, 2, 2, 3], [3, 1, 2]),
    ([7, 8, 0, 1], [2, 2]),
    ([0, 1, 2, 2, 2, 3, 4], [7]),
    ([0, 1, 5, 6], [4]),
    ([0, 1, 1, 2, 0, 1], [4, 2]),
]


def start_columns(real, **marks):
    marks = {name: [np.array(mark)] for name, mark in marks.items()}
    return np.flatnonzero(example_starts(np.array(real, dtype=bool), **marks)).tolist()


@pytest.mark.parametrize("positions, lengths", POSITIONS)
def test_an_example_starts_where_a_position_falls_or_stays_at_the_lowest(positions, lengths):
    size = len(positions)
    assert np.diff([*start_columns([[1] * size], positions=positions), size]).tolist() == lengths
    assert list(map(len, pieces_of(size, Fields({"position_ids": positions})))) == lengths
    batch = {"input_ids": torch.ones(1, size, dtype=torch.long), "position_ids": torch.tensor([positions])}
    spans = read_spans(batch, causal=True)
    assert ([size] if spans is None else list(spans.lengths)) == lengths


def test_an_image_starts_no_example_under_mrope():
    axes = [[[0, 0, 0, 0, 2, 0, 1]], [[0, 0, 1, 1, 2, 0, 1]], [[0, 1, 0, 1, 2, 0, 1]]]
    assert start_columns([[1] * 7], positions=axes) == [0, 5]


def test_marks_at_padding_are_not_read():
    real = [[0, 0, 1, 1], [1, 1, 1, 0]]
    assert start_columns(real, positions=[[1, 1, 0, 1], [0, 1, 0, 0]]) == [2, 4, 6]
    assert start_columns(real, numbers=[[0, 0, 1, 1], [1, 1, 2, 0]]) == [2, 4, 6]
    assert start_columns([[0, 0]], positions=[0, 0], offsets=[0], numbers=[[0, 0]]) == []


@pytest.mark.parametrize("offsets", [[0, 2, 4], [0, 3, 6], [0, 1, 3, 4, 6]])
def test_offsets_count_the_padding_or_leave_it_out(offsets):
    assert start_columns([[0, 1, 1, 0, 1, 1]], offsets=offsets) == [1, 4]

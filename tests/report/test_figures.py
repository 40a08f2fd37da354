"""What the PNG figures show, read from their pixels and their marks."""

from io import BytesIO

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import probes
from probes.diagnosis.explain.strongest import Strongest
from probes.report.figures import png
from probes.report.leak_figures import lead_figure
from probes.report.loss_figure import loss_figure
from probes.report.marks import worst_pair
from probes.report.scales import CROSSED_SHADES, SIGNED_SHADES, influence_limit, log_shade


def test_the_loss_figure_is_white_only_where_a_weight_is_zero():
    weights = [0.0 if token in (40, 41, 200) else 1 / 350 for token in range(350)]
    example = {"number": 1, "packed": weights, "marked": [], "tokens": None}
    evidence = {"loss": {"shows": "weight", "of": 1, "examples": [example]}}
    figure = loss_figure(probes.Result("train", "isolated", [], {}, evidence))
    pixels = imread(BytesIO(png(figure, dpi=figure.dpi)))
    (left, height), (right, _) = figure.axes[0].transData.transform([(0, 0.5 / 350), (350, 0)])
    columns = np.arange(int(left) + 2, int(right) - 1)
    is_pale = pixels[len(pixels) - int(height), columns, 0] > 0.7
    tokens = (columns[is_pale] + 0.5 - left) / (right - left) * 350
    assert set(tokens.astype(int)) == {40, 41, 200}


def test_a_faint_leak_is_pale_and_a_sign_has_a_hue():
    faint, strong = CROSSED_SHADES(log_shade(np.array([1e-5, 0.1])))[:, :3]
    assert 0.88 < faint.min() < 0.95 and strong.min() < 0.1
    assert influence_limit({"matrix": [[5, 0], [1e-5, 5]]}) == 0.5
    for change in (1e-9, 0.2, 2.3):
        rise, fall = SIGNED_SHADES(0.5 + 0.5 * np.array([change, -change]) / 2.3)
        assert rise[0] > rise[2] and fall[2] > fall[0]


def test_the_figure_marks_the_pair_that_the_finding_names(report):
    result = report["naive"]
    places = result.measures["worst_tokens"]
    _, attention, influence = lead_figure(probes.Report({}, [result])).axes
    assert attention.lines[-1].get_xydata().tolist() == [[places["source"][1] + 0.5, places["reader"][1] + 0.5]]
    reader, source = result.measures["worst_pair"]
    assert influence.patches[-1].get_center() == pytest.approx([source - 1, reader - 1])
    assert len(attention.child_axes) == len(influence.child_axes) == 1

    tied = probes.Result("tied", "leaks", [], result.measures, result.evidence | {"reach": [0.5, 0.1, 0.5, 0.5]})
    assert worst_pair(tied).ties == 2


@pytest.mark.parametrize("scale", [1, 0.1003, 1e-7])
def test_ties_are_counted_across_chunks_of_queries(scale):
    torch.manual_seed(0)
    weights = scale * (1 - 0.03 * torch.rand(3, 40, 40))
    weights[2] = 0
    strongest = Strongest()
    strongest.begin_layer(3)
    for queries in torch.arange(40).split(7):
        strongest.add(weights[:, queries], queries, torch.arange(40))
    rounded = [[f"{weight:.3g}" for weight in head.flatten().tolist()] for head in weights[:2]]
    expected = [head.count(max(head, key=float)) - 1 for head in rounded]
    assert strongest.ties_of_each_head() == [*expected, 0]

"""The figures, the record and the comparison of a prefix tree, against the tree as its builder knows it."""

import random

import numpy as np
import pytest
from matplotlib.colors import to_rgba

import probes
from fixtures.builders.trees import Tree, TreeModel, answers, random_examples, tree_loss, turns
from fixtures.faults.trees import causal, masked, sound
from probes.diagnosis.explain import maps
from probes.diagnosis.explain.branches import branches_of
from probes.layout.layout import Layout
from probes.report.comparison import compare_records
from probes.report.leak_figures import lead_figure
from probes.report.style import SHARED
from probes.report.tree_figures import outlines, path_of, placed

pytestmark = pytest.mark.usefixtures("no_repair_search")


def explained(tree, batch, fault=None):
    def call(model, batch):
        logits = model(**batch)
        is_whole = logits.shape[1] == tree.ids.shape[1]
        return {"logits": logits, "loss": tree_loss(logits, tree, fault) if is_whole else logits.sum() * 0}

    return probes.check(TreeModel(), batch, probes.Paths(tree.paths), call=call, explain=True, causal=True)


def record_of(result):
    return probes.Report({}, [result]).to_dict()


@pytest.mark.parametrize("seed", range(20))
def test_the_branches_give_back_the_paths_and_the_mask(seed):
    draw = random.Random(seed)
    tree = Tree(random_examples(draw, 6))
    columns = list(range(tree.ids.shape[1]))
    if seed % 2:
        draw.shuffle(columns)
    paths = [[columns[token] for token in path] for path in tree.paths]
    branches = placed(branches_of(Layout.parse(probes.Paths(paths), tree.ids.shape)))
    assert [path_of(branches, number + 1) for number in range(6)] == paths
    inside = np.zeros(tree.ancestors.shape, dtype=bool)
    for left, right, top, bottom in outlines(branches):
        inside[top:bottom, left:right] = np.tri(bottom - top) if left == top else True
    assert (inside[np.ix_(columns, columns)] == tree.ancestors.numpy()).all()


@pytest.mark.parametrize("leaks", [False, True])
def test_only_what_crossed_is_drawn_as_crossed(leaks):
    tree = Tree(turns())
    result = explained(tree, masked(causal)(tree) if leaks else sound(tree))
    evidence = result.evidence
    assert ((maps.from_json(evidence["intended"]) > 0) == tree.ancestors.numpy()).all()
    crossed = maps.from_json(evidence["attention"]["map"]) > maps.CROSSED
    assert (crossed == (causal(tree) & ~tree.ancestors & leaks).numpy()).all()

    shown = [tree.paths[number - 1] for number in evidence["influence"]["examples"]]
    contains = np.array([[source[-1] in reader for source in shown] for reader in shown])
    moved = np.array(evidence["influence"]["matrix"]) != 0
    assert (contains == evidence["influence"]["contains"]).all()
    assert moved[contains].all() and moved[~contains].any() == leaks

    mask = lead_figure(probes.Report({}, [result])).axes[0]
    bars = mask.child_axes[0].collections[1]
    shared = set()
    for bar, colour in zip(bars.get_paths(), bars.get_facecolors(), strict=True):
        if tuple(colour) == to_rgba(SHARED):
            shared.update(range(int(bar.vertices[:, 1].min()), int(bar.vertices[:, 1].max())))
    assert shared == set((tree.shares > 1).nonzero()[:, 0].tolist())


def test_the_loss_figure_gives_each_token_the_weight_of_its_own_target():
    tree = Tree(turns())
    examples = explained(tree, sound(tree)).evidence["loss"]["examples"]
    total = sum(len(path) - 1 for path in tree.paths)
    for example, path in zip(examples, tree.paths, strict=True):
        counts = [*tree.shares[path[1:]].tolist(), 0]
        assert example["shared_by"] == counts
        assert example["packed"] == pytest.approx([count / total for count in counts], rel=1e-2)


@pytest.mark.parametrize("fault", ["neighbour", "once"])
def test_a_mended_loss_is_compared_as_mended(fault):
    tree = Tree(answers())
    faulty = record_of(explained(tree, sound(tree), fault))
    mended = record_of(explained(tree, sound(tree)))
    lines, status = compare_records(faulty, mended)
    assert status == 0 and [line.split()[0] for line in lines] == ["BETTER", "MENDED"], lines
    assert compare_records(mended, faulty)[1] == 1


@pytest.mark.slow
def test_a_saved_tree_opens_with_all_its_figures(tmp_path):
    tree = Tree(turns())
    result = probes.check(TreeModel(), masked(causal)(tree), probes.Paths(tree.paths), explain=True)
    probes.Report({}, [result]).save(tmp_path)
    record = probes.read_record(tmp_path)
    assert record["evidence"][result.name]["tree"] == result.evidence["tree"]
    assert {"leak", "attention"} <= set(record.figures())

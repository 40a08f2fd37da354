"""Whether a model can be tree-packed: the crafted tree, and the survey's answer."""

import pytest
from transformers import MistralConfig

import probes
from fixtures.builders.models import tiny, twin
from fixtures.builders.trees import Tree
from probes import leak
from probes.report.summary import summarize
from probes.studies.census import judge_type
from probes.studies.survey import choose_tree


def conclusion(report):
    return summarize(report.to_dict()).conclusion


@pytest.mark.parametrize("window", [8, 30, 128, 1024])
def test_the_crafted_tree_forks_below_forks_and_passes_the_window(window):
    tree = Tree(choose_tree(MistralConfig(sliding_window=window), None))
    assert len(tree.paths) == 7 and len(tree.shares[tree.paths[3]].unique()) == 4
    assert max(map(len, tree.paths)) > window
    assert not tree.near(window, tree.columns).equal(tree.near(window, tree.depths))


def test_the_crafted_tree_has_the_length_asked_for():
    assert Tree(choose_tree(MistralConfig(), None, length=300)).ids.shape == (1, 300)
    with pytest.raises(probes.InputError, match="58 tokens or more"):
        choose_tree(MistralConfig(), None, length=20)


def test_a_tree_is_probed_only_when_asked_for():
    assert "tree" not in probes.MODES
    report = probes.survey(tiny(), modes=["position-ids", "tree"], explain=False)
    assert report.status == 0 and report["tree"].measures["shared_tokens"]
    assert "the mode position-ids" in conclusion(report) and "can be tree-packed: " in conclusion(report)


def test_a_windowed_model_is_told_its_mask():
    report = probes.survey(tiny("mistral", sliding_window=8), modes=["tree"], explain=False)
    assert report["tree"].verdict == "differs"
    assert "Count the window in positions" in conclusion(report)


def test_examples_that_share_nothing_earn_no_pass():
    with pytest.raises(probes.InputError, match="share a prefix"):
        probes.survey(tiny(), examples=[[20, 21, 22], [30, 31]], modes=["tree"])


def test_unpacking_is_not_called_tree_packing(no_repair_search):
    report = probes.survey(twin("lfm2"), modes=["tree"], explain=False)
    assert report["tree"].verdict == "leaks" and conclusion(report).startswith("Do not tree-pack")


@pytest.mark.slow
def test_the_command_and_the_census(tmp_path):
    assert leak.main(["llama", "--tiny", "--mode", "tree", "--no-figures", "--out", str(tmp_path)]) == 0
    assert probes.read_record(tmp_path)["environment"]["tree"] == {"examples": 7, "tokens": 58}
    assert [(result.name, result.verdict) for result in judge_type("t5", ["tree"])] == [("t5/tree", "unsupported")]

"""Prefix trees: each planted fault and its clean twin, and random trees against each path run alone."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import probes
from fixtures.builders.models import tiny
from fixtures.builders.trees import (
    Tree,
    TreeModel,
    additive,
    answers,
    random_examples,
    shifted_labels,
    tree_loss,
    turns,
)
from fixtures.faults.trees import TREE_CASES, causal, masked, sound
from probes.layout.tree_align import TreeFinder

pytestmark = pytest.mark.usefixtures("no_repair_search")


def checked(model, batch, tree, **options):
    cache = {"use_cache": False} if hasattr(model, "config") else {}
    return probes.check(model, batch | cache, probes.Paths(tree.paths), **{"explain": False, **options})


@pytest.mark.parametrize("examples", [answers, pytest.param(turns, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TREE_CASES)
@pytest.mark.sampled(2, rest="long")
def test_each_fault_is_caught_and_its_twin_passes(name, examples):
    case = TREE_CASES[name]
    tree = Tree(examples())
    result = checked(case.model(), case.batch(tree), tree)
    assert (result.verdict, case.code in result.codes) == (case.verdict, True), result
    assert result.measures["modules"][0].startswith(case.module or "")
    assert case.module or any(found.tried == "isolated" for found in result.findings), result
    clean = checked((case.clean_model or case.model)(), case.clean_batch(tree), tree)
    assert (clean.status, clean.not_covered) == (0, []), clean


def paths_agree_with_alone(model, batch, tree):
    packed = model(**batch)[0]
    alone = [model(torch.tensor([example]))[0] for example in tree.examples]
    return all(torch.allclose(packed[path], own, atol=1e-4) for path, own in zip(tree.paths, alone, strict=True))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(2, 7), st.randoms(use_true_random=False), st.sampled_from(["none", "cell", "position"]))
def test_the_verdict_on_a_random_tree_is_that_of_each_path_run_alone(count, draw, change):
    tree = Tree(random_examples(draw, count))
    model = TreeModel()
    batch = sound(tree)
    query = draw.randrange(tree.ids.shape[1])
    key = draw.randrange(tree.ids.shape[1])
    if change == "cell" and query != key:
        allowed = tree.ancestors.clone()
        allowed[query, key] = ~allowed[query, key]
        batch["attention_mask"] = additive(allowed)
    elif change == "position":
        batch["position_ids"] = tree.depths + (tree.columns == query)
    result = checked(model, batch, tree, diagnose=False)
    if paths_agree_with_alone(model, batch, tree):
        assert result.verdict == "isolated", result
    else:
        assert result.status != 0, result


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(0, 10**6))
def test_a_crafted_tree_holds_its_examples_and_they_are_found_again(count, seed):
    examples = random_examples(random.Random(seed), count)
    batch, paths = probes.pack(examples, "tree")
    ids = batch["input_ids"]
    assert [ids[0, path].tolist() for path in paths] == examples
    assert ids.shape == Tree(examples).ids.shape
    assert torch.equal(batch["attention_mask"], additive(Tree(examples).ancestors))
    found, numbers = TreeFinder(examples).find(ids, torch.ones_like(ids, dtype=torch.bool))
    assert [ids[0, path].tolist() for path in found] == [examples[number] for number in numbers]
    assert sorted(numbers) == list(range(count))


def test_the_passes_do_not_grow_with_the_leaves():
    counts = []
    for leaves in (8, 64):
        tree = Tree(answers([3] * leaves))
        result = checked(TreeModel(), sound(tree), tree)
        assert result.status == 0
        counts.append(result.measures["passes"]["backward"])
    assert counts[1] <= counts[0] + 3


def test_two_rows_with_padding():
    trees = [Tree(answers()), Tree(answers((3, 3), seed=7))]
    width = trees[0].ids.shape[1]
    short = trees[1].ids.shape[1]
    allowed = torch.eye(width, dtype=torch.bool)
    allowed[:short, :short] = trees[1].ancestors
    batch = {
        "input_ids": torch.cat([trees[0].ids, torch.nn.functional.pad(trees[1].ids, (0, width - short), value=1)]),
        "position_ids": torch.cat([trees[0].depths, torch.nn.functional.pad(trees[1].depths, (0, width - short))]),
        "attention_mask": torch.cat([additive(trees[0].ancestors), additive(allowed)]),
    }
    paths = probes.Paths([tree.paths for tree in trees])
    assert probes.check(tiny(), batch, paths, explain=False).status == 0
    batch["attention_mask"][1, 0, short - 1, 7] = 0
    assert probes.check(tiny(), batch, paths, explain=False).measures["worst_pair"] == [5, 4]


@pytest.mark.parametrize(
    "fault, code",
    [
        (None, None),
        ("neighbour", "loss-crosses-boundary"),
        ("once", "loss-trains-other-tokens"),
        ("dropped", "loss-trains-other-tokens"),
    ],
)
@pytest.mark.parametrize("examples", [answers, turns])
@pytest.mark.parametrize("captured", [False, True])
def test_the_loss_on_a_tree(fault, code, examples, captured):
    tree = Tree(examples())
    model = TreeModel()

    def call(model, batch):
        logits = model(**batch)
        is_whole = logits.shape[1] == tree.ids.shape[1]
        return {"logits": logits, "loss": tree_loss(logits, tree, fault) if is_whole else logits.sum() * 0}

    if captured:
        with probes.capture(model, probes.Paths(tree.paths), explain=False) as seen:
            call(model, sound(tree))["loss"].backward()
        result = seen.result
    else:
        result = checked(model, sound(tree), tree, call=call)
    assert code in result.codes and result.status == 1 if code else result.status == 0, result


def test_a_label_on_a_first_token_is_scored_from_its_neighbour():
    tree = Tree(answers())
    assert checked(tiny(), sound(tree) | {"labels": tree.ids}, tree).verdict == "leaks"
    dropped = checked(tiny(), sound(tree) | {"labels": shifted_labels(tree)}, tree)
    assert dropped.status == 1, dropped


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("prompt_owner", [0, -1])
@pytest.mark.sampled(2, rest="long")
def test_flat_lengths_on_a_tree_are_named_and_get_no_fix_that_parts_it(faulty, prompt_owner):
    tree = Tree(answers())
    owner = torch.tensor([[prompt_owner] * 6 + [0] * 5 + [1] * 4 + [2] * 6])
    result = probes.check(tiny(), masked(causal)(tree) if faulty else sound(tree), owner, explain=False)
    assert result.verdict == ("leaks" if faulty else "inconclusive"), result
    assert "looks-like-a-tree" in result.codes
    assert all("ancestors" in found.fix for found in result.findings if found.tried)


def test_flat_lengths_that_cut_answers_from_their_prompt_get_no_pass():
    tree = Tree(answers())
    result = probes.check(tiny(), {"input_ids": tree.ids, "position_ids": tree.depths, "use_cache": False}, [11, 4, 6])
    assert result.verdict == "inconclusive" and result.codes[0] == "looks-like-a-tree", result


@pytest.mark.parametrize(
    "paths, words",
    [
        ([], "token numbers"),
        ([[0, 1], []], "one or more token numbers"),
        ([[0, 99]], "token 99"),
        ([[0, 1, 2], [0, 3, 2]], "in two ways"),
        ([[[0, 1]], [[0, 1]]], "2 row"),
    ],
)
def test_bad_paths_get_a_clear_error(paths, words):
    with pytest.raises(probes.InputError, match=words):
        probes.check(TreeModel(), sound(Tree(answers())), probes.Paths(paths))

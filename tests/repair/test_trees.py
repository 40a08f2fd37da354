"""A repaired model on prefix trees, against the unrepaired model on each path alone."""

import copy
import random
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask

import probes
from fixtures.builders.models import tiny, twin
from fixtures.builders.trees import Tree, TreeModel, additive, answers, random_examples, turns
from fixtures.faults.trees import columns_as_positions, masked, no_mask, one_cell_between_branches, sound, with_alibi
from probes.repair.search import Search


def logits_of(output):
    return getattr(output, "logits", output)


def assert_exact(model, plain, trees, batch):
    """Compare the logits, and the gradients of a loss that counts each token once for each path."""
    packed = logits_of(model(**batch))
    no_cache = {"use_cache": False} if hasattr(plain, "config") else {}
    packed_loss = 0
    alone_loss = 0
    for row, tree in enumerate(trees):
        for path, example in zip(tree.paths, tree.examples, strict=True):
            ids = torch.tensor(example)
            alone = logits_of(plain(ids[None], **no_cache))[0]
            torch.testing.assert_close(packed[row, path], alone, atol=2e-5, rtol=1e-4)
            packed_loss += nn.functional.cross_entropy(packed[row, path], ids.roll(-1))
            alone_loss += nn.functional.cross_entropy(alone, ids.roll(-1))
    model.zero_grad()
    plain.zero_grad()
    packed_loss.backward()
    alone_loss.backward()
    for repaired, own in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(repaired.grad, own.grad, atol=1e-4, rtol=1e-3)


def repaired(model):
    plain = copy.deepcopy(model)
    return model, plain, probes.isolate(model, causal=True)


@cache
def hybrid():
    return repaired(twin("lfm2"))


def padded_rows(trees):
    width = max(tree.ids.shape[1] for tree in trees)
    rows = []
    for tree in trees:
        spare = width - tree.ids.shape[1]
        allowed = torch.block_diag(tree.ancestors, torch.eye(spare, dtype=torch.bool))
        pad = partial(nn.functional.pad, pad=(0, spare))
        rows.append(
            {"input_ids": pad(tree.ids), "position_ids": pad(tree.depths), "attention_mask": allowed[None, None]}
        )
    return {key: torch.cat([row[key] for row in rows]) for key in rows[0]}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.filterwarnings("ignore:probes.isolate found no faster")
@pytest.mark.parametrize(
    "build, level",
    [
        (partial(TreeModel, mixer="recurrence"), "modules"),
        pytest.param(partial(TreeModel, alibi="columns"), "modules", marks=pytest.mark.slow),
        long(partial(TreeModel, window="columns"), "modules"),
        long(partial(twin, "mistral"), "arguments"),
        *(long(partial(twin, name), "arguments") for name in ("llama", "gemma2", "gpt_oss")),
        *(long(partial(twin, name), "modules") for name in ("qwen3_5_text", "bamba", "jamba", "mamba2", "mpt")),
        long(partial(twin, "bloom"), "backbone"),
        long(partial(twin, "llama4_text"), "modules"),
    ],
)
def test_a_deep_tree_is_exact(build, level):
    model, plain, repair = repaired(build())
    assert repair.tree_remedy == level
    tree = Tree(turns())
    assert_exact(model, plain, [tree], sound(tree))


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_in_padded_rows_are_exact(seed):
    model, plain, _ = hybrid()
    draw = random.Random(seed)
    trees = [Tree(random_examples(draw, count)) for count in (5, 3)]
    assert_exact(model, plain, trees, padded_rows(trees))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_tree_is_exact_under_checkpointing(reentrant):
    model, plain, _ = hybrid()
    model = copy.deepcopy(model).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tree = Tree(answers())
    assert_exact(model, plain, [tree], columns_as_positions(tree))


@pytest.mark.parametrize(
    "batch, words",
    [
        (no_mask, "as in a prefix tree"),
        (masked(one_cell_between_branches), "attention_mask"),
        (masked(lambda tree: tree.near(7, tree.columns)), "attention_mask"),
        (masked(lambda tree: tree.near(4, tree.depths)), "not the model's own"),
        (with_alibi("depths"), "no bias"),
        (lambda tree: sound(tree) | {"position_ids": tree.depths * 2}, "disagree"),
    ],
)
def test_a_tree_that_cannot_be_kept_is_refused(batch, words):
    with pytest.raises(probes.RepairError, match=words):
        hybrid()[0](**batch(Tree(answers())))


@pytest.mark.long
def test_a_mask_with_the_models_own_window_is_taken():
    model, plain, _ = repaired(tiny("mistral", sliding_window=5))
    tree = Tree(turns())
    assert_exact(model, plain, [tree], masked(lambda tree: tree.near(5, tree.depths))(tree))


def test_a_block_mask_marks_a_tree_too():
    model, plain, _ = hybrid()
    tree = Tree(answers())
    width = tree.ids.shape[1]
    mask = create_block_mask(lambda row, head, query, key: tree.ancestors[query, key], 1, 1, width, width, "cpu")
    assert_exact(model, plain, [tree], sound(tree) | {"attention_mask": mask})


@pytest.mark.long
def test_under_flash_attention_the_backbone_runs_along_each_path():
    model = probes.tiny_twin("llama", attn="flash_attention_2")
    assert probes.isolate(model).tree_remedy == "backbone"
    tree = Tree(turns())
    assert probes.check(model, sound(tree), probes.Paths(tree.paths)).verdict == "isolated"


@pytest.mark.long
def test_attention_maps_count_a_shared_token_once():
    model, _, repair = repaired(twin("mpt"))
    assert repair.tree_remedy == "modules"
    tree = Tree(turns())
    weights = model(**sound(tree), output_attentions=True).attentions[0]
    torch.testing.assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))
    assert not weights[..., ~tree.ancestors].any()


def test_with_no_remedy_for_trees_a_tree_is_refused(monkeypatch):
    monkeypatch.setattr(Search, "_confirmed_on_trees", lambda *_: iter(()))
    model, _, repair = repaired(TreeModel())
    assert repair.tree_remedy is None
    tree = Tree(answers())
    with pytest.raises(probes.RepairError, match="no repair made a tree exact"):
        model(tree.ids, tree.depths, additive(tree.ancestors))


@pytest.mark.slow
def test_the_diagnosis_offers_the_repair_for_a_tree():
    report = probes.survey(twin("lfm2"), modes=["tree"], explain=False)
    (offer,) = [finding for finding in report["tree"].findings if finding.tried]
    assert (offer.fix_key, offer.tried) == ("isolate", "isolated")
    assert probes.survey(hybrid()[0], modes=["tree"], explain=False).status == 0

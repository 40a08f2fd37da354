"""Trainers that pack prefix trees. The brute force is each rollout alone, or the stock DPO trainer."""

import json
import random
import textwrap
from functools import cache

import pytest
import torch
import transformers
import trl
from peft import LoraConfig
from trl.trainer.async_grpo_trainer import TreeRow

import probes
from fixtures.builders import tree_trainers as built
from fixtures.builders.models import tiny
from fixtures.builders.trainers import plain_trainer
from fixtures.builders.trees import Tree, additive, answers, random_examples, tree_loss, turns
from fixtures.oracles.losses import first_gradient
from fixtures.oracles.rollouts import plain_tree_kernel, policy_gradient, sampled_by
from probes import trainer as command
from probes.layout.tree_align import TreeFinder
from probes.training.hf.given_rollouts import new_sample

pytestmark = pytest.mark.usefixtures("no_repair_search")
DPO_FAULTS = {
    "mask": ("leaks", "mask-open-cells"),
    "positions": ("differs", "positions-not-depths"),
    "neighbour": ("leaks", "loss-crosses-boundary"),
    "reference mask": ("leaks", "mask-open-cells"),
    "reference neighbour": ("leaks", "loss-crosses-boundary"),
}


def served(steps, **settings):
    """A trainer whose every step takes the seven rollouts of one seed."""
    samples = [rollout for seed in range(steps + 3) for rollout in built.rollouts(seed)]
    trainer = built.async_grpo_trainer(token_budget=42, max_steps=steps, **settings)
    built.serve(trainer, sampled_by(tiny(num_hidden_layers=1), samples))
    return trainer


def trl_row(examples):
    row = TreeRow()
    for example in examples:
        row.add(new_sample(example, [1] * len(example), 1.0, 0))
    return row


def gap_to_rollouts_alone():
    wanted = policy_gradient(tiny(num_hidden_layers=1), built.rollouts())
    with plain_tree_kernel():
        return (first_gradient(served(1)) - wanted).norm() / wanted.norm()


def assert_sound(result):
    assert result.verdict == "isolated" and result.status == 0 and result.measures["packed"], result
    assert not [item for item in result.findings if item.severity != "info"], result
    assert not result.not_covered, result


def test_async_grpo_is_isolated_on_given_rollouts():
    assert gap_to_rollouts_alone() < 1e-5
    result = probes.check_trainer(built.async_grpo_trainer(), source=built.rollouts())["train"]
    assert_sound(result)
    assert result.measures["lengths"] and result.measures["gradient_gap"] < 1e-5
    assert result.measures["loss_weight_ratios"] == [1] * 7
    assert any("reference kernel" in note for note in result.measures["stand_ins"])


@pytest.mark.parametrize("fault", built.ROW_FAULTS)
@pytest.mark.slow
@pytest.mark.sampled(3, rest="long")
def test_a_fault_in_trls_row_is_found(fault):
    _, verdict, code = built.ROW_FAULTS[fault]
    with built.planted(fault):
        assert gap_to_rollouts_alone() > 1e-2
        result = probes.check_trainer(built.async_grpo_trainer(), source=built.rollouts())["train"]
    assert result.verdict == verdict and code in result.codes, result


@pytest.mark.long
@pytest.mark.parametrize(
    "model, settings",
    [
        ({"model_type": "mistral", "sliding_window": 4}, {}),
        (
            {"model_type": "gemma2", "attn": "eager", "attn_logit_softcapping": 0.5, "head_dim": 12},
            {"gradient_checkpointing": True},
        ),
        ({"model_type": "gemma4_text"}, {}),
        ({}, {"bf16": True, "temperature": 0.7}),
        ({}, {"score_centering": True, "token_budget": None}),
        ({}, {"token_budget": 24, "gradient_accumulation_steps": 3}),
        ({}, {"peft_config": LoraConfig(r=4, init_lora_weights=False)}),
    ],
)
def test_other_sound_set_ups(model, settings):
    is_twin = list(model) == ["model_type"]
    model = probes.tiny_twin(model["model_type"]) if is_twin else tiny(num_hidden_layers=2, **model)
    trainer = built.async_grpo_trainer(model, **settings)
    result = probes.check_trainer(trainer, source=built.rollouts())["train"]
    assert result.status == 0 and not [item for item in result.findings if item.severity != "info"], result
    assert trainer.model.config._attn_implementation == "tree_fa3"
    assert trainer.args.token_budget == settings.get("token_budget", 48) and not trainer._trained_groups


@pytest.mark.long
def test_a_first_token_that_is_not_clipped_crosses():
    bounds = {"vllm_importance_sampling_clip_min": 0, "vllm_importance_sampling_clip_max": 1e9, "epsilon": 1e9}
    with built.planted("first token from its neighbour"):
        result = probes.check_trainer(built.async_grpo_trainer(**bounds), source=built.rollouts())["train"]
    assert result.verdict == "leaks" and "loss-crosses-boundary" in result.codes, result


@pytest.mark.long
def test_a_window_that_the_tree_loses_is_not_lost_alone():
    trainer = built.async_grpo_trainer(tiny("mistral", num_hidden_layers=1, sliding_window=4))
    attention = trainer.model.model.layers[0].self_attn
    attention.config = type(attention.config)(**{**attention.config.to_dict(), "sliding_window": None})
    attention.config._attn_implementation = "tree_fa3"
    assert probes.check_trainer(trainer, source=built.rollouts())["train"].verdict == "differs"


@pytest.mark.long
@pytest.mark.parametrize("fault", [None, *built.ROW_FAULTS])
def test_rollouts_that_share_nothing(fault):
    examples = [[first, *example] for first, example in enumerate(answers(), 30)]
    with built.planted(fault):
        result = probes.check_trainer(built.async_grpo_trainer(), source=examples)["train"]
    is_harmless = fault in (None, "shared token once", "positions are not depths")  # RoPE reads only distances.
    assert result.status == (0 if is_harmless else 1), result


def test_rollouts_that_cannot_be_used():
    trainer = built.async_grpo_trainer()
    result = probes.check_trainer(trainer)["train"]
    assert result.verdict == "inconclusive" and "source=" in result.findings[0].message
    bad = [[], 3, [{"prompt": "a"}], [[5, 999]], [{"input_ids": [5, 6], "completion_mask": [1]}], ["text"]]
    for source in bad:
        with pytest.raises(probes.InputError, match="(?i)rollout"):
            probes.check_trainer(trainer, source=source)
    with pytest.raises(probes.InputError, match="not trained"):
        trainer.train()


@pytest.mark.long
def test_the_guard_takes_the_trainers_own_rollouts_and_changes_nothing():
    weights = []
    for guards in ([], [probes.PackingGuard(budget=0)]):
        trainer = served(3, learning_rate=3e-3)  # Later steps clip some tokens.
        for guard in guards:
            trainer.add_callback(guard)
        with plain_tree_kernel():
            trainer.train()
        weights.append(torch.cat([parameter.flatten() for parameter in trainer.model.parameters()]))
    assert torch.equal(*weights)
    assert_sound(guard.report["train"])
    assert guard.report["train"].measures["watched"]["batches"] == 3


@pytest.mark.parametrize("fault", built.ROW_FAULTS)
@pytest.mark.slow
@pytest.mark.sampled(5, rest="long")
def test_the_guard_stops_a_fault_that_begins_in_a_later_step(fault):
    trainer = served(4)
    trainer.add_callback(probes.PackingGuard(budget=0))
    with built.planted(fault, from_group=4), plain_tree_kernel(), pytest.raises(probes.PackingError) as stop:
        trainer.train()
    assert trainer.state.global_step == 2 and built.ROW_FAULTS[fault][2] in stop.value.report["train"].codes


def test_the_finder_reads_trls_rows_of_few_distinct_tokens():
    draw = random.Random(0)
    for _ in range(150):
        examples = [[token % 3 for token in example] for example in random_examples(draw, draw.randint(2, 7))]
        packed = trl_row(examples).pack()
        batch = {name: packed[name][None] for name in ("input_ids", "position_ids")}
        layout = TreeFinder(examples).layout_in(batch, batch["input_ids"], holds_all=True)
        paths = packed["tree_kv_index"].tensor_split(packed["tree_cu_chains_k"][1:-1].tolist())
        assert {tuple(path.tolist()) for path in layout.tokens} == {tuple(path.tolist()) for path in paths}, examples


@cache
def stock_dpo_gradient():
    return first_gradient(built.shared_prompt_dpo(kind=trl.DPOTrainer))


def gap_to_stock_dpo(fault, in_collator):
    gradient = first_gradient(built.shared_prompt_dpo(fault, in_collator=in_collator))
    return (gradient - stock_dpo_gradient()).norm() / gradient.norm()


@pytest.mark.parametrize("in_collator", [False, True])
@pytest.mark.sampled(2, rest="long")
def test_shared_prompt_dpo_is_isolated(in_collator):
    assert gap_to_stock_dpo(None, in_collator) < 1e-5
    assert_sound(probes.check_trainer(built.shared_prompt_dpo(in_collator=in_collator))["train"])


@pytest.mark.parametrize(
    "fault, in_collator", [(fault, False) for fault in DPO_FAULTS] + [(fault, True) for fault in [*DPO_FAULTS][:3]]
)
@pytest.mark.slow
@pytest.mark.sampled(8, rest="long")
def test_a_fault_in_shared_prompt_dpo_is_found(fault, in_collator):
    assert gap_to_stock_dpo(fault, in_collator) > 1e-4
    result = probes.check_trainer(built.shared_prompt_dpo(fault, in_collator=in_collator))["train"]
    verdict, code = DPO_FAULTS[fault]
    assert result.verdict == verdict and code in result.codes, result


@pytest.mark.long
@pytest.mark.parametrize("fault", [None, "mask", "positions"])
def test_the_guard_watches_shared_prompt_dpo(fault):
    class GoesWrong(built.SharedPromptDPO):
        def compute_loss(self, *args, **kwargs):
            self.fault = fault if self.state.global_step >= 2 else None
            return super().compute_loss(*args, **kwargs)

    trainer = built.shared_prompt_dpo(kind=GoesWrong, max_steps=4)
    guard = probes.PackingGuard(budget=0)
    trainer.add_callback(guard)
    if fault is None:
        trainer.train()
        assert_sound(guard.report["train"])
        return
    with pytest.raises(probes.PackingError):
        trainer.train()
    assert trainer.state.global_step == 2 and DPO_FAULTS[fault][1] in guard.report["train"].codes


def tree_collator(examples, leaks=False, closer=()):
    tree = Tree([[*example["input_ids"], *closer] for example in examples])
    is_open = torch.ones_like(tree.ancestors).tril() if leaks else tree.ancestors
    return {"input_ids": tree.ids, "position_ids": tree.depths, "attention_mask": additive(is_open)}


@pytest.mark.parametrize("leaks, closer", [(False, [2]), (True, [2]), (False, []), (True, [])])
@pytest.mark.sampled(4, rest="long")
def test_a_tree_collator(leaks, closer):
    examples = [{"input_ids": example} for example in turns()]
    result = probes.check_collator(lambda rows: tree_collator(rows, leaks, closer), tiny(), examples=examples)
    assert result.verdict == ("leaks" if leaks else "isolated") and len(result.measures["lengths"][0]) == len(examples)
    assert leaks or result.measures["control"] == "leaks"


@pytest.mark.long
@pytest.mark.parametrize("fault", [None, "neighbour", "once"])
def test_a_plain_trainer_with_a_tree_collator(fault):
    class OnTrees(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            tree = Tree(inputs.pop("examples"))
            return tree_loss(model(**inputs).logits, tree, fault)

    def collate(rows):
        return tree_collator(rows) | {"examples": [row["input_ids"] for row in rows]}

    data = [{"input_ids": example} for example in turns()]
    trainer = plain_trainer(data=data, collator=collate, kind=OnTrees, per_device_train_batch_size=len(data))
    trainer.eval_dataset = None
    result = probes.check_trainer(trainer, source=data)["train"]
    assert result.verdict == {None: "isolated", "neighbour": "leaks", "once": "differs"}[fault], result


def labelled_answers(seed, shared=()):
    rows = [[*example[:6], *shared, *example[6:]] for example in answers(seed=seed)]
    return [{"input_ids": row, "labels": [-100] * 6 + row[6:]} for row in rows]


@pytest.mark.long
@pytest.mark.parametrize(
    "fault, verdict", [(None, "isolated"), ("first token", "differs"), ("once, in a later batch", "differs")]
)
def test_a_breadth_first_tree_with_padding_of_any_id(fault, verdict):
    def collate(rows):
        tree = Tree(rows)
        order = tree.depths[0].argsort(stable=True)
        place = order.argsort()
        first = 6 + (fault == "first token")
        terms = [(path[depth - 1], path[depth]) for path in tree.paths for depth in range(first, len(path))]
        terms = sorted(set(terms)) if fault else terms
        allowed = torch.block_diag(tree.ancestors[order][:, order], torch.eye(20, dtype=torch.bool))
        return {
            "input_ids": torch.nn.functional.pad(tree.ids[:, order], (0, 20), value=9),
            "position_ids": torch.nn.functional.pad(tree.depths[:, order], (0, 20)),
            "attention_mask": additive(allowed),
            "terms": place[torch.tensor(terms)],
        }

    class OnTerms(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            parents, children = inputs.pop("terms").T
            logits = model(**inputs, use_cache=False).logits[0, parents]
            return torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, children])

    data = labelled_answers(0) + labelled_answers(20, shared=(31, 32))
    trainer = plain_trainer(data=data, collator=collate, kind=OnTerms, per_device_train_batch_size=3)
    trainer.eval_dataset = None
    result = probes.check_trainer(trainer, source=data)["train"]
    assert (result.verdict, result.status) == (verdict, int(bool(fault))), result


@pytest.mark.parametrize("first", [6, 7])
def test_a_step_that_never_trains_a_branchs_first_token_is_told_so(first):
    def step(examples):
        tree = Tree(examples)
        terms = [(path[depth - 1], path[depth]) for path in tree.paths for depth in range(first, len(path))]
        parents, children = torch.tensor(terms).T
        return torch.nn.functional.cross_entropy(
            model(**tree_collator(examples)).logits[0, parents], tree.ids[0, children]
        )

    model = tiny(num_hidden_layers=1)
    result = probes.check_step(model, step, labelled_answers(0))
    assert ("loss-unlike-source" in result.codes) == bool(result.not_covered) == (first == 7), result


@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.sampled(2, rest="long")
def test_capture_follows_paths_into_other_calls(leaks):
    model = tiny(num_hidden_layers=1)
    examples = [{"input_ids": example} for example in answers()]
    tree = Tree(examples)
    with probes.capture(model, probes.Paths(tree.paths)) as seen:
        with torch.no_grad():
            model(**tree_collator(examples))
            model(**tree_collator(examples[::-1], leaks))
        tree_loss(model(**tree_collator(examples)).logits, tree).backward()
    verdicts = [call["verdict"] for call in seen.result.measures["calls"]]
    assert verdicts == ["isolated", "leaks" if leaks else "isolated", "isolated"], seen.result


ASYNC_GRPO = """
    import datasets, trl
    from fixtures.builders.tree_trainers import no_reward, planted

    args = trl.AsyncGRPOConfig("run", max_steps=2, bf16=False, gradient_accumulation_steps=1)
    with planted({fault!r}):
        trl.AsyncGRPOTrainer({model!r}, no_reward, args, datasets.Dataset.from_dict(dict(prompt=["a"]))).train()
"""
DPO = """
    from fixtures.builders.tree_trainers import shared_prompt_dpo

    shared_prompt_dpo({fault!r}).train()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "script, flags, fault",
    [(ASYNC_GRPO, ["--tiny"], None), (ASYNC_GRPO, [], "branches see each other"), (DPO, [], None), (DPO, [], "mask")],
    ids=["grpo", "faulty grpo", "dpo", "faulty dpo"],
)
def test_the_command(capsys, model_folder, tmp_path, monkeypatch, pytestconfig, script, flags, fault):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    (tmp_path / "train.py").write_text(textwrap.dedent(script).format(model=model_folder, fault=fault))
    rollouts = [{"prompt": "Two and two?", "completion": text} for text in (" Four.", " Five, I think.", " No.")]
    (tmp_path / "rollouts.jsonl").write_text("\n".join(map(json.dumps, rollouts)))
    source = ["--source", tmp_path / "rollouts.jsonl"] if script is ASYNC_GRPO else []
    status = command.main([*map(str, ["--out", tmp_path / "out", "--json", *flags, *source, tmp_path / "train.py"])])
    out, err = capsys.readouterr()
    assert status == (fault is not None), (out[:3000], err)
    assert json.loads(out)["results"][0]["verdict"] == ("leaks" if fault else "isolated")

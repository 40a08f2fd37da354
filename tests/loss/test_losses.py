"""Each planted fault of a loss, and its clean twin, compared with a brute force."""

from functools import cache

import datasets
import pytest
import torch
import transformers
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

import probes
from fixtures.builders.models import EOS, LENGTHS, Plain, batch_for, tiny
from fixtures.builders.padding_free import TRAINERS
from fixtures.builders.trainers import plain_trainer, sentences, sft_trainer
from fixtures.faults import losses
from fixtures.faults.losses import LOSSES, WEIGHTS, flatten, run_model
from fixtures.faults.planting import previous
from fixtures.oracles.losses import IGNORED, first_gradient, second_head, token_losses
from probes.measures import WEIGHT_GRADIENTS
from probes.report.comparison import compare_records
from probes.runtime import budget
from probes.runtime.build_call import new_call
from probes.runtime.lm_head import vocabulary_head
from probes.training.hf.loss_groups import declared_group

every_loss = pytest.mark.parametrize("case", LOSSES, ids=lambda case: case.name)
BY_NAME = {case.name: case for case in LOSSES}


def alarms(result):
    codes = [finding.code for finding in result.findings if finding.severity != "info"]
    return [code for code in codes if code != "boundaries-trusted"]


@cache
def oracle_gradient(name):
    case = BY_NAME[name]
    model = case.build(False).model
    case.oracle(model, case.rows()).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def gap_to_oracle(case, fault):
    expected = oracle_gradient(case.name)
    return (first_gradient(case.build(fault)) - expected).norm() / expected.norm()


@cache
def faulty_report(name):
    """Return the report on this planted fault. Several tests read it, and none may change it."""
    return probes.check_trainer(BY_NAME[name].build(True))


@every_loss
def test_planted_fault(case):
    assert gap_to_oracle(case, True) > 1e-2
    result = faulty_report(case.name)["train"]
    assert case.code in alarms(result) and result.status == (case.code != WEIGHTS), result
    assert "match unpacked training" not in repr(result)


@every_loss
def test_clean_twin(case):
    assert gap_to_oracle(case, False) < 1e-5
    result = probes.check_trainer(case.build(False), strict=True)["train"]
    assert result.status == 0 and not alarms(result), result
    assert result.measures["gradient_gap"] < 8 * result.measures["gradient_floor"]


@every_loss
@pytest.mark.parametrize("fault", [False, True])
@pytest.mark.parametrize("how", ["bfloat16 with dropout", "costly"])
@pytest.mark.sampled(27, rest="long")
def test_the_answer_does_not_turn_on_noise_or_size(case, fault, how, monkeypatch):
    if how == "costly":
        monkeypatch.setattr(budget, "_FREE_ON_A_CPU", 0)
        trainer = case.build(fault)
    else:
        trainer = case.build(fault, tiny(num_hidden_layers=2, use_cache=False, attention_dropout=0.1), bf16=True)
    result = probes.check_trainer(trainer)["train"]
    assert case.code in alarms(result) if fault else not alarms(result), result


@pytest.mark.parametrize("fault", [None, "below", "above"])
@pytest.mark.sampled(2, rest="long")
def test_a_costly_call_with_a_fused_head(fault, monkeypatch):
    monkeypatch.setattr(budget, "_FREE_ON_A_CPU", 0)
    trainer = sft_trainer(packing=True)
    model = trainer.model
    fused = model.forward
    if fault == "below":
        model.model.norm.register_forward_hook(lambda module, args, hidden: hidden + previous(hidden))

    def mixing(**batch):
        output = fused(**batch)
        output["log_probs"] = output.log_probs * output.log_probs.detach().mean().exp()
        return output

    if fault == "above":
        model.forward = mixing
    result = probes.check_trainer(trainer)["train"]
    assert result.verdict == ("leaks" if fault else "isolated"), result
    assert fault or "the fused head" in [entry["part"] for entry in result.measures["coverage"]]


def test_a_warning_gives_the_ratios():
    result = faulty_report("a mean for each row")["train"]
    assert result.measures["loss_weight_ratios"] == pytest.approx([4 * n / 28 for n in (8, 5, 11, 4)], rel=1e-3)
    assert "one mean over the pack" in repr(result)
    assert "4 times as much" in repr(faulty_report("divided by rows"))


@pytest.mark.parametrize("fault", [False, True])
def test_packs_of_unequally_many_pairs(fault):
    parts = losses.texts((7, 5, 6, 8, 9, 5, 6, 7))
    rows = [
        {"input_ids": sum((p["input_ids"] for p in pack), []), "seq_lengths": [len(p["input_ids"]) for p in pack]}
        for pack in (parts[:2], parts[2:])
    ]

    def collate(features):
        pieces = torch.tensor(features[0]["input_ids"]).split(features[0]["seq_lengths"])
        return flatten([{"input_ids": piece.tolist()} for piece in pieces])

    class Pairs(transformers.Trainer):
        def get_batch_samples(self, *args, **kwargs):
            batches, _ = super().get_batch_samples(*args, **kwargs)
            return batches, sum((batch["position_ids"] == 0).sum() // 2 for batch in batches)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            mean = losses.pairs_of_rows(False, model, inputs)
            return mean if fault else mean * (inputs["position_ids"] == 0).sum() / 2 / num_items_in_batch

    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "remove_unused_columns": False}
    trainer = plain_trainer(data=datasets.Dataset.from_list(rows), collator=collate, kind=Pairs, **settings)
    trainer.eval_dataset = None
    result = probes.check_trainer(trainer)["train"]
    assert (result.status, alarms(result)) == (0, [WEIGHTS] * fault), result
    ratios = result.measures["loss_weight_ratios"]
    assert max(ratios) / min(ratios) == pytest.approx(3 if fault else 1)


@pytest.mark.parametrize("groups", ["three neighbours", "pairs from the halves"])
def test_the_groups_of_an_own_loss_are_found(groups):
    def loss(fault, model, batch):
        parts = losses.by_example(token_losses(run_model(model, batch).logits, batch["labels"]), batch)
        sums = torch.stack([part.sum() for part in parts])
        by_group = sums.view(-1, 3) if groups == "three neighbours" else sums.view(2, -1).T
        return -(-0.1 * by_group).log_softmax(1)[:, 0].mean()

    case = losses.Loss("", "", loss, rows=lambda: losses.texts((7, 5, 6, 8, 9, 4)))
    result = probes.check_trainer(case.build(False, per_device_train_batch_size=6), strict=True)["train"]
    assert (result.status, alarms(result)) == (0, []), result
    assert result.measures["gradient_gap"] < 8 * result.measures["gradient_floor"]


def test_each_of_trls_trainers_declares_its_groups():
    declared = {name: declared_group(object.__new__(subclass)) for name, (_, subclass, *_) in TRAINERS.items()}
    assert declared == dict.fromkeys(TRAINERS, "example") | {"DPO": "pair", "Reward": "pair"}
    namesake = type("DPOTrainer", (trl.SFTTrainer,), {"__module__": __name__})
    assert declared_group(object.__new__(namesake)) is None


@pytest.mark.parametrize("column", ["labels", "shifted labels", "weights"])
@pytest.mark.parametrize("fault", [False, True])
def test_a_column_that_drifted_before_the_trainer_saw_it(fault, column):
    source = [row | {"weights": [float(label != IGNORED) for label in row["labels"]]} for row in losses.chats()]
    batch = losses.drifting(fault)(source)
    batch["weights"] = (batch["labels"] != IGNORED).float()
    if column == "weights":
        batch["labels"] = flatten(source)["labels"]
    if column == "shifted labels":
        batch |= {name: batch[name].roll(-1, 1) for name in ("labels", "weights")}

    def loss(_, model, batch):
        labels, weights = (batch[name].roll(int(column == "shifted labels"), 1) for name in ("labels", "weights"))
        return (token_losses(run_model(model, batch).logits, labels) * weights.roll(-1, 1)).sum()

    packed = [{name: value[0].tolist() for name, value in batch.items()}]
    case = losses.Loss("", "", loss, lambda _: transformers.default_data_collator, lambda: packed)
    result = probes.check_trainer(case.build(fault), source=source)["train"]
    assert (result.status, losses.OTHER in result.codes) == (fault, fault), result


@pytest.mark.parametrize("fault", [False, True])
def test_a_head_on_detached_states(fault):
    def loss(fault, model, batch):
        output = run_model(model, batch, output_hidden_states=True)
        far = batch["labels"] if fault else batch["labels"].masked_fill(batch["position_ids"] < 2, IGNORED)
        second = token_losses(second_head(output.hidden_states[-1].detach(), model), far, 2)
        return token_losses(output.logits, batch["labels"]).sum() + second.sum()

    result = probes.check_trainer(losses.Loss("", "", loss).build(fault))["train"]
    assert (result.status, losses.CROSSES in result.codes) == (fault, fault), result


def test_two_terms_with_a_mean_each_are_no_error():
    def loss(fault, model, batch):
        logits = run_model(model, batch).logits
        last = torch.stack([part[-1] for part in losses.by_example(logits, batch)])
        return token_losses(logits, batch["labels"])[0].sum() / losses.count_targets(batch) + last[:, 0].square().mean()

    assert probes.check_trainer(losses.Loss("", "", loss).build(False)).status == 0


@pytest.mark.parametrize("by_rows", [False, True])
def test_the_scale_of_a_loss_that_reads_one_row(by_rows):
    def loss(fault, model, batch):
        total = token_losses(run_model(model, batch).logits, batch["labels"])[0].sum()
        return total / (len(batch["input_ids"]) if by_rows else 1)

    result = probes.check_trainer(losses.Loss("", "", loss).build(False))["train"]
    assert (alarms(result), result.not_covered) == (([WEIGHTS], []) if by_rows else ([], ["the scale of the loss"]))


def test_a_check_leaves_the_state_of_a_loss_as_it_was():
    class Running:
        mean = 0.0

    def compute_loss(model, inputs, **_):
        trainer.running.mean += next(trainer.steps)
        return losses.from_ids(False, model, inputs)

    trainer = plain_trainer()
    trainer.compute_loss = compute_loss
    trainer.running = Running()
    trainer.steps = iter(range(1, 99))
    assert probes.check_trainer(trainer).status == 0
    assert (trainer.running.mean, next(trainer.steps)) == (0, 1)


@pytest.mark.parametrize("fault", [False, True])
def test_a_balance_loss_over_the_row(fault):
    def loss(fault, model, batch):
        output = run_model(model, batch, output_router_logits=True)
        chances = output.router_logits[-1].softmax(-1)
        rows = chances.unflatten(0, batch["input_ids"].shape)
        groups = rows if fault else losses.by_example(chances[None], batch)
        balance = sum(group.mean(0).square().sum() for group in groups)
        return token_losses(output.logits, batch["labels"]).sum() + balance

    model = tiny("mixtral", num_hidden_layers=2, num_local_experts=4, use_cache=False)
    result = probes.check_trainer(losses.Loss("", "", loss).build(fault, model))["train"]
    assert (result.status, alarms(result)) == (0, ["loss-couples-examples"] * fault), result
    assert not fault or ("layers.1.mlp.gate" in repr(result) and "match unpacked training" not in repr(result))


@pytest.mark.parametrize("costly", [False, True])
@pytest.mark.sampled(2, rest="long")
def test_a_stock_balance_loss_is_no_warning(costly, monkeypatch):
    if costly:
        monkeypatch.setattr(budget, "_FREE_ON_A_CPU", 0)
    model = tiny("mixtral", num_hidden_layers=2, num_local_experts=4)
    result = probes.check_trainer(sft_trainer(model, packing=True), strict=True)["train"]
    assert (result.status, alarms(result)) == (0, []), result
    assert "auxiliary-loss" in result.codes and "weights them differently" not in repr(result)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_mean_over_tokens_that_reads_one_row_is_no_warning(accumulation):
    case = BY_NAME["a mean over tokens that counts them twice"]
    trainer = case.build(False, per_device_train_batch_size=4 // accumulation, gradient_accumulation_steps=accumulation)
    result = probes.check_trainer(trainer)["train"]
    assert (
        not alarms(result)
        and "loss-token-mean" in result.codes
        and "same outputs and gradients as alone" in repr(result)
    )


@pytest.mark.parametrize("column", ["labels", "assistant_masks", "completion_mask"])
@pytest.mark.parametrize("adds_eos", [False, True])
@pytest.mark.parametrize("dropped", [False, True])
def test_labels_come_from_the_source_where_the_packer_dropped_them(column, adds_eos, dropped):
    def as_column(labels):
        return labels if column == "labels" else [int(label != IGNORED) for label in labels]

    def collate(rows):
        batch = {name: torch.tensor([row[name] for row in rows]) for name in ("input_ids", "position_ids")}
        trained = batch["position_ids"] != 0
        if column in rows[0]:
            trained &= torch.tensor([row[column] for row in rows]) > 0
        return batch | {"labels": batch["input_ids"].masked_fill(~trained, IGNORED)}

    end = -1 if adds_eos else None
    source = [{"input_ids": row["input_ids"][:end], column: as_column(row["labels"][:end])} for row in losses.chats()]
    packed = {name: value[0].tolist() for name, value in flatten(losses.chats()).items()}
    labels = packed.pop("labels")
    if not dropped:
        packed[column] = as_column(labels)
    trainer = losses.Loss("", "", None, lambda _: collate, lambda: [packed]).build(False)
    result = probes.check_trainer(trainer, source=source)["train"]
    assert alarms(result) == [losses.OTHER] * dropped, result
    assert (f"The source has {column}" in repr(result)) == dropped


@pytest.mark.parametrize("strategy, text", [("bfd", ""), ("bfd_split", "x" * 64)])
def test_an_example_of_one_token_in_a_batch_of_two_rows(strategy, text):
    data = datasets.Dataset.from_dict({"text": [row for sentence in sentences(12) for row in (sentence, text)]})
    trainer = sft_trainer(data=data, packing=True, packing_strategy=strategy, max_length=64)
    result = probes.check_trainer(trainer, source=data)["train"]
    assert 1 in sum(result.measures["lengths"], []) and result.status == 0 and "gradient_gap" in result.measures, result


@pytest.mark.parametrize("crossing", [False, True])
@pytest.mark.parametrize("rows", [[[6, 1, 4], [1, 9, 1]], [[1, 5, 1, 1]]])
def test_examples_of_one_token_in_a_check(rows, crossing):
    batch = batch_for(lengths=rows)
    batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, IGNORED)
    if crossing:
        after_one = sum(rows[0][: rows[0].index(1) + 1])
        batch["labels"][0, after_one] = batch["input_ids"][0, after_one]
    assert probes.check(tiny(num_hidden_layers=1), batch, rows).verdict == ("leaks" if crossing else "isolated")


class WideInside(torch.nn.Module):
    """Its feed-forward layer is as wide as its vocabulary, and its head is tied or comes first."""

    def __init__(self, tied):
        super().__init__()
        torch.manual_seed(0)
        self.words = torch.nn.Embedding(260, 16)
        self.head = None if tied else torch.nn.Linear(16, 260)
        self.up = torch.nn.Linear(16, 260)
        self.down = torch.nn.Linear(260, 16)
        self.value = torch.nn.Linear(16, 1)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.words(input_ids)
        hidden = hidden + self.down(self.up(hidden).tanh())
        mask = attention_mask if attention_mask.ndim == 4 else torch.ones(hidden.shape[1:2] * 2).tril().bool()
        hidden = hidden + torch.nn.functional.scaled_dot_product_attention(*[hidden[:, None]] * 3, mask)[:, 0]
        logits = hidden @ self.words.weight.T if self.head is None else self.head(hidden)
        return {"loss": token_losses(logits, labels).sum(), "logits": logits, "values": self.value(hidden)}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("crossing", [False, True])
def test_a_layer_as_wide_as_the_vocabulary_is_not_the_head(tied, crossing):
    model = WideInside(tied).train()
    ids, _, positions, mask = batch_for("bool-mask").values()
    labels = ids.masked_fill((positions == 0) & (not crossing), IGNORED)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    assert vocabulary_head(new_call(model, batch, LENGTHS)) is model.head
    with probes.capture(model, LENGTHS, causal=True) as captured:
        model(**batch)["loss"].backward()
    for result in (captured.result, probes.check(model, batch, LENGTHS, causal=True)):
        assert (result.status, bool(alarms(result))) == (crossing, crossing), result


@pytest.mark.parametrize("gain, is_covered", [(1, True), (400, False)])
def test_gradients_under_a_very_high_floor_are_not_covered(gain, is_covered):
    model = tiny(num_hidden_layers=2).bfloat16()
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= gain
    result = probes.check(model, flatten(losses.texts()) | {"use_cache": False}, [9, 6, 12, 5])
    assert result.verdict == "isolated" and (result.measures["gradient_floor"] < 0.06) == is_covered, result
    assert (WEIGHT_GRADIENTS.phrase not in result.not_covered) == is_covered
    assert (
        ("same outputs and gradients as alone" in repr(result))
        == ("match unpacked training" in repr(result))
        == is_covered
    )


def test_a_loss_that_picks_the_hardest_tokens_is_no_error():
    def loss(fault, model, batch):
        per_token = token_losses(run_model(model, batch).logits, batch["labels"])[0]
        return per_token.topk(int(losses.count_targets(batch)) // 2).values.mean()

    assert probes.check_trainer(losses.Loss("", "", loss).build(False)).status == 0


def test_a_collator_that_masks_at_random_is_no_false_alarm():
    def at_random(batch, rows):
        return {"labels": batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < 0.3, IGNORED)}

    result = probes.check_trainer(losses.Loss("", "", None, lambda _: losses.edited(at_random)).build(False))["train"]
    assert result.status == 0 and "the batch's own labels" in " ".join(result.measures["stand_ins"]), result


def test_a_loss_that_cannot_be_probed_gives_no_verdict():
    def loss(fault, model, batch):
        return run_model(model, batch).logits.detach().mean().requires_grad_()

    result = probes.check_trainer(losses.Loss("", "", loss).build(False))["train"]
    assert (result.verdict, result.codes[0]) == ("inconclusive", "loss-not-probed")


class LossOnly(Plain):
    def __init__(self, masks_itself=False):
        super().__init__()
        self.masks_itself = masks_itself

    def forward(self, tokens, input_pos, mask, labels):
        labels = labels.masked_fill(input_pos == 0, IGNORED) if self.masks_itself else labels
        return token_losses(super().forward(tokens, input_pos, mask), labels).sum()


@pytest.mark.parametrize("masks_itself", [False, True])
def test_a_model_that_returns_nothing_but_its_loss(masks_itself):
    ids, _, positions, mask = batch_for("bool-mask").values()
    batch = {"tokens": ids, "input_pos": positions, "mask": mask, "labels": ids}
    result = probes.check(LossOnly(masks_itself).eval(), batch, LENGTHS, causal=True, strict=True)
    assert result.verdict == ("isolated" if masks_itself else "leaks"), result
    assert ("labels-cross-boundary" in result.codes) != masks_itself


@pytest.mark.parametrize("last, verdict", [("next", "leaks"), ("none", "isolated"), ("its own end", "isolated")])
def test_shifted_labels_in_a_check(last, verdict):
    batch = batch_for()
    batch["input_ids"][batch["position_ids"] == 0] = EOS  # As where one token opens and ends examples.
    targets = batch["input_ids"].roll(-1, 1)
    ends = batch["position_ids"].roll(-1, 1) == 0
    targets[0, -1] = IGNORED
    if last != "next":
        targets[ends] = IGNORED if last == "none" else EOS

    def forward(model, batch):
        logits = run_model(model, batch).logits
        return {"logits": logits, "loss": torch.nn.functional.cross_entropy(logits.mT, batch["targets"])}

    def with_positions(model, batch):
        return forward(model, {"position_ids": None, **batch})

    assert probes.check(tiny(), batch | {"targets": targets}, LENGTHS, call=with_positions).verdict == verdict


@settings(max_examples=10)
@given(st.lists(st.integers(2, 9), min_size=2, max_size=5), st.data())
def test_any_one_label_across_a_boundary_is_found(lengths, data):
    batch = batch_for(lengths=lengths)
    labels = batch["input_ids"].masked_fill(batch["position_ids"] == 0, IGNORED)
    model = tiny(num_hidden_layers=1)
    assert probes.check(model, batch | {"labels": labels}, lengths, strict=True).status == 0
    example = data.draw(st.integers(1, len(lengths) - 1))
    labels[0, sum(lengths[:example])] = batch["input_ids"][0, sum(lengths[:example])]
    result = probes.check(model, batch | {"labels": labels}, lengths)
    assert (
        result.findings[0].message
        == f"The loss trains the last token of example {example} to predict the example that follows."
    )


@pytest.mark.parametrize("fault", [False, True])
def test_capture_reads_the_loss_of_the_block(fault):
    model = tiny().train()
    batch = flatten(losses.texts())
    with probes.capture(model, [9, 6, 12, 5]) as captured:
        losses.from_ids(fault, model, batch).backward()
    assert (captured.result.status, losses.CROSSES in captured.result.codes) == (fault, fault)
    assert captured.result.not_covered == ["the loss against unpacked"]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("fault", [False, True])
def test_capture_probes_the_loss_of_every_call(fault, compiled):
    model = tiny(use_cache=False).train()
    batch = flatten(losses.texts())
    second = batch | {"labels": batch["input_ids"]} if fault else batch

    def both():
        return model(**batch).loss + model(**second).loss

    with probes.capture(model, [9, 6, 12, 5], strict=True) as captured:
        (torch.compile(both, backend="eager") if compiled else both)().backward()
    assert (captured.result.status, losses.CROSSES in captured.result.codes) == (fault, fault), captured.result


@pytest.mark.parametrize("fault", [False, True])
def test_a_loss_after_the_logits_with_its_own_ignored_label(fault):
    def forward(model, batch):
        logits = model(batch["input_ids"], position_ids=batch.get("position_ids"), use_cache=False).logits
        return logits, torch.nn.functional.cross_entropy(logits.mT, batch["targets"], ignore_index=-1)

    batch = losses.shifted_targets(fault)(losses.texts())
    batch["targets"].clamp_(min=-1)
    result = probes.check(tiny(), batch, [9, 6, 12, 5], call=forward, strict=True)
    assert alarms(result) == [losses.CROSSES] * fault, result


def test_the_figure_and_the_page_give_each_weight(tmp_path):
    report = faulty_report("targets taken from the ids")
    first = report["train"].evidence["loss"]["examples"][0]
    assert first["packed"] == pytest.approx([1 / 31] * 9, rel=1e-3) and first["marked"] == [8]
    assert first["unpacked"][-1] == 0 and first["tokens"] is None
    assert len(report.figures()["loss"].axes) == 2
    report.save(tmp_path)
    assert "<mark>0.032</mark>" in (tmp_path / "report.html").read_text() and (tmp_path / "loss.png").exists()


def test_the_guard_prints_its_warnings_and_logs_1_only_when_all_is_well(capsys):
    for name, logged in (("divided by rows", 1), ("labels on first tokens", 0)):
        trainer = BY_NAME[name].build(True)
        trainer.add_callback(probes.PackingGuard(warn=True))
        trainer.train()
        assert trainer.state.log_history[0]["probes/train_isolated"] == logged
        assert f"[{BY_NAME[name].code}]" in capsys.readouterr().err


def test_compare_calls_mended_only_what_was_looked_for():
    case = BY_NAME["answers drift"]
    old = faulty_report(case.name).to_dict()
    lines, status = compare_records(old, probes.check_trainer(case.build(False)).to_dict())
    assert status == 0 and f"MENDED  train: {case.code}" in lines
    lines, status = compare_records(old, probes.check_trainer(case.build(False), quick=True).to_dict())
    assert status == 3 and not any(line.startswith(("MENDED", "BETTER")) for line in lines)


def test_label_smoothing_hides_nothing():
    crossing = transformers.DataCollatorWithFlattening(separator_id=EOS)
    old, new = (probes.check_trainer(plain_trainer(collator=crossing, label_smoothing_factor=f)) for f in (0, 0.1))
    assert {losses.CROSSES, "labels-cross-boundary"} <= set(new["train"].codes)
    assert not any("MENDED" in line for line in compare_records(old.to_dict(), new.to_dict())[0])


@pytest.mark.parametrize(
    "settings", [{"loss_type": "dft"}, {"label_smoothing_factor": 0.1}, {"pad_to_multiple_of": 64}]
)
@pytest.mark.sampled(2, rest="long")
def test_the_losses_of_sft_are_clean(settings):
    result = probes.check_trainer(sft_trainer(packing=True, gradient_accumulation_steps=2, **settings))["train"]
    assert result.status == 0 and not alarms(result), result

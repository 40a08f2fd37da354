"""The guard after its first check: each step's batches, the model's state, its calls, and the spot checks."""

import json
import random

import pytest
import torch
import transformers
from accelerate import PartialState

import probes
from fixtures.builders.far_device import FAR, far_device, trainers_on_far_device
from fixtures.builders.models import EOS, tiny
from fixtures.builders.trainers import dpo_trainer, plain_trainer
from fixtures.faults.epochs import FAULTS, Collator, examples, own_trainer, packed_rows
from probes.training.watch.timeline import Timeline

pytestmark = pytest.mark.usefixtures("no_repair_search")
DATA = examples()
ROWS = packed_rows(DATA)


def after_step(number, change):
    class Changes(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == number:
                change(model)

    return Changes()


def guarded(trainer, *callbacks, **options):
    guard = probes.PackingGuard(**options)
    for callback in (guard, *callbacks):
        trainer.add_callback(callback)
    return guard


def weights(trainer):
    return [parameter.tolist() for parameter in trainer.model.parameters()]


def stopped(trainer):
    """Return the error, once it is shown that the step in which it came made no update."""
    last = []
    trainer.add_callback(
        type("Last", (transformers.TrainerCallback,), {"on_step_end": lambda *_, **__: last.append(weights(trainer))})()
    )
    with pytest.raises(probes.PackingError, match="Stopped before the update of step") as error:
        trainer.train()
    assert weights(trainer) == last[-1]
    assert f"step {trainer.state.global_step + 1}." in str(error.value)
    return error.value


@pytest.mark.parametrize("fault", ["positions run on", "one open cell", "a prompt labelled"])
@pytest.mark.sampled(3)
def test_a_batch_that_goes_wrong_in_the_second_epoch(fault, tmp_path):
    faulty_step = len(ROWS) + 3
    marks, spoil = FAULTS[fault]
    trainer = own_trainer(ROWS, Collator(marks, spoil, faulty_step - 1), max_steps=30, output_dir=str(tmp_path))
    guard = guarded(trainer, source=DATA, budget=0)
    error = stopped(trainer)
    assert trainer.state.global_step == faulty_step - 1 and error.report.status == guard.report.status == 1
    assert probes.read_record(tmp_path / "probes")["results"][0]["measures"]["watched"]["steps"] == faulty_step
    assert (tmp_path / "probes/watch.png").exists() and "get_batch_samples" not in vars(trainer)


def test_rows_come_from_the_dataloaders_workers():
    """Only the rows show that these positions are wrong, since there is no source."""

    def in_the_second_epoch(rows):
        batch = transformers.DataCollatorWithFlattening()(rows)
        if switch:
            batch["position_ids"] = torch.arange(batch["input_ids"].shape[1])[None]
            batch["labels"] = batch["input_ids"].clone()
        return batch

    switch = []
    trainer = own_trainer(
        DATA[:12], in_the_second_epoch, per_device_train_batch_size=3, max_steps=8, dataloader_num_workers=1
    )
    guarded(trainer, after_step(2, switch.append), budget=0)
    assert stopped(trainer).report["train"].verdict == "leaks" and trainer.state.global_step == 4


def cache_on(model):
    model.config.use_cache = True


def hook_that_mixes(model):
    model.model.norm.register_forward_hook(lambda module, args, hidden: hidden + hidden.mean(1, keepdim=True))


def forward_that_mixes(model):
    model.model.norm.forward = lambda hidden: hidden + hidden.roll(1, 1)


def flattening_trainer(model=None, **settings):
    collator = transformers.DataCollatorWithFlattening()
    return own_trainer(DATA, collator, model, **{"per_device_train_batch_size": 3, "max_steps": 6, **settings})


@pytest.mark.parametrize("change", [cache_on, hook_that_mixes, forward_that_mixes])
@pytest.mark.slow
@pytest.mark.sampled(3, rest="long")
def test_a_callback_that_changes_the_model_midway(change):
    trainer = flattening_trainer()
    guarded(trainer, after_step(3, change), budget=0)
    error = stopped(trainer)
    assert trainer.state.global_step == 3 and error.report["train"].verdict == "leaks"
    assert change is not cache_on or "model.config.use_cache became True" in str(error)


@pytest.mark.long
def test_a_change_that_only_evaluation_feels():
    trainer = plain_trainer(tiny(num_hidden_layers=1), gradient_checkpointing=True, max_steps=4)
    guarded(trainer, after_step(2, cache_on), budget=0)
    assert [result.verdict for result in stopped(trainer).report] == ["isolated", "leaks"]


def test_a_setting_that_goes_back_and_forth_is_probed_once():
    class Toggles(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.is_odd = bool(state.global_step % 2)

    trainer = flattening_trainer(max_steps=8)
    trainer.model.is_odd = False
    guard = guarded(trainer, Toggles(), budget=0)
    trainer.train()
    assert guard.report.status == 0 and guard.report["train"].measures["watched"]["probes"] == 1


def in_place(inputs):
    inputs["position_ids"].copy_(torch.arange(inputs["input_ids"].shape[1]))


@pytest.mark.parametrize("change", [in_place, lambda inputs: inputs.pop("position_ids")], ids=["changed", "dropped"])
def test_a_step_that_spoils_its_own_arguments(change):
    class Spoiling(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if self.state.global_step == 3:
                change(inputs)
            return super().compute_loss(model, inputs, *args, **kwargs)

    trainer = flattening_trainer(kind=Spoiling, gradient_accumulation_steps=2)
    guarded(trainer, budget=0)
    assert stopped(trainer).report["train"].verdict == "leaks" and trainer.state.global_step == 3


@pytest.mark.parametrize("once", [False, True])
def test_a_step_that_begins_to_spoil_its_labels(once):
    """A fault that does not come again when the step is probed is found in the call itself."""
    spoiled = []

    class Spoiling(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if self.state.global_step == 2 and not (once and spoiled):
                spoiled.append(True)
                inputs["labels"] = inputs["input_ids"].masked_fill((inputs["position_ids"] == 0) & (not once), -100)
            return super().compute_loss(model, inputs, *args, **kwargs)

    trainer = flattening_trainer(kind=Spoiling)
    guarded(trainer, source=DATA, budget=0)
    assert "the step gave the model" in str(stopped(trainer)) and trainer.state.global_step == 2


@pytest.mark.slow
def test_a_stock_preference_run_is_not_probed_again_and_again():
    trainer = dpo_trainer(tiny(num_hidden_layers=1), gradient_checkpointing=True, max_steps=7)
    trainer.eval_dataset = None
    guard = guarded(trainer, budget=0)
    trainer.train()
    result = guard.report["train"]
    assert result.status == 0 and result.measures["watched"]["probes"] <= 2 and not result.not_covered, result


@pytest.mark.slow
def test_a_setting_that_never_rests_is_given_up_and_strict_stops():
    class Counts(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.config.step = state.global_step

    trainer = flattening_trainer(max_steps=9)
    guarded(trainer, Counts(), budget=0, strict=True)
    assert "later changes to model.config.step" in str(stopped(trainer))


def test_a_step_that_changes_the_model_makes_no_update():
    class Sampling(transformers.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            if self.state.global_step == 2:
                cache_on(model)
            return super().compute_loss(model, *args, **kwargs)

    trainer = flattening_trainer(kind=Sampling)
    guarded(trainer, budget=0)
    assert stopped(trainer).report["train"].verdict == "leaks" and trainer.state.global_step == 2


def test_a_step_that_fails_leaves_no_hook_on_the_model():
    class Interrupted(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            if self.state.global_step:
                raise KeyboardInterrupt
            return super().compute_loss(*args, **kwargs)

    trainer = flattening_trainer(kind=Interrupted)
    guarded(trainer, budget=0, quick=True)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert not trainer.model._forward_pre_hooks


def wrong_for_one_width(model, width):
    def kernel(module, args, hidden):
        return hidden + hidden.roll(1, 1) if hidden.shape[1] == width else hidden

    model.model.layers[0].mlp.register_forward_hook(kernel)
    return model


@pytest.fixture
def always_due(monkeypatch):
    """Time decides when a spot check is due, so that is tested apart."""
    monkeypatch.setattr("probes.training.watch.spot_checks.SpotChecks.is_due", lambda self, *_: self.budget > 0)


def test_a_spot_check_finds_a_kernel_that_is_wrong_for_one_shape(always_due):
    widths = [batch["input_ids"].shape[1] for batch in flattening_trainer().get_train_dataloader()]
    step = next(step for step, width in enumerate(widths) if step and widths.count(width) == 1)
    trainer = flattening_trainer(wrong_for_one_width(tiny(num_hidden_layers=1), widths[step]), max_steps=step + 2)
    guarded(trainer)
    error = stopped(trainer)
    assert trainer.state.global_step == step and "a spot check" in str(error)


@pytest.mark.parametrize("budget", [0, 0.02, 0.3])
def test_spot_checks_keep_to_their_budget(budget):
    from probes.training.watch.spot_checks import SpotChecks

    checks = SpotChecks(budget)
    draw = random.Random(0)
    elapsed = 0.0
    for batches in range(1, 5000):
        elapsed += 1
        if checks.is_due(None, elapsed, batches):
            seconds = draw.uniform(1, 2)
            checks.note(None, seconds)
            checks.probing += seconds
            elapsed += seconds
        assert checks.probing <= budget * elapsed
    assert checks.probing >= 0.7 * budget * elapsed


def test_a_sound_run_is_the_same_to_the_bit_and_quiet(always_due, capsys, recwarn, tmp_path):
    saved = []

    class ReadsTheRecord(transformers.TrainerCallback):
        def on_step_begin(self, args, *_, **__):
            saved.append(json.loads((tmp_path / "0.5/probes/report.json").read_text()))

    outcomes = []
    for budget in (None, 0.5):
        model = tiny(num_hidden_layers=1, attention_dropout=0.2)
        settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 4}
        trainer = flattening_trainer(model, max_steps=9, output_dir=str(tmp_path / str(budget)), **settings)
        if budget:
            guard = guarded(trainer, ReadsTheRecord(), budget=budget)
        outcomes.append((trainer.train().training_loss, weights(trainer)))
    assert outcomes[0] == outcomes[1]
    assert capsys.readouterr().err.count("probes,") == 1 and not [
        item for item in recwarn if "solated" in str(item.message)
    ]
    watched = guard.report["train"].measures["watched"]
    assert (watched["steps"], watched["batches"], watched["spot_checks"] + watched["probes"]) == (9, 18, 9)
    assert not [event for event in guard.report["train"].evidence["watch"]["events"] if "config" in event["reason"]]
    assert saved[4]["results"][0]["measures"]["watched"]["steps"] == 4
    assert "9 step(s) watched" in (tmp_path / "0.5/probes/summary.md").read_text()
    assert "watch" in guard.report.figures()


def test_a_resumed_run_is_watched(tmp_path):
    flattening_trainer(output_dir=str(tmp_path), save_strategy="steps", save_steps=2, max_steps=2).train()
    trainer = flattening_trainer(output_dir=str(tmp_path))
    guard = guarded(trainer, budget=0)
    trainer.train(resume_from_checkpoint=True)
    watched = guard.report["train"].measures["watched"]
    assert (watched["batches"], watched["last_step"], guard.report.status) == (4, 6, 0)


def test_with_warn_the_run_goes_on_and_hears_of_it_once():
    trainer = flattening_trainer()
    guard = guarded(trainer, after_step(2, cache_on), warn=True)
    with pytest.warns(UserWarning, match="LEAKS") as caught:
        assert trainer.train().global_step == 6
    assert sum("LEAKS" in str(item.message) for item in caught) == 1 and guard.report["train"].verdict == "leaks"


@pytest.mark.parametrize("joined_steps, stops", [(1, False), (3, True)])
def test_one_stray_eos_does_not_end_a_run_but_joined_rows_do(joined_steps, stops):
    class Changing(torch.utils.data.Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, index):
            ids = DATA[index]["input_ids"]
            reads.append(index)
            is_joined = 30 + 3 * 2 < len(reads) <= 30 + 3 * (2 + joined_steps)
            return {"input_ids": [40, 41, EOS, *ids] if is_joined else ids}

    reads = []
    trainer = own_trainer(
        Changing(), transformers.DataCollatorWithFlattening(), per_device_train_batch_size=3, max_steps=7
    )
    guard = guarded(trainer, budget=0)
    if stops:
        assert "source=" in str(stopped(trainer))
    else:
        trainer.train()
        assert guard.report["train"].not_covered == ["some rows with an EOS inside"]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_watch_adds_no_device_sync_to_a_step(streamed, monkeypatch):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(DATA)

    syncs = []
    for is_guarded in (False, True):
        with far_device() as traffic, trainers_on_far_device():
            collator = transformers.DataCollatorWithFlattening()
            trainer = own_trainer(Stream() if streamed else DATA, collator, per_device_train_batch_size=4, max_steps=5)
            monkeypatch.setitem(PartialState._shared_state, "device", FAR)  # A stream's batches are sent there.
            counts = []
            counter = type("Counts", (transformers.TrainerCallback,), {})()
            counter.on_step_end = lambda *_, **__: counts.append(traffic.syncs)  # noqa: B023
            trainer.add_callback(counter)
            if is_guarded:
                guard = guarded(trainer, budget=0)
            trainer.train()
        syncs.append(counts[-1] - counts[0])
    assert syncs[0] == syncs[1] and not traffic.refused
    assert guard.report["train"].measures["watched"]["batches"] == 5


def test_a_long_timeline_stays_small_and_keeps_its_sums():
    timeline = Timeline()
    for step in range(1, 20_001):
        timeline.add_step(step, 2, 2, 7)
        timeline.add_event(step, "spot check", "isolated")
    data = timeline.figure_data()
    assert len(data["step"]) <= 512 and len(data["events"]) <= 256
    assert (sum(data["steps"]), sum(data["examples"])) == (20_000, 140_000)
    assert max(b["step"] - a["step"] for a, b in zip(data["events"], data["events"][1:], strict=False)) < 1000


@pytest.mark.parametrize("budget", [-0.1, 2, "2%", True, float("nan")])
def test_a_budget_that_is_no_share_is_refused(budget):
    with pytest.raises(probes.InputError, match="budget"):
        probes.PackingGuard(budget=budget)

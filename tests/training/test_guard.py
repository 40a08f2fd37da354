"""When the guard looks at the model, when it stops a run, and what it tells the user to pass."""

import datasets
import pytest
import torch
import transformers

import probes
from fixtures.builders.models import Plain, byte_tokenizer, tiny
from fixtures.builders.trainers import plain_trainer, sentences, sft_trainer, text_data, token_data

pytestmark = pytest.mark.usefixtures("no_repair_search")
NOT_PACKED = "not packed, as far as can be told"


def joined(separator):
    texts = [separator.join(sentences()[start : start + 2]) + separator for start in range(0, 24, 2)]
    return datasets.Dataset.from_dict({"input_ids": byte_tokenizer()(texts)["input_ids"]})


def padding_trainer(data, evaluation=None):
    collator = transformers.DataCollatorForLanguageModeling(byte_tokenizer(), mlm=False)
    trainer = plain_trainer(tiny(num_hidden_layers=1), data, collator)
    trainer.eval_dataset = evaluation
    return trainer


def guarded(trainer, **options):
    trainer.add_callback(probes.PackingGuard(**options))
    return trainer


def test_it_stops_on_examples_joined_by_eos_and_names_the_argument():
    trainer = guarded(padding_trainer(joined("</s>")))
    with pytest.raises(probes.PackingError, match="INCONCLUSIVE(.|\\n)*source="):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(probes.PackingError, match="LEAKS"):
        guarded(padding_trainer(joined("</s>")), source=token_data()).train()


def test_that_argument_also_clears_rows_that_are_one_example_each():
    data = joined("</s>")
    assert guarded(padding_trainer(data), source=data).train().global_step == 2
    with pytest.warns(UserWarning, match="INCONCLUSIVE"):
        assert guarded(padding_trainer(data), warn=True).train().global_step == 2


def test_who_passed_a_source_is_not_told_to_pass_one():
    with pytest.raises(probes.PackingError, match="must hold every example") as wrong_source:
        guarded(padding_trainer(joined("</s>")), source=token_data(seed=5)).train()
    with pytest.raises(probes.PackingError, match="under 'eval'") as none_for_evaluation:
        guarded(padding_trainer(token_data(), joined("</s>")), source=token_data()).train()
    assert "source=" not in f"{wrong_source.value} {none_for_evaluation.value}"


def test_it_only_warns_where_a_probe_failed():
    class Once(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = (row for row in token_data())

        def __iter__(self):
            return self.rows

    with pytest.warns(UserWarning, match="cannot be copied"):
        assert guarded(padding_trainer(Once())).train().global_step == 2


def test_a_pass_about_nothing_says_so_first(capsys):
    guard = probes.PackingGuard()
    trainer = padding_trainer(joined("\n\n"))
    trainer.add_callback(guard)
    trainer.train()
    assert f"probes, train: {NOT_PACKED}." in capsys.readouterr().err
    assert NOT_PACKED in repr(guard.report["train"]).splitlines()[1] and "source=" in repr(guard.report)
    assert f"train: {NOT_PACKED}." in repr(guard.report.to_dict())
    one_a_row = probes.check(tiny(), {"input_ids": torch.randint(20, 250, (2, 7))}, [[7], [7]])
    assert NOT_PACKED in repr(one_a_row).splitlines()[1]


def callback(event, change):
    return type("Changes", (transformers.TrainerCallback,), {event: lambda *_, model, **__: change(model)})()


def cache_on(model):
    model.config.use_cache = True


def hook_that_mixes(model):
    model.model.norm.register_forward_hook(lambda module, args, hidden: hidden + hidden.mean(1, keepdim=True))


@pytest.mark.parametrize(
    "event, change",
    [("on_train_begin", cache_on), ("on_epoch_begin", hook_that_mixes), ("on_step_begin", cache_on)],
)
def test_it_checks_the_model_as_later_callbacks_leave_it(event, change):
    trainer = guarded(plain_trainer(tiny(num_hidden_layers=1)))
    trainer.eval_dataset = None
    trainer.add_callback(callback(event, change))
    with pytest.raises(probes.PackingError, match="LEAKS"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_later_callback_may_also_be_what_makes_the_run_sound():
    trainer = guarded(plain_trainer(tiny(num_hidden_layers=1)))
    trainer.eval_dataset = None
    cache_on(trainer.model)
    calls = []
    trainer.add_callback(
        callback("on_train_begin", lambda model: calls.append(model.config.update({"use_cache": False})))
    )
    assert trainer.train().global_step == 2 and len(calls) == 1


def test_a_second_check_leaves_the_open_stream_as_it_was(capsys):
    losses = []
    for with_guard in (False, True):
        stream = text_data().to_iterable_dataset().shuffle(seed=1)
        trainer = sft_trainer(tiny(attention_dropout=0.2), stream, packing=True, max_steps=3)
        trainer = guarded(trainer) if with_guard else trainer
        trainer.add_callback(callback("on_step_begin", lambda model: setattr(model, "is_begun", True)))
        losses.append(trainer.train().training_loss)
    assert losses[0] == losses[1] and capsys.readouterr().err.count("probes, train: isolated") == 2


def test_a_check_before_train_names_the_callbacks_that_are_still_to_run():
    trainer = padding_trainer(token_data())
    trainer.add_callback(callback("on_log", cache_on))
    assert probes.check_trainer(trainer)["train"].not_covered == []
    trainer.add_callback(callback("on_train_begin", cache_on))
    with pytest.warns(probes.CoverageWarning, match="what callbacks do to the model"):
        probes.check_trainer(trainer)


class OwnModel(Plain):
    def __init__(self, sees_ahead):
        super().__init__()
        self.sees_ahead = sees_ahead

    def forward(self, input_ids, position_ids, labels):
        numbers = (position_ids == 0).cumsum(1)
        mask = numbers[:, :, None] == numbers[:, None]
        logits = super().forward(input_ids, position_ids, mask if self.sees_ahead else mask.tril())
        return {"loss": torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), "logits": logits}


@pytest.mark.parametrize("sees_ahead", [False, True])
def test_the_advice_to_pass_causal_can_be_followed(sees_ahead):
    trainer = plain_trainer(OwnModel(sees_ahead))
    trainer.eval_dataset = None
    assert "causal=True" in repr(probes.check_trainer(trainer))
    guard = probes.PackingGuard(causal=True, warn=True)
    trainer.add_callback(guard)
    trainer.train()
    assert ("sees-future" in guard.report["train"].codes) == bool(guard.report.status) == sees_ahead, guard.report


def test_outside_a_trainer_the_guard_raises_unless_it_only_warns():
    with pytest.raises(ValueError, match="only as a callback"):
        probes.PackingGuard().on_train_begin(None, None, None)
    with pytest.warns(UserWarning, match="was not checked"):
        probes.PackingGuard(warn=True).on_train_begin(None, None, None)

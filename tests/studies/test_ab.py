import json

import pytest
import torch

import probes
from fixtures.builders.models import byte_tokenizer, tiny
from fixtures.builders.repairs import hybrid
from fixtures.builders.trainers import token_data
from probes import ab
from probes.dataset.examples import Example
from probes.studies.ab import experiment, scoring
from probes.studies.ab.arms import Settings, arm_trainer, collate

EXAMPLES = [Example(ids, index % 4) for index, ids in enumerate(token_data(12)["input_ids"])]


@pytest.mark.parametrize("length", [48, 512])
def test_isolated_matches_unpacked_and_naive_does_not(length):
    found = {}
    for mode in (None, "position-ids", "naive"):
        trainer = arm_trainer(tiny().double(), [EXAMPLES[:6]], mode, Settings(steps=1, length=length), 0)
        trainer.current_gradient_accumulation_steps = 1
        (batch,), items = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, "cpu")
        loss = trainer.training_step(trainer.model, batch, items)
        found[mode] = torch.cat([loss.view(1), *(p.grad.flatten() for p in trainer.model.parameters())])
    torch.testing.assert_close(found["position-ids"], found[None], rtol=1e-5, atol=1e-6)
    assert (found["naive"] - found[None])[0].abs() > 1e-3
    assert (found["naive"] - found[None])[1:].norm() > 0.1 * found[None][1:].norm()


def test_examples_are_scored_one_at_a_time():
    model = tiny()
    expected = [model(**collate([example], None, 0, model.dtype)[0]).loss.item() for example in EXAMPLES]
    assert scoring.losses(model, EXAMPLES) == pytest.approx(expected)
    together = scoring.losses(model, EXAMPLES, together=4, length=512)
    assert [abs(a - b) < 1e-5 for a, b in zip(together, expected, strict=True)] == [True, False, False, False] * 3


@pytest.mark.parametrize("mode", [None, "position-ids"])
def test_only_the_trained_stretches_have_labels(mode):
    examples = [Example([5, 6, 7, 8, 9], 1, gaps=((2, 4),)), Example([10, 11, 12, 13, 14], gaps=((4, 5),))]
    labels = collate(examples, mode, 16, torch.float32)[0]["labels"]
    assert labels.flatten().tolist() == [-100, 6, -100, -100, 9, -100, 11, 12, 13, -100]


def test_the_ab_says_what_it_read(monkeypatch):
    monkeypatch.setattr(experiment.Experiment, "run", lambda self, *_, **__: {"environment": {}, "experiment": self})
    said = []
    options = {"assistant_only_loss": True, "example_length": 100, "batch_size": 2, "progress": said.append}
    tokenizer = byte_tokenizer(chat=True)
    record = probes.run_ab(tiny(), tokenizer, "fixtures/chat/train.jsonl", **options)
    assert "24 rows kept as chats, trained on the assistant's turns" in said[0]
    assert record["environment"]["read"][0]["rows_kept"] == record["experiment"].counts["read"] == 24
    for example in record["experiment"].training:
        assert len(example.ids) <= 100 and tokenizer.decode(example.ids[: example.prompt_length]).endswith(
            "<assistant>"
        )


def test_intervals():
    assert scoring.interval([1.0]) is None
    assert scoring.interval([1.0, 2.0, 3.0]) == pytest.approx([2 - 2.484, 2 + 2.484], abs=1e-3)
    assert scoring.interval([-1.0, 1.0] * 20)[1] == pytest.approx(2.0227 / 39**0.5, abs=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], marks=pytest.mark.long),
        pytest.param(["--lora", "--config", "fixtures/sft.yaml"], marks=pytest.mark.slow),
    ],
)
def test_command_resumes_after_an_interruption(model_folder, tmp_path, capsys, monkeypatch, flags):
    argv = [model_folder, "--data", "fixtures/chat/train.jsonl", "--steps", "2", "--seeds", "2", "--batch-size", "4"]
    argv += ["--held-out", "3", "--learning-rate", "0.01", "--out", str(tmp_path), "--json", *flags]
    train, trained = experiment.train, []

    def interrupted_once(*args):
        trained.append(1)
        if len(trained) == 3:
            raise KeyboardInterrupt
        return train(*args)

    monkeypatch.setattr(experiment, "train", interrupted_once)
    assert ab.main(argv) == 130
    assert "expect about" in capsys.readouterr().err
    assert ab.main(argv) == 0
    arms = {arm["name"]: arm for arm in json.loads(capsys.readouterr().out)["arms"]}
    assert list(arms) == ["unpacked", "isolated", "naive", *["config"] * bool(flags)]
    assert len(trained) == 2 * len(arms) + 1
    assert (arms["isolated"]["verdict"], arms["naive"]["verdict"]) == ("isolated", "leaks")
    assert arms["isolated"]["outcome"] == "no detectable difference"
    assert abs(arms["isolated"]["delta"]) < 1e-4 < abs(arms["naive"]["delta"])
    assert arms["naive"]["seed_interval"] and arms["naive"]["tokens_per_second"] > 0
    assert not flags or (arms["config"]["verdict"] == "isolated" and arms["config"]["differences"])
    assert (tmp_path / "losses.png").exists()


@pytest.mark.slow
def test_a_repaired_arm_trains_as_the_unpacked_one_does():
    settings = {"steps": 2, "batch_size": 4, "held_out": 3, "learning_rate": 0.01}
    model = hybrid(max_position_embeddings=1024)
    record = probes.run_ab(model, byte_tokenizer(chat=True), "fixtures/chat/train.jsonl", repair=True, **settings)
    arms = {arm["name"]: arm for arm in record["arms"]}
    assert [(name, arm["verdict"]) for name, arm in arms.items()][1:3] == [
        ("isolated", "leaks"),
        ("repaired", "isolated"),
    ]
    assert abs(arms["repaired"]["delta"]) < 1e-4 < abs(arms["isolated"]["delta"])
    assert "model.layers.*.conv" in arms["repaired"]["repair"] and record.figures() and "forward" not in vars(model)

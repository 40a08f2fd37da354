"""Ordinary set-ups of TRL, drawn at random, train through the guard with no alarm."""

import random
import warnings

import datasets
import pytest
import transformers
from peft import LoraConfig

import probes
from fixtures.builders.models import byte_tokenizer, tiny
from fixtures.builders.trainers import sft_trainer

MODELS = [("llama", {}), ("qwen2", {}), ("mistral", {"sliding_window": 24}), ("gpt2", {}), ("qwen3_moe", {})]
PACKINGS = [
    {"packing": True},
    {"packing": True},
    {"packing": True, "packing_strategy": "bfd_split"},
    {"padding_free": True, "max_length": None},
    {},
]


def text(draw, most):
    return " ".join(draw.choices(["a", "red", "fox", "naps", "by", "cold", "logs"], k=draw.randint(1, most)))


def dataset(draw, form, count):
    def row():
        most = draw.choice([2, 4, 4, 8, 30])
        turns = [
            {"role": role, "content": text(draw, most // 2)} for role in ["user", "assistant"] * draw.randint(1, 2)
        ]
        return {
            "text": {"text": text(draw, most)},
            "chat": {"messages": turns},
            "completion": {"prompt": text(draw, 3) + ":", "completion": " " + text(draw, most)},
            "chat completion": {"prompt": turns[:-1], "completion": turns[-1:]},
            "tokens": {"input_ids": byte_tokenizer()(text(draw, most) + "</s>")["input_ids"]},
        }[form]

    return datasets.Dataset.from_list([row() for _ in range(count)])


def sound_run(seed):
    """Return a trainer, its source or None, and its settings."""
    draw = random.Random(seed)
    form = draw.choice(["text", "chat", "completion", "chat completion", "tokens"])
    data = dataset(draw, form, draw.randint(20, 70))
    settings = {
        "max_length": draw.choice([64, 96, 200]),
        "per_device_train_batch_size": draw.randint(1, 4),
        "gradient_accumulation_steps": draw.choice([1, 1, 2, 3]),
        "gradient_checkpointing": draw.random() < 0.3,
        "bf16": draw.random() < 0.2,
        "dataloader_drop_last": draw.random() < 0.2,
        "dataloader_num_workers": draw.choice([0, 0, 0, 2]),
        "pad_to_multiple_of": draw.choice([None, None, 8]),
        "neftune_noise_alpha": draw.choice([None, None, None, 5]),
        "shuffle_dataset": draw.random() < 0.3,
        "max_steps": 14,
        "seed": seed,
        **draw.choice(PACKINGS),
    }
    is_streamed = draw.random() < 0.2
    if is_streamed:  # Accelerate joins a stream's batches by their first axis, which offsets do not have.
        settings |= {"accelerator_config": {"dispatch_batches": False}, "dataloader_num_workers": 0}
    evaluation = None
    if draw.random() < 0.4:
        evaluation = dataset(draw, form, 12)
        settings |= {"eval_strategy": "steps", "eval_steps": 5}
    name, config = draw.choice(MODELS)
    model = tiny(name, attn=draw.choice(["sdpa", "sdpa", "eager"]), num_hidden_layers=1, **config)
    lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, target_modules="all-linear")
    trainer = sft_trainer(
        model,
        data.to_iterable_dataset() if is_streamed else data,
        evaluation,
        byte_tokenizer(chat=True, pad=draw.choice(["<pad>", "</s>"])),
        lora if draw.random() < 0.3 and name != "qwen3_moe" else None,
        **settings,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.kept_by_the_script = (data, evaluation)
    return trainer, draw.choice([None, data]), settings | {"form": form, "model": name, "streamed": is_streamed}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 80))])
def test_a_sound_run_raises_no_alarm(seed, capsys):
    trainer, source, settings = sound_run(seed)
    guard = probes.PackingGuard(source=source, budget=1)
    trainer.add_callback(guard)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Packed examples are not shown")
        assert trainer.train().global_step == 14
    result = guard.report["train"]
    assert guard.report.status == 0 and result.measures["watched"]["steps"] == 14, (settings, guard.report)
    assert result.measures["watched"]["batches"] >= 14
    assert capsys.readouterr().err.count("probes, train: isolated") <= 1

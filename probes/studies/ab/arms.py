"""The arms of the A/B. All see the same examples and labels at each step; only the separation differs."""

import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from ...checks.label_audit import IGNORED
from ...dataset.examples import Example
from ...layout.layout import Layout
from ...layout.modes import Batch, separation


@dataclass(frozen=True)
class Settings:
    steps: int = 15
    batch_size: int = 8
    learning_rate: float = 2e-5
    #: Tokens in a packed row, and in an example.
    length: int = 2048
    example_length: int = 256
    held_out: int = 40
    lora: int = 0
    #: Which examples share a step: random ones, neighbours in the "data", or whole "groups".
    order: str = "shuffled"


def count_tokens(examples: Iterable[Example]) -> int:
    return sum(len(example.ids) for example in examples)


def _first_fit(examples: Sequence[Example], length: int) -> list[list[Example]]:
    """Put each example into the first row that has room for it."""
    rows: list[list[Example]] = []
    for example in examples:
        for row in rows:
            if count_tokens(row) + len(example.ids) <= length:
                row.append(example)
                break
        else:
            rows.append([example])
    return rows


def collate(
    examples: Sequence[Example], mode: str | None, length: int, dtype: torch.dtype
) -> tuple[Batch, list[list[int]]]:
    """Return a step's batch and its lengths: packed under `mode` into rows of at most `length`, or padded if None."""
    rows = _first_fit(examples, length) if mode else [[example] for example in examples]
    lengths = [[len(example.ids) for example in row] for row in rows]
    layout = Layout.parse(lengths, (len(rows), max(map(sum, lengths))))
    ordered = [example for row in rows for example in row]
    ids = torch.zeros(layout.shape, dtype=torch.long)
    ids[layout.real] = torch.tensor([token for example in ordered for token in example.ids])
    # No arm trains on a first token, which an unpacked example has nothing to predict from.
    trained = torch.zeros(layout.shape, dtype=torch.bool)
    trained[layout.real] = torch.cat([torch.from_numpy(example.trained()) for example in ordered])
    batch = {
        "input_ids": ids,
        "labels": ids.masked_fill(~trained | (layout.offset == 0), IGNORED),
    }
    if mode is None:
        return batch | {"attention_mask": layout.real.long(), "use_cache": False}, lengths
    return batch | separation(mode, layout, dtype=dtype, device="cpu"), lengths


def on_device(batch: Batch, device: torch.device) -> Batch:
    return {key: value.to(device) if isinstance(value, torch.Tensor) else value for key, value in batch.items()}


def shared_arguments(settings: Settings, seed: int, device: torch.device) -> dict[str, Any]:
    """Return the training arguments that every arm has in common, the one from the user's config too."""
    return {
        "output_dir": tempfile.gettempdir(),  # Nothing is saved there.
        "max_steps": settings.steps,
        "seed": seed,
        "use_cpu": device.type == "cpu",
        "logging_strategy": "steps",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "eval_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def arm_trainer(
    model: PreTrainedModel, steps: list[list[Example]], mode: str | None, settings: Settings, seed: int
) -> Trainer:
    """Build a real Trainer whose dataset has one item a step, so that no arm can batch differently."""
    arguments = TrainingArguments(
        per_device_train_batch_size=1,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="constant",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        **shared_arguments(settings, seed, model.device),
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # DataParallel would deal a step's rows out to several GPUs.

    def collate_step(items: list[dict[str, list[Example]]]) -> Batch:
        batch, _ = collate(items[0]["examples"], mode, settings.length, model.dtype)
        return batch

    return Trainer(
        model=model,
        args=arguments,
        train_dataset=[{"examples": step} for step in steps],
        data_collator=collate_step,
    )


@dataclass
class TrainingCurve(TrainerCallback):
    """Times the steps, and calls `after_step` outside the timing."""

    after_step: Callable[[int], None]
    seconds: float = 0.0
    peak_bytes: int = 0
    losses: list[float] = field(default_factory=list)
    _started: float = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - self._started
        self.after_step(state.global_step)

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.losses.append(float(logs["loss"]))


def train(trainer: Trainer, after_step: Callable[[int], None]) -> TrainingCurve:
    """Train, and return the losses, the time and the peak memory."""
    curve = TrainingCurve(after_step)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(curve)
    with peak_memory(trainer.args.device) as peak:
        trainer.train()
    curve.peak_bytes = peak[0]
    return curve


@contextmanager
def peak_memory(device: torch.device) -> Iterator[list[int]]:
    """Yield a list whose one item ends as the peak in bytes: allocated on a GPU, resident on a CPU."""
    peak = [0]
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield peak
        peak[0] = torch.cuda.max_memory_allocated(device)
        return

    done = threading.Event()
    process = psutil.Process()

    def watch() -> None:
        peak[0] = process.memory_info().rss
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def switch_off_noise(model: torch.nn.Module) -> None:
    """Zero the dropout rates of an arm's own copy of the model. Freezing the RNG instead would skew its speed."""
    rate_name = re.compile(r"dropout|drop_?(prob|rate|path)|pdrop|layerdrop|jitter|neftune_noise_alpha")
    for module in model.modules():
        is_dropout = re.search("Drop(out|Path)", type(module).__name__)
        for name, value in list(vars(module).items()):
            is_rate = rate_name.search(name) or (is_dropout and name == "p")
            if is_rate and type(value) in (float, int):
                setattr(module, name, type(value)(0))

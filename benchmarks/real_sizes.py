"""What a check costs at real sizes, on tiny twins, in training steps of the same examples.

Time is CPU time on one core. Memory is how far the process's peak rises, which only Linux can tell.
"""

import argparse
import ctypes
import gc
import random
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import torch
import transformers
import trl

import probes
from fixtures.builders.models import byte_tokenizer
from probes.runtime.kernels import reference_kernels

from .cost import row


def megabytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def cost(work):
    """(seconds, added megabytes)"""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    started = time.process_time()
    work()
    return time.process_time() - started, megabytes("VmHWM") - before


def labelled(examples):
    batch, lengths = probes.pack(examples, "position-ids")
    return batch | {"labels": batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)}, lengths


def random_ids(lengths, vocabulary=200):
    draw = random.Random(0)
    return [draw.choices(range(10, vocabulary), k=length) for length in lengths]


def check_against_step(model, examples, step_batch=None):
    """Return the check's time and memory, in steps."""
    batch, lengths = labelled(examples)

    def step():
        with reference_kernels(model.config._attn_implementation, model.device):
            model(**(step_batch or batch)).loss.backward()
        model.zero_grad()

    probes.assert_isolated(model.train(), *labelled([example[:5] for example in examples[:3]]))  # Imports.
    first = cost(step)
    check = cost(lambda: probes.assert_isolated(model, batch, lengths))
    last = cost(step)
    return [2 * ours / (before + after) for ours, before, after in zip(check, first, last, strict=True)]


def sdpa():
    return check_against_step(probes.tiny_twin("llama", context=8192), random_ids(map(len, row(64, 8192))))


def flash(count=640):
    model = probes.tiny_twin("llama", attn="flash_attention_2", context=32 * count)
    examples = random_ids([32] * count)
    rows = torch.tensor(examples)
    return check_against_step(model, examples, {"input_ids": rows, "labels": rows, "use_cache": False})


def vocabulary():
    model = probes.tiny_twin(transformers.LlamaConfig(vocab_size=250_000), keep_vocabulary=True)
    cuts = [0, *sorted(random.Random(0).sample(range(2, 256, 2), 7)), 256]
    return check_against_step(model, random_ids([end - start for start, end in pairwise(cuts)], 250_000))


def sft_trainer(folder, model, data, evaluated=None, **settings):
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_strategy": "no"}
    args = trl.SFTConfig(folder, packing=True, disable_tqdm=True, gradient_checkpointing=False, **settings)
    trainer = trl.SFTTrainer(model, args, train_dataset=data, eval_dataset=evaluated, processing_class=byte_tokenizer())
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trainer(steps=6):
    """Return the time and memory of checking training and evaluation, in optimizer steps."""
    sizes = {"hidden_size": 192, "intermediate_size": 416, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    lengths = random.Random(0).choices(range(20, 200), k=400)
    data = datasets.Dataset.from_dict({"input_ids": random_ids(lengths)})
    evaluated = data.select(range(80))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "max_steps": steps}
        assert probes.check_trainer(sft_trainer(folder, model, evaluated, max_length=32), quick=True)  # Imports.
        packing = sft_trainer(folder, model, data, evaluated, max_length=512, **settings)
        check = cost(lambda: probes.check_trainer(packing, source={"train": data, "eval": evaluated}))
        training = cost(packing.train)
    return check[0] * steps / training[0], check[1] / training[1]


def large_source(count):
    """Return the seconds that check_trainer takes on a tiny twin, with a source of so many rows."""
    draw = np.random.default_rng(0)
    edges = np.append(0, draw.integers(30, 70, count).cumsum())
    columns = {"input_ids": draw.integers(10, 200, edges[-1]), "attention_mask": np.ones(edges[-1], np.int8)}
    table = pyarrow.table({name: pyarrow.ListArray.from_arrays(edges, values) for name, values in columns.items()})
    data = datasets.Dataset(table, fingerprint="source")
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, per_device_train_batch_size=4, use_cpu=True, report_to="none")
        collator = transformers.DataCollatorWithFlattening()
        flattening = transformers.Trainer(probes.tiny_twin("llama"), args, collator, data)
        start = time.perf_counter()
        result = probes.check_trainer(flattening, source=data)["train"]
    assert result and result.measures["lost"] == 0, result
    return time.perf_counter() - start


def refusal():
    """Return the seconds until a row that cannot fit is refused."""
    model = probes.tiny_twin("llama", context=131_072)
    batch, lengths = labelled(random_ids([2048] * 64))
    started = time.perf_counter()
    try:
        probes.check(model, batch, lengths)
    except probes.InputError as error:
        return f"Refused after {time.perf_counter() - started:.1f} s. {error}"
    return "This machine has the memory for it."


#: By name: the title, the job, and the targets for time and memory.
JOBS = {
    "sdpa": ("sdpa, 64 examples in 8,192 tokens", sdpa, 8, ""),
    "flash": ("Flash, 640 examples in 20,480 tokens", flash, 20, 1.5),
    "flash-tenfold": ("Flash, 6,400 examples in 204,800 tokens", lambda: flash(6400), "", 1.5),
    "vocabulary": ("A vocabulary of 250,000, and 8 uneven examples", vocabulary, "", 1.5),
    "trainer": ("check_trainer, training and evaluation, 1.6M parameters", trainer, 8, ""),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}, source and refusal; by default all")
    names = parser.parse_args().jobs or [*JOBS, "source", "refusal"]
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", probes.CoverageWarning)
    transformers.logging.set_verbosity_error()
    print("| | Time, in steps | Target | Peak memory, in steps | Target |\n|---|---|---|---|---|")
    for title, job, time_target, memory_target in (JOBS[name] for name in names if name in JOBS):
        seconds, memory = job()
        print(f"| {title} | {seconds:.1f} | {time_target} | {memory:.2f} | {memory_target} |", flush=True)
    if "source" in names:
        few, many = map(large_source, (100_000, 1_000_000))
        print(f"\nA source of a million rows: {many:.0f} s, which is {many / few:.1f} times that of 100,000.")
    if "refusal" in names:
        print(f"\n131,072 tokens under sdpa: {refusal()}")


if __name__ == "__main__":
    main()

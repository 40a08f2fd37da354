"""What a check costs at real sizes, on tiny twins, in training steps of the same examples.

Time is CPU time on one core. Memory is how far the process's peak rises, which only Linux can tell.
"""

import argparse
import ctypes
import gc
import random
import time
import warnings
from itertools import pairwise
from pathlib import Path

import torch
import transformers

import probes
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
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)} and refusal; by default all")
    names = parser.parse_args().jobs or [*JOBS, "refusal"]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", probes.CoverageWarning)
    transformers.logging.set_verbosity_error()
    print("| | Time, in steps | Target | Peak memory, in steps | Target |\n|---|---|---|---|---|")
    for title, job, time_target, memory_target in (JOBS[name] for name in names if name in JOBS):
        seconds, memory = job()
        print(f"| {title} | {seconds:.1f} | {time_target} | {memory:.2f} | {memory_target} |", flush=True)
    if "refusal" in names:
        print(f"\n131,072 tokens under sdpa: {refusal()}")


if __name__ == "__main__":
    main()

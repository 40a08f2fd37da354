"""The GPU tests, and then what a check costs on a random 1B Llama in bfloat16. Nothing is downloaded.

A step is one forward and backward pass with the loss, and no optimizer. Without CUDA, a narrow model runs on a
simulated device, and the work and the traffic that decide the cost are counted in place of time and memory.
"""

import argparse
import gc
import subprocess
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.utils import is_flash_attn_2_available

import probes
from fixtures.builders.far_device import FAR, far_device
from fixtures.builders.models import tiny
from probes.runtime import budget
from probes.runtime.call import Call
from probes.runtime.memory import GIB
from probes.runtime.state import replaced
from probes.studies.ab.arms import on_device, peak_memory

from .cost import row

EXAMPLES, TOKENS = 64, 8192
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": TOKENS,
}
NARROW = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": TOKENS,
}
#: The step is short, so it is timed this many times, and the fastest counts.
REPEATS = 3


@dataclass(frozen=True)
class Job:
    title: str
    mode: str
    verdict: str
    #: In training steps. The target for memory is always one step's.
    target: int
    quick: bool = False

    def run(self, model, batch, lengths):
        return probes.check(model, batch, lengths, quick=self.quick).verdict


JOBS = [
    Job("`check`", "position-ids", "isolated", 8),
    Job("`check`, `quick=True`", "position-ids", "isolated", 3, quick=True),
    Job("A leaking row, with diagnosis", "naive", "leaks", 20),
]


def labelled_row(model, mode, count, length):
    """(batch, lengths) on the host, with no label on an example's first token."""
    examples = [[20 + token % (model.config.vocab_size - 20) for token in each] for each in row(count, length)]
    batch, lengths = probes.pack(examples, mode)
    labels = [label for each in examples for label in (-100, *each[1:])]
    return batch | {"labels": torch.tensor([labels])}, lengths


def step(model, batch):
    model(**batch).loss.backward()
    model.zero_grad()


def timed(work, device):
    """(what `work` returns, seconds, peak bytes)"""
    gc.collect()
    wait = torch.get_device_module(device).synchronize
    wait()
    with peak_memory(device) as peak:
        started = time.perf_counter()
        result = work()
        wait()
        seconds = time.perf_counter() - started
    return result, seconds, peak[0]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def measure_time(model, count=EXAMPLES, length=TOKENS):
    """Returns whether every verdict was right."""
    device, right = model.device, True

    def on_row(job, count, length):
        batch, lengths = labelled_row(model, job.mode, count, length)
        return on_device(batch, device), lengths

    for job in JOBS:  # Imports, and the first use of each kernel.
        job.run(model, *on_row(job, 4, 128))
    steps = [timed(partial(step, model, on_row(JOBS[0], count, length)[0]), device) for _ in range(REPEATS)]
    _, seconds, peak = min(steps, key=lambda each: each[1])
    print(f"A step: {seconds:.3f} s and {peak / GIB:.1f} GiB.")
    print_header("", "Verdict", "Seconds", "Time, in steps", "Target", "Peak memory, in steps", "Target")
    for job in JOBS:
        verdict, took, most = timed(partial(job.run, model, *on_row(job, count, length)), device)
        print_row(job.title, verdict, f"{took:.1f}", f"{took / seconds:.1f}", job.target, f"{most / peak:.2f}", 1)
        right &= verdict == job.verdict
    return right


@dataclass
class Work:
    """A hook for a model's first layer that counts what passes through it."""

    passes: Counter[str] = field(default_factory=Counter)
    forward_tokens: Counter[str] = field(default_factory=Counter)
    backward_tokens: int = 0

    def count(self, module, args, output):
        hidden = output[0] if isinstance(output, tuple) else output
        self.passes["forward"] += 1
        # A finer pass shows its tensors as having the model's own dtype.
        self.forward_tokens[f"{8 * hidden.element_size()} bits"] += hidden.shape[:2].numel()
        if hidden.requires_grad:
            hidden.register_hook(self._count_backward)

    def _count_backward(self, gradient):
        self.passes["backward"] += 1
        self.backward_tokens += gradient.shape[:2].numel()


def count_work(model, count=EXAMPLES, length=TOKENS):
    """Returns whether every verdict was right, and the device refused nothing."""
    right = True
    titles = ["Forward passes", "Backward passes", "Rows forward", "Rows backward"]
    print_header("", "Verdict", *titles, "MB to the host", "MB to the device", "Syncs")
    for job in JOBS:
        (batch, lengths), work = labelled_row(model, job.mode, count, length), Work()
        with far_device():
            model, batch = model.to(FAR), on_device(batch, FAR)
        with model.model.layers[0].register_forward_hook(work.count), far_device() as traffic:
            verdict = job.run(model, batch, lengths)
        forward = ", ".join(f"{tokens / length:.1f} in {dtype}" for dtype, tokens in work.forward_tokens.items())
        done = [work.passes["forward"], work.passes["backward"], forward, f"{work.backward_tokens / length:.1f}"]
        moved = [f"{size / 1e6:.1f}" for size in (traffic.to_host, traffic.to_device)]
        print_row(job.title, verdict, *done, *moved, traffic.syncs)
        for refusal in dict.fromkeys(traffic.refused):
            print(f"refused at {refusal}", file=sys.stderr)
        right &= verdict == job.verdict and not traffic.refused
    print(f"\nA row is {length:,} tokens through the layers. A training step is one row forward and one backward.")
    return right


def in_bfloat16(model):
    """As in loading a checkpoint, buffers such as rope's stay float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model.train()


def on_cuda():
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=Path(__file__).parents[1])
    attn, card = "flash_attention_2" if is_flash_attn_2_available() else "sdpa", torch.cuda.get_device_properties(0)
    print(f"\n{card.name}, {card.total_memory / GIB:.0f} GiB, CUDA {torch.version.cuda}, {versions()}.")
    print(f"A random 1B Llama in bfloat16 under {attn}: {EXAMPLES} examples in {TOKENS:,} tokens, with labels.")
    with torch.device("cuda"):
        model = tiny(attn=attn, initializer_range=0.02, **LLAMA_1B)
    try:
        right = measure_time(in_bfloat16(model))
    except torch.OutOfMemoryError:
        print("This card has too little memory for a training step of that row.")
        right = False
    print(f"\nThe GPU tests {'failed' if tests.returncode else 'passed'}.")
    return right and not tests.returncode


def on_a_simulated_device():
    print("There is no CUDA device, so the GPU tests did not run, and no time or memory was measured.")
    print(f"In their place, counts on a simulated device ({versions()}).")
    print(f"A narrow Llama in bfloat16 under sdpa: {EXAMPLES} examples in {TOKENS:,} tokens, with labels.")
    print("It is given the budget of passes that the 1B Llama has on a GPU.")
    with torch.device("meta"):
        size = tiny(**LLAMA_1B).num_parameters()
    with replaced(Call, size=size), replaced(budget, _FREE_ON_A_CPU=budget._FREE_ON_AN_ACCELERATOR):
        return count_work(in_bfloat16(tiny(**NARROW)))


def versions():
    return f"torch {torch.__version__}, transformers {transformers.__version__}"


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.simplefilter("ignore", probes.CoverageWarning)
    transformers.logging.set_verbosity_error()
    passed = on_cuda() if torch.cuda.is_available() else on_a_simulated_device()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

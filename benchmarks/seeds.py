"""Whether a verdict turns on the seed. Each set-up is checked on other tokens, and with another `seed`, many times."""

import argparse
import warnings
from collections import Counter

import torch
import transformers

import probes
from fixtures.builders.models import EOS, batch_for, tiny
from fixtures.faults import planting, stack_cases
from fixtures.faults.cases import half, mix, moe
from fixtures.faults.stack_cases import LONG, off_when_packed

SET_UPS = {
    "fp8, a scale for each token": ("isolated", lambda: stack_cases.fp8(False)),
    "The same, 5% off when packed": ("differs", lambda: off_when_packed(stack_cases.fp8(False))),
    "fp8, a scale for each tensor": ("leaks", lambda: stack_cases.fp8(True)),
    "A scan by cumulative sums": ("isolated", stack_cases.scanning()),
    "The same, with a detached read of 1e-6": (
        "leaks",
        lambda: planting.after_mlp(stack_cases.scanning()(), mix(1e-6, detach=True)),
    ),
    "A detached read of 1e-6": ("leaks", lambda: planting.after_mlp(tiny(), mix(1e-6, detach=True))),
    "Experts": ("isolated", moe),
    "Experts in bfloat16": ("isolated", half(model_type="mixtral", num_local_experts=4)),
    "bfloat16": ("isolated", half()),
    "bfloat16, 5% off when packed": ("differs", lambda: off_when_packed(half()())),
}


def verdict(model, seed):
    batch = batch_for(lengths=LONG)
    drawn = torch.randint(20, 250, batch["input_ids"].shape, generator=torch.Generator().manual_seed(seed))
    ids = drawn.masked_fill(batch["input_ids"] == EOS, EOS)
    batch |= {"input_ids": ids, "labels": ids.masked_fill(batch["position_ids"] == 0, -100)}
    result = probes.check(model, batch, LONG, seed=seed, diagnose=False)
    return "error" if result.verdict == "isolated" and result.status else result.verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    seeds = range(parser.parse_args().seeds)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print("| Set-up | Truth | Verdicts |\n|---|---|---|")
    for name, (truth, build) in SET_UPS.items():
        model = build()
        counts = Counter(verdict(model, seed) for seed in seeds)
        print(f"| {name} | {truth} | {', '.join(f'{n} {each}' for each, n in counts.most_common())} |", flush=True)


if __name__ == "__main__":
    main()

"""What the guard adds to a plain loop after its first step, as a share of the rest of the run. The target is 2%."""

import argparse
import random
import tempfile
import time

import torch
import transformers

import probes
from probes.training.loops.call_tap import LaterCallsTap
from probes.training.loops.plain import PlainLoop

EOS = 2
ROWS = 2
WIDTH = 512


def timed(owner, name, spent):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        start = time.perf_counter()
        original(*args, **kwargs)
        spent.append(time.perf_counter() - start)

    setattr(owner, name, wrapper)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    draw = random.Random(0)
    examples = [[*draw.choices(range(20, 4000), k=draw.randint(30, 200)), EOS] for _ in range(20_000)]
    stream = torch.tensor([token for example in examples for token in example])
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4000, use_cache=False, **sizes))
    optimizer = torch.optim.AdamW(model.parameters())
    spent = []
    timed(PlainLoop, "before_update", spent)
    timed(LaterCallsTap, "note", spent)
    guard = probes.PackingGuard(source=examples).watch(model, optimizer, output_dir=tempfile.mkdtemp())

    def step(number):
        ids = stream[number * ROWS * WIDTH :][: ROWS * WIDTH].view(ROWS, WIDTH)
        columns = torch.arange(WIDTH).expand_as(ids)
        positions = columns - torch.where((ids == EOS).roll(1, 1), columns, 0).cummax(1).values
        model(input_ids=ids, position_ids=positions, labels=ids.masked_fill(positions == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(0)
    print(f"The first check took {sum(spent):.1f} s: {guard.report['train'].verdict}.")
    spent.clear()
    start = time.perf_counter()
    steps = 0
    while time.perf_counter() - start < seconds:
        steps += 1
        step(steps)
    training = time.perf_counter() - start - sum(spent)
    watched = guard.report["train"].measures["watched"]
    auditing = sum(spent) - watched["seconds_probing"]
    print(f"{steps} steps of {1000 * training / steps:.0f} ms.")
    print(f"Auditing added {1000 * auditing / steps:.1f} ms a step, or {auditing / training:.1%}.")
    probing = watched["seconds_probing"]
    print(f"{watched['probes']} probe(s) and {watched['spot_checks']} spot check(s) added {probing:.1f} s.")


if __name__ == "__main__":
    main()

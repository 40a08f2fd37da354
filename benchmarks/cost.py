"""The time and peak memory of a clean check, in training steps of the same row.

A step is one forward and backward pass with the loss, and no optimizer. Each job runs in a fresh process,
so that its peak is its own, and the step runs first and last.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
import warnings

import datasets
import torch
import transformers
import trl

import probes
from probes.runtime.build_call import new_call
from probes.runtime.outputs import open_call
from probes.runtime.runner import Runner
from probes.studies.ab.arms import peak_memory

from .detection import usual_check


def step(model, batch, lengths):
    model.train()(**batch, labels=batch["input_ids"]).loss.backward()


def check(model, batch, lengths, quick=False):
    result = probes.assert_isolated(model.train(), batch, lengths, quick=quick)
    return "{forward} forward, {backward} backward".format(**result.measures["passes"]), 0


def quick_check(model, batch, lengths):
    return check(model, batch, lengths, quick=True)


def check_with_loss(model, batch, lengths):
    return check(model, batch | {"labels": batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)}, lengths)


def check_own_step(model, batch, lengths):
    collate = transformers.DataCollatorWithFlattening()

    def own_step(examples):
        packed = collate([{"input_ids": ids} for ids in examples])
        return model(**{name: tensor.to(model.device) for name, tensor in packed.items()}, use_cache=False).loss

    result = probes.check_step(model.train(), own_step, [ids.tolist() for ids in batch["input_ids"][0].split(lengths)])
    assert result, result
    return "{steps} runs of the step".format(**result.measures["passes"]), 0


def sft_trainer(model, batch, lengths):
    """An SFTTrainer that packs these examples into one row."""
    examples = [{"input_ids": ids.tolist()} for ids in batch["input_ids"][0].split(lengths)]
    settings = {"packing": True, "max_length": sum(lengths), "per_device_train_batch_size": 1, "report_to": "none"}
    settings |= {"use_cpu": model.device.type == "cpu", "bf16": False, "gradient_checkpointing": False}
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    args = trl.SFTConfig(tempfile.mkdtemp(), **settings)
    return trl.SFTTrainer(model, args, None, datasets.Dataset.from_list(examples), None, tokenizer), examples


def sft_step(model, batch, lengths):
    trainer, _ = sft_trainer(model, batch, lengths)
    trainer.current_gradient_accumulation_steps = 1
    trainer.training_step(model, next(iter(trainer.get_train_dataloader())), None)


def check_sft(model, batch, lengths):
    trainer, examples = sft_trainer(model, batch, lengths)
    report = probes.check_trainer(trainer, source=examples)
    assert report.status == 0, report


def usual(model, batch, lengths):
    usual_check(model, batch, lengths)


def one_backward_each(model, batch, lengths):
    call = new_call(model, batch, lengths)

    def work():
        graph, _ = open_call(runner := Runner(call, 0, skips_head=True))
        started = time.perf_counter()
        for example in range(timed := min(4, len(lengths))):
            runner.input_grad_norms(graph, call.layout.of([example]), skip_zeros=False)
        # Each pass does the same work, so the rest are counted without being run.
        return f"1 forward, {len(lengths)} backward", (time.perf_counter() - started) * (len(lengths) / timed - 1)

    return call.run_preserving_state(work)


def row(count, length):
    draw = random.Random(0)
    cuts = [
        0,
        *sorted(
            i * length // count + draw.randint(-1, 1) * draw.randrange(length // count // 3) for i in range(1, count)
        ),
        length,
    ]
    return [draw.choices(range(100, 20000), k=end - start) for start, end in zip(cuts, cuts[1:], strict=False)]


def measure(job, name, count, length):
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore", probes.CoverageWarning)
    model, _ = probes.load(name)
    job(model, *probes.pack(row(2, 12), "position-ids", device=model.device))  # Imports, and pages the weights in.
    model.zero_grad()
    batch = probes.pack(row(count, length), "position-ids", device=model.device)
    with peak_memory(model.device) as peak:
        started = time.perf_counter()
        passes, not_run = job(model, *batch) or ("", 0)
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    return seconds + not_run, peak[0], passes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--short", action="store_true", help="only the step and the three checks")
    args = parser.parse_args()
    jobs = [("Training step", step, 64), ("`check`", check, 64), ("`check`, `quick=True`", quick_check, 64)]
    jobs.append(("`check_step`", check_own_step, 64))
    if not args.short:
        jobs += [("`check`, with the loss", check_with_loss, 64), ("SFTTrainer's own step", sft_step, 64)]
        jobs += [("`check_trainer` on it", check_sft, 64)]
        jobs += [("`check`", check, 8), ("`check`", check, 640), ("Packed against solo logits", usual, 64)]
        jobs += [("One backward pass an example", one_backward_each, 64)]
    jobs.append(("Training step, again", step, 64))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        found = [pool.apply(measure, (job, args.model, count, args.length)) for _, job, count in jobs]
    seconds, peak = ((found[0][index] + found[-1][index]) / 2 for index in (0, 1))
    print("| | Examples | Time, in steps | Peak memory, in steps | Passes |\n|---|---|---|---|---|")
    for (title, _, count), (took, most, passes) in zip(jobs, found, strict=True):
        print(f"| {title} | {count} | {took / seconds:.2f} | {most / peak:.2f} | {passes} |")
    print(f"\nA step: {seconds:.1f} s and {peak / 2**30:.1f} GiB.")


if __name__ == "__main__":
    main()

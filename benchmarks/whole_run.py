"""What it costs to cover a whole run, as ratios within one process.

`audit`: reading and auditing every batch of an epoch, against the dataloader alone. The target is 2.
`guard`: the time in the guard after its first check, as a share of the run's. The target is 2%.
"""

import argparse
import random
import tempfile
import time
import warnings

import datasets
import torch
import transformers
import trl

import probes
from fixtures.builders.models import EOS, byte_tokenizer, tiny
from probes.training.epoch.counting import count_examples_of
from probes.training.epoch.sweep import Sweep
from probes.training.hf import collator_tap
from probes.training.hf.loop import TrainerLoop
from probes.training.hf.run_taps import RunTaps
from probes.training.provenance.gathering import gather

SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}


def source(count, typical):
    draw = random.Random(0)
    rows = [[*draw.choices(range(20, 250), k=draw.randint(typical // 4, 7 * typical // 4)), EOS] for _ in range(count)]
    return datasets.Dataset.from_dict({"input_ids": rows})


def packing(model, data, length, rows, **settings):
    settings = SETTINGS | {"gradient_checkpointing": False} | settings
    args = trl.SFTConfig(
        tempfile.mkdtemp(), packing=True, max_length=length, per_device_train_batch_size=rows, **settings
    )
    return trl.SFTTrainer(model, args, train_dataset=data, processing_class=byte_tokenizer())


def flattening(model, data, rows, collator=None, **settings):
    args = transformers.TrainingArguments(tempfile.mkdtemp(), per_device_train_batch_size=rows, **SETTINGS, **settings)
    return transformers.Trainer(model, args, collator or transformers.DataCollatorWithFlattening(), data)


def block_masked(features):
    batch, _ = probes.pack([feature["input_ids"] for feature in features], "block-mask")
    return batch | {"labels": batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)}


def fastest(work):
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def audit_ratio(trainer, data):
    """Return the batches, the dataloader's seconds, and the audit's with those included."""
    loop = TrainerLoop(trainer, "train", trainer.train_dataset, training=True)
    loop.find_source = lambda: None  # Preparing the source is tokenizing it, which the trainer did too.
    prepared = loop.prepare_source(data)
    loop.prepare_source = lambda rows: prepared

    def audit():
        with loop.preserved():
            with gather(loop, data, causal=None) as (epoch, facts, _):
                sweep = Sweep(facts)
                sweep.read(epoch, None)
            counted = count_examples_of(sweep, sweep.totals, facts, None)
        assert sweep.totals.audited == epoch.total and counted.measures["lost"] == 0

    def load():
        for _ in trainer.get_train_dataloader():
            pass

    return len(trainer.get_train_dataloader()), fastest(load), fastest(audit)


def audits():
    model = tiny(max_position_embeddings=8192)
    long = source(12_000, 250)
    short = source(20_000, 40)
    few = source(2_000, 250)
    jobs = {
        "TRL's packing, 4 rows of 2,048 tokens, examples of 250": (packing(model, long, 2048, 4), long),
        "TRL's packing, 2 rows of 512 tokens, examples of 40": (packing(model, short, 512, 2), short),
        "Flattening, 16 examples of 250": (flattening(model, long, 16), long),
        "Flattening, 8 examples of 40": (flattening(model, short, 8), short),
        "A 4D mask, 8 examples of 250": (flattening(model, few, 8, block_masked), few),
    }
    print("| Set-up | Batches | Dataloader | Audit | Ratio |\n|---|---|---|---|---|")
    for name, job in jobs.items():
        batches, alone, audited = audit_ratio(*job)
        print(f"| {name} | {batches:,} | {alone:.2f} s | {audited:.2f} s | {audited / alone:.1f} |", flush=True)


class Stopwatch:
    """Times the guard from outside: its events, its hook on the model, and its copy of each batch's rows."""

    def __init__(self, guard):
        self.seconds = 0.0
        self.start = None
        self._depth = 0
        events = ["on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_save", "on_train_end"]
        self.targets = [(guard, event) for event in events]
        self.targets += [(RunTaps, "_note_call"), (collator_tap, "_snapshot"), (collator_tap.Inbox, "deliver")]
        self.originals = [getattr(owner, name) for owner, name in self.targets]
        for (owner, name), original in zip(self.targets, self.originals, strict=True):
            setattr(owner, name, self._timed(original, name))

    def _timed(self, original, name):
        def timed(*args, **kwargs):
            start = time.perf_counter()
            if self.start is None and name == "on_step_begin":
                self.start = start
            self._depth += 1
            try:
                return original(*args, **kwargs)
            finally:
                self._depth -= 1
                if not self._depth and self.start is not None:
                    self.seconds += time.perf_counter() - start

        return timed

    def close(self):
        for (owner, name), original in zip(self.targets, self.originals, strict=True):
            setattr(owner, name, original)


def guards(seconds):
    data = source(8_000, 60)
    small = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "max_position_embeddings": 1024}
    jobs = {
        "3M parameters, TRL's packing, 2 rows of 512": lambda: packing(tiny(**small), data, 512, 2, max_steps=10**6),
        "3M parameters, flattening, 4 examples": lambda: flattening(tiny(**small), data, 4, max_steps=10**6),
        "A tiny twin, flattening, 4 examples": lambda: flattening(tiny(), data, 4, max_steps=10**6),
    }
    print("| Run | Steps | A step | Spot checks | In the guard |\n|---|---|---|---|---|")
    for name, build in jobs.items():
        trainer = build()
        guard = probes.PackingGuard(source=data)
        stopwatch = Stopwatch(guard)

        class Stops(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, stopwatch=stopwatch, **_):
                control.should_training_stop = time.perf_counter() - stopwatch.start > seconds

        trainer.add_callback(Stops())
        trainer.add_callback(guard)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.args.save_strategy = "no"
        steps = trainer.train().global_step
        bare = time.perf_counter() - stopwatch.start - stopwatch.seconds
        stopwatch.close()
        spot_checks = guard.report["train"].measures["watched"]["spot_checks"]
        cells = f"{steps:,} | {1000 * bare / steps:.0f} ms | {spot_checks} | {stopwatch.seconds / bare:.1%}"
        print(f"| {name} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["audit", "guard"])
    parser.add_argument("--seconds", type=float, default=120, help="how long each guarded run trains")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    if args.part == "audit":
        audits()
    else:
        guards(args.seconds)


if __name__ == "__main__":
    main()

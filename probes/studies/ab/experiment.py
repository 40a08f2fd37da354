"""The A/B: fine-tune each arm from the same weights, and compare them on held-out examples."""

import copy
import gc
import hashlib
import json
import random
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, count, islice
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ...dataset.examples import Example, within_vocabulary
from ...dataset.source import Source, read_examples
from ...diagnosis.check import check
from ...errors import InputError, require
from ...models.loading import environment
from ...repair.search import repair_model
from ...report.reading_notes import read_notes
from ...results import Record, new_record
from ...runtime import introspect
from ...runtime.kernels import reference_kernels
from ...training.hf.trainer_check import check_trainer
from . import scoring, trl_config
from .arms import Settings, arm_trainer, collate, on_device, switch_off_noise, train
from .scoring import ArmScores

#: The most examples that are read, beyond those that the steps use.
POOL = 10_000
_ISOLATING = ("position-ids", "varlen", "block-mask")


def run_ab(
    model: Any,
    tokenizer: Any,
    data: str | Source,
    *,
    seeds: int = 1,
    config: str | None = None,
    repair: bool = False,
    assistant_only_loss: bool = False,
    folder: Path | None = None,
    progress: Callable[[str], None] = lambda message: None,
    **settings: Any,
) -> Record:
    """Fine-tune copies of `model` unpacked, isolated and naively packed. `settings` are those of `Settings`.

    `repair` adds an arm that is packed with restarting positions, on a copy that `isolate` has repaired.
    """
    if not introspect.declared_causal(model) or model.config.is_encoder_decoder:
        raise InputError(f"{type(model).__name__} is not a causal language model, which the A/B needs.")
    source = data if isinstance(data, Source) else Source(str(data))
    chosen = Settings(**settings)
    source = replace(source, assistant_only_loss=assistant_only_loss or source.assistant_only_loss)
    stream = within_vocabulary(read_examples(source, tokenizer), introspect.setting(model.config, "vocab_size"))
    # One token past the length is enough to show that an example is cut.
    shortened = (replace(example, ids=example.ids[: chosen.example_length + 1]) for example in stream)
    examples = list(islice(shortened, POOL + chosen.steps * chosen.batch_size))
    accounts = [source.account.record()]
    for note in read_notes(accounts):
        progress(note)
    experiment = Experiment(model, tokenizer, examples, chosen, config=config, folder=folder, progress=progress)
    record = experiment.run(seeds, repair=repair)
    record["environment"] |= {"data": source.name, "read": accounts}
    return record


class Experiment:
    """`model` is never changed: each arm trains a copy. With `folder`, finished arms are kept there."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        examples: list[Example],
        settings: Settings,
        *,
        config: str | None = None,
        folder: Path | None = None,
        progress: Callable[[str], None] = lambda message: None,
    ) -> None:
        context = introspect.context_length(model.config) or settings.length
        length = min(settings.length, context)
        self.settings = settings = replace(settings, length=length, example_length=min(settings.example_length, length))
        self.model = model
        self.tokenizer = tokenizer
        self.config = config
        self.progress = progress
        cut = [replace(example, ids=example.ids[: settings.example_length]) for example in examples]
        usable = [example for example in cut if len(example.ids) > example.first_target]
        self.counts = {
            "read": len(examples),
            "truncated": sum(len(example.ids) > settings.example_length for example in examples),
            "untrained": len(examples) - len(usable),
        }
        held = min(settings.held_out, len(usable) // 3)
        if held < 2 or len(usable) - held < settings.batch_size:
            raise InputError(
                f"{len(usable)} example(s) have a token to train on within {settings.example_length}, too few for "
                f"batches of {settings.batch_size} and a held-out set. Give more, or lower --batch-size."
            )
        random.Random(0).shuffle(usable)
        self.held_out = usable[:held]
        self.training = usable[held:]
        self.environment = environment(model)
        if config:
            trl_config.read_config(config)
        weights = [float(parameter.detach().sum()) for parameter in model.parameters()]
        identity = [self.environment, settings, [(e.ids, e.prompt_length, *e.gaps) for e in usable], weights]
        self.folder = folder and folder / hashlib.sha256(repr(identity).encode()).hexdigest()[:12]

    def run(self, seeds: int, *, repair: bool = False) -> Record:
        """The record of the A/B."""
        names = ["unpacked", "isolated", "naive"]
        if repair:
            names.insert(2, "repaired")
        if self.config:
            names.append("config")
        missing = [(name, seed) for seed in range(seeds) for name in names if not self._is_saved(name, seed)]
        if len(missing) < seeds * len(names):
            self.progress(f"resuming: {seeds * len(names) - len(missing)} arm(s) are finished")
        with reference_kernels(introspect.backend(self.model), self.model.device):
            if missing:
                self.progress(f"{len(missing)} arm(s) to train; expect about {self._minutes(missing)} min")
            start = self._kept("start", 0, self._start)
            if repair:  # A model that cannot be repaired is refused before any arm is trained.
                start["repaired"] = self._kept("start-repaired", 0, self._start_repaired)
            runs: dict[str, list[ArmScores]] = {name: [] for name in names}
            for seed in range(seeds):
                for name in names:
                    runs[name].append(self._kept(name, seed, partial(self._arm, name, seed, start)))
        firsts = {name: each[0]["samples"] for name, each in runs.items()}
        samples = [
            {
                "prompt": sample["prompt"][-300:],
                **{name: each[index]["alone"] for name, each in firsts.items()},
            }
            | {"naive, after an unrelated example": firsts["naive"][index]["after"]}
            for index, sample in enumerate(firsts["unpacked"][:4])
        ]
        return new_record(
            "ab",
            self.environment | {"settings": asdict(self.settings), "seeds": seeds},
            arms=[scoring.compare(name, each, runs["unpacked"]) for name, each in runs.items()],
            examples=self.counts | {"training": len(self.training), "held_out": len(self.held_out)},
            start_loss=fmean(start["losses"]),
            samples=samples,
        )

    def _path(self, name: str, seed: int) -> Path | None:
        if name == "config":
            name += "-" + hashlib.sha256(Path(self.config or "").read_bytes()).hexdigest()[:8]
        return self.folder and self.folder / f"{name}-{seed}.json"

    def _is_saved(self, name: str, seed: int) -> bool:
        path = self._path(name, seed)
        return path is not None and path.exists()

    def _kept(self, name: str, seed: int, compute: Callable[[], ArmScores]) -> ArmScores:
        path = self._path(name, seed)
        if path is not None and path.exists():
            return json.loads(path.read_text())
        run = compute()
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_text(json.dumps(run))
            path.with_suffix(".part").replace(path)
        return run

    def _steps(self, seed: int) -> list[list[Example]]:
        draw = random.Random(seed)
        stream = chain.from_iterable(draw.sample(self.training, len(self.training)) for _ in count())
        return [list(islice(stream, self.settings.batch_size)) for _ in range(self.settings.steps)]

    def _minutes(self, missing: list[tuple[str, int]]) -> int:
        """From the time of one small training pass, and the tokens that are still to go through."""
        longest = max(self.training, key=lambda example: len(example.ids))
        batch = on_device(collate([longest], None, 0, self.model.dtype)[0], self.model.device)
        for _ in range(2):
            started = time.perf_counter()
            float(
                torch.autograd.grad(self.model(**batch).loss, list(self.model.parameters()), allow_unused=True)[0].sum()
            )
        tokens = 0.0
        for name, seed in missing:
            sizes = [[len(example.ids) for example in step] for step in self._steps(seed)]
            tokens += sum(max(step) * len(step) if name == "unpacked" else sum(step) for step in sizes)
            # Scoring, probing and generating, in tokens of training.
            tokens += sum(len(example.ids) for example in self.held_out) * (1 if seed else 2.5)
        return max(1, round((time.perf_counter() - started) / len(longest.ids) * tokens / 60))

    def _start(self) -> ArmScores:
        """The score before training, and each packed arm's mode with its verdict on a real step."""
        verdicts: dict[str, str] = {}
        model = self._fresh(0).train()
        for mode in ("naive", *_ISOLATING):
            self.progress(f"probing {mode}")
            verdicts[mode] = self._verdict(model, mode)
            if mode != "naive" and verdicts[mode] == "isolated":
                break
        else:
            mode = _ISOLATING[0]
        return {"losses": scoring.losses(model.eval(), self.held_out), "verdicts": verdicts, "mode": mode}

    def _start_repaired(self) -> ArmScores:
        self.progress("finding a repair")
        model = self._fresh(0).train()
        repair = repair_model(model)
        return {"verdict": self._verdict(model, "position-ids"), "repair": repr(repair)}

    def _verdict(self, model: Any, mode: str) -> str:
        step = min(self._steps(0), key=lambda step: sum(len(example.ids) for example in step))
        batch, lengths = collate(step, mode, self.settings.length, model.dtype)
        return check(model, on_device(batch, model.device), lengths, diagnose=False).verdict

    def _fresh(self, seed: int) -> Any:
        gc.collect()
        model = copy.deepcopy(self.model)
        if self.settings.lora:
            peft = require("peft", "lora")
            torch.manual_seed(seed)
            rank = self.settings.lora
            config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
            model = peft.get_peft_model(model, config)
        return model

    def _arm(self, name: str, seed: int, start: ArmScores) -> ArmScores:
        settings = self.settings
        model = self._fresh(seed)
        steps = self._steps(seed)
        mode = {"isolated": start["mode"], "repaired": "position-ids", "naive": "naive"}.get(name)
        run: ArmScores = {
            "mode": mode,
            "verdict": start["verdicts"].get(mode),
            "curve": [[0, fmean(start["losses"])]],
        }
        if name == "repaired":
            repair_model(model.train())
            run |= start["repaired"]
        tokens = [sum(len(example.ids) for step in steps for example in step)]
        if self.config and name == "config":
            trainer = trl_config.config_trainer(model, self.tokenizer, self.training, self.config, settings, seed)
            run |= {
                "verdict": check_trainer(trainer)["train"].verdict,
                "differences": trl_config.differences(trainer.args, settings),
            }
            tokens = trl_config.counted_as_collated(trainer)
        else:
            trainer = arm_trainer(model, steps, mode, settings, seed)

        def after_step(step: int) -> None:
            if step % max(1, settings.steps // 3) == 0:
                self.progress(f"seed {seed + 1}, {name}: step {step} of {settings.steps}")
            if step in (settings.steps // 2, settings.steps):
                run["losses"] = scoring.losses(model.eval(), self.held_out)
                run["curve"].append([step, fmean(run["losses"])])

        # Dropout would draw other masks for other shapes, and so be a second difference between the arms.
        switch_off_noise(model)
        with reference_kernels(introspect.backend(model), model.device):
            trace = train(trainer, after_step)
            if not all(map(isfinite, run["losses"])):
                raise InputError(f"The {name} arm diverged. Lower --learning-rate, or use --dtype float32.")
            if not seed:
                together = scoring.losses(model, self.held_out, together=settings.batch_size, length=settings.length)
                run["packed_eval_loss"] = fmean(together)
                run["symptoms"], run["samples"] = scoring.symptoms(model, self.tokenizer, self.held_out)
        used = sum(tokens[: settings.steps * trainer.args.gradient_accumulation_steps])
        return run | {
            "train": trace.losses,
            "tokens": used,
            "seconds": trace.seconds,
            "peak_bytes": trace.peak_bytes,
        }

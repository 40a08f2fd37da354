"""The A/B: fine-tune each arm from the same weights, and compare them on held-out examples."""

import copy
import gc
import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...dataset.examples import Example, within_vocabulary
from ...dataset.source import Source, read_examples
from ...diagnosis.check import check
from ...errors import InputError, require
from ...models.loading import environment
from ...progress import Agenda
from ...repair.search import repair_model
from ...report.reading_notes import read_notes
from ...results import Record, new_record
from ...runtime import introspect
from ...runtime.kernels import reference_kernels
from ...training.hf.trainer_check import check_trainer
from . import scoring, trl_config
from .arms import Settings, arm_trainer, collate, count_tokens, on_device, switch_off_noise, train
from .scoring import ArmScores
from .splitting import Split

#: The most examples that are read, beyond those that the steps use.
POOL = 10_000
_ISOLATING = ("position-ids", "varlen", "block-mask")
#: About this much of an arm's time is training, and the rest is scoring.
_TRAINING_SHARE = 0.7


def run_ab(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    data: str | Source,
    *,
    seeds: int = 1,
    config: str | None = None,
    repair: bool = False,
    assistant_only_loss: bool = False,
    group_column: str | None = None,
    folder: Path | None = None,
    progress: Callable[[str], None] = lambda message: None,
    **settings: Any,
) -> Record:
    """Fine-tune copies of `model` unpacked, isolated and naively packed. `settings` are those of `Settings`.

    `repair` adds an arm that is packed with restarting positions, on a copy that `isolate` has repaired.
    Examples with one value in `group_column`, or else with one prompt, are never both trained on and held out.
    """
    if not introspect.declared_causal(model) or model.config.is_encoder_decoder:
        raise InputError(f"{type(model).__name__} is not a causal language model, which the A/B needs.")
    source = data if isinstance(data, Source) else Source(str(data))
    arm_settings = Settings(**settings)
    source = replace(source, assistant_only_loss=assistant_only_loss or source.assistant_only_loss)
    source = replace(source, group_column=group_column or source.group_column)
    vocabulary = introspect.setting(model.config, "vocab_size")
    stream = within_vocabulary(read_examples(source, tokenizer), vocabulary)
    # One token past the length is enough to show that an example is cut.
    shortened = (replace(example, ids=example.ids[: arm_settings.example_length + 1]) for example in stream)
    examples = list(islice(shortened, POOL + arm_settings.steps * arm_settings.batch_size))
    accounts = [source.account.record()]
    for note in read_notes(accounts):
        progress(note)
    experiment = Experiment(model, tokenizer, examples, arm_settings, config=config, folder=folder, progress=progress)
    record = experiment.run(seeds, repair=repair)
    record["environment"] |= {"data": source.name, "read": accounts, "group_column": source.group_column}
    return record


class Experiment:
    """Trains and scores the arms, each on a copy of `model`. With `folder`, finished arms are kept there."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        examples: list[Example],
        settings: Settings,
        *,
        config: str | None = None,
        folder: Path | None = None,
        progress: Callable[[str], None] = lambda message: None,
    ) -> None:
        context = introspect.context_length(model.config) or settings.length
        length = min(settings.length, context)
        settings = replace(settings, length=length, example_length=min(settings.example_length, length))
        self.settings = settings
        self.model = model
        self.tokenizer = tokenizer
        self.config = config
        self.progress = progress
        self._agenda = Agenda({})
        cut = [replace(example, ids=example.ids[: settings.example_length]) for example in examples]
        usable = [example for example in cut if len(example.ids) > example.first_target]
        self.counts = {
            "read": len(examples),
            "truncated": sum(len(example.ids) > settings.example_length for example in examples),
            "untrained": len(examples) - len(usable),
        }
        self.split = Split.of(usable, settings)
        self.held_out = self.split.held_out
        self.training = self.split.training
        self.counts["training_groups"] = len(self.split.groups)
        self.counts["unscored"] = len(usable) - len(self.training) - len(self.held_out)
        self.environment = environment(model)
        if config:
            trl_config.read_config(config)  # A bad one is refused before any arm is trained.
        self.folder = folder / self._fingerprint(usable) if folder else None

    def _fingerprint(self, examples: list[Example]) -> str:
        """Return a hash of all that the arms depend on, so that only the same experiment resumes."""
        weight_sums = [float(parameter.detach().sum()) for parameter in self.model.parameters()]
        data = [(example.ids, example.prompt_length, example.group, *example.gaps) for example in examples]
        identity = [self.environment, self.settings, data, weight_sums]
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]

    def run(self, seeds: int, *, repair: bool = False) -> Record:
        """Train the arms that are not finished yet, and return the record of the A/B."""
        names = ["unpacked", "isolated", "naive"]
        if repair:
            names.insert(2, "repaired")
        if self.config:
            names.append("config")
        missing = [(name, seed) for seed in range(seeds) for name in names if not self._is_saved(name, seed)]
        finished = seeds * len(names) - len(missing)
        if finished:
            self.progress(f"resuming: {finished} training run(s) are finished")
        stages = {(name, seed): f"seed {seed + 1}, {name}" for name, seed in missing}
        self._agenda = Agenda(dict.fromkeys(stages.values(), 1))
        with reference_kernels(introspect.backend(self.model), self.model.device), self._agenda:
            self._agenda.keep(lambda: None)  # The checks on the way are no part of its record.
            self._agenda.begin("scoring the model before training")
            if missing:
                self.progress(f"{len(missing)} training run(s); expect about {self._estimate_minutes(missing)} min")
            start = self._load_or_compute("start", 0, self._start)
            if repair:  # A model that cannot be repaired is refused before any arm is trained.
                start["repaired"] = self._load_or_compute("start-repaired", 0, self._start_repaired)
            runs: dict[str, list[ArmScores]] = {name: [] for name in names}
            for seed in range(seeds):
                for name in names:
                    if (name, seed) in stages:
                        self._agenda.begin(stages[name, seed])
                    train_arm = partial(self._train_arm, name, seed, start)
                    runs[name].append(self._load_or_compute(name, seed, train_arm))
                self._agenda.keep(partial(self._record, runs, seed + 1, start, interrupted=True))
        return self._record(runs, seeds, start)

    def _record(self, runs: dict[str, list[ArmScores]], seeds: int, start: ArmScores, **notes: bool) -> Record:
        """Return the record of the first so many seeds."""
        runs = {name: arm_runs[:seeds] for name, arm_runs in runs.items()}
        return new_record(
            "ab",
            self.environment | {"settings": asdict(self.settings), "seeds": seeds, **notes},
            arms=[scoring.compare(name, runs[name], runs["unpacked"]) for name in runs],
            examples=self.counts | {"training": len(self.training), "held_out": len(self.held_out)},
            start_loss=fmean(start["losses"]),
            samples=_side_by_side(runs),
        )

    def _path(self, name: str, seed: int) -> Path | None:
        if self.folder is None:
            return None
        if self.config and name == "config":
            name += "-" + hashlib.sha256(Path(self.config).read_bytes()).hexdigest()[:8]
        return self.folder / f"{name}-{seed}.json"

    def _is_saved(self, name: str, seed: int) -> bool:
        path = self._path(name, seed)
        return path is not None and path.exists()

    def _load_or_compute(self, name: str, seed: int, compute: Callable[[], ArmScores]) -> ArmScores:
        path = self._path(name, seed)
        if path is None:
            return compute()
        if path.exists():
            return json.loads(path.read_text())
        scores = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps(scores))
        unfinished.replace(path)
        return scores

    def _estimate_minutes(self, missing: list[tuple[str, int]]) -> int:
        """Estimate the time that these arms take, from their tokens and the time of one small training pass."""
        tokens = 0.0
        for name, seed in missing:
            for step in self.split.steps(seed):
                if name == "unpacked":
                    tokens += len(step) * max(len(example.ids) for example in step)
                else:
                    tokens += count_tokens(step)
            # Scoring, in tokens of training. The first seed also probes and generates.
            tokens += count_tokens(self.held_out) * (2.5 if seed == 0 else 1)
        return max(1, round(self._seconds_per_token() * tokens / 60))

    def _seconds_per_token(self) -> float:
        longest = max(self.training, key=lambda example: len(example.ids))
        batch, _ = collate([longest], None, 0, self.model.dtype)
        batch = on_device(batch, self.model.device)
        for _ in range(2):  # The first pass only warms up.
            started = time.perf_counter()
            loss = self.model(**batch).loss
            grads = torch.autograd.grad(loss, list(self.model.parameters()), allow_unused=True)
            grads[0].sum().item()  # Waits for the device.
            del grads
        return (time.perf_counter() - started) / len(longest.ids)

    def _start(self) -> ArmScores:
        """Score the model before training, and find each packed arm's mode and its verdict on a real step."""
        model = self._copy_model(0).train()
        self.progress("checking naive packing for leaks")
        verdicts = {"naive": self._verdict(model, "naive")}
        isolated_mode = _ISOLATING[0]
        for mode in _ISOLATING:
            self.progress(f"checking packing with {mode} for leaks")
            verdicts[mode] = self._verdict(model, mode)
            if verdicts[mode] == "isolated":
                isolated_mode = mode
                break
        return {"losses": scoring.losses(model.eval(), self.held_out), "verdicts": verdicts, "mode": isolated_mode}

    def _start_repaired(self) -> ArmScores:
        self.progress("finding a repair")
        model = self._copy_model(0).train()
        repair = repair_model(model)
        return {"verdict": self._verdict(model, "position-ids"), "repair": repr(repair)}

    def _verdict(self, model: PreTrainedModel, mode: str) -> str:
        """Check the smallest step of the first seed, packed under `mode`."""
        step = min(self.split.steps(0), key=count_tokens)
        batch, lengths = collate(step, mode, self.settings.length, model.dtype)
        return check(model, on_device(batch, model.device), lengths, diagnose=False).verdict

    def _copy_model(self, seed: int) -> PreTrainedModel:
        """Return a copy to train, with new LoRA adapters if the settings ask for them."""
        gc.collect()
        model = copy.deepcopy(self.model)
        if self.settings.lora:
            peft = require("peft", "lora")
            torch.manual_seed(seed)
            rank = self.settings.lora
            config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
            model = peft.get_peft_model(model, config)
        return model

    def _train_arm(self, name: str, seed: int, start: ArmScores) -> ArmScores:
        settings = self.settings
        model = self._copy_model(seed)
        modes = {"isolated": start["mode"], "repaired": "position-ids", "naive": "naive"}
        mode = modes.get(name)
        scores: ArmScores = {
            "mode": mode,
            "verdict": start["verdicts"].get(mode),
            "curve": [[0, fmean(start["losses"])]],
        }
        if name == "repaired":
            repair_model(model.train())
            scores |= start["repaired"]
        if self.config and name == "config":
            trainer = trl_config.config_trainer(model, self.tokenizer, self.training, self.config, settings, seed)
            scores["verdict"] = check_trainer(trainer)["train"].verdict
            scores["differences"] = trl_config.differences(trainer.args, settings)
            batch_tokens = trl_config.counted_as_collated(trainer)
        else:
            steps = self.split.steps(seed)
            trainer = arm_trainer(model, steps, mode, settings, seed)
            batch_tokens = [count_tokens(step) for step in steps]

        def after_step(step: int) -> None:
            self._agenda.advance(_TRAINING_SHARE * step / settings.steps)
            if step % max(1, settings.steps // 3) == 0:
                self.progress(f"seed {seed + 1}, {name}: step {step} of {settings.steps}")
            if step in (settings.steps // 2, settings.steps):
                scores["losses"] = scoring.losses(model.eval(), self.held_out)
                scores["curve"].append([step, fmean(scores["losses"])])

        # Dropout would draw other masks for other shapes, and so be a second difference between the arms.
        switch_off_noise(model)
        with reference_kernels(introspect.backend(model), model.device):
            curve = train(trainer, after_step)
            if not all(map(isfinite, scores["losses"])):
                raise InputError(f"The {name} run diverged. Lower --learning-rate, or use --dtype float32.")
            if seed == 0:
                together = scoring.losses(model, self.held_out, together=settings.batch_size, length=settings.length)
                scores["packed_eval_loss"] = fmean(together)
                scores["symptoms"], scores["samples"] = scoring.symptoms(model, self.tokenizer, self.held_out)
        # The loader may have collated ahead of the last step.
        batches_trained = settings.steps * trainer.args.gradient_accumulation_steps
        return scores | {
            "train": curve.losses,
            "tokens": sum(batch_tokens[:batches_trained]),
            "seconds": curve.seconds,
            "peak_bytes": curve.peak_bytes,
        }


def _side_by_side(runs: dict[str, list[ArmScores]]) -> list[dict[str, str]]:
    """Return a few prompts, each with every arm's answer under the first seed."""
    samples_by_arm = {name: arm_runs[0]["samples"] for name, arm_runs in runs.items()}
    rows = []
    for index, sample in enumerate(samples_by_arm["unpacked"][:4]):
        row = {"prompt": sample["prompt"][-300:]}
        for name, samples in samples_by_arm.items():
            row[name] = samples[index]["alone"]
        row["naive, after an unrelated example"] = samples_by_arm["naive"][index]["after"]
        rows.append(row)
    return rows

"""Handing the guard each step of torchtitan's `Trainer`, before its forward passes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...checks.options import Options
from ...codes import finding
from ...diagnosis.merge import with_evidence
from ...diagnosis.step import all_ranks_together, judge_step
from ...evidence import Evidence
from ...measures import Measures, stand_in
from ...results import Result
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.state import accelerators, random_state_kept, replaced, with_own_leaves
from ..calls import PlacedCall
from ..capture import step_of, watched_loss
from ..epoch.spans import ExampleSpans
from ..loops.boundaries import CallBoundaries, FoundExamples, NoExamples, unjudged, weigh_boundaries
from ..loops.guard import LoopGuard
from ..loops.session import SESSION
from ..loops.step import AuditedBatch, LoopRun, fewest_with_every_trait
from ..outside.in_place import judge_in_place
from ..packing_setup import Setup
from ..provenance.basis import SOURCE
from ..recording import Recorder
from .lookup import attributes_of
from .torchtitan_documents import DOCUMENTS, TitanBatch, follow

_DEGREES = ("dp_replicate", "dp_shard", "cp", "tp", "pp", "ep")
_MASK = (
    'In torchtitan, build the model with attn_backend="flex" or "varlen". Its get_attention_masks must then keep '
    "the documents apart that `positions` marks."
)
_POSITIONS = "In torchtitan, the dataloader must give `positions` that restart at 0 with each document."
_LABELS = "In torchtitan, the dataloader must shift the labels inside each document, as HuggingFaceTextDataLoader does."
_HINTS = {
    "mask-open-cells": _MASK,
    "attention-ignores-boundaries": _MASK,
    "positions-run-on": _POSITIONS,
    "loss-crosses-boundary": _LABELS,
}


@contextmanager
def guarded(trainer: Any, stack: str) -> Iterator[None]:
    """Guard the steps that this trainer takes in the block."""
    guard = SESSION.guard_of(trainer, lambda: _describe(trainer, stack))
    if trainer.config.validator.enable:
        guard.note_gap("evaluation", "torchtitan's validator has a dataloader of its own, which is not followed.")
    taps = _Taps(trainer, guard)
    batch_generator = partial(taps.batches, trainer.batch_generator)
    with replaced(trainer, batch_generator=batch_generator, train_step=partial(taps.step, trainer.train_step)):
        try:
            yield
        finally:
            SESSION.release(trainer)


def _describe(trainer: Any, stack: str) -> LoopRun:
    config = trainer.config
    attention = getattr(getattr(trainer.model_config, "first_attention", None), "inner_attention", None)
    settings = {
        "model": f"{config.model_spec.name} {config.model_spec.flavor}",
        "attention": type(attention).__qualname__.removesuffix(".Config"),
        "dataloader": type(trainer.dataloader).__name__,
        "gradient_accumulation_steps": trainer.gradient_accumulation_steps,
        **attributes_of(config.training, "seq_len", "local_batch_size", "mixed_precision_param"),
        **attributes_of(trainer.parallel_dims, *_DEGREES),
    }
    parts = trainer.model_parts
    model = parts[0] if len(parts) == 1 else nn.ModuleList(parts)
    return LoopRun(stack, {"model": model}, Setup(True, settings, hints=_HINTS), config.dump_folder, ["torchtitan"])


@dataclass(frozen=True, eq=False)
class _MicroBatch:
    """A batch on the host, as the dataloader gave it."""

    inputs: dict[str, Any]
    labels: Tensor
    found: FoundExamples | NoExamples
    doubts: tuple[str, ...] = ()

    @cached_property
    def audited(self) -> AuditedBatch:
        if isinstance(self.found, NoExamples):
            return AuditedBatch(None)
        return AuditedBatch.of_arguments(self.inputs, self.found.spans, doubts=self.doubts)

    @property
    def owner(self) -> Tensor:
        assert isinstance(self.found, FoundExamples)
        return torch.from_numpy(self.found.spans.owner)

    def on(self, device: torch.device) -> dict[str, Any]:
        batch = self.inputs | {"labels": self.labels}
        return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}


class _Taps:
    def __init__(self, trainer: Any, guard: LoopGuard) -> None:
        self._trainer = trainer
        self._guard = guard
        self._fetched: list[tuple[TitanBatch, Tensor | None]] = []
        #: For a dataloader of the user's own.
        self._boundaries = CallBoundaries(guard.settings.source, guard.settings.tokenizer, None)

    def batches(self, batch_generator: Callable[[Any], Iterator[TitanBatch]], loader: Any) -> Iterator[TitanBatch]:
        if hasattr(loader, "dataset"):
            follow(loader.dataset)
        for inputs, labels in batch_generator(loader):
            documents = inputs.pop(DOCUMENTS, None)
            self._fetched.append(((dict(inputs), labels), documents))
            yield inputs, labels

    def step(self, train_step: Callable[[Iterator[TitanBatch]], Any], data: Iterator[TitanBatch]) -> Any:
        trainer = self._trainer
        self._fetched = []
        count = trainer.gradient_accumulation_steps * trainer.num_pipeline_parallel_microbatches
        fetched = [next(data) for _ in range(count)]
        start = time.perf_counter()
        step = TitanStep(trainer, self._guard, [self._read(*row, documents) for row, documents in self._fetched])
        self._guard.charge(time.perf_counter() - start)
        self._guard.before_update(step, trainer.step)
        return train_step(chain(fetched, data))

    def _read(self, inputs: dict[str, Any], labels: Tensor, documents: Tensor | None) -> _MicroBatch:
        ids = inputs["input"]
        if documents is None or not torch.equal(documents[:, 1], ids) or (documents[:, 0, 0] < 0).any():
            found = self._boundaries.find({"input_ids": ids, "labels": labels, **inputs})
            return _MicroBatch(inputs, labels, found)
        found = FoundExamples(ExampleSpans.of(ids.numpy(), documents[:, 0].numpy()), SOURCE)
        are_own_targets = np.array_equal(documents[:, 2].numpy(), labels.numpy())
        return _MicroBatch(inputs, labels, found, () if are_own_targets else ("labels that are not its documents'",))


@dataclass(frozen=True)
class TitanStep:
    """The micro-batches of one update. Judging runs the trainer's own `forward_backward_step` on them."""

    trainer: Any
    guard: LoopGuard
    micro_batches: list[_MicroBatch]

    @property
    def batches(self) -> list[AuditedBatch]:
        return [batch.audited for batch in self.micro_batches]

    @property
    def _model(self) -> nn.Module:
        return self.guard.run.models["model"]

    @property
    def _delimiters(self) -> set[int]:
        return set(attributes_of(self.trainer.tokenizer, "bos_id", "eos_id").values()) - {None}

    def judge(self, options: Options) -> Result:
        trainer = self.trainer
        found = [batch.found for batch in self.micro_batches]
        no_answer = unjudged(found, options)
        if no_answer is not None:
            return no_answer
        options = replace(options, known_unpacked=True, causal=options.causal is not False)
        # A CUDA graph would replay its own capture, and call no hook.
        own = {"fwd_bwd_fn": trainer._forward_backward_body, "ntokens_seen": trainer.ntokens_seen}
        dims = trainer.parallel_dims
        with replaced(trainer, **own), random_state_kept(accelerators(self._model)):
            if dims.cp_enabled or dims.pp_enabled or dims.ep_enabled or dims.tp_enabled:
                result = self._judge_split_rows(options)
            else:
                chosen = fewest_with_every_trait(self.batches, on_all_ranks=True)
                result = all_ranks_together(self._model, "train", partial(self._probe, chosen, options))
        return with_evidence(result, weigh_boundaries(found))

    def _run(self, batches: list[dict[str, Any]]) -> None:
        """Make the forward and backward passes of these batches. A pipeline takes them all at once."""
        trainer = self.trainer
        labels = [batch["labels"] for batch in batches]
        inputs = [{name: value for name, value in batch.items() if name != "labels"} for batch in batches]
        tokens = torch.tensor(sum(one.numel() for one in labels), device=trainer.device)
        groups: Any = [(inputs, labels)] if trainer.parallel_dims.pp_enabled else zip(inputs, labels, strict=True)
        for input_dict, targets in groups:
            trainer.forward_backward_step(input_dict=input_dict, labels=targets, global_valid_tokens=tokens)

    def _probe(self, chosen: list[int], options: Options) -> Result:
        model = self._model
        batches = [self.micro_batches[number] for number in chosen]
        recorder = Recorder({"model": model}, reads_gradients=True)

        def record() -> None:
            with recorder.listening():
                self._run([batch.on(self.trainer.device) for batch in batches])

        trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        with_own_leaves(model, record, trainable=trainable)
        shapes = [recorded.tokens.shape for recorded in recorder.calls]
        if not all(from_every_rank(shapes == [batch.owner.shape for batch in batches])):
            message = "This trainer does not give its model each batch once, as it is."
            return Result("train", "inconclusive", [finding("cannot-probe", message, fix="Use probes.check_step.")])
        placed = []
        for recorded, batch in zip(recorder.calls, batches, strict=True):
            call = recorded.as_call(batch.owner, causal=options.causal, keep_tokens=self._delimiters)
            placed.append(PlacedCall(recorded, replace(call, rows_run_on=True)))
        ranks = torch.distributed.get_world_size()
        step = step_of("train", model, recorder, placed, watched_loss(model, placed), [self._reach(len(chosen), ranks)])
        return judge_step(replace(step, expects_loss=True), options)

    def _judge_split_rows(self, options: Options) -> Result:
        trainer = self.trainer
        chosen = fewest_with_every_trait(self.batches, on_all_ranks=True)
        if trainer.parallel_dims.pp_enabled:  # Its schedule takes just so many.
            others = [number for number in range(len(self.batches)) if number not in chosen]
            chosen = [*chosen, *others][: trainer.num_pipeline_parallel_microbatches]
        batches = [self.micro_batches[number].on(trainer.device) for number in chosen]
        owners = [self.micro_batches[number].owner for number in chosen]
        result = judge_in_place(self._model, self._run, batches, owners, options, end_tokens=self._delimiters)
        return with_evidence(result, [self._reach(len(chosen), ranks=1)])

    def _reach(self, probed: int, ranks: int) -> Evidence:
        count = len(self.micro_batches)
        used = f"{probed} of the step's {count} batches, one at least of each kind"
        coverage = [stand_in("the accumulated batches", used)] if probed < count else []
        return Evidence.from_findings("step", measures=Measures(batches={"probed": probed * ranks}), coverage=coverage)

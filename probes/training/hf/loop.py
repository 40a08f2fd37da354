"""transformers' Trainer, and every trainer that is built on it, as a `TrainingLoop`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ...checks.options import Options
from ...codes import finding
from ...evidence import Evidence
from ...loss.result import LossResult
from ...measures import not_covered, stand_in
from ...results import Result
from ...runtime import introspect
from ...runtime.call import Call
from ...runtime.distributed.collectives import SplitRow
from ...runtime.distributed.lockstep import from_every_rank
from ..adapters import adapter_for, trl
from ..batches import Collator, Epoch, SampledBatch
from ..calls import PlacedCall
from ..launch.dry_run import LEFT_OUT
from ..loop import TrainingLoop
from ..outside.in_place import judge_in_place
from ..packing_setup import FoundSource
from ..phase import Phase
from ..provenance.batch_examples import batch_layout
from ..provenance.columns import LOSS_COLUMNS
from ..provenance.facts import DatasetFacts
from ..provenance.provenance import Provenance
from ..recording import RecordedStep
from .callbacks import callbacks_still_to_run
from .losses import judge_loss
from .sampling import collated_columns, copy_of, open_epoch
from .steps import run_whole_step, splits_rows, take_step
from .trainer_state import models_of, undisturbed
from .trl_preparation import prepare_source

_CACHE_HINT = {"cache-hides-positions": "In a trainer, set model.config.use_cache = False."}
_CACHE_HINT_FOR_OTHER_MODELS = {
    "cache-hides-positions": "Trainer does not do that for this model, so set use_cache in its config."
}


class TrainerLoop(TrainingLoop):
    """Training or evaluation of `trainer` on the dataset that `source=` calls `name`."""

    def __init__(self, trainer: Any, name: str, dataset: Any, *, training: bool) -> None:
        self.trainer = trainer
        self.name = name
        self.dataset = dataset
        self.training = training
        self.adapter = adapter_for(trainer)
        self.is_judged_from_outside = training and splits_rows(trainer)
        self._workers = trainer.args.dataloader_num_workers

    def models(self) -> Mapping[str, nn.Module]:
        return models_of(self.trainer)

    def preserved(self) -> AbstractContextManager[object]:
        return undisturbed(self.trainer)

    def describe(self) -> Phase:
        trainer = self.trainer
        args = trainer.args
        setup = self.adapter.setup(trainer, training=self.training)
        processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        evaluated = trainer.eval_dataset
        datasets = [trainer.train_dataset, *(evaluated.values() if isinstance(evaluated, dict) else [evaluated])]
        return Phase(
            replace(setup, hints=_CACHE_HINT | setup.hints, hints_for_other_models=_CACHE_HINT_FOR_OTHER_MODELS),
            self.dataset,
            tokenizer=getattr(processor, "tokenizer", processor),
            training=self.training,
            name=self.name,
            framework=self.adapter.NAME,
            generates=hasattr(trainer, "generation_config"),
            batches_per_update=args.gradient_accumulation_steps if self.training else 1,
            counts_tokens_across_ranks=args.average_tokens_across_devices,
            loss_columns=collated_columns(trainer, LOSS_COLUMNS),
            ranks_per_batch=trainer.get_tp_size() if hasattr(trainer, "get_tp_size") else 1,
            other_datasets=[dataset for dataset in datasets if dataset is not self.dataset],
            seed=args.seed,
            autocasts=bool(args.bf16 or args.fp16),
            device=args.device,
        )

    def find_source(self) -> FoundSource | None:
        return self.adapter.find_source(self.trainer, self.dataset, training=self.training)

    def prepare_source(self, rows: Any) -> Any:
        return prepare_source(self.trainer, rows) if self.adapter is trl else None

    def open_epoch(self, source: FoundSource | None) -> AbstractContextManager[Epoch]:
        if source is not None and source.watched is not None:
            return open_epoch(self.trainer, source.watched, training=self.training, is_copy=True)
        return open_epoch(self.trainer, self.dataset, training=self.training, workers=self._workers)

    def repacker(self, batch: SampledBatch) -> Collator:
        return copy_of(batch.collator, self.trainer)

    def run_step(self, batches: list[Any]) -> RecordedStep:
        return take_step(self.trainer, batches, training=self.training)

    def judge_loss(
        self, step: RecordedStep, calls: list[PlacedCall], main: Call, provenance: Provenance, options: Options
    ) -> LossResult:
        return judge_loss(self.trainer, step, calls, main, provenance, options, training=self.training)

    def judge_from_outside(
        self, batches: list[SampledBatch], facts: DatasetFacts, options: Options, leader: int
    ) -> Result:
        layouts = [batch_layout(batch, facts)[0] for batch in batches]
        owners = [layout.owner for layout in layouts if layout is not None and not layout.is_tree]
        if any(from_every_rank(len(owners) < len(batches))):
            raise SplitRow("and the batch holds no input_ids whose examples are known and share no token")
        result = judge_in_place(
            introspect.unwrap(self.trainer.model),
            partial(run_whole_step, self.trainer, training=self.training),
            [batch.inputs for batch in batches],
            owners,
            options,
            name="train" if self.training else "eval",
            leader=leader,
            end_tokens=facts.hints.eos,
            setup=facts.phase.setup,
        )
        result.measures["separation"] = "each rank's part of a row"
        return result

    def gaps(self) -> Evidence:
        trainer = self.trainer
        missing = dict(LEFT_OUT)
        if getattr(trainer.args, "use_liger_kernel", False) and not trainer.is_in_train:
            missing["Liger's kernels"] = "They are applied when train() starts, so use probes.PackingGuard()."
        stand_ins = self.adapter.setup(trainer, training=self.training).stand_ins
        findings = [finding("stand-in", f"Not covered: {part}.", fix=advice) for part, advice in missing.items()]
        coverage = [not_covered(part, advice) for part, advice in missing.items()]
        coverage += [stand_in(part, used) for part, used in stand_ins.items() if part not in missing]
        coverage += callbacks_still_to_run(trainer)
        return Evidence.from_findings("framework", findings, coverage=coverage)

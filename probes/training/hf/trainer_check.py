"""`check_trainer`: does this trainer, at this version, keep examples apart?"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any, NamedTuple

from ...checks.decide import worst_first
from ...checks.options import Options
from ...codes import finding
from ...errors import CannotProbe, InputError, require_flags
from ...models.loading import environment
from ...progress import Agenda, found
from ...report.wording import inputs_in_words
from ...results import Report, Result, warn_of_gaps
from ...runtime.distributed.lockstep import from_every_rank, leaving_together
from ...runtime.distributed.sharding import is_sharded
from ...runtime.introspect import input_device
from ..adapters import adapter_for, sentence_transformers
from ..adapters.lookup import attributes_of
from ..audit import PhaseAudit, failed_audit
from ..batches import SampledBatch
from ..provenance.doubts import has_doubt_about_data
from .loop import TrainerLoop
from .rollout_loop import RolloutLoop, trains_on_rollouts
from .sentence_loop import SentenceLoop

#: The only arguments that go into a record. Others may hold credentials.
SETTINGS = (
    "packing",
    "packing_strategy",
    "eval_packing",
    "padding_free",
    "max_length",
    "max_seq_length",
    "pad_to_multiple_of",
    "completion_only_loss",
    "assistant_only_loss",
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "bf16",
    "fp16",
    "torch_compile",
    "use_liger_kernel",
    "token_budget",
    "world_size",
)


class _RankResult(NamedTuple):
    dataset: str
    rank: int
    result: Result


def check_trainer(
    trainer: Any,
    *,
    source: Any = None,
    quick: bool = False,
    strict: bool = False,
    explain: bool = False,
    causal: bool | None = None,
    audit_all: bool = False,
) -> Report:
    """Audit an epoch of training and of evaluation, and probe the real step on each kind of batch in them.

    Training afterwards runs as it would have. With several processes, every rank must call this, and each
    gets the worst rank's results.

    Args:
        source: the examples before packing, where the trainer no longer has them: a dataset (preference
            data too), a list of token lists or of texts, or {"train": ..., "eval": ...}. For AsyncGRPOTrainer,
            the rollouts to check its step on.
        quick: test neighbours only, and do not run the loss on the examples unpacked.
        strict: audit every batch, and give `inconclusive` if any part of the run is not covered.
        explain: also gather attention maps and influence. The report then quotes the examples.
        causal: whether later tokens must stay unseen. By default, what the model's head and config declare.
        audit_all: audit every batch of an epoch. By default a large one is sampled.
    """
    require_flags(audit_all=audit_all)
    options = Options(quick=quick, strict=strict, explain=explain, causal=causal)
    return TrainerCheck(trainer, source, options, audit_all=audit_all).run()


class TrainerCheck:
    """The check of all of a trainer's phases. With `is_watched`, a guard goes on to audit each training batch.

    `fetched` are the batches that a running trainer has made of its own rollouts, for where there is no `source`.
    """

    def __init__(
        self,
        trainer: Any,
        source: Any,
        options: Options,
        *,
        audit_all: bool = False,
        is_watched: bool = False,
        fetched: Sequence[SampledBatch] = (),
    ) -> None:
        if not hasattr(trainer, "training_step") or not hasattr(trainer, "accelerator"):
            raise InputError(f"check_trainer takes a transformers or TRL trainer, not {type(trainer).__name__}.")
        if trainer.train_dataset is None and trainer.eval_dataset is None:
            raise InputError("The trainer has no dataset to train or evaluate on.")
        self.trainer = trainer
        self._sources = source if isinstance(source, Mapping) else {"train": source}
        self._options = options
        self._audit_all = audit_all
        self._is_watched = is_watched
        evaluated = trainer.eval_dataset
        self._eval_datasets = evaluated if isinstance(evaluated, dict) else {"eval": evaluated}
        _check_sources(self._sources, ["train", *self._eval_datasets])
        self._rollout_loop = None
        if trains_on_rollouts(trainer):
            self._rollout_loop = RolloutLoop(trainer, self._sources.get("train"), fetched)
            self._sources = {**self._sources, "train": None}
        #: The audits of the last run that came to an end on every rank.
        self.audits: list[PhaseAudit] = []

    def run(self) -> Report:
        trainer = self.trainer
        self.audits = []
        loop_class = SentenceLoop if adapter_for(trainer) is sentence_transformers else TrainerLoop
        results = []
        phases = {"train": {"train": trainer.train_dataset}, "eval": self._eval_datasets}
        phases = {phase: _present(datasets) for phase, datasets in phases.items() if _present(datasets)}
        with Agenda({f"checking {name}": 1 for datasets in phases.values() for name in datasets}) as agenda:
            agenda.keep_results("trainer", lambda: _environment(trainer), list(phases))
            for phase, datasets in phases.items():
                of_phase = []
                for name, dataset in datasets.items():
                    agenda.begin(f"checking {name}")
                    loop = self._rollout_loop or loop_class(trainer, name, dataset, training=phase == "train")
                    of_phase += self._audit_on_every_rank(loop)
                if of_phase:
                    results.append(_worst_of(of_phase))
                    found(results[-1])
        _compare_phases(results)
        if trainer.eval_dataset is None:
            for name in self._sources.keys() - {"train"}:
                message = f"The source for {name} was not used, since the trainer has nothing to evaluate on."
                results[0].findings.append(finding("source-unusable", message))
        warn_of_gaps(results)
        return Report(_environment(trainer), results, "trainer")

    def _audit_on_every_rank(self, loop: TrainerLoop) -> list[_RankResult]:
        is_watched = self._is_watched and loop.training
        source = self._sources.get(loop.name)
        audit = PhaseAudit(loop, source, self._options, audit_all=self._audit_all, is_watched=is_watched)
        has_failed = False
        try:
            with leaving_together():
                _require_placed(loop.trainer)
                own = audit.run()
        except Exception as error:  # Whatever the user's step raises, every rank must arrive at the exchange below.
            own = failed_audit("train" if loop.training else "eval", error)
            has_failed = True
        by_rank = from_every_rank((own, has_failed))
        if not any(failed for _, failed in by_rank):
            self.audits.append(audit)
        return [_RankResult(loop.name, rank, result) for rank, (result, _) in enumerate(by_rank) if result is not None]


def _present(datasets: Mapping[str, Any]) -> dict[str, Any]:
    return {name: dataset for name, dataset in datasets.items() if dataset is not None}


def _check_sources(sources: Mapping[str, object], dataset_names: list[str]) -> None:
    unknown = sorted(set(sources) - set(dataset_names))
    if unknown:
        raise InputError(f"source names {unknown}, but the trainer's datasets are {dataset_names}.")
    if any(isinstance(source, str | PathLike) for source in sources.values()):
        raise InputError("source takes a dataset or a list of token lists, not a name or a path.")


def _environment(trainer: Any) -> dict[str, Any]:
    packing = attributes_of(trainer.args, *SETTINGS)
    packing |= {"trainer": type(trainer).__name__, "collator": type(trainer.data_collator).__name__}
    adapter = adapter_for(trainer)
    with suppress(Exception):  # It reads the framework's objects. A phase has met the same failure, and reports it.
        packing |= adapter.setup(trainer, training=True).settings
    return environment(trainer.model, packages=[adapter.DISTRIBUTION], seed=trainer.args.seed, packing=packing)


def _require_placed(trainer: Any) -> None:
    """Raise unless the model is on its device. Under DeepSpeed and FSDP, only `train()` puts it there."""
    model = trainer.model
    device_type = trainer.args.device.type
    will_shard = getattr(trainer, "is_deepspeed_enabled", False) or getattr(trainer, "is_fsdp_enabled", False)
    is_ready = input_device(model).type == device_type or is_sharded(model)
    if not all(from_every_rank(is_ready or not will_shard)):
        raise CannotProbe(
            f"The model is not on its {device_type} device until train() shards it. Use probes.PackingGuard(), or put "
            "`probes trainer` before your command: both check it after that."
        )


def _worst_of(results: list[_RankResult]) -> Result:
    """Return the worst result of a phase's datasets and ranks, which then lists them all."""
    name, rank, worst = min(results, key=lambda item: (worst_first(item.result), not has_doubt_about_data(item.result)))
    if len(results) > 1:
        probed = [{"dataset": item.dataset, "rank": item.rank, "verdict": item.result.verdict} for item in results]
        worst.measures.update({"dataset": name, "rank": rank, "probed": probed})
        message = f"This is the worst of {len(results)} batches: that of dataset {name!r} on rank {rank}."
        worst.findings.append(finding("worst-of-several", message))
        by_dataset = {
            item.dataset: item.result.measures["batches"] for item in results if "batches" in item.result.measures
        }
        if len(by_dataset) > 1:
            counts = list(by_dataset.values())
            worst.measures["batches"] = {key: _sum([count[key] for count in counts]) for key in counts[0]}
    return worst


def _sum(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _compare_phases(results: list[Result]) -> None:
    """Add a finding to evaluation if its batches mark their boundaries otherwise than training's."""
    if len(results) != 2:
        return
    training, evaluation = results
    in_training = training.measures.get("separation")
    in_evaluation = evaluation.measures.get("separation")
    if in_training and in_evaluation and in_training != in_evaluation:
        difference = f"Training gets {inputs_in_words(in_training)}; evaluation gets {inputs_in_words(in_evaluation)}."
        message = f"Evaluation is packed differently from training. {difference}"
        harmless = training.verdict == evaluation.verdict == "isolated"
        evaluation.findings.append(finding("eval-packed-differently", message, severity="info" if harmless else None))

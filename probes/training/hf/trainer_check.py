"""`check_trainer`: does this trainer, at this version, keep examples apart?"""

from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from typing import Any

from torch import nn

from ...checks.decide import worst_first
from ...checks.options import Options
from ...codes import finding
from ...errors import CannotProbe, InputError, quote_without_data
from ...models.loading import environment
from ...results import Report, Result, warn_of_gaps
from ...runtime.distributed.collectives import SplitRow
from ...runtime.distributed.lockstep import from_every_rank, in_step
from ...runtime.distributed.sharding import is_sharded
from ...runtime.introspect import input_device
from ..adapters import adapter_for
from ..provenance.doubts import has_doubt_about_data
from .phase import audit_phase
from .trainer_state import models_of, undisturbed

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
    "world_size",
)


def check_trainer(
    trainer: Any,
    *,
    source: Any = None,
    quick: bool = False,
    strict: bool = False,
    explain: bool = False,
    causal: bool | None = None,
) -> Report:
    """Probe every model call, and the loss, of a real training step and a real evaluation step.

    Training afterwards runs as it would have. With several processes, every rank must call this, and each
    gets the worst rank's results.

    Args:
        source: the examples before packing, where the trainer no longer has them: a dataset (preference
            data too), a list of token lists or of texts, or {"train": ..., "eval": ...}.
        quick: test neighbours only, and do not run the loss on the examples unpacked.
        strict: give `inconclusive` if any part of the step is not covered.
        explain: also gather attention maps and influence. The report then quotes the examples.
        causal: whether later tokens must stay unseen. By default, what the model's head and config declare.
    """
    if not hasattr(trainer, "training_step") or not hasattr(trainer, "accelerator"):
        raise InputError(f"check_trainer takes a transformers or TRL trainer, not {type(trainer).__name__}.")
    options = Options(quick=quick, strict=strict, explain=explain, causal=causal)
    sources = source if isinstance(source, Mapping) else {"train": source}
    evaluated = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"eval": trainer.eval_dataset}
    phases = {"train": {"train": trainer.train_dataset}, "eval": evaluated}
    if trainer.train_dataset is None and trainer.eval_dataset is None:
        raise InputError("The trainer has no dataset to train or evaluate on.")
    unknown = set(sources) - {"train", *evaluated}
    if unknown:
        raise InputError(f"source names {sorted(unknown)}, but the trainer's datasets are {['train', *evaluated]}.")
    if any(isinstance(given, str | PathLike) for given in sources.values()):
        raise InputError("source takes a dataset or a list of token lists, not a name or a path.")
    results = []
    for phase, named in phases.items():
        attempts = []
        for name, dataset in named.items():
            if dataset is not None:
                mine = _attempt(trainer, name, dataset, sources.get(name), phase, options)
                attempts += [
                    (name, rank, result) for rank, result in enumerate(from_every_rank(mine)) if result is not None
                ]
        if attempts:
            results.append(_worst_of(attempts))
    _compare_phases(results)
    for name in sources.keys() - {"train"} if trainer.eval_dataset is None else ():
        message = f"The source for {name} was not used, since the trainer has nothing to evaluate on."
        results[0].findings.append(finding("source-unusable", message))
    warn_of_gaps(results)
    packing = {name: getattr(trainer.args, name) for name in SETTINGS if hasattr(trainer.args, name)}
    packing |= {"trainer": type(trainer).__name__, "collator": type(trainer.data_collator).__name__}
    adapter = adapter_for(trainer)
    with suppress(Exception):  # A phase has met the same failure, and reports it.
        packing |= adapter.setup(trainer, training=True).settings
    found = environment(trainer.model, packages=[adapter.DISTRIBUTION], seed=trainer.args.seed, packing=packing)
    return Report(found, results, "trainer")


def _attempt(trainer: Any, name: str, dataset: Any, source: Any, phase: str, options: Options) -> Result | None:
    """Never raises, so that every rank arrives where the results are exchanged."""
    try:
        _require_whole_rows(trainer)
        _require_placed(trainer)
        with in_step(nn.ModuleList(models_of(trainer).values())), undisturbed(trainer):
            return audit_phase(trainer, name, dataset, source, options, training=phase == "train")
    except Exception as error:
        reason = str(error) if isinstance(error, CannotProbe) else f"The audit failed. {quote_without_data(error)}"
        return Result(phase, "inconclusive", [finding("cannot-probe", reason)])


def _require_whole_rows(trainer: Any) -> None:
    parallel = getattr(trainer.accelerator, "parallelism_config", None)
    if getattr(parallel, "cp_enabled", False) or getattr(parallel, "sp_enabled", False):
        raise SplitRow("the trainer's parallelism_config says so")


def _require_placed(trainer: Any) -> None:
    """Under DeepSpeed and FSDP, only `train()` puts the model on its device."""
    model = trainer.model
    wanted = trainer.args.device.type
    will_shard = getattr(trainer, "is_deepspeed_enabled", False) or getattr(trainer, "is_fsdp_enabled", False)
    is_ready = input_device(model).type == wanted or is_sharded(model)
    if not all(from_every_rank(is_ready or not will_shard)):
        raise CannotProbe(
            f"The model is not on its {wanted} device until train() shards it. Use probes.PackingGuard(), or put "
            "`python -m probes.trainer` before your command: both check it after that."
        )


def _worst_of(found: list[tuple[str, int, Result]]) -> Result:
    name, rank, result = min(found, key=lambda entry: (worst_first(entry[2]), not has_doubt_about_data(entry[2])))
    if len(found) > 1:
        every = [{"dataset": each, "rank": number, "verdict": other.verdict} for each, number, other in found]
        result.measures.update({"dataset": name, "rank": rank, "probed": every})
        message = f"This is the worst of {len(found)} batches: that of dataset {name!r} on rank {rank}."
        result.findings.append(finding("worst-of-several", message))
    return result


def _compare_phases(results: list[Result]) -> None:
    ways = [result.measures.get("separation") for result in results]
    if len(ways) == 2 and all(ways) and ways[0] != ways[1]:
        message = f"Evaluation is packed differently from training. Training gets {ways[0]}; evaluation gets {ways[1]}."
        harmless = results[0].verdict == results[1].verdict == "isolated"
        results[1].findings.append(finding("eval-packed-differently", message, severity="info" if harmless else None))

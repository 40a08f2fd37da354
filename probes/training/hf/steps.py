"""Taking a Trainer through its own step, up to the backward pass."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from ...errors import CannotProbe, quote_without_data
from ...loss.objective import BackwardFunction
from ...runtime import introspect
from ...runtime.distributed.collectives import SplitRow, by_itself
from ...runtime.distributed.lockstep import together
from ...runtime.distributed.replicas import OneReplicaAtATime
from ...runtime.index_checks import checked_launches
from ...runtime.runner import fresh
from ...runtime.state import replaced
from ..recording import RecordedStep, Recorder, running_here
from .trainer_state import models_of, tallies_kept


def take_step(trainer: Any, batches: list[Any], *, training: bool) -> RecordedStep:
    """Run and record the step on the first of one update's batches. Every rank must call this."""
    if getattr(trainer, "use_vllm", False):
        raise CannotProbe("The step generates with vLLM, which cannot be put back as it was. Set use_vllm=False here.")
    step = RecordedStep(Recorder(models_of(trainer)))
    calls = step.recorder.calls
    compute_loss = trainer.compute_loss

    def watched(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        step.inputs = copied(inputs)
        step.others = (args, kwargs)
        before = len(calls)
        result = compute_loss(model, inputs, *args, **kwargs)
        step.in_loss += calls[before:]
        return result

    try:
        with tallies_kept(trainer), step.recorder.listening(), torch.enable_grad():
            trainer.compute_loss = watched
            batches = list(map(copied, batches))
            if training:
                batches, step.num_items_in_batch = batch_samples(trainer, batches)
            with by_itself(), together("the step"), checked_launches():
                if training:
                    loss = train_on(trainer, batches[0], step.num_items_in_batch, len(batches), lambda _: None)
                else:
                    loss = _predict(trainer, copied(batches[0]))
            step.has_loss = loss is not None
            step.buffered = list(getattr(trainer, "_buffered_inputs", None) or ())
        if step.has_loss and step.inputs is None and not training:
            step.reports_computed_loss = _is_computed_loss(trainer, batches[0], loss)
    except SplitRow:
        raise
    except Exception as error:
        if not calls:
            raise CannotProbe(f"The step failed before it called the model. {quote_without_data(error)}") from error
        step.has_loss = True  # The probes meet the same failure, in a call or in the loss, and report it.
    if not any(call.model is trainer.model for call in calls):
        raise CannotProbe("The step never called the model.")
    return step


def as_wrapped(trainer: Any) -> nn.Module:
    """Return the module that the step calls. With several GPUs in one process, each gets its share of the rows."""
    model = introspect.unwrap(trainer.model)
    is_quantised = getattr(model, "is_loaded_in_8bit", False) or getattr(model, "is_loaded_in_4bit", False)
    if trainer.args.n_gpu > 1 and not is_quantised:
        return OneReplicaAtATime(model, trainer.args.n_gpu)
    return model


def copied(inputs: Any) -> Any:
    """Return a copy of the inputs, which a step may change."""
    if isinstance(inputs, Mapping) and not isinstance(inputs, dict):
        return type(inputs)(fresh(dict(inputs)))  # type: ignore[call-arg]
    return fresh(inputs)


def batch_samples(trainer: Any, batches: list[Any]) -> tuple[list[Any], Any]:
    """Return the batches as the trainer takes them for one update, and its `num_items_in_batch`."""
    # The device is an argument only in later versions. An override may forward *args, so ask the base class.
    device = [trainer.args.device] if "device" in inspect.signature(Trainer.get_batch_samples).parameters else []
    return trainer.get_batch_samples(iter(batches), len(batches), *device)


def train_on(trainer: Any, batch: Any, num_items_in_batch: Any, count: int, backward: BackwardFunction) -> Tensor:
    """Run `training_step` on one of `count` batches, with `backward` in place of the accelerator's.

    The accelerator's own may scale the loss, or step the optimizer.
    """
    with ExitStack() as stack:
        stack.enter_context(replaced(trainer.accelerator, backward=lambda loss, **_: backward(loss)))
        stack.enter_context(replaced(trainer, current_gradient_accumulation_steps=count))
        stack.enter_context(replaced(trainer.args, gradient_accumulation_steps=count))
        return trainer.training_step(as_wrapped(trainer), batch, num_items_in_batch)


def evaluate_on(trainer: Any, step: RecordedStep, batch: Any, backward: BackwardFunction) -> Tensor:
    """Work out the loss of evaluation, in the way that the recorded step did, with gradients on."""
    if step.inputs is not None:
        return predict_on(trainer, batch, backward)
    if not step.reports_computed_loss:  # It has its own way to the loss.
        raise CannotProbe("prediction_step reports another loss than compute_loss, and keeps no graph of it.")
    with torch.enable_grad():
        loss = loss_in(trainer.compute_loss(introspect.unwrap(trainer.model).eval(), trainer._prepare_inputs(batch)))
        backward(loss)
    return loss


def predict_on(trainer: Any, batch: Any, backward: BackwardFunction) -> Tensor:
    """Run `prediction_step`, with gradients on while it works out the loss."""
    losses: list[Tensor] = []
    compute_loss: Callable[..., Any] = trainer.compute_loss

    def with_gradients(*args: Any, **kwargs: Any) -> Any:
        with torch.enable_grad():
            result = compute_loss(*args, **kwargs)
            losses.append(loss_in(result))
            backward(losses[-1])
        return result

    try:
        with replaced(trainer, compute_loss=with_gradients):
            _predict(trainer, copied(batch))
    except Exception:
        if not losses:  # What it does with the loss afterwards does not matter here.
            raise
    if not losses:
        raise CannotProbe("prediction_step does not call compute_loss.")
    return losses[-1]


def run_whole_step(trainer: Any, batches: list[Any], *, training: bool) -> None:
    """Take these batches through the forward and the backward pass, with the ranks' real collectives."""
    with tallies_kept(trainer):
        if not training:
            for batch in batches:
                predict_on(trainer, batch, Tensor.backward)
            return
        if has_sharding_dataloader(trainer):  # It hands out each rank's batch in turn, and here all hold the same.
            shard = trainer.accelerator.deepspeed_ulysses_dl_adapter
            batches = [next(iter(shard([batch], trainer.model_wrapped))) for batch in batches]
        batches, num_items_in_batch = batch_samples(trainer, batches)
        for batch in batches:
            train_on(trainer, batch, num_items_in_batch, len(batches), Tensor.backward)


def splits_rows(trainer: Any) -> bool:
    """Return whether the trainer's settings ask for context or sequence parallelism."""
    parallel = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(getattr(parallel, "cp_enabled", False) or getattr(parallel, "sp_enabled", False))


def has_sharding_dataloader(trainer: Any) -> bool:
    """Return whether rows are split before the step gets them, as under DeepSpeed's Ulysses."""
    parallel = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(getattr(parallel, "sp_enabled", False)) and parallel.sp_backend == "deepspeed"  # type: ignore[union-attr]


def _is_computed_loss(trainer: Any, batch: Any, reported: Tensor) -> bool:
    """Return whether `compute_loss` gives the number that `prediction_step` reported."""
    try:
        with tallies_kept(trainer), running_here([trainer.model]), by_itself(), torch.no_grad():
            with checked_launches():
                result = trainer.compute_loss(introspect.unwrap(trainer.model), trainer._prepare_inputs(batch))
            return torch.allclose(loss_in(result).float(), reported.float(), rtol=1e-2)
    except Exception:  # The user's `compute_loss` need not work in evaluation, which never calls it.
        return False


def loss_in(result: Any) -> Tensor:
    """Return the loss in what `compute_loss` returned."""
    return result[0] if isinstance(result, tuple) else result


def _predict(trainer: Any, batch: Any) -> Any:
    model = as_wrapped(trainer).eval()
    loss_only = trainer.compute_metrics is None
    return trainer.prediction_step(model, batch, loss_only)[0]

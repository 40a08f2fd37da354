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
    """Run `prediction_step`, with gradients on while it works out the loss."""
    losses: list[Tensor] = []
    compute_loss: Callable[..., Any] = trainer.compute_loss

    def with_gradients(*args: Any, **kwargs: Any) -> Any:
        with torch.enable_grad():
            result = compute_loss(*args, **kwargs)
            losses.append(loss_in(result))
            backward(losses[-1])
        return result

    if step.inputs is None:  # It has its own way to the loss.
        if not step.reports_computed_loss:
            raise CannotProbe("prediction_step reports another loss than compute_loss, and keeps no graph of it.")
        with_gradients(introspect.unwrap(trainer.model).eval(), trainer._prepare_inputs(batch))
        return losses[-1]
    try:
        with replaced(trainer, compute_loss=with_gradients):
            _predict(trainer, copied(batch))
    except Exception:
        if not losses:  # What it does with the loss afterwards does not matter here.
            raise
    return losses[-1]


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

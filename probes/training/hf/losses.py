"""A Trainer's own loss, in a form that the loss probe can run on the examples unpacked."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...checks.options import Options
from ...layout.align import Tokens
from ...layout.pytrees import tensors_in
from ...layout.roles import IGNORED
from ...loss.objective import BackwardFunction, BatchLoss, ExpectedLossMask, Objective, StepFunction, slicing_collator
from ...loss.probe import probe_loss
from ...loss.result import LossResult
from ...measures import stand_in
from ...results import Finding
from ...runtime import introspect
from ...runtime.call import Call
from ...runtime.distributed.lockstep import from_leader
from ...runtime.state import random_state_kept
from ..batches import SampledBatch
from ..calls import PlacedCall
from ..provenance.provenance import Provenance
from ..provenance.repacking import RowPiece, features_of
from ..recording import RecordedStep
from .loss_groups import declared_group, trl_classes
from .sampling import copy_of
from .steps import batch_samples, copied, evaluate_on, loss_in, train_on
from .trainer_state import tallies_kept


def judge_loss(
    trainer: Any,
    step: RecordedStep,
    placed: list[PlacedCall],
    main: Call,
    provenance: Provenance,
    options: Options,
    *,
    training: bool,
) -> LossResult:
    """Run the loss probe on the trainer's own step. `main` is the call of the trained model."""
    calls = [main]
    for placed_call in placed:
        is_in_loss = not provenance.generated or placed_call.recorded in step.in_loss
        if is_in_loss and placed_call.call is not None and placed_call.call is not main:
            calls.append(placed_call.call)
    for objective in _objectives(trainer, step, calls, provenance, training=training):
        result = probe_loss(objective, int(options.seed), quick=options.quick)
        is_unpacked = result.run is not None and not result.run.is_packed
        if options.quick or is_unpacked or result.reference is not None:
            break
    result.findings = [_with_lost_columns(finding, provenance) for finding in result.findings]
    if provenance.generated and _has_zero_advantage(step.inputs):
        result.coverage.append(stand_in("the advantages", "made-up advantages, since some of the real ones are 0"))
    return result


def _with_lost_columns(finding: Finding, provenance: Provenance) -> Finding:
    """Name the labels or masks that packing dropped, where other tokens are trained than the source trains."""
    lost = sorted({name for rows in provenance.rows for row in rows for name in row.lost_columns})
    if not lost or finding.code not in ("loss-trains-other-tokens", "loss-unlike-source"):
        return finding
    fix = f"The source has {' and '.join(lost)}, and the trainer's rows do not. Pack that along with input_ids."
    return replace(finding, fix=fix)


def _objectives(
    trainer: Any, step: RecordedStep, calls: list[Call], provenance: Provenance, *, training: bool
) -> Iterator[Objective]:
    """Yield the step taken apart by its rows of data; and then, if possible, by slicing its first batch."""
    objective = Objective(
        calls,
        partial(whole_steps, trainer, step, training),
        [batch.inputs for batch in provenance.window],
        units=[[]],
        collate=partial(_collate_pieces, trainer, provenance.window[0].collator),
        group=declared_group(trainer),
        examples=provenance.examples,
        expected_masks=merge_masks(provenance.wanted),
        trains=training,
    )
    if provenance.generated:
        objective = _from_generated_inputs(objective, trainer, step)
    elif all(_collates_repeatably(trainer, batch) for batch in provenance.window):
        units = [[(row, number) for row in rows for number in range(row.count)] for rows in provenance.rows]
        from_source = all(row.from_source for rows in provenance.rows for row in rows)
        objective = replace(objective, units=units, from_source=from_source)

    first_batch = objective.batches[0]
    if not _reaches_model_unchanged(first_batch, calls[0]):
        library_classes = trl_classes(trainer)
        if library_classes and library_classes[0] is not type(trainer):
            objective = replace(objective, stock=partial(_stock_steps, trainer, library_classes[0], objective.step))
        yield objective
        return
    if objective.units[0]:
        yield objective
    # The collator draws at random, or cannot do with a part of a row. A slice is one example, and no declared group.
    examples = list(range(calls[0].layout.count))
    collate = slicing_collator(dict(first_batch), calls[0])
    yield replace(objective, batches=[first_batch], units=[examples], collate=collate, group=None, from_source=False)


def _reaches_model_unchanged(batch: object, call: Call) -> bool:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return isinstance(ids, Tensor) and torch.equal(ids.cpu(), call.tokens.cpu())


def merge_masks(masks: Iterable[tuple[Tokens, ExpectedLossMask | None]]) -> dict[Tokens, ExpectedLossMask]:
    """Return one mask per example. One that occurs twice is trained wherever either copy is."""
    merged: dict[Tokens, ExpectedLossMask] = {}
    for example, mask in masks:
        if mask is not None:
            earlier = merged.get(example, mask)
            merged[example] = ExpectedLossMask(earlier.trained | mask.trained, mask.kind)
    return merged


def _from_generated_inputs(objective: Objective, trainer: Any, step: RecordedStep) -> Objective:
    """Start the objective from what `compute_loss` was given, since generating again would give other tokens."""
    inputs = step.inputs
    if _has_zero_advantage(inputs):
        count = len(inputs["advantages"])
        made_up = torch.linspace(1, 2, count) * (-1) ** torch.arange(count)
        inputs = {**inputs, "advantages": made_up.to(inputs["advantages"])}
    row_count = next(len(value) for value in inputs.values() if isinstance(value, Tensor) and value.ndim == 2)
    return replace(
        objective,
        step=partial(_compute_loss_steps, trainer, step, objective.trains),
        batches=[inputs],
        units=[list(range(row_count))],
        collate=partial(_select_rows, inputs, row_count),
        from_source=True,
        temperature=float(getattr(trainer, "temperature", 1.0)),
    )


def _has_zero_advantage(inputs: Mapping[str, Any]) -> bool:
    """Return whether some answer has no weight, which would hide whatever the loss does with it."""
    advantages = inputs.get("advantages")
    return isinstance(advantages, Tensor) and advantages.ndim == 1 and not advantages.all()


def _select_rows(inputs: Mapping[str, Any], row_count: int, rows: list[int]) -> dict[str, Any]:
    """Return these rows of each tensor or list that has one entry per row, and the other inputs whole."""
    selected = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.shape[:1] == (row_count,):
            selected[name] = value[rows]
        elif isinstance(value, list) and len(value) == row_count:
            selected[name] = [value[row] for row in rows]
    return selected


def whole_steps(trainer: Any, step: RecordedStep, training: bool, batches: list[Any]) -> list[BatchLoss]:
    """Return `training_step` or `prediction_step` on each batch."""
    batches = [copied(batch) for batch in batches]
    num_items_in_batch = None
    if training:
        with tallies_kept(trainer):
            batches, num_items_in_batch = batch_samples(trainer, batches)

    def batch_loss(batch: Any, backward: BackwardFunction) -> Tensor:
        with tallies_kept(trainer):
            if training:
                return train_on(trainer, batch, num_items_in_batch, len(batches), backward)
            return evaluate_on(trainer, step, batch, backward)

    return [partial(batch_loss, batch) for batch in batches]


def _compute_loss_steps(trainer: Any, step: RecordedStep, training: bool, batches: list[Any]) -> list[BatchLoss]:
    """Return `compute_loss` alone on each batch, with the other arguments that it had in the recorded step."""
    args, kwargs = step.others
    model = introspect.unwrap(trainer.model)

    def batch_loss(batch: Any, backward: BackwardFunction) -> Tensor:
        with tallies_kept(trainer), trainer.compute_loss_context_manager():
            trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
            loss = loss_in(trainer.compute_loss(model.train(training), copied(batch), *args, **kwargs))
        backward(loss)
        return loss

    return [partial(batch_loss, batch) for batch in batches]


def _stock_steps(trainer: Any, library_class: type, step: StepFunction, batches: list[Any]) -> list[BatchLoss]:
    """Return `step` on each batch, with none of the subclass's overrides."""

    @contextmanager
    def without_overrides() -> Iterator[None]:
        subclass = type(trainer)
        try:
            trainer.__class__ = library_class
            yield
        finally:
            trainer.__class__ = subclass

    def run_stock(batch_loss: BatchLoss, backward: BackwardFunction) -> Tensor:
        with without_overrides():
            return batch_loss(backward)

    with without_overrides():
        return [partial(run_stock, batch_loss) for batch_loss in step(batches)]


def _collate_pieces(trainer: Any, collator: Any, pieces: list[RowPiece]) -> Any:
    return _collate(trainer, collator, features_of(pieces))


def _collate(trainer: Any, collator: Any, features: list[Any], seed: int = 0) -> Any:
    """Run a copy of the collator on a copy of the features, from a known random state."""
    with random_state_kept([], seed=seed):
        batch = copy_of(collator, trainer)(copy.deepcopy(features))
        return from_leader(batch, trainer.args.device)


def _collates_repeatably(trainer: Any, batch: SampledBatch) -> bool:
    """Return whether collating this batch's rows gives it again, whatever the random state.

    A label may come back as another token. This batch then has a fault that the unpacked side must not inherit.
    """
    try:
        repeats = [tensors_in(_collate(trainer, batch.collator, batch.given, seed)) for seed in (0, 1)]
    except Exception:  # The user's collator may raise anything.
        return False
    for path, tensor in tensors_in(batch.inputs).items():
        if any(path not in repeat for repeat in repeats):
            return False
        first, second = (repeat[path].cpu() for repeat in repeats)
        given = tensor.cpu()
        has_same_targets = path == "labels" and torch.equal(first == IGNORED, given == IGNORED)
        if not torch.equal(first, second) or not (has_same_targets or torch.equal(first, given)):
            return False
    return True

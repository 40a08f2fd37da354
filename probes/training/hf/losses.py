"""A Trainer's own loss, in a form that the loss probe can run on the examples unpacked."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...checks.options import Options
from ...layout.align import Tokens
from ...layout.pytrees import tensors_in
from ...loss.objective import BackwardFunction, ExpectedLossMask, Objective, Part, cut_from
from ...loss.probe import probe_loss
from ...loss.result import LossResult
from ...measures import stand_in
from ...results import Finding
from ...runtime import introspect
from ...runtime.call import Call
from ...runtime.distributed.lockstep import from_leader
from ...runtime.state import random_state_kept
from ..calls import PlacedCall
from ..provenance.contents import Contents
from ..provenance.pieces import RowPiece, features_of
from .sampling import SampledBatch, copy_of
from .steps import RecordedStep, batch_samples, copied, evaluate_on, loss_in, train_on
from .trainer_state import tallies_kept


def judge_loss(
    trainer: Any,
    step: RecordedStep,
    placed: list[PlacedCall],
    main: Call,
    contents: Contents,
    options: Options,
    *,
    training: bool,
) -> LossResult:
    in_loss = [each for each in placed if each.recorded in step.in_loss or not contents.generated]
    calls = [main, *(each.call for each in in_loss if each.call is not None and each.call is not main)]
    for objective in _objectives(trainer, step, calls, contents, training=training):
        judged = probe_loss(objective, int(options.seed), quick=options.quick)
        if options.quick or judged.reference is not None or (judged.run is not None and not judged.run.is_packed):
            break
    judged.findings = [_with_lost_columns(each, contents) for each in judged.findings]
    if contents.generated and _with_advantages(step.inputs) is not step.inputs:
        judged.coverage.append(stand_in("the advantages", "made-up advantages, since some of the real ones are 0"))
    return judged


def _with_lost_columns(fault: Finding, contents: Contents) -> Finding:
    """Name the labels or masks that packing dropped, where other tokens are trained than the source trains."""
    lost = sorted({name for rows in contents.rows for row in rows for name in row.lost_columns})
    if not lost or fault.code not in ("loss-trains-other-tokens", "loss-unlike-source"):
        return fault
    fix = f"The source has {' and '.join(lost)}, and the trainer's rows do not. Pack that along with input_ids."
    return replace(fault, fix=fix)


def _with_advantages(inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """An answer with no advantage has no weight, which would hide whatever the loss does with it."""
    given = inputs.get("advantages")
    if not isinstance(given, Tensor) or given.ndim != 1 or given.all():
        return inputs
    made_up = torch.linspace(1, 2, len(given)) * (-1) ** torch.arange(len(given))
    return {**inputs, "advantages": made_up.to(given)}


def _objectives(
    trainer: Any, step: RecordedStep, calls: list[Call], contents: Contents, *, training: bool
) -> Iterator[Objective]:
    """The ways to take the step apart, the best first."""
    whole = Objective(
        calls,
        partial(_real_parts, trainer, step, training),
        [entry.inputs for entry in contents.window],
        units=[[]],
        collate=partial(_collate, trainer, contents.window[0].collator),
        examples=contents.examples,
        wanted=_merged(contents.wanted),
        temperature=float(getattr(trainer, "temperature", 1.0)) if contents.generated else 1.0,
        trains=training,
    )
    if contents.generated:  # Generating again would give other tokens, so start from what the loss was given.
        rows, collate = _by_row(inputs := _with_advantages(step.inputs))
        parts = partial(_loss_parts, trainer, step, training)
        whole = replace(whole, step=parts, batches=[inputs], units=[rows], collate=collate, from_source=True)
    elif all(_is_made_again(trainer, entry) for entry in contents.window):
        units = [[(row, number) for row in rows for number in range(row.count)] for rows in contents.rows]
        whole = replace(whole, units=units, from_source=all(row.from_source for rows in contents.rows for row in rows))
    first = whole.batches[0]
    ids = first.get("input_ids") if isinstance(first, Mapping) else None
    as_called = isinstance(ids, Tensor) and torch.equal(ids.cpu(), calls[0].tokens.cpu())
    if not as_called and (library := _library_class(trainer)):
        whole = replace(whole, stock=partial(_as_library, trainer, library, whole.step))
    if whole.units[0] or not as_called:
        yield whole
    if as_called:  # The collator draws at random, or cannot do with a part of a row.
        numbers = list(range(calls[0].layout.count))
        collate = cut_from(dict(first), calls[0])
        yield replace(whole, batches=[first], units=[numbers], collate=collate, from_source=False)


def _merged(wanted: Iterable[tuple[Tokens, ExpectedLossMask | None]]) -> dict[Tokens, ExpectedLossMask]:
    """An example that occurs twice is trained wherever either copy is."""
    merged: dict[Tokens, ExpectedLossMask] = {}
    for example, new in wanted:
        if new is not None:
            old = merged.get(example, new)
            merged[example] = ExpectedLossMask(old.trained | new.trained, new.kind)
    return merged


def _real_parts(trainer: Any, step: RecordedStep, training: bool, batches: list[Any]) -> list[Part]:
    batches = list(map(copied, batches))
    claimed = None
    if training:
        with tallies_kept(trainer):
            batches, claimed = batch_samples(trainer, batches)

    def run(batch: Any, backward: BackwardFunction) -> Tensor:
        with tallies_kept(trainer):
            if training:
                return train_on(trainer, batch, claimed, len(batches), backward)
            return evaluate_on(trainer, step, batch, backward)

    return [partial(run, batch) for batch in batches]


def _loss_parts(trainer: Any, step: RecordedStep, training: bool, batches: list[Any]) -> list[Part]:
    (args, kwargs) = step.others
    model = introspect.unwrap(trainer.model)

    def run(batch: Any, backward: BackwardFunction) -> Tensor:
        with tallies_kept(trainer), trainer.compute_loss_context_manager():
            trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
            loss = loss_in(trainer.compute_loss(model.train(training), copied(batch), *args, **kwargs))
        backward(loss)
        return loss

    return [partial(run, batch) for batch in batches]


def _library_class(trainer: Any) -> type | None:
    """The TRL trainer that this one is a subclass of."""
    library = next((kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")), None)
    return None if library is type(trainer) else library


def _as_library(trainer: Any, library: type, step: Callable[[list[Any]], list[Part]], batches: list[Any]) -> list[Part]:
    @contextmanager
    def without_overrides() -> Iterator[None]:
        own = type(trainer)
        try:
            trainer.__class__ = library
            yield
        finally:
            trainer.__class__ = own

    with without_overrides():
        return [without_overrides()(part) for part in step(batches)]


def _by_row(inputs: Mapping[str, Any]) -> tuple[list[int], Callable[[list[int]], Any]]:
    count = next(len(value) for value in inputs.values() if isinstance(value, Tensor) and value.ndim == 2)

    def collate(rows: list[int]) -> dict[str, Any]:
        def taken(value: Any) -> Any:
            if isinstance(value, Tensor) and value.shape[:1] == (count,):
                return value[rows]
            return [value[row] for row in rows] if isinstance(value, list) and len(value) == count else value

        return {name: taken(value) for name, value in inputs.items()}

    return list(range(count)), collate


def _collate(trainer: Any, collator: Any, pieces: list[RowPiece]) -> Any:
    return _collated(trainer, collator, features_of(pieces))


def _collated(trainer: Any, collator: Any, features: list[Any], seed: int = 0) -> Any:
    with random_state_kept([], seed=seed):
        return from_leader(copy_of(collator, trainer)(copy.deepcopy(features)), trainer.args.device)


def _is_made_again(trainer: Any, entry: SampledBatch) -> bool:
    """Whether collating these rows gives this batch, whatever the random state."""
    wanted = tensors_in(entry.inputs)
    try:
        made = [tensors_in(_collated(trainer, entry.collator, entry.given, seed)) for seed in (0, 1)]
    except Exception:
        return False
    return all(
        path in again and torch.equal(again[path].cpu(), wanted[path].cpu()) for again in made for path in wanted
    )

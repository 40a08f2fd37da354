"""Packing rollouts with `AsyncGRPOTrainer`'s own planner and collator, and following a run's batches back to theirs.

With no `token_budget`, rows hold 2,048 tokens, or the longest rollout.
"""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ...errors import CannotProbe
from ...layout.layout import Layout
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.distributed.sharding import has_ranks
from ...runtime.state import attributes_kept, replaced
from ...runtime.tree_attention import MODULE
from ..batches import Collator, SampledBatch
from .given_rollouts import Sample, new_sample
from .no_vllm import NoServer


@dataclass(frozen=True)
class RolloutPacker:
    """A collator that makes one row of any rollouts, as the trainer's does of those that its planner puts together."""

    row_class: type
    collator: Any

    def __call__(self, samples: list[Sample]) -> Any:
        row = self.row_class()
        for sample in samples:
            row.add(sample)
        collator = copy.copy(self.collator)
        if hasattr(collator, "metrics"):
            collator.metrics = defaultdict(list)
            collator.num_processes = 1
        return collator([[row]])


class _Rollouts(torch.utils.data.IterableDataset[Sample]):
    """Takes the place of the queue from which the trainer's planner draws."""

    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._samples)


def planned_rows(trainer: Any, samples: list[Sample], budget: int) -> tuple[list[list[Sample]], RolloutPacker]:
    """Return the rollouts of each of this rank's rows, and what packs them. Every rank must call this."""
    # The planner hands rows over only when a rollout fits in none, so each gets one that fills it.
    closers = [new_sample([-number] * budget, [0] * budget, 0, -number) for number in range(1, _ranks() + 2)]
    with ExitStack() as stack:
        stack.enter_context(attributes_kept(trainer))
        stack.enter_context(replaced(trainer.args, token_budget=budget))
        stack.enter_context(replaced(trainer.accelerator, prepare=lambda loader: loader))
        queue = _Rollouts([*samples, *closers])
        stack.enter_context(replaced(import_module(MODULE), RolloutQueueDataset=lambda *_, **__: queue))
        trainer.rollout_worker = NoServer()
        trainer.rollout_queue = None
        trainer.vllm_client = NoServer()
        loader = trainer.get_train_dataloader()
        rows = [row for micro_batch in loader.dataset for row in micro_batch if row.samples]
    rows = [row for row in rows if row.samples[0]["group_id"] >= 0]
    planned, row_class = from_every_rank(([row.samples for row in rows], type(rows[0]) if rows else None))[0]
    if not planned:
        raise CannotProbe("The trainer's planner made no batch of the rollouts.")
    return planned[_rank() :: _ranks()] or planned[:1], RolloutPacker(row_class, loader.collate_fn)


def _ranks() -> int:
    return dist.get_world_size() if has_ranks() else 1


def _rank() -> int:
    return dist.get_rank() if has_ranks() else 0


class RolloutInbox:
    """The rollouts of the batches that were collated and are not yet claimed. Rank 0 collates a row for each rank."""

    def __init__(self) -> None:
        self._waiting: deque[list[Any]] = deque()
        self._collator: Any = None

    def tap(self, collator: Collator) -> Collator:
        self._collator = collator

        def collate(micro_batches: list[Any]) -> Any:
            self._waiting.extend(micro_batches)
            return collator(micro_batches)

        return collate

    def claim(self, inputs: Any) -> SampledBatch:
        """Return the next batch with its rollouts. Every rank must call this, once for each batch and in order."""
        rows = self._waiting.popleft() if self._waiting else []
        by_rank = from_every_rank([(row.samples, type(row)) for row in rows])[0]
        if len(by_rank) != _ranks():
            return SampledBatch(inputs)
        samples, row_class = by_rank[_rank()]
        return SampledBatch(inputs, list(samples), RolloutPacker(row_class, self._collator))


def term_doubts(batch: SampledBatch, layout: Layout) -> Iterator[str]:
    """Yield whether the batch's terms of the loss are other than one for each trained token of each rollout."""
    inputs = batch.inputs
    names = ("token_index", "advantages", "old_log_probs")
    if not all(name in inputs for name in names):
        return
    ids = inputs["input_ids"].flatten().cpu()
    paths = {tuple(ids[tokens].tolist()): tokens.numpy() for tokens in layout.tokens}
    wanted: Counter[tuple[float, ...]] = Counter()
    for sample, example in zip(batch.features, batch.row_tokens, strict=True):
        trained = np.flatnonzero(sample["completion_mask"][1:]) + 1
        advantages = np.full(len(trained), sample["advantage"], dtype=np.float32)
        columns = (paths[tuple(example)][trained - 1], advantages, sample["old_log_probs"][trained])
        wanted.update(zip(*(column.tolist() for column in columns), strict=True))
    is_term = inputs["token_index"] >= 0
    if wanted != Counter(zip(*(inputs[name][is_term].tolist() for name in names), strict=True)):
        yield "terms of the loss that are not its rollouts'"

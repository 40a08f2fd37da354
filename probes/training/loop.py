"""`TrainingLoop`: all that the audit needs of a trainer. `hf/loop.py` implements it for transformers' Trainer."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import nn

from ..checks.options import Options
from ..evidence import Evidence
from ..loss.result import LossResult
from ..results import Result
from ..runtime.call import Call
from .batches import Collator, Epoch, SampledBatch
from .calls import PlacedCall
from .packing_setup import FoundSource
from .phase import Phase
from .provenance.facts import DatasetFacts
from .provenance.provenance import Provenance
from .recording import RecordedStep


class TrainingLoop(Protocol):
    """One phase of a trainer, as `PhaseAudit` sees it. Every rank calls these in the same order.

    All but `models` are called inside `preserved`. A subclass inherits the methods that have a default.
    """

    #: Whether its step is judged from outside, and not call by call. That is so where its rows are split over ranks.
    is_judged_from_outside: bool = False

    def models(self) -> Mapping[str, nn.Module]:
        """Return every model that the step may call, by name. The trained one comes first, as "model"."""

    def preserved(self) -> AbstractContextManager[object]:
        """Set the loop up as it is when it trains, and afterwards undo that and whatever a step changes."""

    def describe(self) -> Phase:
        """Return the phase's dataset and settings."""

    def find_source(self) -> FoundSource | None:
        """Return the examples before packing, if the loop still has them."""
        return None

    def prepare_source(self, rows: Any) -> Any:
        """Return the rows of the caller's `source=` as the loop would tokenize them. None leaves that to us."""
        return None

    def open_epoch(self, source: FoundSource | None) -> AbstractContextManager[Epoch]:
        """Give the batches of an epoch for the block, without using any up. `source` is from `find_source`."""

    def repacker(self, batch: SampledBatch) -> Collator:
        """Return a collator that packs any rows as this batch's were, and whose use leaves no trace in the loop."""
        return batch.collator

    def run_step(self, batches: list[Any]) -> RecordedStep:
        """Run and record the real step on the first of an update's batches. Nothing is updated."""

    def judge_loss(
        self, step: RecordedStep, calls: list[PlacedCall], main: Call, provenance: Provenance, options: Options
    ) -> LossResult:
        """Run the loss probe on the step's own loss. `main` is the trained model's call."""

    def judge_from_outside(
        self, batches: list[SampledBatch], facts: DatasetFacts, options: Options, leader: int
    ) -> Result:
        """Run the whole step on all ranks, again and again, on the batches of the rank `leader`."""

    def gaps(self) -> Evidence:
        """Return what the real run has and the probed step lacks."""
        return Evidence.from_findings("framework")

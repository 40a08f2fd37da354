"""What an adapter hands the guard: the run once, and then each step."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import nn

from ...checks.options import Options
from ...results import Result
from ...runtime.distributed.lockstep import from_every_rank
from ..epoch.kinds import Trait, form_of, shape_phrases
from ..epoch.reading import argument_doubts
from ..epoch.spans import ExampleSpans
from ..packing_setup import Setup


@dataclass(frozen=True)
class LoopRun:
    """A run of a stack, or of a plain loop."""

    #: The stack's name, for the record.
    stack: str
    #: The trained one is "model". They are watched for changes, and repaired if that is asked for.
    models: Mapping[str, nn.Module]
    #: Its `settings` go into the record, and its `remedies` and `hints` into the fixes.
    setup: Setup = field(default_factory=lambda: Setup(packs=True))
    #: The record goes to OUTPUT_DIR/probes.
    output_dir: str | Path | None = None
    #: The names that pip knows the stack by. Their versions are recorded.
    packages: Sequence[str] = ()
    #: How many batches the whole run has on all ranks together, if that is known.
    total_batches: int | None = None


@dataclass(frozen=True, eq=False)
class AuditedBatch:
    """One batch or micro-batch of a step: where its examples lie, and what could change the model's path."""

    #: None where its boundaries are not known. A few such steps in a row are judged, and must then say why.
    spans: ExampleSpans | None
    traits: frozenset[Trait] = frozenset()

    @classmethod
    def of_lengths(
        cls,
        rows: Sequence[Sequence[int]],
        form: Hashable = None,
        *,
        doubts: Iterable[str] = (),
        thresholds: Mapping[str, int] | None = None,
    ) -> "AuditedBatch":
        """Describe a batch by the lengths of the examples in each of its rows.

        Args:
            form: whatever else decides the step's path, such as `form_of(batch)`. A new one is probed.
            doubts: what looks like a mistake, in words that complete "The batch has ...".
            thresholds: the lengths past which the model behaves otherwise, from `introspect.thresholds`.
        """
        owner = np.full((len(rows), max(map(sum, rows))), -1)
        for number, lengths in enumerate(rows):
            owner[number, : sum(lengths)] = np.arange(len(lengths)).repeat(lengths)
        return cls._of_spans(ExampleSpans.of(np.zeros_like(owner), owner), form, doubts, thresholds)

    @classmethod
    def of_arguments(
        cls,
        arguments: Mapping[str, Any],
        spans: ExampleSpans,
        *,
        causal: bool = True,
        doubts: Iterable[str] = (),
        thresholds: Mapping[str, int] | None = None,
    ) -> "AuditedBatch":
        """Describe a batch on the host, whose positions, offsets, masks and labels are compared with `spans`."""
        doubts = [*doubts, *argument_doubts(arguments, spans, causal=causal)]
        return cls._of_spans(spans, form_of(arguments), doubts, thresholds)

    @classmethod
    def _of_spans(
        cls, spans: ExampleSpans, form: Hashable, doubts: Iterable[str], thresholds: Mapping[str, int] | None
    ) -> "AuditedBatch":
        traits = {Trait.of_form(form)}
        traits.update(Trait(phrase, (form, spans.is_packed)) for phrase in shape_phrases(spans, thresholds or {}))
        traits.update(Trait(doubt, form, is_doubt=True) for doubt in doubts)
        return cls(spans, frozenset(traits))


class LoopStep(Protocol):
    """One optimizer step on one rank, before or after its backward passes, and before its update."""

    @property
    def batches(self) -> Sequence[AuditedBatch]:
        """Its batches. This is read at every step, so it must be cheap and must not wait for the device."""

    def judge(self, options: Options) -> Result:
        """Probe the step, with every trait of its batches, and leave weights, gradients and random state as found.

        Every rank calls this together, and may do so several times. The guard applies `strict`, and names the result.
        After the first step `options.known_unpacked` is set: a step with nothing packed in it is then no gap.
        One that probes only some batches gives their number, on all ranks together, in `measures["batches"]["probed"]`.
        """


def fewest_with_every_trait(batches: Sequence[AuditedBatch], *, on_all_ranks: bool = False) -> list[int]:
    """Return the numbers of as few batches as show every trait of them all, by preference the fullest.

    With `on_all_ranks`, as a sharded model needs, each rank gets the numbers that any chose.
    """
    lacking = {trait for batch in batches for trait in batch.traits}
    sizes = [0 if batch.spans is None else len(batch.spans.starts) for batch in batches]
    chosen = []
    while lacking:
        merits = [(len(lacking & batch.traits), size) for batch, size in zip(batches, sizes, strict=True)]
        chosen.append(merits.index(max(merits)))
        lacking -= batches[chosen[-1]].traits
    if on_all_ranks:
        chosen = [number for of_rank in from_every_rank(chosen) for number in of_rank]
    return sorted(set(chosen))

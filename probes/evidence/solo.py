"""The solo probe: is each example computed as it would be by itself?"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from ..errors import out_of_memory, quote
from ..models.subject import Run, Subject
from ..packing.modes import SEPARATION_KEYS, Batch
from ..packing.roles import alone, role
from .rounding import CLEAN, change, rounding_floor

#: Up to this many examples run one at a time. More are stacked into rows of similar length.
FEW = 8


@dataclass
class SoloEvidence:
    #: The example that differs most, its largest relative change, and the floor to hold that against.
    example: int = 0
    difference: float = 0.0
    floor: float = 0.0
    wide: bool = False
    error: str | None = None

    @property
    def ratio(self) -> float:
        return self.difference / self.floor if self.floor else 0.0


class Solo:
    """Runs examples by themselves."""

    def __init__(self, subject: Subject, *, wide: bool = False) -> None:
        self.subject, self.layout, self.wide = subject, subject.layout, wide
        self.drop = subject.core is not None
        self.tried = False

    def batch(self, example: int) -> Batch:
        return alone(self.subject.batch, self.layout, example, drop=self.drop)

    def run(self, example: int) -> Run:
        try:
            run = self.subject.run(self.batch(example), wide=self.wide)
        except (KeyError, TypeError, AttributeError):
            if self.tried or not self.drop:
                raise
            self.drop = False  # A wrapper insists on its packing arguments.
            run = self.subject.run(self.batch(example), wide=self.wide)
        self.tried = True
        return run

    def stacked(self) -> Iterator[tuple[int, Tensor]]:
        """Every example's output, from one pass for each half-octave of lengths."""
        lengths = self.layout.lengths
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        for _, group in groupby(order, key=lambda example: (lengths[example] ** 2).bit_length()):
            examples = list(group)
            singles, width = [self.batch(example) for example in examples], lengths[examples[-1]]
            batch = {
                key: torch.cat([_widened(single[key], width) for single in singles])
                if isinstance(value, Tensor) and value.shape[:2] == (1, lengths[examples[0]])
                else value
                for key, value in singles[0].items()
            }
            if not self.subject.causal:
                real = torch.arange(width) < torch.tensor([lengths[e] for e in examples])[:, None]
                batch["attention_mask"] = real.long().to(self.subject.tokens.device)
            output = self.subject.run(batch, wide=self.wide).output
            yield from ((example, output[row, : lengths[example]]) for row, example in enumerate(examples))

    @property
    def stackable(self) -> bool:
        others = [role(k, v, self.layout.shape) for k, v in self.subject.batch.items() if k not in SEPARATION_KEYS]
        return self.drop and self.layout.count > FEW and set(others) <= {None, "labels"}


def _widened(value: Tensor, width: int) -> Tensor:
    return value[:, torch.arange(width).clamp(max=value.shape[1] - 1)]


def probe_solo(subject: Subject, packed: Tensor, *, wide: bool = False) -> SoloEvidence:
    try:
        return _compare(Solo(subject, wide=wide), packed.flatten(0, 1))
    except Exception as error:
        if out_of_memory(error):
            raise
        return SoloEvidence(error=quote(error), wide=wide)


def _compare(solo: Solo, packed: Tensor) -> SoloEvidence:
    subject, layout, lengths = solo.subject, solo.layout, solo.layout.lengths
    outputs: dict[int, Tensor] = {}
    differences: dict[int, float] = {}

    def record(example: int, output: Tensor) -> None:
        moved = change(packed[layout.tokens[example]], output)
        if not moved.isfinite().all():
            raise FloatingPointError(f"example {example + 1} gives NaN or infinity by itself")
        differences[example] = float(moved.max())

    def by_itself(example: int) -> Tensor:
        if example not in outputs:
            outputs[example] = solo.run(example).output
            record(example, outputs[example][0])
        return outputs[example]

    def floor_of(example: int, draws: range) -> float:
        return rounding_floor(subject, solo.batch(example), by_itself(example), draws, wide=solo.wide)

    def most_different() -> int:
        return max(differences, key=differences.__getitem__)

    # Stacked rows share any fault that comes from a neighbour's length, so the shortest runs truly alone.
    by_length = sorted(range(layout.count), key=lengths.__getitem__)
    by_itself(by_length[0])
    floor = floor_of(by_length[len(by_length) // 2], range(1, 3))
    if solo.stackable:
        for example, output in solo.stacked():
            if example not in outputs:
                record(example, output.nan_to_num())
    else:
        for example in by_length:
            by_itself(example)

    refined = set()
    while differences[worst := most_different()] > CLEAN / 2 * floor and worst not in refined:
        if worst not in outputs:
            by_itself(worst)  # The stack, not the packed row, may be what differs.
            continue
        refined.add(worst)
        floor = max(floor, floor_of(worst, range(3, 7)))
        if differences[worst] > CLEAN / 2 * floor:
            floor += _drift(solo, worst, outputs[worst], floor)
    return SoloEvidence(worst, differences[worst], floor, solo.wide)


def _drift(solo: Solo, example: int, reference: Tensor, floor: float) -> float:
    """The rounding that comes of starting at a high position, where only distances matter (rotary)."""
    subject, tokens = solo.subject, solo.layout.tokens[example]
    given = subject.batch.get("position_ids")
    start = int(tokens[0]) % solo.layout.shape[1]
    if isinstance(given, Tensor) and given.ndim == 2:
        start = int(given.expand(solo.layout.shape).flatten()[tokens[0]])
    if not start or not solo.drop or (subject.half and not solo.wide):
        return 0.0

    def shifted(by: int) -> float:
        positions = torch.arange(len(tokens), device=subject.tokens.device)[None] + by
        batch = {**solo.batch(example), "position_ids": positions}
        return float(change(subject.run(batch, wide=solo.wide).output, reference).max())

    try:
        if shifted(1) > CLEAN * floor:
            return 0.0
        drift = shifted(start)
    except (TypeError, ValueError, IndexError):
        return 0.0
    # An angle's rounding grows with its position. Anything beyond that is a change of behaviour.
    return drift if drift <= floor * (CLEAN + start / 8) else 0.0

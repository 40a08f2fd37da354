"""The solo probe: is each example computed as it would be by itself?"""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..codes import finding
from ..errors import out_of_memory, quote
from ..measures import Coverage, Measures, not_covered, probed, stand_in
from ..models.noise import BY_FEATURE
from ..models.runner import Conditions, Pass, Runner
from ..models.solo_runs import SoloRuns
from ..results import Finding
from .record import Evidence, Sighting, weighed
from .rounding import BLIND, CLEAN, DIFFERENT, rounding_floor

#: Up to this many examples run one at a time. More are stacked into rows of similar length.
FEW = 8
#: A difference of more floors than this gets a floor of its own, from more draws.
_DOUBTFUL = CLEAN / 2
#: A half-precision floor is so high that only this many of them can pass for rounding.
_CLEAN_IF_COARSE = CLEAN / 4
#: A comparison that would miss a change of this share says so. Float32 misses about 1e-5.
_WORTH_NAMING = 0.01
#: An angle's rounding grows by a floor for about this many positions. Faster is a change of behaviour.
_POSITIONS_A_FLOOR = 8


@dataclass(frozen=True)
class _Comparison:
    """The example that differs most, its largest relative change, and the floor to hold that against."""

    solo: SoloRuns
    example: int
    difference: float
    floor: float

    @property
    def ratio(self) -> float:
        return self.difference / self.floor if self.floor else 0.0


def probe_solo(runner: Runner, packed: Pass) -> Evidence:
    findings, coverage = list[Finding](), list[Coverage]()
    try:
        found = _without_noise(runner, packed)
    except Exception as error:
        if out_of_memory(error):
            raise
        return weighed("solo", [finding("solo-failed", f"An example could not be run by itself. {quote(error)}")])
    coarse = runner.half and found.ratio <= DIFFERENT  # Wrong positions can hide under a half-precision floor.
    if coarse and (finer := _in_float32(runner, found.solo.conditions)):
        found, coarse = finer, False
        coverage.append(stand_in("half precision", "float32 arithmetic for a second, finer solo comparison"))
        findings.append(finding("stand-in", f"Probed with {coverage[-1]['note']}."))
    if runner.noise.drawn:
        coverage.append(
            stand_in("random draws in solo", "fixed values in their place, since unequal shapes draw unequally")
        )
    if found.solo.rebuilt:
        used = f"{', '.join(found.solo.rebuilt)} rebuilt for one example, since the model cannot do without"
        coverage.append(stand_in("the unpacked call", used))

    if doubt := _judged(found, coarse):
        findings.append(doubt)
    elif coarse:
        message = f"The model cannot run in float32, so solo misses changes under {found.floor * _CLEAN_IF_COARSE:.0%}."
        findings.append(finding("solo-coarse", message))
        coverage.append(not_covered("small differences from solo", message))
    elif found.floor * CLEAN > _WORTH_NAMING:
        note = (
            f"Rounding, or noise that cannot be held still, hides changes under {found.floor * CLEAN:.0%} of an output."
        )
        coverage.append(not_covered("small differences from solo", note))
    else:
        coverage.append(probed("each example against its solo run", f"Down to {found.floor * CLEAN:.0e} of an output."))
    tokens = runner.call.layout.of([found.example])
    seen = Sighting("differs", tokens, tokens * found.difference, found.solo.conditions, found.floor)
    measures = Measures(solo_difference=found.difference, solo_floor=found.floor, solo_ratio=found.ratio)
    sightings = [seen] if found.ratio > DIFFERENT and not found.solo.undivided else []
    return weighed("solo", findings, measures=measures, coverage=coverage, sightings=sightings)


def _without_noise(runner: Runner, packed: Pass) -> _Comparison:
    if runner.noise.drawn:
        with suppress(FloatingPointError):
            if (found := _compare(runner, runner.quietly(packed))).floor:
                return found
        # At its middle the noise left nothing, as `rand() > 0.5` does, or divided by zero.
        packed = runner.forward(conditions=Conditions(held=BY_FEATURE))
    return _compare(runner, packed)


def _in_float32(runner: Runner, conditions: Conditions) -> _Comparison | None:
    with suppress(Exception):  # Some kernels take only half precision.
        found = _compare(runner, runner.forward(conditions=replace(conditions, wide=True)))
        return found if found.floor else None
    return None


def _judged(found: _Comparison, coarse: bool) -> Finding | None:
    size = (
        f"Packed and alone, the outputs of example {found.example + 1} differ by {found.difference:.1e} of their "
        f"size: {found.ratio:,.1f} times the rounding floor."
    )
    if not found.floor:
        return finding("no-floor", "Nudging the embeddings moved nothing, so there is no floor.")
    if found.ratio > CLEAN and found.solo.undivided:
        why = f"But {', '.join(found.solo.undivided)} went into the solo run whole, and may describe the pack."
        return finding("input-without-owner", f"{size} {why}", fix="Pass call= to build it from position_ids.")
    if found.ratio > DIFFERENT:
        return finding("differs-from-solo", size)
    if found.ratio > (_CLEAN_IF_COARSE if coarse else CLEAN):
        return finding("solo-unclear", f"{size} That is too much for rounding, too little for proof.")
    if found.floor > BLIND and not coarse:
        message = f"Outputs move by {found.floor:.0%} between equal runs, which would hide a real difference."
        return finding("no-floor", message)
    return None


def _compare(runner: Runner, packed: Pass) -> _Comparison:
    layout, solo = runner.call.layout, SoloRuns(runner, packed.conditions)
    differences: dict[int, float] = {}
    truly_alone: set[int] = set()

    def difference(example: int, output: Pass) -> float:
        return float(runner.change(packed.at(layout.tokens[example]), output).max())

    def by_itself(example: int) -> Pass:
        output = solo.output(example)
        if not output.is_finite():
            raise FloatingPointError(f"example {example + 1} gives NaN or infinity by itself")
        differences[example] = difference(example, output)
        truly_alone.add(example)
        return output

    def floor_of(example: int, output: Pass, draws: range, reseed: bool = False) -> float:
        return rounding_floor(runner, output, draws, solo.batch(example), solo.layout_of(example), reseed=reseed)

    # Stacked rows share any fault that comes from a neighbour's length, so the shortest runs truly alone.
    by_length = sorted(range(layout.count), key=layout.lengths.__getitem__)
    by_itself(by_length[0])
    with_entries = [example for example, has in enumerate(packed.has_entries(layout)) if has]
    typical = sorted(with_entries, key=layout.lengths.__getitem__)[len(with_entries) // 2]
    floor = floor_of(typical, by_itself(typical), range(1, 3))
    if layout.count > FEW and solo.can_stack:
        with suppress(Exception):  # Whatever is left runs one at a time, and fails there if it must.
            for example, output in solo.stacked():
                if output.is_finite():
                    differences.setdefault(example, difference(example, output))
    for example in by_length:
        if example not in differences:
            by_itself(example)

    refined = set()
    while (worst := max(differences, key=differences.__getitem__)) not in refined:
        if differences[worst] <= _DOUBTFUL * floor:
            break
        was_stacked, output = worst not in truly_alone, by_itself(worst)
        if was_stacked:  # The stack, not the packed row, may be what differed.
            continue
        refined.add(worst)
        floor = max(floor, floor_of(worst, output, range(3, 7), reseed=True))
        if differences[worst] > _DOUBTFUL * floor:
            floor += _drift(solo, worst, output, floor)
    return _Comparison(solo, worst, differences[worst], floor)


def _drift(solo: SoloRuns, example: int, reference: Pass, floor: float) -> float:
    """The rounding that comes of starting at a high position, where only distances matter (rotary)."""
    runner, call, tokens = solo.runner, solo.runner.call, solo.layout.tokens[example]
    given = call.batch.get("position_ids")
    start = int(tokens[0]) % solo.layout.shape[1]
    if isinstance(given, Tensor) and given.ndim == 2:
        start = int(given.expand(solo.layout.shape).flatten()[tokens[0]])
    if not start or call.core is None or (runner.half and not solo.conditions.wide):
        return 0.0

    def shifted(by: int) -> float:
        positions = torch.arange(len(tokens), device=call.tokens.device)[None] + by
        batch = {**solo.batch(example), "position_ids": positions}
        moved = runner.forward(batch, solo.layout_of(example), conditions=solo.conditions)
        return float(runner.change(moved, reference).max())

    try:
        if shifted(1) > CLEAN * floor:
            return 0.0
        drift = shifted(start)
    except (TypeError, ValueError, IndexError):
        return 0.0
    return drift if drift <= floor * (CLEAN + start / _POSITIONS_A_FLOOR) else 0.0

"""The solo probe: is each example computed as it would be by itself?"""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ..codes import finding
from ..errors import out_of_memory, quote
from ..evidence import Evidence, Violation
from ..measures import Coverage, Measures, not_covered, probed, stand_in
from ..results import Finding
from ..runtime.passes import Conditions, Pass
from ..runtime.rng import BY_FEATURE
from ..runtime.rounding import BLIND, CLEAN, DIFFERENT, finer_note, jump, rounding_floor
from ..runtime.runner import Runner
from ..runtime.solo_runs import SoloRuns

#: Up to this many examples run one at a time. More are stacked into rows of similar length.
FEW = 8
#: A difference of more floors than this gets a floor of its own, from more draws.
_DOUBTFUL = CLEAN / 2
#: A coarse floor is so high that only this many of them can pass for rounding.
_CLEAN_IF_COARSE = CLEAN / 4
#: A comparison that would miss a change of this share says so. Float32 misses about 1e-5.
_WORTH_NAMING = 0.01
#: In float64 no floor counts as lower, since a kernel may still work in float32 inside.
_LEAST_IN_FLOAT64 = 1e-6
#: An angle's rounding grows by a floor for about this many positions. Faster is a change of behaviour.
_POSITIONS_A_FLOOR = 8


@dataclass(frozen=True)
class _Comparison:
    """The example that differs most, its largest relative change, and the floor to hold that against."""

    solo: SoloRuns
    packed: Pass
    example: int
    difference: float
    floor: float

    @property
    def ratio(self) -> float:
        return self.difference / self.floor if self.floor else 0.0

    @property
    def is_coarse(self) -> bool:
        return self.floor * CLEAN > _WORTH_NAMING

    @property
    def resolution(self) -> float:
        """The largest difference that passes for rounding."""
        return self.floor * (_CLEAN_IF_COARSE if self.is_coarse else CLEAN)


def probe_solo(runner: Runner, packed: Pass) -> Evidence:
    findings = list[Finding]()
    coverage = list[Coverage]()
    try:
        found = _without_noise(runner, packed)
    except Exception as error:
        if out_of_memory(error):
            raise
        return Evidence.from_findings(
            "solo", [finding("solo-failed", f"An example could not be run by itself. {quote(error)}")]
        )
    real = found
    found = _finest(runner, found)
    if found is not real:
        used = f"{finer_note(runner, found.solo.conditions)}, for a second, finer solo comparison"
        if found.solo.conditions.reference:
            used += f". The real kernels were compared down to {real.floor * CLEAN:.0%} of an output"
        coverage.append(stand_in("half precision" if runner.half else "float32", used))
        findings.append(finding("stand-in", f"Probed with {used}."))
    if runner.noise.drawn:
        coverage.append(
            stand_in("random draws in solo", "fixed values in their place, since unequal shapes draw unequally")
        )
    if found.solo.rebuilt:
        used = f"{', '.join(found.solo.rebuilt)} rebuilt for one example, since the model cannot do without"
        coverage.append(stand_in("the unpacked call", used))

    if found.solo.restored:
        used = f"{', '.join(found.solo.restored)} as each example has it when it is prepared by itself"
        coverage.append(stand_in("the solo runs' arguments", used))
    doubt = _judged(found)
    if doubt:
        findings.append(doubt)
    elif found.is_coarse:
        message = f"No finer float type lowers the noise, so solo misses changes under {found.resolution:.1%}."
        findings.append(finding("solo-coarse", message))
        coverage.append(not_covered("small differences from solo", message))
    else:
        coverage.append(probed("each example against its solo run", f"Down to {found.resolution:.0e} of an output."))
    tokens = runner.call.layout.of([found.example])
    seen = Violation("differs", tokens, tokens * found.difference, found.solo.conditions, found.floor)
    measures = Measures(solo_difference=found.difference, solo_floor=found.floor, solo_ratio=found.ratio)
    violations = [seen] if found.ratio > DIFFERENT and not found.solo.undivided else []
    return Evidence.from_findings("solo", findings, measures=measures, coverage=coverage, violations=violations)


def _without_noise(runner: Runner, packed: Pass) -> _Comparison:
    if runner.noise.drawn:
        with suppress(FloatingPointError):
            found = _compare(runner, runner.quietly(packed))
            if found.floor:
                return found
        # At its middle the noise left nothing, as `rand() > 0.5` does, or divided by zero.
        packed = runner.forward(conditions=Conditions(rng_level=BY_FEATURE))
    return _compare(runner, packed)


def _finest(runner: Runner, found: _Comparison) -> _Comparison:
    """Wrong positions can hide under a coarse floor, so compare again in each finer float type until it is fine."""
    first = found
    for dtype in runner.finer_dtypes:
        in_half = runner.half and not found.solo.conditions.dtype
        if found.ratio > DIFFERENT or not (in_half or found.is_coarse):
            break
        with suppress(Exception):  # An example may fail by itself where the pack did not.
            packed = runner.widened(first.packed, dtype)
            if packed and packed.conditions.reference and first.ratio > CLEAN:
                break  # The real kernel is in doubt, and another cannot clear it.
            if packed and (finer := _compare(runner, packed)).floor:
                found = finer
    return found


def _judged(found: _Comparison) -> Finding | None:
    size = (
        f"Packed and alone, the outputs of example {found.example + 1} differ by {found.difference:.1e} of their "
        f"size: {found.ratio:,.1f} times the rounding floor."
    )
    if not found.floor:
        return finding("no-floor", "Nudging the embeddings moved nothing, so there is no floor.")
    if found.ratio > CLEAN and found.solo.undivided:
        why = f"But {', '.join(found.solo.undivided)} went into the solo run whole, and may describe the pack."
        fix = "Give probes.check owners= to say whose each entry is, or a call= that builds it from position_ids."
        return finding("input-without-owner", f"{size} {why}", fix=fix)
    if found.ratio > DIFFERENT:
        return finding("differs-from-solo", size)
    if found.difference > found.resolution:
        return finding("solo-unclear", f"{size} That is too much for rounding, too little for proof.")
    if found.resolution > BLIND:
        message = (
            f"Rounding or noise moves the outputs by {found.floor:.0%}, which would hide a real difference, and no "
            "finer float type lowers that."
        )
        return finding("no-floor", message, fix="Check the same model in float32, or its twin with --tiny.")
    return None


def _compare(runner: Runner, packed: Pass) -> _Comparison:
    layout = runner.call.layout
    solo = SoloRuns(runner, packed.conditions)
    in_float64 = packed.conditions.dtype == torch.float64
    differences: dict[int, float] = {}
    truly_alone: set[int] = set()

    def difference(example: int, output: Pass) -> float:
        return float(runner.output_diff(packed.at(layout.tokens[example]), output).max())

    def by_itself(example: int) -> Pass:
        output = solo.output(example)
        if not output.is_finite():
            raise FloatingPointError(f"example {example + 1} gives NaN or infinity by itself")
        differences[example] = difference(example, output)
        truly_alone.add(example)
        return output

    def floor_of(example: int, output: Pass, draws: range, reseed: bool = False) -> float:
        floor = rounding_floor(runner, output, draws, solo.batch(example), solo.layout_of(example), reseed=reseed)
        return max(floor, _LEAST_IN_FLOAT64) if floor and in_float64 else floor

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
        if differences[worst] > CLEAN * floor and not in_float64:
            floor = max(floor, jump(runner, output, solo.batch(worst), solo.layout_of(worst), floor))
    if in_float64 and differences[worst] <= _LEAST_IN_FLOAT64:
        floor = min(floor, _LEAST_IN_FLOAT64)  # A nudge breaks a quantiser's exact ties, which both sides share.
    return _Comparison(solo, packed, worst, differences[worst], floor)


def _drift(solo: SoloRuns, example: int, reference: Pass, floor: float) -> float:
    """The rounding that comes of starting at a high position, where only distances matter (rotary)."""
    runner = solo.runner
    call = solo.runner.call
    tokens = solo.layout.tokens[example]
    given = call.batch.get("position_ids")
    start = int(tokens[0]) % solo.layout.shape[1]
    own = torch.arange(len(tokens), device=call.tokens.device)[None]
    if isinstance(given, Tensor) and given.ndim == 2 and not call.has_source:
        start = int(given.expand(solo.layout.shape).flatten()[tokens[0]])
    elif isinstance(given, Tensor) and given.ndim == 3:  # M-RoPE
        own = given.expand(-1, *solo.layout.shape).flatten(1)[:, None, tokens]
        start = int(own[-1, 0, 0])
        own = own - own[..., :1]
    if not start or call.core is None or (runner.half and not solo.conditions.dtype):
        return 0.0

    def shifted(by: int) -> float:
        batch = {**solo.batch(example), "position_ids": own + by}
        moved = runner.forward(batch, solo.layout_of(example), conditions=solo.conditions)
        return float(runner.output_diff(moved, reference).max())

    try:
        if shifted(1) > CLEAN * floor:
            return 0.0
        drift = shifted(start)
    except (TypeError, ValueError, IndexError):
        return 0.0
    return drift if drift <= floor * (CLEAN + start / _POSITIONS_A_FLOOR) else 0.0

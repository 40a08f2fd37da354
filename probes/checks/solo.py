"""The solo probe: is each example computed as it would be by itself?

A floor is coarse if 8 of them exceed 1% of an output. Half precision is always compared again in float32, and a floor
that is still coarse in float64. Where only a reference kernel takes the finer type, a difference that the real kernel
makes is seen down to the coarse floor alone. Of examples that are stacked by length, the shortest and any that seems to
differ also run truly alone.

A mask that cuts an example gives no answer, since the example has that cut alone too. Chunked attention, which cuts
every example at even steps from its start, does not count.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..codes import finding
from ..errors import out_of_memory, quote
from ..evidence import Evidence, Violation
from ..measures import Coverage, Measures, not_covered, percent, probed, stand_in
from ..results import Finding
from ..runtime.passes import Conditions, Pass
from ..runtime.refine import finer_dtypes, finer_note, refine
from ..runtime.rng import BY_FEATURE
from ..runtime.rounding import BLIND, CLEAN, DIFFERENT, jump, rounding_floor
from ..runtime.runner import Runner
from ..runtime.solo_runs import SoloRuns
from .probe import ProbeState
from .tracing import by_solo

#: Up to this many examples run one at a time. More are stacked into rows of similar length.
_MOST_ONE_AT_A_TIME = 8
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
#: The floor comes from the fewest of these rounding steps that move an output. A short example's losses may hide one.
_FLOOR_STEPS = (1, 16, 256)


@dataclass(frozen=True)
class _Comparison:
    """The example that differs most, its largest relative change, and the floor to compare that with."""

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


def run(state: ProbeState) -> Iterator[Evidence]:
    evidence = compare_with_solo(state.runner, state.outputs)
    yield evidence
    if evidence.outcome == "clean":
        without_graph = _other_bits_without_graph(state.runner, state.outputs)
        if without_graph is not None:
            yield compare_with_solo(state.runner, without_graph)


def locate(runner: Runner, violations: Sequence[Violation]) -> set[nn.Module]:
    return by_solo(runner, violations[0])


def _other_bits_without_graph(runner: Runner, packed: Pass) -> Pass | None:
    """Return swap's pass with no graph, if it gave other bits. Evaluation keeps no graph, and may take a fast path."""
    baseline = runner.kept_baseline
    if baseline is None or baseline.conditions != packed.conditions or runner.call.model.training:
        return None
    return baseline if runner.output_diff(baseline, packed).any() else None


def compare_with_solo(runner: Runner, packed: Pass) -> Evidence:
    """Compare each example's part of `packed` with its outputs when it runs by itself."""
    try:
        real = _compare_without_noise(runner, packed)
    except Exception as error:  # The model may refuse a single example with any exception.
        if out_of_memory(error):
            raise
        failed = finding("solo-failed", f"An example could not be run alone. {quote(error)}")
        return Evidence.from_findings("solo", [failed])
    finest = _finest(runner, real)

    findings = list[Finding]()
    coverage = list[Coverage]()
    if finest is not real:
        used = (
            f"{finer_note(runner, finest.solo.conditions)}, for a second, more precise comparison with each example "
            "alone"
        )
        if finest.solo.conditions.reference:
            used += f". With your own kernels, outputs were compared to within {real.floor * CLEAN:.0%}"
        coverage.append(stand_in("half precision" if runner.half else "float32", used))
        findings.append(finding("stand-in", f"Probed with {used}."))
    coverage += _stand_ins(runner, finest.solo)

    fault = _fault_or_doubt(finest)
    if fault is not None:
        findings.append(fault)
    elif finest.is_coarse:
        message = (
            f"Rounding or noise hides differences under {finest.resolution:.1%} between packed and alone, and no more "
            "precise dtype lowers that."
        )
        findings.append(finding("solo-coarse", message))
        coverage.append(not_covered("small differences from an example alone", message))
    else:
        coverage.append(
            probed(
                "each example against itself alone", f"Outputs were compared to within {percent(finest.resolution)}."
            )
        )

    violations = []
    if finest.ratio > DIFFERENT and not finest.solo.undivided:
        tokens = runner.call.layout.of([finest.example])
        size = tokens * finest.difference
        violations.append(Violation("differs", tokens, size, finest.solo.conditions, finest.floor))
    measures = Measures(solo_difference=finest.difference, solo_floor=finest.floor, solo_ratio=finest.ratio)
    return Evidence.from_findings("solo", findings, measures=measures, coverage=coverage, violations=violations)


def exceeds_rounding(runner: Runner, packed: Pass) -> bool:
    """Return whether some example differs from its solo run by more than rounding, in the model's own float type."""
    return _compare_without_noise(runner, packed).ratio > CLEAN


def _stand_ins(runner: Runner, solo: SoloRuns) -> Iterator[Coverage]:
    if runner.noise.drawn:
        yield stand_in(
            "random draws when each example runs alone",
            "fixed values in place of random draws, since tensors of other shapes would draw other numbers",
        )
    if solo.rebuilt:
        used = f"{', '.join(solo.rebuilt)} rebuilt for one example, since the model needs it"
        yield stand_in("the unpacked call", used)
    if solo.restored:
        used = f"{', '.join(solo.restored)} as each example has it when it is prepared alone"
        yield stand_in("the arguments of each example alone", used)


def _compare_without_noise(runner: Runner, packed: Pass) -> _Comparison:
    if runner.noise.drawn:
        with suppress(FloatingPointError):
            comparison = _compare(runner, runner.quietly(packed))
            if comparison.floor:
                return comparison
        # At its middle the noise left nothing, as `rand() > 0.5` does, or divided by zero.
        packed = runner.forward(conditions=Conditions(rng_level=BY_FEATURE))
    return _compare(runner, packed)


def _finest(runner: Runner, real: _Comparison) -> _Comparison:
    """Compare again in finer float types until the floor is low. Wrong positions can hide under a coarse one."""
    finest = real
    finer_passes = refine(runner, real.packed, finer_dtypes(runner))
    while finest.ratio <= DIFFERENT and (finest.is_coarse or (runner.half and finest is real)):
        packed = next(finer_passes, None)
        if packed is None:
            break
        if packed.conditions.reference and real.ratio > CLEAN:
            break  # The real kernel is in doubt, and another cannot clear it.
        with suppress(Exception):  # An example may fail by itself where the pack did not.
            comparison = _compare(runner, packed)
            if comparison.floor:
                finest = comparison
    return finest


def _fault_or_doubt(comparison: _Comparison) -> Finding | None:
    size = (
        f"The outputs of example {comparison.example + 1} are {percent(comparison.difference)} apart, packed and "
        f"alone. They should match: rounding moves them by only {percent(comparison.floor)}."
    )
    if not comparison.floor:
        return finding(
            "no-floor",
            "A tiny change to the input embeddings moved no output, so the size of rounding could not be measured.",
        )
    if comparison.ratio > CLEAN and comparison.solo.undivided:
        why = (
            f"But each example alone was given all of {', '.join(comparison.solo.undivided)}, which may describe the "
            "whole pack."
        )
        fix = (
            "Give probes.check owners= to say which example each entry belongs to, or a call= that builds it from "
            "position_ids."
        )
        return finding("input-without-owner", f"{size} {why}", fix=fix)
    if comparison.ratio > DIFFERENT:
        return finding("differs-from-solo", size)
    if comparison.difference > comparison.resolution:
        return finding("solo-unclear", f"{size} That is too much for rounding, but too little to be sure of a fault.")
    if comparison.resolution > BLIND:
        message = (
            f"Rounding or noise moves the outputs by {comparison.floor:.0%}, which would hide a real difference, and "
            "no more precise dtype lowers that."
        )
        return finding(
            "no-floor",
            message,
            fix="Check the same model in float32, or a small random copy of its architecture with --tiny.",
        )
    cut = comparison.solo.inherited_cut()
    if cut is not None:
        key, example, offset = cut
        message = (
            f"{key} has a boundary inside example {example + 1}, after its first {offset} token(s). Run alone, the "
            "example gets the same boundary, so the comparison cannot show whether it belongs there."
        )
        fix = "Build the mask from the true lengths. If the boundary is meant, pass a call= that builds the mask."
        return finding("mask-cuts-example", message, fix=fix)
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
        batch = solo.batch(example)
        for steps in _FLOOR_STEPS:
            floor = rounding_floor(runner, output, draws, batch, solo.layout_of(example), reseed=reseed, steps=steps)
            if floor:
                break
        return max(floor, _LEAST_IN_FLOAT64) if floor and in_float64 else floor

    # Stacked rows share any fault that comes from a neighbour's length, so the shortest runs truly alone.
    by_length = sorted(range(layout.count), key=layout.lengths.__getitem__)
    by_itself(by_length[0])
    with_entries = [example for example, has in enumerate(packed.has_entries(layout)) if has]
    typical = sorted(with_entries, key=layout.lengths.__getitem__)[len(with_entries) // 2]
    floor = floor_of(typical, by_itself(typical), range(1, 3))
    if layout.count > _MOST_ONE_AT_A_TIME and solo.can_stack:
        with suppress(Exception):  # Whatever is left runs one at a time, and fails there if it must.
            for examples, tokens, output in solo.stacked():
                by_row = runner.output_diff(packed.in_rows(tokens), output, by_row=True).amax(1).tolist()
                for example, size in zip(examples, by_row, strict=True):
                    if math.isfinite(size):
                        differences.setdefault(example, size)
    for example in by_length:
        if example not in differences:
            by_itself(example)

    # The worst example gets a floor of its own, until one that has it is still the worst.
    has_own_floor = set()
    while True:
        worst = max(differences, key=differences.__getitem__)
        if worst in has_own_floor or differences[worst] <= _DOUBTFUL * floor:
            break
        was_stacked = worst not in truly_alone
        output = by_itself(worst)
        if was_stacked:  # The stack, not the packed row, may be what differed.
            continue
        has_own_floor.add(worst)
        floor = max(floor, floor_of(worst, output, range(3, 7), reseed=True))
        if differences[worst] > _DOUBTFUL * floor:
            floor += _drift(solo, worst, output, floor)
        if differences[worst] > CLEAN * floor and not in_float64:
            floor = max(floor, jump(runner, output, solo.batch(worst), solo.layout_of(worst), floor))
    if in_float64 and differences[worst] <= _LEAST_IN_FLOAT64:
        floor = min(floor, _LEAST_IN_FLOAT64)  # A perturbation breaks a quantiser's exact ties, which both sides share.
    return _Comparison(solo, packed, worst, differences[worst], floor)


def _drift(solo: SoloRuns, example: int, reference: Pass, floor: float) -> float:
    """Return the rounding that comes of starting at a high position, where only distances matter (rotary)."""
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

"""The swap probe: change some tokens, keep every shape, and see whether the other outputs move.

It sees what has no gradient: detached paths, routing, and anything read from the ids.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..codes import finding
from ..errors import out_of_memory
from ..evidence import Evidence, Violation, numbered
from ..measures import Coverage, Measures, not_covered, stand_in
from ..results import Finding
from ..runtime.int8 import int8_states
from ..runtime.passes import Pass
from ..runtime.rng import BY_FEATURE
from ..runtime.rounding import BLIND, CLEAN, DIFFERENT, finer_note, rounding_floor
from ..runtime.runner import Runner
from .plans import Plan


@dataclass(frozen=True)
class _Round:
    """Every swap once, under one set of conditions."""

    baseline: Pass
    #: For each swap, its tokens, and how far every token's outputs moved.
    moves: list[tuple[Tensor, Tensor]]
    #: Why the comparison is not bit-exact, if it is not.
    noise: str | None = None

    @property
    def largest(self) -> float:
        return max(float((moved * ~where).max()) for where, moved in self.moves)


def probe_swap(
    runner: Runner,
    baseline: Pass,
    plan: Plan,
    cuts: list[Tensor],
    *,
    settle: bool,
    noise: str | None = None,
    least_floor: float = 0.0,
) -> Evidence:
    """With `settle`, a difference is first held against the controls for noise. `noise` is a reason known already."""
    layout = plan.layout
    called = baseline.conditions
    swaps = [*plan.sets, *(layout.real & ~prefix for prefix in cuts)]
    found = _swap_all(runner, baseline, swaps, settle=settle)
    if noise:
        found = replace(found, noise=noise)
    for finer in _finer_passes(runner, baseline) if found.noise and not noise else ():
        try:
            found = _swap_all(runner, finer, swaps, settle=True)
        except Exception as error:
            if out_of_memory(error):
                raise
        if not found.noise:
            break

    floor = max(rounding_floor(runner, found.baseline, range(1, 4)), least_floor) if found.noise else 0.0
    violations = list(_sightings(runner, found, len(plan.sets), floor))
    own = sum(layout.per_example(moved * where) for where, moved in found.moves) > 0
    own |= ~baseline.has_entries(layout)
    movable = layout.per_example(runner.swaps.changeable.long()) > 0
    dead = (movable & ~own).nonzero()[:, 0].tolist()
    fixed = (~movable).nonzero()[:, 0].tolist()
    measures = Measures(swap_pairs=plan.pairs([*dead, *fixed]), swap_change=found.largest)
    if violations:
        return Evidence.from_findings("swap", _faults(violations), measures=measures, violations=violations)

    findings = list[Finding]()
    coverage = list[Coverage]()
    if dead or len(fixed) == layout.count:
        findings.append(
            finding("dead-swap", f"Swapping tokens does not move the outputs of {numbered(dead or fixed)}.")
        )
    elif fixed:
        message = f"Only special tokens make up {numbered(fixed)}, so swap could not change them."
        findings.append(finding("swap-skipped", message))
        coverage.append(not_covered(f"leaks with no gradient from {numbered(fixed)}", message))
    if found.noise:
        measures["swap_floor"] = floor
        message = (
            f"Swap is not bit-exact here, because {found.noise}. Neighbours moved an output by {found.largest:.1e}, "
            f"against a rounding floor of {floor:.1e}; a leak with no gradient could hide under that."
        )
        findings.append(finding("swap-noise", message))
        if found.largest > CLEAN * floor or floor > BLIND:
            findings.append(finding("swap-unclear", "The noise in swap is too large to tell from a leak."))
    if found.baseline.conditions.reference and not noise:
        coverage.append(stand_in("the kernels in swap", finer_note(runner, found.baseline.conditions)))
    if found.baseline.conditions.rng_level != called.rng_level:
        coverage.append(
            stand_in("random draws in swap", "the same draws for every token, since equal seeds drew unequally")
        )
    return Evidence.from_findings("swap", findings, measures=measures, coverage=coverage)


def _finer_passes(runner: Runner, baseline: Pass) -> Iterator[Pass]:
    """Baselines with less noise, each on top of the last."""
    if runner.noise.drawn and baseline.conditions.rng_level is None:  # Routing hands a token another token's dropout.
        with suppress(Exception):
            baseline = runner.forward(conditions=replace(baseline.conditions, rng_level=BY_FEATURE))
            yield baseline
    for dtype in sorted(runner.finer_dtypes, key=lambda dtype: -dtype.itemsize):  # float32's floor hides a faint leak.
        finer = runner.widened(baseline, dtype)
        if finer and not (finer.conditions.reference and int8_states(runner.call.model)):  # That would hide outliers.
            yield finer
            return


def _swap_all(runner: Runner, baseline: Pass, swaps: list[Tensor], *, settle: bool) -> _Round:
    conditions = baseline.conditions
    moves = []
    rerun = False
    for where in swaps:
        swapped = runner.forward(runner.swaps.batch(where), conditions=conditions)
        moved = runner.output_diff(swapped, baseline)
        if not rerun and moved[~where].any():
            # The first pass kept a graph, and kernels may differ for that reason alone.
            baseline = runner.baseline(conditions)
            rerun = True
            moved = runner.output_diff(swapped, baseline)
        if not moved.isfinite().all():
            raise FloatingPointError("with other tokens, the outputs hold NaN or infinity")
        moves.append((where, moved))
    found = _Round(baseline, moves)
    if not (found.largest and settle):
        return found
    worst, _ = max(moves, key=lambda move: float((move[1] * ~move[0]).max()))
    return replace(found, noise=_noise(runner, baseline, worst))


def _sightings(runner: Runner, found: _Round, whole_examples: int, floor: float) -> Iterator[Violation]:
    """The first `whole_examples` swaps change examples; the others change what follows a cut."""
    layout = runner.call.layout
    conditions = found.baseline.conditions
    stray = [(where, moved * ~where * (moved > DIFFERENT * floor)) for where, moved in found.moves]
    crossed = [move for move in stray[:whole_examples] if move[1].any()]
    yield from (Violation("crossed", where, moved, conditions, floor) for where, moved in crossed)
    for where, moved in stray[whole_examples:]:
        if crossed or not moved.any():
            continue
        # Every example's end was swapped at once, so ask whether the one that moved did so by its own.
        own = layout.of([layout.example_at(moved.argmax())])
        swapped = runner.forward(runner.swaps.batch(where & own), conditions=conditions)
        by_itself = runner.output_diff(swapped, found.baseline) * (own & ~where)
        if by_itself.max() > DIFFERENT * floor:
            yield Violation("future", where & own, by_itself, conditions, floor)
        else:
            yield Violation("crossed", where & ~own, moved * own, conditions, floor)
        return


def _faults(violations: list[Violation]) -> Iterator[Finding]:
    if violations[0].fault == "crossed":
        yield finding("crosses-boundary", "Some example's outputs depend on another's tokens.")
    else:
        yield finding("sees-future", "Tokens of a causal model depend on later tokens, by a path with no gradient.")


def _noise(runner: Runner, baseline: Pass, where: Tensor) -> str | None:
    """Why equal inputs may give unequal outputs on this model, if they may."""
    conditions = baseline.conditions
    for _ in range(2):
        if runner.output_diff(runner.forward(conditions=conditions), baseline).nan_to_num(0).any():
            return "a repeated run differs"
    before = _MatrixShapes()
    after = _MatrixShapes()
    with runner.watchable():  # Only the shapes are read.
        runner.trace(conditions=conditions, watchers=[before])
        runner.trace(runner.swaps.batch(where), conditions=conditions, watchers=[after])
    return "routing changes the shapes of matrix products" if before.seen != after.seen else None


class _MatrixShapes(TorchDispatchMode):
    """Records the shape of every matrix product, and the group sizes of grouped ones."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        # Other outlier columns in an int8 product change its result by far more than rounding.
        is_int8 = "int8" in func.__name__
        if not is_int8 and any(word in func.__name__ for word in ("mm", "matmul", "linear", "addmv")):
            tensors = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, Tensor)]
            self.seen.append([t.tolist() if t.ndim == 1 and t.dtype in _OFFSETS else t.shape for t in tensors])
        return func(*args, **(kwargs or {}))


_OFFSETS = (torch.int32, torch.int64)

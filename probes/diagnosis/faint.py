"""Telling rounding that crosses a boundary from a faint leak. Rounding shrinks with the float type; a leak does not.

A scan that subtracts two cumulative sums over the row is exact in real numbers, and leaves such a trace.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..codes import finding
from ..evidence.gradient import probe_gradient
from ..evidence.passes import Plan
from ..evidence.record import Evidence
from ..evidence.rounding import CLEAN, finer_note, rounding_floor
from ..evidence.swap import probe_swap
from ..measures import not_covered, stand_in
from ..models.kernels import has_reference
from ..models.lockstep import largest_on_any_rank
from ..models.memory import available_bytes
from ..models.pass_data import Pass
from ..models.runner import Runner
from .tracing import by_swap

#: Rounding stays under this share of a value, even at the end of a cumulative sum over a long row.
_FAINT = 1e-3
#: In half precision or a quantiser, one bit that flips may grow to this share of an output.
_FAINT_IF_IT_FLIPS = 0.5
#: Float64 rounds 5e8 times finer than float32. A trace has to shrink by this much, and to under that share.
_SHRINKS_BY, _MOST_LEFT = 1e4, 1e-11


def gradient_in_float64(runner: Runner, real: Pass, seen: Evidence, plan: Plan, cuts: list[Tensor]) -> Evidence:
    """`seen`, unless it is a leak that float64 shows to be rounding."""
    trace = seen.measures.get("gradient_stray", 1.0)
    if seen.outcome != "leaks" or trace > max(_FAINT, CLEAN * runner.epsilon()) or not _graph_fits(runner):
        return seen
    if (finer := runner.widened(real, torch.float64, graph=True)) is None:
        return seen
    again = probe_gradient(runner, finer, plan, cuts, stop_early=True, rounding=min(trace / _SHRINKS_BY, _MOST_LEFT))
    left = again.measures.get("gradient_stray", 0.0)
    # A trace that is gone altogether came of another path, which float64 does not take.
    return _as_rounding(runner, again, finer, trace, left) if again.outcome == "clean" and left else seen


def swap_in_float64(runner: Runner, real: Pass, seen: Evidence, plan: Plan, cuts: list[Tensor]) -> Evidence:
    """The same for swap, where the gradient probe has found no path."""
    trace = seen.measures.get("swap_change", 1.0)
    if seen.outcome != "leaks" or trace > _FAINT_IF_IT_FLIPS:
        return seen
    if (finer := runner.widened(real, torch.float64)) is None:
        return seen
    again = probe_swap(runner, finer, plan, cuts, settle=True, noise="rounding crosses the boundaries")
    left = again.measures["swap_change"]
    if again.outcome == "clean":
        return _as_rounding(runner, again, finer, trace, left) if left else seen
    if again.outcome != "leaks":
        return seen
    blamed = by_swap(runner, max(again.sightings, key=lambda each: float(each.size.max()))) if runner.native else None
    if not blamed or not blamed <= runner.native:
        return again
    # It arises inside a kernel that works in float32 whatever it is given, so float32's floor is all there is.
    floor = rounding_floor(runner, finer, range(1, 4), steps=torch.finfo().eps / torch.finfo(torch.float64).eps)
    names = ", ".join(sorted({type(module).__name__ for module in blamed}))
    inside = probe_swap(runner, finer, plan, cuts, settle=True, noise=f"a kernel of {names} rounds", least_floor=floor)
    if inside.outcome != "clean":
        return again
    note = f"Its kernel cannot be made finer, and neighbours move its outputs by {left:.0e}, as rounding would."
    return replace(inside, coverage=[*inside.coverage, not_covered(f"faint leaks with no gradient in {names}", note)])


def _graph_fits(runner: Runner) -> bool:
    """A float64 graph keeps a float64 copy of each weight, and a CPU's process is killed rather than refused."""
    call = runner.call
    return not largest_on_any_rank(torch.tensor([8 * call.size > available_bytes(call.tokens.device) / 2])).any()


def _as_rounding(runner: Runner, again: Evidence, finer: Pass, trace: float, left: float) -> Evidence:
    message = (
        f"The {again.probe} probe saw {trace:.0e} of a value cross a boundary. That is rounding: "
        f"in float64 it shrinks to {left:.0e}."
    )
    used = stand_in(f"the {again.probe} probe's precision", finer_note(runner, finer.conditions))
    findings = [each for each in again.findings if each.code != "swap-noise"]
    told = finding("rounding-crosses", message, severity="warning" if trace > _FAINT and not runner.half else None)
    coverage, backend = [*again.coverage, used], runner.call.backend
    if finer.conditions.reference and has_reference(backend):
        note = (
            f"The trace of {trace:.0e} was cleared on the reference kernel, and a leak of that size would go with it."
        )
        coverage.append(not_covered(f"faint leaks made by the {backend} kernel itself", note))
    return replace(again, findings=[*findings, told], coverage=coverage)

"""Telling rounding that crosses a boundary from a faint leak. Rounding shrinks with the float type; a leak does not.

A scan that subtracts two cumulative sums over the row is exact in real numbers, and leaves such a trace.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..codes import finding
from ..errors import quote
from ..evidence import Evidence, Violation
from ..measures import not_covered, stand_in
from ..runtime.distributed.lockstep import largest_on_any_rank
from ..runtime.kernels import has_reference
from ..runtime.memory import available_bytes
from ..runtime.passes import Pass
from ..runtime.rounding import CLEAN, finer_note, rounding_floor
from ..runtime.runner import Runner
from .gradient import probe_gradient
from .plans import Plan
from .swap import probe_swap
from .tracing import by_gradient, by_swap

#: Rounding stays under this share of a value, even at the end of a cumulative sum over a long row.
_FAINT = 1e-3
#: In half precision or a quantiser, one bit that flips may grow to this share of an output.
_FAINT_IF_IT_FLIPS = 0.5
#: Float64 rounds 5e8 times finer than float32. A trace has to shrink by this much, and to under that share.
_SHRINKS_BY = 1e4
_MOST_LEFT = 1e-11
_NO_FLOAT64 = "the part of the model where it arises does not run in float64"


def gradient_in_float64(runner: Runner, real: Pass, seen: Evidence, plan: Plan, cuts: list[Tensor]) -> Evidence:
    """`seen`, unless it is a faint leak that float64 shows to be rounding, or cannot show to be more."""
    trace = seen.measures.get("gradient_stray", 1.0)
    if seen.outcome != "leaks" or trace > max(_FAINT, CLEAN * runner.epsilon()):
        return seen
    if not _graph_fits(runner):
        return _unclear(seen, trace, "float64 copies of the weights do not fit in memory")
    try:
        return _recheck_gradient(runner, real, seen, plan, cuts) or _unclear(seen, trace, _NO_FLOAT64)
    except Exception as error:
        return _unclear(seen, trace, f"the float64 pass failed ({quote(error, 100)})")


def swap_in_float64(runner: Runner, real: Pass, seen: Evidence, plan: Plan, cuts: list[Tensor]) -> Evidence:
    """The same for swap, where the gradient probe has found no path."""
    trace = seen.measures.get("swap_change", 1.0)
    if seen.outcome != "leaks" or trace > _FAINT_IF_IT_FLIPS:
        return seen
    reason = _NO_FLOAT64
    try:
        settled = _recheck_swap(runner, real, seen, plan, cuts)
        if settled:
            return settled
    except Exception as error:
        reason = f"the float64 pass failed ({quote(error, 100)})"
    if trace > _FAINT and _is_above_the_floor(runner, real, plan, cuts):
        return seen
    return _unclear(seen, trace, reason)


def _recheck_gradient(runner: Runner, real: Pass, seen: Evidence, plan: Plan, cuts: list[Tensor]) -> Evidence | None:
    """None where float64 does not reach the place at which the trace arises."""
    finer = runner.in_float64_where_possible(real, graph=True)
    if finer is None:
        return None
    trace = seen.measures["gradient_stray"]
    again = probe_gradient(runner, finer, plan, cuts, stop_early=True, rounding=min(trace / _SHRINKS_BY, _MOST_LEFT))
    left = again.measures.get("gradient_stray", 0.0)
    if again.outcome == "clean":
        # A trace that is gone altogether came of another path, which float64 does not take.
        return _as_rounding(runner, again, finer, trace, left) if left else seen
    if again.outcome != "leaks":
        return None
    in_float32 = _modules_in_float32(runner, finer)
    if in_float32 and by_gradient(runner, list(again.violations)) & in_float32:
        return None
    return seen


def _recheck_swap(runner: Runner, real: Pass, seen: Evidence, plan: Plan, cuts: list[Tensor]) -> Evidence | None:
    """None where float64 does not reach the place at which the trace arises."""
    finer = runner.in_float64_where_possible(real)
    if finer is None:
        return None
    again = probe_swap(runner, finer, plan, cuts, settle=True, noise="rounding crosses the boundaries")
    trace = seen.measures["swap_change"]
    left = again.measures["swap_change"]
    in_float32 = _modules_in_float32(runner, finer)
    if again.outcome != "leaks" and not in_float32:
        return _as_rounding(runner, again, finer, trace, left) if again.outcome == "clean" and left else seen
    if not runner.native and not in_float32:
        return again
    worst = _worst(again if again.violations else seen)
    blamed = by_swap(runner, replace(worst, conditions=finer.conditions))
    if again.outcome == "clean" and left <= _MOST_LEFT:
        # A module in float32 may round away what is left. It must then still show where it showed before.
        is_same_path = left or (blamed and blamed >= by_swap(runner, worst))
        return _as_rounding(runner, again, finer, trace, left) if is_same_path else None
    if not blamed or not blamed <= runner.native | in_float32:
        return again if again.outcome == "leaks" else None
    # It arises in code that works in float32 whatever it is given, so float32's floor is all there is.
    floor = rounding_floor(runner, finer, range(1, 4), steps=torch.finfo().eps / torch.finfo(torch.float64).eps)
    names = ", ".join(sorted({type(module).__name__ for module in blamed}))
    inside = probe_swap(runner, finer, plan, cuts, settle=True, noise=f"a kernel of {names} rounds", least_floor=floor)
    if inside.outcome == "leaks":
        return again
    if inside.outcome != "clean" or not blamed <= runner.native:
        return None
    note = f"Its kernel cannot be made finer, and neighbours move its outputs by {left:.0e}, as rounding would."
    return replace(inside, coverage=[*inside.coverage, not_covered(f"faint leaks with no gradient in {names}", note)])


def _is_above_the_floor(runner: Runner, real: Pass, plan: Plan, cuts: list[Tensor]) -> bool:
    """Whether swap moves the outputs by far more than rounding does, in float32 where the model can run in that."""
    finer = runner.widened(real, torch.float32) if torch.float32 in runner.finer_dtypes else None
    again = probe_swap(runner, finer or real, plan, cuts, settle=True, noise="rounding may cross the boundaries")
    return again.outcome == "leaks" and again.measures["swap_change"] > _FAINT


def _worst(evidence: Evidence) -> Violation:
    return max(evidence.violations, key=lambda sighting: float(sighting.size.max()))


def _modules_in_float32(runner: Runner, finer: Pass) -> set[nn.Module]:
    return {module for module in runner.call.model.modules() if type(module) in finer.conditions.in_float32}


def _unclear(seen: Evidence, trace: float, reason: str) -> Evidence:
    message = (
        f"The {seen.probe} probe saw {trace:.0e} of a value cross a boundary. That may be rounding or a faint leak. "
        f"Only float64 can tell, and {reason}."
    )
    fix = "Check the same batch on the model's twin: pass --tiny, or use probes.tiny_twin."
    return Evidence.from_findings(seen.probe, [finding("crossing-unclear", message, fix=fix)], measures=seen.measures)


def _graph_fits(runner: Runner) -> bool:
    """A float64 graph keeps a float64 copy of each weight, and a CPU's process is killed rather than refused."""
    call = runner.call
    return not largest_on_any_rank(torch.tensor([8 * call.size > available_bytes(call.tokens.device) / 2])).any()


def _as_rounding(runner: Runner, again: Evidence, finer: Pass, trace: float, left: float) -> Evidence:
    size = f"to {left:.0e}" if left else "until it no longer reaches the outputs"
    message = (
        f"The {again.probe} probe saw {trace:.0e} of a value cross a boundary. That is rounding: "
        f"in float64 it shrinks {size}."
    )
    precision = finer_note(runner, finer.conditions)
    refusing = sorted(kind.__name__ for kind in finer.conditions.in_float32)
    if refusing:
        precision += f", with {', '.join(refusing)} in float32"
    used = stand_in(f"the {again.probe} probe's precision", precision)
    findings = [each for each in again.findings if each.code != "swap-noise"]
    told = finding("rounding-crosses", message, severity="warning" if trace > _FAINT and not runner.half else None)
    coverage = [*again.coverage, used]
    backend = runner.call.backend
    if finer.conditions.reference and has_reference(backend):
        note = (
            f"The trace of {trace:.0e} was cleared on the reference kernel, and a leak of that size would go with it."
        )
        coverage.append(not_covered(f"faint leaks made by the {backend} kernel itself", note))
    return replace(again, findings=[*findings, told], coverage=coverage)

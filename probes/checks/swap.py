"""The swap probe: change some tokens, keep every shape, and see whether the other outputs move.

It sees what has no gradient: detached paths, routing, and anything read from the ids.

It covers every pair where the budget allows, and always up to 35 examples. Otherwise it takes near pairs and about five
in six of the rest, and all of them after all if an example then differs from its run alone.

The other outputs must keep every bit. A difference is put down to noise only if a control shows it: a repeated run
differs, or routing changes the shapes of matrix products. Where routing hands a token another token's random draw,
every token gets the same draws.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..codes import finding
from ..errors import out_of_memory, quote
from ..evidence import Evidence, Violation, numbered
from ..measures import Coverage, Measures, not_covered, percent, stand_in
from ..results import Finding
from ..runtime.int8 import int8_states
from ..runtime.passes import Pass
from ..runtime.refine import finer_dtypes, finer_note, refine
from ..runtime.rng import BY_FEATURE
from ..runtime.rounding import BLIND, CLEAN, DIFFERENT, rounding_floor
from ..runtime.runner import Runner
from . import float64_recheck as recheck
from .plans import Plan
from .probe import ProbeState
from .tracing import by_swap

#: In half precision or a quantiser, one bit that flips may grow to this share of an output.
_FAINT_IF_IT_FLIPS = 0.5
_FLOOR_DRAWS = range(1, 4)
_OFFSET_DTYPES = (torch.int32, torch.int64)


def run(state: ProbeState) -> Iterator[Evidence]:
    if "gradient" in state.out_of_memory:  # Swap has to make up for it.
        state.effort = replace(state.effort, swap=state.effort.gradient, swap_cuts=None)
    if state.call.model.training and not state.call.state.grad:  # It may take another path than a call with a graph.
        state.packed = state.runner.forward()
    if state.leaks:  # Only the size of the leak is left to measure.
        yield _measure(state.runner, state.outputs, state.effort.swap, [], rule_out_noise=False)
    else:
        yield probe_swap(state.runner, state.outputs, state.effort.swap, state.cuts[: state.effort.swap_cuts])


def run_on_every_pair(state: ProbeState) -> Iterator[Evidence]:
    yield probe_swap(state.runner, state.outputs, state.effort.gradient, [])


def locate(runner: Runner, violations: Sequence[Violation]) -> set[nn.Module]:
    return by_swap(runner, worst_of(violations))


def worst_of(violations: Sequence[Violation]) -> Violation:
    return max(violations, key=lambda violation: float(violation.size.max()))


def probe_swap(runner: Runner, baseline: Pass, plan: Plan, cuts: list[Tensor]) -> Evidence:
    """Make the swaps of `plan` and `cuts`, and recheck a faint leak in float64."""
    evidence = _measure(runner, baseline, plan, cuts)
    trace = evidence.measures.get("swap_change", 1.0)
    if evidence.outcome != "leaks" or trace > _FAINT_IF_IT_FLIPS:
        return evidence
    reason = recheck.NO_FLOAT64
    try:
        settled = _in_float64(runner, baseline, evidence, plan, cuts)
        if settled is not None:
            return settled
    except Exception as error:  # A kernel may refuse float64 for other tokens only.
        reason = f"the float64 pass failed ({quote(error, 100)})"
    if trace > recheck.FAINT and _is_above_the_floor(runner, baseline, plan, cuts):
        return evidence
    return recheck.as_unclear(evidence, trace, reason)


@dataclass(frozen=True)
class _Swap:
    """One pass with other tokens."""

    tokens: Tensor
    #: How far every token's outputs moved.
    change: Tensor
    #: The same, and 0 at the tokens that may read the swapped ones.
    stray: Tensor


@dataclass(frozen=True)
class _Round:
    """Every swap once, under one set of conditions."""

    baseline: Pass
    swaps: list[_Swap]
    #: Why the comparison is not bit-exact, if it is not.
    noise: str | None = None

    @property
    def worst(self) -> _Swap:
        return max(self.swaps, key=lambda swap: float(swap.stray.max()))

    @property
    def largest(self) -> float:
        return float(self.worst.stray.max())


def _measure(
    runner: Runner,
    baseline: Pass,
    plan: Plan,
    cuts: list[Tensor],
    *,
    rule_out_noise: bool = True,
    known_noise: str | None = None,
    least_floor: float = 0.0,
) -> Evidence:
    """Make the swaps. Where the outputs are noisy, make them again with less noise, and compare with a floor."""
    layout = plan.layout
    token_sets = [*plan.sets, *(layout.real & ~prefix for prefix in cuts)]
    swaps = _swap_all(runner, baseline, token_sets, rule_out_noise=rule_out_noise)
    if known_noise:
        swaps = replace(swaps, noise=known_noise)
    elif swaps.noise:
        swaps = _with_less_noise(runner, baseline, token_sets, swaps)
    floor = 0.0
    if swaps.noise:
        floor = max(rounding_floor(runner, swaps.baseline, _FLOOR_DRAWS), least_floor)

    violations = list(_violations(runner, swaps, len(plan.sets), floor))
    moves_itself = sum(layout.per_example(swap.change * swap.tokens) for swap in swaps.swaps) > 0
    moves_itself |= ~baseline.has_entries(layout)
    is_changeable = layout.per_example(runner.swaps.changeable.long()) > 0
    dead = (is_changeable & ~moves_itself).nonzero()[:, 0].tolist()
    all_special = (~is_changeable).nonzero()[:, 0].tolist()
    measures = Measures(swap_pairs=plan.pairs([*dead, *all_special]), swap_change=swaps.largest)
    if violations:
        return Evidence.from_findings("swap", [_finding(violations[0])], measures=measures, violations=violations)

    findings = list[Finding]()
    coverage = list[Coverage]()
    if dead or len(all_special) == layout.count:
        message = (
            f"Swapping the tokens of {numbered(dead or all_special)} does not change their own outputs, so it could "
            "not show a leak either."
        )
        findings.append(finding("dead-swap", message))
    elif all_special:
        message = f"There are only special tokens in {numbered(all_special)}, and those are never swapped for others."
        findings.append(finding("swap-skipped", message))
        coverage.append(not_covered(f"leaks with no gradient from {numbered(all_special)}", message))
    if swaps.noise:
        measures["swap_floor"] = floor
        findings += _noise_findings(swaps, floor)
    conditions = swaps.baseline.conditions
    if conditions.reference and not known_noise:
        coverage.append(stand_in("the kernels used while swapping tokens", finer_note(runner, conditions)))
    if conditions.rng_level != baseline.conditions.rng_level:
        used = "the same random draws for every token, since the same seed did not give the same draws"
        coverage.append(stand_in("random draws while swapping tokens", used))
    return Evidence.from_findings("swap", findings, measures=measures, coverage=coverage)


def _swap_all(runner: Runner, baseline: Pass, token_sets: list[Tensor], *, rule_out_noise: bool) -> _Round:
    conditions = baseline.conditions
    swaps = []
    is_rerun = False
    for tokens in token_sets:
        forbidden = ~runner.call.layout.readers_of(tokens, causal=bool(runner.call.causal))
        swapped = runner.forward(runner.swaps.batch(tokens), conditions=conditions)
        change = runner.output_diff(swapped, baseline)
        if not is_rerun and change[forbidden].any():
            # The first pass kept a graph, and kernels may differ for that reason alone.
            baseline = runner.baseline(conditions)
            is_rerun = True
            change = runner.output_diff(swapped, baseline)
        if not change.isfinite().all():
            raise FloatingPointError("with other tokens, the outputs hold NaN or infinity")
        swaps.append(_Swap(tokens, change, change * forbidden))
    swap_round = _Round(baseline, swaps)
    if not rule_out_noise or not swap_round.largest:
        return swap_round
    return replace(swap_round, noise=_noise(runner, baseline, swap_round.worst.tokens))


def _with_less_noise(runner: Runner, baseline: Pass, token_sets: list[Tensor], swaps: _Round) -> _Round:
    for quieter in _quieter_baselines(runner, baseline):
        try:
            swaps = _swap_all(runner, quieter, token_sets, rule_out_noise=True)
        except Exception as error:  # The last round stands, and is judged against its floor.
            if out_of_memory(error):
                raise
        if not swaps.noise:
            break
    return swaps


def _quieter_baselines(runner: Runner, baseline: Pass) -> Iterator[Pass]:
    """Yield baselines with less noise, each on top of the last."""
    if runner.noise.drawn and baseline.conditions.rng_level is None:  # Routing hands a token another token's dropout.
        with suppress(Exception):  # The model may not run with its draws frozen.
            baseline = runner.forward(conditions=replace(baseline.conditions, rng_level=BY_FEATURE))
            yield baseline
    finest_first = sorted(finer_dtypes(runner), key=lambda dtype: -dtype.itemsize)  # float32 could hide a faint leak.
    for finer in refine(runner, baseline, finest_first):
        hides_outliers = finer.conditions.reference and int8_states(runner.call.model)
        if not hides_outliers:
            yield finer
            return


def _violations(runner: Runner, swaps: _Round, whole_examples: int, floor: float) -> Iterator[Violation]:
    """Yield the swaps that moved other tokens. The first `whole_examples` change examples; the rest, their ends."""
    layout = runner.call.layout
    conditions = swaps.baseline.conditions
    strays = [(swap.tokens, swap.stray * (swap.stray > DIFFERENT * floor)) for swap in swaps.swaps]
    crossed = [(tokens, stray) for tokens, stray in strays[:whole_examples] if stray.any()]
    for tokens, stray in crossed:
        yield Violation("crossed", tokens, stray, conditions, floor)
    at_cuts = [(tokens, stray) for tokens, stray in strays[whole_examples:] if stray.any()]
    if crossed or not at_cuts:
        return
    # Every example's end was swapped at once, so ask whether the one that moved did so by its own.
    tokens, stray = at_cuts[0]
    example = layout.of([layout.example_at(stray.argmax())])
    swapped = runner.forward(runner.swaps.batch(tokens & example), conditions=conditions)
    before_the_cut = example & ~layout.readers_of(tokens & example, causal=True)
    by_itself = runner.output_diff(swapped, swaps.baseline) * before_the_cut
    if by_itself.max() > DIFFERENT * floor:
        yield Violation("future", tokens & example, by_itself, conditions, floor)
    else:
        yield Violation("crossed", tokens & ~example, stray * example, conditions, floor)


def _finding(violation: Violation) -> Finding:
    if violation.fault == "crossed":
        return finding("crosses-boundary", "An example's outputs depend on another example's tokens. They should not.")
    return finding(
        "sees-future", "Tokens can see later tokens, by a path with no gradient. In a causal model they should not."
    )


def _noise_findings(swaps: _Round, floor: float) -> Iterator[Finding]:
    message = (
        f"Swapping an example's tokens moved another's outputs by {percent(swaps.largest)}, because {swaps.noise}. "
        f"Rounding alone moves them by {percent(floor)}, so a leak with no gradient could hide under that."
    )
    yield finding("swap-noise", message)
    if swaps.largest > CLEAN * floor or floor > BLIND:
        yield finding(
            "swap-unclear", "Outputs vary too much between runs for swapping tokens to tell a leak from noise."
        )


def _noise(runner: Runner, baseline: Pass, tokens: Tensor) -> str | None:
    """Return why equal inputs may give unequal outputs on this model, if they may."""
    conditions = baseline.conditions
    for _ in range(2):
        if runner.output_diff(runner.forward(conditions=conditions), baseline).nan_to_num(0).any():
            return "a repeated run differs"
    before = MatrixShapes()
    after = MatrixShapes()
    with runner.watchable():  # Only the shapes are read.
        runner.raw_pass(conditions=conditions, watchers=[before])
        runner.raw_pass(runner.swaps.batch(tokens), conditions=conditions, watchers=[after])
    return "routing changes the shapes of matrix products" if before.shapes != after.shapes else None


class MatrixShapes(TorchDispatchMode):
    """Records the shape of every matrix product, and the group sizes of grouped ones."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[list[Sequence[int]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Other outlier columns in an int8 product change its result by far more than rounding.
        is_int8 = "int8" in func.__name__
        if not is_int8 and any(word in func.__name__ for word in ("mm", "matmul", "linear", "addmv")):
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            self.shapes.append([_shape_or_offsets(tensor) for tensor in tensors])
        return func(*args, **kwargs)


def _shape_or_offsets(tensor: Tensor) -> Sequence[int]:
    return tensor.tolist() if tensor.ndim == 1 and tensor.dtype in _OFFSET_DTYPES else tensor.shape


def _in_float64(runner: Runner, real: Pass, leak: Evidence, plan: Plan, cuts: list[Tensor]) -> Evidence | None:
    """Return a leak if it stands in float64, or else clean evidence. None if float64 does not reach where it arises."""
    finer = recheck.in_float64(runner, real)
    if finer is None:
        return None
    evidence = _measure(runner, finer, plan, cuts, known_noise="rounding crosses the boundaries")
    trace = leak.measures["swap_change"]
    left = evidence.measures["swap_change"]
    in_float32 = recheck.modules_in_float32(runner, finer)
    if evidence.outcome != "leaks" and not in_float32:
        is_rounding = evidence.outcome == "clean" and left
        return recheck.as_rounding(runner, evidence, finer, trace, left) if is_rounding else leak
    if not runner.native and not in_float32:
        return evidence
    worst = worst_of(evidence.violations or leak.violations)
    blamed = by_swap(runner, replace(worst, conditions=finer.conditions))
    if evidence.outcome == "clean" and left <= recheck.MOST_LEFT:
        # A module in float32 may round away what is left. It must then still show where it showed before.
        is_same_path = left or (blamed and blamed >= by_swap(runner, worst))
        return recheck.as_rounding(runner, evidence, finer, trace, left) if is_same_path else None
    if not blamed or not blamed <= runner.native | in_float32:
        return evidence if evidence.outcome == "leaks" else None

    # It arises in code that works in float32 whatever it is given, so float32's floor is all there is.
    steps = torch.finfo().eps / torch.finfo(torch.float64).eps
    floor = rounding_floor(runner, finer, _FLOOR_DRAWS, steps=steps)
    names = ", ".join(sorted({type(module).__name__ for module in blamed}))
    coarser = _measure(runner, finer, plan, cuts, known_noise=f"a kernel of {names} rounds", least_floor=floor)
    if coarser.outcome == "leaks":
        return evidence
    if coarser.outcome != "clean" or not blamed <= runner.native:
        return None
    note = (
        f"Its kernel cannot run in a more precise dtype, and neighbours move its outputs by {percent(left)}, as "
        "rounding would."
    )
    gap = not_covered(f"faint leaks with no gradient in {names}", note)
    return replace(coarser, coverage=[*coarser.coverage, gap])


def _is_above_the_floor(runner: Runner, real: Pass, plan: Plan, cuts: list[Tensor]) -> bool:
    """Return whether swap moves the outputs by far more than rounding does, in float32 if the model runs in that."""
    dtypes = [dtype for dtype in finer_dtypes(runner) if dtype == torch.float32]
    baseline = next(refine(runner, real, dtypes), real)
    evidence = _measure(runner, baseline, plan, cuts, known_noise="rounding may cross the boundaries")
    return evidence.outcome == "leaks" and evidence.measures["swap_change"] > recheck.FAINT

"""The gradient probe: send a random cotangent back from some tokens, and see where it lands.

Outside the examples that sent it, and past a causal cut, the gradient is exactly 0 or there is a path.
"""

from collections.abc import Iterator

from torch import Tensor

from ..codes import finding
from ..evidence import Evidence, Violation, numbered, percent
from ..measures import Measures
from ..results import Finding
from ..runtime.passes import Pass
from ..runtime.runner import Runner
from .plans import Plan

#: Once examples are known to read each other, this many cuts are enough to tell whether they also see ahead.
_CUTS_BESIDE_A_LEAK = 2


def probe_gradient(
    runner: Runner, graph: Pass, plan: Plan, cuts: list[Tensor], *, stop_early: bool, rounding: float = 0.0
) -> Evidence:
    """With `stop_early`, the first sign of a leak ends the work.

    What arrives elsewhere counts as 0 up to `rounding`, as a share of what the senders typically get themselves.
    """
    layout = plan.layout
    violations = list[Violation]()
    alive = ~graph.has_entries(layout)
    across = 0.0

    stray = [0.0]

    def pull(tokens: Tensor) -> Tensor:
        size = runner.input_grad_norms(graph, tokens)
        if not size.isfinite().all():
            violations.append(Violation("non-finite", tokens, size, graph.conditions))
        size = size.nan_to_num(0, 0)
        own = size[tokens & (size > 0)]
        typical = float(own.median()) if len(own) else 1e-300
        stray.append(float((size * ~tokens).max()) / typical)
        return size * (tokens | (size > rounding * typical))

    for tokens in plan.sets:
        size = pull(tokens)
        alive |= layout.per_example(size * tokens) > 0
        across += float(size[layout.real & ~tokens].sum())
        if size[layout.real & ~tokens].any():
            violations.append(Violation("crossed", tokens, size * (layout.real & ~tokens), graph.conditions))
            if stop_early:
                measures = Measures(gradient_stray=min(max(stray), 1e30))
                return Evidence.from_findings(
                    "gradient", _faults(violations, 0), measures=measures, violations=violations
                )
        if size[~layout.real].any():
            violations.append(Violation("padding", tokens, size * ~layout.real, graph.conditions))

    share = 0.0
    cuts_made = []
    for prefix in cuts[:_CUTS_BESIDE_A_LEAK] if across else cuts:
        cuts_made.append(layout.per_example(prefix.long()).tolist())
        hit = layout.real & ~prefix
        if not across:
            hit = (size := pull(prefix) * hit) > 0
        if not hit.any():
            continue
        # Another example that reaches a late token is not the future, so ask one example by itself.
        own = layout.of([int(layout.owner[hit][-1])])
        alone = pull(prefix & own)
        ahead = alone * (own & ~prefix)
        if ahead.any():
            violations.append(Violation("future", prefix & own, ahead, graph.conditions))
            share = float(ahead.sum() / alone.sum())
            break
        if not across:
            violations.append(Violation("crossed", prefix & ~own, size * own, graph.conditions))
            across = float(size[own].sum())

    dead = (~alive).nonzero()[:, 0].tolist()
    findings = list(_faults(violations, share))
    measures = Measures(gradient_pairs=plan.pairs(dead), future_cuts=cuts_made, gradient_stray=min(max(stray), 1e30))
    if dead and not findings:
        hint = " If it is the wrong one, give probes.check embedding=." if len(dead) == layout.count else ""
        message = f"No gradient reaches the embedding of {numbered(dead)} from its own outputs.{hint}"
        findings.append(finding("dead-gradient", message))
    if not across and not dead and not any(seen.fault == "non-finite" for seen in violations):
        measures["gradient_share"] = across
    return Evidence.from_findings("gradient", findings, measures=measures, violations=violations)


def _faults(violations: list[Violation], future_share: float) -> Iterator[Finding]:
    faults = {seen.fault for seen in violations}
    if "crossed" in faults:
        yield finding("crosses-boundary", "Some example's outputs depend on another's tokens.")
    if "future" in faults:
        size = f"{percent(future_share)} of the gradient lands past the cut"
        yield finding("sees-future", f"Tokens of a causal model depend on later tokens: {size}.")
    if "padding" in faults and not faults & {"crossed", "future"}:
        yield finding("reads-padding", "Some example's outputs depend on padding tokens.")
    if "non-finite" in faults:
        yield finding("non-finite", "The gradients hold NaN or infinity. Training on this batch would too.")

"""The gradient probe: send a random cotangent back from some tokens, and see where it lands.

Outside the context of the tokens that sent it, the gradient is exactly 0, or there is a path.

As a control, every example must get a gradient from its own outputs. In float16 the cotangent starts at 2^13, and backs
off on overflow.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from ..codes import finding
from ..errors import quote
from ..evidence import Evidence, Fault, Violation, numbered
from ..measures import Measures, percent
from ..results import Finding
from ..runtime.passes import Pass
from ..runtime.rounding import CLEAN
from ..runtime.runner import Runner
from . import float64_recheck as recheck
from .attention_calls import FutureCells
from .cuts import cuts_for
from .plans import Plan
from .probe import ProbeState
from .tracing import by_gradient

#: Once examples are known to read each other, this many cuts are enough to tell whether they also see ahead.
_CUTS_BESIDE_A_LEAK = 2
#: In a large job, modules are traced in this many of the passes that leaked.
_TRACED_IN_A_LARGE_JOB = 3
#: A record holds no infinity.
_LARGEST_STRAY = 1e30


def run(state: ProbeState) -> Iterator[Evidence]:
    if not state.graph_fits:
        raise MemoryError
    runner = state.runner
    with_graph = state.with_graph
    state.with_graph = None
    if with_graph is None:  # A retry on fewer examples.
        state.cuts = cuts_for(runner, state.effort, FutureCells(state.layout))
        with_graph = runner.forward(graph=True)
    yield probe_gradient(runner, with_graph, state.effort.gradient, state.cuts, stop_early=state.stop_early)


def locate(runner: Runner, violations: Sequence[Violation]) -> set[nn.Module]:
    if violations[0].fault not in ("crossed", "future"):
        return by_gradient(runner, violations[:1])
    return by_gradient(runner, violations[-_TRACED_IN_A_LARGE_JOB:] if runner.call.is_large else violations)


def probe_gradient(runner: Runner, with_graph: Pass, plan: Plan, cuts: list[Tensor], *, stop_early: bool) -> Evidence:
    """Make the backward passes of `plan` and `cuts`, and recheck a faint leak in float64. This frees the graph."""
    assert with_graph.graph is not None
    try:
        evidence = _BackwardPasses(runner, with_graph).evidence(plan, cuts, stop_early=stop_early)
    finally:
        with_graph.graph.spend()  # It is most of the memory.
    trace = evidence.measures.get("gradient_stray", 1.0)
    if evidence.outcome != "leaks" or trace > max(recheck.FAINT, CLEAN * runner.epsilon()):
        return evidence
    if not recheck.float64_graph_fits(runner):
        return recheck.as_unclear(evidence, trace, "float64 copies of the weights do not fit in memory")
    try:
        settled = _in_float64(runner, with_graph, evidence, plan, cuts)
    except Exception as error:  # A kernel may refuse float64 in its backward pass.
        return recheck.as_unclear(evidence, trace, f"the float64 pass failed ({quote(error, 100)})")
    return settled or recheck.as_unclear(evidence, trace, recheck.NO_FLOAT64)


def _in_float64(runner: Runner, real: Pass, leak: Evidence, plan: Plan, cuts: list[Tensor]) -> Evidence | None:
    """Return `leak` if it stands in float64, or else clean evidence. None if float64 does not reach where it arises."""
    finer = recheck.in_float64(runner, real, graph=True)
    if finer is None:
        return None
    trace = leak.measures["gradient_stray"]
    rounding = min(trace / recheck.SHRINKS_BY, recheck.MOST_LEFT)
    evidence = _BackwardPasses(runner, finer, rounding).evidence(plan, cuts, stop_early=True)
    left = evidence.measures.get("gradient_stray", 0.0)
    if evidence.outcome == "clean":
        # A trace that is gone altogether came of another path, which float64 does not take.
        return recheck.as_rounding(runner, evidence, finer, trace, left) if left else leak
    if evidence.outcome != "leaks":
        return None
    in_float32 = recheck.modules_in_float32(runner, finer)
    if in_float32 and by_gradient(runner, evidence.violations) & in_float32:
        return None
    return leak


class _BackwardPasses:
    """The backward passes over one graph, and the violations that they have shown.

    A gradient outside the senders' context counts as 0 up to `rounding`, as a share of what a sender typically gets.
    """

    def __init__(self, runner: Runner, with_graph: Pass, rounding: float = 0.0) -> None:
        self.runner = runner
        self.layout = runner.call.layout
        self.with_graph = with_graph
        self.rounding = rounding
        self.violations: list[Violation] = []
        #: The largest gradient outside the senders' context, as a share of what a sender typically gets.
        self.stray = 0.0
        #: The share of an example's gradient that lands past its cut.
        self.future_share = 0.0

    def evidence(self, plan: Plan, cuts: list[Tensor], *, stop_early: bool) -> Evidence:
        layout = self.layout
        has_own_gradient = ~self.with_graph.has_entries(layout)
        for senders in plan.sets:
            norms = self._send_from(senders)
            has_own_gradient |= layout.per_example(norms * senders) > 0
            self._note("crossed", senders, norms * self._forbidden(senders))
            if stop_early and self._saw("crossed"):
                return self._with(list(self._findings()), Measures(gradient_stray=self.stray))
            self._note("padding", senders, norms * ~layout.real)

        if self._saw("crossed"):
            cuts = cuts[:_CUTS_BESIDE_A_LEAK]
        cuts_made = []
        for prefix in cuts:
            cuts_made.append(layout.per_example(prefix.long()).tolist())
            self._test_cut(prefix)
            if self._saw("future"):
                break

        dead = (~has_own_gradient).nonzero()[:, 0].tolist()
        findings = list(self._findings())
        measures = Measures(gradient_pairs=plan.pairs(dead), future_cuts=cuts_made, gradient_stray=self.stray)
        if dead and not findings:
            hint = (
                (" If the wrong module was taken for the embedding, give probes.check embedding=.")
                if len(dead) == layout.count
                else ""
            )
            message = (
                f"The outputs of {numbered(dead)} send no gradient to their own input embeddings, so gradients cannot "
                f"show a leak.{hint}"
            )
            findings.append(finding("dead-gradient", message))
        if not dead and not self._saw("crossed") and not self._saw("non-finite"):
            measures["gradient_share"] = 0.0
        return self._with(findings, measures)

    def _test_cut(self, prefix: Tensor) -> None:
        """Look for a gradient past the cut of any example."""
        layout = self.layout
        examples_cross = self._saw("crossed")
        norms = self._forbidden(prefix).double()
        if not examples_cross:
            norms *= self._send_from(prefix)
        if not norms.any():
            return
        # Another example that reaches a late token is not the future, so ask one example by itself.
        example = layout.of([layout.example_at(norms.flatten().nonzero()[-1])])
        by_itself = self._send_from(prefix & example)
        past_the_cut = by_itself * (example & self._forbidden(prefix & example))
        if past_the_cut.any():
            self._note("future", prefix & example, past_the_cut)
            self.future_share = float(past_the_cut.sum() / by_itself.sum())
        elif not examples_cross:
            self._note("crossed", prefix & ~example, norms * example)

    def _send_from(self, senders: Tensor) -> Tensor:
        """Return the size of the gradient at each token, when the outputs at `senders` send a cotangent."""
        norms = self.runner.input_grad_norms(self.with_graph, senders)
        if not norms.isfinite().all():
            self.violations.append(Violation("non-finite", senders, norms, self.with_graph.conditions))
        norms = norms.nan_to_num(0, 0)
        own = norms[senders & (norms > 0)]
        typical = float(own.median()) if len(own) else 1e-300
        context = self.layout.context_of(senders, causal=bool(self.runner.call.causal))
        stray = float((norms * ~context).max()) / typical
        self.stray = min(max(self.stray, stray), _LARGEST_STRAY)
        return norms * (context | (norms > self.rounding * typical))

    def _forbidden(self, senders: Tensor) -> Tensor:
        return self.layout.real & ~self.layout.context_of(senders, causal=bool(self.runner.call.causal))

    def _note(self, fault: Fault, senders: Tensor, norms: Tensor) -> None:
        if norms.any():
            self.violations.append(Violation(fault, senders, norms, self.with_graph.conditions))

    def _saw(self, fault: Fault) -> bool:
        return any(violation.fault == fault for violation in self.violations)

    def _with(self, findings: list[Finding], measures: Measures) -> Evidence:
        return Evidence.from_findings("gradient", findings, measures=measures, violations=self.violations)

    def _findings(self) -> Iterator[Finding]:
        if self._saw("crossed"):
            yield finding(
                "crosses-boundary", "An example's outputs depend on another example's tokens. They should not."
            )
        if self._saw("future"):
            size = f"{percent(self.future_share)} of the earlier tokens' input gradient is on them"
            yield finding("sees-future", f"Tokens can see later tokens: {size}. In a causal model it should be 0.")
        if self._saw("padding") and not self._saw("crossed") and not self._saw("future"):
            yield finding("reads-padding", "An example's outputs depend on padding tokens. They should not.")
        if self._saw("non-finite"):
            yield finding("non-finite", "The gradients hold NaN or infinity. Training on this batch would too.")

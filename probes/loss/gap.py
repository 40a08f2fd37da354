"""The gap between packed and unpacked training: in the loss, and in the parameters' gradients, with nothing cut.

A large job measures it on a sixteenth of its examples. There a fused head that the loss probe has cleared is left out
of the other probes, for all but three neighbours.
"""

from dataclasses import dataclass
from statistics import median

from ..codes import finding
from ..errors import out_of_memory, quote
from ..measures import WEIGHT_GRADIENTS, Coverage, not_covered, percent
from ..results import Finding, Verdict
from ..runtime.param_grads import distances, whole_norm
from ..runtime.rounding import CLEAN, COARSEST, DIFFERENT, too_coarse
from .compare import compare
from .example_weights import WeightRatios
from .probe import probe_loss
from .reference import LossReference, StepGroups, UnpackedRuns
from .rerun import LossRunner
from .result import LossResult
from .thresholds import BACKWARD_FAULT, SAME_FACTOR
from .token_grads import LossRun

#: Where passes are costly, the comparison takes the first examples, up to this share of the batch.
_SHARE_WHEN_COSTLY = 1 / 16
#: What can explain a gap, by the verdict on the model calls and by the code of a finding on the loss.
_CAUSES_BY_VERDICT = {"leaks": "the leak", "differs": "outputs that differ from each example alone"}
_CAUSES_BY_CODE = {
    "loss-crosses-boundary": "labels across boundaries",
    "loss-wrong-offsets": "sums at the wrong offsets",
    "loss-trains-other-tokens": "other tokens being trained",
    "loss-on-padding": "labels on padding",
    "loss-weights": "the different weighting of examples",
    "loss-couples-examples": "a term that is taken over several examples",
}


@dataclass(frozen=True)
class LossGap:
    """How far a packed step is from the same step unpacked."""

    packed_loss: float
    unpacked_loss: float
    #: As a share of the packed gradients, or else of the loss; and how far rounding alone moves that.
    size: float
    floor: float
    #: The parameter whose gradient is furthest off. None where the loss is not trained on.
    parameter: str | None
    #: How many examples were compared, if not all.
    examples: int | None
    #: Whether the unpacked side was added up from steps of one group.
    is_pieced: bool

    @property
    def resolution(self) -> float:
        """The largest gap that passes for rounding."""
        return CLEAN * self.floor

    @property
    def is_rounding(self) -> bool:
        return self.size <= self.resolution

    @property
    def is_real(self) -> bool:
        return self.size > DIFFERENT * self.floor


def add_gap(result: LossResult, calls_verdict: Verdict) -> None:
    """Measure the gap, and add it to `result` with what explains it. `calls_verdict` is that on the model calls."""
    unpacked = result.unpacked
    reference = result.shown_reference
    if unpacked is None or reference is None or calls_verdict in ("unsupported", "inconclusive"):
        return
    try:
        gap = _measure_gap(unpacked, reference, has_uneven_weights="loss-weights" in result.codes)
    except Exception as error:  # The model's backward pass may raise anything. The loss ran with its graph cut.
        message = f"The parameter gradients could not be compared with unpacked. {quote(error)}"
        result.findings.append(finding("loss-gap" if out_of_memory(error) else "loss-not-probed", message))
        result.coverage.append(not_covered(WEIGHT_GRADIENTS, message))
        return
    if gap is None:
        return

    has_fault = result.has_error or calls_verdict != "isolated"
    if gap.is_rounding and has_fault:
        return  # An example has that fault by itself too, or only its weight shows it.
    if not gap.is_rounding and not has_fault:
        _check_detached_heads(result, unpacked.runner)
    result.measures.update({"packed_loss": gap.packed_loss, "unpacked_loss": gap.unpacked_loss})
    if gap.parameter:
        result.measures.update({"gradient_gap": gap.size, "gradient_floor": gap.floor})
    result.findings.append(_gap_finding(gap, result, calls_verdict))
    result.coverage += _gap_coverage(gap, result)


def _measure_gap(unpacked: UnpackedRuns, reference: LossReference, *, has_uneven_weights: bool) -> LossGap | None:
    """Run the step uncut, packed and unpacked. None where no factors line the two sides up."""
    runner = unpacked.runner
    objective = runner.objective
    is_costly = objective.calls[0].is_large or (objective.is_costly and reference.kind == "padded in parts")
    groups = reference.groups
    batches = objective.batches
    if is_costly:
        count = max(2, round(len(groups[0]) * _SHARE_WHEN_COSTLY))
        groups = [groups[0][:count]]
        numbers = sorted(unit for group in groups[0] for unit in group)
        batches = [objective.collate([objective.units[0][unit] for unit in numbers])]
    packed = runner.run_uncut(batches)

    other: LossRun | None
    is_pieced = False
    if reference.kind == "stock":
        other = _rescaled_for_accumulation(runner.run_uncut(batches, step=objective.stock), packed, len(batches))
    elif _can_pad(runner, reference, is_costly=is_costly):
        padded = [unpacked.stack(pool) for pool in unpacked.pools(groups)]
        other = _rescaled_for_accumulation(runner.run_uncut(padded), packed, len(batches))
    elif objective.on_rollouts:
        other = runner.run_uncut(unpacked.collate(groups))
        is_pieced = True  # Rounding may clip a token on one side only, so a gap is no proof of a fault.
    elif objective.trains:
        excess = _excess_weights(reference) if has_uneven_weights else {}
        other = _sum_of_own_steps(unpacked, groups, packed, excess)
        is_pieced = True
    else:
        return None  # A loss that is pieced together from single examples may lack what they share.
    if other is None:
        return None

    size, parameter = _distance(packed, other)
    floor, _ = _distance(packed, runner.run_uncut(batches, perturb=True))
    examples = len(packed.forwards[0].alignments) if is_costly else None
    return LossGap(packed.loss, other.loss, size, max(floor, runner.least_floor), parameter, examples, is_pieced)


def _can_pad(runner: LossRunner, reference: LossReference, *, is_costly: bool) -> bool:
    """Return whether a padded batch can be the unpacked side of the gap."""
    if runner.packed.has_bypass_term:
        return False
    aux_inputs = runner.objective.calls[0].layout.aux_inputs.values()
    if any(aux_input.medium == "input" for aux_input in aux_inputs):  # Nothing says how the model would pad it.
        return False
    if reference.kind == "padded in parts":
        return is_costly  # The few examples that are then compared fit in one batch.
    return reference.kind == "padded"


def _excess_weights(reference: LossReference) -> WeightRatios:
    """Return how many times more than the typical example each one weighs in the pack."""
    ratios = {key: ratio for key, ratio in reference.comparison.ratios.items() if ratio > 0}
    return {key: ratio / median(ratios.values()) for key, ratio in ratios.items()}


def _sum_of_own_steps(
    unpacked: UnpackedRuns, groups: StepGroups, packed: LossRun, excess: WeightRatios
) -> LossRun | None:
    """Add up each group's own step, weighted as in the pack but for the `excess` that the pack is known to give it."""
    total = LossRun()
    copies_in_pack = packed.count_examples()
    for batch in unpacked.collate(groups):
        run = unpacked.runner.run_uncut([batch])
        copies_here = run.count_examples()
        ratios = []
        for key, ratio in compare(packed, run).ratios.items():
            # An example that occurs twice has both of its gradients in the pack's.
            ratios.append(ratio * copies_here[key] / copies_in_pack[key] / excess.get(key, 1))
        if not ratios:
            if run.roles_with_grad:
                return None
            continue
        factor = median(ratios)
        if max(ratios) - min(ratios) > SAME_FACTOR * abs(factor):
            return None
        total.loss += factor * run.loss
        for name, grad in run.param_grads.items():
            total.param_grads[name] = total.param_grads.get(name, 0) + factor * grad
    return total


def _rescaled_for_accumulation(unpacked: LossRun, packed: LossRun, batches: int) -> LossRun:
    """Undo a factor of the number of batches. A trainer that does not divide by it has a larger loss with more."""
    ratio = median(compare(packed, unpacked).ratios.values() or [1.0])
    factor = 1.0
    if abs(ratio / batches - 1) < SAME_FACTOR:
        factor = batches
    elif abs(ratio * batches - 1) < SAME_FACTOR:
        factor = 1 / batches
    param_grads = {name: grad * factor for name, grad in unpacked.param_grads.items()}
    return LossRun(unpacked.loss * factor, param_grads=param_grads)


def _distance(packed: LossRun, other: LossRun) -> tuple[float, str | None]:
    """Return the relative distance of the parameter gradients and the worst parameter; with none, that of the loss."""
    norm = whole_norm(packed.param_grads)
    if not norm:
        return abs(packed.loss - other.loss) / max(abs(packed.loss), 1.0), None
    differences = {name: grad - other.param_grads.get(name, 0) for name, grad in packed.param_grads.items()}
    shares = distances(packed.param_grads, other.param_grads)
    return whole_norm(differences) / norm, max(shares, key=shares.__getitem__)


def _check_detached_heads(result: LossResult, runner: LossRunner) -> None:
    """Probe again past `detach`. Such a head sends the hidden state nothing, so only the gap gives it away."""
    again = probe_loss(runner.objective, runner.seed, quick=False, past_detach=True)
    if again.has_error and again.run is not None:
        result.findings = again.findings
        result.marked = again.marked
        result.run = again.run
        result.reference = again.reference


def _gap_finding(gap: LossGap, result: LossResult, calls_verdict: Verdict) -> Finding:
    """Return the finding that states the gap, and what it comes from."""
    assert result.run is not None and result.unpacked is not None
    losses = f"The loss is {gap.packed_loss:.4f} packed and {gap.unpacked_loss:.4f} unpacked"
    if gap.examples:
        losses += f" on the first {gap.examples} examples"
    compared = "Gradients" if gap.parameter else "Losses"
    against = "unpacked training" if gap.parameter else "those of the examples unpacked"
    size = f"({percent(gap.size)} apart; rounding explains up to {percent(gap.resolution)})"
    if gap.is_rounding and gap.resolution > COARSEST:
        return finding(
            "loss-gap", f"Rounding is too large to compare {compared.lower()} with {against} {size}. {losses}."
        )
    if gap.is_rounding:
        return finding("loss-gap", f"{compared} match {against} {size}. {losses}.")

    message = f"{compared} differ from {against} {size}. {losses}"
    causes = [cause for verdict, cause in _CAUSES_BY_VERDICT.items() if verdict == calls_verdict]
    causes += [cause for code, cause in _CAUSES_BY_CODE.items() if code in result.codes]
    largest = f" It is largest at {gap.parameter}." if gap.parameter and result.run.has_bypass_term else ""
    if causes:
        return finding("loss-gap", f"{message}. The difference comes from {' and '.join(causes)}.{largest}")
    if result.run.has_bypass_term:
        why = "One term does not pass through the last hidden state, and its weight beside the others is not judged."
        return finding("loss-gap", f"{message}. {why}{largest}")
    if not gap.is_real:
        return finding("loss-gap", f"{message}. The difference is too small to be sure of a fault.")
    if _blames_backward(gap, result.shown_reference):
        culprit = "the backward pass"
        if len(result.unpacked.objective.batches) > 1:
            culprit += ", or the model's call on a later batch,"
        why = f"The outputs and the loss agree, so {culprit} differs when packed, most at {gap.parameter}."
        return finding("gradients-differ", f"{message}. {why}")
    where = f", which is largest at {gap.parameter}" if gap.parameter else ""
    return finding("loss-gap", f"{message}. Nothing that was found explains the difference{where}.", severity="warning")


def _blames_backward(gap: LossGap, reference: LossReference | None) -> bool:
    """Return whether an unexplained gap is an error. It must be large, and against the same loss in one padded step."""
    if reference is None or reference.kind == "stock" or gap.is_pieced:
        return False
    return bool(gap.parameter) and gap.size > BACKWARD_FAULT


def _gap_coverage(gap: LossGap, result: LossResult) -> list[Coverage]:
    """Return what a comparison with no clear outcome leaves uncovered."""
    assert result.run is not None
    if gap.is_real:
        return []
    if gap.resolution > COARSEST:
        part = WEIGHT_GRADIENTS if gap.parameter else "the loss's value against unpacked"
        return [too_coarse(part, gap.resolution)]
    is_explained = bool(_CAUSES_BY_CODE.keys() & result.codes) or result.run.has_bypass_term
    if gap.parameter and not gap.is_rounding and not is_explained:
        note = f"They are {percent(gap.size)} apart: too much for rounding, but too little to be sure of a fault."
        return [not_covered(WEIGHT_GRADIENTS, note)]
    return []

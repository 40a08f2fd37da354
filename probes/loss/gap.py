"""The loss and the parameters' gradients, packed and unpacked, with nothing cut or pinned."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

from ..codes import finding
from ..errors import out_of_memory, quote
from ..measures import WEIGHT_GRADIENTS, Coverage, not_covered
from ..results import Finding, Verdict
from ..runtime.param_grads import distances, whole_norm
from ..runtime.rounding import CLEAN, COARSEST, DIFFERENT, too_coarse
from .comparing import compare
from .probe import probe_loss
from .result import LossResult
from .running import LossRunner
from .token_grads import Key, LossRun
from .unpacked import ExampleGroups, Reference, Unpacked

#: Where passes are costly, the comparison takes the first examples, up to this share of the batch.
_SHARE = 1 / 16
#: Past this spread, the examples of a group weigh otherwise alone, and no one factor makes up for it.
_ONE_FACTOR = 0.05


@dataclass(frozen=True)
class Gap:
    packed_loss: float
    unpacked_loss: float
    #: As a share of the packed gradients, or else of the loss; and how far rounding alone moves that.
    size: float
    floor: float
    #: The parameter whose gradient is furthest off. None where the loss is not trained on.
    parameter: str | None
    #: How many examples were compared, if not all.
    examples: int | None
    #: Whether the unpacked side was put together from steps of one example.
    pieced: bool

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


def measure_gap(unpacked: Unpacked, reference: Reference, *, whole: bool, uneven: bool) -> Gap | None:
    """`uneven` says that the pack weights its examples otherwise. None where no factors line the two sides up."""
    runner = unpacked.runner
    groups = reference.groups
    batches = unpacked.objective.batches
    if not whole:
        groups = [groups[0][: max(2, round(len(groups[0]) * _SHARE))]]
        members = sorted(number for group in groups[0] for number in group)
        batches = [unpacked.objective.collate([unpacked.objective.units[0][number] for number in members])]
    packed = runner.deep(batches)
    padded = reference.kind.startswith("padded") and not runner.packed.goes_below
    # Nothing says how the model would have a stated input padded.
    padded &= all(side.medium != "input" for side in unpacked.objective.calls[0].layout.aux_inputs.values())
    other: LossRun | None
    if reference.kind == "stock":
        stock = runner.deep(batches, step=unpacked.objective.stock)
        other = _over_as_many_batches(stock, packed, len(batches))
        padded = True
    elif padded and (reference.kind == "padded" or not whole):
        pools = list(map(unpacked.padded, unpacked.pools(groups)))
        other = _over_as_many_batches(runner.deep(pools), packed, len(batches))
    elif not unpacked.objective.trains:
        return None  # A loss that is pieced together from single examples may lack what they share.
    else:
        ratios = {key: ratio for key, ratio in reference.comparison.ratios.items() if uneven and ratio > 0}
        excess = {key: ratio / median(ratios.values()) for key, ratio in ratios.items()}
        other = _one_at_a_time(unpacked, groups, packed, excess)
        padded = False
    if other is None:
        return None
    size, parameter = _distance(packed, other)
    floor = max(_distance(packed, runner.deep(batches, perturbation=True))[0], runner.least_floor)
    examples = None if whole else len(packed.forwards[0].placed)
    return Gap(packed.loss, other.loss, size, floor, parameter, examples, not padded)


def _one_at_a_time(
    unpacked: Unpacked, groups: ExampleGroups, packed: LossRun, excess: dict[Key, float]
) -> LossRun | None:
    """Each group's own step, weighted as in the pack but for the `excess` that the pack is known to give it."""
    # An example that occurs twice has both of its gradients in the pack's.
    total = LossRun()
    copies = Counter(key for forward in packed.forwards for key in forward.keys)
    for batch in unpacked.collated(groups):
        run = unpacked.runner.deep([batch])
        here = Counter(key for forward in run.forwards for key in forward.keys)
        ratios = [
            ratio * here[key] / copies[key] / excess.get(key, 1) for key, ratio in compare(packed, run).ratios.items()
        ]
        if not ratios and not run.roles_with_grad:
            continue
        if not ratios or max(ratios) - min(ratios) > _ONE_FACTOR * abs(median(ratios)):
            return None
        total.loss += median(ratios) * run.loss
        for name, gradient in run.parameters.items():
            total.parameters[name] = total.parameters.get(name, 0) + median(ratios) * gradient
    return total


def _distance(packed: LossRun, other: LossRun) -> tuple[float, str | None]:
    whole = whole_norm(packed.parameters)
    if not whole:
        return abs(packed.loss - other.loss) / max(abs(packed.loss), 1.0), None
    apart = {name: gradient - other.parameters.get(name, 0) for name, gradient in packed.parameters.items()}
    shares = distances(packed.parameters, other.parameters)
    return whole_norm(apart) / whole, max(shares, key=shares.__getitem__)


def _over_as_many_batches(padded: LossRun, packed: LossRun, count: int) -> LossRun:
    """A trainer that does not divide by the number of batches has a larger loss the more of them there are."""
    ratio = median(compare(packed, padded).ratios.values() or [1.0])
    factor = next((n for n in (count, 1 / count) if abs(ratio / n - 1) < _ONE_FACTOR), 1.0)
    return LossRun(padded.loss * factor, parameters={name: each * factor for name, each in padded.parameters.items()})


_CAUSES = {
    "loss-crosses-boundary": "labels across boundaries",
    "loss-wrong-offsets": "sums at the wrong offsets",
    "loss-trains-other-tokens": "other tokens being trained",
    "loss-on-padding": "labels on padding",
    "loss-weights": "the other weights",
    "loss-couples-examples": "a term that is taken over several examples",
}
#: A gap of more than this share, with the loss and the outputs in agreement, is a fault of the backward pass.
_PLAINLY_WRONG = 1e-2


def add_gap(judged: LossResult, forward: Verdict) -> None:
    """Measure the loss and the gradients against unpacked. `forward` is the verdict on the model calls."""
    if judged.unpacked is None or judged.shown is None or forward in ("unsupported", "inconclusive"):
        return
    whole = not judged.unpacked.objective.calls[0].is_large
    try:
        gap = measure_gap(judged.unpacked, judged.shown, whole=whole, uneven="loss-weights" in judged.codes)
    except Exception as error:
        message = f"The parameter gradients could not be compared with unpacked. {quote(error)}"
        # The loss ran on these same batches with its graph cut, so what failed is the model's backward pass.
        judged.findings.append(finding("loss-gap" if out_of_memory(error) else "loss-not-probed", message))
        judged.coverage.append(not_covered(WEIGHT_GRADIENTS, message))
        return
    if gap is not None and not gap.is_rounding and not judged.has_error and forward == "isolated":
        _look_at_detached_heads(judged, judged.unpacked.runner)
    # A fault that an example has by itself too, or that only its weight shows, leaves no gap to tell of.
    if gap is not None and not (gap.is_rounding and (judged.has_error or forward != "isolated")):
        judged.measures.update({"packed_loss": gap.packed_loss, "unpacked_loss": gap.unpacked_loss})
        if gap.parameter:
            judged.measures.update({"gradient_gap": gap.size, "gradient_floor": gap.floor})
        judged.findings.append(_told(gap, judged, forward))
        judged.coverage += _left_open(gap, judged)


def _left_open(gap: Gap, judged: LossResult) -> list[Coverage]:
    """What a comparison with no clear outcome leaves uncovered."""
    if gap.resolution > COARSEST and not gap.is_real:
        return [too_coarse(WEIGHT_GRADIENTS if gap.parameter else "the loss's value against unpacked", gap.resolution)]
    is_explained = bool(_CAUSES.keys() & judged.codes) or (judged.run is not None and judged.run.goes_below)
    if gap.parameter and not (gap.is_rounding or gap.is_real or is_explained):
        note = f"They differ by {gap.size:.1e} of their size: too much for rounding, too little for proof."
        return [not_covered(WEIGHT_GRADIENTS, note)]
    return []


def _look_at_detached_heads(judged: LossResult, runner: LossRunner) -> None:
    """Such a head sends the hidden state nothing, so only the gap in its own parameters gives it away."""
    again = probe_loss(runner.objective, runner.seed, quick=False, past_detach=True)
    if again.has_error and again.run is not None:
        judged.findings = again.findings
        judged.marked = again.marked
        judged.run = again.run
        judged.reference = again.reference


def _told(gap: Gap, judged: LossResult, forward: Verdict) -> Finding:
    assert judged.run is not None
    message = f"The loss is {gap.packed_loss:.4f} packed and {gap.unpacked_loss:.4f} unpacked"
    if gap.examples:
        message += f" on the first {gap.examples} examples"
    what = "the parameter gradients" if gap.parameter else "the two"
    message += f", and {what} differ by {gap.size:.1e} of their size, beside a rounding floor of {gap.floor:.1e}"
    if gap.is_rounding and gap.resolution > COARSEST:
        return finding("loss-gap", f"{message}. Under so high a floor, the comparison shows nothing.")
    if gap.is_rounding:
        return finding("loss-gap", f"{message}: rounding.")
    causes = {"leaks": ["the leak"], "differs": ["examples that compute differently"]}.get(forward, [])
    causes += [cause for code, cause in _CAUSES.items() if code in judged.codes]
    most = f" It is largest at {gap.parameter}." if gap.parameter and judged.run.goes_below else ""
    if causes:
        return finding("loss-gap", f"{message}. That comes of {' and '.join(causes)}.{most}")
    if judged.run.goes_below:
        why = "One term does not pass through the last hidden state, and its weight beside the others is not judged."
        return finding("loss-gap", f"{message}. {why}{most}")
    if not gap.is_real:
        return finding("loss-gap", f"{message}. That is too much for rounding, too little for proof.")
    if gap.parameter and gap.size > _PLAINLY_WRONG and not gap.pieced and judged.shown and judged.shown.kind != "stock":
        several = judged.unpacked is not None and len(judged.unpacked.objective.batches) > 1
        where = "the backward pass, or the model's call on a later batch," if several else "the backward pass"
        why = f"The outputs and the loss agree, so {where} differs when packed, most at {gap.parameter}."
        return finding("gradients-differ", f"{message}. {why}")
    where = f", most at {gap.parameter}" if gap.parameter else ""
    return finding("loss-gap", f"{message}. That is more than rounding{where}.", severity="warning")

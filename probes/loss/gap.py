"""The loss and the parameters' gradients, packed and unpacked, with nothing cut or pinned."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

from ..runtime.param_grads import distances, whole_norm
from ..runtime.rounding import CLEAN, DIFFERENT
from .comparing import compare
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
    examples = None if whole else len(packed.visits[0].placed)
    return Gap(packed.loss, other.loss, size, floor, parameter, examples, not padded)


def _one_at_a_time(
    unpacked: Unpacked, groups: ExampleGroups, packed: LossRun, excess: dict[Key, float]
) -> LossRun | None:
    """Each group's own step, weighted as in the pack but for the `excess` that the pack is known to give it."""
    # An example that occurs twice has both of its gradients in the pack's.
    total = LossRun()
    copies = Counter(key for visit in packed.visits for key in visit.keys)
    for batch in unpacked.collated(groups):
        run = unpacked.runner.deep([batch])
        here = Counter(key for visit in run.visits for key in visit.keys)
        ratios = [
            ratio * here[key] / copies[key] / excess.get(key, 1) for key, ratio in compare(packed, run).ratios.items()
        ]
        if not ratios and not run.taught:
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

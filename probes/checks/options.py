"""What the caller asks of a check, and how many passes that buys."""

from dataclasses import dataclass
from numbers import Integral

from ..errors import InputError, require_flags
from ..runtime.call import Call
from .plans import Plan, every_pair, near_pairs, neighbours

#: Passes over the whole batch that are neither gradient nor swap: the first, and every example alone.
_OTHER_PASSES = 2
#: The gradient probe has this many passes for pairs and cuts together, and at least one for cuts.
_GRADIENT_PASSES = 8
_MOST_CUTS = 4
#: Passes that are left over buy a cut for every so many tokens of the longest example, up to a limit.
_TOKENS_A_CUT = 5
_MOST_CHEAP_CUTS = 16
_SPARE_CUTS = 2


@dataclass(frozen=True)
class Options:
    quick: bool = False
    strict: bool = False
    diagnose: bool = True
    try_fixes: bool = True
    explain: bool = False
    #: Whether the figures include token attributions, which cost as much as all the others.
    attributes: bool = True
    seed: int = 0
    #: For a trainer, whether its model is causal. None to go by what the model declares.
    causal: bool | None = None
    #: Set where the source data shows that nothing is packed, so that one example is a fair batch.
    known_unpacked: bool = False
    #: Set where the step takes each example's result from the hidden states, and ignores one given for the row.
    pooled_elsewhere: bool = False
    #: The model's thresholds that need not be passed here, since no batch of the run does, or another is probed.
    settled_thresholds: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        flags = ("quick", "strict", "diagnose", "try_fixes", "explain", "causal")
        require_flags(**{name: getattr(self, name) for name in flags})
        if not isinstance(self.seed, Integral) or abs(self.seed) >= 2**63 - 8:
            raise InputError(f"seed must be a whole number of at most 63 bits, not {self.seed!r}.")


@dataclass(frozen=True)
class Effort:
    gradient: Plan
    swap: Plan
    #: Passes that cut the examples, and how many more may be added to reach a chunk's edge.
    cuts: int
    spare_cuts: int
    #: How many of those the swap probe repeats; None for all.
    swap_cuts: int | None


def effort_for(call: Call, options: Options) -> Effort:
    layout = call.layout
    if options.quick:
        return Effort(neighbours(layout), neighbours(layout), cuts=1, spare_cuts=0, swap_cuts=0)
    every = every_pair(layout, strict=options.strict)
    cuts = max(1, min(_MOST_CUTS, _GRADIENT_PASSES - len(every.sets)))
    left = call.budget.passes - _OTHER_PASSES - len(every.sets) - cuts
    # What is left buys, in this order: one cut in swap, every pair in swap, every cut in swap, and more cuts.
    left -= 1 + len(every.sets)
    swap = every if options.strict or left >= 0 else near_pairs(layout, int(options.seed))
    if left < cuts + _SPARE_CUTS:
        return Effort(every, swap, cuts, _SPARE_CUTS, swap_cuts=None if options.strict else 1)
    more = min(_MOST_CHEAP_CUTS, max(layout.lengths) // _TOKENS_A_CUT, (left - _SPARE_CUTS + cuts) // 2)
    return Effort(every, swap, max(cuts, more), _SPARE_CUTS, swap_cuts=None)

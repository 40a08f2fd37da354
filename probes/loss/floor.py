"""How far rounding alone moves what a loss teaches."""

from functools import cached_property

from torch import Tensor

from ..runtime.rounding import CLEAN, COARSEST, DIFFERENT
from .comparing import Comparison, compare
from .running import LossRunner
from .token_grads import Key, LossRun


class Floor:
    """It takes a run, so it is measured only for a gap of more than a few rounding steps."""

    def __init__(self, runner: LossRunner) -> None:
        self.runner = runner
        #: The least change in a token's gradient that any comparison could have seen.
        self.resolution = min(DIFFERENT * runner.least_floor, COARSEST)

    @cached_property
    def _nudged(self) -> LossRun:
        return self.runner.pinned(self.runner.objective.batches, perturbation=True)

    def wrong(self, found: Comparison, *, below: bool = False) -> dict[Key, Tensor]:
        """The tokens that differ by more than rounding."""
        if found.largest <= CLEAN * self.runner.least_floor:
            return {}
        floor = max(compare(self.runner.packed, self._nudged, below=below).largest, self.runner.least_floor)
        # Half-precision floors are so high that `DIFFERENT` of them would hide another target.
        limit = max(min(DIFFERENT * floor, COARSEST), 2 * floor)
        if not below:
            self.resolution = limit
        return found.over(limit)

    def exceeds(self, share: float) -> bool:
        """Whether two weights that are this far apart differ by more than rounding."""
        if share <= CLEAN * self.runner.least_floor:
            return False
        moved = [abs(ratio - 1) for ratio in compare(self.runner.packed, self._nudged).ratios.values()]
        return share > (CLEAN if self.runner.is_half else DIFFERENT) * max([*moved, self.runner.least_floor])

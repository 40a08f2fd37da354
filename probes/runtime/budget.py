"""How many passes a check may make, counted in training steps of the same batch.

The gradient probe always covers every pair. What is left buys more pairs for swap, and more cuts. Finer passes, the
parameter probe, the loss and a diagnosis come on top.
"""

from dataclasses import dataclass

import torch

#: A step is a forward pass and a backward pass of twice its cost. Ours take no weight gradients, so each is a third.
PASSES_PER_STEP = 3
#: What a check may spend on passes over the whole batch. The probes that are required may need more.
STEPS = 6
#: Work, in tokens × parameters, that a small job may spend whatever that is in steps. Two cores take some twenty
#: seconds over the first. The second allows an accelerator to be a hundred times as fast.
_FREE_ON_A_CPU = 3.5e11
_FREE_ON_AN_ACCELERATOR = 3.5e13
#: With fewer free steps than this, explanations make do with fewer passes.
_FEW_STEPS = 1.75


@dataclass(frozen=True)
class Budget:
    #: The training steps that the free work buys.
    free_steps: float

    @classmethod
    def of(cls, work: int, device: torch.device) -> "Budget":
        """Return the budget of a batch whose `work` is its tokens × the model's parameters."""
        free_work = _FREE_ON_A_CPU if device.type == "cpu" else _FREE_ON_AN_ACCELERATOR
        return cls(free_work / max(work, 1))

    @property
    def passes(self) -> int:
        return int(PASSES_PER_STEP * max(STEPS, self.free_steps))

    @property
    def is_tight(self) -> bool:
        return self.free_steps < _FEW_STEPS

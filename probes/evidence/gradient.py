"""The gradient probe: send a random cotangent back from some tokens, and see where it lands.

Outside the examples that sent it, and past a causal cut, the gradient is exactly 0 or there is a path.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..models.sparse_backward import SkipZeros, worthwhile
from ..models.subject import Run, Subject
from .passes import Plan


class Graph:
    """One forward pass, kept for as many backward passes as are wanted."""

    def __init__(self, subject: Subject, run: Run) -> None:
        self.subject, self.output, self.leaf = subject, run.output, run.leaf
        self.alive = run.leaf is not None and run.output.requires_grad
        generator = torch.Generator().manual_seed(subject.seed)
        self.cotangent = torch.randn(run.output.shape, generator=generator).clamp_(-4, 4).to(run.output)
        # float16 rounds small gradients to 0, so start as high as it goes and back off on overflow.
        self.scale = 2.0**13 if torch.float16 in subject.dtypes else 1.0
        self.skip_zeros = worthwhile(run.output)

    def pull(self, tokens: Tensor) -> Tensor:
        """The size of the gradient at every token, when `tokens` send the cotangent."""
        assert self.leaf is not None
        cotangent = self.cotangent * tokens.to(self.output.device)[..., None]
        while True:
            self.leaf.grad = None
            self.subject.passes["backward"] += 1
            with (
                torch.autocast(self.output.device.type, enabled=False),
                SkipZeros() if self.skip_zeros else nullcontext(),
            ):
                # Not autograd.grad, which reentrant checkpointing refuses.
                self.output.backward(cotangent * self.scale, retain_graph=True)
            gradient = torch.zeros_like(self.leaf) if self.leaf.grad is None else self.leaf.grad
            size = gradient.cpu().double().abs().sum(-1) / self.scale
            finite = bool(size.isfinite().all())
            if finite or torch.float16 not in self.subject.dtypes or self.scale < 2.0**-10:
                return size
            self.scale /= 8


@dataclass
class GradientEvidence:
    #: The passes (as the tokens that sent a cotangent) that reached another example, a later token, padding.
    crossed: list[Tensor] = field(default_factory=list)
    future: list[Tensor] = field(default_factory=list)
    padding: list[Tensor] = field(default_factory=list)
    #: For each pass that ran, the examples outside it that were reached.
    reached: list[Tensor] = field(default_factory=list)
    future_share: float = 0.0
    #: Examples whose own tokens never got a gradient: the positive control failed for them.
    dead: list[int] = field(default_factory=list)
    finite: bool = True

    @property
    def leaks(self) -> bool:
        return bool(self.crossed or self.future)


def probe_gradient(graph: Graph, plan: Plan, cuts: list[Tensor], *, stop_early: bool) -> GradientEvidence:
    layout, found = plan.layout, GradientEvidence()
    if not graph.alive:
        found.dead = list(range(layout.count))
        return found
    own = torch.zeros(layout.count, dtype=torch.bool)

    def pull(tokens: Tensor) -> Tensor:
        size = graph.pull(tokens)
        found.finite &= bool(size.isfinite().all())
        return size.nan_to_num(0, 0)

    for tokens in plan.sets:
        size = pull(tokens)
        own |= layout.per_example(size * tokens) > 0
        found.reached.append(layout.per_example(size * ~tokens) > 0)
        if found.reached[-1].any():
            found.crossed.append(tokens)
            if stop_early:
                return found
        if size[~layout.real].any():
            found.padding.append(tokens)
    found.dead = (~own).nonzero()[:, 0].tolist()

    read = torch.stack(found.reached).any(0)
    for tokens in cuts[:2] if read.any() else cuts:
        later = layout.real & ~tokens
        if read.any():  # Another example reaching a late token is not the future, so ask one at a time.
            last = layout.of([int(layout.owner[later][-1])])
            tokens, later = tokens & last, later & last
        size = pull(tokens)
        if size[later].any():
            found.future.append(tokens)
            found.future_share = float(size[later].sum() / size.sum())
            break
    return found

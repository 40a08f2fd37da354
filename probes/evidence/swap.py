"""The swap probe: change some tokens, keep every shape, and see whether the other outputs move.

It sees what has no gradient: detached paths, routing, and anything read from the ids.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import out_of_memory
from ..models.subject import Subject
from ..packing.modes import Batch
from .passes import Plan
from .rounding import CLEAN, DIFFERENT, change, rounding_floor


class Swapper:
    """Builds batches with other tokens in chosen places. Special, padding and placeholder tokens stay."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        tokens, layout = subject.tokens.detach().cpu(), subject.layout
        generator = torch.Generator().manual_seed(subject.seed)
        if tokens.is_floating_point():
            self.movable = layout.real
            noise = torch.randn(tokens.shape, generator=generator).to(tokens)
            self.others = noise * tokens[layout.real].std().nan_to_num(1).clamp(min=1e-3)
            return
        special = subject.special | self._delimiters(tokens)
        self.movable = layout.real & ~torch.isin(tokens, torch.tensor(sorted(special), dtype=tokens.dtype))
        pool = tokens[self.movable].unique()
        if len(pool) < 8:
            size = min(getattr(subject.embedding, "num_embeddings", int(tokens.max()) + 1), 1024)
            pool = torch.tensor(sorted((set(range(size)) - special) | set(pool.tolist())), dtype=tokens.dtype)
        self.others = tokens
        if len(pool) > 1:
            step = torch.randint(1, len(pool), tokens.shape, generator=generator)
            self.others = pool[(torch.searchsorted(pool, tokens.contiguous()) + step) % len(pool)]

    def _delimiters(self, tokens: Tensor) -> set[int]:
        """A token that opens or closes most examples is a delimiter, whether or not a config says so."""
        found, layout = set(), self.subject.layout
        for end in (0, -1):
            ends = Counter(int(tokens.flatten()[indices[end]]) for indices in layout.tokens)
            token, times = ends.most_common(1)[0]
            if times > max(1, layout.count / 2) and (tokens[layout.real] == token).sum() <= 2 * layout.count:
                found.add(token)
        return found

    def batch(self, where: Tensor) -> Batch:
        tokens = self.subject.tokens
        where = (where & self.movable).to(tokens.device)
        spread = where[..., None] if tokens.is_floating_point() else where
        swapped = torch.where(spread, self.others.to(tokens.device), tokens)
        return {**self.subject.batch, self.subject.key: swapped}


@dataclass
class SwapEvidence:
    #: (swapped tokens, each other token's change) for passes that moved another example or an earlier token.
    crossed: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    future: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    largest: float = 0.0
    #: Why the comparison is not bit-exact, and the floor used instead.
    noise: str | None = None
    floor: float = 0.0
    unclear: bool = False
    #: Examples whose own outputs never moved: the positive control failed for them.
    dead: list[int] = field(default_factory=list)
    #: Examples with no token that may be swapped.
    fixed: list[int] = field(default_factory=list)
    wide: bool = False

    @property
    def leaks(self) -> bool:
        return bool(self.crossed or self.future)


def probe_swap(
    subject: Subject, plan: Plan, cuts: list[Tensor], baseline: Tensor, *, settle: bool, wide: bool = False
) -> SwapEvidence:
    """With `settle`, a difference is first held against the controls for noise."""
    layout, swapper, found = subject.layout, Swapper(subject), SwapEvidence(wide=wide)
    swaps = [*plan.sets, *(layout.real & ~prefix for prefix in cuts)]
    moved: list[Tensor] = []
    checked = False
    for where in swaps:
        output = subject.run(swapper.batch(where), wide=wide).output
        if not checked and change(output, baseline)[layout.real & ~where].any():
            # The first pass kept a graph, and kernels may differ for that reason alone.
            baseline, checked = subject.run(wide=wide).output, True
        moved.append(change(output, baseline).masked_fill(~layout.real, 0))
        if not moved[-1].isfinite().all():
            raise FloatingPointError("with other tokens, the outputs hold NaN or infinity")
    own = sum(layout.per_example(size * where) for where, size in zip(swaps, moved, strict=True)) > 0
    movable = layout.per_example(swapper.movable.long()) > 0
    found.dead, found.fixed = (movable & ~own).nonzero()[:, 0].tolist(), (~movable).nonzero()[:, 0].tolist()

    outside = [size * (layout.real & ~where) for where, size in zip(swaps, moved, strict=True)]
    largest = [float(size.max()) for size in outside]
    found.largest = max(largest)
    if found.largest and settle:
        found.noise = _noise(subject, swapper.batch(swaps[largest.index(found.largest)]), baseline, wide)
    if found.noise and subject.half and not wide:
        try:  # A half-precision floor would hide a large leak.
            return probe_swap(subject, plan, cuts, subject.run(wide=True).output, settle=True, wide=True)
        except Exception as error:
            if out_of_memory(error):
                raise
    if found.noise:
        found.floor = rounding_floor(subject, subject.batch, baseline, range(1, 4), wide=wide, at=layout.real)
        found.unclear = CLEAN * found.floor < found.largest <= DIFFERENT * found.floor
    for index, (where, size) in enumerate(zip(swaps, outside, strict=True)):
        if largest[index] > DIFFERENT * found.floor:
            if index < len(plan.sets):
                found.crossed.append((where, size))
            elif not found.crossed:
                found.future.append((where, size))
    return found


def _noise(subject: Subject, swapped: Batch, baseline: Tensor, wide: bool) -> str | None:
    """Why equal inputs may give unequal outputs on this model, if they may."""
    for _ in range(2):
        if change(subject.run(wide=wide).output, baseline)[subject.layout.real].nan_to_num(0).any():
            return "a repeated run differs"
    with _MatrixShapes() as before:
        subject.run(wide=wide)
    with _MatrixShapes() as after:
        subject.run(swapped, wide=wide)
    return "routing changes the shapes of matrix products" if before.seen != after.seen else None


class _MatrixShapes(TorchDispatchMode):
    """Records the shape of every matrix product, and the group sizes of grouped ones."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(word in func.__name__ for word in ("mm", "matmul", "linear", "addmv")):
            tensors = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, Tensor)]
            self.seen.append([t.tolist() if t.ndim == 1 and t.dtype in _OFFSETS else t.shape for t in tensors])
        return func(*args, **(kwargs or {}))


_OFFSETS = (torch.int32, torch.int64)

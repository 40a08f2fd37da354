"""How far rounding alone moves this model's outputs."""

from collections.abc import Iterable
from dataclasses import replace

from ..layout.layout import Layout
from ..layout.modes import Batch
from ..measures import Coverage, KeyedPart, not_covered
from .passes import Pass, Perturbation
from .runner import Runner

#: A difference of up to CLEAN floors is rounding; above DIFFERENT it is real; between, there is no answer.
CLEAN = 8.0
DIFFERENT = 32.0
#: With a floor this high, a real difference would pass for rounding.
BLIND = 0.02
#: Another target, or none, changes a gradient by about its whole size. A comparison of gradients that lets more than
#: this share pass for rounding covers nothing.
COARSEST = 0.5
#: Draws, and the rounding steps of each, with which `jump` looks for an edge.
_JUMP_PERTURBATIONS = ((7, 8), (8, 32))


def rounding_floor(
    runner: Runner,
    reference: Pass,
    draws: Iterable[int],
    batch: Batch | None = None,
    layout: Layout | None = None,
    *,
    reseed: bool = False,
    steps: float = 1.0,
) -> float:
    """Return the largest change in any token's output when the embeddings move by one rounding step.

    With `reseed`, each pass also draws afresh, so that noise which cannot be held counts towards the floor.
    """
    floor = 0.0
    for draw in draws:
        conditions = replace(reference.conditions, reseed=draw) if reseed else reference.conditions
        perturbed = runner.forward(batch, layout, conditions=conditions, perturbation=Perturbation(draw, steps))
        floor = max(floor, float(runner.output_diff(perturbed, reference).nan_to_num(0).max()))
    return floor


def jump(runner: Runner, reference: Pass, batch: Batch, layout: Layout, floor: float) -> float:
    """Measure how far the outputs jump when a value crosses the edge of a quantiser's bin, or a router's choice.

    Such a value is within a few rounding steps of its edge, so one of two opposite perturbations takes it across.
    0 if the outputs only move in proportion.
    """
    perturbations = [Perturbation(draw, sign * steps) for draw, steps in _JUMP_PERTURBATIONS for sign in (1, -1)]
    passes = (
        runner.forward(batch, layout, conditions=reference.conditions, perturbation=perturbation)
        for perturbation in perturbations
    )
    moved = [float(runner.output_diff(perturbed, reference).nan_to_num(0).max()) for perturbed in passes]
    leaps = [
        size
        for size, perturbation in zip(moved, perturbations, strict=True)
        if size > CLEAN * abs(perturbation.steps) * floor
    ]
    return max(leaps, default=0.0)


def too_coarse(part: str | KeyedPart, resolution: float) -> Coverage:
    """Return the coverage of a comparison of gradients that would take a change of `resolution` for rounding."""
    note = f"Rounding is so large here that a difference of {resolution:.0%} would go unseen. Check once in float32."
    return not_covered(part, note)

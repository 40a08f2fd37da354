"""How far rounding alone moves this model's outputs."""

from collections.abc import Iterable
from dataclasses import replace

from ..models.runner import Pass, Runner
from ..packing.layout import Layout
from ..packing.modes import Batch

#: A difference of up to CLEAN floors is rounding; above DIFFERENT it is real; between, there is no answer.
CLEAN = 8.0
DIFFERENT = 32.0
#: With a floor this high, a real difference would pass for rounding.
BLIND = 0.02


def rounding_floor(
    runner: Runner,
    reference: Pass,
    draws: Iterable[int],
    batch: Batch | None = None,
    layout: Layout | None = None,
    *,
    reseed: bool = False,
) -> float:
    """The largest change in any token's output when the embeddings move by one rounding step.

    With `reseed`, each pass also draws afresh, so that noise which cannot be held counts towards the floor.
    """
    floor = 0.0
    for draw in draws:
        conditions = replace(reference.conditions, reseed=draw) if reseed else reference.conditions
        nudged = runner.forward(batch, layout, conditions=conditions, nudge=draw)
        floor = max(floor, float(runner.change(nudged, reference).nan_to_num(0).max()))
    return floor

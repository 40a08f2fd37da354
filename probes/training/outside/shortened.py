"""For examples that are padded or split alone just as they are packed: their start must not depend on their length.

Padding on the left to a fixed width, and a zigzag over each example, do the same to an example in any company. A
shorter example gets more padding, or other shards.
"""

from dataclasses import replace

import numpy as np

from ...codes import finding
from ...evidence import Evidence
from ...measures import not_covered, percent
from ...runtime.rounding import CLEAN, DIFFERENT
from .comparing import LEAST_FLOOR, Contrasts
from .lineup import LayoutMoved, Lineup
from .pieces import Pieces
from .tap import FORWARD

ALSO_ALONE = "faults of the padding or the split that an example has alone too"
_ADVICE = "Alone, the examples are padded or split as they are together. Pass unpacked=, the same step without that."


def compare_shortened(contrasts: Contrasts, pieces: Pieces, steady: np.ndarray, *, reads_targets: bool) -> Evidence:
    """`steady` are the tokens that were seen to read no later one."""
    packed = contrasts.packed
    apart = None if packed is None else _apart(packed, pieces, steady)
    floor = LEAST_FLOOR
    if packed is not None and apart is not None and apart.max() > CLEAN * floor:
        packed = contrasts.finer_than(packed) or packed
        apart = _apart(packed, pieces, steady)
        floor = max(packed.floors["hidden"], packed.floors["scored"], LEAST_FLOOR)
    if apart is not None and apart.max() > DIFFERENT * floor:
        example = int(pieces.examples.owner[apart.argmax()])
        tokens = apart > DIFFERENT * floor
        cause = "how it is split over the ranks" if pieces.split else "the padding before it"
        message = (
            f"{pieces.named(example, tokens)} depends on {cause}: when it ends earlier, "
            f"its hidden states move by up to {percent(apart.max())}. They should not move."
        )
        fix = "Count positions from each example's first token, and mask the padding."
        if pieces.split:
            fix = "Work out positions and masks on the whole row, and split them as the tokens are split."
        differs = finding("differs-from-solo", message, fix=fix)
        return Evidence.from_findings("shortened", [differs], measures=pieces.fault(example, tokens))
    knows_the_loss = reads_targets and not pieces.lineup.trained_outside
    is_covered = apart is not None and apart.max() <= CLEAN * floor and knows_the_loss
    return Evidence.from_findings("shortened", coverage=[] if is_covered else [not_covered(ALSO_ALONE, _ADVICE)])


def _apart(packed: Lineup, pieces: Pieces, steady: np.ndarray) -> np.ndarray | None:
    """Return how far each token's state is from that in the shorter example. None if the step does not take those."""
    subject = packed.subject
    examples = subject.examples
    shorter, kept = examples.shortened()
    other = Lineup(replace(subject, examples=shorter), subject.everyone, packed.arithmetic)
    if other.first.failure:
        return None
    try:
        other.tag()
    except LayoutMoved:
        return None
    other_pieces = Pieces(other)
    in_parts = [*pieces.cut, *pieces.truncated, *other_pieces.cut, *other_pieces.truncated]
    is_start = examples.offset[kept] == shorter.offset
    compared = is_start & steady[kept] & ~shorter.of(in_parts)
    apart = np.zeros(len(examples.ids))
    count = 0
    for channel in FORWARD:
        seen = compared & packed.tables.seen[channel][kept] & other.tables.seen[channel]
        before = packed.tables.values[channel][kept[seen]]
        if before.any():
            size = np.sqrt(np.square(before).sum(1).mean())
            apart[kept[seen]] += np.linalg.norm(other.tables.values[channel][seen] - before, axis=1) / size
            count += len(before)
    return apart if count else None

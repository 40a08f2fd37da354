"""For a batch that cannot be packed anew: give every example the same tokens, and they must get the same states.

In a causal model that shows whether a token depends on its place in the row, or on the rank that holds it.
"""

import numpy as np

from ...codes import finding
from ...evidence import Evidence
from ...measures import not_covered, percent, stand_in
from ...runtime.rounding import CLEAN, DIFFERENT
from .company import NONE_SPLIT, SAME_EVERYWHERE
from .comparing import LEAST_FLOOR, Contrasts
from .lineup import Lineup
from .pieces import Pieces


def compare_twins(contrasts: Contrasts, pieces: Pieces, *, is_causal: bool) -> Evidence:
    examples = pieces.examples
    whole = [example for example in pieces.lineup.stretches if example not in (*pieces.cut, *pieces.truncated)]
    packed = contrasts.packed
    if packed is None or not is_causal or len(whole) < 2:
        message = "No example affects another, but none could be compared with itself alone or at another place."
        failed = finding("solo-failed", message, fix="Use probes.check_step, with the function that packs.")
        return Evidence.from_findings("twins", [failed])
    longest = max(whole, key=lambda example: examples.lengths[example])
    apart = _apart(packed, whole, longest)
    floor = LEAST_FLOOR
    if apart.max() > CLEAN * floor:
        packed = contrasts.finer_than(packed) or packed
        apart = _apart(packed, whole, longest)
        floor = max(packed.floors["hidden"], packed.floors["scored"], LEAST_FLOOR)
    if apart.max() > DIFFERENT * floor:
        example = int(examples.owner[apart.argmax()])
        tokens = apart > DIFFERENT * floor
        message = (
            f"Given the same tokens, example {example + 1} ({pieces.where(example, tokens)}) is computed differently "
            f"than example {longest + 1}: their hidden states are up to {percent(apart.max())} apart."
        )
        differs = finding("differs-from-solo", message)
        return Evidence.from_findings("twins", [differs], measures=pieces.fault(example, tokens))
    if apart.max() > CLEAN * floor:
        message = f"Given the same tokens, two examples are {percent(apart.max())} apart, which may be rounding."
        return Evidence.from_findings("twins", [finding("solo-unclear", message)])
    note = "The examples were compared with each other, as far as the second longest goes. Use probes.check_step."
    coverage = [not_covered(SAME_EVERYWHERE, note), stand_in("the comparison", "the same tokens in each example")]
    if pieces.seats > 1 and not pieces.split:
        coverage.append(NONE_SPLIT)
    return Evidence.from_findings("twins", measures={"solo_difference": float(apart.max())}, coverage=coverage)


def _apart(packed: Lineup, members: list[int], longest: int) -> np.ndarray:
    """Return how far each token's state is from that of its twin in the longest example."""
    examples = packed.subject.examples
    has_twin = examples.of(members) & (np.roll(examples.offset, -1) > 0)
    twins = np.where(has_twin, examples.starts[longest] + examples.offset, np.arange(len(examples.ids)))
    tables = packed.tables_of(packed.observe(examples.ids[twins]))
    states = tables.values["hidden"] + tables.values["scored"]
    seen = tables.seen["hidden"] | tables.seen["scored"]
    size = np.sqrt(np.square(states[seen]).sum(1).mean())
    return np.linalg.norm(states - states[twins], axis=1) * (seen & seen[twins]) / size

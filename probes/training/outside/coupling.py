"""Why a gradient moves with other examples where no hidden state does: a fault, a side loss, or the loss's purpose."""

from dataclasses import dataclass

from ...codes import finding
from ...evidence import Evidence
from ...measures import not_covered, percent
from ...runtime.rounding import DIFFERENT
from .comparing import Contrasts
from .crossing import crossing_evidence
from .lineup import Lineup
from .pieces import Pieces
from .settling import Settled
from .tables import BACKWARD, Compared

#: A gradient that passes the last hidden state by is a side loss, such as a router's, up to this share of the whole.
_SIDE_LOSS = 0.5
_ON_PURPOSE = "If the loss couples examples on purpose, pass groups= or unpacked=."


@dataclass(frozen=True, eq=False)
class Coupling:
    evidence: Evidence
    #: The readings that cannot be compared with those of an example alone.
    ignored: frozenset[Compared] = frozenset()


def explain_gradients(packed: Lineup, pieces: Pieces, swaps: Settled, *, hidden_has_context: bool) -> Coupling:
    """Judge the gradients that moved in the swap, for a step that has no unpacked twin to be compared with."""
    subject = packed.subject
    moved = (swaps.moved | swaps.unclear) & set(BACKWARD)
    if not moved:
        return Coupling(Evidence.from_findings("coupling"))
    side_share = _side_loss_share(packed) if hidden_has_context else None
    if moved == {"gradient"} and side_share and side_share <= _SIDE_LOSS:
        return _side_loss(side_share)
    reading = next((name for name in BACKWARD if name in swaps.moved), None)
    if reading is None:
        message = (
            "Changing one example moves another's gradient by too much for rounding, but too little to be sure of a "
            "fault."
        )
        return Coupling(Evidence.from_findings("coupling", [finding("swap-unclear", message)]), frozenset(BACKWARD))

    is_in_the_model = not hidden_has_context or (moved == {"gradient"} and side_share == 0)
    code = "crosses-boundary" if is_in_the_model else "loss-crosses-boundary"
    is_in_backward_pass = hidden_has_context and is_in_the_model
    if is_in_backward_pass or subject.has_stated_groups or (reading != "weight" and _follows_the_row(packed)):
        fix = None if is_in_the_model else f"Let each example's loss read only its own tokens. {_ON_PURPOSE}"
        return Coupling(crossing_evidence(swaps, reading, pieces, code, fix))
    message = (
        "No hidden state was seen to depend on another example, but the loss does: changing one example changes the "
        "gradient of others. That is right for pairs, groups and in-batch negatives, and a fault in any other loss."
    )
    fix = "Pass groups=, the examples that the loss may couple; or unpacked=, the same step without packing."
    return Coupling(
        Evidence("coupling", "blind", [finding("loss-couples-examples", message, fix=fix)]), frozenset(BACKWARD)
    )


def _side_loss_share(packed: Lineup) -> float | None:
    """Return the share of the embedding's gradient that does not come through the last hidden state."""
    if not packed.tables.nonzero("top").any():
        return None
    stopped = packed.tables_of(packed.observe(packed.subject.examples.ids, stops_top=True))
    return float(((stopped.values["gradient"] ** 2).sum() / (packed.tables.values["gradient"] ** 2).sum()) ** 0.5)


def _side_loss(share: float) -> Coupling:
    message = (
        f"An auxiliary loss, such as a router's balance loss, gives {percent(share)} of the gradient, and makes "
        "examples depend on each other."
    )
    gap = not_covered("the auxiliary loss, and the backward pass beside it", "Check once with its coefficient at 0.")
    evidence = Evidence.from_findings("coupling", [finding("auxiliary-loss", message)], coverage=[gap])
    return Coupling(evidence, frozenset({"gradient"}))


def _follows_the_row(packed: Lineup) -> bool:
    """Return whether the coupling comes of packing.

    A loss that couples on purpose either has nothing to say of one example, or is the same in any order.
    """
    subject = packed.subject
    if subject.takes == "as given":
        return False
    contrasts = Contrasts(packed, frozenset())
    backwards = contrasts.against(subject.everyone[::-1])
    if backwards is None or not backwards.above(DIFFERENT):
        return False
    if subject.takes == "any order":
        return True
    if Pieces(packed).seats > 1:
        return False
    alone = contrasts.against([int(subject.examples.lengths.argmax())])
    return alone is not None and bool(alone.trained_in_both.any())

"""When a spot check is due: when the budget can pay for it, and by preference on a shape that has had none."""

from collections.abc import Hashable

from ..epoch.spans import ExampleSpans

#: Before any was timed, a spot check is taken to cost this many batches of training.
_FIRST_GUESS = 3
#: The audit and the record are paid from the budget too, but get no more than this share of it.
_MOST_FOR_THE_AUDIT = 0.75
#: Spot checks aim at this share of the budget, since one may take longer than the last.
_AIM = 0.8


class SpotChecks:
    """Keeps the time that is spent on probing within `budget`, a share of the run's time."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.count = 0
        #: The seconds that went to probing, and to all the rest of the watch.
        self.probing = 0.0
        self.auditing = 0.0
        self._cost: float | None = None
        self._shapes: set[Hashable] = set()

    def is_due(self, spans: ExampleSpans | None, elapsed: float, batches: int) -> bool:
        """Return whether to check this batch, `elapsed` seconds and so many batches into the run."""
        if not self.budget or batches < 2:
            return False
        allowed = _AIM * self.budget * elapsed
        credit = allowed - min(self.auditing, _MOST_FOR_THE_AUDIT * allowed) - self.probing
        cost = self._cost or _FIRST_GUESS * elapsed / batches
        if credit < cost:
            return False
        return credit >= 2 * cost or not self._shapes.issuperset(_shapes_of(spans))

    def expect(self, seconds: float) -> None:
        """Take this for the cost of a spot check, until one has been timed."""
        self._cost = seconds

    def note(self, spans: ExampleSpans | None, seconds: float) -> None:
        self.count += 1
        self._cost = seconds
        self._shapes.update(_shapes_of(spans))


def _shapes_of(spans: ExampleSpans | None) -> list[Hashable]:
    """Return what a kernel may choose its path by: the size of each number, and whether it fills whole blocks."""
    if spans is None:
        return []
    numbers = {
        "rows": len(spans.ids),
        "width": spans.width,
        "examples": len(spans.starts),
        "longest": max(spans.lengths),
        "shortest": min(spans.lengths),
    }
    shapes: list[Hashable] = [(name, number.bit_length()) for name, number in numbers.items()]
    return [*shapes, ("width in blocks", spans.width % 8), ("longest in blocks", numbers["longest"] % 8 == 0)]

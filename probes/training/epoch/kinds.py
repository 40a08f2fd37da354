"""The traits of a batch that could change the model's path, and which of them have been probed.

Each of these is probed in at least one batch:

- every set of arguments, with its types and switches
- one row and several, with padding and without, packed and not
- a full row, a row of one example, an example of one token, padding before an example, and a short last batch
- an example, or a row, longer than a sliding window, a chunk or the context
- where only EOS marks the boundaries: an example without one, and one with an EOS inside

The first batch gets the full check. The others get the quick one, and the full one under `strict` or if they do not
pass. A doubt that proves harmless is probed in three batches, or in one if every batch raises it.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from .spans import ExampleSpans, PathSpans

#: A doubt that only some batches raise is probed in this many, before it counts as harmless.
PROBES_OF_A_DOUBT = 3


class Trait(NamedTuple):
    """Something that a batch has, and the form of batch that it was seen in."""

    #: Words that complete "The batch has ...".
    phrase: str
    form: Hashable
    #: Whether it looks like a mistake. Otherwise it is only another path through the model.
    is_doubt: bool = False

    @classmethod
    def of_form(cls, form: Hashable) -> "Trait":
        """Return the trait that every batch with these arguments has."""
        return cls("these arguments", form)


def form_of(inputs: object) -> Hashable:
    """Return the batch's arguments: their names, the axes and type of each tensor, and each switch."""
    if not isinstance(inputs, Mapping):
        return type(inputs).__name__
    return frozenset((name, _form_of_value(value)) for name, value in inputs.items() if value is not None)


def _form_of_value(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.ndim, str(value.dtype)
    return value if type(value) is bool else type(value).__name__


def past(setting: str) -> str:
    return f"an example longer than {setting}"


def shape_phrases(spans: ExampleSpans, thresholds: Mapping[str, int]) -> Iterator[str]:
    """Yield how the examples lie in the batch. `thresholds` are the lengths past which the model behaves otherwise."""
    rows = "several rows" if len(spans.ids) > 1 else "one row"
    if spans.real.all():
        yield f"{rows} and no padding"
    else:
        yield f"{rows} and padding"
        if spans.is_packed and spans.real.reshape(spans.ids.shape).all(1).any():
            yield "a full row"
        ends = set(spans.ends)
        if any(start % spans.width and start not in ends for start in spans.starts):
            yield "padding before an example"
    if spans.is_packed and 1 in spans.examples_by_row:
        yield "a row of one example"
    if 1 in spans.lengths:
        yield "an example of one token"
    if isinstance(spans, PathSpans):
        yield from _tree_phrases(spans)
    longest = max(spans.lengths)
    for setting, size in thresholds.items():
        if longest > size:
            yield past(setting)
        elif spans.width > size:
            yield f"a row longer than {setting}"


def _tree_phrases(spans: PathSpans) -> Iterator[str]:
    layout = spans.layout
    yield "examples that share a prefix"
    if len(set(spans.starts)) > len(spans.ids):
        yield "several trees in a row"
    if (layout.paths_through.flatten()[layout.last_tokens] > 1).any():
        yield "an example that is another's prefix or twin"
    forks = layout.parent[layout.starts & (layout.parent >= 0)].unique()
    if len(forks) > len(set(spans.starts)):
        yield "a fork below a fork"


def end_phrases(spans: ExampleSpans, ends: set[int]) -> Iterator[str]:
    """Yield where the EOS tokens are not at the boundaries. That matters where nothing else marks those."""
    ids = spans.ids.ravel()
    closes = [token in ends for token in ids[[end - 1 for end in spans.ends]].tolist()]
    starts = set(spans.starts)
    if any(not closed and end % spans.width and end in starts for end, closed in zip(spans.ends, closes, strict=True)):
        yield "an example that no EOS ends"
    if sum(int((ids[spans.real] == token).sum()) for token in ends) > sum(closes):
        yield "an EOS inside an example"


@dataclass
class Probed:
    """How often each trait has been probed, with the model in one state."""

    #: The doubts that every batch raised. They are how this set-up works, so one probe settles them.
    usual: frozenset[Trait] = frozenset()
    counts: Counter[Trait] = field(default_factory=Counter)

    def lacks(self, traits: Iterable[Trait]) -> list[Trait]:
        """Return those of these traits that still call for a probe, the doubts first."""
        lacking = [trait for trait in traits if self.counts[trait] < self._needed(trait)]
        return sorted(lacking, key=lambda trait: (not trait.is_doubt, trait.phrase))

    def _needed(self, trait: Trait) -> int:
        return PROBES_OF_A_DOUBT if trait.is_doubt and trait not in self.usual else 1

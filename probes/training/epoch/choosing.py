"""Choosing what to probe first, from what a sweep saw."""

from collections import Counter
from collections.abc import Iterator, Mapping

from torch import Tensor

from .kinds import Trait
from .reading import Reading
from .sweep import Sweep


def usual_doubts(counts: Counter[Trait]) -> Iterator[Trait]:
    """Yield the doubts that every batch with the same arguments raises."""
    for trait, count in counts.items():
        if trait.is_doubt and count >= counts[Trait.of_form(trait.form)]:
            yield trait


def first_window(sweep: Sweep, size: int) -> list[Reading]:
    """Return the batches of one update. The first is packed if any is, and shows as many traits as it can."""

    def merit(reading: Reading) -> tuple[bool, bool, bool, int]:
        kinds = sum(not trait.is_doubt and trait.form is not None for trait in reading.traits)
        return bool(reading.traits), reading.is_packed, _masks_padding(reading.batch.inputs), kinds

    best = max(sweep.first, key=merit)
    if not best.is_packed:
        best = max([best, *(reading for reading in sweep.kept if reading.is_packed)], key=merit)
    place = sweep.first.index(best) if best in sweep.first else 0
    others = [reading for reading in sweep.first[place:] + sweep.first[:place] if reading is not best]
    return [best, *others[: size - 1]]


def _masks_padding(inputs: object) -> bool:
    """Return whether a 2D mask hides a token. That is the harder test: flash attention then ignores the positions."""
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    return isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all()

"""A batch from a training loop's dataloader, with the dataset rows that it was made from."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, Protocol

from ..layout.align import find_rows
from ..layout.modes import Batch
from ..runtime.state import random_state_kept
from .provenance.columns import flat_list, ids_in

Collator = Callable[[list[Any]], Any]


@dataclass(frozen=True, eq=False)
class SampledBatch:
    """A batch, what the collator was given for it, and that collator. The last two may be unknown."""

    inputs: Any
    given: list[Any] = field(default_factory=list)
    collator: Any = None
    #: Its place in the epoch, from 0, if that is known.
    number: int | None = None

    @cached_property
    def _is_grouped(self) -> bool:
        """Whether the collator got lists of rows, and not rows."""
        return all(isinstance(group, list | tuple) and group and hasattr(group[0], "keys") for group in self.given)

    @cached_property
    def grouped(self) -> list[tuple[Any, int | None]]:
        """Each of the dataset's rows, and which list it came in, if any."""
        if self._is_grouped:
            return [(feature, number) for number, group in enumerate(self.given) for feature in group]
        return [(feature, None) for feature in self.given]

    @cached_property
    def features(self) -> list[Any]:
        """The dataset's rows."""
        return [feature for feature, _ in self.grouped]

    @property
    def separate_rows(self) -> list[Any]:
        """The dataset's rows, each in the form of one item that the collator takes."""
        return [[feature] for feature in self.features] if self._is_grouped else self.features

    @cached_property
    def row_tokens(self) -> list[list[int]]:
        return self.column("input_ids")

    @cached_property
    def row_spans(self) -> list[slice] | None:
        """Where each of the dataset's rows lies in the flattened batch. None if some row is not there in one piece."""
        ids = ids_in(self.inputs)
        return None if ids is None else find_rows(self.row_tokens, ids)

    def column(self, name: str) -> list[list[int]]:
        """Return each row's tokens in this column. They are empty where the row has none."""
        return [flat_list(row.get(name)) if isinstance(row, Mapping) else [] for row in self.features]


class Skipper(Protocol):
    """Leaves out the batches whose number `wants` refuses, without making them."""

    wants: Callable[[int], bool]


@dataclass(frozen=True)
class Epoch:
    """One pass over a training loop's batches, on one rank."""

    #: The first batches, which have been drawn, and the others.
    first: list[SampledBatch]
    rest: Iterable[SampledBatch] = ()
    #: How many there are. None for a stream.
    total: int | None = None
    #: How many the run trains on, if its steps are limited.
    trained: int | None = None
    skipper: Skipper | None = None
    #: Whether one rank draws for all, so that all must stop together.
    is_shared: bool = False
    drops_last: bool = False
    draws_with_replacement: bool = False


def collated_alone(collator: Collator, rows: Sequence[Any]) -> Iterator[list[Batch]]:
    """Yield what the collator makes of each row by itself; again and again, with a new seed each time."""
    for seed in count():
        batches = []
        with random_state_kept([], seed=seed):
            for row in rows:
                with suppress(Exception):  # The user's collator may not do without an image, or a neighbour.
                    batch = collator(copy.deepcopy([row]))
                    if batch["input_ids"].ndim == 2:
                        batches.append(batch)
        yield batches

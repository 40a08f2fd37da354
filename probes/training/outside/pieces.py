"""What the packer did with each example: lost it, repeated it, truncated it, cut it, or split it over ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ...codes import finding
from ...evidence import Evidence, numbered
from ...measures import Measures
from ...results import Finding
from .lineup import Lineup
from .placing import Stretch

#: A packer may add this many tokens of its own to each piece of an example, such as BOS and EOS.
ADDED_TOKENS = 2


class Pieces:
    """An example is cut where it goes on in another row of the same rank, and split where it goes on on another rank.

    Only a split example is meant to be computed as a whole.
    """

    def __init__(self, lineup: Lineup) -> None:
        self.lineup = lineup
        self.examples = lineup.subject.examples
        self.is_placed = lineup.is_placed

    @cached_property
    def _distinct(self) -> dict[int, list[Stretch]]:
        """Each example's stretches, less those that only repeat another's tokens."""
        distinct: dict[int, list[Stretch]] = defaultdict(list)
        for example, stretches in self.lineup.stretches.items():
            for stretch in sorted(stretches, key=lambda stretch: (stretch.token, -stretch.size, not stretch.trained)):
                earlier = distinct[example]
                if not earlier or stretch.tokens.stop > earlier[-1].tokens.stop:
                    earlier.append(stretch)
        return dict(distinct)

    def of(self, example: int) -> list[Stretch]:
        return self._distinct.get(example, [])

    @cached_property
    def cut(self) -> list[int]:
        rows = {example: {stretch[:3] for stretch in stretches} for example, stretches in self._distinct.items()}
        is_wrapped = any(len(places) > len({rank for rank, _, _ in places}) for places in rows.values())
        return sorted(example for example, places in rows.items() if is_wrapped and len(places) > 1)

    @cached_property
    def split(self) -> list[int]:
        spread = [example for example, found in self._distinct.items() if len({stretch.rank for stretch in found}) > 1]
        return sorted(set(spread) - set(self.cut))

    @cached_property
    def truncated(self) -> list[int]:
        """The examples that lack their start or their end. A packer that shifts targets feeds no last token."""
        live = self.lineup.tables.nonzero("gradient")
        truncated = []
        for example, stretches in self._distinct.items():
            first = stretches[0]
            last = stretches[-1]
            lacks_start = first.token > self.examples.starts[example] and not first.column
            missing = self.examples.ends[example] - last.tokens.stop
            lost_its_target = missing == 1 and last.ends_row and not live[last.tokens.stop - 1]
            if lacks_start or missing > 1 or lost_its_target:
                truncated.append(example)
        return sorted(truncated)

    @cached_property
    def lost(self) -> list[int]:
        can_be_found = self.examples.total(self.examples.changeable & (self.examples.offset < self._last_offset)) > 0
        return [example for example in self.lineup.members if can_be_found[example] and not self.of(example)]

    @property
    def _last_offset(self) -> np.ndarray:
        return (self.examples.lengths - 1)[self.examples.owner]

    @cached_property
    def rows(self) -> list[list[Stretch]]:
        """The stretches of each row of the calls that are trained, or of all calls if none is."""
        stretches = [stretch for found in self.lineup.stretches.values() for stretch in found]
        rows = defaultdict(list)
        for stretch in sorted([stretch for stretch in stretches if stretch.trained] or stretches):
            rows[stretch[:3]].append(stretch)
        return list(rows.values())

    @cached_property
    def followers(self) -> set[int]:
        """The examples that stand after another in some row."""
        return {stretch.example for row in self.rows for stretch in row if stretch.example != row[0].example}

    @property
    def is_packed(self) -> bool:
        return bool(self.followers or self.split)

    @cached_property
    def seats(self) -> int:
        """Among how many ranks the step deals out the examples. Each of those must get one."""
        by_rank: dict[int, set[int]] = {}
        for row in self.rows:
            by_rank.setdefault(row[0].rank, set()).update(stretch.example for stretch in row)
        holdings = [frozenset(examples) for examples in by_rank.values()]
        for example in self.split:  # Ranks that share a row hold its examples together.
            sharing = [examples for examples in holdings if example in examples]
            holdings = [examples for examples in holdings if example not in examples] + [frozenset().union(*sharing)]
        return len(set(holdings))

    def placing(self, example: int) -> tuple[int, ...] | None:
        """Return the tokens at which the example is split, or the padding before it. None if it has neither."""
        stretches = self.of(example)
        if example in self.split:
            return tuple(stretch.token for stretch in stretches)
        if stretches and example not in self.followers and stretches[0].column > ADDED_TOKENS:
            return (stretches[0].column,)
        return None

    def ranks_of(self, tokens: np.ndarray) -> list[int]:
        """Return the ranks that hold any of these tokens."""
        stretches = (stretch for found in self.lineup.stretches.values() for stretch in found)
        return sorted({stretch.rank for stretch in stretches if tokens[stretch.tokens].any()})

    def where(self, example: int, tokens: np.ndarray) -> str:
        """Name those of these tokens that are the example's, as in "tokens 0 to 5, on rank 1"."""
        own = tokens & self.examples.of([example])
        offsets = self.examples.depth[own]
        words = f"token {offsets[0]}" if len(offsets) == 1 else f"tokens {offsets[0]} to {offsets[-1]}"
        if self.lineup.subject.stepper.peers.size == 1:
            return words
        ranks = self.ranks_of(own)
        return f"{words}, on {'rank' if len(ranks) == 1 else 'ranks'} {', '.join(map(str, ranks))}"

    def number(self, example: int) -> int:
        return int(self.examples.names[example]) + 1

    def named(self, example: int, tokens: np.ndarray) -> str:
        return f"Example {self.number(example)} ({self.where(example, tokens)})"

    def fault(self, example: int, tokens: np.ndarray, **more: int) -> Measures:
        """Return the same for programs."""
        own = tokens & self.examples.of([example])
        number = self.number(example)
        where = {"example": number, "tokens": self.examples.depth[own].tolist(), "ranks": self.ranks_of(own)}
        return Measures(fault={**where, **more})

    @cached_property
    def evidence(self) -> Evidence:
        repeated = self._repeated()
        measures = Measures(
            examples=self.examples.count,
            tokens=int(self.examples.lengths.sum()),
            lengths=[[stretch.size for stretch in row] for row in self.rows],
            packed=self.is_packed,
            lost=len(self.lost),
            repeated=len(repeated),
            truncated=len(self.truncated),
            split=len(self.cut),
        )
        outcome = "differs" if self.lost or repeated else "clean"
        return Evidence("pieces", outcome, list(self._findings(repeated)), measures)  # type: ignore[arg-type]

    @property
    def _masks_tokens(self) -> bool:
        """Whether the step hides tokens inside an example at random. Then one that is missing at an end was not cut."""
        has_gaps = (len(stretches) > 1 and example not in self.cut for example, stretches in self._distinct.items())
        return self.lineup.subject.stepper.draws and not self.split and any(has_gaps)

    def _repeated(self) -> list[int]:
        """Return the examples that are trained more often than the others."""
        entries = self.lineup.count_entries(self.lineup.entries_with_gradient())
        copies = {}
        for example in self.lineup.members:
            counts = entries[self.examples.span(example)]
            if counts.any():
                copies[example] = counts[counts > 0].min()
        usual = min(Counter(copies.values()).items(), key=lambda item: (-item[1], item[0]), default=(0, 0))[0]
        return [example for example, count in copies.items() if count > usual]

    def _findings(self, repeated: list[int]) -> Iterator[Finding]:
        if self.lost:
            yield finding("examples-lost", f"The step never gives the model {numbered(self.lost)}.")
        if repeated:
            yield finding("examples-repeated", f"The step trains {numbered(repeated)} more often than the others.")
        if self.truncated and not self._masks_tokens:
            yield finding("examples-truncated", f"The model gets only a part of {numbered(self.truncated)}.")
        if self.cut:
            message = f"The packer cuts {numbered(self.cut)} at the end of a row, and goes on in another."
            yield finding("examples-split", message)

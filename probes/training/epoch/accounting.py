"""What became of the source examples, and whether the settings explain those that are lost or repeated.

Lost or repeated examples are an error, unless:

- (a warning) they are longer than `max_length` or than every row; or one stream was cut into rows, and at most a row's
  tokens are missing for each 1,000 examples
- (info) they have no token to train on, or are in the trainer's other dataset
- (info) `drop_last` drops the last batch, the ranks fill theirs, or the sampler draws with replacement. That excuses
  only the sampler, so the dataset's rows are counted too.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil

from ...codes import finding
from ...dataset.strategies import MAP_BATCH
from ...layout.token_search import WIDTH
from ...measures import Measures
from ...results import Finding, Severity
from ..provenance.doubts import COMPLETE_THE_SOURCE
from ..provenance.facts import DatasetFacts
from ..provenance.source import SourceExamples
from .ledger import Fates
from .sweep import Totals

#: A packer may add this many tokens to an example.
_ADDED = 2
#: Examples that were only tokenized otherwise leave at least this share of their tokens in the batches.
_RETOKENIZED = 0.8
_LOOK = "Look for the cause in the packer, the sampler and the collator."
_ON_PURPOSE = "If it is on purpose, pass as the source just the examples that the trainer should get."


def _tokens(examples: list[bytes]) -> int:
    return sum(map(len, examples)) // WIDTH


@dataclass(frozen=True)
class DataAccount:
    fates: Fates
    source: SourceExamples
    facts: DatasetFacts
    totals: Totals
    #: Whether the dataset's rows stand for the source; and whether it was sought in the batches, or in those rows.
    of_rows: bool
    in_batches: bool

    def measures(self) -> Measures:
        fates = self.fates
        measures = Measures(lost=len(fates.lost), repeated=len(fates.repeated))
        if not self.of_rows:
            tokens_lost = self._tokens_cut + _tokens(fates.lost)
            measures.update({"truncated": len(fates.cut), "split": len(fates.split), "tokens_lost": tokens_lost})
        return measures

    def findings(self, held_out: Callable[[], set[bytes]]) -> Iterator[Finding]:
        """Yield a finding for each fate. `held_out` gives the examples of the loop's other datasets."""
        fates = self.fates
        if fates.lost:
            yield from self._lost(held_out())
        if fates.repeated:
            yield self._repeated()
        if fates.cut:
            kept = {size for _, size in fates.cut}
            at = f" at {max(kept)} tokens" if len(kept) == 1 else ""
            message = (
                f"{self._share(len(fates.cut))} are cut{at}, and {self._tokens_cut:,} tokens are never trained on."
            )
            yield finding("examples-truncated", message, fix="Raise max_length." if at else None)
        if fates.split and not self.of_rows:
            message = (
                f"{self._share(len(fates.split))} are split across rows, so their later parts lose their beginning."
            )
            yield finding("examples-split", message, fix="Raise max_length, with packing_strategy='bfd'.")

    @property
    def _tokens_cut(self) -> int:
        return sum(len(example) // WIDTH - kept for example, kept in self.fates.cut)

    def _share(self, count: int) -> str:
        return f"{count:,} of {len(self.source.index):,} {'rows of the dataset' if self.of_rows else 'examples'}"

    def _lost(self, held_out: set[bytes]) -> Iterator[Finding]:
        limit = self.facts.phase.setup.limit or self.totals.longest_row
        slack = _ADDED if self.facts.phase.setup.limit else 0
        reasons: list[tuple[Severity, str, Callable[[bytes], bool]]] = [
            ("info", "they are in the trainer's other dataset", held_out.__contains__),
            ("info", "they have no token to train on", self._trains_nothing),
            ("warning", f"they do not fit in {limit:,} tokens", lambda example: len(example) // WIDTH + slack > limit),
        ]
        lost = self.fates.lost
        for severity, reason, applies in reasons:
            rest = [example for example in lost if not applies(example)]
            if len(rest) < len(lost):
                message = f"{self._share(len(lost) - len(rest))} are in no batch: {reason}."
                yield finding("examples-lost", message, severity=severity)
            lost = rest
        if lost:
            yield self._lost_together(lost)

    def _trains_nothing(self, example: bytes) -> bool:
        size = len(example) // WIDTH
        trained = self.source.trained
        if trained is None:
            return size < 2
        return any(not trained[place + 1 : place + size].any() for place in self.source.index.copies[example])

    def _lost_together(self, lost: list[bytes]) -> Finding:
        """Return the finding on examples that are in no batch, though nothing about any one of them says why."""
        totals = self.totals
        share = self._share(len(lost))
        drops_last = self.in_batches and totals.drops_last
        if self.in_batches and totals.draws_with_replacement:
            return finding("examples-lost", f"{share} are in no batch: the sampler draws at random.", severity="info")
        if drops_last and self._fit_in_last_batches(lost):
            message = f"{share} are in no batch: the dataloader drops the last batch, which is not full."
            return finding("examples-lost", message, severity="info")
        is_one_stream = any(len(example) // WIDTH <= totals.longest_row for example in self.fates.split)
        remainders = totals.longest_row * ceil(len(self.source.index) / MAP_BATCH)
        if is_one_stream and _tokens(lost) <= remainders + drops_last * totals.ranks * totals.most_tokens:
            message = f"{share} are in no batch: the packer drops the tokens that do not fill a last row."
            return finding("examples-lost", message, severity="warning")
        if self.fates.unclaimed_tokens >= _RETOKENIZED * _tokens(lost):
            message = f"{share} were not found, and the batches hold other tokens in their place."
            return finding("source-unusable", message, fix=COMPLETE_THE_SOURCE)
        first = self._first_row(lost)
        message = f"{share} are in no batch, and no setting explains it. The first is at index {first:,}."
        return finding("examples-lost", message, fix=self._fix)

    def _repeated(self) -> Finding:
        repeated = self.fates.repeated
        message = f"{self._share(len(set(repeated)))} come more than once in an epoch, {len(repeated):,} times too many"
        if self.in_batches and self.totals.draws_with_replacement:
            return finding("examples-repeated", f"{message}: the sampler draws at random.", severity="info")
        if self.in_batches and self.totals.ranks > 1 and self._fit_in_last_batches(repeated):
            return finding("examples-repeated", f"{message}: they fill the ranks' last batches.", severity="info")
        message += f", and no setting explains it. The first is at index {self._first_row(repeated):,}."
        return finding("examples-repeated", message, fix=self._fix)

    def _fit_in_last_batches(self, examples: list[bytes]) -> bool:
        totals = self.totals
        batches = totals.ranks + totals.uncounted
        return len(examples) <= batches * totals.most_examples or _tokens(examples) <= batches * totals.most_tokens

    def _first_row(self, examples: list[bytes]) -> int:
        copies = self.source.index.copies
        return self.source.row_at(min(copies[example][0] for example in examples))

    @property
    def _fix(self) -> str:
        return f"{_LOOK} {_ON_PURPOSE}" if self.facts.source_given else _LOOK

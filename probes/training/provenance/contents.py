"""What one step of a trainer holds: its examples, and which of their tokens the source trains."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from ...layout.align import Tokens, examples_of
from ...layout.layout import Layout
from ...layout.modes import Batch
from ...loss.objective import ExpectedLossMask
from ..hf.sampling import SampledBatch
from ..hf.steps import RecordedStep
from .boundaries import ROWS, SOURCE, Boundaries
from .following import Known
from .pieces import PackedRow, row_of
from .rows import answered, labelled, tokens_in, unpadded_rows


@dataclass
class Contents:
    #: The batches that the loss is probed on, and the dataset rows of each.
    window: list[SampledBatch]
    #: Whether the step makes its own examples.
    generated: bool
    rows: list[list[PackedRow]] = field(default_factory=list)
    examples: list[Tokens] = field(default_factory=list)
    wanted: list[tuple[Tokens, ExpectedLossMask | None]] = field(default_factory=list)
    #: How many examples, or pairs of them, the first batch holds.
    count: int = 0
    #: The ids and the layout of the first batch, where it has `input_ids`.
    ids: Tensor | None = None
    owner: Tensor | None = None

    def known(self, boundaries: Boundaries) -> Known:
        marks = boundaries.marks
        known = Known.of(self.examples, self.count, marks.eos, marks.pad, marks.bos)
        return replace(known, ids=self.ids, owner=self.owner)


def contents_of(
    step: RecordedStep, window: list[SampledBatch], first_call: Batch, boundaries: Boundaries, *, generates: bool
) -> Contents:
    contents = Contents(window, step.inputs is not None and (generates or step.recorder.generated))
    if contents.generated:
        for inputs in step.buffered or [step.inputs]:
            _add_rows(contents, rows := list(unpadded_rows(inputs)), boundaries)
            contents.count += len(rows)
        if contents.examples:
            return contents
    for entry in window:
        boundaries = boundaries if entry is window[0] else boundaries.aside()
        contents.rows.append([row_of(feature, boundaries, group) for feature, group in entry.grouped])
        contents.wanted += [each for row in contents.rows[-1] for each in row.wanted()]
        batch = entry.inputs if _has_ids(entry.inputs) else first_call if entry is window[0] else {}
        if entry.features and all(map(answered, entry.features)) and not any(row.layout for row in contents.rows[-1]):
            _add_rows(contents, entry.features, boundaries)
        elif not _has_ids(entry.inputs) and any(map(answered, rows := list(unpadded_rows(entry.inputs)))):
            _add_rows(contents, rows, boundaries)
        elif entry is window[0] or _has_ids(batch):
            owner = boundaries.owner(batch, entry.features)
            layout = Layout.parse(owner, owner.shape)
            contents.examples += [each.example for each in examples_of(batch["input_ids"], layout)]
            if entry is window[0]:
                contents.ids = batch["input_ids"].cpu()
                contents.owner = owner
                contents.count = layout.count
        if entry is window[0]:
            contents.count = contents.count or len(entry.features) or len(contents.examples)
    return contents


def _has_ids(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and getattr(inputs.get("input_ids"), "ndim", 0) == 2


def _add_rows(contents: Contents, rows: list[Any], boundaries: Boundaries) -> None:
    for row in rows:
        found = answered(row)
        if not found and (ids := tokens_in(row, "input_ids")):
            found = [(ids, labelled(ids, tokens_in(row, "labels")))]
        for example, wanted in found:
            for piece, trained in _as_trained(example, wanted, boundaries):
                contents.examples.append(piece)
                contents.wanted.append((piece, trained))


def _as_trained(
    example: Tokens, wanted: ExpectedLossMask | None, boundaries: Boundaries
) -> Iterator[tuple[Tokens, ExpectedLossMask | None]]:
    """The example; or those of the source that it was joined from. Also what is left of it after a cut."""
    lengths = boundaries.in_source(list(example))
    limit = boundaries.limit
    boundaries.trusted.add(SOURCE if lengths else ROWS)
    if lengths and len(lengths) > 1:
        yield from ((example[start:end], None) for start, end in pairwise([0, *accumulate(lengths)]))
        return
    yield example, wanted
    if limit and len(example) > limit:
        yield from ((example[:limit], None), (example[-limit:], None))

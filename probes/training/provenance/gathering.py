"""Drawing a phase's batches, together with the best source there is for their examples.

The source is the first of: `source=`; the framework's own; what a TRL trainer was built from, which the command
records; the first 5,000 examples of a stream before TRL's packing; and what `hf/heap_scan.py` finds.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from ...codes import finding
from ...errors import quote_without_data
from ...layout.align import unmasked
from ...layout.media.placeholders import has_media
from ...results import Finding
from ...runtime import introspect
from ..batches import Epoch, SampledBatch, collated_alone
from ..loop import TrainingLoop
from ..packing_setup import FoundSource
from ..phase import Phase
from .blanks import may_mark_boundaries
from .columns import ids_in, is_tokenized
from .dataset_rows import is_made_of_source, lengths_in_source
from .doubts import COMPLETE_THE_SOURCE
from .facts import DatasetFacts
from .hints import ChatShape, hints_of
from .padding import padding_of
from .source import SourceExamples, framework_examples, given_examples

T = TypeVar("T")


@contextmanager
def gather(
    loop: TrainingLoop, given: object, *, causal: bool | None
) -> Iterator[tuple[Epoch, DatasetFacts, list[Finding]]]:
    """Open an epoch of the loop for the block, and choose its source. Also give why any source could not be used.

    The `given` source stands if the first rows are made of it, and otherwise the framework's own.
    """
    phase = loop.describe()
    notes: list[Finding] = []
    own = _attempt(loop.find_source, _own_name(phase), notes)
    with loop.open_epoch(own) as epoch:
        yield epoch, *_choose_source(loop, phase, epoch.first, own, given, causal, notes)


def _own_name(phase: Phase) -> str:
    return f"The examples that {phase.framework} packed"


def _choose_source(
    loop: TrainingLoop,
    phase: Phase,
    batches: list[SampledBatch],
    own: FoundSource | None,
    given: object,
    causal: bool | None,
    notes: list[Finding],
) -> tuple[DatasetFacts, list[Finding]]:
    features = [feature for batch in batches for feature in batch.features]
    core = introspect.find_core(loop.models()["model"])
    if causal is None:
        causal = introspect.declared_causal(core) is not False
    facts = DatasetFacts(
        phase,
        hints_of(phase.tokenizer, getattr(core, "config", None), features),
        ChatShape(phase.tokenizer),
        causal,
        batches_are_marked=any(may_mark_boundaries(batch.inputs) for batch in batches),
        source_given=given is not None,
        thresholds=_thresholds(getattr(core, "config", None)),
    )

    source = _tokenized_by_the_collator(loop, batches)
    if source is not None:
        return replace(facts, source=source), []

    if given is not None:
        source = _attempt(lambda: given_examples(given, phase.tokenizer, loop.prepare_source), "The source", notes)
    if source is not None:
        with_given = replace(facts, source=source)
        matches = list(_rows_made_of_source(batches, with_given))
        if any(matches) or phase.generates:
            notes = [] if all(matches) else [_mismatch(matches, "Those rows were judged without it.")]
            return replace(with_given, source_failed=not all(matches), unused_source=own), notes
        notes.append(_mismatch(matches, "It was not used."))

    source = _attempt(lambda: framework_examples(own, features), _own_name(phase), notes)
    is_vouched_for = source is not None and source.kind != "tokens"
    return replace(facts, source=source, source_failed=given is not None and not is_vouched_for), notes


def _thresholds(config: Any) -> dict[str, int]:
    context = introspect.context_length(config)
    return introspect.thresholds(config) | ({"the model's context": context} if context else {})


def _attempt(read: Callable[[], T], name: str, notes: list[Finding]) -> T | None:
    """Read a source. If that fails, add the reason to `notes`."""
    try:
        return read()
    except Exception as error:  # It runs the user's data through the framework's code.
        notes.append(finding("source-unusable", f"{name} could not be used. {quote_without_data(error)}"))
        return None


def _tokenized_by_the_collator(loop: TrainingLoop, batches: list[SampledBatch]) -> SourceExamples | None:
    """Return what a vision collator makes of each row alone. It is handed raw rows, each one example or one pair."""
    features = [feature for batch in batches for feature in batch.features]
    are_raw = all(isinstance(feature, Mapping) and not is_tokenized(feature) for feature in features)
    if not are_raw or not any(has_media(batch.inputs) for batch in batches):
        return None
    rows = []
    for batch in batches:
        for inputs in next(collated_alone(loop.repacker(batch), batch.separate_rows)):
            ids = inputs["input_ids"].cpu()
            rows += [{"input_ids": row[real]} for row, real in zip(ids, unmasked(inputs, ids), strict=True)]
    return SourceExamples(rows, kind="examples", whole=False, labelled=False) if rows else None


def _rows_made_of_source(batches: list[SampledBatch], facts: DatasetFacts) -> Iterator[bool]:
    """Yield, for each row that was drawn, whether it is made of the source examples."""
    for batch in batches:
        ids = ids_in(batch.inputs)
        if batch.features and all(map(is_tokenized, batch.features)):
            for row in batch.features:
                yield is_made_of_source(row, facts)
        elif ids is not None:
            real = ~padding_of(batch.inputs, ids, facts.hints.pad)
            for row, kept in zip(ids, real, strict=True):
                yield bool(lengths_in_source(row[kept].tolist(), facts))


def _mismatch(matches: list[bool], consequence: str) -> Finding:
    message = f"{matches.count(False)} of the {len(matches)} rows drawn are not made of the source's tokens."
    return finding("source-unusable", f"{message} {consequence}", fix=COMPLETE_THE_SOURCE)

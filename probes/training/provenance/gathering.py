"""Drawing a phase's batches, together with the best account there is of their examples."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...codes import finding
from ...errors import quote_without_data
from ...layout.align import unmasked
from ...layout.media.placeholders import has_media
from ...results import Finding
from ...runtime import introspect
from ..adapters import adapter_for
from ..adapters.answers import Setup
from ..hf.sampling import SampledBatch, collated_columns, draw, each_alone
from .blanks import may_mark_boundaries
from .boundaries import Boundaries
from .chats import ChatShape
from .doubts import COMPLETE_THE_SOURCE
from .examples import Examples
from .marks import marks_of
from .padding import padding_of
from .rows import SUPERVISION, is_tokenized
from .sources import found_examples, generates, given_examples


def tokenizer_of(trainer: Any) -> Any:
    found = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    return getattr(found, "tokenizer", found)


def gather(
    trainer: Any, dataset: Any, source: Any, setup: Setup, *, training: bool, causal: bool | None
) -> tuple[list[SampledBatch], Boundaries, list[Finding]]:
    """The caller's source stands if the rows are made of it, and otherwise the framework's own."""
    adapter = adapter_for(trainer)
    tokenizer = tokenizer_of(trainer)
    notes = list[Finding]()

    def attempt(work: Any, whose: str) -> Any:
        try:
            return work()
        except Exception as error:
            notes.append(finding("source-unusable", f"{whose} could not be used. {quote_without_data(error)}"))
            return None

    own = f"The examples that {adapter.NAME} packed"
    found = attempt(lambda: adapter.find_source(trainer, dataset, training=training), own)
    is_copy = found is not None and found.watched is not None
    drawn = draw(trainer, found.watched if is_copy else dataset, training=training, is_copy=is_copy)
    features = [feature for entry in drawn for feature in entry.features]
    core = introspect.find_core(trainer.model)
    marks = marks_of(tokenizer, getattr(core, "config", None), features)
    if causal is None:
        causal = introspect.declared_causal(core) is not False
    boundaries = Boundaries(None, setup.packs, setup.limit, marks, ChatShape(tokenizer), causal)
    boundaries.source_given = source is not None
    boundaries.supervision = collated_columns(trainer, SUPERVISION)
    boundaries.batches_are_marked = any(may_mark_boundaries(entry.inputs) for entry in drawn)
    examples = _made_by_the_collator(trainer, drawn)
    if examples is not None:
        return drawn, replace(boundaries, examples=examples), []
    if source is not None:
        given = replace(boundaries, examples=attempt(lambda: given_examples(trainer, source, tokenizer), "The source"))
        matches = list(_matches(given, drawn)) if given.examples is not None else []
        if any(matches) or (given.examples is not None and generates(trainer)):
            notes = [] if all(matches) else [_mismatch(matches, "Those rows were judged without it.")]
            return drawn, replace(given, source_failed=not all(matches)), notes
        if given.examples is not None:
            notes.append(_mismatch(matches, "It was not used."))
    examples = attempt(lambda: found_examples(found, features), own)
    is_vouched_for = examples is not None and examples.kind != "tokens"
    return drawn, replace(boundaries, examples=examples, source_failed=source is not None and not is_vouched_for), notes


def _made_by_the_collator(trainer: Any, drawn: list[SampledBatch]) -> Examples | None:
    """A vision collator is handed raw rows, each one example or one pair, and tokenizes them itself."""
    features = [feature for entry in drawn for feature in entry.features]
    is_raw = all(isinstance(each, Mapping) and not is_tokenized(each) for each in features)
    if not is_raw or not any(has_media(entry.inputs) for entry in drawn):
        return None
    rows = [
        {"input_ids": ids[real]}
        for entry in drawn
        for batch in next(each_alone(trainer, entry))
        for ids, real in zip(batch["input_ids"].cpu(), unmasked(batch, batch["input_ids"]), strict=True)
    ]
    return Examples(rows, kind="examples", whole=False, labelled=False) if rows else None


def _matches(boundaries: Boundaries, drawn: list[SampledBatch]) -> Iterator[bool]:
    """For each row that was drawn, whether it is made of the source examples."""
    for entry in drawn:
        ids = entry.inputs.get("input_ids") if isinstance(entry.inputs, Mapping) else None
        if entry.features and all(map(is_tokenized, entry.features)):
            yield from map(boundaries.knows, entry.features)
        elif ids is not None and getattr(ids, "ndim", 0) == 2:
            real = ~padding_of(entry.inputs, ids.cpu(), boundaries.marks.pad)
            yield from (
                bool(boundaries.in_source(row[kept].tolist())) for row, kept in zip(ids.cpu(), real, strict=True)
            )


def _mismatch(matches: list[bool], consequence: str) -> Finding:
    message = f"{matches.count(False)} of the {len(matches)} rows drawn are not made of the source's tokens."
    return finding("source-unusable", f"{message} {consequence}", fix=COMPLETE_THE_SOURCE)

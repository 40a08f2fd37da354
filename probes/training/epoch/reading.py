"""What the audit makes of one batch."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...layout.layout import Layout
from ...layout.roles import IGNORED
from ...layout.trl_tree import has_chains, has_wrong_chains
from ..batches import SampledBatch
from ..provenance.basis import SOURCE, Basis
from ..provenance.batch_examples import batch_lengths
from ..provenance.columns import answers_in, ids_in
from ..provenance.facts import DatasetFacts
from .kinds import Trait, end_phrases, form_of, shape_phrases
from .labels import changed_labels, label_doubts, source_doubts, targets_in
from .marks import mark_doubts, marks_in
from .spans import ExampleSpans, PathSpans, spans_of
from .tree_doubts import tree_label_doubts, tree_mark_doubts

#: The trait of a packed batch in which the audit finds nothing to compare with the true boundaries.
UNMARKED = "no position_ids, offsets or mask that show its boundaries"
_UNLIKE_SOURCE = "tokens that are not the source's"


@dataclass(frozen=True, eq=False)
class Reading:
    """A batch, its examples and its traits. `spans` is None where it holds no `input_ids` that can be read."""

    batch: SampledBatch
    traits: frozenset[Trait]
    spans: ExampleSpans | None = None
    basis: Basis = Basis()
    #: Whether its rows hold prompts and answers, or several texts, of which it is made anew.
    is_of_answers: bool = False

    @property
    def is_packed(self) -> bool:
        return self.spans is not None and self.spans.is_packed


def read_batch(batch: SampledBatch, facts: DatasetFacts) -> Reading:
    """Find a batch's examples, and compare its marks and labels with them."""
    try:
        return _read(batch, facts) if facts.phase.calls_in is None else _read_calls(batch, facts)
    except Exception:  # A batch may hold anything under a familiar name. It is then counted as not audited.
        return _unread(batch)


def _unread(batch: SampledBatch) -> Reading:
    return Reading(batch, frozenset([Trait.of_form(form_of(batch.inputs))]))


def _read_calls(batch: SampledBatch, facts: DatasetFacts) -> Reading:
    """Read a batch that holds several model calls, such as one for each column of texts. Its spans are the first's."""
    assert facts.phase.calls_in is not None
    form = form_of(batch.inputs)
    traits = {Trait.of_form(form)}
    spans_by_call = []
    for arguments, owner in facts.phase.calls_in(batch):
        spans = ExampleSpans.of(arguments["input_ids"].numpy(), owner)
        spans_by_call.append(spans)
        traits.update(Trait(phrase, (form, spans.is_packed)) for phrase in shape_phrases(spans, facts.thresholds))
        traits.update(Trait(doubt, form, is_doubt=True) for doubt in argument_doubts(arguments, spans, causal=False))
    return Reading(batch, frozenset(traits), spans_by_call[0], is_of_answers=True)


def _read(batch: SampledBatch, facts: DatasetFacts) -> Reading:
    inputs = batch.inputs
    ids = ids_in(inputs)
    if ids is None or facts.phase.generates:
        return _unread(batch)
    lengths, basis = batch_lengths(inputs, batch, facts)
    spans = spans_of(ids.numpy(), lengths)
    is_of_answers = any(answers_in(row) and "input_ids" not in row for row in batch.features[:1])
    if is_of_answers:
        basis = Basis()
    doubts = []
    source = facts.source
    if source is not None and source.whole and basis.origins - {SOURCE}:
        doubts.append(_UNLIKE_SOURCE)
    if facts.phase.own_doubts is not None:
        doubts += facts.phase.own_doubts(batch, _layout_of(spans))
    targets = targets_in(inputs, spans) if facts.causal else None
    if isinstance(spans, PathSpans):
        doubts += tree_label_doubts(inputs, spans, batch)
    elif targets is not None:
        trained = targets != IGNORED
        doubts += source_doubts(trained, spans, batch, facts)
        if not doubts and not (trained & spans.inside).any():  # It has no loss, and so no gradient to probe.
            return Reading(batch, frozenset(), spans, basis)
    form = form_of(inputs)
    marks = list(marks_in(inputs, spans))
    doubts += _doubts(inputs, marks, targets, spans, causal=facts.causal)
    phrases = list(shape_phrases(spans, facts.thresholds))
    if spans.is_packed and not marks:
        phrases += [UNMARKED, *end_phrases(spans, facts.hints.ends)]
    traits = {Trait.of_form(form)}
    traits.update(Trait(phrase, (form, spans.is_packed)) for phrase in phrases)
    traits.update(Trait(doubt, form, is_doubt=True) for doubt in doubts)
    return Reading(batch, frozenset(traits), spans, basis, is_of_answers or facts.phase.packs_trees)


def call_traits(
    arguments: Mapping[str, Any], spans: ExampleSpans | None, facts: DatasetFacts, batch: object = None
) -> frozenset[Trait]:
    """Return the traits of a model call that was made for `batch`. Without `spans`, only its form is looked at."""
    form = ("call", form_of(arguments))
    doubts: list[str] = []
    if spans is not None:
        doubts += argument_doubts(arguments, spans, causal=facts.causal)
        with suppress(Exception):  # A call may hold anything under a familiar name.
            doubts += changed_labels(arguments, batch)
    return frozenset([Trait.of_form(form), *(Trait(doubt, form, is_doubt=True) for doubt in doubts)])


def argument_doubts(arguments: Mapping[str, Any], spans: ExampleSpans, *, causal: bool) -> list[str]:
    """Return how a call's marks and labels disagree with its examples."""
    targets = targets_in(arguments, spans) if causal else None
    doubts: list[str] = []
    with suppress(Exception):  # A call may hold anything under a familiar name.
        doubts += _doubts(arguments, list(marks_in(arguments, spans)), targets, spans, causal=causal)
        if isinstance(spans, PathSpans):
            doubts += tree_label_doubts(arguments, spans, None)
    return doubts


def _layout_of(spans: ExampleSpans) -> Layout:
    return spans.layout if isinstance(spans, PathSpans) else Layout.parse(spans.as_lengths, spans.ids.shape)


def _doubts(
    inputs: Mapping[str, Any],
    marks: list[tuple[str, Any]],
    targets: np.ndarray | None,
    spans: ExampleSpans,
    *,
    causal: bool,
) -> Iterator[str]:
    """Yield the doubts that need no source."""
    if has_chains(inputs) and has_wrong_chains(inputs, _layout_of(spans)):
        yield "a tree_kv_index that does not follow its paths"
    if isinstance(spans, PathSpans):
        yield from tree_mark_doubts(marks, spans.layout)
        return
    yield from mark_doubts(marks, spans, causal=causal)
    if targets is not None:
        yield from label_doubts(targets, spans)
    if spans.has_repeats(spans.owner.ravel()):
        yield "a mask that hides tokens inside an example"

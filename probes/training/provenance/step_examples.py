"""Building the `Provenance` of a recorded step."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from ...layout.align import examples_of
from ...layout.layout import Layout
from ...layout.modes import Batch
from ..batches import SampledBatch
from ..recording import RecordedStep
from .basis import ROWS, SOURCE, Basis
from .batch_examples import batch_lengths
from .columns import DatasetRow, LabelledExample, answers_in, expected_loss_mask, ids_in, tokens_in, unpadded_rows
from .dataset_rows import lengths_in_source
from .facts import DatasetFacts
from .provenance import Provenance
from .repacking import packed_row


def step_provenance(
    step: RecordedStep, window: Sequence[SampledBatch], first_call: Batch, facts: DatasetFacts
) -> Provenance:
    """Return the provenance of a step that ran on the first batch of `window`, and gave its model `first_call`.

    Only that batch bears on the verdict's doubts. The others are for the loss.
    """
    generated = step.inputs is not None and (facts.phase.generates or step.recorder.generated)
    if generated:
        rows = [row for inputs in step.buffered or [step.inputs] for row in unpadded_rows(inputs)]
        provenance = _of_padded_rows(rows, facts)
        if provenance.examples:
            return replace(provenance, generated=True, window=window)
    parts = [_of_batch(window[0], first_call, facts)]
    parts += [_of_batch(batch, None, facts) for batch in window[1:]]
    return replace(
        parts[0],
        examples=[example for part in parts for example in part.examples],
        generated=generated,
        window=window,
        rows=[rows for part in parts for rows in part.rows],
        wanted=[labelled for part in parts for labelled in part.wanted],
    )


def _without_examples(facts: DatasetFacts) -> Provenance:
    hints = facts.hints
    return Provenance([], 0, hints.eos, hints.pad, fillers=hints.eos | hints.pad | hints.bos)


def _of_batch(batch: SampledBatch, model_inputs: Batch | None, facts: DatasetFacts) -> Provenance:
    """Return the provenance of one batch. `model_inputs` are what the step made of it, if it was run."""
    if facts.phase.packs_trees:
        return _of_tokens(batch.inputs, batch, facts)
    rows = [packed_row(feature, group, facts) for feature, group in batch.grouped]
    has_ids = ids_in(batch.inputs) is not None
    padded_rows = [] if has_ids else list(unpadded_rows(batch.inputs))
    if batch.features and all(map(answers_in, batch.features)) and not any(row.layout for row in rows):
        provenance = _of_padded_rows(batch.features, facts)
    elif any(map(answers_in, padded_rows)):
        provenance = _of_padded_rows(padded_rows, facts)
        provenance = replace(provenance, count=len(batch.features) or len(provenance.examples))
    elif has_ids:
        provenance = _of_tokens(batch.inputs, batch, facts)
    elif model_inputs is not None:
        provenance = _of_tokens(model_inputs, batch, facts)
    else:
        provenance = _without_examples(facts)
    basis = provenance.basis
    for row in rows:
        basis |= row.basis
    wanted = [labelled for row in rows for labelled in row.labelled_examples()]
    return replace(provenance, basis=basis, rows=[rows], wanted=[*wanted, *provenance.wanted])


def _of_tokens(inputs: Batch, batch: SampledBatch, facts: DatasetFacts) -> Provenance:
    lengths, basis = batch_lengths(inputs, batch, facts)
    ids = inputs["input_ids"].cpu()
    examples = [alignment.example for alignment in examples_of(ids, Layout.parse(lengths, ids.shape))]
    provenance = replace(_without_examples(facts), examples=examples, count=len(examples))
    return replace(provenance, ids=ids, lengths=lengths, basis=basis)


def _of_padded_rows(rows: Sequence[DatasetRow], facts: DatasetFacts) -> Provenance:
    """Return the provenance of preference or generated rows, which the step itself joins into model inputs."""
    limit = facts.phase.setup.limit
    labelled: list[LabelledExample] = []
    basis = Basis()
    for example, loss_mask in _examples_in(rows):
        lengths = lengths_in_source(list(example), facts)
        basis |= Basis.of(SOURCE if lengths else ROWS)
        if lengths and len(lengths) > 1:  # It was joined from several.
            labelled += [(example[start:end], None) for start, end in pairwise([0, *accumulate(lengths)])]
            continue
        labelled.append((example, loss_mask))
        if limit and len(example) > limit:  # The step may cut it at either end.
            labelled += [(example[:limit], None), (example[-limit:], None)]
    examples = [example for example, _ in labelled]
    return replace(_without_examples(facts), examples=examples, count=len(rows), basis=basis, wanted=labelled)


def _examples_in(rows: Iterable[DatasetRow]) -> list[LabelledExample]:
    examples = []
    for row in rows:
        answers = answers_in(row)
        ids = tokens_in(row, "input_ids")
        if answers:
            examples += answers
        elif ids:
            examples.append((ids, expected_loss_mask(ids, tokens_in(row, "labels"))))
    return examples

"""The examples in a collated batch: those of its dataset rows, or else what the batch itself shows.

A batch that is made of neither goes by its `position_ids`; else by EOS, if the phase is packed or the collator joined
rows; else each row is one example. The paths of a tree are found by their tokens, in any order of the branches, and its
mask and positions only break ties.
"""

from functools import reduce
from operator import or_

import numpy as np
import torch
from torch import Tensor

from ...errors import CannotProbe
from ...layout.align import find_rows
from ...layout.boundary_marks import example_starts
from ...layout.layout import Layout, Lengths
from ...layout.modes import Batch
from ...layout.tree_align import TreeFinder
from ..batches import SampledBatch
from .basis import CLAIMS, EOS, SOURCE, Basis
from .columns import answers_in, ids_in
from .dataset_rows import example_lengths, has_untrained_turns, lengths_in_source, owner_from_lengths, row_owner
from .facts import DatasetFacts
from .padding import has_square_mask, is_among, marked_span, padding_of, with_added_tokens, with_openers


def batch_lengths(inputs: Batch, batch: SampledBatch, facts: DatasetFacts) -> tuple[Lengths, Basis]:
    """Return `Paths` where the rows of `batch` share tokens in `inputs`, and otherwise what `batch_owner` does."""
    ids = ids_in(inputs)
    if ids is not None and facts.phase.packs_trees:
        layout = TreeFinder(batch.row_tokens).layout_in(inputs, ids, holds_all=True)
        if layout is None:
            raise CannotProbe("The rollouts could not be found in their batch. Use probes.check, and pass the Paths.")
        return layout.as_lengths, Basis.of(SOURCE)
    tree = None if ids is None or not facts.causal else _tree_of_rows(inputs, ids, batch, facts)
    return tree or batch_owner(inputs, batch, facts)


def _tree_of_rows(inputs: Batch, ids: Tensor, batch: SampledBatch, facts: DatasetFacts) -> tuple[Lengths, Basis] | None:
    """Return the paths of the rows' examples, if the batch is too short to hold them apart, and is a tree of them."""
    spans = batch.row_spans if inputs is batch.inputs else None
    if spans is not None and not _has_other_text(ids, spans, facts):
        return None
    examples: list[list[int]] = []
    for row, tokens in zip(batch.features, batch.row_tokens, strict=True):
        examples += [tokens] if tokens else [list(example) for example, _ in answers_in(row)]
    cut = [example[: facts.phase.setup.limit] for example in examples]
    size = int((~padding_of(inputs, ids, facts.hints.pad)).sum())
    is_masked = has_square_mask(inputs, ids.shape[1])  # It may hide padding of any id.
    readings = [examples] if cut == examples else [examples, cut]
    for candidates in readings:
        if sum(map(len, candidates)) <= size and not is_masked:
            return None
        layout = TreeFinder(candidates, facts.hints.pad).layout_in(inputs, ids, holds_all=True)
        if layout is not None and layout.is_tree:
            owners = [row_owner(row, facts) for row in batch.features if "input_ids" in row]
            basis = reduce(or_, (basis for _, basis in owners), Basis())
            return layout.as_lengths, basis | Basis(is_ambiguous=any(owner.max() > 0 for owner, _ in owners))
    return None


def batch_owner(inputs: Batch, batch: SampledBatch, facts: DatasetFacts) -> tuple[Tensor, Basis]:
    """Return [rows, tokens] example numbers, with -1 for padding. `inputs` were made of the rows of `batch`.

    They come from the first of these that the inputs are made of: those rows, the source, or only themselves.
    """
    if not isinstance(inputs.get("input_ids"), Tensor):
        raise CannotProbe("The model is not given input_ids. Use probes.capture, and pass the lengths.")
    ids = inputs["input_ids"].cpu()
    spans = batch.row_spans if inputs is batch.inputs else find_rows(batch.row_tokens, ids)
    if spans is not None and (facts.source is None or not _has_other_text(ids, spans, facts)):
        return _by_dataset_rows(inputs, ids, batch, spans, facts)
    real = ~padding_of(inputs, ids, facts.hints.pad)
    rows = [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
    if all(lengths_in_source(row, facts) for row in rows):
        return _by_source(inputs, ids, real, facts)
    if spans is not None:
        return _by_dataset_rows(inputs, ids, batch, spans, facts)
    return _by_own_marks(inputs, ids, real, len(batch.features), facts)


def _has_other_text(ids: Tensor, spans: list[slice], facts: DatasetFacts) -> bool:
    """Return whether the batch has ordinary tokens outside its rows. A collator may hold examples over for later."""
    if sum(span.stop - span.start for span in spans) == ids.numel():
        return False
    is_outside = np.ones(ids.numel(), dtype=bool)
    for span in spans:
        is_outside[span] = False
    hints = facts.hints
    return bool(set(ids.numpy().ravel()[is_outside].tolist()) - hints.pad - hints.ends - hints.bos)


def batch_layout(batch: SampledBatch, facts: DatasetFacts) -> tuple[Layout | None, Basis]:
    """Return the layout of a batch as it was drawn. None where its rows hold no `input_ids`, or it has none."""
    if any(answers_in(row) and "input_ids" not in row for row in batch.features[:1]):
        return None, Basis()
    try:
        lengths, basis = batch_lengths(batch.inputs, batch, facts)
        return Layout.parse(lengths, batch.inputs["input_ids"].shape), basis
    except Exception:  # A batch may be any object. If the step's own cannot be read, that is reported.
        return None, Basis()


def count_examples(batch: SampledBatch, layout: Layout | None) -> int:
    if layout is not None:
        return layout.count
    return sum(len(answers_in(row)) or 1 for row in batch.features)


def _by_dataset_rows(
    inputs: Batch, ids: Tensor, batch: SampledBatch, spans: list[slice], facts: DatasetFacts
) -> tuple[Tensor, Basis]:
    hints = facts.hints
    owner = np.full(ids.numel(), -1)
    bases = set()
    is_square = has_square_mask(inputs, ids.shape[1])
    for row, span in zip(batch.features, spans, strict=True):
        numbers, row_basis = row_owner(row, facts, first=span.start)  # No two rows then share a number.
        if numbers[-1] < 0 and not is_square:
            # Padding that nothing marks is read and trained as it is unpacked, so it goes with the example before it.
            marked = marked_span(row, hints.pad)
            numbers[marked] = np.maximum.accumulate(numbers[marked])
        owner[span] = numbers[: span.stop - span.start]
        bases.add(row_basis)
    basis = reduce(or_, bases)
    return with_added_tokens(torch.from_numpy(owner).view(ids.shape), inputs, ids, hints.eos, hints.pad, spans), basis


def _by_source(inputs: Batch, ids: Tensor, real: Tensor, facts: DatasetFacts) -> tuple[Tensor, Basis]:
    """Take the batch's own rows as the dataset's, as where the collator tokenizes."""
    owner = torch.full(ids.shape, -1)
    basis = Basis()
    for number, kept in enumerate(real):
        tokens = ids[number, kept]
        lengths, row_basis = example_lengths({"input_ids": tokens}, slice(0, len(tokens)), facts)
        owner[number, kept] = torch.from_numpy(owner_from_lengths(lengths))
        basis |= row_basis
    return with_openers(owner, inputs.get("position_ids"), ids, facts.hints.eos), basis


def _by_own_marks(
    inputs: Batch, ids: Tensor, real: Tensor, dataset_rows: int, facts: DatasetFacts
) -> tuple[Tensor, Basis]:
    """Trust the batch's positions, or its EOS tokens. Only the number of examples can be checked."""
    basis = Basis.of(CLAIMS)
    starts = restarts(inputs.get("position_ids"), real)
    if not starts.any() and (facts.packs or dataset_rows > len(ids)):
        starts[:, 1:] = is_among(ids[:, :-1], facts.hints.ends)
        basis |= Basis.of(EOS)
    owner = starts.cumsum(1).masked_fill(~real, -1)
    count = int((starts & real).sum()) + len(ids)
    is_count_explained = count % dataset_rows == 0 if dataset_rows else count > len(ids)
    is_ambiguous = not (facts.packs or is_count_explained) or _may_be_joined(inputs, ids, owner, facts)
    return owner, basis | Basis(is_ambiguous=is_ambiguous)


def restarts(positions: object, real: Tensor) -> Tensor:
    """Return True where these positions start an example that is not the first of its row."""
    if not isinstance(positions, Tensor) or positions.shape != real.shape:
        return torch.zeros_like(real)
    starts = example_starts(real.numpy(), positions=[positions.double().numpy(force=True)])
    return torch.from_numpy(starts & ~example_starts(real.numpy()))


def _may_be_joined(inputs: Batch, ids: Tensor, owner: Tensor, facts: DatasetFacts) -> bool:
    """Return whether what the batch calls one example has the special tokens of several."""
    hints = facts.hints
    if hints.chunked and not hints.opened and not facts.packs:
        return True
    if not facts.causal:
        return False
    labels = inputs.get("labels")
    flat_labels = labels.cpu().flatten() if isinstance(labels, Tensor) and labels.shape == ids.shape else None
    for tokens in Layout.parse(owner, owner.shape).tokens:
        example = ids.flatten()[tokens].tolist()
        if len(hints.cut(example)) == 1 or facts.chats.is_one_chat(example):
            continue
        if flat_labels is None or not has_untrained_turns(example, flat_labels[tokens].tolist(), hints):
            return True
    return False

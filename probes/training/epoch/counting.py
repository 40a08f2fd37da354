"""Choosing what the examples are counted in, and against: an epoch's batches or the dataset's rows, and the source.

With no source, the dataset's rows are counted, which shows a sampler or a collator that loses some. Where TRL or a
framework holds a part of the source, that part is counted. Nothing can be counted for a stream of over 5,000 examples,
a dataset that is tokenized as it is read and has no `source=`, or ranks with a source each.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from ...codes import finding
from ...evidence import Evidence
from ...measures import not_covered, probed
from ...runtime.distributed.lockstep import from_every_rank
from ..provenance.dataset_rows import row_owner
from ..provenance.facts import DatasetFacts
from ..provenance.source import SourceExamples, framework_examples
from ..provenance.tables import claimed_pieces, is_table
from .accounting import DataAccount
from .ledger import Ledger, fates_of, without_added_tokens
from .overflow import overflow_findings
from .spans import ExampleSpans
from .sweep import Sweep, Totals

_PART = "whether each example is trained once"
_ROW_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths")


def count_examples_of(sweep: Sweep, totals: Totals, facts: DatasetFacts, seconds: float | None) -> Evidence:
    """Account for the source examples. `totals` are those of all ranks, and every rank must call this."""
    has_source = facts.source is not None and facts.source.whole
    dataset = facts.phase.dataset
    in_batches = totals.is_whole_epoch and totals.can_count
    source = None
    if has_source:
        source = _packers_input(facts)
    elif in_batches and _is_in_memory(dataset):
        source = SourceExamples(dataset, labelled=False)

    ledger = _ledger_of_all_ranks(sweep.pieces, source, facts) if in_batches else None
    if source is None:
        return _not_counted(totals, facts)

    def judged(ledger: Ledger, *, in_batches: bool) -> Evidence:
        fates = fates_of(ledger, source.index, facts.hints)
        account = DataAccount(fates, source, facts, totals, of_rows=not has_source, in_batches=in_batches)
        findings = list(account.findings(lambda: _held_out(facts)))
        where = "batches" if in_batches else "rows of the dataset"
        note = f"Every source example was looked for in the {where}."
        if not has_source:
            findings += overflow_findings(facts)
            note = "The dataset's rows were counted. To count the examples before packing, pass source=."
        return Evidence.from_findings("data", findings, measures=account.measures(), coverage=[probed(_PART, note)])

    counted = None if ledger is None else judged(ledger, in_batches=True)
    # What the sampler is excused for could hide what the packer did, so the rows are then counted as well.
    is_settled = counted is not None and (_has_error(counted) or not _has_strays(counted))
    if is_settled or not (has_source and totals.can_count and _is_in_memory(dataset)):
        return counted or _not_counted(totals, facts)
    pieces = _pieces_in_time(dataset, facts, seconds)
    if pieces is None:
        gap = not_covered(_PART, "Counting them took too long. Pass audit_all=True, or --audit-all.")
        return counted or Evidence.from_findings("data", overflow_findings(facts), coverage=[gap])
    in_rows = judged(Ledger.of(pieces, source.index, facts.hints), in_batches=False)
    return in_rows if counted is None or _has_error(in_rows) else counted


def _has_error(evidence: Evidence) -> bool:
    return any(item.severity == "error" for item in evidence.findings)


def _has_strays(evidence: Evidence) -> bool:
    return bool(evidence.measures["lost"] or evidence.measures["repeated"])


def _not_counted(totals: Totals, facts: DatasetFacts) -> Evidence:
    findings = overflow_findings(facts)
    if totals.can_count and (facts.packs or totals.examples > totals.rows):
        message = "Lost or repeated examples were not counted. That needs a whole epoch, and all the source examples."
        fix = None if facts.source_given else "Pass source=, or --source FILE."
        findings.append(finding("not-counted", message, fix=fix))
    return Evidence.from_findings("data", findings)


def _is_in_memory(dataset: object) -> bool:
    """Return whether it is tokenized, and gives the same rows each time that it is read."""
    if type(dataset) in (list, tuple):
        return all(isinstance(row, Mapping) and "input_ids" in row for row in dataset)  # type: ignore[attr-defined]
    return is_table(dataset)


def _packers_input(facts: DatasetFacts) -> SourceExamples | None:
    """Return the source; or the part of it that the framework was given, where it has kept that."""
    source = facts.source
    if source is None or facts.unused_source is None or not facts.unused_source.whole:
        return source
    own = framework_examples(facts.unused_source, [])
    if own is None:
        return source
    copies = source.index.copies
    for example in own.index.copies:
        if not any(key in copies for _, key in without_added_tokens(example, facts.hints)):
            return source
    return own


def _ledger_of_all_ranks(pieces: Counter[bytes], source: SourceExamples | None, facts: DatasetFacts) -> Ledger | None:
    """Add up the ranks' ledgers. None where they do not have one source, as when each has its own part of the data."""
    checksum = None if source is None else (len(source.index), int(source.index.tokens.sum()))
    if len(set(from_every_rank(checksum))) > 1 or source is None:
        return None
    first, *others = from_every_rank(Ledger.of(pieces, source.index, facts.hints))[:: facts.phase.ranks_per_batch]
    for other in others:
        first.merge(other)
    return first


def _pieces_in_time(dataset: Any, facts: DatasetFacts, seconds: float | None) -> Counter[bytes] | None:
    """Count the pieces in the dataset's rows. Return None as soon as it is clear that this would take too long."""
    pieces: Counter[bytes] = Counter()
    if is_table(dataset) and facts.source is not None:
        pieces, dataset = _plain_pieces(dataset, facts.source, facts)
    start = time.perf_counter()
    for rows_done, of_row in enumerate(_pieces_by_row(dataset, facts), 1):
        pieces.update(of_row)
        spent = time.perf_counter() - start
        if seconds is not None and spent > seconds / 10 and spent * len(dataset) / rows_done > seconds:
            return None
    return pieces


def _plain_pieces(table: Any, source: SourceExamples, facts: DatasetFacts) -> tuple[Counter[bytes], Any]:
    """Count the rows that hold whole source examples just where they claim to. Also return the other rows."""
    copies = source.index.copies

    def is_example(piece: bytes) -> bool:
        if not piece or piece in copies:
            return bool(piece)
        return any(key in copies for _, key in without_added_tokens(piece, facts.hints))

    pieces = []
    others = []
    for number, claimed in enumerate(claimed_pieces(table)):
        if all(map(is_example, claimed)):
            pieces += claimed
        else:
            others.append(number)
    return Counter(pieces), table.select(others, keep_in_memory=True, new_fingerprint="probes")


def _pieces_by_row(dataset: Any, facts: DatasetFacts) -> Iterator[list[bytes]]:
    if is_table(dataset):
        dataset = dataset.select_columns([name for name in _ROW_COLUMNS if name in dataset.column_names])
        dataset = dataset.with_format("numpy")
    for row in dataset:
        ids = np.asarray(row["input_ids"]).reshape(1, -1)
        yield ExampleSpans.of(ids, row_owner(row, facts)[0]).pieces if ids.size else []


def _held_out(facts: DatasetFacts) -> set[bytes]:
    """Return the examples of the loop's other datasets. One source may have been divided among them."""
    examples: set[bytes] = set()
    for dataset in filter(_is_in_memory, facts.phase.other_datasets):
        for piece in chain.from_iterable(_pieces_by_row(dataset, facts)):
            examples.update(key for _, key in without_added_tokens(piece, facts.hints))
    return examples

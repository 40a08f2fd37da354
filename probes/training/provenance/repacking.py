"""A dataset's packed rows, taken apart into their examples, with the source's labels in place of the pack's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...layout.align import Tokens
from ...layout.layout import Layout
from ...layout.roles import IGNORED, role
from ...layout.unpack import repacked
from .basis import Basis
from .columns import LOSS_COLUMNS, LabelledExample, expected_loss_mask, like, per_token, tokens_in
from .dataset_rows import row_owner
from .facts import DatasetFacts

#: The columns that a packer makes afresh.
_PACKERS_OWN = ("input_ids", "attention_mask", "position_ids", "seq_idx", "seq_lengths")


@dataclass(frozen=True, eq=False)
class PackedRow:
    """One row of the dataset. `layout` is None where it is not made of `input_ids`."""

    feature: Any
    layout: Layout | None = None
    #: Whether its labels are known to be the source's.
    from_source: bool = True
    #: Which list it came in, where the collator gets lists of lists.
    group: int | None = None
    #: The columns that say which tokens are trained, which the source has and the packer dropped.
    lost_columns: tuple[str, ...] = ()
    basis: Basis = Basis()

    @property
    def count(self) -> int:
        return 1 if self.layout is None else self.layout.count

    def labelled_examples(self) -> Iterator[LabelledExample]:
        if self.layout is None:
            return
        ids = tokens_in(self.feature, "input_ids") or ()
        labels = tokens_in(self.feature, "labels") or ()
        for span in _example_spans(self.layout):
            own_labels = labels[span] if len(labels) == len(ids) else None
            yield ids[span], expected_loss_mask(ids[span], own_labels)


#: An example, by its row and its number there.
RowPiece = tuple[PackedRow, int]


class _InSource(NamedTuple):
    #: Where in its row an example's own tokens are.
    span: slice
    #: The source's columns at each place that holds those tokens.
    copies: list[dict[str, list[Any]]]

    def values_of(self, name: str) -> list[list[Any]]:
        return [columns[name] for columns in self.copies if name in columns]


def packed_row(feature: object, group: int | None, facts: DatasetFacts) -> PackedRow:
    """Find the examples of a dataset's row, and put the source's labels and masks in place of the row's own."""
    if not isinstance(feature, Mapping):
        return PackedRow(feature, group=group)
    ids = tokens_in(feature, "input_ids")
    if not ids:
        return PackedRow(feature, group=group)
    owner, basis = row_owner(feature, facts)
    layout = Layout.parse(owner[None], (1, len(owner)))
    examples = [_find_in_source(ids, span, facts) for span in _example_spans(layout)]
    row = dict(feature)

    missing = [name for name in facts.phase.loss_columns if row.get(name) is None]
    lost = tuple(name for name in missing if any(example.values_of(name) for example in examples))
    for name in lost:
        row[name] = like(row["input_ids"], _rebuilt_column(name, ids, layout, examples))

    columns = {name: per_token(value, len(ids)) for name, value in row.items() if name not in _PACKERS_OWN}
    # A packer may move its columns one token back, for a loss that does not shift them.
    packer_shifts = any(column and _are_next_ids(ids, column) for column in columns.values())
    has_packs_labels = False
    for name, column in columns.items():
        if column is None:
            continue
        if not all(example.values_of(name) for example in examples):
            has_packs_labels |= name in LOSS_COLUMNS
            continue
        has_packs_labels |= _are_next_ids(ids, column)  # Each example's last target is still the pack's.
        _restore_column(column, name, ids, examples, packer_shifts=packer_shifts)
        if isinstance(row[name], list):
            row[name] = column
        else:
            row[name] = like(row[name], torch.as_tensor(row[name]).new_tensor(column))
    return PackedRow(row, layout, layout.count == 1 or not has_packs_labels, group, lost, basis)


def _example_spans(layout: Layout) -> list[slice]:
    return [slice(int(tokens[0]), int(tokens[-1]) + 1) for tokens in layout.tokens]


def _find_in_source(ids: Tokens, span: slice, facts: DatasetFacts) -> _InSource:
    """Find an example of a row in the source, with or without the BOS and EOS that a packer may have added."""
    if facts.source is None:
        return _InSource(span, [])
    starts = [span.start]
    if ids[span.start] in facts.hints.bos:
        starts.append(span.start + 1)
    stops = [span.stop]
    if ids[span.stop - 1] in facts.hints.ends:
        stops.append(span.stop - 1)
    for start, stop in product(starts, stops):
        copies = facts.source.columns_at(ids[start:stop]) if start < stop else []
        if copies:
            return _InSource(slice(start, stop), copies)
    return _InSource(span, [])


def _rebuilt_column(name: str, ids: Tokens, layout: Layout, examples: list[_InSource]) -> Tensor:
    """Rebuild labels or a loss mask that the source has and the packer dropped. Tokens that it added are trained."""
    real = layout.real[0]
    column = torch.tensor(ids).masked_fill(~real, IGNORED) if name == "labels" else real.long()
    values = column.tolist()
    for span, copies in examples:
        if copies and name in copies[0]:
            values[span] = copies[0][name]
    return torch.tensor(values)


def _restore_column(
    column: list[Any], name: str, ids: Tokens, examples: list[_InSource], *, packer_shifts: bool
) -> None:
    """Write the source's values into `column`, for each example where it holds those of no copy in the source.

    What an example holds at the token that has no target, or is none, is the packer's business.
    """
    holds_targets = _are_next_ids(ids, column)
    source_holds_targets = _are_next_ids(ids[examples[0].span], examples[0].values_of(name)[0])
    for example in examples:
        in_place = slice(example.span.start + 1, example.span.stop)
        shifted = slice(example.span.start, example.span.stop - 1)
        if holds_targets and not source_holds_targets:
            places = [shifted]
        elif packer_shifts and not holds_targets:
            places = [in_place, shifted]
        else:
            places = [in_place]
        candidates = [values[1:] for values in example.values_of(name)]
        if not any(column[place] in candidates for place in places):
            column[places[-1]] = candidates[0]


def _are_next_ids(ids: Tokens, column: list[Any]) -> bool:
    """Return whether most of the column's labels are the token that follows."""
    if not all(type(value) is int for value in column) or len(set(column)) <= 2:
        return False
    labelled = sum(value != IGNORED for value in column)
    next_ids = sum(value == token for value, token in zip(column, ids[1:], strict=False))
    return 2 * next_ids > labelled


def features_of(pieces: list[RowPiece]) -> list[Any]:
    """Return dataset rows that hold these examples and no others. Neighbours from one row stay in one."""
    rows = []
    for row, neighbours in groupby(pieces, key=lambda piece: piece[0]):
        rows.append((_with_only(row, [number for _, number in neighbours]), row.group))
    if all(group is None for _, group in rows):
        return [feature for feature, _ in rows]
    return [[feature for feature, _ in members] for _, members in groupby(rows, key=lambda entry: entry[1])]


def _with_only(row: PackedRow, examples: list[int]) -> Any:
    """Return the row with only these of its examples."""
    layout = row.layout
    if layout is None or examples == list(range(row.count)):
        return row.feature
    batch = {}
    per_token_names = set()
    for name, value in row.feature.items():
        is_scalar = isinstance(value, str | Mapping) or not hasattr(value, "__len__") or not getattr(value, "ndim", 1)
        if is_scalar:
            continue
        tensor = torch.as_tensor(value)
        kind = role(name, tensor, layout)
        if len(tensor) not in (layout.shape[1], layout.count) and not kind:
            raise ValueError(f"the dataset's column {name!r} cannot be divided among its examples")
        if len(tensor) == layout.shape[1] and kind != "lengths":
            per_token_names.add(name)
            tensor = tensor[None]
        batch[name] = tensor
    cut, _ = repacked(batch, layout, examples)
    feature = dict(row.feature)
    for name in batch:
        feature[name] = like(feature[name], cut[name][0] if name in per_token_names else cut[name])
    return feature

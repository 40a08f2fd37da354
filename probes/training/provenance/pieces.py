"""A dataset's packed rows, taken apart into their examples, with the source's labels in place of the pack's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any

import torch

from ...layout.align import Tokens
from ...layout.layout import Layout
from ...layout.roles import IGNORED, role
from ...layout.unpack import repacked
from ...loss.objective import ExpectedLossMask
from .boundaries import Boundaries
from .rows import SUPERVISION, labelled, per_token, tokens_in

#: The columns that a packer makes afresh.
_NOT_SUPERVISION = ("input_ids", "attention_mask", "position_ids", "seq_idx", "seq_lengths")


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

    @property
    def count(self) -> int:
        return 1 if self.layout is None else self.layout.count

    def wanted(self) -> Iterator[tuple[Tokens, ExpectedLossMask | None]]:
        if self.layout is None:
            return
        ids, labels = (tokens_in(self.feature, name) for name in ("input_ids", "labels"))
        for tokens in self.layout.tokens:
            span = slice(int(tokens[0]), int(tokens[-1]) + 1)
            example = (ids or ())[span]
            yield example, labelled(example, labels[span] if labels and len(labels) == len(ids or ()) else None)


#: An example, by its row and its number there.
RowPiece = tuple[PackedRow, int]
#: Where in its row an example's own tokens are, and the source's columns at each place that holds those tokens.
_InSource = tuple[slice, list[dict[str, list[Any]]]]


def row_of(feature: Any, boundaries: Boundaries, group: int | None) -> PackedRow:
    if not isinstance(feature, Mapping) or not (ids := tokens_in(feature, "input_ids")):
        return PackedRow(feature, group=group)
    layout = boundaries.layout_of(feature)
    found = [_in_source(ids, int(tokens[0]), int(tokens[-1]) + 1, boundaries) for tokens in layout.tokens]
    spans = [span for span, _ in found]
    sources = [rows for _, rows in found]
    feature = dict(feature)
    in_source = {name for rows in sources for row in rows for name in row}
    lost = tuple(name for name in boundaries.supervision if name in in_source and feature.get(name) is None)
    for name in lost:
        feature[name] = _like(feature["input_ids"], _lost_column(name, ids, layout, found))
    columns = {name: per_token(given, len(ids)) for name, given in feature.items() if name not in _NOT_SUPERVISION}
    # A packer may move its columns one token back, for a loss that does not shift them.
    shifts = any(column and _are_next_ids(ids, column) for column in columns.values())
    from_source = True
    for name, column in columns.items():
        options = [[row[name] for row in rows if name in row] for rows in sources]
        if column is None or not all(options):
            from_source &= column is None or layout.count == 1 or name not in SUPERVISION
            continue
        holds_targets = _are_next_ids(ids, column)
        moved = holds_targets and not _are_next_ids(ids[spans[0]], options[0][0])
        for span, each in zip(spans, options, strict=True):
            # What an example holds at the token that has no target, or is none, is the packer's business.
            ways = [slice(span.start + 1, span.stop), slice(span.start, span.stop - 1)]
            ways = ways[1:] if moved else ways if shifts and not holds_targets else ways[:1]
            if not any(column[way] == option[1:] for way in ways for option in each):
                column[ways[-1]] = each[0][1:]
        from_source &= not holds_targets or layout.count == 1  # Its last targets are still the pack's.
        given = feature[name]
        feature[name] = column if isinstance(given, list) else _like(given, torch.as_tensor(given).new_tensor(column))
    return PackedRow(feature, layout, from_source, group, lost)


def _in_source(ids: Tokens, start: int, end: int, boundaries: Boundaries) -> _InSource:
    """Find an example of a row in the source, with or without the BOS and EOS that a packer may have added."""
    marks = boundaries.marks
    starts = [start, start + 1] if ids[start] in marks.bos else [start]
    ends = [end, end - 1] if ids[end - 1] in marks.ends else [end]
    for first, last in product(starts, ends):
        if boundaries.examples is not None and first < last:
            rows = boundaries.examples.rows_of(ids[first:last])
            if rows:
                return slice(first, last), rows
    return slice(start, end), []


def _lost_column(name: str, ids: Tokens, layout: Layout, found: list[_InSource]) -> torch.Tensor:
    """Rebuild labels or a loss mask that the source has and the packer dropped. Tokens that it added are trained."""
    values = layout.real[0].long().tolist()
    if name == "labels":
        values = torch.tensor(ids).masked_fill(~layout.real[0], IGNORED).tolist()
    for span, rows in found:
        if rows and name in rows[0]:
            values[span] = rows[0][name]
    return torch.tensor(values)


def _are_next_ids(ids: Tokens, column: list[Any]) -> bool:
    if not all(type(value) is int for value in column):
        return False
    counted = sum(value != IGNORED for value in column)
    return (
        2 * sum(value == token for value, token in zip(column, ids[1:], strict=False)) > counted
        and len(set(column)) > 2
    )


def features_of(pieces: list[RowPiece]) -> list[Any]:
    """Dataset rows that hold these examples and no others. Neighbours from one row stay in one."""
    rows = [(row, _holding(row, [n for _, n in each])) for row, each in groupby(pieces, key=lambda piece: piece[0])]
    if all(row.group is None for row, _ in rows):
        return [feature for _, feature in rows]
    return [[feature for _, feature in each] for _, each in groupby(rows, key=lambda entry: entry[0].group)]


def _holding(row: PackedRow, examples: list[int]) -> Any:
    layout = row.layout
    if layout is None or examples == list(range(row.count)):
        return row.feature
    columns = {}
    for name, value in row.feature.items():
        if isinstance(value, str | Mapping) or not hasattr(value, "__len__") or not getattr(value, "ndim", 1):
            continue
        tensor = torch.as_tensor(value)
        if len(tensor) not in (layout.shape[1], layout.count) and not role(name, tensor, layout):
            raise ValueError(f"the dataset's column {name!r} cannot be divided among its examples")
        by_token = len(tensor) == layout.shape[1] and role(name, tensor, layout) != "lengths"
        columns[name] = (tensor[None] if by_token else tensor, by_token)
    cut = repacked({name: tensor for name, (tensor, _) in columns.items()}, layout, examples)[0]
    parts = {name: cut[name][0] if by_token else cut[name] for name, (_, by_token) in columns.items()}
    return row.feature | {name: _like(row.feature[name], part) for name, part in parts.items()}


def _like(old: Any, new: torch.Tensor) -> Any:
    if isinstance(old, torch.Tensor):
        return new
    return new.numpy() if hasattr(old, "shape") else new.tolist()

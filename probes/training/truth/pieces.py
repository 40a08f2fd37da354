"""A dataset's packed rows, taken apart into their examples, with the source's labels in place of the pack's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from ...loss.objective import Wanted
from ...packing.layout import Layout
from ...packing.roles import role
from ...packing.tracking import Tokens
from ...packing.unpacking import repacked
from .boundaries import Boundaries
from .rows import are_shifted, labelled, tokens_in

#: The columns that say which tokens are trained.
_SUPERVISION = ("labels", "completion_mask", "assistant_masks", "loss_mask")


@dataclass(frozen=True, eq=False)
class Row:
    """One row of the dataset. `layout` is None where it is not made of `input_ids`."""

    feature: Any
    layout: Layout | None = None
    #: Whether its labels are known to be the source's.
    from_source: bool = True

    @property
    def count(self) -> int:
        return 1 if self.layout is None else self.layout.count

    def wanted(self) -> Iterator[tuple[Tokens, Wanted | None]]:
        if self.layout is None:
            return
        ids, labels = (tokens_in(self.feature, name) for name in ("input_ids", "labels"))
        for tokens in self.layout.tokens:
            span = slice(int(tokens[0]), int(tokens[-1]) + 1)
            example = (ids or ())[span]
            yield example, labelled(example, labels[span] if labels and len(labels) == len(ids or ()) else None)


#: An example, by its row and its number there.
Piece = tuple[Row, int]


def row_of(feature: Any, boundaries: Boundaries) -> Row:
    if not isinstance(feature, Mapping) or not (ids := tokens_in(feature, "input_ids")):
        return Row(feature)
    layout, feature, examples = boundaries.layout_of(feature), dict(feature), boundaries.examples
    from_source = True
    for name in _SUPERVISION:
        if (column := tokens_in(feature, name)) is None or len(column) != len(ids):
            continue
        values = torch.tensor(column)
        shifted = name == "labels" and are_shifted(torch.tensor(ids), values)
        for tokens in layout.tokens:
            span = slice(int(tokens[0]), int(tokens[-1]) + 1)
            options = [] if examples is None or shifted else examples.columns_of(ids[span], name)
            from_source &= bool(options) or layout.count == 1
            # Whether an example's first token has a label is the packer's business.
            if options and not any(option[1:] == column[span][1:] for option in options):
                values[tokens[1:]] = torch.tensor(options[0][1:], dtype=values.dtype)
        feature[name] = _like(feature[name], values)
    return Row(feature, layout, from_source)


def features_of(pieces: list[Piece]) -> list[Any]:
    """Dataset rows that hold these examples and no others. Neighbours from one row stay in one."""
    return [_holding(row, [number for _, number in each]) for row, each in groupby(pieces, key=lambda piece: piece[0])]


def _holding(row: Row, examples: list[int]) -> Any:
    layout = row.layout
    if layout is None or examples == list(range(row.count)):
        return row.feature
    columns = {}
    for name, value in row.feature.items():
        if isinstance(value, str) or not hasattr(value, "__len__") or not getattr(value, "ndim", 1):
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

"""Doubts about a batch whose examples share tokens. They may be harmless, so a probe of that batch decides."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...layout.layout import Layout
from ...layout.masks import SquareMask
from ...layout.roles import IGNORED
from ..batches import SampledBatch
from ..provenance.columns import LOSS_COLUMNS, flat_list
from .spans import PathSpans


def tree_mark_doubts(marks: list[tuple[str, Any]], layout: Layout) -> Iterator[str]:
    """Yield how the positions and masks disagree with the paths, in words that complete "The batch has ..."."""
    for role, value in marks:
        if role == "positions":
            positions = value.cpu()[(0,) * (value.ndim - 2)]
            if (positions != layout.offset)[layout.real].any():
                yield "positions that are not depths"
        elif role == "square-mask":
            yield from _mask_doubts(SquareMask(value.detach().cpu(), layout), layout)


def _mask_doubts(mask: SquareMask, layout: Layout) -> set[str]:
    doubts = set()
    for queries, cells in mask.open_cells():
        allowed = layout.allowed(queries=queries)
        real = layout.real[:, queries, None]
        if (cells & ~allowed & real).any():
            doubts.add("a mask that lets a token see more than its ancestors")
        if (allowed & ~cells & real).any():
            doubts.add("a mask that hides a token's ancestors")
    return doubts


def tree_label_doubts(inputs: Mapping[str, Any], spans: PathSpans, batch: SampledBatch | None) -> Iterator[str]:
    """Yield what is wrong with the labels, in themselves and beside those of the `batch`'s rows."""
    layout = spans.layout
    ids = torch.from_numpy(spans.ids).flatten()
    trainers = None if batch is None else _trained_by_rows(batch, ids, layout)
    if trainers is not None and (trainers[layout.parent.flatten() >= 0] > 1).any():
        yield "a token that several examples train"
    targets = _target_at_each_token(inputs, layout)
    if targets is None:
        return
    parents = layout.parent.flatten()
    is_scored = (parents >= 0) & (targets[parents] == ids)
    has_scored_child = layout.marked(parents[is_scored]).flatten()
    if ((targets != IGNORED) & ~has_scored_child).any():
        yield "a label that is scored from another token than its parent"
    wanted = None if trainers is None else trainers > 0
    if wanted is not None and (is_scored & ~wanted).any():
        yield "labels on tokens that the source does not train"
    if wanted is not None and (wanted & ~is_scored & (parents >= 0)).any():
        yield "no labels on tokens that the source trains"


def _target_at_each_token(inputs: Mapping[str, Any], layout: Layout) -> Tensor | None:
    """Return what a loss that goes by the labels would have each token predict."""
    name = "shift_labels" if "shift_labels" in inputs else "labels"
    labels = inputs.get(name)
    if not isinstance(labels, Tensor) or labels.shape != layout.shape or labels.is_floating_point():
        return None
    if name == "labels":
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return labels.cpu().flatten()


def _trained_by_rows(batch: SampledBatch, ids: Tensor, layout: Layout) -> Tensor | None:
    """Return how many rows train each token. None if the rows do not say."""
    paths = {tuple(ids[tokens].tolist()): tokens for tokens in layout.tokens}
    wanted = torch.zeros(layout.size, dtype=torch.long)
    for row, example in zip(batch.features, batch.row_tokens, strict=True):
        name = next((name for name in LOSS_COLUMNS if row.get(name) is not None), None)
        path = paths.get(tuple(example))
        if name is None or path is None:
            return None
        wanted[path[torch.tensor(flat_list(row[name])) != (IGNORED if name == "labels" else 0)]] += 1
    return wanted if batch.features else None

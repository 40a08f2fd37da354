"""Which batches of one example a row the model is known to compute right. Those reach it untouched.

A packer's last batch and an ordinary batch with position_ids look alike, so the batch cannot say whether it needs the
repair. Trials of the model do.

Some always reach it untouched, if no row holds a second example: a batch with no marks or only a 2D mask of 0 and 1;
generation; positions that skip or repeat; and a mask with a pattern of its own.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..layout.modes import Batch
from .boundaries import comes_from_a_packer, first_positions, has_image_grids
from .spans import Spans

MaskKind = Literal["flat", "boolean", "additive"]
#: "own" positions start where the model starts to count by itself.
PositionKind = Literal["absent", "own", "shifted"]
PaddingSide = Literal["none", "after", "before"]


@dataclass(frozen=True)
class BatchStyle:
    """How a batch of one example a row is marked. A missing mask counts as flat."""

    mask: MaskKind
    positions: PositionKind
    padding: PaddingSide


_PLAIN = BatchStyle("flat", "own", "none")


@dataclass(frozen=True)
class TrustedBatches:
    """The styles of batch that reach the model untouched."""

    #: None while a remedy is sought. Every style is then trusted, so that the solo runs are the model's own.
    styles: frozenset[BatchStyle] | None = None
    first_position: int = 0
    #: Past this column or position, the model behaves in a way that no trial saw.
    reach: float = math.inf

    def covers(self, batch: Batch, spans: Spans) -> bool:
        """Return whether the model computes each example of this batch as it does alone, with no help."""
        if spans.is_packed or comes_from_a_packer(batch):
            return False
        if self.styles is None:
            return True
        mask = _mask_of(batch)
        if mask is None or has_image_grids(batch):
            return False
        if mask == "flat" and _is_prefill(batch) and _PLAIN in self.styles and not self.first_position:
            return True
        starts = first_positions(batch, spans)
        style = BatchStyle(mask, self._positions(starts), _padding_of(spans))
        is_in_reach = style == _PLAIN or max(starts, default=0) + spans.shape[1] <= self.reach
        return is_in_reach and style in self.styles

    def _positions(self, starts: list[float]) -> PositionKind:
        if not starts:
            return "absent"
        return "own" if set(starts) == {self.first_position} else "shifted"


def _mask_of(batch: Batch) -> MaskKind | None:
    mask = batch.get("attention_mask")
    if mask is None or (isinstance(mask, Tensor) and mask.ndim == 2):
        return "flat"
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return None
    if mask.dtype == torch.bool:
        return "boolean"
    # A padding token that sees nothing but -inf gives NaN, which spreads to the real tokens.
    if mask.is_floating_point() and mask.max() == 0 and mask.min().isfinite():
        return "additive"
    return None


def _padding_of(spans: Spans) -> PaddingSide:
    rows, width = spans.shape
    if spans.starts != tuple(range(0, rows * width, width)):
        return "before"
    if min(spans.lengths) < width:
        return "after"
    return "none"


def _is_prefill(batch: Batch) -> bool:
    """Return whether this is the first step of generation. Some models make their own cache in it."""
    return batch.get("use_cache") is True and not torch.is_grad_enabled()

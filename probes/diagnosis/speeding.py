"""Judging with whatever makes a large job bearable on a CPU, and naming that in the result."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn

from ..codes import finding
from ..errors import CannotProbe
from ..evidence import Evidence
from ..measures import Coverage
from ..models.twins.narrow_head import CLASSES, NarrowHeads
from ..results import Result
from ..runtime.distributed.lockstep import from_every_rank
from ..runtime.half_products import HalfProducts
from ..runtime.memory import GIB, available_bytes
from .merge import with_evidence

Judged = TypeVar("Judged", Result, Result | None)
#: A loss holds its logits, their softmax and their gradient, in float32.
_BYTES_PER_LOGIT = 16


def sped_up(
    judge: Callable[[], Judged],
    models: Sequence[nn.Module],
    tokens: int,
    *,
    autocasts: bool = False,
    narrows_twins: bool = False,
) -> Judged:
    """Run `judge` on a batch of so many tokens. Every pass that it compares must be made inside it.

    Args:
        autocasts: whether the step turns autocast on by itself.
        narrows_twins: whether a twin's head may be made narrow. No call may have been built yet.
    """
    autocasts |= torch.is_autocast_enabled("cpu")
    heads = NarrowHeads.if_worthwhile(models, tokens) if narrows_twins else None
    if heads is None:
        return _with_fast_products(judge, models, tokens, autocasts)
    result: Result | None = None
    try:
        with heads.applied():
            result = _with_fast_products(judge, models, tokens, autocasts)
        reason = "" if result is None or not result.status else f" {result.findings[0].message}"
    except CannotProbe as error:
        reason = f" {error}"
    stands = result is not None and _stands(result, heads)
    if all(from_every_rank(stands)) and result is not None:
        return _naming(result, heads.coverage())
    needed = _BYTES_PER_LOGIT * tokens * heads.size
    if all(from_every_rank(needed <= available_bytes(torch.device("cpu")))):
        return _with_fast_products(judge, models, tokens, autocasts)
    raise CannotProbe(
        f"The step gave no answer with a head of {CLASSES} classes, and its logits for all {heads.size:,} need about "
        f"{needed / GIB:.0f} GiB. Check with shorter rows, or on a GPU.{reason}"
    )


def _stands(result: Result, heads: NarrowHeads) -> bool:
    """Return whether a result needs no second look with the whole head. A loss may go by the number of classes."""
    has_answer = result.verdict != "unsupported" and not {"loss-not-probed", "probe-failed"} & set(result.codes)
    return "crosses-boundary" in result.codes or (has_answer and heads.kept_all_targets)


def _with_fast_products(
    judge: Callable[[], Judged], models: Sequence[nn.Module], tokens: int, autocasts: bool
) -> Judged:
    products = HalfProducts.if_worthwhile(models, tokens, autocasts=autocasts)
    if products is None:
        return judge()
    with products:
        result = judge()
    return result if result is None else _naming(result, products.coverage())


def _naming(result: Result, coverage: list[Coverage]) -> Result:
    findings = [finding("stand-in", f"Probed with {entry['note']}.") for entry in coverage]
    return with_evidence(result, [Evidence.from_findings("speed", findings, coverage=coverage)]) if coverage else result

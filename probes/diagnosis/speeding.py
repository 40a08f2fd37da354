"""Judging with whatever makes a large job bearable on a CPU, and naming that in the result."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import nn

from ..codes import finding
from ..evidence import Evidence
from ..measures import Coverage
from ..models.twins.narrow_head import narrow_heads
from ..results import Result
from ..runtime.half_products import HalfProducts
from .merge import with_evidence

Judged = TypeVar("Judged", Result, Result | None)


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
    coverage: list[Coverage] = []
    with ExitStack() as stack:
        if narrows_twins:
            coverage = stack.enter_context(narrow_heads(models, tokens))
        products = HalfProducts.if_worthwhile(models, tokens, autocasts=autocasts or torch.is_autocast_enabled("cpu"))
        if products is not None:
            stack.enter_context(products)
        result = judge()
    if products is not None:
        coverage += products.coverage()
    if result is None or not coverage:
        return result
    findings = [
        finding("stand-in", f"Probed with {entry['note']}.") for entry in coverage if entry["state"] == "stand-in"
    ]
    return with_evidence(result, [Evidence.from_findings("speed", findings, coverage=coverage)])

"""A plain loop whose rows are split over the ranks, as under context, sequence or expert parallelism."""

import torch
from torch import nn

from ...checks.options import Options
from ...codes import finding
from ...loss.tap import ids_of
from ...results import Result
from ...runtime.call import Call
from ...runtime.distributed.collectives import SplitRow
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.distributed.replicas import on_each_replica
from ...runtime.distributed.sharding import has_ranks
from .boundaries import CallBoundaries
from .call_tap import TappedCall


def splits_rows(tapped: TappedCall) -> bool:
    """Return whether this call trades hidden states with other ranks, on any rank. Every rank must call this."""
    if not has_ranks():
        return False

    def trades(call: Call) -> bool:
        try:
            with torch.no_grad():
                call.run_preserving_state(lambda: call.invoke(call.batch))
        except SplitRow:
            return True
        return False

    try:
        each_row_whole = torch.zeros_like(ids_of(tapped.on_host))
        is_split = any(on_each_replica(tapped.record().as_call(each_row_whole), trades))
    except Exception:  # The probes meet the same failure, and report it.
        is_split = False
    return any(from_every_rank(is_split))


def judge_split_rows(model: nn.Module, calls: list[TappedCall], boundaries: CallBoundaries, options: Options) -> Result:
    message = "Each rank holds only a part of the row."
    return Result("train", "inconclusive", [finding("cannot-probe", message, fix="Use probes.check_step.")])

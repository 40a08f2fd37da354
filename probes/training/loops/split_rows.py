"""A plain loop whose rows are split over the ranks, as under context, sequence or expert parallelism."""

import numpy as np
import torch
from torch import nn

from ...checks.options import Options
from ...codes import finding
from ...diagnosis.merge import with_evidence
from ...evidence import Evidence
from ...layout.boundary_marks import example_starts
from ...loss.tap import ids_of
from ...measures import Measures, not_covered, stand_in
from ...results import Result
from ...runtime.call import Call
from ...runtime.distributed.collectives import SplitRow
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.distributed.replicas import on_each_replica
from ...runtime.distributed.sharding import has_ranks
from ..epoch.marks import marks_in
from ..epoch.spans import ExampleSpans
from ..outside.in_place import judge_shards
from ..provenance.basis import CLAIMS, SOURCE
from .boundaries import PASS_THE_SOURCE, CallBoundaries, weigh_origins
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
    """Judge the first of these calls from outside, with every rank. The examples are the source's, or the marks'."""
    call = calls[0]
    index = boundaries.index
    examples = _joined_by_positions(call) if index is None else np.split(index.tokens, index.ends[:-1])
    if examples is None:
        message = "Each rank holds only a part of the row, and their positions do not show how the parts are joined."
        return Result("train", "inconclusive", [finding("boundaries-unknown", message, fix=PASS_THE_SOURCE)])

    def rerun() -> None:
        call.run_again()

    result = judge_shards(model, rerun, [example.tolist() for example in examples], options)
    coverage = []
    if len(calls) > 1:
        coverage.append(stand_in("the accumulated batches", f"the first of the step's {len(calls)} model calls"))
    note = "On rows that are split over ranks only their shapes are audited. Spot checks probe some."
    coverage.append(not_covered("the positions and masks of the batches that were not probed", note))
    reach = Evidence.from_findings("step", measures=Measures(batches={"probed": 1}), coverage=coverage)
    return with_evidence(result, [reach, weigh_origins([CLAIMS if index is None else SOURCE])])


def _joined_by_positions(call: TappedCall) -> list[np.ndarray] | None:
    """Return the examples of the ranks' rows set end to end. None unless their positions then count up or restart."""
    batch = call.on_host
    ids = ids_of(batch).numpy()
    marks = marks_in(batch, ExampleSpans.of(ids, np.zeros_like(ids)))
    own = next((value.numpy() for role, value in marks if role == "positions" and value.shape == ids.shape), None)
    parts = from_every_rank((ids, own))
    if any(positions is None or len(positions) != len(ids) for _, positions in parts):
        return None
    rows, positions = (np.concatenate(side, axis=1) for side in zip(*parts, strict=True))
    starts = example_starts(np.ones(rows.shape, dtype=bool), positions=[positions])
    follows = np.diff(positions, axis=1) == 1
    if not starts[:, 1:].any() or not (follows | (positions[:, 1:] == 0)).all():
        return None
    return np.split(rows.ravel(), np.flatnonzero(starts)[1:])

"""Where attention goes under the real backend, summarised one layer at a time.

Under sdpa, the softmax is recomputed from each real call's arguments, and `capture_error` says how far that is from the
real output. Under eager, the model's own softmax is read. Flash, flex and varlen maps come from the reference kernel.
TRL's tree attention takes gathered keys, so it has no map.
"""

from contextlib import suppress
from math import ceil, isqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...checks.attention_calls import AttentionCall, WatchAttention
from ...layout.layout import Layout
from ...runtime import introspect
from ...runtime.call import Call
from ...runtime.kernels import reference_kernels
from ...runtime.labels import end_tokens
from ...runtime.runner import Runner
from ...runtime.solo_runs import SoloRuns
from . import maps
from .pooling import encode, pool_into
from .strongest import Strongest

#: Cells a side in the overall map, and cells in all the per-head maps together.
SIDE = 384
HEAD_CELLS = 1 << 20


def forbidden_cells(call: Call, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return [query, key] Booleans: in another example, and in the query's own future."""
    layout = call.layout
    own = layout.may_read(queries, keys, causal=False)
    allowed = layout.may_read(queries, keys, causal=bool(call.causal))
    real = layout.real.flatten()[queries, None]
    return ~own & real, own & ~allowed


def _reads_images_both_ways(runner: Runner) -> bool:
    """Return whether an example with an image, by itself, gets a mask that is open to any later token."""
    call = runner.call
    layout = runner.call.layout
    ahead = list[bool]()
    with_blocks = layout.examples_at(layout.horizon != torch.arange(layout.shape[1]))
    if not call.causal or not with_blocks:
        return False

    def note(attention: AttentionCall) -> None:
        ahead.extend(bool(cells.triu(queries.start + 1).any()) for queries, cells in attention.open_cells())

    with suppress(Exception), reference_kernels(call.backend, call.tokens.device, force=True, shows_maps=True):
        solo = SoloRuns(runner, runner.quiet)
        example = with_blocks[0]
        single = call.with_batch(solo.batch(example), layout.repacked([example]))
        runner.on(single).raw_pass(conditions=runner.quiet, watchers=[WatchAttention(single, note)])
    return any(ahead)


def intended_mask(runner: Runner) -> dict[str, Any]:
    call = runner.call
    total = runner.call.layout.size
    if call.layout.modality.any() and not _reads_images_both_ways(runner):
        call = call.with_batch(call.batch, Layout(call.layout.owner))
    step = ceil(total / SIDE)
    layout = call.layout
    # Of tokens that follow each other in one example and one cell, the last reads the most and the first is read most.
    is_first = torch.arange(total) % step == 0
    is_first[1:] |= (layout.owner.flatten().diff() != 0) | (layout.offset.flatten().diff() != layout.real.flatten()[1:])
    keys = is_first.nonzero()[:, 0]
    pooled = torch.zeros(ceil(total / step), ceil(total / step))
    for queries in is_first.roll(-1).nonzero()[:, 0].split(512):
        allowed = layout.may_read(queries, keys, causal=bool(call.causal))
        pool_into(pooled, allowed.float(), queries, keys, step)
    return maps.to_json(encode(pooled, torch.zeros_like(pooled)), step)


class _Summary:
    def __init__(self, call: Call) -> None:
        self.call = call
        layout = call.layout
        self.total = layout.size
        self.real = layout.real.flatten()
        self.sinks = (layout.real & (layout.offset == 0)).flatten()
        if not call.tokens.is_floating_point():
            ends = torch.tensor(sorted(end_tokens(call)), dtype=call.tokens.dtype)
            self.sinks |= torch.isin(call.tokens.cpu().flatten(), ends)
        self.step = ceil(self.total / SIDE)
        self.overall = torch.zeros(2, ceil(self.total / self.step), ceil(self.total / self.step)).double()
        heads = (introspect.setting(call.config, "num_attention_heads") or 8) * (
            introspect.setting(call.config, "num_hidden_layers") or 8
        )
        side = min(SIDE, max(8, isqrt(HEAD_CELLS // heads)))
        self.head_step = 1 if self.total <= min(SIDE, 1.6 * side) else ceil(self.total / side)
        self.layers: list[dict[str, Any]] = []
        self.heads: list[np.ndarray] = []
        self.by_token = torch.zeros(self.total)
        self.strongest = Strongest()
        self.error = 0.0

    def __call__(self, attention: AttentionCall) -> None:
        count = attention.output.shape[1]
        side = ceil(self.total / self.head_step)
        pooled = torch.zeros(2, count, side, side)
        sums = torch.zeros(3, count)
        self.strongest.begin_layer(count)
        for row, asking, asked, weights in attention.weights():
            queries = attention.tokens[row, asking]
            keys = attention.tokens[row, asked]
            other, future = forbidden_cells(self.call, queries, keys)
            own = ~(other | future) & self.real[queries, None]
            crossing = weights * other
            by_key = crossing.sum(1)
            forbidden = crossing
            sums[0] += by_key.sum(1)
            sums[1] += by_key @ self.sinks[keys].float()
            self.by_token[queries] += crossing.sum(2).mean(0)
            if future.any():
                ahead = weights * future
                sums[2] += ahead.sum((1, 2))
                forbidden = ahead.add_(crossing)
            for plane, values in enumerate((weights * own, forbidden)):
                pool_into(pooled[plane], values, queries, keys, self.head_step)
                # In float32, dividing could round a faint cell to 0.
                pool_into(self.overall[plane], values.sum(0).double() / count, queries, keys, self.step)
            self.strongest.add(forbidden, queries, keys)
        crossed, on_sinks, on_future = (rounded(values) for values in sums / self.real.sum())
        self.layers.append(
            {
                "module": self.call.names[attention.module],
                "crossing": crossed,
                "sinks": on_sinks,
                "future": on_future,
                "strongest": self.strongest.of_each_head(),
                "ties": self.strongest.ties_of_each_head(),
            }
        )
        self.heads.append(encode(pooled[0], pooled[1]))
        self.error = max(self.error, attention.error)


def _if_uniform(call: Call) -> Tensor:
    """Return, for each token, the share of the tokens open to it with no boundaries that are of other examples."""
    layout = call.layout
    if call.causal:
        visible = layout.real.cumsum(1)
        own = layout.offset + 1
    else:
        visible = layout.real.sum(1, keepdim=True)
        own = layout.per_token(torch.tensor(layout.lengths))
    return (1 - own / visible.clamp(min=1)) * layout.real


def rounded(values: Tensor) -> list[float]:
    """Round to three digits, which are enough for a figure. An exact 0 stays one."""
    return [float(f"{value:.3g}") for value in values.nan_to_num(0, 0, 0).tolist()]


def attention_summary(runner: Runner) -> dict[str, Any] | None:
    """Summarise each layer's attention. None if no attention call can be matched with the tokens."""
    call = runner.call
    summary = _Summary(runner.call)
    # Fused flash and flex kernels never show their softmax, so their maps come from the reference kernel.
    with reference_kernels(call.backend, call.tokens.device, force=True, shows_maps=True):
        runner.raw_pass(conditions=runner.quiet, watchers=[WatchAttention(call, summary)])
    if not summary.layers:
        return None
    return {
        "layers": summary.layers,
        "by_token": rounded(summary.by_token / len(summary.layers)),
        "uniform_by_token": rounded(_if_uniform(call).flatten()),
        "map": maps.to_json(encode(*summary.overall), summary.step),
        "heads": maps.to_json(np.concatenate(summary.heads), summary.head_step),
        "strongest": summary.strongest.overall(),
        "capture_error": summary.error,
    }

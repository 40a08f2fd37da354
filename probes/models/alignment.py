"""Lining an output up with its tokens, where its shape leaves that open.

An output that is one short may have lost its first entry or its last. One number a token may be a value, or the
log-probability of the next token. Two passes tell: one changes a token only where it is embedded, and the other
only where its id is read.
"""

from dataclasses import replace

from torch import Tensor

from ..packing.layout import Layout
from ..packing.ports import Port
from .runner import Runner, Trace

#: How many tokens ahead an output may score. Multi-token prediction goes up to this.
_FARTHEST = 4
#: An entry has moved if it did so by this share of the one that moved most. Less may be rounding.
_MOVED = 0.01


def aligned(runner: Runner, ports: list[Port], tensors: dict[str, Tensor]) -> list[Port]:
    """The ports, with their `shift` and `ahead` measured."""
    call, layout = runner.call, runner.call.layout
    doubtful = [p for p in ports if p.by_token and (p.extra or p.width(tensors[p.path].shape) == 1)]
    if not doubtful or (token := _token_to_change(layout, runner.swaps.movable)) is None:
        return [replace(port, shift=min(-port.extra, 0)) for port in ports]
    swapped, quiet = runner.swaps.batch(layout.marked(token)), runner.quiet
    before = runner.trace(conditions=quiet)
    if call.tokens.is_floating_point() or call.embedding is None:
        embedded, read = runner.trace(swapped, conditions=quiet), before
    else:
        embedded = runner.trace(embeds=swapped[call.key], conditions=quiet)
        read = runner.trace({**call.batch, call.key: swapped[call.key]}, embeds=call.tokens, conditions=quiet)

    def moves(port: Port, after: Trace) -> dict[int, float]:
        """For each shift, how far the entry moved that would then stand at the token."""
        gap = port.view((after.tensors[port.path] - before.tensors[port.path]).detach().float().nan_to_num(0, 0, 0))
        shifts = range(min(-port.extra, 0) - 1, max(-port.extra, 0) + _FARTHEST + 1)
        return {s: float(gap[replace(port, shift=s).tokens(layout) == token].norm()) for s in shifts}

    return [_measured(p, moves(p, embedded), moves(p, read)) if p in doubtful else p for p in ports]


def _token_to_change(layout: Layout, movable: Tensor) -> Tensor | None:
    """Late in a long example, where an answer is trained on, and with a token after it if there is one."""
    tokens = max((tokens[movable.flatten()[tokens]] for tokens in layout.tokens), key=len)
    return tokens[max(len(tokens) - 2, len(tokens) // 2)] if len(tokens) else None


def _measured(port: Port, by_embedding: dict[int, float], by_id: dict[int, float]) -> Port:
    least = _MOVED * max(*by_embedding.values(), *by_id.values())
    # Shape alone allows these shifts. A larger one is an entry that sees its future, and must stay a fault.
    allowed = range(min(-port.extra, 0), max(-port.extra, 0) + 1)
    reads = max((shift for shift, size in by_embedding.items() if size > least), default=None)
    scores = max((shift for shift, size in by_id.items() if size > least), default=None)
    if reads is None and scores is not None and scores > 0:
        reads = min(scores - 1, allowed[-1])
    if reads is not None and scores is not None and reads < scores and reads <= allowed[-1]:
        return replace(port, shift=reads, ahead=scores - reads)
    if reads is not None and reads in allowed:
        return replace(port, shift=reads)
    return replace(port, shift=max(allowed, key=by_embedding.__getitem__))

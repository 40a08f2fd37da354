"""Lining an output up with its tokens, where its shape leaves that open.

An output that is one short may have lost its first entry or its last. One number a token may be a value, or the
log-probability of the next token. Two kinds of pass tell: one changes a token only where it is embedded, and the
other only where its id is read.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..packing.ports import Port
from ..packing.roles import with_role
from .pass_data import Trace
from .runner import Runner

#: How far from an entry the token that it scores may be, the likeliest first. Multi-token prediction goes up to 4.
_DISTANCES = (1, 0, 2, 3, 4)
#: An entry has moved if it did so by this share of a typical entry's size. Less may be rounding.
_MOVED = 1e-3


def aligned(runner: Runner, ports: list[Port], tensors: dict[str, Tensor]) -> list[Port]:
    """The ports, with their `shift` and `ahead` measured."""
    passes, found = _Passes(runner), []
    for port in ports:
        tensor = tensors[port.path].detach()
        # Log-probabilities and losses have one sign. Any other full-length output that reads ahead is at fault.
        like_scores = port.width(tensor.shape) == 1 and not ((tensor > 0).any() and (tensor < 0).any())
        scored = _as_scores(passes, port) if port.by_token and (port.extra < 0 or like_scores) else None
        found.append(scored or (_shifted(passes, port) if port.by_token and port.extra else port))
    return found


class _Passes:
    """Says how far the entries of a port move when tokens change. Ports share the passes."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.layout = runner, runner.call.layout
        self._traces: dict[tuple[str, int | None], Trace] = {}

    @cached_property
    def before(self) -> Trace:
        return self.runner.trace(conditions=self.runner.quiet)

    def entries(self, port: Port, trace: Trace) -> Tensor:
        """[entries, width]"""
        tensor = trace.tensors[port.path].detach()
        return port.view(tensor).reshape(-1, port.width(tensor.shape)).float().nan_to_num(0, 0, 0)

    def sizes(self, port: Port) -> Tensor:
        return self.entries(port, self.before).norm(dim=-1).cpu()

    def by_id(self, port: Port, token: int | None = None) -> Tensor:
        """When the id of this token, or of all, changes everywhere but at the embedding."""
        call = self.runner.call
        if call.tokens.is_floating_point() or call.embedding is None:
            return torch.zeros_like(self.sizes(port))
        if ("id", token) not in self._traces:
            ids = self.runner.swaps.batch(self.layout.real if token is None else self.layout.marked(token))[call.key]
            batch = {**call.batch, call.key: ids}
            for key, labels in with_role(call.batch, "labels", self.layout).items():
                if labels.shape == ids.shape:
                    batch[key] = torch.where(labels == call.tokens, ids, labels)
            self._traces["id", token] = self.runner.trace(batch, embeds=call.tokens, conditions=self.runner.quiet)
        return self._moved(port, self._traces["id", token])

    def by_embedding(self, port: Port, token: int) -> Tensor:
        runner, call = self.runner, self.runner.call
        if ("embedding", token) not in self._traces:
            if call.tokens.is_floating_point() or call.embedding is None:
                trace = runner.trace(runner.swaps.batch(self.layout.marked(token)), conditions=runner.quiet)
            else:
                others = runner.swaps.others[call.key].where(self.layout.marked(token), call.tokens.cpu())
                trace = runner.trace(embeds=others, conditions=runner.quiet)
            self._traces["embedding", token] = trace
        return self._moved(port, self._traces["embedding", token])

    def _moved(self, port: Port, after: Trace) -> Tensor:
        """How far each entry moved, and 0 where that may be rounding."""
        gap, sizes = (self.entries(port, after) - self.entries(port, self.before)).norm(dim=-1).cpu(), self.sizes(port)
        return gap * (gap > _MOVED * sizes[sizes > 0].median().nan_to_num(0))

    def tokens(self, port: Port, shift: int) -> Tensor:
        """For each entry, the token that it would stand at under this shift."""
        return replace(port, shift=shift).tokens(self.layout).flatten()

    def best_entry(self, port: Port, usable: Tensor, shifts: range) -> int:
        """A `usable` entry that stays inside one example under as many of the shifts as can be. Masks zero many."""
        owner = torch.cat([self.layout.owner.flatten(), torch.tensor([-1])])
        owners = torch.stack([owner[self.tokens(port, shift)] for shift in shifts])
        home = owner[self.tokens(port, min(-port.extra, 0))]
        return int(((1 + ((owners == home) & (home >= 0)).sum(0)) * usable).argmax())


def _as_scores(passes: _Passes, port: Port) -> Port | None:
    """The port of an output whose entries each score a token, if this is one."""
    reads_ids, first = passes.by_id(port) > 0, min(-port.extra, 0)
    if not reads_ids.any():
        return None
    entry = passes.best_entry(port, reads_ids, range(first - 1, first + 3))

    def token(distance: int) -> int:
        return int(passes.tokens(port, first + distance)[entry])

    def embeds(distance: int) -> bool:
        return token(distance) >= 0 and bool(passes.by_embedding(port, token(distance))[entry])

    distance = next((d for d in _DISTANCES if token(d) >= 0 and passes.by_id(port, token(d))[entry]), None)
    if distance is None:
        return None
    if distance == 0:  # Scores with a zero put in front stand at the token that they score. So do values.
        padded = not port.extra and not passes.sizes(port)[passes.tokens(port, -1) < 0].any()
        return replace(port, shift=first - 1, ahead=1) if padded or not embeds(0) else None
    # Whatever else it reads, it must not see the embedding of the token that it scores.
    reads = next((d for d in range(min(distance - 1, -port.extra), 0, -1) if embeds(d)), 0)
    return replace(port, shift=first + reads, ahead=distance - reads)


def _shifted(passes: _Passes, port: Port) -> Port:
    """Of the shifts that its shape allows, the one under which no entry moves with a later token."""
    allowed = range(min(-port.extra, 0), max(-port.extra, 0) + 1)
    token = int(passes.tokens(port, allowed[-1])[passes.best_entry(port, passes.sizes(port) > 0, allowed)])
    if token < 0:
        return replace(port, shift=allowed[0])
    moved = passes.by_embedding(port, token)
    sizes = {shift: float(moved[passes.tokens(port, shift) == token].sum()) for shift in (*allowed, allowed[-1] + 1)}
    if sizes.pop(allowed[-1] + 1):  # It looks both ways, so take the entry that moved most.
        return replace(port, shift=max(sizes, key=sizes.__getitem__))
    return replace(port, shift=max((shift for shift, size in sizes.items() if size), default=allowed[0]))

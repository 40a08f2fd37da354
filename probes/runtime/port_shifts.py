"""Measuring which token each entry of an output stands at, where its shape leaves that open.

An output that is one entry short may lack its first token or its last, and a log-probability scores a later token.
Changing one token, and watching which entries move, tells these apart.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..layout.ports import Port
from ..layout.roles import IGNORED, with_role
from .passes import RawPass
from .runner import Runner

#: How far from an entry the token that it scores may be, the likeliest first. Multi-token prediction goes up to 4.
_DISTANCES = (1, 0, 2, 3, 4)
#: An entry has moved if it did so by this share of a typical entry's size. Less may be rounding.
_MOVED = 1e-3


def with_measured_shifts(runner: Runner, ports: list[Port], tensors: dict[str, Tensor]) -> list[Port]:
    """Return the ports with their `shift` and `ahead` measured."""
    sensitivity = _Sensitivity(runner)
    return [_measured(sensitivity, port, tensors[port.path].detach()) for port in ports]


def _measured(sensitivity: "_Sensitivity", port: Port, tensor: Tensor) -> Port:
    if not port.by_token:
        return port
    # Log-probabilities and losses have one sign. Any other full-length output that reads ahead is at fault.
    like_scores = port.width(tensor.shape) == 1 and not ((tensor > 0).any() and (tensor < 0).any())
    if port.extra < 0 or (like_scores and not _scores_shift_labels(sensitivity.runner, port, tensor)):
        as_scores = _as_scores(sensitivity, port)
        if as_scores is not None:
            return as_scores
    return _with_shift(sensitivity, port) if port.extra else port


def _scores_shift_labels(runner: Runner, port: Port, tensor: Tensor) -> bool:
    """Return whether it is 0 just where `shift_labels` are ignored. Each entry then stands at its own token."""
    labels = runner.call.batch.get("shift_labels")
    if not isinstance(labels, Tensor) or not port.is_plain or labels.numel() != tensor.numel():
        return False
    return torch.equal(port.view(tensor).flatten().cpu() == 0, labels.flatten().cpu() == IGNORED)


class _Sensitivity:
    """Says how far the entries of a port move when tokens change. Ports share the passes."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.layout = runner.call.layout
        self._passes: dict[tuple[str, int | None], RawPass] = {}

    @cached_property
    def before(self) -> RawPass:
        return self.runner.raw_pass(conditions=self.runner.quiet)

    def entries(self, port: Port, raw: RawPass) -> Tensor:
        """Return the port's tensor as [entries, width]."""
        tensor = raw.tensors[port.path].detach()
        return port.view(tensor).reshape(-1, port.width(tensor.shape)).float().nan_to_num(0, 0, 0)

    def sizes(self, port: Port) -> Tensor:
        return self.entries(port, self.before).norm(dim=-1).cpu()

    def by_id(self, port: Port, token: int | None = None) -> Tensor:
        """Return how far each entry moves when this token's id, or every id, changes but its embedding stays."""
        call = self.runner.call
        if call.tokens.is_floating_point() or call.embedding is None:
            return torch.zeros_like(self.sizes(port))
        if ("id", token) not in self._passes:
            changed = self.layout.real if token is None else self.layout.marked(token)
            ids = self.runner.swaps.batch(changed)[call.key]
            batch = {**call.batch, call.key: ids}
            for key, labels in with_role(call.batch, "labels", self.layout).items():
                if labels.shape == ids.shape:
                    batch[key] = torch.where(labels == call.tokens, ids, labels)
            self._passes["id", token] = self.runner.raw_pass(batch, embeds=call.tokens, conditions=self.runner.quiet)
        return self._moved(port, self._passes["id", token])

    def by_embedding(self, port: Port, token: int) -> Tensor:
        """Return how far each entry moves when only this token's embedding changes."""
        runner = self.runner
        call = self.runner.call
        if ("embedding", token) not in self._passes:
            if call.tokens.is_floating_point() or call.embedding is None:
                raw = runner.raw_pass(runner.swaps.batch(self.layout.marked(token)), conditions=runner.quiet)
            else:
                others = runner.swaps.others[call.key].where(self.layout.marked(token), call.tokens.cpu())
                raw = runner.raw_pass(embeds=others, conditions=runner.quiet)
            self._passes["embedding", token] = raw
        return self._moved(port, self._passes["embedding", token])

    def _moved(self, port: Port, after: RawPass) -> Tensor:
        """Return how far each entry moved, and 0 where that may be rounding."""
        gap = (self.entries(port, after) - self.entries(port, self.before)).norm(dim=-1).cpu()
        sizes = self.sizes(port)
        typical = sizes[sizes > 0].median().nan_to_num(0)
        return gap * (gap > _MOVED * typical)

    def tokens(self, port: Port, shift: int) -> Tensor:
        """Return the token that each entry would stand at under this shift."""
        return replace(port, shift=shift).tokens(self.layout).flatten()

    def best_entry(self, port: Port, usable: Tensor, shifts: range) -> int:
        """Return a `usable` entry that stays inside one example under as many of the shifts as can be.

        Masks zero many of the others.
        """
        home = self.tokens(port, min(-port.extra, 0))[:, None]
        shifted = torch.stack([self.tokens(port, shift) for shift in shifts], 1)
        same_example = self.layout.may_read(home, shifted, causal=False)[:, 0] & (home >= 0) & (shifted >= 0)
        return int(((1 + same_example.sum(1)) * usable).argmax())


def _as_scores(sensitivity: _Sensitivity, port: Port) -> Port | None:
    """Return the port of an output whose entries each score a token, or None if this is no such output."""
    reads_ids = sensitivity.by_id(port) > 0
    if not reads_ids.any():
        return None
    first = min(-port.extra, 0)
    entry = sensitivity.best_entry(port, reads_ids, range(first - 1, first + 3))

    def token_at(distance: int) -> int:
        return int(sensitivity.tokens(port, first + distance)[entry])

    def reads_id(distance: int) -> bool:
        return token_at(distance) >= 0 and bool(sensitivity.by_id(port, token_at(distance))[entry])

    def reads_embedding(distance: int) -> bool:
        return token_at(distance) >= 0 and bool(sensitivity.by_embedding(port, token_at(distance))[entry])

    scored = next(filter(reads_id, _DISTANCES), None)
    if scored is None:
        return None
    if scored == 0:  # Scores with a zero put in front stand at the token that they score. So do values.
        has_zero_in_front = not port.extra and not sensitivity.sizes(port)[sensitivity.tokens(port, -1) < 0].any()
        if has_zero_in_front or not reads_embedding(0):
            return replace(port, shift=first - 1, ahead=1)
        return None
    # Whatever else it reads, it must not see the embedding of the token that it scores.
    furthest_first = range(min(scored - 1, -port.extra), 0, -1)
    last_read = next(filter(reads_embedding, furthest_first), 0)
    return replace(port, shift=first + last_read, ahead=scored - last_read)


def _with_shift(sensitivity: _Sensitivity, port: Port) -> Port:
    """Return the port with the shift, of those that its shape allows, under which no entry moves with a later token."""
    allowed = range(min(-port.extra, 0), max(-port.extra, 0) + 1)
    entry = sensitivity.best_entry(port, sensitivity.sizes(port) > 0, allowed)
    token = int(sensitivity.tokens(port, allowed[-1])[entry])
    if token < 0:
        return replace(port, shift=allowed[0])
    moved = sensitivity.by_embedding(port, token)

    def movement(shift: int) -> float:
        return float(moved[sensitivity.tokens(port, shift) == token].sum())

    looks_both_ways = movement(allowed[-1] + 1) != 0
    if looks_both_ways:
        return replace(port, shift=max(allowed, key=movement))
    return replace(port, shift=max(filter(movement, allowed), default=allowed[0]))

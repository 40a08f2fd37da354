"""Finding the placeholder tokens of a model that declares none: the ids whose embeddings it throws away."""

from contextlib import suppress
from dataclasses import replace

import torch

from ..packing.media import groups_of
from ..packing.sides import MEDIA
from .call import Call
from .outputs import open_call
from .runner import Runner
from .sharding import is_sharded


def with_placeholders(call: Call) -> Call:
    """The call, with those ids kept in place and its images given owners by them."""
    layout, groups = call.layout, groups_of(call.batch, call.layout.shape)
    is_wanted = bool(groups) or any(side.is_stated for side in layout.sides.values())
    if not is_wanted or layout.filled.any() or call.has_source or call.tokens.is_floating_point():
        return call
    with suppress(Exception):  # The probes meet the same failure, and report it.
        unread = set() if is_sharded(call.model) else call.borrowing(lambda: _unread_ids(call))
        call = replace(call, special=call.special | unread)
        if unread and len(groups) == 1:
            medium = MEDIA.index(next(iter(groups))) + 1
            return replace(call, placeholders=dict.fromkeys(unread, medium)).owned_afresh(call.batch)
    return call


def _unread_ids(call: Call) -> set[int]:
    runner, ids, real = Runner(call, 0), call.tokens.cpu(), call.layout.real
    runner.follows_sides = False
    graph, _ = open_call(runner)
    read = ids[real & (runner.pull(graph, real) != 0)]
    return set(ids[real & ~torch.isin(ids, read)].tolist()) if len(read) else set()

"""Finding the placeholder tokens of a model that declares none.

They are the ids whose embeddings it throws away; or, if it adds to those, the first id that an image affects.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...layout.media.aux_inputs import MEDIA
from ...layout.media.placeholders import first_tokens, groups_of, is_content, items_of, loose_inputs
from ..call import Call
from ..distributed.sharding import is_sharded
from ..outputs import open_call
from ..runner import Runner
from ..swaps import other_values


def with_placeholders(call: Call) -> Call:
    """Return the call with those ids kept in place, and with its images given owners by them."""
    layout = call.layout
    if layout.modality.any() or call.has_source or call.tokens.is_floating_point() or is_sharded(call.model):
        return call
    loose = loose_inputs(call.batch, layout)
    if not loose or layout.is_tree:
        return call
    groups = groups_of(call.batch, layout.shape)
    with suppress(Exception):  # The model may raise anything. The probes meet the same failure, and report it.
        unread, affected = call.run_preserving_state(lambda: _candidate_ids(call, loose))
        if not groups and len(unread) > len(MEDIA):  # Nothing is named as an image, and these are ordinary words.
            return call
        ids = unread or affected
        call = replace(call, special=call.special | ids)
        if not ids or len(groups) > 1:
            return call
        medium = MEDIA.index(next(iter(groups), MEDIA[0])) + 1
        with_ids = replace(call, placeholders=dict.fromkeys(ids, medium)).with_rebuilt_layout(call.batch)
        if len(loose) == 1 and loose[0] not in with_ids.layout.aux_inputs:
            with_ids = _as_images(with_ids, loose[0])
        loses_owners = call.layout.aux_inputs and not with_ids.layout.aux_inputs
        if unread or not loses_owners:
            return with_ids
    return call


def _as_images(call: Call, key: str) -> Call:
    """Take this argument for images, whatever its name, since nothing else is there to fill the placeholders."""
    layout = call.layout
    value = call.batch[key]
    if not is_content(key, value) or value[0].ndim < 2:  # Plain vectors may be a prompt that all examples share.
        return call
    items = items_of("input", {key: value}, layout.shape)
    filled = layout.modality > 0
    tokens = first_tokens(items, filled, layout, by_length=False)
    if tokens is None:
        return call
    owner = layout.example_numbers(tokens)
    with_placeholder = layout.example_numbers(filled.flatten().nonzero()[:, 0])
    serves_all = torch.equal(owner.unique(), with_placeholder.unique())
    return call.with_rebuilt_layout(call.batch, stated={key: owner}) if serves_all else call


def _candidate_ids(call: Call, loose: list[str]) -> tuple[set[int], set[int]]:
    """Return (the ids whose embeddings get no gradient, the first id that `loose` affects). One is empty."""
    runner = Runner(call, 0)
    ids = call.tokens.cpu()
    real = call.layout.real
    runner.follows_aux_inputs = False
    graph, _ = open_call(runner)
    read = ids[real & (runner.input_grad_norms(graph, real) != 0)]
    unread = set(ids[real & ~torch.isin(ids, read)].tolist()) if len(read) else set()
    if unread:
        return unread, set()
    return set(), _first_affected_id(runner, loose)


def _first_affected_id(runner: Runner, loose: list[str]) -> set[int]:
    """Return the id of the first token that these inputs move, if every stretch of that id has several tokens."""
    call = runner.call
    generator = torch.Generator().manual_seed(0)

    def changed(tensor: Tensor) -> Tensor:
        return other_values(tensor, generator) if tensor.is_floating_point() else tensor

    batch = call.batch | {key: tree_map_only(Tensor, changed, call.batch[key]) for key in loose}
    ids = call.tokens.cpu()
    real = call.layout.real
    moved = ids[real & (runner.output_diff(runner.forward(batch), runner.forward()) > 0)]
    if not len(moved):
        return set()
    places = real & (ids == moved[0])
    is_in_a_stretch = places.roll(1, 1) | places.roll(-1, 1)
    return {int(moved[0])} if is_in_a_stretch[places].all() and (real & ~places).any() else set()

"""Giving every side input its owners: as the caller states them, or else as the placeholders and shapes show."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ..layout import Layout, Lengths
from ..modes import Batch
from ..pytrees import tensors_in
from ..roles import token_key
from .aux_inputs import SHARED, AuxInput
from .encoder_source import at_first_tokens, masks_over, source_inputs
from .placeholders import (
    Items,
    aux_inputs_of,
    first_tokens,
    groups_of,
    is_content,
    items_of,
    loose_inputs,
    order_by_size,
    placeholders_of,
)

#: For an argument, the example of each entry, counted from 0 in reading order.
Stated = Mapping[str, Tensor | Literal["shared"]]


def read_owners(owners: Any, batch: Batch, lengths: Lengths, layout: Layout) -> Stated:
    """The `owners` of `probes.check`, which are checked here."""
    if owners is None:
        return {}
    if not isinstance(owners, Mapping):
        raise InputError(f"owners must map arguments to examples, like {{'pixel_values': [0, 2]}}, not be {owners!r}.")
    names = _example_names(lengths, layout)
    stated = dict[str, Any]()
    for key, given in owners.items():
        if not tensors_in(batch.get(key)) or key == token_key(batch):
            others = [name for name, value in batch.items() if tensors_in(value) and name != token_key(batch)]
            raise InputError(f"owners names {key!r}, but the batch's tensors beside its tokens are {others}.")
        stated[key] = "shared" if isinstance(given, str) and given == "shared" else _numbers(key, given, names)
    return stated


def _example_names(lengths: Lengths, layout: Layout) -> list[int]:
    """The caller's own numbers, where `lengths` gives each example a different one."""
    if isinstance(lengths, Tensor | np.ndarray) and tuple(lengths.shape) == layout.shape:
        own = torch.as_tensor(lengths).cpu().flatten()[layout.first_tokens].tolist()
        if len(set(own)) == len(own):
            return own
    return list(range(layout.count))


def _numbers(key: str, given: Any, names: list[int]) -> Tensor:
    try:
        numbers = torch.as_tensor(given).cpu()
    except (TypeError, ValueError, RuntimeError):
        numbers = torch.zeros(())
    if numbers.is_floating_point() or numbers.dtype == torch.bool or numbers.ndim not in (1, 2):
        raise InputError(f'owners[{key!r}] must give a whole example number for each entry, or be "shared".')
    places = {name: place for place, name in enumerate(names)} | {-1: -1}
    unknown = sorted(set(numbers.flatten().tolist()) - places.keys())
    if unknown:
        raise InputError(
            f"owners[{key!r}] names example {unknown[0]}, but the {len(names)} examples are numbered from "
            f"{min(names)} to {max(names)}. An entry of no example is -1."
        )
    return numbers.long().clone().apply_(places.__getitem__)


def with_aux_inputs(batch: Batch, layout: Layout, stated: Stated, source: Layout | None = None) -> Layout:
    """The layout, with a side for each argument whose owners are known. `source` is an encoder's own layout."""
    numbered = {key: owner for key, owner in stated.items() if isinstance(owner, Tensor)}
    aux_inputs = _media_inputs(
        {k: v for k, v in batch.items() if k not in stated or k in numbered}, source or layout, numbered
    )
    if source is not None:
        aux_inputs = {key: replace(aux, tokens=at_first_tokens(aux.owner, layout)) for key, aux in aux_inputs.items()}
        aux_inputs = source_inputs(batch, source, layout) | aux_inputs
    for key in numbered.keys() - {key for key, aux in aux_inputs.items() if aux.is_stated}:
        aux_inputs[key] = _stated_input(key, batch[key], numbered[key], layout)
        aux_inputs = (masks_over(aux_inputs[key], batch, layout) if aux_inputs[key].is_content else {}) | aux_inputs
    aux_inputs |= dict.fromkeys(stated.keys() - numbered.keys(), SHARED)
    if not (source or layout).modality.any():
        aux_inputs = _one_for_each_example(batch, layout) | aux_inputs
    return Layout(layout.owner, {key: aux_inputs[key] for key in batch if key in aux_inputs}, layout.modality)


def _media_inputs(batch: Batch, layout: Layout, stated: Mapping[str, Tensor]) -> dict[str, AuxInput]:
    groups = groups_of(batch, layout.shape)
    aux_inputs = dict[str, AuxInput]()
    for medium, group in groups.items():
        items = items_of(medium, group, layout.shape)
        filled = placeholders_of(medium, layout, list(groups))
        tokens = first_tokens(items, filled, layout, by_length=medium == "audio")
        named = [key for key in group if key in stated]
        if not named and tokens is not None:
            aux_inputs |= aux_inputs_of(
                medium, group, items, tokens, layout, order=order_by_size(items, filled, layout)
            )
        elif named and (owner := _of_items(items, named, stated)) is not None:
            lands = owner if tokens is None else layout.owner.flatten()[tokens]
            at_home = _first_filled(owner, filled, layout)
            tokens = at_home if tokens is None else torch.where(lands == owner, tokens, at_home)
            order = None if torch.equal(lands, owner) else _by_owner(owner)
            aux_inputs |= aux_inputs_of(medium, group, items, tokens, layout, order=order, stated_against=lands)
    return aux_inputs


def _of_items(items: Items, named: list[str], stated: Mapping[str, Tensor]) -> Tensor | None:
    """Each item's stated owner. None unless the statements are for whole items, and agree."""
    found = []
    for key in named:
        numbers = items.numbers.get(key, torch.zeros(0)).flatten()
        given = stated[key].flatten()
        if len(given) == len(numbers):
            used = numbers >= 0
            found.append(given.new_zeros(items.count).index_copy(0, numbers[used], given[used]))
            if not torch.equal(found[-1][numbers[used]], given[used]):
                return None
        elif len(given) == items.count and len(numbers):
            found.append(given)
        else:
            return None
    return found[0] if all(torch.equal(each, found[0]) for each in found) else None


def _by_owner(owner: Tensor) -> Tensor:
    return owner.masked_fill(owner < 0, owner.max() + 1).argsort(stable=True)


def _first_filled(owner: Tensor, filled: Tensor, layout: Layout) -> Tensor:
    """Each owner's first placeholder, or else its first token."""
    firsts = [tokens[int(filled.flatten()[tokens].byte().argmax())] for tokens in layout.tokens]
    return torch.where(owner >= 0, torch.stack(firsts)[owner], -1)


def _stated_input(key: str, value: Any, owner: Tensor, layout: Layout) -> AuxInput:
    tensor = next(iter(tensors_in(value).values()))
    shape = (len(value),) if isinstance(value, list) and owner.shape == (len(value),) else tuple(tensor.shape)
    if shape[: owner.ndim] != owner.shape and shape[:2] == (1, *owner.shape):
        owner = owner[None]
    if shape[: owner.ndim] != owner.shape:
        raise InputError(
            f"owners[{key!r}] has shape {list(owner.shape)}, but {key} has {list(shape)}. Give one example number "
            "for each entry along its first axis, or along its first two."
        )
    holds_values = (tensor.is_floating_point() or is_content(key, tensor)) and "mask" not in key
    return AuxInput(
        "input", "values" if holds_values else "marks", owner, at_first_tokens(owner, layout), is_stated=True
    )


def _one_for_each_example(batch: Batch, layout: Layout) -> dict[str, AuxInput]:
    """Where nothing has placeholders: pictures and sequences of states that come one to an example."""
    aux_inputs = {}
    loose = loose_inputs(batch, layout)
    for key, value in batch.items():
        if key in loose and getattr(value, "ndim", 0) > 2 and len(value) == layout.count:
            aux_inputs[key] = AuxInput("input", "values", torch.arange(layout.count), layout.first_tokens)
    return aux_inputs

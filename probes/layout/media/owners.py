"""Giving every auxiliary input its owners: as the caller states them, or else as the placeholders and shapes show."""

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
from .aux_inputs import SHARED, AuxForm, AuxInput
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
StatedOwners = Mapping[str, Tensor | Literal["shared"]]


def read_owners(owners: object, batch: Batch, lengths: Lengths, layout: Layout) -> StatedOwners:
    """Check the `owners` of `probes.check`, and number their examples as the layout does."""
    if owners is None:
        return {}
    if not isinstance(owners, Mapping):
        raise InputError(f"owners must map arguments to examples, like {{'pixel_values': [0, 2]}}, not be {owners!r}.")
    names = _example_names(lengths, layout)
    stated: dict[str, Tensor | Literal["shared"]] = {}
    for key, given in owners.items():
        if not tensors_in(batch.get(key)) or key == token_key(batch):
            others = [name for name, value in batch.items() if tensors_in(value) and name != token_key(batch)]
            raise InputError(f"owners names {key!r}, but the batch's tensors beside its tokens are {others}.")
        if isinstance(given, str) and given == "shared":
            stated[key] = "shared"
        else:
            stated[key] = _numbers(key, given, names)
    return stated


def _example_names(lengths: Lengths, layout: Layout) -> list[int]:
    """Return the caller's own number for each example, where `lengths` gives each a different one."""
    if isinstance(lengths, Tensor | np.ndarray) and tuple(lengths.shape) == layout.shape:
        own = torch.as_tensor(lengths).cpu().flatten()[layout.first_tokens].tolist()
        if len(set(own)) == len(own):
            return own
    return list(range(layout.count))


def _numbers(key: str, given: Any, names: list[int]) -> Tensor:
    """Check the example numbers that were given for one argument, and turn `names` into numbers from 0."""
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


def with_aux_inputs(batch: Batch, layout: Layout, stated: StatedOwners, source: Layout | None = None) -> Layout:
    """Return the layout with an `AuxInput` for each argument whose owners are known.

    `source` is an encoder's own layout.
    """
    numbered = {key: owner for key, owner in stated.items() if isinstance(owner, Tensor)}
    shared = stated.keys() - numbered.keys()
    unshared = {key: value for key, value in batch.items() if key not in shared}
    with_placeholders = source or layout
    aux_inputs = _media_inputs(unshared, with_placeholders, numbered)
    if source is not None:
        aux_inputs = {key: replace(aux, tokens=at_first_tokens(aux.owner, layout)) for key, aux in aux_inputs.items()}
        aux_inputs = source_inputs(batch, source, layout) | aux_inputs
    stated_media = {key for key, aux in aux_inputs.items() if aux.is_stated}
    for key in numbered.keys() - stated_media:
        aux = _stated_input(key, batch[key], numbered[key], layout)
        aux_inputs[key] = aux
        if aux.is_content:
            aux_inputs = masks_over(aux, batch, layout) | aux_inputs
    aux_inputs |= dict.fromkeys(shared, SHARED)
    if not with_placeholders.modality.any():
        aux_inputs = _one_for_each_example(batch, layout) | aux_inputs
    in_batch_order = {key: aux_inputs[key] for key in batch if key in aux_inputs}
    return Layout(layout.owner, in_batch_order, layout.modality)


def _media_inputs(batch: Batch, layout: Layout, stated: Mapping[str, Tensor]) -> dict[str, AuxInput]:
    """Return an `AuxInput` for each argument that holds or describes images, video or audio."""
    groups = groups_of(batch, layout.shape)
    aux_inputs: dict[str, AuxInput] = {}
    for medium, group in groups.items():
        items = items_of(medium, group, layout.shape)
        filled = placeholders_of(medium, layout, list(groups))
        tokens = first_tokens(items, filled, layout, by_length=medium == "audio")
        named = [key for key in group if key in stated]
        if not named:
            if tokens is not None:
                order = order_by_size(items, filled, layout)
                aux_inputs |= aux_inputs_of(medium, group, items, tokens, layout, order=order)
            continue
        owner = _item_owners(items, named, stated)
        if owner is None:
            continue
        in_own_example = _first_placeholders(owner, filled, layout)
        if tokens is None:
            lands = owner
            tokens = in_own_example
        else:
            lands = layout.example_numbers(tokens)
            tokens = torch.where(lands == owner, tokens, in_own_example)
        order = None if torch.equal(lands, owner) else _order_by_owner(owner)
        aux_inputs |= aux_inputs_of(medium, group, items, tokens, layout, order=order, stated_against=lands)
    return aux_inputs


def _item_owners(items: Items, named: list[str], stated: Mapping[str, Tensor]) -> Tensor | None:
    """Return each item's stated owner. None unless the statements are for whole items, and agree."""
    statements = []
    for key in named:
        item_of_entry = items.numbers.get(key, torch.zeros(0)).flatten()
        given = stated[key].flatten()
        if len(given) == len(item_of_entry):
            used = item_of_entry >= 0
            per_item = given.new_zeros(items.count).index_copy(0, item_of_entry[used], given[used])
            if not torch.equal(per_item[item_of_entry[used]], given[used]):
                return None
            statements.append(per_item)
        elif len(given) == items.count and len(item_of_entry):
            statements.append(given)
        else:
            return None
    agree = all(torch.equal(statement, statements[0]) for statement in statements)
    return statements[0] if agree else None


def _order_by_owner(owner: Tensor) -> Tensor:
    """Return the order that sorts the items by example, with those of no example last."""
    return owner.masked_fill(owner < 0, owner.max() + 1).argsort(stable=True)


def _first_placeholders(owner: Tensor, filled: Tensor, layout: Layout) -> Tensor:
    """Return each owner's first placeholder, or else its first token."""
    firsts = [tokens[int(filled.flatten()[tokens].byte().argmax())] for tokens in layout.tokens]
    return torch.where(owner >= 0, torch.stack(firsts)[owner], -1)


def _stated_input(key: str, value: Any, owner: Tensor, layout: Layout) -> AuxInput:
    """Return the `AuxInput` of an argument that fills no placeholders, from its stated owners."""
    tensor = next(iter(tensors_in(value).values()))
    lists_entries = isinstance(value, list) and owner.shape == (len(value),)
    shape = (len(value),) if lists_entries else tuple(tensor.shape)
    if shape[: owner.ndim] != owner.shape and shape[:2] == (1, *owner.shape):
        owner = owner[None]
    if shape[: owner.ndim] != owner.shape:
        raise InputError(
            f"owners[{key!r}] has shape {list(owner.shape)}, but {key} has {list(shape)}. Give one example number "
            "for each entry along its first axis, or along its first two."
        )
    holds_values = (tensor.is_floating_point() or is_content(key, tensor)) and "mask" not in key
    form: AuxForm = "values" if holds_values else "marks"
    return AuxInput("input", form, owner, at_first_tokens(owner, layout), is_stated=True)


def _one_for_each_example(batch: Batch, layout: Layout) -> dict[str, AuxInput]:
    """Return the images and sequences of states that come one per example. For a batch with no placeholders."""
    aux_inputs = {}
    loose = loose_inputs(batch, layout)
    for key, value in batch.items():
        if key in loose and getattr(value, "ndim", 0) > 2 and len(value) == layout.count:
            aux_inputs[key] = AuxInput("input", "values", torch.arange(layout.count), layout.first_tokens)
    return aux_inputs

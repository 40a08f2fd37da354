"""Checking the arguments of `probes.check`, and building a `Call` from them."""

import inspect
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import InputError, require_flags
from ..layout.layout import Lengths
from ..layout.media.encoder_source import has_decoder
from ..layout.pytrees import tensors_in
from . import introspect
from .build_layout import parse_layout, placeholder_ids, with_decoder_inputs
from .call import Call, Forward
from .model_state import ModelState
from .state import (
    usable,
)


def new_call(
    model: nn.Module,
    batch: Mapping[str, Any],
    lengths: Lengths,
    *,
    causal: bool | None = None,
    embedding: nn.Module | str | None = None,
    call: Forward | None = None,
    tokenizer: Any = None,
    keep_tokens: Iterable[int] = (),
    owners: Mapping[str, Any] | None = None,
    decoder_lengths: Lengths | None = None,
    state: ModelState | None = None,
) -> Call:
    """Check the arguments of `probes.check`, and return the call that they describe."""
    _check_arguments(model, batch, causal, call, tokenizer)
    names = {module: name for name, module in model.named_modules()}
    inner = introspect.unwrap(model)
    core = introspect.find_core(inner)
    config = getattr(core, "config", None)
    with torch.inference_mode(False):
        batch = {key: tree_map_only(Tensor, usable, value) for key, value in batch.items()}
        batch = with_decoder_inputs(core, batch)
        placeholders = placeholder_ids(config)
        layout = parse_layout(batch, lengths, placeholders, decoder_lengths=decoder_lengths, owners=owners)
    special = introspect.token_ids(config) | placeholders.keys() | set(getattr(tokenizer, "all_special_ids", ()))
    if causal is None:
        causal = True if has_decoder(batch) else introspect.declared_causal(core)
    if layout.is_tree and causal is False:
        raise InputError("Only a causal model's examples can share a prefix: in any other, it depends on what follows.")
    causal = True if layout.is_tree else causal
    own_embedding = introspect.find_decoder_embedding(inner) if has_decoder(batch) else introspect.find_embedding(inner)
    return Call(
        model=inner,
        names=names,
        forward=_checked_forward(call),
        batch=batch,
        layout=layout,
        state=state or ModelState.of(model),
        causal=None if causal is None else bool(causal),
        embedding=own_embedding if embedding is None else named_module(embedding, names),
        trainable=frozenset(name for name, parameter in inner.named_parameters() if parameter.requires_grad),
        tokenizer=tokenizer,
        special=frozenset(special | checked_token_ids(keep_tokens)),
        replicas=max(len(model.device_ids), 1) if isinstance(model, nn.DataParallel) else 1,
        placeholders=placeholders,
    )


def _check_arguments(model: object, batch: object, causal: bool | None, call: object, tokenizer: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(batch, Mapping) or not all(isinstance(key, str) for key in batch):
        raise InputError(f"batch must map the forward's arguments by name, not be a {type(batch).__name__}.")
    require_flags(causal=causal)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("The model has lazy parameters. Run it once, so that they are made, before checking it.")
    empty = [path for path, tensor in tensors_in(batch).items() if tensor.is_meta]
    if empty:
        raise InputError(f"batch holds no values for {empty[0]}: it is on the meta device.")
    if call is not None and not callable(call):
        raise InputError(f"call must be a function of (model, batch), not {call!r}.")
    if tokenizer is not None and (isinstance(tokenizer, bytes) or not hasattr(tokenizer, "decode")):
        raise InputError(f"tokenizer must be a loaded tokenizer, not a {type(tokenizer).__name__}.")


def _checked_forward(forward: Forward | None) -> Forward | None:
    if forward is not None:
        try:
            inspect.signature(forward).bind("model", "batch")
        except (TypeError, ValueError) as error:
            raise InputError(f"call must take two arguments, the model and the batch: {error}.") from error
    return forward


def named_module(wanted: nn.Module | str, names: dict[nn.Module, str]) -> nn.Module:
    for module, name in names.items():
        if wanted is module or (isinstance(wanted, str) and wanted == name):
            return module
    raise InputError(f"embedding={wanted!r} is not one of the model's named_modules().")


def checked_token_ids(given: object) -> set[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    ids = list(ids) if isinstance(ids, Iterable) else None
    if ids is None or not all(isinstance(token, Integral) for token in ids):
        raise InputError(f"keep_tokens must list token ids, like [2, 50256], not {given!r}.")
    return set(map(int, ids))

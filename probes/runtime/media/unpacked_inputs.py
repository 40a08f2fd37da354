"""What an example has when it is prepared by itself, and a packer may lose: its token types, its decoder's start.

A solo run that was cut out of the pack would share such a loss, and so pass it.
"""

import inspect

import torch
from torch import Tensor

from ...layout.modes import Batch
from .. import introspect
from ..build_layout import TOKEN_TYPES, shifted_right
from ..call import Call


def restored(call: Call) -> Batch:
    """Return the arguments that have to be put right, laid out as the pack is."""
    return token_types(call) | decoder_starts(call)


def token_types(call: Call) -> Batch:
    """Return a processor's token types, if the model takes them and the batch's leave a placeholder unmarked."""
    types = call.layout.modality * call.layout.real
    if call.core is None or not types.any() or not introspect.declared_causal(call.core):
        return {}
    parameters = inspect.signature(call.core.forward).parameters
    key = next((name for name in TOKEN_TYPES if name in parameters), None)
    if key is None:
        return {}
    if key != "mm_token_type_ids":  # The others mark images alone.
        types = (types == 1).long()
    given = call.batch.get(key)
    if isinstance(given, Tensor) and given.shape == types.shape:
        marked = given.cpu() != 0
        mean_something_else = key == "token_type_ids" and marked.any() and not marked[types > 0].any()
        if marked[types > 0].all() or mean_something_else:
            return {}
    return {key: types.to(call.tokens.device)} if types.any() else {}


def decoder_starts(call: Call) -> Batch:
    """Return the decoder's tokens as each example's own labels give them, if they were shifted over the whole row."""
    layout = call.layout
    labels = call.batch.get("labels")
    if call.key != "decoder_input_ids" or call.core is None or not layout.is_packed:
        return {}
    ids = call.tokens.clone(memory_format=torch.contiguous_format)
    if isinstance(labels, Tensor) and labels.shape == ids.shape and _are_shifted_whole(call, labels):
        for tokens in layout.tokens:
            ids.view(-1)[tokens] = shifted_right(call.core, labels.flatten()[tokens][None])[0].to(ids)
    else:
        start = _start_that_only_rows_have(call)
        if start is not None:
            ids.view(-1)[layout.first_tokens] = start
    return {} if torch.equal(ids, call.tokens) else {call.key: ids}


def _are_shifted_whole(call: Call, labels: Tensor) -> bool:
    real = call.layout.real
    return torch.equal(shifted_right(call.core, labels).cpu()[real], call.tokens.cpu()[real])


def _start_that_only_rows_have(call: Call) -> int | None:
    """Return the start token, where each row opens with it and every later example with the EOS of the one before."""
    firsts = call.layout.first_tokens
    ids = call.tokens.flatten().cpu()
    opens_row = firsts % call.layout.shape[1] == 0
    start_ids = introspect.token_ids(call.config, "^decoder_start_token_id$")
    end_ids = introspect.token_ids(call.config, "^eos_token_id$")
    opening_rows = set(ids[firsts[opens_row]].tolist())
    opening_others = set(ids[firsts[~opens_row]].tolist())
    is_shifted = opening_rows == start_ids and opening_others <= end_ids
    return min(start_ids) if start_ids and is_shifted else None

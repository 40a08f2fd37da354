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
    """The arguments that have to be put right, laid out as the pack is."""
    return token_types(call) | decoder_starts(call)


def token_types(call: Call) -> Batch:
    """Those that a processor would give, if the model takes them and the batch's leave a placeholder unmarked."""
    filled = call.layout.modality * call.layout.real
    if call.core is None or not filled.any() or not introspect.declared_causal(call.core):
        return {}
    takes = inspect.signature(call.core.forward).parameters
    key = next((name for name in TOKEN_TYPES if name in takes), None)
    if key is None:
        return {}
    filled = filled if key == "mm_token_type_ids" else (filled == 1).long()
    given = call.batch.get(key)
    if isinstance(given, Tensor) and given.shape == filled.shape:
        marked = given.cpu() != 0
        mean_something_else = key == "token_type_ids" and marked.any() and not marked[filled > 0].any()
        if marked[filled > 0].all() or mean_something_else:
            return {}
    return {key: filled.to(call.tokens.device)} if filled.any() else {}


def decoder_starts(call: Call) -> Batch:
    """The decoder's tokens as each example's own labels give them, if they were shifted over the whole row."""
    layout = call.layout
    labels = call.batch.get("labels")
    if call.key != "decoder_input_ids" or call.core is None or not layout.is_packed:
        return {}
    ids = call.tokens.clone(memory_format=torch.contiguous_format)
    if isinstance(labels, Tensor) and labels.shape == ids.shape and _are_shifted_whole(call, labels):
        for tokens in layout.tokens:
            ids.view(-1)[tokens] = shifted_right(call.core, labels.flatten()[tokens][None])[0].to(ids)
    elif (start := _start_that_only_rows_have(call)) is not None:
        ids.view(-1)[layout.first_tokens] = start
    return {} if torch.equal(ids, call.tokens) else {call.key: ids}


def _are_shifted_whole(call: Call, labels: Tensor) -> bool:
    real = call.layout.real
    return torch.equal(shifted_right(call.core, labels).cpu()[real], call.tokens.cpu()[real])


def _start_that_only_rows_have(call: Call) -> int | None:
    """The start token, where each row opens with it and every later example with the EOS of the one before."""
    firsts = call.layout.first_tokens
    ids = call.tokens.flatten().cpu()
    opens_row = firsts % call.layout.shape[1] == 0
    starts, ends = (introspect.token_ids(call.config, f"^{name}_token_id$") for name in ("decoder_start", "eos"))
    is_shifted = set(ids[firsts[opens_row]].tolist()) == starts and set(ids[firsts[~opens_row]].tolist()) <= ends
    return min(starts) if starts and is_shifted else None

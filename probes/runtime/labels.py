"""Reading a call's labels, and the ids that end an example."""

from torch import Tensor

from ..layout.roles import IGNORED
from . import introspect
from .call import Call


def targets(call: Call) -> Tensor | None:
    """Return the labels that count, each at the token it names. None if the batch has no next-token labels."""
    for key in ("shift_labels", "labels"):
        labels = call.batch.get(key)
        if call.causal and isinstance(labels, Tensor) and tuple(labels.shape) == call.layout.shape:
            shift = 1 if key == "shift_labels" else 0
            labels = labels.cpu().roll(shift, 1)  # Always a copy.
            labels[:, 0] = IGNORED
            return labels
    return None


def end_tokens(call: Call) -> set[int]:
    """Return the EOS ids of the config and of the tokenizer."""
    ids = introspect.token_ids(call.config, "^eos_token_id$")
    of_tokenizer = getattr(call.tokenizer, "eos_token_id", None)
    if of_tokenizer is not None:
        ids.add(of_tokenizer)
    return ids


def closing_targets(call: Call) -> set[int]:
    """Return the ids that an example may be trained to end on, though the next one begins with them.

    Where no EOS is declared, a run's only delimiter may open each example and be the last target of the one before.
    """
    declared = end_tokens(call)
    if declared or len(call.special) != 1:
        return declared
    layout = call.layout
    has_successor = layout.marked(layout.last_tokens) & layout.real.roll(-1, 1)
    has_successor[:, -1] = False
    return set(call.special) - set(call.tokens.cpu()[has_successor].tolist())

"""Reading a call's labels, and the ids that end an example."""

from torch import Tensor

from ..layout.roles import IGNORED
from . import introspect
from .call import Call


def targets(call: Call) -> Tensor | None:
    """The labels that count, each at the token it names. None if the batch has no next-token labels."""
    for key in ("shift_labels", "labels"):
        labels = call.batch.get(key)
        if call.causal and isinstance(labels, Tensor) and tuple(labels.shape) == call.layout.shape:
            labels = labels.cpu().roll(int(key == "shift_labels"), 1)
            labels[:, 0] = IGNORED
            return labels
    return None


def end_tokens(call: Call) -> set[int]:
    own = getattr(call.tokenizer, "eos_token_id", None)
    return introspect.token_ids(call.config, "^eos_token_id$") | ({own} if own is not None else set())

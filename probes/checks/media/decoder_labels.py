"""The label audit of an encoder-decoder: each example's decoder must read its own labels, one token late."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...codes import finding
from ...evidence import numbered
from ...layout.roles import IGNORED
from ...results import Finding
from ...runtime import introspect
from ...runtime.call import Call

#: Fewer labels than this may agree by chance.
_FEWEST = 2


def audit_targets(call: Call, labels: Any) -> Iterator[Finding]:
    is_known = getattr(call.config, "is_encoder_decoder", False) and not call.tokens.is_floating_point()
    if not is_known or not isinstance(labels, Tensor) or labels.shape != call.layout.shape:
        return
    read, wanted = ([each.flatten()[own].tolist() for own in call.layout.tokens] for each in (call.tokens, labels))
    astray = [e for e, ids in enumerate(read) if any(a != b for a, b in _pairs(ids[1:], wanted[e]))]
    unshifted = [e for e in astray if _spells(read[e][1:], wanted[e][1:])]
    if unshifted:
        message = f"In {numbered(unshifted)}, the labels repeat decoder_input_ids, so each token reads its own label."
        yield finding("labels-unshifted", message, fix="Feed the decoder its start token, then the labels.")
    elif crossed := [e for e in astray if any(_spells(read[e][1:], other) for other in wanted)]:
        message = f"In {numbered(crossed)}, the decoder reads another example's labels."
        yield finding("crosses-boundary", message, fix="Make decoder_input_ids of each example's own labels.")
    pad = introspect.token_ids(call.config, "^pad_token_id$") - introspect.token_ids(call.config, "^eos_token_id$")
    padded = [e for e, own in enumerate(wanted) if own[-1] in pad]
    if padded:
        message = f"The labels of {numbered(padded)} end in padding."
        yield finding("labels-on-padding", message, fix="Set the labels of padding to -100.")


def _pairs(ids: list[int], labels: list[int]) -> list[tuple[int, int]]:
    return [(token, label) for token, label in zip(ids, labels, strict=False) if label != IGNORED]


def _spells(ids: list[int], labels: list[int]) -> bool:
    pairs = _pairs(ids, labels)
    return len(pairs) >= _FEWEST and all(token == label for token, label in pairs)

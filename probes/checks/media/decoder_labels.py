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
    # What each decoder reads after its start token, and its labels.
    read = [call.tokens.flatten()[tokens[1:]].tolist() for tokens in call.layout.tokens]
    wanted = [labels.flatten()[tokens].tolist() for tokens in call.layout.tokens]
    astray = [example for example, ids in enumerate(read) if _any_differ(ids, wanted[example])]
    unshifted = [example for example in astray if _spells(read[example], wanted[example][1:])]
    crossed = [example for example in astray if any(_spells(read[example], other) for other in wanted)]
    if unshifted:
        message = f"In {numbered(unshifted)}, the labels repeat decoder_input_ids, so each token reads its own label."
        yield finding("labels-unshifted", message, fix="Feed the decoder its start token, then the labels.")
    elif crossed:
        message = f"In {numbered(crossed)}, the decoder reads another example's labels."
        yield finding("crosses-boundary", message, fix="Make decoder_input_ids of each example's own labels.")
    pad = introspect.token_ids(call.config, "^pad_token_id$") - introspect.token_ids(call.config, "^eos_token_id$")
    padded = [example for example, own in enumerate(wanted) if own[-1] in pad]
    if padded:
        message = f"The labels of {numbered(padded)} end in padding."
        yield finding("labels-on-padding", message, fix="Set the labels of padding to -100.")


def _pairs(ids: list[int], labels: list[int]) -> list[tuple[int, int]]:
    return [(token, label) for token, label in zip(ids, labels, strict=False) if label != IGNORED]


def _any_differ(ids: list[int], labels: list[int]) -> bool:
    return any(token != label for token, label in _pairs(ids, labels))


def _spells(ids: list[int], labels: list[int]) -> bool:
    pairs = _pairs(ids, labels)
    return len(pairs) >= _FEWEST and all(token == label for token, label in pairs)

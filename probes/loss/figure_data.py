"""The data behind the figure of each token's weight in the loss."""

from typing import Any

import torch
from torch import Tensor

from .fetching import as_index, fetched, products
from .reading import TokenWeights, directions
from .token_grads import Key, LossRun

#: The figure holds whole examples, up to about this many tokens.
_TOKENS = 256


def picture(
    packed: LossRun, other: LossRun | None, scale: float, marked: dict[Key, Tensor], temperature: float, *, quotes: bool
) -> dict[str, Any] | None:
    """It starts just before the first example with a `marked` token. `scale` multiplies the unpacked weights."""
    roles = [key.role for key in marked] or [
        forward.role for forward in packed.forwards if forward.role in packed.roles_with_grad
    ]
    forwards = [forward for forward in packed.forwards if forward.role in roles[:1] and forward.sent is not None]
    shown = [
        (forward, key, each) for forward in forwards for key, each in zip(forward.keys, forward.placed, strict=True)
    ]
    first = max(next((place for place, (_, key, _) in enumerate(shown) if key in marked), 0) - 1, 0)
    examples = list[dict[str, Any]]()
    measured = list[list[Tensor]]()
    lengths = 0
    readable = True
    for number, (forward, key, each) in enumerate(shown[first:], first + 1):
        if lengths >= _TOKENS and len(examples) > 1:
            break
        assert forward.sent is not None
        sent = [forward.sent.flatten(0, 1)[as_index(each.tokens)]]
        along = None
        if other is not None and key in other.grads:
            copies = sum(key == seen for _, seen, _ in shown)
            sent.append(other.grads[key].sent[each.span] * scale / copies)
        if forward.hidden is not None and forward.call.causal is not False:
            following = forward.ids.flatten().roll(-1)[each.tokens]
            along = directions(
                forward.call, forward.hidden.flatten(0, 1)[as_index(each.tokens)], following, temperature
            )
        measured.append([products(side, side if along is None else along) for side in sent])
        readable &= along is not None
        tokenizer = forward.call.tokenizer if quotes else None
        examples.append(
            {
                "number": number,
                "marked": marked[key][each.span].nonzero()[:, 0].tolist() if key in marked else [],
                "tokens": None if tokenizer is None else [tokenizer.decode([i]) for i in key.example[each.span]],
            }
        )
        lengths += len(each.tokens)
    on_host = iter(fetched([side for sides in measured for side in sides]))
    readings = [[TokenWeights.of(next(on_host)) for _ in sides] for sides in measured]
    readable &= all(2 * ours.on_target.sum() >= ours.sizes.count_nonzero() for ours, *_ in readings)
    for example, sides in zip(examples, readings, strict=True):
        values = [_rounded(side.weights if readable else side.sizes) for side in sides]
        example |= dict(zip(("packed", "unpacked"), values, strict=False))
    return {"shows": "weight" if readable else "size", "of": len(shown), "examples": examples} if examples else None


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.4g}") for value in torch.nan_to_num(values).tolist()]

"""The data behind the figure of each token's weight in the loss."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..layout.align import Alignment
from .token_grads import ExampleKey, ForwardRecord, LossRun, TokenMasks, as_index, norms_and_dots, to_host
from .token_weights import TokenWeights, cross_entropy_grads

#: The figure holds whole examples, up to about this many tokens.
_TOKENS = 256


class PathWeights(NamedTuple):
    """One example of a tree, where a fork's gradient is a sum over its children."""

    #: By token, the weight of the next one on the path. None where the token's own gradient must tell.
    weights: list[float | None]
    #: The places of the tokens that are trained on their neighbour in the row.
    strays: list[int]


#: By the id of a model call's record, what gives the weights along a path of its tree.
TreeWeights = dict[int, Callable[[list[int]], PathWeights]]


def loss_figure_data(
    packed: LossRun,
    unpacked: LossRun | None,
    scale: float,
    marked: TokenMasks,
    temperature: float,
    trees: TreeWeights,
    *,
    quote: bool,
) -> dict[str, Any] | None:
    """Return each token's weight, packed and unpacked, from just before the first example with a `marked` token.

    `scale` multiplies the unpacked weights. Where the loss is not made of next-token log-probabilities, the norms of
    the gradients are given instead.
    """
    examples = _examples_of_one_model(packed, marked)
    first_marked = next((number for number, (_, key, _) in enumerate(examples) if key in marked), 0)
    start = max(first_marked - 1, 0)
    copies = packed.count_examples()

    entries: list[dict[str, Any]] = []
    on_device: dict[tuple[int, str], Tensor] = {}
    fitted: dict[int, list[float | None]] = {}
    token_count = 0
    shows_weights = True
    for number, (forward, key, alignment) in enumerate(examples[start:], start + 1):
        if token_count >= _TOKENS and len(entries) > 1:
            break
        assert forward.token_grad is not None
        grads = {"packed": forward.token_grad.flatten(0, 1)[as_index(alignment.tokens)]}
        if unpacked is not None and key in unpacked.grads:
            grads["unpacked"] = unpacked.grads[key].grad[alignment.span] * scale / copies[key]
        direction = _next_token_direction(forward, alignment, temperature)
        shows_weights &= direction is not None
        for side, grad in grads.items():
            on_device[len(entries), side] = norms_and_dots(grad, grad if direction is None else direction)

        entry: dict[str, Any] = {"number": number, "marked": [], "tokens": None}
        if key in marked:
            entry["marked"] = marked[key][alignment.span].nonzero()[:, 0].tolist()
        if id(forward) in trees:
            along = trees[id(forward)](alignment.tokens.tolist())
            fitted[len(entries)] = along.weights
            entry["marked"] = sorted({*entry["marked"], *along.strays})
        if packed.has_a_tree:
            entry["shared_by"] = _examples_with_each_target(forward, alignment)
        if quote and forward.call.tokenizer is not None:
            entry["tokens"] = [forward.call.tokenizer.decode([token]) for token in key.example[alignment.span]]
        entries.append(entry)
        token_count += len(alignment.tokens)
    if not entries:
        return None

    on_host = to_host(list(on_device.values()))
    readings = dict(zip(on_device, map(TokenWeights.from_norms_and_dots, on_host), strict=True))
    unfitted = [index for index in range(len(entries)) if index not in fitted]
    shows_weights &= all(_is_mostly_on_target(readings[index, "packed"]) for index in unfitted)
    for (index, side), reading in readings.items():
        values = reading.weights if shows_weights else reading.grad_norms
        if shows_weights and index in fitted:
            pairs = zip(fitted[index], values.tolist(), strict=True)
            values = torch.tensor([read if weight is None else weight for weight, read in pairs])
        entries[index][side] = _rounded(values)
    return {"shows": "weight" if shows_weights else "size", "of": len(examples), "examples": entries}


def _examples_of_one_model(run: LossRun, marked: TokenMasks) -> list[tuple[ForwardRecord, ExampleKey, Alignment]]:
    """Return the examples of the model with the first marked token, or else of the first that gets a gradient."""
    roles = [key.role for key in marked]
    roles += [forward.role for forward in run.forwards if forward.role in run.roles_with_grad]
    if not roles:
        return []
    forwards = [forward for forward in run.forwards if forward.role == roles[0] and forward.token_grad is not None]
    return [(forward, key, alignment) for forward in forwards for key, alignment in forward.examples]


def _examples_with_each_target(forward: ForwardRecord, alignment: Alignment) -> list[int]:
    """Return, for each token of an example, how many examples hold the one after it."""
    counts = Counter(token for other in forward.alignments for token in other.tokens.tolist())
    return [*(counts[token] for token in alignment.tokens[1:].tolist()), 0]


def _next_token_direction(forward: ForwardRecord, alignment: Alignment, temperature: float) -> Tensor | None:
    if forward.hidden is None or forward.call.causal is False:
        return None
    hidden = forward.hidden.flatten(0, 1)[as_index(alignment.tokens)]
    following = torch.cat([alignment.tokens[1:], (alignment.tokens[-1:] + 1) % forward.ids.numel()])
    targets = forward.ids.flatten()[following]
    return cross_entropy_grads(forward.call, hidden, targets, temperature)


def _is_mostly_on_target(reading: TokenWeights) -> bool:
    return bool(2 * reading.on_target.sum() >= reading.grad_norms.count_nonzero())


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.4g}") for value in torch.nan_to_num(values).tolist()]

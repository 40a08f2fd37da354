"""What a packed run shows by itself: targets across a boundary, and sums that run over one."""

from collections.abc import Iterator
from itertools import groupby, pairwise

import torch
from torch import Tensor

from ..runtime.labels import end_tokens
from .reading import TokenWeights, directions, read
from .token_grads import ForwardRecord, Key

#: Weights of one sum agree to within this share, in any precision. Those of two sums count as unequal past four
#: times as much.
_ALIKE = 0.05


def read_next(forward: ForwardRecord, tokens: Tensor, temperature: float) -> TokenWeights | None:
    """The reading of these tokens of the flattened batch, against the token that follows each there."""
    if forward.hidden is None or forward.hidden_grad is None or forward.call.causal is False:
        return None
    following = forward.ids.flatten().roll(-1)[tokens]
    along = directions(forward.call, forward.hidden.flatten(0, 1)[tokens], following, temperature)
    return None if along is None else read(forward.hidden_grad.flatten(0, 1)[tokens], along)


def trained_on_next_example(forward: ForwardRecord, temperature: float) -> list[Key]:
    """The examples whose last token has the first token of the next for its target."""
    if (
        forward.hidden_grad is None or forward.call.has_source
    ):  # There that is a start token, which may also close a target.
        return []
    trained = forward.trained
    ids = forward.ids.flatten()
    starts = {int(each.tokens[0]) for each in forward.placed}
    lasts = {int(each.tokens[-1]): key for key, each in zip(forward.keys, forward.placed, strict=True)}
    ends = torch.tensor([last for last in lasts if last + 1 in starts and trained[last]], dtype=torch.long)
    if not len(ends) or (reading := read_next(forward, ends, temperature)) is None:
        return []
    crossing = ends[reading.on_target]
    if trained[max(lasts)] and set(ids[crossing + 1].tolist()) <= end_tokens(forward.call):
        return []  # Each example is trained to end, and the next begins with that same token.
    return [lasts[int(last)] for last in crossing]


def trained_on_padding(forward: ForwardRecord, temperature: float) -> int:
    """How many padding tokens are trained to predict more padding."""
    if forward.hidden_grad is None:
        return 0
    tokens = (forward.padding & forward.padding.roll(-1) & forward.trained).nonzero()[:, 0]
    reading = read_next(forward, tokens, temperature) if len(tokens) else None
    return 0 if reading is None else int(reading.on_target.sum())


def summed_with_a_neighbour(forward: ForwardRecord, temperature: float) -> dict[Key, Tensor]:
    """Tokens at an example's edge that have the next example's weight, or the last one's, and not their own.

    sums at the right offsets    . + + +|. . - - -|
    one token early              . + + -|. . - - .|
    """
    if forward.hidden_grad is None:
        return {}
    trained = forward.trained & ~forward.padding
    reading = read_next(forward, trained.nonzero()[:, 0], temperature)
    if reading is None or not reading.on_target.all():
        return {}
    weights = torch.zeros(len(trained), dtype=torch.double).masked_scatter(trained, reading.weights)
    own = [weights[each.tokens] for each in forward.placed]
    stretches = [list(_stretches(each)) for each in own]
    found = {}
    for before, after in pairwise(range(len(own))):
        if not stretches[before] or not stretches[after] or not _alike(stretches[before][-1], stretches[after][0]):
            continue
        for example, edge in ((before, -1), (after, 0)):
            first = stretches[example][0]
            last = stretches[example][-1]
            if len(stretches[example]) == 2 and not _alike(first, last, within=4 * _ALIKE):
                stray = torch.tensor([_alike(float(weight), stretches[example][edge]) for weight in own[example]])
                if stray.sum() <= (own[example] != 0).sum() / 2:
                    found[forward.keys[example]] = stray
    return found


def _stretches(weights: Tensor) -> Iterator[float]:
    """The weight of each stretch of trained tokens that weigh alike."""
    values: list[float] = []
    for weight in weights[weights != 0].tolist():
        values.append(values[-1] if values and _alike(values[-1], weight) else weight)
    return (value for value, _ in groupby(values))


def _alike(first: float, second: float, within: float = _ALIKE) -> bool:
    return abs(first - second) <= within * max(abs(first), abs(second))

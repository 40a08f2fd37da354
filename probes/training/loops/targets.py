"""What a plain loop trains each token on, beyond what its model calls show one at a time.

Its loss cannot be run again on the examples unpacked. So the trained tokens are compared with the source's own labels,
and the first step's gradients are read for wrong targets and for the weight of each micro-batch.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...codes import finding
from ...layout.align import ExampleIndex
from ...layout.token_search import as_key
from ...loss.result import never_learns_to_stop
from ...loss.thresholds import OTHER_WEIGHT, PARALLEL_COSINE, SAME_WEIGHT, SMALL_GRADIENT
from ...loss.token_grads import ForwardRecord
from ...loss.token_weights import TokenWeights, weights_towards
from ...results import Finding
from ...runtime.labels import closing_targets
from ..epoch.spans import ExampleSpans

#: Equal examples may have unequal labels. This many are looked at.
_MOST_COPIES = 1000
#: So many trained tokens of a call are read, and this share of them must agree on a target.
_SAMPLE = 64
_MOSTLY = 0.75
_SHIFT_ONCE = "Shift the labels exactly once. A transformers model shifts `labels` by itself."


class Mismatch(NamedTuple):
    """How many tokens are trained though the source does not train them, and the reverse; of so many compared."""

    extra: int = 0
    missing: int = 0
    compared: int = 0


class SourceLabels(NamedTuple):
    examples: ExampleIndex
    #: For each of their tokens, whether the source trains that token to predict the next.
    predicts: np.ndarray
    #: The ids that a packer may have put around an example.
    added: set[int]

    def compare(self, predicts: np.ndarray, spans: ExampleSpans) -> Mismatch:
        """Compare the whole examples of a batch. `predicts` has an entry for each of its tokens."""
        counts = np.zeros(3, dtype=np.int64)
        for start, size, places in self._whole_examples(spans):
            own = predicts[start : start + size - 1]
            copies = (self.predicts[place : place + size - 1] for place in places[:_MOST_COPIES])
            wanted = min(copies, key=lambda copy: (copy != own).sum())
            counts += ((own & ~wanted).sum(), (wanted & ~own).sum(), len(own))
        return Mismatch(*counts.tolist())

    def _whole_examples(self, spans: ExampleSpans) -> Iterator[tuple[int, int, list[int]]]:
        for start, end in zip(spans.starts, spans.ends, strict=True):
            found = whole_example(self.examples, spans.ids.ravel()[start:end], self.added)
            if found is not None:
                skipped, size, places = found
                yield start + skipped, size, places


def whole_example(index: ExampleIndex, piece: np.ndarray, added: set[int]) -> tuple[int, int, list[int]] | None:
    """Find the example that this piece is, less an added BOS or EOS. Return its offset there, its size and places."""
    for first in range(1 + (piece[0] in added)):
        for dropped in range(1 + (piece[-1] in added)):
            tokens = piece[first : len(piece) - dropped]
            places = index.copies.get(as_key(tokens))
            if places:
                return first, len(tokens), places
    return None


def mismatch_findings(mismatch: Mismatch, *, by_labels: bool) -> Iterator[Finding]:
    """Report a mismatch with the source's labels. A loss may skip tokens on purpose, but the labels may not."""
    fix = "Carry each example's own labels into the pack, as you do its input_ids."
    extra = f"{mismatch.extra:,} token(s) are trained that the source's labels leave out"
    missing = f"{mismatch.missing:,} token(s) are not trained, though the source has labels for them"
    message = " and ".join(text for text, count in ((extra, mismatch.extra), (missing, mismatch.missing)) if count)
    if mismatch.extra == mismatch.missing:
        fix += " A loss mask in the source must mark the tokens that are predicted, not those that predict them."
    if mismatch.extra or (mismatch.missing and by_labels):
        yield finding("loss-trains-other-tokens", f"In this step, {message}.", fix=fix)
    elif mismatch.missing:
        yield finding("loss-unlike-source", f"In this step, {message}.", fix=f"Unless the loss skips them: {fix}")


def total(mismatches: Iterable[Mismatch | None]) -> Mismatch:
    return Mismatch(*map(sum, zip(*filter(None, mismatches), strict=True)))


def compare_gradient(forward: ForwardRecord, labels: SourceLabels, spans: ExampleSpans) -> Mismatch:
    """Compare the tokens that get a gradient. One that only a penalty reaches, as a z-loss does, is not trained."""
    predicts = forward.trained.numpy().copy()
    mismatch = labels.compare(predicts, spans)
    if not mismatch.extra:
        return mismatch
    tokens = forward.trained.nonzero()[:, 0]
    reading = weights_towards(forward, tokens, (tokens + 1) % len(predicts))
    predicts[tokens.numpy()] = False if reading is None else _is_more_than_a_penalty(reading).numpy()
    return mismatch._replace(extra=labels.compare(predicts, spans).extra)


def _is_more_than_a_penalty(reading: TokenWeights) -> torch.Tensor:
    """Where the model is sure of a token, a penalty may point as its target does. It is small, and weighs otherwise."""
    is_large = _is_large(reading)
    ratios = reading.weights / reading.weights[is_large].median()
    return reading.on_target & (is_large | ((ratios - 1).abs() < OTHER_WEIGHT))


def _is_large(reading: TokenWeights) -> torch.Tensor:
    return reading.grad_norms >= SMALL_GRADIENT * reading.grad_norms.max()


def target_distance(forward: ForwardRecord) -> int | None:
    """Return how far ahead most tokens' target is: 1 as is usual, 0 or 2. None if the gradient shows none of these."""
    tokens = _inner_sample(forward)
    if not len(tokens):
        return None
    for distance in (1, 2, 0):
        reading = weights_towards(forward, tokens, tokens + distance)
        if reading is not None and reading.on_target[_is_large(reading)].float().mean() >= _MOSTLY:
            return distance
    return None


def wrong_shift(forward: ForwardRecord) -> Iterator[Finding]:
    """Report a loss whose tokens are trained on themselves, or on the token after the next."""
    distance = target_distance(forward)
    if distance == 2:
        yield finding("loss-trains-other-tokens", "Each token is trained on the token after the next.", fix=_SHIFT_ONCE)
    elif distance == 0 and forward.call.causal:
        yield finding("loss-trains-other-tokens", "Each token is trained on itself, not the next.", fix=_SHIFT_ONCE)


def other_terms_reach_an_end(forward: ForwardRecord) -> bool:
    """Return whether a loss of several terms reaches an example's last token. A further head may look past it."""
    last_tokens = [int(alignment.tokens[-1]) for alignment in forward.alignments[:-1]]
    tokens = _inner_sample(forward)
    if not len(tokens) or not forward.trained[last_tokens].any():
        return False
    reading = weights_towards(forward, tokens, tokens + 1)
    if reading is None:
        return False
    cosines = (reading.weights * reading.cross_entropy_norms / reading.grad_norms).abs()
    return bool(cosines.median() < PARALLEL_COSINE)


def wraps_round(forward: ForwardRecord, following: dict[int, set[int]]) -> Iterator[Finding]:
    """Report rows whose last token is trained on their own first token, or on the next row's.

    `following` has the ids that may come after a row. Where those are not known, a row may go on with its own first
    token by chance, and with the next row's because both were cut from one stream.
    """
    count, width = forward.ids.shape
    closing = closing_targets(forward.call)
    trained_rows = forward.trained[width - 1 :: width].nonzero()[:, 0].tolist()
    for distance, which in enumerate(("that row", "another row")):
        first_ids = forward.ids[:, 0].roll(-distance).tolist()
        rows = [row for row in trained_rows if first_ids[row] not in closing | following.get(row, set())]
        is_known = any(row in following for row in rows)
        is_beyond_chance = distance == 0 and len({first_ids[row] for row in rows}) > 1
        if not (is_known or is_beyond_chance):
            continue
        numbers = torch.tensor(rows)
        last_tokens = (numbers + 1) * width - 1
        first_tokens = (numbers + distance) % count * width
        reading = weights_towards(forward, last_tokens, first_tokens)
        if reading is not None and reading.on_target.all():
            message = f"The loss trains the last token of a row to predict the first token of {which}."
            fix = "After a roll, set the target in the last column to -100."
            yield finding("loss-crosses-boundary", message, fix=fix)
            return


def uneven_weights(forwards: Sequence[ForwardRecord]) -> Iterator[Finding]:
    """Warn where all tokens of a micro-batch weigh alike, but otherwise than those of another."""
    weights = []
    for forward in forwards:
        tokens = _inner_sample(forward)
        reading = weights_towards(forward, tokens, tokens + 1) if len(tokens) else None
        if reading is None or reading.on_target.float().mean() < _MOSTLY:
            return
        low, middle, high = reading.weights.quantile(torch.tensor([0.25, 0.5, 0.75], dtype=torch.double)).tolist()
        if low <= 0 or high > (1 + SAME_WEIGHT) * low:
            return
        weights.append(middle)
    is_packed = any(len(forward.alignments) > 1 for forward in forwards)  # One example may have a weight of its own.
    if is_packed and max(weights) > (1 + SAME_WEIGHT) * min(weights):
        message = (
            f"A token of one micro-batch weighs {max(weights) / min(weights):.2f} times as much as one of another, as "
            "in a mean of means."
        )
        fix = "Sum each micro-batch's token losses, and divide by the number of trained tokens in the whole step."
        yield finding("loss-weights", message, fix=fix)


def mostly_untrained(forwards: Sequence[ForwardRecord]) -> Iterator[Finding]:
    """Warn where most examples get no gradient, as when only each row's last one has labels."""
    is_trained = [
        bool(forward.trained[alignment.tokens].any())
        for forward in forwards
        for alignment in forward.alignments
        if len(alignment.tokens) > 1
    ]
    if 0 < 2 * sum(is_trained) < len(is_trained):
        message = f"The step gives {is_trained.count(False)} of its {len(is_trained)} examples no gradient."
        yield finding("examples-untrained", message, fix="Unless that is meant, pack each example's own labels.")


def untrained_ends(forward: ForwardRecord) -> Iterator[Finding]:
    """Warn where the examples end in a special token that is no target, though the token before it is one."""
    ends = torch.tensor([int(one.tokens[-1]) for one in forward.alignments if len(one.tokens) > 2], dtype=torch.long)
    is_special = torch.isin(forward.ids.flatten()[ends], torch.tensor(sorted(forward.call.special)))
    ends = ends[is_special & forward.trained[ends - 2]]
    if len(ends) > 1 and not forward.trained[ends - 1].any():
        yield never_learns_to_stop()


def _inner_sample(forward: ForwardRecord) -> torch.Tensor:
    """Return some trained tokens that have two more of their example after them."""
    inner = torch.cat([alignment.tokens[:-2] for alignment in forward.alignments])
    inner = inner[forward.trained[inner]]
    return inner[:: max(1, len(inner) // _SAMPLE)]

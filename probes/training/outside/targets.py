"""Reading which token each position is trained on, at the edges of examples and shards.

The gradient that cross-entropy sends to a hidden state points from the head's row for the target to the mean of its
rows under the model's own probabilities. So the gradient names the target, however the loss was computed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...codes import finding
from ...evidence import Evidence
from ...layout.roles import IGNORED
from ...loss.result import never_learns_to_stop
from ...loss.thresholds import ON_TARGET_COSINE
from ...measures import Measures
from ...runtime.distributed import sharding
from .examples import UNSTATED
from .lineup import Lineup
from .pieces import Pieces
from .placing import PlacedVisit
from .tap import Visit

#: The loss trains on the next token if this share of the sampled inner tokens are on that target.
_MOSTLY = 0.75
#: Another target is named only if it leaves under this share of the misfit of the right one.
_FITS_BETTER = 0.1
#: The most edges and inner tokens that are read in one visit, and how many at a time.
_MOST_EDGES = 512
_MOST_INNER = 32
_AT_A_TIME = 128


class _Miss(NamedTuple):
    """A position that is not trained as it should be. `token` is the nearest token of an example."""

    code: str
    token: int
    words: str


@dataclass(frozen=True, eq=False)
class Targets:
    #: Whether the loss was seen to train each token on the next one.
    are_next_tokens: bool
    evidence: Evidence


def read_targets(packed: Lineup, pieces: Pieces, *, exempt: np.ndarray | None = None) -> Targets:
    """Check the targets at every edge, except at the `exempt` tokens. Every rank must call this."""
    subject = packed.subject
    stepper = subject.stepper
    head = _head(packed)
    readers = []
    for (visit, ids), placed in zip(packed.visits_of(packed.first), packed.placed, strict=True):
        if subject.trusts_hidden and visit.top is not None and visit.hidden is not None:
            readers.append(_VisitTargets(packed, visit, ids.ravel(), placed))
    cosines = np.concatenate([np.zeros(0), *(reader.read(head) for reader in readers)])
    is_next_token = bool(len(cosines)) and (np.abs(cosines) > ON_TARGET_COSINE).mean() >= _MOSTLY
    if stepper.is_pipeline:
        stepper.holds_the_loss = is_next_token
        packed.forget_tables()
    misses = [miss for reader in readers for miss in reader.pooled_with_a_neighbour()]
    truncated = pieces.truncated  # The ranks work this out together, also those that hold no loss.
    if is_next_token:
        misses += [miss for reader in readers for miss in reader.wrong_targets(truncated)]
    by_rank = stepper.peers.gather((is_next_token, misses))
    are_next_tokens = any(flag for flag, _ in by_rank)
    misses = [miss for _, of_rank in by_rank for miss in of_rank if exempt is None or not exempt[miss.token]]
    if are_next_tokens:
        misses += _dropped_targets(packed, pieces)
    for visit in packed.first.visits:
        visit.hidden = None
        visit.top = None
    evidence = _evidence(misses, pieces)
    if are_next_tokens and _never_trains_the_end(packed):
        evidence = replace(evidence, findings=[*evidence.findings, never_learns_to_stop()])
    return Targets(are_next_tokens, evidence)


def _never_trains_the_end(packed: Lineup) -> bool:
    """Return whether all examples end in a special token that is no target, though the token before it is one."""
    examples = packed.subject.examples
    trained = packed.tables.nonzero("top")
    ends = examples.ends[examples.lengths > 2]
    ends = ends[trained[ends - 3] & packed.tables.seen["top"][ends - 2]]
    is_lost = ~examples.changeable[ends - 1] & ~trained[ends - 2] & (examples.targets[ends - 2] != IGNORED)
    return len(ends) > 1 and bool(is_lost.all())


def _head(packed: Lineup) -> tuple[Tensor, Tensor | None] | None:
    """Return the weight and bias that score the next token. Without a head, the embedding may be tied to that job."""
    stepper = packed.subject.stepper
    layers = (stepper.last_stage, stepper.head, stepper.embedding)
    layer = next((layer for layer in layers if isinstance(getattr(layer, "weight", None), Tensor)), None)
    if layer is None:
        return None
    if sharding.is_sharded(stepper.model):
        layer = sharding.whole_linear(stepper.model, layer)
    weight = layer.weight
    bias = getattr(layer, "bias", None)
    if not isinstance(weight, Tensor) or weight.ndim != 2 or not weight.is_floating_point() or weight.is_meta:
        return None
    return weight.detach(), bias.detach() if isinstance(bias, Tensor) else None


class _VisitTargets:
    """The targets of one visit. Its arrays are by entry."""

    def __init__(self, packed: Lineup, visit: Visit, ids: np.ndarray, placed: PlacedVisit) -> None:
        assert visit.hidden is not None and visit.top is not None
        self.examples = examples = packed.subject.examples
        self.hidden = visit.hidden
        self.top = visit.top
        self.ids = ids
        self.tokens = tokens = placed.tokens
        self.is_trained = (visit.top != 0).any(1).numpy()
        self.next = np.full(len(tokens), -1)
        self.next[placed.grid[:, :-1]] = placed.grid[:, 1:]
        self.previous = np.full(len(tokens), -1)
        self.previous[placed.grid[:, 1:]] = placed.grid[:, :-1]
        #: The token at the next entry of the row, or -1.
        self.next_token = np.where(self.next >= 0, tokens[self.next], -1)
        is_last = np.append(examples.offset[1:] == 0, True)
        following = np.where(is_last, IGNORED, np.roll(examples.ids, -1))
        expected = np.where(examples.targets >= 0, examples.targets, following)
        self.expected = np.where(tokens >= 0, expected[tokens], IGNORED)
        self.is_inner = (tokens >= 0) & ~is_last[tokens] & (self.next_token == tokens + 1)
        #: For each entry that was read: the cosine with its expected target, the best target, and that one's cosine.
        self._read: dict[int, tuple[float, int, float]] = {}

    def read(self, head: tuple[Tensor, Tensor | None] | None) -> np.ndarray:
        """Read the edges and a sample of the inner tokens. Return the sample's cosines with the next token."""
        if head is None or head[0].shape[1] != self.hidden.shape[1] or self.expected.max() >= len(head[0]):
            return np.zeros(0)
        inner = _spread(np.flatnonzero(self.is_trained & self.is_inner), _MOST_INNER)
        is_deep_padding = (self.tokens < 0) & (self.tokens[self.previous] < 0) & (self.next_token < 0)
        edges = _spread(np.flatnonzero(self.is_trained & ~self.is_inner & ~is_deep_padding), _MOST_EDGES)
        entries = np.concatenate([inner, edges])
        for start in range(0, len(entries), _AT_A_TIME):
            some = entries[start : start + _AT_A_TIME]
            fits = _fit_targets(self.hidden[some], self.top[some], torch.from_numpy(self.expected[some]), *head)
            self._read.update(zip(some.tolist(), zip(*fits, strict=True), strict=True))
        return np.array([self._read[entry][0] for entry in inner.tolist()])

    def wrong_targets(self, truncated: list[int]) -> Iterator[_Miss]:
        examples = self.examples
        openers = examples.ids[examples.starts]
        for entry, (cosine, target, best) in self._read.items():
            token = int(self.tokens[entry])
            if self.is_inner[entry] or abs(best) < ON_TARGET_COSINE or target == self.expected[entry]:
                continue
            next_token = self.next_token[entry]
            opens_next = next_token >= 0 and not examples.offset[next_token] and target == examples.ids[next_token]
            is_added = self.next[entry] >= 0 and next_token < 0 and target == self.ids[self.next[entry]]
            if self.expected[entry] >= 0:
                if is_added and self._is_cut_after(token, truncated):  # It gets its EOS after it is cut.
                    continue
                if abs(cosine) < ON_TARGET_COSINE and 1 - abs(best) < _FITS_BETTER * (1 - abs(cosine)):
                    words = f"on the id {target}, and not on its next token, {self.expected[entry]}"
                    yield _Miss("loss-crosses-boundary" if opens_next else "loss-trains-other-tokens", token, words)
            elif token >= 0:
                others = np.delete(openers, examples.owner[token])
                if opens_next or (target in others and not is_added and self.next[entry] < 0):
                    yield _Miss("loss-crosses-boundary", token, "on the first token of another example")
            elif opens_next and self.previous[entry] >= 0 and self._ends_an_example(self.previous[entry]):
                words = "with an added token after it, which is trained on the first token of the next example"
                yield _Miss("loss-crosses-boundary", int(self.tokens[self.previous[entry]]), words)
        yield from self._trained_padding()
        yield from self._trained_without_a_label()

    def _trained_without_a_label(self) -> Iterator[_Miss]:
        """Look among the sampled inner tokens. In a tree, another example may have a label for a shared one."""
        examples = self.examples
        if examples.depth is not examples.offset:
            return
        for entry, (cosine, _, _) in self._read.items():
            token = int(self.tokens[entry])
            if self.is_inner[entry] and examples.targets[token] == IGNORED and abs(cosine) > ON_TARGET_COSINE:
                yield _Miss("loss-unlike-source", token, "on a token that its own labels leave out")

    def _is_cut_after(self, token: int, truncated: list[int]) -> bool:
        """Return whether the step drops the rest of this token's example. A last token may be dropped unnoticed."""
        return self.examples.owner[token] in truncated or token + 2 in self.examples.ends

    def _ends_an_example(self, entry: int) -> bool:
        """Return whether this is an example's last token, and what follows it an added EOS rather than a BOS."""
        token = self.tokens[entry]
        opens_with_added = (self.tokens[self.previous < 0] < 0).all()
        return token >= 0 and token + 1 in self.examples.ends and not opens_with_added

    def _trained_padding(self) -> Iterator[_Miss]:
        """Look for three equal tokens of no example in a row, of which the first two are trained."""
        filler = (self.tokens < 0) & (self.next >= 0) & (self.next_token < 0) & (self.ids[self.next] == self.ids)
        filler &= self.is_trained
        follows_an_example = (self.previous >= 0) & (self.tokens[self.previous] >= 0)
        for entry in np.flatnonzero(filler & filler[self.next] & follows_an_example)[:1]:
            yield _Miss("loss-on-padding", int(self.tokens[self.previous[entry]]), "with the padding after it")

    def pooled_with_a_neighbour(self) -> Iterator[_Miss]:
        """Tokens that are pooled get one gradient. Look for an edge token that has its neighbour's, and not its own."""
        owner = self.examples.owner
        is_boundary = (self.tokens >= 0) & (self.next_token >= 0) & (owner[self.tokens] != owner[self.next_token])
        for left in np.flatnonzero(is_boundary & self.is_trained).tolist():
            right = self.next[left]
            if not torch.equal(self.top[left], self.top[right]):
                continue
            for edge, inward in ((left, self.previous[left]), (right, self.next[right])):
                is_own = (
                    inward >= 0 and self.tokens[inward] >= 0 and owner[self.tokens[inward]] == owner[self.tokens[edge]]
                )
                if is_own and self.is_trained[inward] and not torch.equal(self.top[edge], self.top[inward]):
                    yield _Miss("loss-wrong-offsets", int(self.tokens[edge]), "as a part of the example beside it")


def _spread(entries: np.ndarray, most: int) -> np.ndarray:
    return entries[:: -(-len(entries) // most) or 1]


def _fit_targets(
    hidden: Tensor, top: Tensor, expected: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[list[float], list[int], list[float]]:
    """Return each gradient's cosine with that for its expected target; the target that fits best; and its cosine."""
    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        weight = weight.float()
        top = nn.functional.normalize(top.to(weight.device, torch.float32), dim=1, eps=1e-30)
        logits = nn.functional.linear(hidden.to(weight), weight, None if bias is None else bias.float())
        probabilities = logits.softmax(1)
        mean = probabilities @ weight
        along = (top * mean).sum(1, keepdim=True) - top @ weight.T
        squares = mean.square().sum(1, keepdim=True) - 2 * mean @ weight.T + weight.square().sum(1)
        best = (along.abs() / squares.clamp(min=1e-3 * weight.square().sum(1).mean()).sqrt()).argmax(1)

        def cosine(targets: Tensor) -> Tensor:
            targets = targets.to(weight.device).clamp(min=0)[:, None]
            others = probabilities.scatter(1, targets, 0.0)  # Subtracting 1 would lose a target that is nearly learnt.
            direction = others @ weight - others.sum(1, keepdim=True) * weight[targets[:, 0]]
            return (top * nn.functional.normalize(direction, dim=1, eps=1e-30)).sum(1)

        return cosine(expected).tolist(), best.tolist(), cosine(best).tolist()


def _dropped_targets(packed: Lineup, pieces: Pieces) -> list[_Miss]:
    """Return the last tokens of shards that are not trained, though their labels or their neighbours say they are."""
    examples = packed.subject.examples
    tables = packed.tables
    trained = tables.nonzero("top")
    is_between = np.roll(trained, 1) & np.roll(trained, -1) & (examples.offset > 0) & (np.roll(examples.offset, -1) > 0)
    is_hole = tables.seen["top"] & ~trained & np.where(examples.targets == UNSTATED, is_between, examples.targets >= 0)
    ends = [stretch.tokens.stop - 1 for example in pieces.split for stretch in pieces.of(example)[:-1]]
    holes = [token for token in ends if is_hole[token]]
    if len(holes) < is_hole.sum():  # The loss leaves out tokens anywhere, as clipping does.
        return []
    return [
        _Miss("loss-trains-other-tokens", token, "on nothing, since its target is on another rank") for token in holes
    ]


def _evidence(misses: list[_Miss], pieces: Pieces) -> Evidence:
    examples = pieces.examples
    findings = []
    measures = Measures()
    for code in dict.fromkeys(miss.code for miss in misses):
        tokens = sorted({miss.token for miss in misses if miss.code == code})
        first = next(miss for miss in misses if miss.code == code and miss.token == tokens[0])
        example = int(examples.owner[first.token])
        marked = np.arange(len(examples.ids)) == first.token
        message = f"{pieces.named(example, marked)} is trained {first.words}."
        if tokens[1:]:
            message += f" It is the same at {len(tokens) - 1} more token(s)."
        fix = _fix(code, is_split=bool(pieces.split), is_tree=examples.depth is not examples.offset)
        findings.append(finding(code, message, fix=fix))
        if findings[-1].severity == "error":
            measures = measures or pieces.fault(example, marked)
    return Evidence.from_findings("targets", findings, measures=measures)


def _fix(code: str, *, is_split: bool, is_tree: bool) -> str:
    if code == "loss-on-padding":
        return "Give padding the label -100."
    if code == "loss-unlike-source":
        return "Unless that is meant, pack each example's own labels."
    if code == "loss-wrong-offsets":
        return "Pool or sum each example between its own offsets."
    if is_tree:
        return "Score each token from its parent, and not from its neighbour in the row."
    if code == "loss-trains-other-tokens" and is_split:
        return "Shift the targets on the whole row, and split them over the ranks after that."
    return "Shift the targets inside each example, and give its last token none."

"""The loss on a tree. A shared token's gradient is a sum over its children, so each child's weight is fitted.

Each token must be scored from its parent, and a shared one must weigh as much as all the examples that train it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import torch
from torch import Tensor

from ..layout.align import Tokens
from ..measures import LOSS_AT_FORKS, THE_LOSS, UNPACKED_LOSS, Coverage, not_covered, probed
from ..runtime.labels import targets
from .figure_data import PathWeights
from .objective import ExpectedLossMask
from .result import LossResult
from .thresholds import ON_TARGET_COSINE, OTHER_WEIGHT, SAME_WEIGHT
from .token_grads import ExampleKey, ForwardRecord, LossRun, TokenMasks
from .token_weights import TokenWeights, cross_entropy_grads

#: The loss is made of log-probabilities if this share of the trained tokens are explained by their children's.
_MOSTLY = 0.75
_FROM_THE_PARENT = "Score each token from its parent's hidden state, or let each branch repeat the last shared token."


def check_tree(
    result: LossResult,
    forward: ForwardRecord,
    temperature: float,
    masks: Mapping[Tokens, ExpectedLossMask],
    *,
    clips: bool = False,
) -> list[Coverage]:
    """Add the findings on one model call's tree, and return how far its loss is covered.

    Of a loss that `clips` tokens, only the targets can be judged.
    """
    weights = EdgeWeights.read(forward, temperature)
    if weights is None:
        note = "It is not made of next-token log-probabilities, so it cannot be read. Use probes.check_step."
        return [not_covered(THE_LOSS, note)]
    result.tree_weights[id(forward)] = weights.along
    message = "The loss scores the first token of {examples} from its neighbour in the row, and not from its parent."
    result.report("loss-crosses-boundary", weights.scored_from_a_neighbour(), message, fix=_FROM_THE_PARENT)
    if clips:
        return [probed(LOSS_AT_FORKS, "Each token's target was read from its gradient.")]
    message = "The loss leaves out the first token after a fork in {examples}, and trains the next."
    is_as_labelled = targets(forward.call) is not None and not masks
    code = "loss-unlike-source" if is_as_labelled else "loss-trains-other-tokens"
    result.report(code, weights.dropped_at_forks(), message, fix=_FROM_THE_PARENT)
    message = (
        "A token that several examples share is trained once, and not once for each: {count} token(s) of {examples}."
    )
    fix = (
        "Weight each shared token's loss by the number of examples that train it, and count it that often in the mean."
    )
    result.report("loss-trains-other-tokens", weights.trained_once(masks), message, fix=fix)
    result.report_wrong_offsets(weights.with_anothers_weight())
    message = "The loss and the source disagree on whether to train {count} token(s) of {examples}."
    result.report("loss-trains-other-tokens", weights.unlike_source(masks), message)
    coverage = [probed(LOSS_AT_FORKS, "Each token's target and weight were read from its gradient.")]
    if not weights.are_uniform and result.unpacked is None:
        note = "The examples of a tree have different weights, and cannot be run unpacked here. Use probes.check_step."
        coverage.append(not_covered(UNPACKED_LOSS, note))
    return coverage


def keep_weights_for_figure(result: LossResult, forward: ForwardRecord, temperature: float) -> None:
    weights = EdgeWeights.read(forward, temperature)
    if weights is not None:
        result.tree_weights[id(forward)] = weights.along


def report_shared_tokens(result: LossResult, run: LossRun, wrong: TokenMasks) -> None:
    """Report the tokens that differ from unpacked, if all of them are shared."""
    shared = {}
    for forward in run.forwards:
        holders = torch.bincount(torch.cat([alignment.tokens for alignment in forward.alignments]))
        for key, alignment in forward.examples:
            shared[key] = torch.zeros(len(key.example), dtype=torch.bool)
            shared[key][alignment.span] = holders[alignment.tokens] > 1
            shared[key][1:] |= shared[key][:-1].clone()  # A branch may repeat the last token that it shares.
    if not any((mask & ~shared[key]).any() for key, mask in wrong.items()):
        message = "Shared tokens do not get the sum of their examples' gradients: {count} token(s) of {examples}."
        fix = "Train a shared token once for each example, with its weight, and a branch's first token from its parent."
        result.report("loss-trains-other-tokens", wrong, message, fix=fix)


@dataclass
class EdgeWeights:
    """How much the loss trains each token, from its parent. Tokens index the flattened batch."""

    forward: ForwardRecord
    #: By token. One whose parent has too many children to tell apart has none.
    weights: dict[int, float]
    #: The tokens that are trained on the next column's, which is no child of theirs.
    strays: list[int]

    @classmethod
    def read(cls, forward: ForwardRecord, temperature: float) -> "EdgeWeights | None":
        if forward.hidden is None or forward.hidden_grad is None:
            return None
        ids = forward.ids.flatten().tolist()
        children: dict[int, set[int]] = defaultdict(set)
        for alignment in forward.alignments:
            path = alignment.tokens.tolist()
            for parent, child in zip(path, path[1:], strict=False):
                children[parent].add(child)
        trained = (forward.trained & ~forward.padding).nonzero()[:, 0].tolist()
        own_targets = {token: sorted({ids[child] for child in children[token]}) for token in trained}
        neighbours = {token: [ids[(token + 1) % len(ids)]] for token in trained}
        with_neighbour = {token: list(dict.fromkeys(own_targets[token] + neighbours[token])) for token in trained}
        fits = _fitted(forward, with_neighbour, temperature)
        if not fits or sum(is_explained for _, is_explained in fits.values()) < _MOSTLY * len(fits):
            return None

        weights = {child: 0.0 for of_parent in children.values() for child in of_parent}
        strays = []
        #: Children of one token that have one id, and so only a weight together.
        alike: dict[tuple[int, ...], float] = {}
        for token, (by_target, is_explained) in fits.items():
            largest = max(map(abs, by_target))
            can_tell = is_explained and 2 * len(by_target) <= forward.hidden.shape[-1]
            by_target = [weight if abs(weight) > SAME_WEIGHT * largest else 0.0 for weight in by_target]
            if can_tell and len(by_target) > len(own_targets[token]) and by_target[-1]:
                strays.append(token)
            for child in children[token]:
                twins = [other for other in children[token] if ids[other] == ids[child]]
                if can_tell and len(twins) == 1:
                    weights[child] = by_target[own_targets[token].index(ids[child])]
                else:
                    del weights[child]
                    if can_tell:
                        alike[tuple(sorted(twins))] = by_target[own_targets[token].index(ids[child])]
        for twins_of_one_id, total in alike.items():
            following = [sum(weights.get(token, 0.0) for token in children[twin]) for twin in twins_of_one_id]
            weights |= dict(zip(twins_of_one_id, _dealt_out(total, following), strict=False))
        return cls(forward, weights, strays)

    @cached_property
    def _paths(self) -> list[tuple[ExampleKey, list[int]]]:
        return [(key, alignment.tokens.tolist()) for key, alignment in self.forward.examples]

    @cached_property
    def _through(self) -> dict[int, list[int]]:
        """By token, the examples whose paths it is on."""
        through = defaultdict(list)
        for number, (_, path) in enumerate(self._paths):
            for token in path:
                through[token].append(number)
        return through

    @cached_property
    def _own(self) -> list[list[float]]:
        """By example, the weights of the trained tokens that it shares with no other."""
        paths = (path for _, path in self._paths)
        return [[self.weights[t] for t in path if len(self._through[t]) == 1 and self.weights.get(t)] for path in paths]

    @cached_property
    def are_uniform(self) -> bool:
        weights = [weight for own in self._own for weight in own]
        return bool(weights) and all(_is_close(weight, weights[0]) for weight in weights)

    def along(self, path: list[int]) -> PathWeights:
        """Return what the figure shows of one example."""
        weights = [self.weights.get(token) for token in path[1:]]
        is_leaf = all(other[-1] == path[-1] for _, other in self._paths if path[-1] in other)
        strays = set(self.strays)
        weights.append(None if is_leaf or path[-1] in strays else 0.0)
        return PathWeights(weights, [place for place, token in enumerate(path) if token in strays])

    def _marked(self, tokens: list[int], *, at_parent: bool = True) -> TokenMasks:
        """Mark, in every example that these tokens are in, the token from which each is predicted."""
        masks: TokenMasks = {}
        for token in tokens:
            for number in self._through[token]:
                key, path = self._paths[number]
                mask = masks.setdefault(key, torch.zeros(len(key.example), dtype=torch.bool))
                mask[max(path.index(token) - at_parent, 0)] = True
        return masks

    def scored_from_a_neighbour(self) -> TokenMasks:
        return self._marked([token + 1 for token in self.strays if token + 1 in self._through])

    def dropped_at_forks(self) -> TokenMasks:
        """Return the untrained first tokens of branches whose second token is trained, as is a sibling's first."""
        firsts: dict[int, dict[int, int | None]] = defaultdict(dict)
        for _, path in self._paths:
            for parent, token, following in zip(path, path[1:], [*path[2:], None], strict=False):
                firsts[parent][token] = following
        dropped = []
        for siblings in firsts.values():
            if any(self.weights.get(token) for token in siblings):
                untrained = [token for token in siblings if self.weights.get(token) == 0]
                dropped += [token for token in untrained if self.weights.get(siblings[token] or -1)]
        return self._marked([token for token in dropped if token - 1 not in self.strays])

    def trained_once(self, masks: Mapping[Tokens, ExpectedLossMask]) -> TokenMasks:
        """Return the shared tokens that weigh as much as one example's own, where several examples train them."""
        typical = [median(own) for own in self._own if own and all(_is_close(weight, own[0]) for weight in own)]
        if not self.are_uniform or not typical:
            return {}
        once = []
        for token, weight in self.weights.items():
            trainers = [number for number in self._through[token] if self._trains(number, token, masks)]
            if len(trainers) > 1 and _is_close(weight, typical[0]):
                once.append(token)
        return self._marked(once)

    def _trains(self, number: int, token: int, masks: Mapping[Tokens, ExpectedLossMask]) -> bool:
        key, path = self._paths[number]
        return key.example not in masks or bool(masks[key.example].trained[path.index(token) - 1])

    def with_anothers_weight(self) -> TokenMasks:
        """Return an example's first or last own token, where it has another example's weight and the rest have one."""
        typical = [median(own) if len(own) > 2 else None for own in self._own]
        wrong = []
        for number, (_, path) in enumerate(self._paths):
            own = [token for token in path if len(self._through[token]) == 1 and self.weights.get(token)]
            usual = typical[number]
            if usual is None or not all(_is_close(self.weights[token], usual) for token in own[1:-1]):
                continue
            for token in (own[0], own[-1]):
                is_anothers = any(other is not None and _is_close(self.weights[token], other) for other in typical)
                if is_anothers and not _is_close(self.weights[token], usual, OTHER_WEIGHT):
                    wrong.append(token)
        return self._marked(wrong)

    def unlike_source(self, masks: Mapping[Tokens, ExpectedLossMask]) -> TokenMasks:
        """Return an example's own tokens that are trained though the source says no, or are the one that is not."""
        wrong = []
        for number, (key, path) in enumerate(self._paths):
            if key.example not in masks or masks[key.example].kind == "everything" or not self._own[number]:
                continue
            own = [token for token in path[1:] if len(self._through[token]) == 1 and token in self.weights]
            unlike = [token for token in own if bool(self.weights[token]) != self._trains(number, token, masks)]
            wrong += unlike if len(unlike) == 1 else [token for token in unlike if self.weights[token]]
        return self._marked(wrong)


def _dealt_out(total: float, following: list[float]) -> list[float]:
    """Return each twin's weight, if their `total` is that of the tokens `following` all of them, or all but one."""
    slack = SAME_WEIGHT * max(map(abs, following))
    if abs(total - sum(following)) <= slack:
        return following
    for left_out, weight in enumerate(following):
        if abs(total + weight - sum(following)) <= slack:
            return [*following[:left_out], 0.0, *following[left_out + 1 :]]
    return []


def _fitted(
    forward: ForwardRecord, candidates: dict[int, list[int]], temperature: float
) -> dict[int, tuple[list[float], bool]] | None:
    """Return, for each token, the weight of each of these targets in its gradient, and whether they explain it."""
    assert forward.hidden is not None and forward.hidden_grad is not None
    counts = [len(of_token) for of_token in candidates.values()]
    tokens = torch.tensor(list(candidates), dtype=torch.long).repeat_interleave(torch.tensor(counts, dtype=torch.long))
    wanted = torch.tensor([target for of_token in candidates.values() for target in of_token], dtype=torch.long)
    directions = cross_entropy_grads(forward.call, forward.hidden.flatten(0, 1)[tokens], wanted, temperature)
    if directions is None:
        return None
    grads = forward.hidden_grad.flatten(0, 1)[tokens]
    singly = TokenWeights.from_grads(grads, directions)
    fits = {}
    start = 0
    for token, count in zip(candidates, counts, strict=True):
        if count == 1:
            fits[token] = ([float(singly.weights[start])], bool(singly.on_target[start]))
        else:
            fits[token] = _least_squares(directions[start : start + count], grads[start])
        start += count
    return fits


def _least_squares(directions: Tensor, grad: Tensor) -> tuple[list[float], bool]:
    columns = directions.cpu().double().T
    grad = grad.cpu().double()
    weights = torch.linalg.lstsq(columns, grad[:, None], driver="gelsd").solution[:, 0]
    return weights.tolist(), bool((columns @ weights).norm() > ON_TARGET_COSINE * grad.norm())


def _is_close(first: float, second: float, share: float = SAME_WEIGHT) -> bool:
    return abs(first - second) <= share * max(abs(first), abs(second))

"""Comparing the tokens that get a gradient with those that the source data says to train."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..layout.roles import IGNORED
from ..runtime.labels import end_tokens, targets
from .objective import ExpectedLossMask, Objective
from .result import LossResult
from .thresholds import ALREADY_LEARNT
from .token_grads import ExampleGrads, ExampleKey, ForwardRecord, LossRun, TokenMasks
from .token_weights import TokenWeights, cross_entropy_grads

_CARRY_THE_LABELS = (
    "Carry each example's own labels into the pack. Do not work them out again from EOS or from offsets."
)


@dataclass
class MaskMismatch:
    """For each example, the tokens that are trained though the source does not train them, and the reverse."""

    extra: TokenMasks = field(default_factory=dict)
    missing: TokenMasks = field(default_factory=dict)

    @property
    def tokens(self) -> TokenMasks:
        """Both kinds together."""
        tokens = dict(self.missing)
        for key, extra in self.extra.items():
            tokens[key] = extra | self.missing.get(key, False)
        return tokens


def check_loss_mask(result: LossResult, objective: Objective, run: LossRun) -> None:
    """Add a finding wherever the loss trains other tokens than the source does.

    `run` is the result's own, or for a tree that of its examples unpacked.
    """
    assert result.run is not None
    is_packed = result.run.is_packed
    mismatches = _mismatches_by_kind(objective, run)
    _check_labels(result, objective, run, mismatches["labels"], is_packed=is_packed)
    if not is_packed:
        return
    _check_answers(result, objective, mismatches["answer"].tokens)
    cleared = _cleared_at_inner_eos(mismatches["everything"].missing, end_tokens(run.forwards[0].call))
    message = "The loss is masked at every EOS, also inside an example: {count} token(s) of {examples} are not trained."
    result.report("loss-trains-other-tokens", cleared, message, fix=_CARRY_THE_LABELS)


def check_unpacked_mask(result: LossResult, objective: Objective, unpacked: LossRun) -> None:
    """Report the tokens that rollouts train alone too, though the source does not. Their loss may clip any other."""
    message = "The loss trains {count} token(s) of {examples} that the source examples leave untrained."
    extra = _mismatches_by_kind(objective, unpacked)["labels"].extra
    result.report("loss-trains-other-tokens", extra, message, fix=_CARRY_THE_LABELS)


def _check_labels(
    result: LossResult, objective: Objective, run: LossRun, mismatch: MaskMismatch, *, is_packed: bool
) -> None:
    """Report where the loss departs from the source's own labels. A loss may skip labelled tokens on purpose."""
    if not mismatch.tokens:
        return
    is_fault = (
        bool(mismatch.extra)
        or _is_off_by_one(objective, mismatch.missing)
        or _batch_lacks_labels(run, mismatch.missing)
    )
    message = "The loss and the source's labels disagree on whether to train {count} token(s) of {examples}."
    if not is_fault:
        result.report("loss-unlike-source", mismatch.tokens, message, severity="info")
    elif is_packed:
        result.report("loss-trains-other-tokens", mismatch.tokens, message, fix=_CARRY_THE_LABELS)
    else:
        result.report("loss-unlike-source", mismatch.tokens, message)


def _check_answers(result: LossResult, objective: Objective, tokens: TokenMasks) -> None:
    """Report a loss that is one token off the source's split into prompt and answer, unless the stock one is too."""
    if not tokens:
        return
    reference = result.reference
    roles = {key.role for key in tokens}
    if reference is not None and reference.kind == "stock" and roles <= reference.run.roles_with_grad:
        return
    if _is_off_by_one(objective, tokens):
        message = "The loss is one token off at the edges of the answers: {count} token(s) of {examples}."
        result.report(
            "loss-trains-other-tokens",
            tokens,
            message,
            fix="Shift the loss mask and the offsets in the same way as the labels.",
        )


def _is_off_by_one(objective: Objective, tokens: TokenMasks) -> bool:
    expected = {key: objective.expected_masks[key.example].trained for key in tokens}
    return all_at_edges(tokens, expected, end_tokens(objective.calls[0]))


def _batch_lacks_labels(run: LossRun, missing: TokenMasks) -> bool:
    """Return whether the batch itself has no label for such a token, so that it is not the loss that skips it."""
    forward = run.forwards[0]
    labels = targets(forward.call)
    if labels is None or not torch.equal(forward.ids, forward.call.tokens.cpu()):
        return False
    has_no_target = (labels.flatten() == IGNORED).roll(-1)
    for key, alignment in forward.examples:
        if key in missing and (has_no_target[alignment.tokens] & missing[key][alignment.span]).any():
            return True
    return False


def _mismatches_by_kind(objective: Objective, run: LossRun) -> defaultdict[str, MaskMismatch]:
    """Return the mismatches by `ExpectedLossMask.kind`."""
    mismatches = defaultdict[str, MaskMismatch](MaskMismatch)
    for forward in run.forwards:
        if forward.hidden is None or forward.role not in run.roles_with_grad or forward.call.causal is False:
            continue
        for key in forward.keys:
            expected = objective.expected_masks.get(key.example)
            grads = run.grads[key]
            if expected is None:
                continue
            if expected.kind != "labels" and not grads.trained.any():
                continue  # An answer with no advantage, or past a hinge, has no weight at all.
            extra, missing = _extra_and_missing(forward, key, grads, expected, objective.temperature)
            if extra.any():
                mismatches[expected.kind].extra[key] = extra
            if missing.any():
                mismatches[expected.kind].missing[key] = missing
    return mismatches


def _extra_and_missing(
    forward: ForwardRecord, key: ExampleKey, grads: ExampleGrads, expected: ExpectedLossMask, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return one example's tokens that are trained and should not be, and those that are not and should be.

    A penalty on every token is no training of a target, and a target that is already learnt gets no gradient.
    """
    assert grads.hidden is not None
    extra = grads.trained & ~expected.trained
    missing = expected.trained & ~grads.trained & grads.has_hidden
    if not (extra | missing).any():
        return extra, missing
    next_tokens = torch.tensor(key.example).roll(-1)
    cross_entropy_grad = cross_entropy_grads(forward.call, grads.hidden.float(), next_tokens, temperature)
    if cross_entropy_grad is None:
        return extra, missing
    weights = TokenWeights.from_grads(grads.grad, cross_entropy_grad)
    if expected.kind != "answer":
        extra &= weights.on_target
        extra[-1] = False
    norms = weights.cross_entropy_norms
    return extra, missing & (norms > ALREADY_LEARNT * norms.median())


def all_at_edges(tokens: TokenMasks, trained: TokenMasks, eos_ids: set[int]) -> bool:
    """Return whether all `tokens` lie at an end of a trained stretch or beside an EOS, as a slip of one does."""
    for key, mask in tokens.items():
        padded = torch.nn.functional.pad(trained[key], (1, 1))
        edges = (trained[key] != padded[:-2]) | (trained[key] != padded[2:])
        if (mask & ~edges & ~_beside_inner_eos(key, eos_ids)).any():
            return False
    return True


def _beside_inner_eos(key: ExampleKey, eos_ids: set[int]) -> Tensor:
    """Return the tokens that are an EOS inside the example, or have one for their target."""
    is_inner_eos = torch.tensor([token in eos_ids for token in key.example[:-1]] + [False])
    return is_inner_eos | is_inner_eos.roll(-1)


def _cleared_at_inner_eos(missing: TokenMasks, eos_ids: set[int]) -> TokenMasks:
    """Return the untrained tokens beside an EOS that ends no example. Nothing if others are untrained too."""
    cleared = {}
    for key, mask in missing.items():
        beside_eos = _beside_inner_eos(key, eos_ids)
        if (mask & ~beside_eos)[:-2].any():
            return {}
        if (mask & beside_eos).any():
            cleared[key] = mask & beside_eos
    return cleared

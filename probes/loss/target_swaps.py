"""Changing what the loss takes as its targets, to see which tokens' gradients move.

This finds two faults that an example has alone too, so that no unpacked run shows them.
Each is recognised by a majority of the tokens.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..layout.layout import Layout
from ..layout.roles import IGNORED, has_tokens, role, token_key
from ..runtime.call import Call
from ..runtime.labels import closing_targets
from .compare import compare
from .rerun import LossRunner
from .token_grads import ExampleGrads, ExampleKey, TokenMasks

#: Heads that predict several tokens at once look at most this far ahead.
_FARTHEST_TARGET = 8
#: The teacher's output is changed at every so many tokens. A slip of fewer is seen.
_TEACHER_STRIDE = 5


def shifted_targets_that_cross(runner: LossRunner) -> list[ExampleKey]:
    """Return the examples that are trained on the next one, through targets that the batch holds already shifted."""
    call = runner.objective.calls[0]
    batch, *later_batches = runner.objective.batches
    if not has_tokens(batch) or batch[token_key(batch)].shape != call.layout.shape:
        return []
    swapped = {}
    for name, value in batch.items():
        if _may_be_targets(name, value, call.layout):
            targets = _swap_crossing_targets(value, batch[token_key(batch)].cpu(), call)
            if targets is not None:
                swapped[name] = targets
    if not swapped:
        return []
    run = runner.run_pinned([{**batch, **swapped}, *later_batches])
    return list(runner.wrong_tokens(compare(runner.packed, run)))


def _may_be_targets(name: str, value: object, layout: Layout) -> bool:
    if not isinstance(value, Tensor) or value.shape != layout.shape or value.dtype != torch.long:
        return False
    return role(name, value, layout) in (None, "labels")


def _swap_crossing_targets(value: Tensor, ids: Tensor, call: Call) -> Tensor | None:
    """Return `value` with other ids wherever it names a token of a later example. None if it names none."""
    layout = call.layout
    targets = value.cpu()
    counted = (targets != IGNORED) & layout.real
    matches = [counted & (targets == ids.roll(-shift, 1)) for shift in range(_FARTHEST_TARGET + 1)]
    shift = max(range(len(matches)), key=lambda shift: int(matches[shift].sum()))
    if shift == 0 or matches[shift].sum() <= counted.sum() / 2:
        return None
    if shift == 1 and call.has_source:  # The next example opens with a start token, which may also close a target.
        return None
    crossing = matches[shift] & _reaches_another_example(layout, shift)
    if not crossing.any():
        return None

    # Each example may end on a target of its own, which the next happens to begin with.
    final_token_is_trained = bool(counted.flatten()[layout.last_tokens[-1]])
    if final_token_is_trained and set(targets[crossing].tolist()) <= closing_targets(call):
        return None
    if shift == 1:
        trained_ends = layout.marked(layout.last_tokens) & counted & _reaches_another_example(layout, 1)
        if (trained_ends & ~crossing).any():
            return None

    smallest = int(ids.min())
    largest = int(ids.max())
    other_ids = torch.where(targets == smallest, largest, smallest)
    return torch.where(crossing, other_ids, targets).to(value.device)


def _reaches_another_example(layout: Layout, shift: int) -> Tensor:
    """Return [rows, tokens] Booleans: the token `shift` columns on is of an example that may not read this one."""
    tokens = torch.arange(layout.size).view(layout.shape)
    later = tokens.roll(-shift, 1)
    may_read = layout.may_read(later[..., None], tokens[..., None], causal=False)[..., 0, 0]
    return (later > tokens) & layout.real.roll(-shift, 1) & ~may_read


def misaligned_with_teacher(runner: LossRunner) -> TokenMasks:
    """Return the student's tokens that the loss compares with a teacher's output for another token.

    A teacher whose output gets no gradient is changed at a few tokens. The student's gradient must move at those.
    """
    packed = runner.packed
    teachers = {forward.role for forward in packed.forwards if not forward.grad_enabled} - packed.roles_with_grad
    if not teachers:
        return {}
    pinned = {
        key: _with_negated_states(grads) if key.role in teachers else grads for key, grads in packed.grads.items()
    }
    run = runner.run_pinned(runner.objective.batches, pinned=pinned)
    moved = runner.wrong_tokens(compare(packed, run))

    expected_count = 0
    moved_count = 0
    for key, mask in moved.items():
        changed = torch.arange(len(key.example)) % _TEACHER_STRIDE == 0
        expected = packed.grads[key].trained & changed
        expected_count += int(expected.sum())
        moved_count += int((mask & expected).sum())
    return moved if moved_count < expected_count / 2 else {}


def _with_negated_states(grads: ExampleGrads) -> ExampleGrads:
    if grads.hidden is None:
        return grads
    hidden = grads.hidden.clone()
    hidden[::_TEACHER_STRIDE] *= -1
    return replace(grads, hidden=hidden)

"""Whether each token is held against a teacher's output for that same token."""

from dataclasses import replace

import torch
from torch import Tensor

from .comparing import compare
from .floor import Floor
from .running import LossRunner
from .token_grads import ExampleGrads, Key

#: The teacher's output is changed at every so many tokens. A slip of fewer is seen.
_EVERY = 5


def taught_from_elsewhere(runner: LossRunner, floor: Floor) -> dict[Key, Tensor]:
    """Where a teacher's output gets no gradient, change it at a few tokens and see which of the student's move."""
    run = runner.packed
    teachers = {forward.role for forward in run.forwards if not forward.grad} - run.roles_with_grad
    if not teachers:
        return {}
    lessons = {key: _changed(lesson) if key.role in teachers else lesson for key, lesson in run.grads.items()}
    changed = runner.pinned(runner.objective.batches, lessons=lessons)
    moved = floor.wrong(compare(run, changed))
    due = {key: run.grads[key].trained & _chosen(len(key.example)) for key in moved}
    in_place = sum(int((moved[key] & tokens).sum()) for key, tokens in due.items())
    return moved if 2 * in_place < sum(int(tokens.sum()) for tokens in due.values()) else {}


def _chosen(length: int) -> Tensor:
    return torch.arange(length) % _EVERY == 0


def _changed(lesson: ExampleGrads) -> ExampleGrads:
    if lesson.hidden is None:
        return lesson
    hidden = lesson.hidden.clone()
    hidden[::_EVERY] *= -1
    return replace(lesson, hidden=hidden)

"""Targets that come with the batch already shifted, and cross a boundary."""

import torch
from torch import Tensor

from ..layout.modes import Batch
from ..layout.roles import IGNORED, has_tokens, role, token_key
from ..runtime.labels import end_tokens
from .comparing import compare
from .floor import Floor
from .running import LossRunner
from .token_grads import Key

#: Heads that predict several tokens at once look at most this far ahead.
_FARTHEST = 8


def shifted_targets_that_cross(runner: LossRunner, floor: Floor) -> list[Key]:
    """Targets that come already shifted look the same with an example alone. So change those that name a token of
    the next example, and see whether the example's gradient moves.
    """
    call = runner.objective.calls[0]
    (batch, *others) = runner.objective.batches
    if not has_tokens(batch) or batch[token_key(batch)].shape != call.layout.shape:
        return []
    changed = {name: other for name in batch if (other := _other_targets(name, batch, runner)) is not None}
    if not changed:
        return []
    moved = floor.wrong(compare(runner.packed, runner.pinned([{**batch, **changed}, *others])))
    return list(moved)


def _other_targets(name: str, batch: Batch, runner: LossRunner) -> Tensor | None:
    call = runner.objective.calls[0]
    value = batch[name]
    ids = batch[token_key(batch)].cpu()
    layout = call.layout
    if not isinstance(value, Tensor) or value.shape != ids.shape or value.dtype != torch.long:
        return None
    if role(name, value, layout) not in (None, "labels"):
        return None
    given = value.cpu()
    owner = layout.owner
    counted = (given != IGNORED) & layout.real
    matches = [counted & (given == ids.roll(-ahead, 1)) for ahead in range(_FARTHEST + 1)]
    ahead = max(range(len(matches)), key=lambda ahead: int(matches[ahead].sum()))
    if not ahead or matches[ahead].sum() <= counted.sum() / 2:
        return None
    if ahead == 1 and call.has_source:  # The next example opens with a start token, which may also close a target.
        return None
    across = matches[ahead] & (owner.roll(-ahead, 1) > owner)
    all_end = bool(counted.flatten()[layout.last_tokens[-1]]) and set(given[across].tolist()) <= end_tokens(call)
    lasts = layout.marked(layout.last_tokens) & counted & (owner.roll(-1, 1) > owner)
    if not across.any() or all_end or (ahead == 1 and (lasts & ~across).any()):
        return None  # Each example ends on a target of its own.
    smallest = int(ids.min())
    largest = int(ids.max())
    return torch.where(across, torch.where(given == smallest, largest, smallest), given).to(value.device)

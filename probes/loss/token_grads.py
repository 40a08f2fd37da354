"""What one run of a loss teaches: the gradient that it sends to each token of each example."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..layout.align import Alignment, Tokens
from ..runtime.call import Call
from .fetching import as_index, fetched


class Key(NamedTuple):
    """An example, as one model in one state sees it."""

    role: tuple[int, int]
    example: Tokens


@dataclass
class ForwardRecord:
    """One model call of a run."""

    role: tuple[int, int]
    #: A recorded call of the same model.
    call: Call
    grad: bool
    ids: Tensor
    placed: list[Alignment]
    #: [rows, tokens, width]: the last hidden state, and the gradient there. These may be on any device.
    hidden: Tensor | None = None
    hidden_grad: Tensor | None = None
    #: The gradient that reaches the embeddings by any other way.
    below: Tensor | None = None

    @property
    def sent(self) -> Tensor | None:
        """Where a model shows no last hidden state, the embeddings serve."""
        return self.below if self.hidden is None else self.hidden_grad

    @cached_property
    def trained(self) -> Tensor:
        """Booleans over the flattened batch, on the host: the tokens that are sent a gradient."""
        if self.sent is None:
            return torch.zeros(self.ids.numel(), dtype=torch.bool)
        return self.sent.flatten(0, 1).any(-1).cpu()

    @property
    def keys(self) -> list[Key]:
        return [Key(self.role, each.example) for each in self.placed]

    @cached_property
    def rows(self) -> list[list[Key]]:
        rows: list[list[Key]] = [[] for _ in self.ids]
        for key, each in zip(self.keys, self.placed, strict=True):
            rows[int(each.tokens[0]) // self.ids.shape[1]].append(key)
        return rows

    @cached_property
    def padding(self) -> Tensor:
        """Booleans over the flattened batch."""
        padding = torch.ones(self.ids.numel(), dtype=torch.bool)
        padding[torch.cat([each.tokens for each in self.placed])] = False
        return padding


@dataclass
class ExampleGrads:
    """[tokens, width] for one example. Where it occurs twice, the gradients add up, as they do in training."""

    sent: Tensor
    hidden: Tensor | None
    below: Tensor | None
    #: A Boolean a token, on the host: it gets a gradient, that gradient is finite, and it has a hidden state.
    trained: Tensor
    finite: Tensor
    present: Tensor
    #: False where the same tokens occur twice beside images or sources, which may be unlike.
    is_unique: bool = True


@dataclass
class LossRun:
    loss: float = 0.0
    forwards: list[ForwardRecord] = field(default_factory=list)
    #: A sample of each parameter's gradient, where the backward pass went all the way.
    parameters: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def grads(self) -> dict[Key, ExampleGrads]:
        found: dict[Key, tuple[Tensor, Tensor | None, Tensor | None]] = {}
        for forward in self.forwards:
            sent = forward.sent
            if sent is None and forward.hidden is not None:
                sent = forward.hidden.new_zeros((), dtype=torch.float32).expand_as(forward.hidden)
            if sent is None:
                continue
            below = None if forward.hidden is None else forward.below
            for key, each in zip(forward.keys, forward.placed, strict=True):
                own = _part(sent, each) + found[key][0] if key in found else _part(sent, each)
                own_hidden, own_below = (x if x is None else _part(x, each) for x in (forward.hidden, below))
                found[key] = own, own_hidden, own_below
        flags = fetched([_flags(sent, hidden) for sent, hidden, _ in found.values()])
        beside = Counter(key for forward in self.forwards if forward.call.layout.aux_inputs for key in forward.keys)
        pairs = zip(found, flags, strict=True)
        return {
            key: ExampleGrads(*found[key], each[..., 0], each[..., 1], each[..., 2], beside[key] < 2)
            for key, each in pairs
        }

    @cached_property
    def roles_with_grad(self) -> set[tuple[int, int]]:
        """The roles that get any gradient."""
        return {key.role for key, lesson in self.grads.items() if lesson.trained.any()}

    @property
    def is_packed(self) -> bool:
        return any(len(row) > 1 for forward in self.forwards for row in forward.rows)

    @property
    def is_finite(self) -> bool:
        return all(lesson.finite.all() for lesson in self.grads.values())

    @cached_property
    def goes_below(self) -> bool:
        """Whether some term of the loss does not pass through the last hidden state."""
        return any(forward.below is not None and bool(forward.below.any()) for forward in self.forwards)


def _part(values: Tensor, placed: Alignment) -> Tensor:
    """The example's own values, with zeros for the tokens that were cut off it."""
    part = values.flatten(0, 1)[as_index(placed.tokens)]
    if len(part) == len(placed.example):
        return part
    return torch.nn.functional.pad(part, (0, 0, placed.start, len(placed.example) - placed.span.stop))


def _flags(sent: Tensor, hidden: Tensor | None) -> Tensor:
    trained = sent.any(-1)
    present = torch.zeros_like(trained) if hidden is None else hidden.any(-1)
    return torch.stack([trained, sent.isfinite().all(-1), present], -1)

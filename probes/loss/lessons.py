"""What one run of a loss teaches: the gradient that it sends to each token of each example."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.call import Call
from ..packing.tracking import Placed, Tokens


class Key(NamedTuple):
    """An example, as one model in one state sees it."""

    role: tuple[int, int]
    example: Tokens


@dataclass
class Visit:
    """One model call of a run."""

    role: tuple[int, int]
    #: A recorded call of the same model.
    call: Call
    grad: bool
    ids: Tensor
    placed: list[Placed]
    #: [rows, tokens, width]: the last hidden state, and the gradient there.
    hidden: Tensor | None = None
    top: Tensor | None = None
    #: The gradient that reaches the embeddings by any other way.
    below: Tensor | None = None

    @property
    def sent(self) -> Tensor | None:
        """Where a model shows no last hidden state, the embeddings serve."""
        return self.below if self.hidden is None else self.top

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
class Lesson:
    """[tokens, width] for one example. Where it occurs twice, the gradients add up, as they do in training."""

    sent: Tensor
    hidden: Tensor | None = None
    below: Tensor | None = None

    @property
    def trained(self) -> Tensor:
        return self.sent.any(-1)


@dataclass
class Run:
    loss: float = 0.0
    visits: list[Visit] = field(default_factory=list)
    #: A sample of each parameter's gradient, where the backward pass went all the way.
    parameters: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def lessons(self) -> dict[Key, Lesson]:
        lessons: dict[Key, Lesson] = {}
        for visit in self.visits:
            sent = visit.sent
            if sent is None and visit.hidden is not None:
                sent = torch.zeros_like(visit.hidden)
            if sent is None:
                continue
            below = None if visit.hidden is None else visit.below
            for key, each in zip(visit.keys, visit.placed, strict=True):
                new = Lesson(_part(sent, each), *(x if x is None else _part(x, each) for x in (visit.hidden, below)))
                if old := lessons.get(key):
                    new.sent = new.sent + old.sent
                lessons[key] = new
        return lessons

    @cached_property
    def taught(self) -> set[tuple[int, int]]:
        """The roles that get any gradient."""
        return {key.role for key, lesson in self.lessons.items() if lesson.trained.any()}

    @property
    def is_packed(self) -> bool:
        return any(len(row) > 1 for visit in self.visits for row in visit.rows)

    @property
    def is_finite(self) -> bool:
        return all(lesson.sent.isfinite().all() for lesson in self.lessons.values())

    @property
    def goes_below(self) -> bool:
        """Whether some term of the loss does not pass through the last hidden state."""
        return any(visit.below is not None and bool(visit.below.any()) for visit in self.visits)


def _part(values: Tensor, placed: Placed) -> Tensor:
    part = torch.zeros(len(placed.example), values.shape[-1])
    part[placed.span] = values.flatten(0, 1)[placed.tokens].float()
    return part

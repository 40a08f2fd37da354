"""The layout of any call of a step, from the examples that the step is known to hold."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...layout.align import Tokens, Tracker, examples_of, owner_of, unmasked
from ...layout.layout import Layout
from ...layout.modes import Batch
from ...layout.roles import token_key, with_role
from ...loss.tap import ids_of
from ...runtime import introspect
from ...runtime.call import Call
from ...runtime.labels import end_tokens
from .padding import padding_of, with_added_tokens


@dataclass(frozen=True)
class Known:
    tracker: Tracker
    #: How many examples, or pairs of them, the step holds.
    count: int
    eos: set[int]
    pad: set[int]
    #: The ids and example numbers of a batch whose layout is known.
    ids: Tensor | None = None
    owner: Tensor | None = None

    @classmethod
    def of(cls, examples: Iterable[Tokens], count: int, eos: set[int], pad: set[int], bos: set[int]) -> "Known":
        return cls(Tracker(examples, eos | pad | bos), count, eos, pad)

    @classmethod
    def from_call(cls, call: Call) -> "Known":
        ids = ids_of(call.batch)
        pad = introspect.token_ids(call.config, "^pad_token_id$") | set(ids[~call.layout.real].tolist())
        tracker = Tracker((each.example for each in examples_of(ids, call.layout)), call.special | pad)
        return cls(tracker, call.layout.count, end_tokens(call), pad, ids, call.layout.owner)

    def follow(self, batch: Batch) -> Tensor | None:
        """[rows, tokens] example numbers, with -1 for padding. None if the tokens are not the examples'."""
        ids = ids_of(batch)
        same = self.ids == ids if self.ids is not None and self.ids.shape == ids.shape else None
        if same is not None and same.all():
            return self.owner
        placed = self.tracker.find(ids, unmasked(batch, ids))
        if placed:
            return with_added_tokens(owner_of(placed, ids.shape), batch, ids, self.eos, self.pad)
        if same is not None and (batch[token_key(batch)].is_floating_point() or same.float().mean() > 0.5):
            return self.owner  # The step embedded the tokens itself, or replaced a few.
        return None

    def claimed(self, batch: Batch, rows: int) -> Tensor | None:
        """The batch's own rows and positions, where they are believable. Its model got `rows` in the whole step."""
        ids = ids_of(batch)
        real = ~padding_of(batch, ids, self.pad)
        starts = torch.zeros(ids.shape, dtype=torch.bool)
        for positions in with_role(batch, "positions", Layout(torch.zeros_like(ids))).values():
            if positions.shape == ids.shape:
                starts[:, 1:] = (positions.cpu().diff() <= 0) & real[:, 1:] & real[:, :-1]
        # Answers that share one prompt restart their positions too, and are meant to read it.
        believable = not self.tracker.opens(ids, real) if starts.any() else rows >= self.count
        return starts.cumsum(1).masked_fill(~real, -1) if believable and real.any() else None

"""`Provenance`: the examples of one step, and where they are in any of its model calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...layout.align import Tokens, Tracker, examples_of, owner_of, unmasked
from ...layout.layout import Layout, Lengths
from ...layout.modes import Batch
from ...layout.roles import token_key, with_role
from ...layout.tree_align import TreeFinder
from ...loss.tap import ids_of
from ...runtime import introspect
from ...runtime.call import Call
from ...runtime.labels import end_tokens
from ..batches import SampledBatch
from .basis import Basis
from .batch_examples import restarts
from .columns import LabelledExample
from .padding import padding_of, with_added_tokens
from .repacking import PackedRow


@dataclass(frozen=True, eq=False)
class Provenance:
    """Which example each token of a step belongs to, how that is known, and what is in doubt."""

    examples: list[Tokens]
    #: How many examples, or pairs of them, the first batch holds.
    count: int
    eos: set[int]
    pad: set[int]
    #: The ids that may stand between examples without belonging to one.
    fillers: set[int]
    #: The first batch's ids, and where its examples are. None where it has no `input_ids`.
    ids: Tensor | None = None
    lengths: Lengths | None = None
    basis: Basis = Basis()

    # What it takes to run the step's loss on the examples unpacked.
    #: Whether the step makes its own examples.
    generated: bool = False
    #: The batches that the loss is probed on, and the dataset rows of each.
    window: Sequence[SampledBatch] = ()
    rows: Sequence[Sequence[PackedRow]] = ()
    #: Which tokens of each example the source trains.
    wanted: Sequence[LabelledExample] = ()

    @classmethod
    def of_call(cls, call: Call) -> "Provenance":
        """Take the examples of a call whose lengths the caller gave."""
        ids = ids_of(call.batch)
        layout = call.layout
        pad = introspect.token_ids(call.config, "^pad_token_id$") | set(ids[~layout.real].tolist())
        examples = [alignment.example for alignment in examples_of(ids, layout)]
        return cls(examples, layout.count, end_tokens(call), pad, pad | call.special, ids, layout.as_lengths)

    @cached_property
    def _tracker(self) -> Tracker:
        return Tracker(self.examples, self.fillers)

    @cached_property
    def _tree_finder(self) -> TreeFinder:
        return TreeFinder(self.examples, self.pad)

    def lengths_in(self, batch: Batch) -> Lengths | None:
        """Return example numbers, or `Paths` where examples share tokens. None if the tokens are not the examples'."""
        ids = ids_of(batch)
        unchanged = self.ids == ids if self.ids is not None and self.ids.shape == ids.shape else None
        if unchanged is not None and unchanged.all():
            return self.lengths
        alignments = self._tracker.find(ids, unmasked(batch, ids))
        if alignments:
            return with_added_tokens(owner_of(alignments, ids.shape), batch, ids, self.eos, self.pad)
        tree = self._tree_finder.layout_in(batch, ids, holds_all=False)
        if tree is not None and tree.is_tree:
            return tree.as_lengths
        if unchanged is None:
            return None
        is_embedded = batch[token_key(batch)].is_floating_point()
        has_few_replaced = unchanged.float().mean() > 0.5
        return self.lengths if is_embedded or has_few_replaced else None

    def claimed_owner(self, batch: Batch, rows_in_step: int) -> Tensor | None:
        """Return example numbers from the batch's own rows and positions, where those are believable.

        `rows_in_step` is how many rows its model got in the whole step.
        """
        ids = ids_of(batch)
        real = ~padding_of(batch, ids, self.pad)
        starts = torch.zeros_like(real)
        whole_rows = Layout(torch.zeros_like(ids))
        for positions in with_role(batch, "positions", whole_rows).values():
            starts |= restarts(positions, real)
        is_marked = bool(starts.any() or with_role(batch, "square-mask", whole_rows))
        if is_marked and self._tracker.opens(ids, real):  # It may be a tree whose branches could not be placed.
            return None
        is_believable = starts.any() or (rows_in_step >= self.count and real.any())
        return starts.cumsum(1).masked_fill(~real, -1) if is_believable else None

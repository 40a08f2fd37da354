"""Writing other tokens into a packed batch, and moving its examples to other places in their rows."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...layout.layout import Layout
from ...layout.modes import Batch
from ...layout.roles import IGNORED, holds_targets, role, token_key


class PackedBatch:
    """A batch whose examples are known. Its shapes never change, so its rows can still be split over ranks.

    `ends` are the ids that may end an example without being fed to the model.
    """

    def __init__(self, batch: Batch, owner: Tensor, ends: Collection[int]) -> None:
        self.batch = batch
        self.key = token_key(batch)
        self.ids = batch[self.key].cpu()
        self.layout = Layout.parse(owner, self.ids.shape)
        self._ends = ends
        #: For each tensor of labels, by how many places it is shifted.
        self._shifts = {key: self._shift(value.cpu()) for key, value in batch.items() if self._is_labels(key, value)}

    def _is_labels(self, key: str, value: Any) -> bool:
        return holds_targets(key) and isinstance(value, Tensor) and value.shape == self.ids.shape

    def _shift(self, labels: Tensor) -> int:
        return int((labels == self.ids.roll(-1, 1)).sum() > (labels == self.ids).sum())

    @property
    def can_be_reordered(self) -> bool:
        """Whether every argument is understood well enough to be moved with its example."""
        return all(
            self._moved(key, value, torch.arange(self.layout.size)) is not _UNKNOWN for key, value in self.batch.items()
        )

    def examples(self) -> list[dict[str, list[int]]]:
        """Return each example's tokens. Shifted labels go with them, since only they know its last target."""
        shifted = next((self.batch[key].cpu() for key, shift in self._shifts.items() if shift), None)
        examples = []
        for tokens in self.layout.tokens:
            example = {"input_ids": self.ids.flatten()[tokens].tolist()}
            if shifted is not None:
                labels = shifted.flatten()[tokens].tolist()
                row, column = self.layout.place(int(tokens[-1]))
                following = self.ids[row, (column + 1) % self.ids.shape[1]]
                if labels[-1] == following and labels[-1] not in self._ends:
                    labels[-1] = IGNORED  # It is the next example's token, which the probes must not take on trust.
                example["labels"] = labels
            examples.append(example)
        return examples

    def with_examples(self, tokens_by_example: Mapping[int, Sequence[int]]) -> Batch:
        """Return the batch with these tokens, and each row's examples in the mapping's order."""
        ids = self.ids.clone()
        for example, tokens in tokens_by_example.items():
            ids.view(-1)[self.layout.tokens[example]] = torch.tensor(tokens)
        batch = {**self.batch, self.key: ids.to(self.batch[self.key])}
        for key, shift in self._shifts.items():
            labels = self.batch[key].cpu()
            repeats = labels == self.ids.roll(-shift, 1)
            batch[key] = torch.where(repeats, ids.roll(-shift, 1), labels).to(self.batch[key])
        order = self._order(list(tokens_by_example))
        is_as_it_was = torch.equal(order, torch.arange(self.layout.size))
        copies = {key: value.clone() if isinstance(value, Tensor) else value for key, value in batch.items()}
        return copies if is_as_it_was else {key: self._moved(key, value, order) for key, value in copies.items()}

    def _order(self, examples: list[int]) -> Tensor:
        """Return, for each place, the place whose token comes there. Padding stays, and so does a cut piece."""
        layout = self.layout
        order = torch.arange(layout.size)
        for row in range(layout.shape[0]):
            movable = set(layout.examples_in_row(row)) - self._cut_pieces(row)
            if movable:
                tokens = torch.cat([layout.tokens[example] for example in examples if example in movable])
                order[tokens.sort().values] = tokens
        return order

    def _cut_pieces(self, row: int) -> set[int]:
        """Return the examples at the row's ends that do not open or close as most do."""
        layout = self.layout
        pieces = set()
        for edges, place in ((layout.first_tokens, 0), (layout.last_tokens, -1)):
            ids = self.ids.flatten()[edges].tolist()
            usual, count = Counter(ids).most_common(1)[0]
            for example in layout.examples_in_row(row)[place:][:1]:
                if 2 * count >= len(ids) and count > 1 and ids[example] != usual:
                    pieces.add(example)
        return pieces

    def _moved(self, key: str, value: Any, order: Tensor) -> Any:
        layout = self.layout
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if not isinstance(value, Tensor):
            return _UNKNOWN
        kind = role(key, value, layout)
        rows, width = layout.shape
        columns = (order.view(rows, width) % width).to(value.device)
        if kind == "square-mask" and value.shape[0] == rows:
            return torch.stack([mask[..., own, :][..., own] for mask, own in zip(value, columns, strict=True)])
        if kind == "offsets":
            return self._moved_offsets(value, order)
        if tuple(value.shape) != layout.shape:
            return value if value.numel() == 1 else _UNKNOWN
        if kind == "positions" and len(value.cpu().flatten()[layout.first_tokens].unique()) > 1:
            return value  # They are the row's, and not the examples'.
        moved = value.gather(1, columns)
        return (
            _renumbered(moved, value) if kind == "segments" or (kind == "padding-mask" and value.max() > 1) else moved
        )

    def _moved_offsets(self, offsets: Tensor, order: Tensor) -> Any:
        layout = self.layout
        stated = offsets.flatten().tolist()
        if stated[: layout.count + 1] != [0, *accumulate(layout.lengths)]:
            return _UNKNOWN
        owner = layout.owner.flatten()[order]
        lengths = owner[owner >= 0].unique_consecutive(return_counts=True)[1].tolist()
        return offsets.new_tensor([0, *accumulate(lengths), *stated[layout.count + 1 :]]).view_as(offsets)


_UNKNOWN = object()


def _renumbered(moved: Tensor, before: Tensor) -> Tensor:
    """Give the stretches of each row the numbers that stood in that order before."""
    rows = []
    for new, old in zip(moved, before, strict=True):
        numbers = old.unique_consecutive()
        lengths = new.unique_consecutive(return_counts=True)[1]
        rows.append(numbers.repeat_interleave(lengths) if len(numbers) == len(lengths) else new)
    return torch.stack(rows)

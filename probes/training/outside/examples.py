"""The examples that a step is given, and the same examples with other tokens."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...layout.layout import within_limits
from ...layout.roles import IGNORED

#: In `targets`, where an example does not say what a token is trained on.
UNSTATED = -1
#: With fewer distinct tokens than this in the examples, replacements also come from the rest of the vocabulary.
_SMALLEST_POOL = 16
#: The ids that all examples hold are kept only if that leaves this share of each example to change.
_LEAST_CHANGEABLE = 0.5
Groups = int | Sequence[Any]


class StepExamples:
    """The caller's examples, end to end. A token is named by its index into `ids`.

    Args:
        special: ids that a step may look for, so that they are neither replaced nor put in.
        vocabulary: how many ids can be embedded, if that is known.
    """

    def __init__(self, given: Sequence[Any], special: Collection[int], vocabulary: int | None) -> None:
        self.given = list(given)
        rows = [tokens_of(example, number) for number, example in enumerate(self.given)]
        self.count = len(rows)
        self.vocabulary = vocabulary
        self.lengths = np.array([len(row) for row in rows])
        within_limits(tokens=int(self.lengths.sum()), examples=self.count)
        self.ids = np.concatenate(rows)
        if vocabulary and self.ids.max() >= vocabulary:
            raise InputError(f"examples hold the id {self.ids.max()}, but the model embeds only {vocabulary} ids.")
        self.ends = self.lengths.cumsum()
        self.starts = self.ends - self.lengths
        #: Each token's example, and its place in that.
        self.owner = np.repeat(np.arange(self.count), self.lengths)
        self.offset = np.arange(len(self.ids)) - self.starts[self.owner]
        #: How messages count them. That differs only where these are the branches of a tree.
        self.names = np.arange(self.count)
        self.depth = self.offset
        kept = set(special) | _markers(rows)
        self.changeable = ~np.isin(self.ids, list(kept))
        #: The ids that may be put in.
        self.pool = np.unique(self.ids[self.changeable])
        if len(self.pool) < _SMALLEST_POOL:
            self.pool = np.setdiff1d(np.arange(vocabulary or self.ids.max() + 1), list(kept))
        if len(self.pool) < 2:
            self.changeable[:] = False

    def span(self, example: int) -> slice:
        return slice(self.starts[example], self.ends[example])

    def of(self, examples: Iterable[int]) -> np.ndarray:
        """Return True at the tokens of these examples."""
        return np.isin(self.owner, list(examples))

    def total(self, values: np.ndarray) -> np.ndarray:
        """Add one value per token up to one per example."""
        return np.bincount(self.owner, values, self.count)

    def swapped(self, tokens: np.ndarray, seed: int) -> np.ndarray:
        """Return `ids`, with another id at each of these tokens that can be changed."""
        ids = self.ids.copy()
        chosen = tokens & self.changeable
        if chosen.any():
            steps = np.random.default_rng(abs(seed)).integers(1, len(self.pool), int(chosen.sum()))
            ids[chosen] = self.pool[(np.searchsorted(self.pool, ids[chosen]) + steps) % len(self.pool)]
        return ids

    def shortened(self) -> tuple["StepExamples", np.ndarray]:
        """Return the examples with some tokens before the last left out, and the tokens that are kept.

        Whatever divides all the lengths still does, since a step may need lengths that the ranks divide.
        """
        unit = int(np.gcd.reduce(self.lengths))
        if unit == self.lengths.max():
            unit = unit // 4 if unit % 4 == 0 else 1
        left_out = unit * (self.lengths // 3 // unit).clip(1)
        left_out[self.lengths < left_out + 3] = 0
        to_end = self.lengths[self.owner] - self.offset
        is_kept = (to_end == 1) | (to_end > left_out[self.owner] + 1)
        given = [_part_of(example, is_kept[self.span(number)]) for number, example in enumerate(self.given)]
        special = np.unique(self.ids[~self.changeable]).tolist()
        return StepExamples(given, special, self.vocabulary), np.flatnonzero(is_kept)

    def built(self, members: Sequence[int], ids: np.ndarray) -> list[Any]:
        """Return copies of these examples in the caller's own form, with their tokens taken from `ids`."""
        return [self._built(example, ids[self.span(example)]) for example in members]

    def _built(self, example: int, ids: np.ndarray) -> Any:
        given = self.given[example]
        if not isinstance(given, Mapping):
            return _like(given, ids)
        built: Any = copy.copy(given) if isinstance(given, dict) else dict(given)
        for name, value in given.items():
            if isinstance(value, Tensor):
                built[name] = value.detach().clone()
            elif isinstance(value, list | np.ndarray):
                built[name] = value.copy()
        built["input_ids"] = _like(given["input_ids"], ids)
        before = self.ids[self.span(example)]
        for name, (labels, shift) in self._labels[example].items():
            labels = labels.copy()
            copies = labels[: len(ids) - shift]
            follows = copies == before[shift:]
            copies[follows] = ids[shift:][follows]
            built[name] = _like(given[name], labels)
        return built

    @cached_property
    def _labels(self) -> list[dict[str, tuple[np.ndarray, int]]]:
        """For each example, the fields that repeat its tokens, and by how many places each is shifted."""
        fields: list[dict[str, tuple[np.ndarray, int]]] = [{} for _ in self.given]
        names = {name for given in self.given if isinstance(given, Mapping) for name in given} - {"input_ids"}
        for name in names:
            columns = [_whole_numbers(given.get(name)) if isinstance(given, Mapping) else None for given in self.given]
            rows = [
                row for row, size in zip(columns, self.lengths, strict=True) if row is not None and len(row) == size
            ]
            shift = self._shift_of(np.concatenate(rows)) if len(rows) == self.count else None
            if shift is not None:
                for of_example, row in zip(fields, rows, strict=True):
                    of_example[name] = (row, shift)
        return fields

    def _shift_of(self, labels: np.ndarray) -> int | None:
        """Return 0 if these are the tokens, 1 if they are the next tokens, and None if they are something else."""
        stated = labels >= 0
        is_inside = np.roll(self.offset, -1) > 0
        for shift, compared in ((0, stated), (1, stated & is_inside)):
            if compared.any() and np.array_equal(labels[compared], np.roll(self.ids, -shift)[compared]):
                return shift
        return None

    @cached_property
    def targets(self) -> np.ndarray:
        """What the examples' labels train each token on: an id, IGNORED, or UNSTATED without labels."""
        targets = np.full(len(self.ids), UNSTATED)
        for example, fields in enumerate(self._labels):
            for labels, shift in fields.values():
                shifted = labels if shift else np.append(labels[1:], IGNORED)
                targets[self.span(example)] = np.where(shifted < 0, IGNORED, shifted)
        return targets


def tokens_of(example: object, number: int) -> np.ndarray:
    """Return the ids of one of the caller's examples, or raise `InputError`."""
    if isinstance(example, Mapping) and "input_ids" not in example:
        raise InputError(f"examples[{number}] has no input_ids. Its keys are {sorted(map(str, example))}.")
    ids = _whole_numbers(example["input_ids"] if isinstance(example, Mapping) else example)
    if ids is None or not len(ids) or ids.min() < 0:
        raise InputError(
            f"examples[{number}] must be a list of one or more token ids, or a dict with those as input_ids. "
            "Tokenize texts first."
        )
    return ids


def _whole_numbers(value: Any) -> np.ndarray | None:
    """Return a list or a tensor of whole numbers as a flat array. It may have leading axes of size 1."""
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.is_nested:
            return None
        value = value.cpu().numpy()
    if not isinstance(value, list | tuple | range | np.ndarray):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    is_row = array.ndim >= 1 and array.size == array.shape[-1]
    return array.astype(np.int64).ravel() if is_row and array.dtype.kind in "iu" else None


def _like(given: Any, values: np.ndarray) -> Any:
    if isinstance(given, Tensor):
        return torch.tensor(values).to(given).view(given.shape)
    if isinstance(given, np.ndarray):
        return values.astype(given.dtype).reshape(given.shape)
    nested = values.reshape(np.shape(given)).tolist()
    return tuple(nested) if isinstance(given, tuple) else nested


def _part_of(value: Any, is_kept: np.ndarray) -> Any:
    """Return some tokens of an example, in each of its fields that has a value for every token."""
    if isinstance(value, Mapping):
        return {name: _part_of(field, is_kept) for name, field in value.items()}
    if isinstance(value, Tensor | np.ndarray) and value.shape[-1:] == is_kept.shape:
        return value[..., np.flatnonzero(is_kept).tolist()]
    if isinstance(value, list | tuple | range) and len(value) == len(is_kept):
        return [item for item, kept in zip(value, is_kept, strict=True) if kept]
    return value


def _markers(rows: list[np.ndarray]) -> set[int]:
    """Return the ids that a step may find its way by: those that open or end most examples, and those that all hold."""
    markers = set()
    for place in (0, -1):
        token, count = Counter(int(row[place]) for row in rows).most_common(1)[0]
        if count > 1 and 2 * count >= len(rows):
            markers.add(token)
    counts = [Counter(row.tolist()) for row in rows]
    in_all = set(counts[0]).intersection(*counts[1:])
    equally_often = {token for token in in_all if len({count[token] for count in counts}) == 1}
    for candidates in (in_all, equally_often):
        if all(np.isin(row, list(candidates - markers)).mean() <= 1 - _LEAST_CHANGEABLE for row in rows):
            return markers | candidates
    return markers


def parse_groups(groups: Any, count: int) -> list[list[int]]:
    """Return the examples of each group, from a size, a label for each example, or lists of their indices."""
    if groups is None:
        return [[example] for example in range(count)]
    groups = groups.tolist() if hasattr(groups, "tolist") else groups
    if isinstance(groups, Integral) and not isinstance(groups, bool):
        if int(groups) < 1 or count % int(groups):
            raise InputError(f"groups={groups} must be a size that divides the {count} examples.")
        return np.arange(count).reshape(-1, int(groups)).tolist()
    forms = "a size such as 2, a label for each example such as [0, 0, 1, 1], or indices such as [[0, 1], [2, 3]]"
    if not isinstance(groups, list | tuple | range):
        raise InputError(f"groups must be {forms}.")
    if len(groups) == count and all(isinstance(label, Integral | str) for label in groups):
        by_label: dict[object, list[int]] = {}
        for example, label in enumerate(groups):
            by_label.setdefault(label, []).append(example)
        return list(by_label.values())
    lists = [_whole_numbers(group) for group in groups]
    members = [sorted(group.tolist()) for group in lists if group is not None]
    listed = [example for group in members for example in group]
    if len(members) < len(lists) or len(set(listed)) < len(listed) or not set(listed) <= set(range(count)):
        raise InputError(f"groups must be {forms}. Each index, from 0 to {count - 1}, may stand once.")
    return sorted([*members, *([example] for example in set(range(count)) - set(listed))])

"""Calling a module once for each group of examples, and putting its outputs back in place.

A module's own loss is summed, or averaged over tokens, whether it is returned or left in an attribute. Before
transformers 5, outputs that are recorded inside a repaired layer may come once for each group.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import RepairError
from ..layout.modes import VARLEN_KEYS
from ..layout.pytrees import tensors_in
from ..layout.sub_batch import SubBatch, running_sub_batch
from ..runtime.distributed import sharding
from ..runtime.state import replaced
from .axes import Axes, cut, guess_axes, join
from .current_batch import UNPACKED, BatchScope
from .groups import Grouping, RowGroups, groups_of
from .module_shapes import ModuleShapes, items_of
from .rope import reset_dynamic_rope
from .spans import Spans

#: A chunked scan pads every row to whole chunks, and gives the same result with chunks of any size.
SHORT_CHUNK = 64
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class PerExample:
    """How one module is run so that each example has a row of its own."""

    #: Whether examples may share a call as right-padded rows.
    pads: bool
    short_chunks: bool
    shapes: ModuleShapes
    #: The totals that it and its parts leave in attributes, by the path from it.
    stored: dict[str, Axes]

    def run(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        spans: Spans,
        arguments: Arguments,
        *,
        masks_padding: bool = False,
    ) -> Any:
        """Call `forward` for each group of examples, and return the outputs laid out as for the packed batch."""
        args, kwargs = arguments
        arguments = (args, {key: value for key, value in kwargs.items() if key not in VARLEN_KEYS})
        device = _device_of_tokens(module, arguments, spans)
        groups = groups_of(spans, self._grouping(module), device)
        recorded = _RecordedOutputs()
        outputs = []
        totals: dict[str, list[Tensor]] = {path: [] for path in self.stored}
        with self._unpacked(module):
            calls = self._cut(arguments, "in", groups)
            for (args, kwargs), tokens, real in zip(calls, groups.tokens, groups.real, strict=True):
                running_sub_batch.set(SubBatch(spans.shape, tokens))
                reset_dynamic_rope(module)
                if masks_padding:
                    kwargs = kwargs | {"attention_mask": real.long()}
                outputs.append(forward(*args, **kwargs))
                for path, parts in totals.items():
                    parts.append(attrgetter(path)(module))
        for path, parts in totals.items():
            holder, _, name = path.rpartition(".")
            setattr(module.get_submodule(holder), name, join(parts, self.stored[path], groups))
        joiner = _Joiner(self.shapes, groups)
        recorded.join(joiner)
        return joiner.join(outputs, "out")

    @contextmanager
    def _unpacked(self, module: nn.Module) -> Iterator[None]:
        """Switch off the patches inside `module`, and shorten the chunks of its scans if the remedy says so."""
        with ExitStack() as stack:
            stack.enter_context(BatchScope(UNPACKED, remembered=False))
            outer = running_sub_batch.set(None)
            stack.callback(running_sub_batch.reset, outer)
            if self.short_chunks:
                for scan in long_scans(module):
                    stack.enter_context(replaced(scan, chunk_size=SHORT_CHUNK))
            yield

    def _grouping(self, module: nn.Module) -> Grouping:
        if _gathers_weights(module):
            if self.pads:
                return "all at once"
            raise RepairError(
                f"{type(module).__name__} needs one call for each example, but its weights are sharded, and every "
                "rank must gather them equally often. Shard whole layers, or use DDP."
            )
        if not self.pads:
            return "singly"
        return "all at once" if _reenters_under_ddp(module) else "by length"

    def _cut(self, value: Any, path: str, groups: RowGroups) -> list[Any]:
        """Return each group's part of `value`. A container with nothing to cut stays itself: the model may fill it."""
        if isinstance(value, Tensor):
            axes = _axes(self.shapes, path, [value], [groups.spans.shape])
            return cut(value, axes, groups)
        items = items_of(value) if isinstance(value, tuple | list | dict) else {}
        count = len(groups.tokens)
        parts_by_key = {key: self._cut(item, f"{path}/{key}", groups) for key, item in items.items()}
        if all(parts_by_key[key][0] is item for key, item in items.items()):
            return [value] * count
        return [_rebuilt(value, {key: parts[group] for key, parts in parts_by_key.items()}) for group in range(count)]


def long_scans(module: nn.Module) -> list[nn.Module]:
    """Return the parts of `module` whose `chunk_size` is over `SHORT_CHUNK`."""
    chunk_sizes = {part: vars(part).get("chunk_size") for part in module.modules()}
    return [part for part, size in chunk_sizes.items() if type(size) is int and size > SHORT_CHUNK]


def _device_of_tokens(module: nn.Module, arguments: Arguments, spans: Spans) -> torch.device:
    """Return the device of a module's arguments. Raise if none of them has an axis of tokens."""
    tensors = list(tensors_in(arguments).values())
    kinds = {guess_axes([tensor.shape], [spans.shape]).kind for tensor in tensors}
    if kinds <= {"rows", "none"}:
        raise RepairError(f"{type(module).__name__} was not given the batch's {list(spans.shape)} tokens.")
    return tensors[0].device


def _axes(traced: ModuleShapes, path: str, tensors: Sequence[Tensor], batches: Sequence[tuple[int, int]]) -> Axes:
    """Return the axes that were traced at `path` if they fit these tensors, and else a guess."""
    shapes = [tensor.shape for tensor in tensors]
    axes = traced.axes.get((path, tensors[0].ndim))
    if axes and all(map(axes.fits, shapes, batches)):
        return axes
    return guess_axes(shapes, batches)


def _gathers_weights(module: nn.Module) -> bool:
    """Return whether each call needs the other ranks, whose batches hold other numbers of examples."""
    return sharding.counts_its_passes(module) or any(map(sharding.is_sharded, module.children()))


def _reenters_under_ddp(module: nn.Module) -> bool:
    """Return whether there are ranks and a reentrant checkpoint. It reports gradients each call; DDP allows one."""
    if not sharding.has_ranks():
        return False
    for part in module.modules():
        for name, value in vars(part).items():
            if "checkpointing_func" in name and getattr(value, "keywords", {}).get("use_reentrant", True):
                return True
    return False


def _rebuilt(like: Any, items: dict[Any, Any]) -> Any:
    """Return a container of the same type as `like` that holds `items`."""
    if isinstance(like, tuple | list):
        build = getattr(like, "_make", type(like))  # A named tuple has `_make`.
        return build(items.values())
    if not isinstance(like, dict):
        return dataclasses.replace(like, **items)
    container = like.copy() if type(like) is dict else copy.copy(like)
    for key, item in items.items():  # A ModelOutput refuses `update`.
        container[key] = item
    return container


@dataclass
class _Joiner:
    """Joins the groups' outputs, through any containers."""

    shapes: ModuleShapes
    groups: RowGroups
    #: By the id of its first part. A tensor that is returned twice stays one tensor.
    _joined: dict[int, Tensor] = field(default_factory=dict)

    def join(self, parts: Sequence[Any], path: str) -> Any:
        first = parts[0]
        if isinstance(first, Tensor):
            if id(first) not in self._joined:
                axes = _axes(self.shapes, path, parts, self.groups.shapes)
                self._joined[id(first)] = join(parts, axes, self.groups)
            return self._joined[id(first)]
        items_by_group = [items_of(part) for part in parts]
        joined = {}
        for key in items_by_group[0]:
            joined[key] = self.join([items[key] for items in items_by_group], f"{path}/{key}")
        return _rebuilt(first, joined) if joined else first


class _RecordedOutputs:
    """What transformers' hooks collect from inner modules, such as router logits. They add an entry for each call."""

    def __init__(self) -> None:
        capturing = sys.modules.get("transformers.utils.output_capturing")
        collector = getattr(capturing, "_active_collector", None)
        collected = collector.get() if collector else None
        self._lists = [(entries, len(entries)) for entries in (collected or {}).values() if isinstance(entries, list)]
        self._parts: list[Any] = []

    def join(self, joiner: _Joiner) -> None:
        """Replace the entries that the groups' calls have added with those of one packed call."""
        for entries, length_before in self._lists:
            added = entries[length_before:]
            self._parts += added  # The joiner knows them by their ids, so they must outlive it.
            per_call = len(added) // len(joiner.groups.tokens)
            entries[length_before:] = [joiner.join(added[index::per_call], "recorded") for index in range(per_call)]

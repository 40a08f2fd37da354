"""Calling a module once for each group of examples, and putting its outputs back in place."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from ..errors import RepairError
from ..layout.modes import VARLEN_KEYS
from ..layout.pytrees import tensors_in
from ..layout.sub_batch import SubBatch, running_sub_batch
from ..runtime.distributed import sharding
from ..runtime.state import replaced
from .axes import Axes, cut, guess, join
from .boundaries import Spans
from .current import UNPACKED, Running
from .groups import Grouping, Groups, groups_of
from .rope import reset_dynamic_rope
from .watching import Seen, items_of

#: A chunked scan pads every row to whole chunks, and gives the same result with chunks of any size.
SHORT_CHUNK = 64


@dataclass(frozen=True)
class Apart:
    """How one module is run."""

    #: Whether examples may share a call as right-padded rows.
    pads: bool
    short_chunks: bool
    seen: Seen
    #: The totals that it and its parts leave in attributes, by the path from it.
    stored: dict[str, Axes]

    def run(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        spans: Spans,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        *,
        masks_padding: bool = False,
    ) -> Any:
        args = arguments[0]
        kwargs = {key: value for key, value in arguments[1].items() if key not in VARLEN_KEYS}
        tensors = list(tensors_in((args, kwargs)).values())
        if not any(guess([each.shape], [spans.shape]).kind not in ("rows", "none") for each in tensors):
            raise RepairError(f"{type(module).__name__} was not given the batch's {list(spans.shape)} tokens.")
        groups = groups_of(spans, self._grouping(module), tensors[0].device)
        outputs = []
        totals = []
        recorded = _Recorded()
        with ExitStack() as stack:
            stack.enter_context(Running(UNPACKED, remembered=False))
            stack.callback(running_sub_batch.reset, running_sub_batch.set(None))
            for scan in long_scans(module) if self.short_chunks else ():
                stack.enter_context(replaced(scan, chunk_size=SHORT_CHUNK))
            calls = self._cut((args, kwargs), "in", groups)
            for (some, named), tokens, real in zip(calls, groups.tokens, groups.real, strict=True):
                running_sub_batch.set(SubBatch(spans.shape, tokens))
                reset_dynamic_rope(module)
                outputs.append(forward(*some, **(named | {"attention_mask": real.long()} if masks_padding else named)))
                totals.append([attrgetter(path)(module) for path in self.stored])
        for (path, axes), parts in zip(self.stored.items(), zip(*totals, strict=True), strict=True):
            owner, _, name = path.rpartition(".")
            setattr(module.get_submodule(owner), name, join(parts, axes, groups))
        joiner = _Joiner(self.seen, groups)
        recorded.join(joiner)
        return joiner.join(outputs, "out")

    def _grouping(self, module: nn.Module) -> Grouping:
        if not _gathers_weights(module):
            return ("all at once" if _reenters_under_ddp(module) else "by length") if self.pads else "singly"
        if not self.pads:
            raise RepairError(
                f"{type(module).__name__} needs one call for each example, but its weights are sharded, and every "
                "rank must gather them equally often. Shard whole layers, or use DDP."
            )
        return "all at once"

    def _cut(self, value: Any, path: str, groups: Groups) -> list[Any]:
        """One `value` for each group. A container with nothing to cut stays itself, since the model may fill it."""
        if isinstance(value, Tensor):
            return cut(value, _axes(self.seen, path, [value], [groups.spans.shape]), groups)
        whole = items_of(value) if isinstance(value, tuple | list | dict) else {}
        count = len(groups.tokens)
        parts = {key: self._cut(item, f"{path}/{key}", groups) for key, item in whole.items()}
        if all(parts[key][0] is item for key, item in whole.items()):
            return [value] * count
        return [_rebuilt(value, {key: each[group] for key, each in parts.items()}) for group in range(count)]


def long_scans(module: nn.Module) -> list[nn.Module]:
    sizes = {each: vars(each).get("chunk_size") for each in module.modules()}
    return [each for each, size in sizes.items() if type(size) is int and size > SHORT_CHUNK]


def _axes(seen: Seen, path: str, tensors: Sequence[Tensor], batches: Sequence[tuple[int, int]]) -> Axes:
    shapes = [tensor.shape for tensor in tensors]
    axes = seen.axes.get((path, tensors[0].ndim))
    return axes if axes and all(map(axes.fits, shapes, batches)) else guess(shapes, batches)


def _gathers_weights(module: nn.Module) -> bool:
    """Whether each call needs the other ranks, whose batches hold other numbers of examples."""
    return sharding.counts_its_passes(module) or any(map(sharding.is_sharded, module.children()))


def _reenters_under_ddp(module: nn.Module) -> bool:
    """A reentrant checkpoint reports its gradients for each call, and DDP allows one report."""
    if not sharding.has_ranks():
        return False
    checkpoints = [
        value for each in module.modules() for key, value in vars(each).items() if "checkpointing_func" in key
    ]
    return any(getattr(each, "keywords", {}).get("use_reentrant", True) for each in checkpoints)


def _rebuilt(like: Any, items: dict[Any, Any]) -> Any:
    if isinstance(like, tuple | list):
        return like._make(items.values()) if hasattr(like, "_make") else type(like)(items.values())
    if not isinstance(like, dict):
        return dataclasses.replace(like, **items)
    made = like.copy() if type(like) is dict else copy.copy(like)
    for key, item in items.items():  # A ModelOutput refuses `update`.
        made[key] = item
    return made


@dataclass
class _Joiner:
    seen: Seen
    groups: Groups
    #: A tensor that is returned twice stays one tensor.
    _joined: dict[int, Tensor] = field(default_factory=dict)

    def join(self, parts: Sequence[Any], path: str) -> Any:
        first = parts[0]
        if isinstance(first, Tensor):
            if id(first) not in self._joined:
                self._joined[id(first)] = join(parts, _axes(self.seen, path, parts, self.groups.shapes), self.groups)
            return self._joined[id(first)]
        items = [items_of(part) for part in parts]
        joined = {key: self.join([each[key] for each in items], f"{path}/{key}") for key in items[0]}
        return _rebuilt(first, joined) if joined else first


class _Recorded:
    """What transformers' hooks collect from inner modules, such as router logits. They add an entry for each call."""

    def __init__(self) -> None:
        collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
        lists = (collector and collector.get() or {}).values()
        self._lists = [(each, len(each)) for each in lists if isinstance(each, list)]
        self._parts: list[Any] = []

    def join(self, joiner: _Joiner) -> None:
        for entries, before in self._lists:
            new = entries[before:]
            self._parts += new  # The joiner knows them by their ids, so they must outlive it.
            each = len(new) // len(joiner.groups.tokens)
            entries[before:] = [joiner.join(new[place::each], "recorded") for place in range(each)]

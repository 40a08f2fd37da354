"""Which batch a module is being called for, also when checkpointing calls it again in the backward pass.

Autograd numbers its nodes as they are made. So the node that is running tells which forward pass is being redone,
whatever does the checkpointing and however many forward passes came before the backward.
"""

import math
import threading
import weakref
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import RepairError
from ..layout.pytrees import tensors_in
from ..runtime.skip_logits import Unbuilt
from .spans import Spans

#: So many of the latest forward passes can still be recomputed.
_REMEMBERED = 2048


@dataclass(frozen=True)
class CurrentBatch:
    """What the modules above have made of the batch."""

    #: None where the batch needs no repair.
    spans: Spans | None
    #: Whether a transformers model has read it. The masks that it builds for its parts are no marks of the user's.
    is_settled: bool = False
    #: Whether the backbone has been given its arguments.
    is_handed_over: bool = False
    #: The class of the module that read it.
    reader: str = ""


UNPACKED = CurrentBatch(None, is_settled=True)


@dataclass
class _ForwardPass:
    spans: Spans | None
    #: The numbers of its nodes. Each thread counts from 0.
    first: int
    end: float = math.inf
    thread: threading.Thread = field(default_factory=threading.current_thread)
    #: Dies with its graph.
    block: "weakref.ref[BatchScope] | None" = None
    #: The backward pass that last recomputed it.
    redone_by: int | None = None

    def awaits(self, backward: int) -> bool:
        """Return whether its graph lives, and no other backward pass has recomputed it."""
        return self.block is not None and self.block() is not None and self.redone_by in (None, backward)


current_batch: ContextVar[CurrentBatch | None] = ContextVar("reading", default=None)
_passes: deque[_ForwardPass] = deque(maxlen=_REMEMBERED)


class BatchScope:
    """A block in which modules are called for this batch."""

    def __init__(self, batch: CurrentBatch, *, remembered: bool = True) -> None:
        above = current_batch.get()
        is_new = above is None or (not above.is_settled and above.spans != batch.spans)
        is_first_time = torch.is_grad_enabled() and torch._C._current_autograd_node() is None
        self._batch = batch
        self._remembered = remembered and is_new and is_first_time

    @torch.compiler.disable
    def __enter__(self) -> None:
        self._token = current_batch.set(self._batch)
        self._pass = _ForwardPass(self._batch.spans, torch.autograd._get_sequence_nr(), block=weakref.ref(self))
        if self._remembered:
            _passes.append(self._pass)

    @torch.compiler.disable
    def __exit__(self, *_: object) -> None:
        self._pass.end = torch.autograd._get_sequence_nr()
        current_batch.reset(self._token)

    @torch.compiler.disable
    def live_with(self, output: Any) -> None:
        """Keep the block for as long as the graph of its output is kept."""
        if not self._remembered:
            return
        for tensor in tensors_in(output).values():
            node: Any = None if isinstance(tensor, Unbuilt) else tensor.grad_fn
            if node is not None:
                node.metadata["probes"] = self


def current_spans() -> Spans | None:
    """Return the examples of the batch that is being computed or recomputed. None if it needs no repair."""
    batch = current_batch.get()
    if batch is not None:
        return batch.spans
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    number = node._sequence_nr()
    backward = torch._C._current_graph_task_id()
    passes = list(_passes)
    holders = [forward for forward in passes if forward.first <= number < forward.end]
    if holders:
        waiting = [forward for forward in holders if forward.awaits(backward)]
        *others, latest = waiting or holders[-1:]
        if any(other.thread is not latest.thread and other.spans != latest.spans for other in others):
            raise RepairError("A repaired model cannot recompute forward passes that were made on several threads.")
        latest.redone_by = backward
        return latest.spans
    if any(forward.spans for forward in passes):
        raise RepairError(
            "A repaired module is being recomputed, and the repair cannot tell for which batch. "
            "Do not nest a checkpoint inside a reentrant one: pass use_reentrant=False."
        )
    return None

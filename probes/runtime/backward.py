"""Backward passes over a graph that may not survive them.

Some kernels write their gradients over what they saved, unseen by autograd, as Liger's do. Selective
checkpointing and compiled kernels refuse a second pass. Each backward pass then gets its own forward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ..errors import out_of_memory
from ..layout.pytrees import tensors_in
from .distributed.lockstep import largest_on_any_rank
from .distributed.sharding import counts_its_passes, is_sharded
from .forward_state import Attribute
from .media.aux_tap import Leaves


@dataclass
class Graph:
    """The outputs that a backward pass starts from, and the leaves that it ends at."""

    outputs: list[Tensor]
    #: [rows, tokens, width] zeros that were added to the embeddings. None if those were never reached.
    leaf: Tensor | None
    #: Makes the same forward pass again.
    again: Callable[[], "Graph"]
    aux_inputs: Leaves = field(default_factory=list)
    #: What the forward pass left in the model's modules.
    left_in_model: list[Attribute] = field(default_factory=list)
    is_spent: bool = False

    def spend(self) -> None:
        """Free the graph. The next backward pass has to `renew` it."""
        self.outputs = []
        self.leaf = None
        self.aux_inputs = []
        self.left_in_model = []
        self.is_spent = True

    def renew(self) -> None:
        """Make the forward pass again, if the graph has been freed."""
        if self.is_spent:
            vars(self).update(vars(self.again()))


@dataclass
class Backward:
    """How a model lets itself be differentiated, as learnt from its refusals."""

    #: It checkpoints in the way that takes only a plain `backward()`.
    reentrant: bool = False
    #: Whether a graph survives a backward pass. None until one has been made.
    reusable: bool | None = None
    is_sharded: bool = False

    @classmethod
    def of(cls, model: nn.Module) -> "Backward":
        """Return what is known of a model before any pass.

        A sharded model's graph holds other leaves than its parameters, and weights that come and go.
        """
        return cls(reusable=False if counts_its_passes(model) else None, is_sharded=is_sharded(model))

    def run(self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor] | None, leaves: Sequence[Tensor]) -> None:
        # Naming the leaves keeps gradients off tensors that the model holds outside its modules.
        inputs = None if self.reentrant or self.is_sharded else leaves
        torch.autograd.backward(outputs, cotangents, retain_graph=self.reusable is not False, inputs=inputs)

    def run_and_watch(self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
        """Do `run`, and the first time also find out whether that changed what the graph had saved."""
        if self.reusable is not None:
            return self.run(outputs, cotangents, leaves)
        saved = _saved_by_custom_code(outputs)
        before = _checksums(saved or [])
        self.run(outputs, cotangents, leaves)
        changed = saved is None or before != _checksums(saved)
        self.reusable = not largest_on_any_rank(torch.tensor([changed])).any()

    def learns_from(self, error: Exception) -> bool:
        """Take note of a refusal, and return whether there is another way to try on a new graph."""
        if out_of_memory(error) or not isinstance(error, RuntimeError):
            return False
        if not self.reentrant and ".grad()" in str(error):
            self.reentrant = True
            return True
        was_kept = self.reusable is not False
        self.reusable = False
        return was_kept


def _custom_nodes(outputs: Sequence[Tensor]) -> Iterator[BackwardCFunction]:
    waiting = [output.grad_fn for output in outputs]
    visited = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in visited:
            visited.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                yield node


def _saved_by_custom_code(outputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Return the float tensors that custom autograd functions saved. torch's own operations leave theirs alone.

    None if this torch cannot show them without recomputing.
    """
    saved: list[Tensor] = []
    for node in _custom_nodes(outputs):
        slots = [slot for slot in node._raw_saved_tensors if slot is not None]
        if not all(hasattr(slot, "data") for slot in slots):
            return None
        saved += tensors_in([[slot.data for slot in slots], list(vars(node).values())]).values()
    floats = [tensor for tensor in saved if type(tensor) is Tensor and tensor.is_floating_point()]
    # A sharded weight has no memory between its uses.
    return [tensor for tensor in floats if tensor.element_size() > 1 and _has_memory(tensor)]


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and tensor.untyped_storage().nbytes() > 0


def _checksums(tensors: list[Tensor]) -> list[float]:
    """Return each tensor's L1 norm, in one transfer. One that has been freed is left out, and so counts as changed."""
    sums = [
        torch.linalg.vector_norm(tensor.detach(), 1, dtype=torch.promote_types(tensor.dtype, torch.float32))
        for tensor in filter(_has_memory, tensors)
    ]
    if not sums:
        return []
    return torch.stack([total.to(sums[0]) for total in sums]).nan_to_num(-1).tolist()

"""A loss, in a form that can be run again on other arrangements of its examples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import CannotProbe
from ..layout.align import Tokens
from ..layout.modes import Batch
from ..layout.pytrees import tensors_in
from ..layout.roles import loss_path
from ..layout.unpack import repacked
from ..runtime.call import Call
from ..runtime.runner import fresh

BackwardFunction = Callable[[Tensor], None]
#: Computes one batch's loss, passes it to the function that it is given, and returns it.
BatchLoss = Callable[[BackwardFunction], Tensor]
#: Takes the batches of one optimizer step, in whatever form the user's collator gives them.
StepFunction = Callable[[list[Any]], list[BatchLoss]]
#: The examples that must meet in a loss: each stands alone, or a chosen and a rejected one share a dataset row.
LossGroup = Literal["example", "pair"]
#: With more logits than this, a few times as many are a burden, however small the model is.
_MOST_LOGITS = 1 << 25


@dataclass(frozen=True)
class ExpectedLossMask:
    """The tokens of an example that should get a gradient, according to the source data."""

    trained: Tensor
    #: What says so: the source's own labels, its split into prompt and answer, or only that it masks nothing.
    kind: Literal["labels", "answer", "everything"]


@dataclass(frozen=True, eq=False)
class Objective:
    """A loss, the batches of one step, and how to collate any of their examples anew."""

    #: The model calls that the loss made on the first batch. The trained one comes first.
    calls: list[Call]
    step: StepFunction
    batches: list[Any]
    #: For each batch, the least parts that can be collated by themselves: examples, or pairs of them.
    units: list[list[Any]]
    collate: Callable[[list[Any]], Any]
    #: What each unit is, where the trainer declares that it is a whole group. None for a loss of the user's own.
    group: LossGroup | None = None
    #: Whether `collate` takes its labels from the source, and not from the packed batch.
    from_source: bool = False
    #: The examples of the other batches.
    examples: list[Tokens] = field(default_factory=list)
    expected_masks: Mapping[Tokens, ExpectedLossMask] = field(default_factory=dict)
    #: The same step as the library makes it, where a subclass packs inside the loss.
    stock: StepFunction | None = None
    #: What the loss divides the logits by.
    temperature: float = 1.0
    #: Whether the loss is trained on. In evaluation no parameter gets a gradient.
    trains: bool = True
    #: Whether it is a policy loss that clips tokens, and divides by the tokens of all the step's batches. It has no
    #: padded form: an example with a batch to itself is unpacked, and weighs as much as it does in the pack.
    on_rollouts: bool = False

    @property
    def can_unpack_a_tree(self) -> bool:
        """Whether the unpacked side is made from outside the batch. A path cut from a tree has no labels of its own."""
        return self.from_source or self.stock is not None or self.group is not None

    @property
    def has_large_logits(self) -> bool:
        call = self.calls[0]
        return call.layout.size * getattr(call.embedding, "num_embeddings", 0) > _MOST_LOGITS

    @property
    def is_costly(self) -> bool:
        """Whether no padded batch may be larger than the packed one."""
        return self.calls[0].is_large or self.has_large_logits


def returned_loss(output: object, batch: Batch) -> Tensor | None:
    """Return the loss in a model's output, if it holds one."""
    floats = {path: tensor for path, tensor in tensors_in(output).items() if tensor.is_floating_point()}
    path = loss_path({path: tensor.shape for path, tensor in floats.items()}, batch)
    return None if path is None else floats[path]


def objective_of(call: Call) -> Objective:
    """Return the objective for the loss that the model itself returns."""

    def batch_loss(batch: Batch, backward: BackwardFunction) -> Tensor:
        loss = returned_loss(call.invoke(fresh(batch)), batch)
        if loss is None:
            raise CannotProbe("The model returned no loss.")
        backward(loss)
        return loss

    def step(batches: list[Batch]) -> list[BatchLoss]:
        return [partial(batch_loss, batch) for batch in batches]

    examples = list(range(call.layout.count))
    return Objective([call], step, [call.batch], [examples], slicing_collator(call.batch, call))


def slicing_collator(batch: Batch, call: Call) -> Callable[[list[int]], Batch]:
    """Return a collator that takes examples, by number, out of a batch that is laid out as the call's is."""
    layout = call.layout

    def collate(examples: list[int]) -> Batch:
        rows = layout.last_tokens[examples] // layout.shape[1]
        if len(torch.unique(rows)) > 1:
            raise CannotProbe("Examples of several rows cannot be packed again.")
        return repacked(batch, layout, examples)[0]

    return collate

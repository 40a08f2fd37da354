"""The record of one run of a loss: the gradient that it sends to each token of each example.

Hidden states and gradients stay on their device. Only a few numbers per token come to the host.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..layout.align import Alignment, Tokens
from ..runtime.call import Call

#: Tokens that are held in float64 at one time.
_CHUNK = 1024

#: A model in one state, such as a policy with its adapter off: the model's `id`, and the state's signature.
ModelRole = tuple[int, int]


class ExampleKey(NamedTuple):
    """An example, as one model in one state sees it."""

    role: ModelRole
    example: Tokens


#: For some examples, one Boolean per token.
TokenMasks = dict[ExampleKey, Tensor]


@dataclass
class ForwardRecord:
    """One model call of a run."""

    role: ModelRole
    #: A recorded call of the same model.
    call: Call
    grad_enabled: bool
    ids: Tensor
    alignments: list[Alignment]
    #: [rows, tokens, width]: the last hidden state, and the gradient there. These may be on any device.
    hidden: Tensor | None = None
    hidden_grad: Tensor | None = None
    #: The gradient that reaches the embeddings without passing through the last hidden state.
    bypass_grad: Tensor | None = None

    @property
    def token_grad(self) -> Tensor | None:
        """The gradient at the last hidden state, or at the embeddings where the model shows none."""
        return self.bypass_grad if self.hidden is None else self.hidden_grad

    @cached_property
    def trained(self) -> Tensor:
        """Booleans over the flattened batch, on the host: the tokens that get a gradient."""
        if self.token_grad is None:
            return torch.zeros(self.ids.numel(), dtype=torch.bool)
        return self.token_grad.flatten(0, 1).any(-1).cpu()

    @cached_property
    def padding(self) -> Tensor:
        """Booleans over the flattened batch: the tokens of no example."""
        padding = torch.ones(self.ids.numel(), dtype=torch.bool)
        padding[torch.cat([alignment.tokens for alignment in self.alignments])] = False
        return padding

    @property
    def keys(self) -> list[ExampleKey]:
        return [ExampleKey(self.role, alignment.example) for alignment in self.alignments]

    @property
    def examples(self) -> list[tuple[ExampleKey, Alignment]]:
        """Each example with its place in the batch, in reading order."""
        return list(zip(self.keys, self.alignments, strict=True))

    @cached_property
    def rows(self) -> list[list[ExampleKey]]:
        rows: list[list[ExampleKey]] = [[] for _ in self.ids]
        for key, alignment in self.examples:
            row = int(alignment.tokens[0]) // self.ids.shape[1]
            rows[row].append(key)
        return rows

    @property
    def keys_with_successor(self) -> list[ExampleKey]:
        """The examples that another follows in their row."""
        return [key for row in self.rows for key in row[:-1]]


@dataclass
class ExampleGrads:
    """[tokens, width] for one example. Where it occurs twice, the gradients add up, as they do in training."""

    grad: Tensor
    hidden: Tensor | None
    bypass_grad: Tensor | None
    #: One Boolean per token, on the host: it gets a gradient, that gradient is finite, and it has a hidden state.
    trained: Tensor
    finite: Tensor
    has_hidden: Tensor
    #: False where the same tokens occur twice beside images or an encoder's inputs, which may differ.
    is_unique: bool = True


@dataclass
class LossRun:
    """One run of a loss over the batches of a step."""

    loss: float = 0.0
    forwards: list[ForwardRecord] = field(default_factory=list)
    #: A sample of each parameter's gradient, where the backward pass went all the way.
    param_grads: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def grads(self) -> dict[ExampleKey, ExampleGrads]:
        tensors = self._tensors_by_example()
        flags = to_host([_token_flags(grad, hidden) for grad, hidden, _ in tensors.values()])
        with_aux_inputs = [forward for forward in self.forwards if forward.call.layout.aux_inputs]
        copies = Counter(key for forward in with_aux_inputs for key in forward.keys)
        grads = {}
        for key, own_flags in zip(tensors, flags, strict=True):
            trained, finite, has_hidden = own_flags.unbind(-1)
            grads[key] = ExampleGrads(*tensors[key], trained, finite, has_hidden, is_unique=copies[key] < 2)
        return grads

    def _tensors_by_example(self) -> dict[ExampleKey, tuple[Tensor, Tensor | None, Tensor | None]]:
        """Return each example's gradient, hidden state and bypass gradient."""
        tensors: dict[ExampleKey, tuple[Tensor, Tensor | None, Tensor | None]] = {}
        for forward in self.forwards:
            batch_grad = forward.token_grad
            if batch_grad is None:
                if forward.hidden is None:
                    continue
                batch_grad = forward.hidden.new_zeros((), dtype=torch.float32).expand_as(forward.hidden)
            for key, alignment in forward.examples:
                grad = _example_slice(batch_grad, alignment)
                if key in tensors:
                    grad = grad + tensors[key][0]
                hidden = None
                bypass_grad = None
                if forward.hidden is not None:
                    hidden = _example_slice(forward.hidden, alignment)
                    if forward.bypass_grad is not None:
                        bypass_grad = _example_slice(forward.bypass_grad, alignment)
                tensors[key] = (grad, hidden, bypass_grad)
        return tensors

    @cached_property
    def roles_with_grad(self) -> set[ModelRole]:
        """The roles that get any gradient. A frozen reference model is one, if the loss was followed into it."""
        return {key.role for key, grads in self.grads.items() if grads.trained.any()}

    @property
    def is_packed(self) -> bool:
        return any(len(row) > 1 for forward in self.forwards for row in forward.rows)

    @cached_property
    def has_a_tree(self) -> bool:
        """Whether examples share tokens in some model call."""
        on_paths = sum(len(alignment.tokens) for forward in self.forwards for alignment in forward.alignments)
        return on_paths > sum(int((~forward.padding).sum()) for forward in self.forwards)

    @property
    def is_finite(self) -> bool:
        return all(grads.finite.all() for grads in self.grads.values())

    @cached_property
    def has_bypass_term(self) -> bool:
        """Whether some term of the loss, such as a router's, does not pass through the last hidden state."""
        return any(forward.bypass_grad is not None and bool(forward.bypass_grad.any()) for forward in self.forwards)

    def trained_tokens(self, keys: Sequence[ExampleKey]) -> TokenMasks:
        return {key: self.grads[key].trained for key in keys}

    def count_examples(self) -> Counter[ExampleKey]:
        """Return how often each example occurs."""
        return Counter(key for forward in self.forwards for key in forward.keys)


def last_token_mask(key: ExampleKey) -> Tensor:
    return torch.arange(len(key.example)) == len(key.example) - 1


def _example_slice(values: Tensor, alignment: Alignment) -> Tensor:
    """Return the example's own values, with zeros for the tokens that were truncated."""
    own = values.flatten(0, 1)[as_index(alignment.tokens)]
    length = len(alignment.example)
    if len(own) == length:
        return own
    return torch.nn.functional.pad(own, (0, 0, alignment.start, length - alignment.span.stop))


def _token_flags(grad: Tensor, hidden: Tensor | None) -> Tensor:
    """Return [tokens, 3]: the Booleans of `ExampleGrads`."""
    trained = grad.any(-1)
    has_hidden = torch.zeros_like(trained) if hidden is None else hidden.any(-1)
    return torch.stack([trained, grad.isfinite().all(-1), has_hidden], -1)


def for_record(values: Tensor) -> Tensor:
    """Detach these values. Those on Apple's GPUs go to the host, since there is no float64 to compare them in."""
    return values.detach().cpu() if values.is_mps else values.detach()


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy these tensors to the host, with one wait on the device. They may differ in their first axis alone."""
    if not tensors:
        return []
    joined = torch.cat([tensor.to(tensors[0].device) for tensor in tensors]).cpu()
    return list(joined.split([len(tensor) for tensor in tensors]))


def norms_and_dots(first: Tensor, second: Tensor) -> Tensor:
    """Return [tokens, 3] in float64: the norm of each token's vector on either side, and their dot product."""
    chunks = []
    for left, right in zip(first.split(_CHUNK), second.split(_CHUNK), strict=True):
        left = left.double()
        right = right.double()
        chunks.append(torch.stack([left.norm(dim=-1), right.norm(dim=-1), (left * right).sum(-1)], -1))
    return torch.cat(chunks)


def as_index(tokens: Tensor) -> Tensor | slice:
    """Return a slice where these rising indices have no gap. It copies nothing, and sends the device no index."""
    first = int(tokens[0])
    last = int(tokens[-1])
    is_contiguous = last - first + 1 == len(tokens) and bool((tokens.diff() > 0).all())
    return slice(first, last + 1) if is_contiguous else tokens

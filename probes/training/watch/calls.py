"""The model calls of a real step, where the step gives the model something else than the batch as it was audited."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...layout.token_search import tokens_of
from ...runtime.distributed.sharding import local
from ..epoch.kinds import Trait
from ..epoch.reading import Reading, call_traits
from ..epoch.spans import ExampleSpans, spans_of
from ..provenance.columns import ids_in
from ..provenance.facts import DatasetFacts
from ..provenance.provenance import Provenance


@dataclass(frozen=True, eq=False)
class StepBatch:
    """A batch as the step gets it, and the audit of its twin on the host."""

    inputs: Any
    reading: Reading
    _versions: dict[str, tuple[Tensor, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.inputs, Mapping):
            tensors = {name: value for name, value in self.inputs.items() if isinstance(value, Tensor)}
            self._versions.update({name: (tensor, _version(tensor)) for name, tensor in tensors.items()})

    def holds(self, name: str, tensor: Tensor) -> bool:
        """Return whether this is the very tensor that was audited, and nothing has written to it since."""
        own, version = self._versions.get(name, (None, 0))
        return own is tensor and version == _version(tensor)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class HostCopies:
    """Copies of the arguments that may mark examples, sent to the host without waiting for them."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._copies: dict[str, Tensor] = {}
        self._copied: Any = None
        for name, value in arguments.items():
            if _may_mark_examples(name, value):
                self._copies[name] = local(value.detach()).to("cpu", non_blocking=True, copy=True)
                if value.device.type != "cpu":
                    self._copied = torch.get_device_module(value.device).Event()
                    self._copied.record()

    def __bool__(self) -> bool:
        return bool(self._copies)

    def arrived(self) -> dict[str, Tensor]:
        if self._copied is not None:
            self._copied.synchronize()  # It was queued before the forward pass, so the device has other work left.
        return self._copies


class LiveCall:
    """One call of the model. Tensors that the step made itself are copied to the host, without waiting for them."""

    def __init__(self, arguments: Mapping[str, Any], batch: StepBatch, facts: DatasetFacts) -> None:
        self.arguments = {name: _detached(value) for name, value in arguments.items()}
        self.reading = batch.reading
        self._facts = facts
        self._held = [
            name for name, value in arguments.items() if isinstance(value, Tensor) and batch.holds(name, value)
        ]
        self._copies = HostCopies({name: value for name, value in arguments.items() if name not in self._held})

    @cached_property
    def _on_host(self) -> dict[str, Any]:
        twins = self.reading.batch.inputs
        return {**self.arguments, **{name: twins[name] for name in self._held}, **self._copies.arrived()}

    @cached_property
    def spans(self) -> ExampleSpans | None:
        """Where the batch's examples are in this call. None if its tokens are not theirs."""
        own = self.reading.spans
        if own is None or "input_ids" in self._held:
            return own
        ids = ids_in(self._on_host)
        if ids is None:
            return None
        hints = self._facts.hints
        examples = [tuple(tokens_of(piece).tolist()) for piece in own.pieces]
        fillers = hints.eos | hints.pad | hints.bos
        provenance = Provenance(
            examples,
            len(examples),
            hints.eos,
            hints.pad,
            fillers,
            torch.from_numpy(own.ids),
            own.as_lengths,
        )
        lengths = provenance.lengths_in(self._on_host)
        return None if lengths is None else spans_of(ids.numpy(), lengths)

    @cached_property
    def traits(self) -> frozenset[Trait]:
        if not self._copies:
            return call_traits(self.arguments, None, self._facts)
        return call_traits(self._on_host, self.spans, self._facts, self.reading.batch.inputs)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _may_mark_examples(name: str, value: Any) -> bool:
    """Return whether the audit may read this argument. A single number, such as the token count, marks nothing."""
    if not isinstance(value, Tensor) or name == "num_items_in_batch":
        return False
    return not value.is_floating_point() or "mask" in name or "position" in name

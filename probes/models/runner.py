"""The passes over one call. Each starts from the same random state and buffers."""

import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..packing.layout import Layout
from ..packing.modes import Batch
from ..packing.nesting import is_cache, tensors_in
from ..packing.ports import Port
from .call import Call
from .embedding import EmbeddingTap
from .head import Unbuilt, skip_head
from .noise import MIDDLE, HeldDraws, Level, Noise
from .precision import HALF, InFloat32
from .sparse_backward import SkipZeros, worthwhile
from .state import LARGEST_COPIED, preserved, random_state_kept
from .swaps import Swaps

#: float16 rounds small gradients to 0, so a cotangent starts as high as it goes and backs off on overflow.
_HIGHEST_SCALE, _LOWEST_SCALE = 2.0**13, 2.0**-10
#: Some heads forbid tokens with the dtype's minimum, which would swamp every norm.
_FORBIDDEN = -1e30
#: Tokens that are compared in float64 at one time.
_CHUNK = 256


@dataclass(frozen=True)
class Conditions:
    """How a pass departs from the real call."""

    #: Compute in float32.
    wide: bool = False
    #: Hold torch's random draws at this level of their range.
    held: Level | None = None
    #: Added to the seed.
    reseed: int = 0


AS_CALLED = Conditions()


@dataclass(frozen=True)
class Trace:
    """The tensors of one pass by path, as the model left them."""

    returned: dict[str, Tensor]
    #: The outputs of the watched modules.
    inner: dict[str, Tensor]
    #: The paths at which the head's input stands in for logits.
    unbuilt: list[str]
    leaf: Tensor | None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.returned | self.inner


@dataclass(frozen=True)
class Pass:
    """The outputs of one pass, a port at a time."""

    #: [rows, tokens, width]
    values: list[Tensor]
    #: [rows, tokens]: where each port has an entry that an example owns.
    owned: list[Tensor]
    conditions: Conditions
    #: Only where the pass kept its graph.
    leaf: Tensor | None = None
    cotangents: Sequence[Tensor] = ()

    def detached(self) -> "Pass":
        return Pass([value.detach() for value in self.values], self.owned, self.conditions)

    def at(self, tokens: Tensor) -> "Pass":
        """These tokens, which index the flattened batch, as a row by themselves."""
        values, owned = ([each.flatten(0, 1)[tokens][None] for each in side] for side in (self.values, self.owned))
        return Pass(values, owned, self.conditions)

    def has_entries(self, layout: Layout) -> Tensor:
        """For each example, whether any output is its own. One of a single token has no next token to score."""
        return layout.per_example(torch.stack(self.owned).any(0).long()) > 0

    def is_finite(self) -> bool:
        return all(value.isfinite().all(-1).cpu()[at].all() for value, at in zip(self.values, self.owned, strict=True))


class Runner:
    """Use inside `call.borrowing`. `outputs.open_call` makes one, and finds its ports."""

    def __init__(self, call: Call, seed: int, *, skips_head: bool = False) -> None:
        self.call, self.seed, self.skips_head = call, seed, skips_head
        #: The outputs that are probed. The first is the one that the loss is computed from.
        self.ports: list[Port] = []
        #: Modules whose outputs are kept too.
        self.watched: list[nn.Module] = []
        #: The ports at which the head's input stands in for logits.
        self.unbuilt: list[str] = []
        self.noise = Noise()
        self.dtypes: set[torch.dtype] = set()
        self.passes: Counter[str] = Counter()
        self._scale = _HIGHEST_SCALE
        #: Whether the model checkpoints in the reentrant way, which takes only a plain `backward()`.
        self.reentrant = False

    def on(self, call: Call) -> "Runner":
        """A runner with the same ports, for another batch of the same model."""
        other = copy.copy(self)
        other.call = call
        vars(other).pop("swaps", None)
        return other

    @cached_property
    def swaps(self) -> Swaps:
        return Swaps(self.call, self.seed)

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest float type seen in the computation."""
        return max(self.dtypes or {torch.float32}, key=lambda dtype: torch.finfo(dtype).eps)

    @property
    def half(self) -> bool:
        return self.dtype in HALF

    @property
    def quiet(self) -> Conditions:
        """The conditions under which batches of different shapes can be compared."""
        return Conditions(held=MIDDLE) if self.noise.drawn else AS_CALLED

    def quietly(self, packed: Pass) -> Pass:
        """The call's outputs under `quiet`, given those under any conditions."""
        return packed if packed.conditions == self.quiet else self.forward(conditions=self.quiet)

    def epsilon(self, conditions: Conditions = AS_CALLED) -> float:
        if self.half and not conditions.wide:
            return torch.finfo(self.dtype).eps
        tf32 = self.call.tokens.is_cuda and torch.get_float32_matmul_precision() != "highest"
        return 2.0**-10 if tf32 else torch.finfo(torch.float32).eps

    def holding(self, conditions: Conditions) -> AbstractContextManager[Any]:
        """Hold the draws as `conditions` say. A backward pass needs this too, since checkpointing draws again."""
        return nullcontext() if conditions.held is None else HeldDraws(conditions.held, self.call.layout.owner.numel())

    def forward(
        self,
        batch: Batch | None = None,
        layout: Layout | None = None,
        *,
        conditions: Conditions = AS_CALLED,
        graph: bool = False,
        nudge: int = 0,
    ) -> Pass:
        """One pass, by default of the call's own batch.

        With `graph` it can be pulled. `nudge` numbers a draw that moves the embeddings by one rounding step.
        """
        trace = self.trace(batch, layout, conditions=conditions, graph=graph, nudge=nudge)
        return self.laid_out(trace, layout or self.call.layout, conditions, graph=graph)

    def trace(
        self,
        batch: Batch | None = None,
        layout: Layout | None = None,
        *,
        conditions: Conditions = AS_CALLED,
        graph: bool = False,
        nudge: int = 0,
        embeds: Tensor | None = None,
        watchers: Sequence[AbstractContextManager[Any]] = (),
    ) -> Trace:
        """`forward`, before its outputs are matched with examples. `embeds` goes to the embedding alone."""
        call, inner = self.call, dict[str, Tensor]()
        batch = fresh(call.batch if batch is None else batch)
        tap = EmbeddingTap(batch[call.key], layout or call.layout, graph, nudge, self.epsilon(conditions), embeds)

        def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
            if module is self.watched[0] or inner:  # What runs before the backbone is probed through it.
                inner.update(tensors_in(output, f"{name}()"))

        self.passes["forward"] += 1
        with ExitStack() as stack:
            stack.enter_context(preserved(call.model))
            stack.enter_context(random_state_kept(call.devices, seed=self.seed + conditions.reseed))
            stack.enter_context(torch.set_grad_enabled(graph or (call.model.training and call.state.grad)))
            if any(parameter.is_meta for parameter in call.model.parameters()):
                # The graph of an offloaded model keeps each weight that it used, and would gather them on the GPU.
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            if conditions.wide:
                stack.enter_context(InFloat32(call.tokens.device))
            for watcher in (self.holding(conditions), *watchers):
                stack.enter_context(watcher)
            if call.tokens.is_floating_point():
                batch[call.key] = tap.given(batch[call.key])
            elif call.embedding is not None:
                tap.attach(call.embedding)
            if self.skips_head and call.head is not None:
                skip_head(call.head, call.core)
            for module in self.watched:
                module.register_forward_hook(partial(keep, call.names[module]))
            returned = tensors_in(call.invoke(batch))
        unbuilt = [path for path, tensor in (returned | inner).items() if isinstance(tensor, Unbuilt)]
        return Trace(_as_tensors(returned), _as_tensors(inner), unbuilt, tap.leaf)

    def laid_out(self, trace: Trace, layout: Layout, conditions: Conditions, *, graph: bool) -> Pass:
        values = []
        for port in self.ports:
            value = port.lay_out(trace.tensors[port.path], layout)
            if value.numel() and value.detach().amin() < _FORBIDDEN:
                value = value.masked_fill(value < _FORBIDDEN, 0)
            values.append(value)
        found = Pass(values, [port.owned(layout) for port in self.ports], conditions)
        if not graph:
            return found.detached()
        generator = torch.Generator().manual_seed(self.seed)
        cotangents = [torch.randn(value.shape, generator=generator).clamp_(-4, 4).to(value) for value in values]
        return replace(found, leaf=trace.leaf, cotangents=cotangents)

    def pull(self, graph: Pass, tokens: Tensor, *, skip_zeros: bool = True, also: Sequence[Tensor] = ()) -> Tensor:
        """The size of the gradient at every token's embedding, when the outputs at `tokens` send a cotangent.

        The leaves in `also` get their gradients too.
        """
        alive = [pair for pair in zip(graph.values, graph.cotangents, strict=True) if pair[0].requires_grad]
        if graph.leaf is None or not alive:
            return torch.zeros(tokens.shape, dtype=torch.double)
        outputs, scaled = [value for value, _ in alive], torch.float16 in self.dtypes and not also
        while True:
            scale = self._scale if scaled else 1.0
            sent = [cotangent * (tokens[..., None] * scale).to(cotangent) for _, cotangent in alive]
            self.passes["backward"] += 1
            with (
                torch.autocast(graph.leaf.device.type, enabled=False),
                self.holding(graph.conditions),
                SkipZeros() if skip_zeros and worthwhile(graph.leaf) else nullcontext(),
            ):
                gradient = self._backward(outputs, sent, graph.leaf, also)
            size = _exact(gradient).abs().sum(-1).cpu().double() / scale
            if not scaled or size.isfinite().all() or scale < _LOWEST_SCALE:
                return size
            self._scale /= 8

    def _backward(self, outputs: list[Tensor], sent: list[Tensor], leaf: Tensor, also: Sequence[Tensor]) -> Tensor:
        leaf.grad = None
        try:
            # Naming the leaf keeps gradients off tensors that the model holds outside its modules.
            torch.autograd.backward(outputs, sent, retain_graph=True, inputs=None if self.reentrant else [leaf, *also])
        except RuntimeError as error:
            if self.reentrant or "checkpoint" not in str(error).lower():
                raise
            self.reentrant = True
            return self._backward(outputs, sent, leaf, also)
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad

    def change(self, new: Pass, old: Pass) -> Tensor:
        """How far each token's outputs moved, relative to their size. Exactly 0 where they are bit-identical.

        An entry that scores a later token counts at that token, since it is meant to move with it.
        """
        largest = torch.zeros(new.owned[0].shape, dtype=torch.double)
        for index, port in enumerate(self.ports):
            moved = _relative_change(new.values[index], old.values[index], new.owned[index] & old.owned[index])
            largest = torch.maximum(largest, moved.flatten().roll(port.ahead).view_as(moved))
        return largest


def _relative_change(new: Tensor, old: Tensor, owned: Tensor) -> Tensor:
    norms = []
    for after, before in zip(new.detach().split(_CHUNK, 1), old.detach().split(_CHUNK, 1), strict=True):
        after, before = _exact(after), _exact(before)
        norms.append(torch.stack([part.norm(dim=-1) for part in (after - before, after, before)]))
    moved, after, before = torch.cat(norms, 2).cpu().double().masked_fill(~owned, 0)
    # An entry of one number can be near 0 by chance, so none counts as smaller than is typical.
    typical = float(before[before > 0].median()) if (before > 0).any() else 1e-300
    return moved / torch.maximum(after, before).clamp(min=typical)


def _exact(tensor: Tensor) -> Tensor:
    """In float64, where squares of faint values do not round to 0. Apple's GPUs have none."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def _as_tensors(found: dict[str, Tensor]) -> dict[str, Tensor]:
    return {path: value.as_subclass(Tensor) if isinstance(value, Unbuilt) else value for path, value in found.items()}


def fresh(batch: Batch) -> Batch:
    """A copy that the forward may change."""

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone() if value.numel() <= LARGEST_COPIED else value.detach()
        return copy.deepcopy(value) if is_cache(value) else value

    return tree_map(copied, batch, is_leaf=is_cache)

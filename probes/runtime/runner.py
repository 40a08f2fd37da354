"""The passes over one call. Each starts from the same random state and buffers."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..layout.layout import Layout
from ..layout.modes import Batch
from ..layout.ports import Port
from ..layout.pytrees import is_cache, tensors_in
from .backward import Backward, Graph
from .call import Call
from .distributed.lockstep import current, largest_on_any_rank, together
from .distributed.sharding import before_backward, whole
from .embedding_tap import EmbeddingTap
from .forward_state import as_after_forward, attributes_of, changed_since
from .int8 import float_products
from .kernels import is_compiled_kernel, reference_kernels
from .media.aux_tap import AuxTap, at_tokens
from .passes import AS_CALLED, Conditions, Pass, Perturbation, RawPass, relative_change
from .precision import HALF, Widened, exact, float32_epsilon, without_tf32
from .rng import MIDDLE, FrozenRNG, Noise
from .skip_logits import Unbuilt, skip_head
from .skip_zeros import SkipZeros, worthwhile
from .state import LARGEST_COPIED, preserved, random_state_kept
from .swaps import Swaps

#: float16 rounds small gradients to 0, so a cotangent starts as high as it goes and backs off on overflow.
_HIGHEST_SCALE = 2.0**13
_LOWEST_SCALE = 2.0**-10
#: Some heads forbid tokens with the dtype's minimum, which would swamp every norm.
_FORBIDDEN = -1e30


class Runner:
    """Use inside `call.run_preserving_state`. `outputs.open_call` makes one, and finds its ports."""

    def __init__(self, call: Call, seed: int, *, skips_head: bool = False) -> None:
        self.call = call
        self.seed = seed
        self.skips_head = skips_head
        #: The outputs that are probed. The first is the one that the loss is computed from.
        self.ports: list[Port] = []
        #: Modules whose outputs are kept too.
        self.watched: list[nn.Module] = []
        #: The ports at which the head's input stands in for logits.
        self.unbuilt: list[str] = []
        #: Whether backward passes, and the tracing of modules, also take in images and the like.
        self.follows_aux_inputs = True
        self.noise = Noise()
        self.dtypes: set[torch.dtype] = set()
        self.passes: Counter[str] = Counter()
        self._scale = _HIGHEST_SCALE
        self.backward = Backward.of(call.model)
        #: The modules in which a finer pass met a kernel that it cannot widen.
        self.native: set[nn.Module] = set()
        #: What `baseline` last gave.
        self.kept_baseline: Pass | None = None

    def on(self, call: Call) -> "Runner":
        """Return a runner with the same ports, for another batch of the same model."""
        other = copy.copy(self)
        other.call = call
        other.kept_baseline = None
        vars(other).pop("swaps", None)
        return other

    @cached_property
    def swaps(self) -> Swaps:
        return Swaps(self.call, self.seed)

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest float type seen in the computation."""
        return coarsest_dtype(self.dtypes)

    @property
    def half(self) -> bool:
        return self.dtype in HALF

    @property
    def quiet(self) -> Conditions:
        """The conditions under which batches of different shapes can be compared."""
        return Conditions(rng_level=MIDDLE) if self.noise.drawn else AS_CALLED

    def quietly(self, packed: Pass) -> Pass:
        """Return the call's outputs under `quiet`, given those under any conditions."""
        return packed if packed.conditions == self.quiet else self.forward(conditions=self.quiet)

    def baseline(self, conditions: Conditions) -> Pass:
        """Return the call's outputs from a pass with no graph, whose kernels are those of a swap."""
        if self.kept_baseline is None or self.kept_baseline.conditions != conditions:
            self.kept_baseline = self.forward(conditions=conditions)
        return self.kept_baseline

    def epsilon(self, conditions: Conditions = AS_CALLED) -> float:
        if conditions.dtype:
            return torch.finfo(conditions.dtype).eps
        return rounding_step(self.dtype, self.call.tokens.device)

    @contextmanager
    def holding(self, conditions: Conditions) -> Iterator[None]:
        """Hold the draws as `conditions` say. A backward pass needs this too, since checkpointing draws again."""
        if conditions.rng_level is None:
            yield
            return
        with self.watchable(), FrozenRNG(conditions.rng_level, self.call.layout.size):
            yield

    def watchable(self) -> AbstractContextManager[Any]:
        """Put the reference kernel in place of a compiled one, which cannot run under a dispatch mode."""
        backend = self.call.backend
        device = self.call.tokens.device
        return reference_kernels(backend, device, force=True) if is_compiled_kernel(backend, device) else nullcontext()

    def _enter(self, stack: ExitStack, conditions: Conditions, *, backward: bool = False) -> None:
        call = self.call
        if conditions.reference:
            stack.enter_context(reference_kernels(call.backend, call.tokens.device, force=True))
            stack.enter_context(float_products(call.model))
        if conditions.dtype:
            shown_as = self.dtype if conditions.hides_dtype else None
            stack.enter_context(without_tf32())
            mode = Widened(call.model, call.tokens.device, conditions.dtype, shown_as)
            mode.native = self.native
            stack.enter_context(mode.inside_modules(call.model) if backward else mode)
            stack.enter_context(mode.keeping_in_float32(call.model, conditions.in_float32))
        stack.enter_context(self.holding(conditions))

    def forward(
        self,
        batch: Batch | None = None,
        layout: Layout | None = None,
        *,
        conditions: Conditions = AS_CALLED,
        graph: bool = False,
        perturbation: Perturbation | None = None,
    ) -> Pass:
        """Make one pass, by default of the call's own batch.

        With `graph`, gradients can be taken from it. `perturbation` moves the embeddings.
        """
        raw = self.raw_pass(batch, layout, conditions=conditions, graph=graph, perturbation=perturbation)
        again = partial(self.forward, batch, layout, conditions=conditions, graph=True, perturbation=perturbation)
        return self.laid_out(raw, layout or self.call.layout, conditions, again if graph else None)

    def raw_pass(
        self,
        batch: Batch | None = None,
        layout: Layout | None = None,
        *,
        conditions: Conditions = AS_CALLED,
        graph: bool = False,
        perturbation: Perturbation | None = None,
        embeds: Tensor | None = None,
        watchers: Sequence[AbstractContextManager[Any]] = (),
    ) -> RawPass:
        """Make a pass, and leave its outputs unmatched with examples. `embeds` goes to the embedding alone."""
        call = self.call
        inner = dict[str, Tensor]()
        batch = fresh(call.batch if batch is None else batch)
        draw, steps = perturbation or (0, 0)
        step = steps * self.epsilon(conditions)
        is_shared = call.embedding in call.source_embeddings
        tap = EmbeddingTap(batch[call.key], layout or call.layout, graph, draw, step, embeds, is_shared)
        aux_tap = AuxTap(call.layout.aux_inputs, graph and self.follows_aux_inputs, draw, step)

        def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
            if module is self.watched[0] or inner:  # What runs before the backbone is probed through it.
                inner.update(tensors_in(output, f"{name}()"))

        self.passes["forward"] += 1
        with ExitStack() as stack:
            grad = graph or (call.model.training and call.state.grad)
            enter_pass(stack, "a forward pass", call.model, call.devices, seed=self.seed + conditions.reseed, grad=grad)
            if any(parameter.is_meta for parameter in call.model.parameters()):
                # The graph of an offloaded model keeps each weight that it used, and would gather them on the GPU.
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            self._enter(stack, conditions)
            for watcher in watchers:
                stack.enter_context(watcher)
            if call.tokens.is_floating_point():
                batch[call.key] = tap.given(batch[call.key])
            elif call.embedding is not None:
                tap.attach(call.embedding)
            batch = aux_tap.given(batch, call.source_embeddings)
            if self.skips_head and call.head is not None:
                skip_head(call.head, call.core)
            for module in self.watched:
                module.register_forward_hook(partial(keep, call.names[module]))
            before = attributes_of(call.model) if graph else []
            returned = tensors_in(call.invoke(batch))
            left_in_model = changed_since(before, call.model) if graph else []
        unbuilt = [path for path, tensor in (returned | inner).items() if isinstance(tensor, Unbuilt)]
        return RawPass(_as_tensors(returned), _as_tensors(inner), unbuilt, tap.leaf, aux_tap.leaves, left_in_model)

    def laid_out(self, raw: RawPass, layout: Layout, conditions: Conditions, again: Callable[[], Pass] | None) -> Pass:
        """Match a pass's outputs with tokens. With `again`, which makes the pass anew, it keeps its graph."""
        values = []
        for port in self.ports:
            value = port.lay_out(raw.tensors[port.path], layout)
            if port.path not in raw.unbuilt and value.numel() and value.detach().amin() < _FORBIDDEN:
                value = value.masked_fill(value < _FORBIDDEN, 0)
            values.append(value)
        graph = None
        if again is not None:
            graph = Graph(values, raw.leaf, lambda: cast(Graph, again().graph), raw.aux_inputs, raw.left_in_model)
        return Pass(
            [value.detach() for value in values], [port.owned(layout) for port in self.ports], conditions, graph
        )

    def input_grad_norms(
        self, with_graph: Pass, tokens: Tensor, *, skip_zeros: bool = True, also: Sequence[Tensor] = ()
    ) -> Tensor:
        """Return the size of the gradient at every token's embedding, when the outputs at `tokens` send a cotangent.

        That of an image, or of an encoder's source, is added at the token where it enters the row.
        The leaves in `also` get their gradients too.
        """
        assert with_graph.graph is not None
        scaled = torch.float16 in self.dtypes and not also and not with_graph.conditions.dtype
        while True:
            scale = self._scale if scaled else 1.0
            with_graph.graph.renew()
            try:
                size = (
                    self._backward_once(with_graph.graph, with_graph.conditions, tokens * scale, skip_zeros, also)
                    / scale
                )
            except Exception as error:
                with_graph.graph.spend()
                if self.backward.learns_from(error):
                    continue
                raise
            if self.backward.reusable is False:
                with_graph.graph.spend()
            size = largest_on_any_rank(size)
            if not scaled or size.isfinite().all() or scale < _LOWEST_SCALE:
                return size
            self._scale /= 8

    def _backward_once(
        self, graph: Graph, conditions: Conditions, weights: Tensor, skip_zeros: bool, also: Sequence[Tensor]
    ) -> Tensor:
        leaf = graph.leaf
        outputs = [output for output in graph.outputs if output.requires_grad]
        if leaf is None or not outputs:
            return torch.zeros(weights.shape, dtype=torch.double)
        sent = [_cotangent(output, self.seed + index, weights) for index, output in enumerate(outputs)]
        self.passes["backward"] += 1
        leaves = [leaf, *(aux_leaf for _, aux_leaf in graph.aux_inputs)]
        for tensor in leaves:
            tensor.grad = None
        with ExitStack() as stack:
            stack.enter_context(together("a backward pass"))
            stack.enter_context(as_after_forward(self.call.model, graph.left_in_model))
            before_backward(self.call.model)
            stack.enter_context(torch.autocast(leaf.device.type, enabled=False))
            self._enter(stack, conditions, backward=True)  # Checkpointing makes the forward pass again.
            if skip_zeros and worthwhile(leaf) and current() is None:
                stack.enter_context(SkipZeros())
            else:
                stack.enter_context(self.call.skipping_blocked_cells())
            self.backward.run_and_watch(outputs, sent, [*leaves, *also])
        gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        return exact(gradient).abs().sum(-1).cpu().double() + at_tokens(graph.aux_inputs, weights.shape)

    def output_diff(self, new: Pass, old: Pass, *, by_row: bool = False) -> Tensor:
        """Return how far each token's outputs moved, relative to their size. Exactly 0 where they are bit-identical.

        An entry that scores a later token counts at that token, since it is meant to move with it.
        With `by_row`, each row is measured as if it were the only one.
        """
        largest = torch.zeros(new.owned[0].shape, dtype=torch.double)
        for index, port in enumerate(self.ports):
            owned = new.owned[index] & old.owned[index]
            moved = relative_change(new.values[index], old.values[index], owned, by_row=by_row)
            largest = torch.maximum(largest, moved.flatten().roll(port.ahead).view_as(moved))
        return largest_on_any_rank(largest)


def enter_pass(
    stack: ExitStack, name: str, model: nn.Module, devices: list[torch.device], *, seed: int, grad: bool
) -> None:
    """Begin a pass on every rank together, from a known random state. Closing `stack` puts the model back."""
    stack.enter_context(together(name))
    stack.enter_context(preserved(model))
    stack.enter_context(random_state_kept(devices, seed=seed))
    stack.enter_context(torch.set_grad_enabled(grad))


def coarsest_dtype(dtypes: Collection[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def rounding_step(dtype: torch.dtype, device: torch.device) -> float:
    """Return the share by which a value rounds in this type. It is never finer than float32's, or TF32's if on."""
    return torch.finfo(dtype).eps if dtype in HALF else float32_epsilon(device)


def _cotangent(output: Tensor, seed: int, weights: Tensor) -> Tensor:
    """Draw the cotangent, the same for every backward pass, on the output's device."""
    generator = torch.Generator(output.device).manual_seed(seed)
    drawn = torch.randn(output.shape, generator=generator, device=output.device).clamp_(-4, 4)
    return drawn.mul_(weights.to(drawn)[..., None]).to(output.dtype)


def _as_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        path: tensor.as_subclass(Tensor) if isinstance(tensor, Unbuilt) else whole(tensor)
        for path, tensor in tensors.items()
    }


def fresh(batch: Batch) -> Batch:
    """Return a copy that the forward may change."""

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone() if value.numel() <= LARGEST_COPIED else value.detach()
        return copy.deepcopy(value) if is_cache(value) else value

    return tree_map(copied, batch, is_leaf=is_cache)

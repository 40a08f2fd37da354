"""Running the user's step again and again, and leaving the model as it was found."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...errors import InputError, quote_without_data
from ...runtime import introspect
from ...runtime.distributed import sharding
from ...runtime.distributed.lockstep import gives_gradients, running_freely
from ...runtime.kernels import reference_kernels
from ...runtime.lm_head import likely_head
from ...runtime.precision import Widened, float32_epsilon, without_tf32
from ...runtime.rng import FrozenRNG, Noise, watching_generators
from ...runtime.state import accelerators, modes_kept, preserved, random_state_kept, replaced, with_own_leaves
from ...runtime.torch_kernels import stand_ins_used
from ..recording import running_here
from .peers import Peers
from .tap import StepTap, Visit
from .weights import WeightGradients, fingerprint

T = TypeVar("T")
UserStep = Callable[[list[Any]], Any]
#: How long a rank on which the step failed waits for the others, in seconds, beside the step's own time.
_PATIENCE = 60


@dataclass(frozen=True)
class Arithmetic:
    """What stands in for the step's own float type and random draws."""

    dtype: torch.dtype | None = None
    frozen_rng: bool = False


REAL = Arithmetic()


@dataclass(frozen=True, eq=False)
class Observation:
    """One run of the step: this rank's visits, and what all ranks have agreed on."""

    visits: list[Visit]
    #: Why the step raised, on any rank.
    failure: str | None
    #: A sample of each weight's gradient, summed over the ranks. None where they cannot be taken.
    weight_grads: np.ndarray | None
    #: Whether a finer run met a kernel that keeps its own float type.
    met_native_code: bool
    #: In a pipeline, the ids of each rank's trained visits.
    ids_by_rank: list[list[np.ndarray]]


class Stepper:
    """Every rank must make the same calls. `run` is called inside `guarded`."""

    def __init__(self, model: nn.Module, embedding: nn.Module | None, seed: int) -> None:
        self.model = model
        self.embedding = embedding
        self.head = likely_head(model)
        self.seed = seed
        self.peers = Peers()
        self.device = introspect.input_device(model)
        self.runs = 0
        #: What the runs so far have shown, on any rank.
        self.half: torch.dtype | None = None
        self.autocast: torch.dtype | None = None
        self.draws = False
        self.is_pipeline = False
        #: Whether this rank's gradient at the last hidden state comes from the loss, and not from a later stage.
        self.holds_the_loss = True
        self.last_stage: nn.Module | None = None
        #: The kernels of torch's for which a reference stood in.
        self.kernels: set[str] = set()
        self._rescales_weights = any(getattr(module, "max_norm", None) for module in model.modules())
        self._devices = accelerators(model)
        self._longest = 0.0

    def guarded(self, work: Callable[[], T]) -> T:
        """Do `work`, and leave the weights, their gradients and the random state as they were."""
        model = self.model
        trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(modes_kept())
            stack.enter_context(random_state_kept(self._devices))
            stack.enter_context(running_freely(model))
            stack.enter_context(running_here([model]))
            stack.enter_context(register_optimizer_step_pre_hook(_refuse_optimizer))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*global hooks on modules")
            if not sharding.is_sharded(model):  # The step may hold on to the real parameters.
                stack.enter_context(_gradients_set_aside(model.parameters()))
            return with_own_leaves(model, work, trainable=trainable)

    def run(
        self,
        step: UserStep,
        examples: list[Any],
        arithmetic: Arithmetic = REAL,
        *,
        nudged: bool = False,
        stops_top: bool = False,
        keeps_vectors: bool = False,
        watcher: AbstractContextManager[Any] | None = None,
    ) -> Observation:
        """Run the step once, from the same random state as every other time."""
        start = time.perf_counter()
        noise = Noise()
        error = None
        gradients = WeightGradients(self.model, self.device)
        weights = None if self.runs else fingerprint(self.model, self.device)
        with ExitStack() as stack:
            tap = StepTap(
                self.model,
                self.embedding,
                self.head,
                on_stranger=lambda module: stack.enter_context(self._stranger_kept(module)),
                last_stage=self.last_stage,
                nudge=self.epsilon(arithmetic) if nudged else 0.0,
                stops_top=stops_top and self.holds_the_loss,
                keeps_vectors=keeps_vectors,
            )
            stack.enter_context(preserved(self.model))
            stack.enter_context(gradients.sampling())
            stack.enter_context(_unsynchronised(self.model))
            kernels = stack.enter_context(stand_ins_used())
            stack.enter_context(random_state_kept(self._devices, seed=self.seed))
            with tap.listening(), watching_generators(noise, self._devices), self._computing(arithmetic) as widened:
                try:
                    with watcher or nullcontext():
                        _backward_if_needed(step(examples), tap)
                except _OptimizerStepped:
                    raise InputError("step must not step an optimizer. Let it end with the backward pass.") from None
                except Exception as raised:  # The user's step may raise anything.
                    error = raised
            self._longest = max(self._longest, time.perf_counter() - start)
            self.peers.meet_after(error, _PATIENCE + 3 * self._longest)
            tap.finish()
            sharding.rest(self.model)
        weight_grads: np.ndarray | None = self.peers.summed(gradients.table())
        if self.peers.any(not gives_gradients()):
            weight_grads = None
        if weights is not None and not self._rescales_weights:
            self._require_same_weights(weights)
        self.kernels |= kernels
        self.autocast = self.autocast or tap.autocast
        self.runs += 1

        failure = None if error is None else quote_without_data(error)
        if failure and self.peers.size > 1:
            failure = f"{failure} (on rank {self.peers.rank})"
        is_native = widened is not None and bool(widened.native)
        own = (failure, tap.half, noise.drawn or noise.beyond_reach, is_native, bool(tap.visits))
        failures, halves, draws, natives, have_visits = zip(*self.peers.gather(own), strict=True)
        self.half = self.half or next(filter(None, halves), None)
        self.draws |= any(draws)
        if self.runs == 1 and any(have_visits) and not all(have_visits):
            self.is_pipeline = True
            self.last_stage = None if tap.visits else tap.last_module
        ids_by_rank = []
        if self.is_pipeline:
            trained = [visit.ids.numpy() for visit in tap.visits if visit.ids is not None and visit.trained]
            ids_by_rank = self.peers.gather(trained)
        return Observation(tap.visits, next(filter(None, failures), None), weight_grads, any(natives), ids_by_rank)

    def epsilon(self, arithmetic: Arithmetic) -> float:
        """Return one rounding step of the coarsest type that is computed in."""
        dtype = arithmetic.dtype or self.half
        return float32_epsilon(self.device) if dtype is None else torch.finfo(dtype).eps

    def finer(self, arithmetic: Arithmetic) -> Arithmetic | None:
        """Return the next finer arithmetic. A pipeline has none, since its stages agree on a type beforehand."""
        if self.is_pipeline or arithmetic.dtype == torch.float64:
            return None
        is_coarse = self.epsilon(arithmetic) > torch.finfo(torch.float32).eps
        return replace(arithmetic, dtype=torch.float32 if is_coarse else torch.float64)

    @contextmanager
    def _computing(self, arithmetic: Arithmetic) -> Iterator[Widened | None]:
        with ExitStack() as stack:
            widened = None
            if arithmetic.frozen_rng:
                stack.enter_context(FrozenRNG())
            if arithmetic.dtype is not None:
                backend = introspect.backend(introspect.find_core(self.model))
                stack.enter_context(reference_kernels(backend, self.device, force=True))
                stack.enter_context(without_tf32())
                widened = Widened(self.model, self.device, arithmetic.dtype, None)
                stack.enter_context(widened.inside_modules(self.model))
                stack.enter_context(widened)
            yield widened

    @contextmanager
    def _stranger_kept(self, module: nn.Module) -> Iterator[None]:
        """Leave a module from outside the model as it was found, too."""
        own = set(self.model.parameters())
        with ExitStack() as stack:
            stack.enter_context(_gradients_set_aside(set(module.parameters()) - own))
            stack.enter_context(_unsynchronised(module))
            if not sharding.is_sharded(module) and own.isdisjoint(module.parameters()):
                stack.enter_context(preserved(module))
            yield

    def _require_same_weights(self, before: Tensor) -> None:
        if self.peers.any(not torch.equal(before, fingerprint(self.model, self.device))):
            raise InputError("step has changed the model's weights. Load them again, and let it end with backward().")


class _OptimizerStepped(BaseException):
    """This is not an Exception, so that no handler in the step swallows it."""


def _refuse_optimizer(*_: object) -> None:
    raise _OptimizerStepped


def _backward_if_needed(returned: Any, tap: StepTap) -> None:
    """Send back the loss that the step returned, unless it has called `backward` itself."""
    loss = returned.get("loss") if isinstance(returned, Mapping) else returned
    if isinstance(loss, tuple) and loss:
        loss = loss[0]
    if isinstance(loss, Tensor) and loss.requires_grad and not tap.saw_backward:
        loss.backward()


@contextmanager
def _gradients_set_aside(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    saved = [(parameter, parameter.grad) for parameter in parameters]
    try:
        for parameter, _ in saved:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in saved:
            parameter.grad = gradient


def _unsynchronised(model: nn.Module) -> ExitStack:
    """Keep DDP from expecting gradients. Its own parameters get none."""
    stack = ExitStack()
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            off = ("require_backward_grad_sync", "require_forward_param_sync", "static_graph", "find_unused_parameters")
            stack.enter_context(replaced(module, **dict.fromkeys(off, False)))
    return stack

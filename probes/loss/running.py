"""Running a loss on any batches, and leaving its models as they were."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import out_of_memory
from ..runtime import kernels
from ..runtime.backward import Backward
from ..runtime.distributed.lockstep import together
from ..runtime.distributed.sharding import before_backward, whole
from ..runtime.index_checks import checked_launches
from ..runtime.param_grads import sampled_gradients
from ..runtime.precision import HALF, TF32_EPSILON, float32_epsilon
from ..runtime.rng import BY_FEATURE, MIDDLE, DrawLevel, FrozenRNG
from ..runtime.state import accelerators, preserved, random_state_kept, with_own_leaves
from .objective import Objective, Part, StepFunction
from .tap import Follower, Setting, Tap
from .token_grads import ExampleGrads, Key, LossRun

#: Keeps float16 gradients from rounding to 0, as a loss scaler would.
_FLOAT16_SCALE = 2.0**8


class _AnotherWay(Exception):
    """The model refused the backward pass as it was asked for, so the run starts again."""


class LossRunner:
    def __init__(self, objective: Objective, seed: int, *, past_detach: bool = False) -> None:
        self.objective = objective
        self.seed = seed
        self.follower = Follower(objective.calls, objective.examples)
        self.models = nn.ModuleList(dict.fromkeys(call.model for call in objective.calls))
        self._held: DrawLevel = MIDDLE
        self._way = Backward.of(self.models)
        self._real = Setting(below=True, frozen_too=True, past_detach=past_detach)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest float type of the weights and of autocast."""
        dtypes = {p.dtype for p in self.models.parameters() if p.is_floating_point() and p.element_size() > 1}
        dtypes |= {call.state.autocast or torch.float32 for call in self.objective.calls}
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    @property
    def is_half(self) -> bool:
        return self.dtype in HALF

    @property
    def epsilon(self) -> float:
        step = float32_epsilon(self.objective.calls[0].tokens.device)
        return max(torch.finfo(self.dtype).eps, step if step == TF32_EPSILON else 0.0)

    @property
    def least_floor(self) -> float:
        """A head's gradient is a sum over the vocabulary, whose rounding depends on the shape of the batch and
        not on a nudge. On SmolLM2, 12 tokens packed and padded differed by 5e-5, where nudging moved 1e-6.
        """
        terms = getattr(self.objective.calls[0].embedding, "num_embeddings", 1)
        return max(self.epsilon, torch.finfo(torch.float32).eps * terms**0.5)

    @cached_property
    def packed(self) -> LossRun:
        """The step as it is."""
        batches = self.objective.batches
        try:
            run = self._run(batches, self._real, self.objective.step)
        except Exception as error:
            if out_of_memory(error):
                raise
            self._real = replace(self._real, frozen_too=False)  # `.numpy()`, for one, refuses a tensor with a graph.
            run = self._run(batches, self._real, self.objective.step)
        if not run.is_finite or not run.roles_with_grad:
            self._held = BY_FEATURE  # At its middle, noise may leave nothing, as `rand() > 0.5` does.
            run = self._run(batches, self._real, self.objective.step)
        return run

    def pinned(
        self,
        batches: list[Any],
        *,
        step: StepFunction | None = None,
        perturbation: bool = False,
        lessons: dict[Key, ExampleGrads] | None = None,
    ) -> LossRun:
        """A run on the hidden states of the packed one, or on those of `lessons`."""
        setting = replace(self._real, pinned=lessons or self.packed.grads, below=self.packed.goes_below)
        return self._run(
            batches, replace(setting, perturbation=self.epsilon * perturbation), step or self.objective.step
        )

    def deep(self, batches: list[Any], *, step: StepFunction | None = None, perturbation: bool = False) -> LossRun:
        """A run with nothing pinned or cut, for the loss and the parameters' gradients."""
        return self._run(
            batches, Setting(deep=True, perturbation=self.epsilon * perturbation), step or self.objective.step
        )

    def _run(self, batches: list[Any], setting: Setting, step: StepFunction) -> LossRun:
        first = self.objective.calls[0]
        scale = _FLOAT16_SCALE if self.dtype == torch.float16 else 1.0
        compiled = any(kernels.is_compiled_kernel(call.backend, call.tokens.device) for call in self.objective.calls)
        trainable = {f"0.{name}" for name in first.trainable} if setting.deep and self.objective.trains else set()
        run = LossRun()

        def run_part(part: Part, parameters: list[Any]) -> None:
            with ExitStack() as stack:
                stack.enter_context(together("a run of the loss"))
                stack.enter_context(preserved(self.models))
                stack.enter_context(torch.enable_grad())
                # A run that is nudged also draws afresh, so that noise which cannot be held counts as rounding.
                seed = self.seed + bool(setting.perturbation)
                stack.enter_context(random_state_kept(accelerators(self.models), seed=seed))
                stack.enter_context(nullcontext() if compiled else FrozenRNG(self._held))
                stack.enter_context(checked_launches())
                tap = Tap(self.follower, setting)
                loss = part(partial(self._backward, tap, parameters, scale))
            run.loss += float(whole(loss).detach().sum())
            run.forwards += tap.forwards(scale)

        def work() -> None:
            parameters = {name[2:]: value for name, value in self.models.named_parameters() if name in trainable}
            with sampled_gradients(parameters) as samples:
                for part in step(batches):
                    run_part(part, list(parameters.values()))
            run.parameters = {name: sample / scale for name, sample in samples.items()}

        try:
            with_own_leaves(self.models, work, trainable=trainable)
        except _AnotherWay:
            return self._run(batches, setting, step)
        return run

    def _backward(self, tap: Tap, parameters: list[Any], scale: float, loss: Tensor) -> None:
        leaves = [*tap.leaves, *parameters]
        if not loss.requires_grad or not leaves:
            return
        try:
            with torch.autocast(loss.device.type, enabled=False):
                before_backward(self.models)
                self._way.run([loss.sum() * scale], None, leaves)
        except RuntimeError as error:
            if self._way.learns_from(error):
                raise _AnotherWay from error
            raise

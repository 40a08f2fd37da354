"""Running the user's step again on any batches, and telling which differences between two runs are rounding.

`runtime.runner.Runner` calls one model and reads its outputs. Here the user's code makes the calls and the loss, so
only the context of a pass, the rounding step and the perturbation are the same, and those come from `runtime`.

The floor is the change when the hidden states move by one rounding step, and no less than float32's rounding of a sum
over the vocabulary. In half precision only a change of half a token's gradient counts, or a last token that is trained
at all.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import out_of_memory
from ..runtime.backward import Backward
from ..runtime.distributed.sharding import before_backward, whole
from ..runtime.index_checks import checked_launches
from ..runtime.kernels import is_compiled_kernel
from ..runtime.param_grads import sampled_gradients
from ..runtime.precision import HALF
from ..runtime.rng import BY_FEATURE, MIDDLE, DrawLevel, FrozenRNG
from ..runtime.rounding import CLEAN, COARSEST, DIFFERENT
from ..runtime.runner import coarsest_dtype, enter_pass, rounding_step
from ..runtime.state import accelerators, with_own_leaves
from .compare import GradComparison, compare
from .objective import BatchLoss, Objective, StepFunction
from .tap import ExampleLocator, LossTap, TapOptions
from .token_grads import ExampleGrads, ExampleKey, LossRun, TokenMasks

#: Keeps float16 gradients from rounding to 0, as a loss scaler would.
_FLOAT16_LOSS_SCALE = 2.0**8


class _RetryBackward(Exception):
    """The model refused the backward pass as it was asked for, and there is another way to try."""


class LossRunner:
    """Runs an objective, and leaves its models as they were."""

    def __init__(self, objective: Objective, seed: int, *, past_detach: bool = False) -> None:
        self.objective = objective
        self.seed = seed
        self._locator = ExampleLocator(objective.calls, objective.examples)
        self._models = nn.ModuleList(dict.fromkeys(call.model for call in objective.calls))
        self._backward = Backward.of(self._models)
        self._rng_level: DrawLevel = MIDDLE
        self._tap_options = TapOptions(collects_bypass=True, past_no_grad=True, past_detach=past_detach)

        dtypes = {p.dtype for p in self._models.parameters() if p.is_floating_point() and p.element_size() > 1}
        dtypes |= {call.state.autocast or torch.float32 for call in objective.calls}
        self._dtype = coarsest_dtype(dtypes)
        self._loss_scale = _FLOAT16_LOSS_SCALE if self._dtype == torch.float16 else 1.0
        self._rounding_step = rounding_step(self._dtype, objective.calls[0].tokens.device)
        vocabulary_size = getattr(objective.calls[0].embedding, "num_embeddings", 1)
        #: A head's gradient is a sum over the vocabulary, whose rounding depends on the shape of the batch and not on
        #: a perturbation. On SmolLM2, 12 tokens packed and padded differed by 5e-5, where perturbing moved 1e-6.
        self.least_floor = max(self._rounding_step, torch.finfo(torch.float32).eps * vocabulary_size**0.5)
        #: The least change in a token's gradient that `wrong_tokens` would have seen.
        self.resolution = min(DIFFERENT * self.least_floor, COARSEST)

    @cached_property
    def packed(self) -> LossRun:
        """The step as it is, with its graph cut at each last hidden state."""
        batches = self.objective.batches
        step = self.objective.step
        try:
            run = self._run(step, batches, self._tap_options)
        except Exception as error:  # The loss may refuse a frozen model's tensor that has a graph, as `.numpy()` does.
            if out_of_memory(error):
                raise
            self._tap_options = replace(self._tap_options, past_no_grad=False)
            run = self._run(step, batches, self._tap_options)
        if not run.is_finite or not run.roles_with_grad:
            self._rng_level = BY_FEATURE  # At its middle, noise may leave nothing, as `rand() > 0.5` does.
            run = self._run(step, batches, self._tap_options)
        return run

    def run_pinned(
        self,
        batches: list[Any],
        *,
        step: StepFunction | None = None,
        perturb: bool = False,
        pinned: Mapping[ExampleKey, ExampleGrads] | None = None,
    ) -> LossRun:
        """Run the loss on the hidden states of the packed run, or on those in `pinned`."""
        options = replace(
            self._tap_options,
            pinned=pinned or self.packed.grads,
            collects_bypass=self.packed.has_bypass_term,
            perturb_by=self._rounding_step if perturb else 0.0,
        )
        return self._run(step or self.objective.step, batches, options)

    def run_uncut(self, batches: list[Any], *, step: StepFunction | None = None, perturb: bool = False) -> LossRun:
        """Run the loss with nothing pinned or cut, for its value and the parameters' gradients."""
        # Where a model shows no hidden state, the examples' weights are read at its embeddings.
        at_embeddings = all(forward.hidden is None for forward in self.packed.forwards)
        perturb_by = self._rounding_step if perturb else 0.0
        options = TapOptions(uncut=True, collects_bypass=at_embeddings, perturb_by=perturb_by)
        return self._run(step or self.objective.step, batches, options)

    def wrong_tokens(self, comparison: GradComparison, *, bypass: bool = False) -> TokenMasks:
        """Return the tokens whose gradients differ by more than rounding. `bypass` is as it was for `compare`."""
        if comparison.largest_residual <= CLEAN * self.least_floor:
            return {}
        floor = compare(self.packed, self._perturbed, bypass=bypass).largest_residual
        floor = max(floor, self.least_floor)
        # Half-precision floors are so high that `DIFFERENT` of them would hide another target.
        limit = max(min(DIFFERENT * floor, COARSEST), 2 * floor)
        if not bypass:
            self.resolution = limit
        return comparison.tokens_over(limit)

    def exceeds_rounding(self, share: float) -> bool:
        """Return whether two examples' weights that are this share apart differ by more than rounding."""
        if share <= CLEAN * self.least_floor:
            return False
        ratios = compare(self.packed, self._perturbed).ratios.values()
        floor = max([*(abs(ratio - 1) for ratio in ratios), self.least_floor])
        floors_allowed = CLEAN if self._dtype in HALF else DIFFERENT
        return share > floors_allowed * floor

    @cached_property
    def _perturbed(self) -> LossRun:
        """The packed run, moved by one rounding step. It is made only for a difference of more than a few."""
        return self.run_pinned(self.objective.batches, perturb=True)

    def _run(self, step: StepFunction, batches: list[Any], options: TapOptions) -> LossRun:
        trainable = set()
        if options.uncut and self.objective.trains:
            trainable = {f"0.{name}" for name in self.objective.calls[0].trainable}  # The first of `_models`.
        run = LossRun()

        def run_step() -> None:
            named = self._models.named_parameters()
            parameters = {name.removeprefix("0."): parameter for name, parameter in named if name in trainable}
            with sampled_gradients(parameters) as samples:
                for batch_loss in step(batches):
                    self._add_batch(run, batch_loss, options, list(parameters.values()))
            run.param_grads = {name: sample / self._loss_scale for name, sample in samples.items()}

        try:
            with_own_leaves(self._models, run_step, trainable=trainable)
        except _RetryBackward:
            return self._run(step, batches, options)
        return run

    def _add_batch(self, run: LossRun, batch_loss: BatchLoss, options: TapOptions, parameters: list[Tensor]) -> None:
        """Compute one batch's loss and its gradients, and add them to `run`."""
        calls = self.objective.calls
        # A perturbed run also draws afresh, so that noise which cannot be frozen counts as rounding.
        seed = self.seed + 1 if options.perturb_by else self.seed
        with ExitStack() as stack:
            enter_pass(stack, "a run of the loss", self._models, accelerators(self._models), seed=seed, grad=True)
            # A compiled kernel cannot run under a dispatch mode, and its own backward pass is part of what is judged.
            if not any(is_compiled_kernel(call.backend, call.tokens.device) for call in calls):
                stack.enter_context(FrozenRNG(self._rng_level))
            stack.enter_context(checked_launches())
            stack.enter_context(calls[0].skipping_blocked_cells())
            tap = LossTap(calls, self._locator, options)
            loss = batch_loss(partial(self._run_backward, tap, parameters))
        run.loss += float(whole(loss).detach().sum())
        run.forwards += tap.records(self._loss_scale)

    def _run_backward(self, tap: LossTap, parameters: list[Tensor], loss: Tensor) -> None:
        leaves = [*tap.leaves, *parameters]
        if not loss.requires_grad or not leaves:
            return
        try:
            with torch.autocast(loss.device.type, enabled=False):
                before_backward(self._models)
                self._backward.run([loss.sum() * self._loss_scale], None, leaves)
        except RuntimeError as error:
            if self._backward.learns_from(error):
                raise _RetryBackward from error
            raise

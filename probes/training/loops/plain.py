"""Guarding a plain PyTorch loop: its steps are told by its optimizers, and its batches by its model calls.

The model is the outermost module with an embedding that is called on tokens after the optimizer is made. The first step
runs uncompiled.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...errors import InputError
from ...results import Report
from ...runtime import introspect
from ...runtime.distributed.sharding import local
from ..epoch.marks import marks_in
from .call_tap import MOST_CALLS, FirstStepTap, LaterCallsTap, TappedCall
from .guard import GuardSettings, LoopGuard
from .session import SESSION
from .step import LoopRun
from .tapped_step import PlainModel, TappedStep

#: An optimizer that steps this often with no model call between is trained by calls that no hook sees.
_BLIND_STEPS = 3
_A_PLAIN_LOOP = LoopRun("a plain loop", {})
_EVALUATION = "Only the calls that train are judged. Put an evaluation batch under probes.capture."


class PlainLoop:
    """Follows a loop from now on. `before_update` must be called between its backward passes and each update.

    Args:
        model: None to find it by its embedding, when it is called.
        run: all that is known of the run but its models.
        is_ignored: says whether the module that is about to run is no model's call.
        settings: those of `GuardSettings`.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        run: LoopRun = _A_PLAIN_LOOP,
        is_ignored: Callable[[nn.Module], bool] = lambda module: False,
        **settings: Any,
    ) -> None:
        self._run = run
        self._is_ignored = is_ignored
        self._settings = settings
        self._first: FirstStepTap | None = FirstStepTap(model, is_ignored)
        self._later: LaterCallsTap | None = None
        self.guard: LoopGuard | None = None
        self._plain = PlainModel(None, None, None, None)
        self._steps_without_calls: Counter[int] = Counter()
        self._gaps_of_later_steps: dict[str, str] = {}
        self._hooks = ExitStack()

    @property
    def report(self) -> Report | None:
        """The verdict so far, with all that has been watched. None before the first step."""
        return None if self.guard is None else self.guard.report

    def hook_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self.optimizer_hook()))

    def optimizer_hook(self) -> Callable[..., Any]:
        """Return a pre-hook for an optimizer's step. Where that is given a closure, the backward pass is in there."""
        before_update = torch.compiler.disable(self.before_update)

        def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            closure = kwargs.get("closure") or next(iter(args[1:]), None)
            if not callable(closure):
                before_update(optimizer)
                return None

            def guarded_closure() -> Any:
                loss = closure()
                before_update(optimizer)
                return loss

            if "closure" in kwargs:
                return args, kwargs | {"closure": guarded_closure}
            return (args[0], guarded_closure, *args[2:]), kwargs

        return before_step

    def before_update(self, optimizer: Optimizer, number: int | None = None) -> None:
        """Hand the guard the calls since the last update. A second optimizer of the same step finds none."""
        with self._closed_on_error():
            if self._first is not None:
                if self._first.has_calls or has_gradients(optimizer):
                    self._begin(self._first, number)
            elif self._later is not None and self.guard is not None:
                self._watch(self.guard, self._later, optimizer, number)

    def close(self) -> None:
        """Take every hook off, and write the last record."""
        self._take_hooks_off()
        self._hooks.close()
        if self.guard is not None:
            self.guard.close()

    def _take_hooks_off(self) -> None:
        for tap in (self._first, self._later):
            if tap is not None:
                tap.close()
        self._first = None
        self._later = None

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._take_hooks_off()
            raise

    def _begin(self, tap: FirstStepTap, number: int | None) -> None:
        self._take_hooks_off()
        calls = tap.step_calls()
        models = {"model": calls[0].model} if calls else {}
        for call in calls:
            if call.model not in models.values():
                models[f"{call.name} {len(models) + 1}"] = call.model
        guard = SESSION.start(replace(self._run, models=models), **self._settings)
        settings = guard.settings
        model = models.get("model")
        causal = settings.causal
        if causal is None and model is not None:
            causal = introspect.declared_causal(introspect.find_core(model))
        self._plain = PlainModel(model, settings.source, settings.tokenizer, causal)
        self.guard = guard
        trained = [call for call in calls if call.has_gradients]
        self._later = LaterCallsTap(trained, lambda module: guard.is_probing or self._is_ignored(module))
        has_loss_outside = any(call.recorded is not None and not call.recorded.own_loss_is_trained for call in trained)
        guard.before_update(TappedStep(self._plain, calls, tap), number)
        if has_loss_outside:
            note = "It is computed outside the model, and only the first step's backward pass was read."
            self._gaps_of_later_steps["the loss after the first step"] = note
        if len(trained) < len(calls):
            self._gaps_of_later_steps["the calls without gradient after the first step"] = "No hook follows them."
        if tap.has_calls_without_gradients and len(trained) == len(calls):
            guard.note_gap("evaluation", _EVALUATION)

    def _watch(self, guard: LoopGuard, tap: LaterCallsTap, optimizer: Optimizer, number: int | None) -> None:
        start = time.perf_counter()
        calls = tap.take_calls()
        if not calls:
            self._steps_without_calls[id(optimizer)] += 1
            if self._steps_without_calls[id(optimizer)] == _BLIND_STEPS:
                note = "No hook runs in compiled code. Use torch.compile(model), and call what that returns."
                guard.note_gap("the steps whose model calls were not seen", note)
            return
        self._steps_without_calls.clear()
        for part, note in self._gaps_of_later_steps.items():
            guard.note_gap(part, note)
        if tap.saw_other_calls:
            guard.note_gap("evaluation", _EVALUATION)
        if tap.dropped:
            guard.note_gap("some model calls", f"Only the first {MOST_CALLS} of a step are audited.")
        step = TappedStep(self._plain, calls)
        if _is_unmarked(calls[0], step):
            note = (
                "The model's call has no position_ids, offsets or mask that show them. Spot checks probe some batches."
            )
            guard.note_gap("the boundaries in the batches that were not probed", note)
        guard.charge(time.perf_counter() - start)
        guard.before_update(step, number)


def _is_unmarked(call: TappedCall, step: TappedStep) -> bool:
    spans = step.batches[0].spans
    return spans is not None and spans.is_packed and not any(True for _ in marks_in(call.on_host, spans))


def has_gradients(optimizer: Optimizer) -> bool:
    """Return whether a step would train. Checkpointing code steps on zeros, to have the optimizer's state made."""
    gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    return any(gradient is not None and (gradient.is_sparse or local(gradient).any()) for gradient in gradients)


def watch_loop(model: nn.Module, optimizers: Iterable[Any], **settings: Any) -> PlainLoop:
    """Guard the loop that trains this model with these optimizers."""
    optimizers = [getattr(optimizer, "optimizer", optimizer) for optimizer in optimizers]  # Accelerate wraps them.
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise InputError("Pass the model and then each torch.optim.Optimizer that trains it.")
    GuardSettings(**settings)  # Bad input is refused now, and not at the first step.
    SESSION.claim()
    loop = PlainLoop(model, **settings)
    loop.hook_optimizers(optimizers)
    return loop

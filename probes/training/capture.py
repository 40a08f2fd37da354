"""Capturing a real forward call, with the state that it ran in."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..diagnosis.examine import examine
from ..diagnosis.options import Options
from ..errors import InputError
from ..evidence.labels import audit_token_count
from ..evidence.record import weighed
from ..evidence.replay import Start, check_replay, sample
from ..evidence.tensors import LOSS
from ..measures import not_covered
from ..models import anatomy
from ..models.call import Call, State, new_call
from ..models.kernels import reference_kernels
from ..models.loading import input_device
from ..packing.layout import Lengths
from ..results import Result, warn_of_gaps


class Captured(BaseException):
    """Ends a step at the model's door. Not an Exception, so that no handler on the way swallows it."""


@dataclass
class _Seen:
    module: nn.Module
    state: State
    start: Start
    #: A sample of what it returned, once it has.
    output: dict[str, Tensor] | None = None


class Capture:
    """The first call that reached the model with gradients on, or failing that the first of all."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        self.model = model
        self.batch: dict[str, Any] = {}
        self.result: Result | None = None
        self._seen: _Seen | None = None
        self._calls = 0

    @contextmanager
    def listening(self, *, stop: Callable[[], bool] = lambda: False) -> Iterator[None]:
        inner = anatomy.unwrap(self.model)
        core = anatomy.find_core(inner)
        # For each module that is running, the call that it began, if that is being kept.
        running: list[_Seen | None] = []

        def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._calls += not running
            wanted = self._seen is None or (torch.is_grad_enabled() and not self._seen.start.grad)
            running.append(self._keep(anatomy.unwrap(module), args, kwargs) if wanted else None)
            if stop():
                raise Captured

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if running and (seen := running.pop()) and output is not None:
                seen.output = sample(output)

        with ExitStack() as stack:
            stack.enter_context(reference_kernels(anatomy.backend(core), input_device(self.model)))
            # A loop with a fused loss may call the backbone and never the model.
            for module in {self.model, inner, *([] if core is None else [core, core.base_model])}:
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
            if any(map(anatomy.is_compiled, self.model.modules())):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    def _keep(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Seen:
        batch = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        self.batch = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), batch)
        self._seen = _Seen(module, State.of(self.model), Start.of(anatomy.unwrap(self.model)))
        return self._seen

    def as_call(self, lengths: Lengths, **options: Any) -> Call:
        if self._seen is None:
            raise InputError("The model was not called. Call model(...), not model.forward(...), in the block.")
        called = self._seen.module
        if called is not anatomy.unwrap(self.model):
            options.setdefault("call", lambda _, batch: called(**batch))
        return new_call(self.model, self.batch, lengths, state=self._seen.state, **options)

    def check(
        self,
        lengths: Lengths,
        *,
        quick: bool = False,
        strict: bool = False,
        diagnose: bool = True,
        explain: bool = False,
        seed: int = 0,
        name: str = "captured",
        **options: Any,
    ) -> Result:
        """Probe the captured call. Takes the options of `probes.check`."""
        asked = Options(quick=quick, strict=strict, diagnose=diagnose, explain=explain, seed=seed)
        call, seen = self.as_call(lengths, **options), self._seen
        assert seen is not None
        gaps = []
        with call.state.applied():
            if seen.start.grad and call.model.training:
                gaps.append(LOSS)
        if self._calls > 1:
            note = f"The block called the model {self._calls} times, and one call was probed."
            gaps.append(not_covered("the model's other calls", note))
        known = [weighed("step", audit_token_count(call, whole_step=False), coverage=gaps)]
        if seen.output is not None and options.get("call") is None:
            known.append(check_replay(call, seen.start, seen.output))
        self.result = examine(call, name, asked, known=known)
        warn_of_gaps([self.result])
        return self.result


@contextmanager
def capture(model: nn.Module, lengths: Lengths | None = None, **options: Any) -> Iterator[Capture]:
    """Capture the forward call made in the block, which runs as usual, and probe it afterwards.

        with probes.capture(model, lengths) as seen:
            loss = training_step(batch)
        print(seen.result)

    Without `lengths`, call `seen.check(lengths)` later.
    """
    seen = Capture(model)
    with seen.listening():
        yield seen
    if lengths is not None:
        seen.check(lengths, **options)

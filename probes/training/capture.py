"""Capturing a real forward call, with the mode and autocast that it ran under."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..diagnosis.check import examine
from ..errors import InputError
from ..models import anatomy
from ..models.kernels import reference_kernels
from ..models.loading import input_device
from ..models.state import preserved
from ..models.subject import Subject, is_compiled
from ..packing.layout import Lengths
from ..results import Result


class Captured(BaseException):
    """Ends a step at the model's door. Not an Exception, so that no handler on the way swallows it."""


class Capture:
    """The first call that reached the model with gradients on, or failing that the first of all."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.batch: dict[str, Any] = {}
        self.result: Result | None = None
        self._called: nn.Module | None = None
        self._trained = False
        self._modes: dict[nn.Module, bool] = {}
        self._autocast: dict[str, Any] = {}

    @contextmanager
    def listening(self, *, stop: Callable[[], bool] = lambda: False) -> Iterator[None]:
        inner = anatomy.unwrap(self.model)
        core = anatomy.find_core(inner)

        def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if self._called is None or (torch.is_grad_enabled() and not self._trained):
                self._trained = torch.is_grad_enabled()
                self._called = anatomy.unwrap(module)
                names = inspect.signature(self._called.forward).parameters
                batch = dict(zip(names, args, strict=False)) | kwargs
                self.batch = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), batch)
                self._modes = {each: each.training for each in self.model.modules()}
                kind = input_device(self.model).type
                enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
                self._autocast = {"device_type": kind, "enabled": enabled, "dtype": dtype}
            if stop():
                raise Captured

        with ExitStack() as stack:
            stack.enter_context(reference_kernels(anatomy.backend(core), input_device(self.model)))
            # A loop with a fused loss may call the backbone and never the model.
            for module in {self.model, inner, *([] if core is None else [core, core.base_model])}:
                stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True, prepend=True))
            if any(is_compiled(module) for module in self.model.modules()):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Put the model in the mode, and under the autocast, of the captured call."""
        if self._called is None:
            raise InputError("The model was not called. Call model(...), not model.forward(...), in the block.")
        with preserved(self.model), torch.autocast(**self._autocast):
            for module, training in self._modes.items():
                module.training = training
            yield

    def subject(self, lengths: Lengths, **options: Any) -> Subject:
        called = self._called
        if called is not None and called is not anatomy.unwrap(self.model):
            options.setdefault("call", lambda _, batch: called(**batch))
        return Subject(self.model, self.batch, lengths, **options)

    def check(
        self,
        lengths: Lengths,
        *,
        quick: bool = False,
        diagnose: bool = True,
        explain: bool = False,
        **options: Any,
    ) -> Result:
        """Probe the captured call. Takes the options of `probes.check`."""
        name = options.pop("name", "captured")
        with self.replaying():
            subject = self.subject(lengths, **options)
            self.result = examine(subject, name, quick=quick, diagnose=diagnose, explain=explain, whole_step=False)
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

"""Seeing a running Trainer's real batches and model calls, without changing them or waiting for the device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ...runtime import introspect
from ...runtime.forward_args import is_forward_of_tokens, named_arguments, spread
from ...runtime.state import replaced
from ..batches import SampledBatch
from .collator_tap import Inbox
from .rollout_loop import trains_on_rollouts
from .rollout_packing import RolloutInbox
from .sampling import inner_loader
from .steps import has_sharding_dataloader

#: The batches that a dataloader may hold beyond an update's and its workers'.
_SPARE = 8


class RunTaps:
    """Taps on a trainer that has built its dataloader and is about to train. `close` takes them off.

    `on_call` gets the arguments of each call that trains the model, and the number of the batch in its update.
    """

    def __init__(self, trainer: Any, on_call: Callable[[Mapping[str, Any], int], None]) -> None:
        self._trainer = trainer
        self._on_call = on_call
        self._fetched: list[Any] = []
        self._twins = _HostTwins()
        self._batch_number = 0
        # A hook would make a compiled model compile again, and DataParallel's replicas would each run it.
        is_compiled = any(map(introspect.is_compiled, trainer.model_wrapped.modules()))
        self.sees_calls = not is_compiled and trainer.args.n_gpu <= 1
        loader = inner_loader(trainer.callback_handler.train_dataloader)
        ahead = 0 if loader is None else loader.num_workers * ((loader.prefetch_factor or 0) + 1)
        self._inbox: Inbox | RolloutInbox = Inbox(size=trainer.args.gradient_accumulation_steps + ahead + _SPARE)
        if trains_on_rollouts(trainer):
            self._inbox = RolloutInbox()
        self._on_loader = ExitStack()
        if loader is not None:
            self._on_loader.enter_context(replaced(loader, collate_fn=self._inbox.tap(loader.collate_fn)))
        self._on_trainer = ExitStack()
        self._is_closed = False
        self._tap_trainer()

    def _tap_trainer(self) -> None:
        trainer = self._trainer
        methods: dict[str, Any] = {"get_batch_samples": partial(self._fetch, trainer.get_batch_samples)}
        if self.sees_calls:
            methods["training_step"] = partial(self._train, trainer.training_step)
        self._on_trainer.enter_context(replaced(trainer, **methods))

    def _fetch(self, get_batch_samples: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._twins = _HostTwins()
        with nullcontext() if self._trainer.args.device == torch.device("cpu") else self._twins:
            samples = get_batch_samples(*args, **kwargs)
        self._fetched = [] if has_sharding_dataloader(self._trainer) else list(samples[0])
        self._batch_number = 0
        return samples

    def _train(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        model = introspect.unwrap(self._trainer.model)
        with model.register_forward_pre_hook(self._note_call, with_kwargs=True, prepend=True):
            loss = training_step(*args, **kwargs)
        self._batch_number += 1
        return loss

    def _note_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            arguments = spread(named_arguments(module, args, kwargs))
            if is_forward_of_tokens(arguments):
                self._on_call(arguments, self._batch_number)

    def take_batches(self) -> list[tuple[Any, SampledBatch]]:
        """Return the batches of the update that is about to begin, each with its twin on the host."""
        batches = [(inputs, self._inbox.claim(self._twins.of(inputs))) for inputs in self._fetched]
        self._fetched = []
        self._twins = _HostTwins()
        return batches

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Give the trainer its own methods back for the block, so that our probes can run them."""
        self._on_trainer.close()
        try:
            yield
        finally:
            if not self._is_closed:
                self._tap_trainer()

    def close(self) -> None:
        self._is_closed = True
        self._on_trainer.close()
        self._on_loader.close()


class _HostTwins(TorchFunctionMode):
    """Remembers the host tensor that each device tensor was copied from, also through slices."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name not in ("to", "__getitem__", "contiguous") or not isinstance(result, Tensor) or result is args[0]:
            return result
        twin = args[0] if args[0].is_cpu else self._twin(args[0])
        if twin is None or result.is_cpu:
            return result
        if name != "__getitem__":
            self._twins[id(result)] = (result, twin.to(result.dtype))
        elif isinstance(args[1], slice):
            self._twins[id(result)] = (result, twin[args[1]])
        return result

    def _twin(self, tensor: Tensor) -> Tensor | None:
        return self._twins.get(id(tensor), (None, None))[1]

    def of(self, inputs: Any) -> Any:
        """Return the batch on the host. A tensor that has no twin there, as when another rank sent it, is copied."""

        def on_host(tensor: Tensor) -> Tensor:
            twin = self._twin(tensor)
            return tensor.cpu() if twin is None else twin

        if not isinstance(inputs, Mapping):
            return inputs
        twins = {}
        for name, value in inputs.items():
            twins[name] = on_host(value) if isinstance(value, Tensor) else tree_map_only(Tensor, on_host, value)
        return twins if isinstance(inputs, dict) else type(inputs)(twins)  # type: ignore[call-arg]

"""A twin that scores only a few hundred classes, for batches whose logits would fill a CPU's memory.

The logits of 32,768 tokens over a vocabulary of 128,000 take 16 GiB, however small the model is. Here the twin still
embeds every id, and the batch stays as it is. The loss is the user's own: where it looks a target up among the
classes, the target wraps round. A loss that compares its targets with the number of classes would drop most of them,
and their faults too, so it needs the whole head.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ...measures import Coverage, stand_in
from ...runtime import introspect
from ...runtime.distributed.sharding import is_sharded
from ...runtime.state import replaced

#: A prime, so that no other axis is likely to have this size.
CLASSES = 509
_MOST_LOGITS = 1 << 26
#: For operations that take an axis and then indices along it, and for those that take targets: where the scores are.
_ALONG_AN_AXIS = {"gather", "scatter", "scatter_", "scatter_add", "scatter_add_"}
_SCORES_AT = {"nll_loss_forward": 0, "nll_loss2d_forward": 0, "nll_loss_backward": 1, "nll_loss2d_backward": 1}
_SUBSCRIPTS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_BOUNDS = {"lt", "le", "gt", "ge", "clamp", "clamp_", "clamp_max", "clamp_max_"}


class NarrowHeads:
    """The heads of twins that have one vocabulary of `size` ids."""

    def __init__(self, cores: list[Any], size: int) -> None:
        self._cores = cores
        self.size = size
        self._targets = _WrappedTargets()

    @classmethod
    def if_worthwhile(cls, models: Iterable[nn.Module], tokens: int) -> "NarrowHeads | None":
        """Return None unless all these models are twins, with too many logits for so many tokens."""
        cores: list[Any] = list(dict.fromkeys(introspect.find_core(model) for model in models))
        sizes = {_vocabulary_of_twin(core) for core in cores}
        size = sizes.pop() if len(sizes) == 1 else 0
        if size <= CLASSES or tokens * size <= _MOST_LOGITS or torch.accelerator.is_available():
            return None
        return cls(cores, size)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in dict.fromkeys(module for core in self._cores for module in core.modules()):
                _narrow(module, self.size, stack)
            for core in self._cores:
                stack.enter_context(replaced(core, forward=self._targets.in_labels_of(core.forward)))
            stack.enter_context(self._targets)
            yield

    @property
    def kept_all_targets(self) -> bool:
        """Whether targets were wrapped, and none was found or dropped in some other way."""
        return self._targets.were_seen and not self._targets.were_compared

    def coverage(self) -> list[Coverage]:
        used = f"{CLASSES} logits per token in place of {self.size:,}, and each target modulo {CLASSES}, to save memory"
        return [stand_in("the twin's head", used)]


def _vocabulary_of_twin(core: Any) -> int:
    """Return the width of a twin's head, or 0 for any other model. PEFT may have wrapped the head."""
    head = introspect.part(core, "get_output_embeddings") if hasattr(core, "probes_stand_ins") else None
    if head is None or is_sharded(core):
        return 0
    layers = [module for module in head.modules() if isinstance(module, nn.Linear) and module.weight.is_cpu]
    return max((layer.out_features for layer in layers), default=0)


def _narrow(module: nn.Module, size: int, stack: ExitStack) -> None:
    if isinstance(module, nn.Linear) and module.out_features == size:
        parameters = {name: _first_classes(parameter) for name, parameter in module._parameters.items()}
        stack.enter_context(replaced(module, _parameters=parameters, out_features=CLASSES))
    for holder in (module, vars(module).get("config")):
        if holder is not None and vars(holder).get("vocab_size") == size:
            stack.enter_context(replaced(holder, vocab_size=CLASSES, probes_embedded_ids=size))


def _first_classes(parameter: nn.Parameter | None) -> nn.Parameter | None:
    return None if parameter is None else nn.Parameter(parameter.detach()[:CLASSES], parameter.requires_grad)


class _WrappedTargets(TorchDispatchMode):
    """Takes each index into an axis of `CLASSES` entries modulo that size. Negative ones, such as -100, stay."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        #: Whether any target has been past the classes. If none has, the loss finds its targets in some other way.
        self.were_seen = False
        #: Whether any that is past the classes has been compared with them, or with their number.
        self.were_compared = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def in_labels_of(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Return the forward with its labels wrapped. A fused loss compares them with ranges, and looks none up."""

        @wraps(forward)
        def with_wrapped_labels(*args: Any, **kwargs: Any) -> Any:
            for name in ("labels", "shift_labels"):
                if isinstance(kwargs.get(name), Tensor) and not kwargs[name].is_floating_point():
                    kwargs[name] = self._wrapped(kwargs[name])
            return forward(*args, **kwargs)

        return with_wrapped_labels

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0]
        given = list(args)
        if name in _ALONG_AN_AXIS and args[0].ndim and args[0].shape[args[1]] == CLASSES:
            given[2] = self._wrapped(args[2])
        elif name in _SCORES_AT:
            scores = args[_SCORES_AT[name]]
            ignored = args[_SCORES_AT[name] + 4]
            if scores.shape[min(1, scores.ndim - 1)] == CLASSES:
                targets = args[_SCORES_AT[name] + 1]
                given[_SCORES_AT[name] + 1] = self._wrapped_targets(targets, ignored)
        elif name in _SUBSCRIPTS and len(args[1]) == args[0].ndim and args[0].shape[-1] == CLASSES:
            *others, last = args[1]
            given[1] = [*others, self._wrapped(last) if last is not None and last.dtype == torch.long else last]
        elif _compares_with_classes(name, args):
            self.were_compared |= any(map(_is_past_the_classes, args))
        return func(*given, **(kwargs or {}))

    def _wrapped(self, indices: Tensor) -> Tensor:
        wrapped = torch.where(indices < 0, indices, indices % CLASSES)
        self.were_seen |= not torch.equal(wrapped, indices)
        return wrapped

    def _wrapped_targets(self, targets: Tensor, ignored: int) -> Tensor:
        """Wrap the targets. Those that the loss ignores stay, and no other may land on them."""
        wrapped = self._wrapped(targets)
        wrapped = torch.where(wrapped == ignored, (ignored + 1) % CLASSES, wrapped)
        return torch.where(targets == ignored, targets, wrapped)


def _compares_with_classes(name: str, args: tuple[Any, ...]) -> bool:
    """Return whether the operation is like `targets < classes`, or like `targets[:, None] == arange(classes)`."""
    if name in _BOUNDS:
        return any(isinstance(bound, int) and bound in (CLASSES - 1, CLASSES) for bound in args[1:])
    return name in ("eq", "ne") and {getattr(side, "shape", ())[-1:] for side in args} == {(1,), (CLASSES,)}


def _is_past_the_classes(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and bool((value >= CLASSES).any())

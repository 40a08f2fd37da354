"""Learning from a plain forward pass where each module's tensors have their rows and tokens."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..layout.modes import Batch
from ..runtime.call import Call
from ..runtime.distributed.lockstep import together
from ..runtime.index_checks import checked_launches
from ..runtime.kernels import is_compiled_kernel
from ..runtime.state import not_ours, preserved
from .arguments import BoundForward
from .axes import Axes, guess_axes

#: Rows and tokens that no axis of a model is likely to equal. At run time a row may be as long as the model is wide.
ODD_SHAPE = (5, 23)


@dataclass
class ModuleShapes:
    """Where one module's tensors have their rows and tokens."""

    #: By path among its arguments ("in/...") or outputs ("out/..."), and number of axes.
    axes: dict[tuple[str, int], Axes] = field(default_factory=dict)
    #: Totals over its tokens that it leaves in attributes, as some routers leave their loss.
    stored: dict[str, Axes] = field(default_factory=dict)
    #: Whether it, or a part of it, picks the best of a row's tokens.
    selects: bool = False

    @property
    def returns_totals(self) -> bool:
        return any(axes.is_total for axes in self.axes.values())


class _TopKCounter(TorchFunctionMode):
    """Counts each top-k over a row's tokens. An experts' router works on a flat list of them."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("topk", "sort", "argsort") and args and args[0].ndim > 2:
            self.count += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def _modules_that_select(call: Call) -> Iterator[set[nn.Module]]:
    """Yield a set that gains each module in which a top-k over tokens runs."""
    counter = _TopKCounter()
    count_at_entry = dict[nn.Module, int]()
    selecting = set[nn.Module]()

    def on_entry(module: nn.Module, *_: object) -> None:
        count_at_entry[module] = counter.count

    def on_exit(module: nn.Module, *_: object) -> None:
        if counter.count > count_at_entry[module]:
            selecting.add(module)

    counting = nullcontext() if is_compiled_kernel(call.backend, call.tokens.device) else counter
    with preserved(call.model), counting:
        for module in call.model.modules():
            module.register_forward_pre_hook(on_entry)
            module.register_forward_hook(on_exit)
        yield selecting


def trace_shapes(call: Call) -> dict[nn.Module, ModuleShapes]:
    """Run the model, and return the shapes of each module that was called.

    Call inside `call.run_preserving_state`, with an unpacked batch of `ODD_SHAPE`.
    """
    shapes = dict[nn.Module, ModuleShapes]()
    totals = dict[tuple[nn.Module, str], Tensor]()
    with _modules_that_select(call) as selecting:
        tensors_by_module = _trace_tensors(call, call.batch)
    for module, tensors in tensors_by_module.items():
        shapes[module] = ModuleShapes(selects=module in selecting)
        for path, tensor in tensors.items():
            axes = guess_axes([tensor.shape], [call.layout.shape])
            could_be_a_total = not path.startswith("in") and tensor.is_floating_point() and tensor.ndim < 2
            if axes.kind == "none" and could_be_a_total:
                totals[module, path] = tensor
            elif not path.startswith("stored/"):
                shapes[module].axes[path, tensor.ndim] = axes
    if not totals:
        return shapes
    # With every row given twice, a sum doubles and a mean stays.
    doubled_batch = tree_map_only(Tensor, lambda rows: rows.repeat(2, 1), call.batch)
    doubled = _trace_tensors(call, doubled_batch)
    for (module, path), once in totals.items():
        twice = doubled.get(module, {}).get(path, once)
        axes = Axes("sum" if twice.norm() > 1.5 * once.norm() else "mean")
        if path.startswith("stored/"):
            shapes[module].stored[path.removeprefix("stored/")] = axes
        else:
            shapes[module].axes[path, once.ndim] = axes
    return shapes


def _trace_tensors(call: Call, batch: Batch) -> dict[nn.Module, dict[str, Tensor]]:
    """Run `batch`, and return the tensors of each module's first call by their paths."""
    traced = dict[nn.Module, dict[str, Tensor]]()
    attributes_before = {module: dict(vars(module)) for module in call.model.modules()}

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        weights = not_ours(vars(module))  # FSDP1 puts views of them there, and frees their memory after the call.
        stored = {}
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value is not attributes_before[module].get(name) and name not in weights:
                stored[name] = value
        tensors = [*_by_path((args, kwargs), "in"), *_by_path(output, "out"), *_by_path(stored, "stored")]
        traced.setdefault(module, {path: _shape_only_if_large(tensor) for path, tensor in tensors})

    with preserved(call.model), together("a plain call"), checked_launches():
        for module in attributes_before:
            module.register_forward_hook(record, with_kwargs=True)
        args, kwargs = BoundForward(call.model.forward, (), {}).arguments(batch)
        call.model(*args, **kwargs)
    return traced


def _shape_only_if_large(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim < 2 else torch.empty(tensor.shape, device="meta")


def _by_path(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value.detach()
    for key, item in items_of(value).items():
        yield from _by_path(item, f"{path}/{key}")


def items_of(value: Any) -> dict[Any, Any]:
    """Return the items of a container that a repair can take apart and build again. Anything else has none."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dict(vars(value))
    return {}

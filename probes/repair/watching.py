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
from .arguments import Signature
from .axes import Axes, guess

#: Rows and tokens that no axis of a model is likely to equal. At run time a row may be as long as the model is wide.
ODD_SHAPE = (5, 23)


@dataclass
class Seen:
    """One module's tensors."""

    #: By path among its arguments ("in/...") or outputs ("out/..."), and number of axes.
    axes: dict[tuple[str, int], Axes] = field(default_factory=dict)
    #: Totals over its tokens that it leaves in attributes, as some routers leave their loss.
    stored: dict[str, Axes] = field(default_factory=dict)
    #: Whether it, or a part of it, picks the best of a row's tokens.
    selects: bool = False

    @property
    def returns_totals(self) -> bool:
        return any(axes.is_total for axes in self.axes.values())


class _Selections(TorchFunctionMode):
    """Counts each top-k over a row's tokens. An experts' router works on a flat list of them."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("topk", "sort", "argsort") and args and args[0].ndim > 2:
            self.count += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def _noting_selections(call: Call) -> Iterator[set[nn.Module]]:
    selections = _Selections()
    before = dict[nn.Module, int]()
    found = set[nn.Module]()

    def note(module: nn.Module, *_: Any) -> None:
        if selections.count > before[module]:
            found.add(module)

    with preserved(call.model), nullcontext() if is_compiled_kernel(call.backend, call.tokens.device) else selections:
        for module in call.model.modules():
            module.register_forward_pre_hook(lambda called, _: before.update({called: selections.count}))
            module.register_forward_hook(note)
        yield found


def watch(call: Call) -> dict[nn.Module, Seen]:
    """Call inside `call.run_preserving_state`, with an unpacked batch of `ODD_SHAPE`."""
    seen = dict[nn.Module, Seen]()
    totals = dict[tuple[nn.Module, str], Tensor]()
    with _noting_selections(call) as selecting:
        first = _tensors(call, call.batch)
    for module, tensors in first.items():
        seen[module] = Seen(selects=module in selecting)
        for path, tensor in tensors.items():
            axes = guess([tensor.shape], [call.layout.shape])
            if axes.kind == "none" and not path.startswith("in") and tensor.is_floating_point() and tensor.ndim < 2:
                totals[module, path] = tensor
            elif not path.startswith("stored/"):
                seen[module].axes[path, tensor.ndim] = axes
    # With every row given twice, a sum doubles and a mean stays.
    twice = _tensors(call, tree_map_only(Tensor, lambda rows: rows.repeat(2, 1), call.batch)) if totals else {}
    for (module, path), once in totals.items():
        axes = Axes("sum" if twice.get(module, {}).get(path, once).norm() > 1.5 * once.norm() else "mean")
        if path.startswith("stored/"):
            seen[module].stored[path.removeprefix("stored/")] = axes
        else:
            seen[module].axes[path, once.ndim] = axes
    return seen


def _tensors(call: Call, batch: Batch) -> dict[nn.Module, dict[str, Tensor]]:
    """Those of each module's first call. Large ones keep only their shape."""
    found = dict[nn.Module, dict[str, Tensor]]()
    before = {each: dict(vars(each)) for each in call.model.modules()}

    def note(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        new = {key: value for key, value in vars(module).items() if value is not before[module].get(key)}
        weights = not_ours(vars(module))  # FSDP1 puts views of them there, and frees their memory after the call.
        stored = {key: value for key, value in new.items() if isinstance(value, Tensor) and key not in weights}
        tensors = [*_by_path((args, kwargs), "in"), *_by_path(output, "out"), *_by_path(stored, "stored")]
        found.setdefault(
            module, {path: t if t.ndim < 2 else torch.empty(t.shape, device="meta") for path, t in tensors}
        )

    with preserved(call.model), together("a plain call"), checked_launches():
        for module in before:
            module.register_forward_hook(note, with_kwargs=True)
        args, kwargs = Signature(call.model.forward, (), {}).arguments(batch)
        call.model(*args, **kwargs)
    return found


def _by_path(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value.detach()
    for key, item in items_of(value).items():
        yield from _by_path(item, f"{path}/{key}")


def items_of(value: Any) -> dict[Any, Any]:
    """Of the containers that a repair can take apart and build again."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return dict(vars(value)) if dataclasses.is_dataclass(value) and not isinstance(value, type) else {}

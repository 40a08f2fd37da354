"""Running a model in a finer float type, without a second copy of its weights."""

import inspect
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from .distributed.sharding import is_moving_shards

HALF = (torch.float16, torch.bfloat16)
TF32_EPSILON = 2.0**-10
_READS = {"__get__", "__set__", "size", "dim", "numel", "stride", "requires_grad_", "element_size", "register_hook"}
_READS |= {"data_ptr", "untyped_storage", "backward"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}


def float32_epsilon(device: torch.device) -> float:
    """Return one rounding step of a float32 matrix product, which a GPU may be told to compute in TF32."""
    if device.type != "cuda":
        return torch.finfo(torch.float32).eps
    matmul = torch.backends.cuda.matmul
    # Once the newer setting has been written, reading the older one raises.
    allowed = matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32
    return TF32_EPSILON if allowed else torch.finfo(torch.float32).eps


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 matrix products in full, and put torch's older and newer settings for that back afterwards.

    cuDNN's setting is left alone, since its default cannot be set again once it has been changed.
    """
    with ExitStack() as stack:
        has_newer = hasattr(torch.backends, "fp32_precision")
        libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn] if has_newer else []
        backends = [library.matmul for library in libraries]
        for backend in backends:
            stack.callback(_put_back, backend, backend.fp32_precision)
        with suppress(RuntimeError):  # Reading the older setting raises where only the newer one was written.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield


def _put_back(backend: Any, precision: str) -> None:
    """Restore a backend's precision. One that took it from torch's general setting goes on following that."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def exact(tensor: Tensor) -> Tensor:
    """Convert to float64, where squares of small values do not round to 0. Apple's GPUs have none."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def is_packed_weight(parameter: Tensor) -> bool:
    """Return whether it holds four-bit weights. Those may be stored in a float type, whose values then mean nothing."""
    return hasattr(parameter, "quant_state")


class AttentionDtypes(TorchFunctionMode):
    """Adds the type that each attention kernel works in to `dtypes`.

    A float32 model may cast to half precision for its kernel and back, so that no module's output shows it.
    """

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self.dtypes = dtypes

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        query = args[0] if args else None
        if ("attention" in name or "attn" in name) and isinstance(query, Tensor) and query.dtype in HALF:
            self.dtypes.add(query.dtype)
        return func(*args, **(kwargs or {}))


class Widened(TorchFunctionMode):
    """Widens the arguments of each operation to `dtype` as it is called.

    With `shown_as`, code that asks a tensor for its dtype gets that answer, and so passes its own assertions.
    """

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype, shown_as: torch.dtype | None):
        super().__init__()
        self.device_type = device.type
        self.dtype = dtype
        self.shown_as = shown_as
        self._packed = {weight.untyped_storage().data_ptr() for weight in filter(is_packed_weight, model.parameters())}
        #: The modules that hand tensors to code outside torch's operations, where nothing is widened.
        self.native: set[nn.Module] = set()

    @property
    def _coarser(self) -> tuple[torch.dtype, ...]:
        return HALF if self.dtype == torch.float32 else (*HALF, torch.float32)

    def inside_modules(self, model: nn.Module) -> ExitStack:
        """Be on whenever a module runs. Checkpointing runs some again in the backward pass, where a mode is off."""
        running: list[nn.Module] = []

        def enter(module: nn.Module, args: Any) -> None:
            if not running:
                self.__enter__()
            running.append(module)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            running.pop()
            if not running:
                self.__exit__(None, None, None)

        hooks = ExitStack()
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        return hooks

    def keeping_in_float32(self, model: nn.Module, classes: Collection[type]) -> ExitStack:
        """Widen the own code of modules of these classes only to float32. Their children are widened in full."""
        widest = self.dtype
        callers: list[torch.dtype] = []

        def switch(dtype: torch.dtype, values: Any) -> Any:
            before = self.dtype
            self.dtype = dtype

            def cast(tensor: Tensor) -> Tensor:
                return tensor.to(dtype) if tensor.dtype == before else tensor

            with torch._C.DisableTorchFunction():
                return tree_map_only(Tensor, cast, values)

        def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
            callers.append(self.dtype)
            return switch(torch.float32 if type(module) in classes else widest, (args, kwargs))

        def leave(module: nn.Module, args: Any, output: Any) -> Any:
            return switch(callers.pop(), output)

        hooks = ExitStack()
        refusing = [module for module in model.modules() if type(module) in classes]
        for module in {part for parent in refusing for part in parent.modules()}:
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        return hooks

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if is_moving_shards():
            return func(*args, **kwargs)
        if name in ("data_ptr", "numpy") or _is_custom_operator(func):
            self._note_native(name)
        if name in _READS or (name == "view" and isinstance(args[-1], torch.dtype) and self._is_packed(args[0])):
            result = func(*args, **kwargs)
            return self.shown_as if self.shown_as and result is self.dtype else result
        if _CASTS.get(name) in self._coarser:
            return args[0].to(self.dtype)
        writes_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        kept = 1 if writes_in_place else 0  # A widened copy of the target would take the write in its place.
        if self.dtype == torch.float64 and name in ("_grouped_mm", "grouped_mm"):
            func = _grouped_product
        with torch.autocast(self.device_type, enabled=False):
            return func(*args[:kept], *tree_map(self._widen, args[kept:]), **tree_map(self._widen, kwargs))

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self.dtype) if value.dtype in self._coarser and not self._is_packed(value) else value
        if isinstance(value, torch.dtype):
            return self.dtype if value in self._coarser else value
        return value

    def _is_packed(self, tensor: Tensor) -> bool:
        return bool(self._packed) and tensor.untyped_storage().data_ptr() in self._packed

    def _note_native(self, name: str) -> None:
        """Record the module whose code is handing a tensor to a native kernel."""
        if self.shown_as and name == "data_ptr":
            raise TypeError("A native kernel would read this memory as another float type.")
        frame = inspect.currentframe()
        while frame is not None and not isinstance(frame.f_locals.get("self"), nn.Module):
            frame = frame.f_back
        if frame is not None:
            self.native.add(frame.f_locals["self"])


def raising_module(error: BaseException) -> nn.Module | None:
    """Return the innermost module that was running when the error was raised."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((owner for owner in reversed(owners) if isinstance(owner, nn.Module)), None)


def _grouped_product(rows: Tensor, weights: Tensor, offs: Tensor, **unset: None) -> Tensor:
    """Multiply each expert's rows by its weight. torch's own kernel takes no float64."""
    if any(value is not None for value in unset.values()):
        raise NotImplementedError(f"grouped_mm with {', '.join(unset)}")
    *groups, rest = rows.tensor_split(offs.tolist())
    products = [group @ weight for group, weight in zip(groups, weights, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), weights.shape[-1])])


def _is_custom_operator(func: Any) -> bool:
    return str(getattr(func, "__module__", "")).startswith("torch._ops.") and not func.__module__.endswith(".aten")

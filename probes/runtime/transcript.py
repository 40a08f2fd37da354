"""A digest of all that one forward pass does with its tokens and weights.

Two batches with one digest put the same operations to them, in the same order and with the same constants. So they
compute the same function of the tokens, and of any others in their place. Whatever could hide a difference from this
record leaves no digest at all.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

#: What Python may learn of a tensor without learning anything of its values.
_FACTS = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "layout", "__len__", "__hash__"}
#: These hand on whole numbers as they are. Any other way to get some is a decision, on which Python may branch.
_MOVES = {"view", "reshape", "to", "contiguous", "clone", "detach"}
_PLAIN = (int, float, str, torch.dtype, torch.device, torch.memory_format, type(None), type(...))
_SDPA = ("query", "key", "value", "attn_mask")
#: A cell this far under the best of its row has a weight of exactly 0, whatever the scores.
_BLOCKED = -1e30
_is_ours = ContextVar("is_ours", default=False)


@contextmanager
def off_the_record() -> Iterator[None]:
    """For the probes' own bookkeeping inside a pass."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


class Transcript(TorchFunctionMode):
    """Enter it through `Runner.trace`, as the last watcher. `key` is the argument that holds the tokens."""

    def __init__(self, model: nn.Module, key: str) -> None:
        super().__init__()
        self._model = model
        self._key = key
        self._hash = hashlib.sha256()
        #: The tokens, the weights, and all that was made from them.
        self._names = WeakIdKeyDictionary()
        self._count = 0
        #: By id, each other tensor that went in, and its content then.
        self._constants: dict[int, tuple[Tensor, str]] = {}
        self._masks = WeakIdKeyDictionary()
        self._saw_tokens = False
        self._has_gap = False
        self._has_graph = False

    def digest(self) -> str | None:
        if not self._saw_tokens or self._has_gap:
            return None
        # The backward pass reads a constant as it is by then.
        is_unchanged = all(_content(tensor) == content for tensor, content in self._constants.values())
        return self._hash.hexdigest() if is_unchanged else None

    def __enter__(self) -> "Transcript":
        def name_tokens(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            tokens = kwargs.get(self._key)
            if isinstance(tokens, Tensor):
                self._names[tokens] = "tokens"
                self._saw_tokens = True

        for name, parameter in self._model.named_parameters():
            self._names[parameter] = name
        for name, module in self._model.named_modules():
            module.register_forward_pre_hook(partial(self._note_module, name))
        self._has_graph = torch.is_grad_enabled()
        self._model.register_forward_pre_hook(name_tokens, with_kwargs=True, prepend=True)
        return super().__enter__()

    def _note_module(self, name: str, *_: Any) -> None:
        self._hash.update(name.encode())

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._has_gap and not _is_ours.get():
            try:
                with torch._C.DisableTorchFunction():  # No other watcher is to see this.
                    self._has_gap = not self._record(func, args, kwargs, result)
            except Exception:
                self._has_gap = True
        return result

    def _record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
        """False if the call does something that the digest cannot hold."""
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _FACTS or (name.startswith("is_") and name != "is_nonzero"):
            return True
        given = [leaf for leaf in _leaves([args, list(kwargs.values())]) if isinstance(leaf, Tensor)]
        unnamed = [tensor for tensor in given if tensor not in self._names]
        if any(tensor.grad_fn is not None for tensor in unnamed):  # Made out of sight, as by TorchScript.
            return False
        if len(unnamed) == len(given):
            return True
        # Without gradients, this may be a custom function of frozen weights. Checkpointing hooks what is saved.
        if torch.is_grad_enabled() != self._has_graph or torch._C._autograd._top_saved_tensors_default_hooks(True):
            return False
        made = _leaves(result)
        if not all(isinstance(tensor, Tensor) for tensor in made):  # Such as item(), a hook, or an assignment.
            return False
        if name not in _MOVES and not all(tensor.is_floating_point() for tensor in made):
            return False
        if any(tensor is constant for tensor in made for constant in unnamed):  # Its other views would go unnoticed.
            return False
        source = self._copied(name, given, made)
        if source is not None:
            self._names[made[0]] = self._names[source]
            return True
        if name == "scaled_dot_product_attention":
            args, kwargs = args[len(_SDPA) :], dict(zip(_SDPA, args, strict=False)) | kwargs
        described = {key: self._mask(v) if key == "attn_mask" else self._described(v) for key, v in kwargs.items()}
        owner = getattr(func, "__module__", None)
        self._hash.update(repr((owner, name, self._described(args), described)).encode())
        for tensor in made:
            self._count += 1
            self._names[tensor] = f"{self._count} {tensor.dtype} {tensor.requires_grad}"
        return True

    def _copied(self, name: str, given: list[Tensor], made: list[Tensor]) -> Tensor | None:
        """An empty cache joins each key and value with nothing."""
        filled = [tensor for tensor in given if tensor.numel()]
        if name != "cat" or len(filled) != 1 or filled[0] not in self._names:
            return None
        is_same = made[0].dtype == filled[0].dtype and made[0].requires_grad == filled[0].requires_grad
        return filled[0] if is_same else None

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return f"{self._names[value]} {value._version}" if value in self._names else self._constant(value)
        if isinstance(value, list | tuple):
            return isinstance(value, list), [self._described(each) for each in value]
        if isinstance(value, slice):
            return slice(*(self._described(each) for each in (value.start, value.stop, value.step)))
        if not isinstance(value, _PLAIN):
            raise TypeError(f"a {type(value).__name__} is not known by its text")
        return value

    def _constant(self, tensor: Tensor) -> str:
        content = _content(tensor)
        self._constants.setdefault(id(tensor), (tensor, content))
        return content

    def _mask(self, mask: Tensor | None) -> Any:
        """False, -inf and the dtype's minimum block alike, as long as each query has an open cell."""
        if mask is None or mask in self._names:
            return self._described(mask)
        version, told = self._masks.get(mask, (None, ""))
        if version != mask._version:
            open_cells = mask if mask.dtype == torch.bool else mask == 0
            is_plain = mask.dtype == torch.bool or (open_cells | (mask < _BLOCKED)).all()
            told = self._constant(mask)
            if is_plain and open_cells.any(-1).all():
                told = _content(open_cells)
            self._masks[mask] = mask._version, told
        return told


def _leaves(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list | tuple) else [value]


def _content(tensor: Tensor) -> str:
    values = tensor.detach().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(values.data).hexdigest()}"

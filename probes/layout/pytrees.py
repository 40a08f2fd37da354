"""Finding and hashing the tensors inside whatever a model takes or returns."""

import hashlib
from collections import UserDict, deque
from collections.abc import Iterator, Mapping, ValuesView
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from .mark_objects import as_data, fields_of, is_data

_NO_DATA = (str, int, float, type, nn.Module, FunctionType, MethodType, ModuleType)


def tensors_in(value: Any, path: str = "") -> dict[str, Tensor]:
    """Return every tensor and array in `value`, however it is nested, under paths such as `heads[0].logits`.

    pytree would stop at a dataclass or a plain object, which models return as readily as a dict.
    """
    tensors: dict[str, Tensor] = {}
    for name, tensor in _leaves(value, path, ()):
        while name in tensors:  # {"a.b": x, "a": {"b": y}}
            name += "'"
        tensors[name] = tensor
    return tensors


def first_tensor_in(value: Any) -> Tensor | None:
    return next(iter(tensors_in(value).values()), None)


def _leaves(value: Any, path: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, _dense(value)
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "fib":
            yield path, torch.from_numpy(value.copy())
    elif id(value) not in ancestors and not isinstance(value, _NO_DATA) and not is_cache(value):
        for name, item in _children(value).items():
            yield from _leaves(item, f"{path}{name}".removeprefix("."), (*ancestors, id(value)))


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.cat(tensor.unbind())
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _children(value: Any) -> dict[str, Any]:
    if hasattr(value, "_asdict"):
        fields = value._asdict()
    elif isinstance(value, UserDict):
        fields = value.data
    elif isinstance(value, Mapping):  # A ModelOutput may be given attributes that are not among its keys.
        fields = dict(value) | getattr(value, "__dict__", {})
    elif isinstance(value, list | tuple | deque | ValuesView):
        return {f"[{index}]": item for index, item in enumerate(value)}
    else:
        fields = fields_of(value)
    return {f".{name}": item for name, item in fields.items()}


def fingerprint(batch: Mapping[str, Any]) -> str:
    """Return a hash of the batch's keys, shapes, dtypes and values."""
    leaves, structure = tree_flatten(as_data(dict(sorted(batch.items()))))
    digest = hashlib.sha256(repr(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            raw = leaf.detach().cpu().contiguous().flatten().view(torch.uint8)
            digest.update(raw.numpy().data)
            leaf = (leaf.shape, leaf.dtype)
        elif is_data(leaf):
            leaf = fingerprint(vars(leaf))
        digest.update(repr(leaf).encode())
    return digest.hexdigest()


def is_cache(value: object) -> bool:
    """Return whether it is one of transformers' caches for generation."""
    kind = type(value)
    named = kind.__name__.endswith("Cache") and kind.__module__.startswith("transformers.")
    return named or hasattr(kind, "get_seq_length")

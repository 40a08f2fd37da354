"""Arguments that mark boundaries and are no tensors: flex's `BlockMask`, and objects that hold offsets.

torchtitan's `VarlenMetadata` is a named tuple, and Megatron's `PackedSeqParams` a dataclass that may also hold a
process group. Neither they nor a mask's closure can be trusted to pickle, so they are hashed and sent as plain data.
"""

from collections import UserDict
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._pytree import tree_leaves

from ..errors import CannotProbe
from .block_masks import BlockMaskData
from .roles import has_tokens, named_role, token_key

_PLAIN = (Tensor, int, float, str, type(None))


def fields_of(value: Any) -> dict[str, Any]:
    """Return the entries of a dict, or the attributes of an object, by name."""
    if isinstance(value, dict):
        return value
    if isinstance(value, Tensor | nn.Module | type):
        return {}
    if hasattr(value, "_asdict"):
        return value._asdict()
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    in_slots = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return in_slots | getattr(value, "__dict__", {})


def with_fields(value: Any, fields: dict[str, Any]) -> Any:
    """Return a shallow copy of a dict or an object, with these fields set. It may be frozen."""
    if hasattr(value, "_replace"):
        return value._replace(**fields)
    changed = copy(value)
    for name, item in fields.items():
        if isinstance(changed, dict):
            changed[name] = item
        else:
            object.__setattr__(changed, name, item)
    return changed


@dataclass(frozen=True)
class _OffsetsData:
    """The plain fields of an object of offsets."""

    class_name: str
    fields: dict[str, Any]


def as_data(value: Any) -> Any:
    """Return `value` with plain data in the place of each mask and each object of offsets in it."""

    def data(item: Any, rows: int) -> Any:
        if isinstance(item, BlockMask):
            return BlockMaskData.of(item, rows)
        if _is_object_of_offsets(item):
            fields = {name: field for name, field in fields_of(item).items() if _is_plain(field)}
            return _OffsetsData(type(item).__qualname__, fields)
        return item

    return _mapped(data, value)


def from_data(value: Any, own: Any) -> Any:
    """Undo `as_data` for what another rank sent. Objects of offsets are filled into copies of those in `own`."""
    by_class_name = {}

    def note(item: Any, rows: int) -> Any:
        if _is_object_of_offsets(item):
            by_class_name[type(item).__qualname__] = item
        return item

    def rebuilt(item: Any, rows: int) -> Any:
        if isinstance(item, BlockMaskData):
            return item.as_mask()
        if not isinstance(item, _OffsetsData):
            return item
        if item.class_name not in by_class_name:
            raise CannotProbe(f"Another rank's batch holds a {item.class_name}, and this rank's holds none.")
        return with_fields(by_class_name[item.class_name], item.fields)

    _mapped(note, own)
    return _mapped(rebuilt, value)


def is_data(value: object) -> bool:
    """Return whether it is what `as_data` puts in the place of a mask or an object."""
    return isinstance(value, BlockMaskData | _OffsetsData)


def _is_object_of_offsets(value: Any) -> bool:
    fields = fields_of(value)
    return any(isinstance(field, Tensor) and named_role(str(name)) == "offsets" for name, field in fields.items())


def _is_plain(field: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(field))


def _mapped(change: Callable[[Any, int], Any], value: Any, rows: int = 1) -> Any:
    """Call `change` on everything inside dicts, lists and tuples, and on its batch's number of rows."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, item, rows) for item in value)
    if not isinstance(value, dict | UserDict):
        return value if isinstance(value, _PLAIN) else change(value, rows)
    rows = _rows_of(value) or rows
    items = {key: _mapped(change, item, rows) for key, item in value.items()}
    if all(items[key] is item for key, item in value.items()):
        return value
    changed = copy(value)
    changed.update(items)
    return changed


def _rows_of(mapping: Mapping[Any, Any]) -> int | None:
    batch = {key: value for key, value in mapping.items() if isinstance(key, str)}
    return len(batch[token_key(batch)]) if has_tokens(batch) else None

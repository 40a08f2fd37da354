"""Reading training_args.bin as data. Nothing that the pickle names is imported or called."""

import io
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError

#: Real arguments take about 6 KB.
_LARGEST = 1 << 24


@dataclass(frozen=True, repr=False)
class SavedArguments:
    """A trainer's arguments. `values` may hold credentials, so only chosen ones may be shown."""

    module: str
    name: str
    values: dict[str, Any]


class Inert:
    """Stands for any class or function that a pickle names. Calling it only keeps the arguments."""

    #: The module and the name that it stands for.
    origin = ("", "")
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Drop an item of a subclass of dict."""

    def extend(self, items: Any) -> None:
        """Drop the items of a subclass of list."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (Inert,), {"origin": (module, name)})

    def persistent_load(self, pid: Any) -> Inert:
        return Inert()


def read_arguments(path: Path) -> SavedArguments:
    """Return the class and the attributes of the arguments in this file."""
    try:
        saved = _InertUnpickler(io.BytesIO(_pickle_in(path))).load()
        state = saved.state if isinstance(saved, Inert) else None
        values = _plain(state)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or 'it is damaged'}.") from error
    except Exception as error:  # A damaged pickle raises nearly anything, and its message may quote a credential.
        raise InputError(f"Cannot read {path}: it is damaged, or torch.save did not write it.") from error
    if not isinstance(values, dict) or "per_device_train_batch_size" not in values:
        raise InputError(f"{path} does not hold a trainer's arguments. Nothing in it was run.")
    module, name = saved.origin
    return SavedArguments(module, name, values)


def _pickle_in(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        with archive.open(name) as file:
            return file.read(_LARGEST)


def _plain(value: Any) -> Any:
    """Return the value with each dtype as its name and each of transformers' enums as its string."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, type) and issubclass(value, Inert) and value.origin[0] == "torch":
        return value.origin[1]
    if isinstance(value, Inert) and value.state is None:
        match value.arguments:
            case [str(text)] if value.origin[0].startswith(("transformers.", "trl.")):
                return text
            case [type(), str(member)] if value.origin[1] == "getattr":  # Some Pythons pickle an enum by name.
                return member.lower()
    return value

"""Changing a library once the user's program imports it, so that we import nothing earlier than it would."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHooks:
    """A finder for `sys.meta_path`. It finds nothing itself."""

    def __init__(self) -> None:
        self._hooks: dict[str, list[Callable[[Any], None]]] = defaultdict(list)

    def after(self, module: str, hook: Callable[[Any], None]) -> None:
        self._hooks[module].append(hook)

    def wrap(self, target: str, wrapper: Callable[..., Any]) -> None:
        """Have "module:Class.name" or "module:name" call `wrapper(original, *its arguments)`, if it exists."""
        module, _, path = target.partition(":")
        *owners, name = path.split(".")

        def hook(owner: Any) -> None:
            for each in owners:
                owner = getattr(owner, each, None)
            if hasattr(owner, name):
                wrap(owner, name, wrapper)

        self.after(module, hook)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        later = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_hook(module: ModuleType) -> None:
                run(module)
                for hook in self._hooks.get(module.__name__, ()):
                    hook(sys.modules[name])

            spec.loader.exec_module = run_and_hook
        return spec


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    own = vars(owner).get(name)
    original = own.__func__ if isinstance(own, classmethod) else getattr(owner, name)

    if isinstance(original, type):
        setattr(owner, name, _wrapped_class(original, wrapper))
        return

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(own, classmethod) else wrapped)


def _wrapped_class(original: type, wrapper: Callable[..., Any]) -> type:
    """A stand-in for a native class, whose own constructor cannot be changed. `isinstance` still works with it."""
    methods = {
        "__call__": lambda _, *args, **kwargs: wrapper(original, *args, **kwargs),
        "__instancecheck__": lambda _, value: isinstance(value, original),
    }
    return type("Wrapped", (type,), methods)(original.__name__, (), {})


def skipped(original: Any, /, *args: Any, **kwargs: Any) -> None:
    """A wrapper that does nothing."""

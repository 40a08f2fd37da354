"""Changing a library once the user's program imports it, so that we import nothing earlier than it would."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: A library's function, and what is called in its place, with that function as its first argument.
Original = Callable[..., Any]
Wrapper = Callable[..., Any]


class ImportHooks:
    """A finder for `sys.meta_path`. It finds nothing itself."""

    def __init__(self) -> None:
        self._hooks: dict[str, list[Callable[[Any], None]]] = defaultdict(list)

    def after(self, module: str, hook: Callable[[Any], None]) -> None:
        """Call `hook` with this module, once it has been imported."""
        self._hooks[module].append(hook)

    def wrap(self, target: str, wrapper: Wrapper) -> None:
        """Have "module:Class.name" or "module:name" call `wrapper(original, *its arguments)`, if it exists."""
        module, _, path = target.partition(":")
        *owners, name = path.split(".")

        def hook(owner: Any) -> None:
            for attribute in owners:
                owner = getattr(owner, attribute, None)
            if hasattr(owner, name):
                wrap(owner, name, wrapper)

        self.after(module, hook)

    def catch_up(self) -> None:
        """Call the hooks of the modules that have been imported already."""
        for name in [name for name in self._hooks if name in sys.modules]:
            for hook in self._hooks.pop(name):
                hook(sys.modules[name])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_hook(module: ModuleType) -> None:
                run(module)
                for hook in self._hooks.get(module.__name__, ()):
                    hook(sys.modules[name])

            spec.loader.exec_module = run_and_hook
        return spec


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Make a function, method or class of `owner` call `wrapper(original, *its arguments)`."""
    own = vars(owner).get(name)
    original = own.__func__ if isinstance(own, classmethod) else getattr(owner, name)

    if isinstance(original, type):
        setattr(owner, name, _wrapped_class(original, wrapper))
        return

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(own, classmethod) else wrapped)


def _wrapped_class(original: type, wrapper: Wrapper) -> type:
    """Return a stand-in for a native class, whose constructor cannot be changed. `isinstance` works with it."""
    methods = {
        "__call__": lambda _, *args, **kwargs: wrapper(original, *args, **kwargs),
        "__instancecheck__": lambda _, value: isinstance(value, original),
    }
    metaclass = type("Wrapped", (type,), methods)
    return metaclass(original.__name__, (), {})


def skipped(original: Original, /, *args: Any, **kwargs: Any) -> None:
    """A wrapper that does nothing."""

"""Noticing that a model is no longer set up as it was, cheaply enough to look before every step."""

from collections.abc import Hashable, Iterator, Mapping
from operator import is_
from typing import Any

from torch import nn

#: A setting that has had more values than this changes all the time, and is no longer watched.
_MOST_VALUES = 4
#: A step sets the first itself, and saving a checkpoint writes the others into the config.
_NO_SETTINGS = {"training", "architectures", "dtype", "torch_dtype", "transformers_version", "_name_or_path"}
_REGISTRIES = ("_modules", "_forward_pre_hooks", "_forward_hooks")

ModelSetup = frozenset[tuple[str, Hashable]]


class ModelChanges:
    """Watches the models' modules, hooks and forwards, their switches, and the settings in their configs."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self._models = models
        self._values: dict[str, set[Hashable]] = {}
        #: The settings that are no longer watched.
        self.restless: set[str] = set()
        self._settings: dict[str, Hashable] = {}
        #: What was last seen to change, in words.
        self.last_change = ""
        self._read()

    def setup(self) -> ModelSetup:
        """Return a value that is equal whenever the models are set up alike."""
        is_as_before = (
            list(map(len, self._holders)) == self._sizes
            and all(map(is_, map(dict.get, self._owners, self._keys), self._entries))
            and all(kind.forward is forward for kind, forward in self._forwards.items())
        )
        if not is_as_before:
            self._read()
        return self._setup

    def _read(self) -> None:
        """Describe every setting, and note where each is held, so that the next look is only a comparison."""
        self._holders: list[dict[Any, Any]] = []
        self._owners: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._forwards: dict[Any, Any] = {}
        settings = {name: value for name, value in self._described() if name not in self.restless}
        self._sizes = list(map(len, self._holders))
        self._entries = list(map(dict.get, self._owners, self._keys))

        before = self._settings or settings
        changed = [name for name in settings | before if settings.get(name) != before.get(name)]
        for name in changed:
            values = self._values.setdefault(name, {self._settings.get(name)})
            values.add(settings.get(name))
            if len(values) > _MOST_VALUES:
                self.restless.add(name)
                settings.pop(name, None)
        if changed:
            self.last_change = _in_words(changed, settings)
        self._settings = settings
        self._setup: ModelSetup = frozenset(settings.items())

    def _described(self) -> Iterator[tuple[str, Hashable]]:
        configs: dict[int, tuple[str, Any]] = {}
        for model_name, model in self._models.items():
            for name, module in model.named_modules(prefix=model_name):
                attributes = vars(module)
                self._forwards[type(module)] = type(module).forward
                forward = attributes.get("forward", type(module).forward)
                yield f"{name}.forward", (type(module).__qualname__, _name_of(forward))
                self._watch(attributes, ["forward"])
                for registry in _REGISTRIES:
                    self._watch(attributes[registry], list(attributes[registry]))
                hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
                if hooks:
                    yield f"the hooks of {name}", frozenset(map(_name_of, hooks))  # TRL adds one again and again.
                yield from self._settings_in(name, attributes, (bool, str))
                config = attributes.get("config")
                if hasattr(config, "__dict__"):
                    configs.setdefault(id(config), (f"{name}.config", config))
        for name, config in configs.values():
            yield from self._settings_in(name, vars(config), (bool, str, int))

    def _settings_in(
        self, owner: str, attributes: dict[str, Any], kinds: tuple[type, ...]
    ) -> Iterator[tuple[str, Any]]:
        """Yield the attributes of these types, and lists of names such as the active adapters."""
        keys = []
        for key, value in attributes.items():
            is_names = type(value) is list and bool(value) and all(type(item) is str for item in value)
            if key in _NO_SETTINGS or not (value is None or type(value) in kinds or is_names):
                continue
            if f"{owner}.{key}" not in self.restless:
                keys.append(key)
            if value is not None:
                yield f"{owner}.{key}", tuple(value) if is_names else value
        self._watch(attributes, keys)

    def _watch(self, holder: dict[Any, Any], keys: list[Any]) -> None:
        self._holders.append(holder)
        self._owners += [holder] * len(keys)
        self._keys += keys


def _name_of(function: Any) -> Hashable:
    """Return what tells one function from another, and is the same for each closure or bound method made of it."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None)
    return type(function).__qualname__ if code is None else (code.co_filename, code.co_firstlineno)


def _in_words(changed: list[str], settings: Mapping[str, Hashable]) -> str:
    """Name the first change. Only a switch's value is given, since a text may be a secret."""
    name = changed[0]
    value = settings.get(name)
    words = f"{name} became {value}" if type(value) is bool else f"{name} changed"
    return f"{words}, and {len(changed) - 1} more setting(s) changed" if changed[1:] else words

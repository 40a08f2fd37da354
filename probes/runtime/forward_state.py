"""What a forward pass leaves in a model's modules for its backward pass, such as a queue of expert routes.

Each forward pass is undone when it ends, and one graph serves several backward passes. So each of those gets this back.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from .state import not_ours, preserved, refill

#: Hooks, weights and submodules, and the patches that a pass puts on.
_NOT_STATE = frozenset({*vars(nn.Module()), "forward", "_loss_function"})


@dataclass(frozen=True, eq=False)
class Attribute:
    """An attribute of a module, with a copy of its items if it is a list, a deque or a dict."""

    module: nn.Module
    name: str
    value: Any
    items: list[Any]

    def is_like(self, other: "Attribute | None") -> bool:
        if other is None or other.value is not self.value or len(other.items) != len(self.items):
            return False
        return all(ours is theirs for ours, theirs in zip(self.items, other.items, strict=True))

    def put_back(self) -> None:
        vars(self.module)[self.name] = self.value
        if isinstance(self.value, dict):
            self.value.clear()
            self.value.update(zip(self.items[::2], self.items[1::2], strict=True))
        elif isinstance(self.value, list | deque):
            refill(self.value, self.items)


def attributes_of(model: nn.Module) -> list[Attribute]:
    """Record the attributes of the model's modules in which a forward pass may leave something."""
    attributes = []
    for module in model.modules():
        live = vars(module)
        for name in live.keys() - _NOT_STATE - not_ours(live):
            attributes.append(Attribute(module, name, live[name], _items(live[name])))
    return attributes


def changed_since(before: list[Attribute], model: nn.Module) -> list[Attribute]:
    earlier = {(old.module, old.name): old for old in before}
    return [new for new in attributes_of(model) if not new.is_like(earlier.get((new.module, new.name)))]


@contextmanager
def as_after_forward(model: nn.Module, changed: list[Attribute]) -> Iterator[None]:
    """Put what a forward pass left back into the model, for the block."""
    if not changed:
        yield
        return
    with preserved(model):
        for attribute in changed:
            attribute.put_back()
        yield


def _items(value: object) -> list[Any]:
    """Return a container's items as one flat list, a dict's as key, value, key, value."""
    if isinstance(value, dict):
        return [part for entry in value.items() for part in entry]
    return list(value) if isinstance(value, list | deque) else []

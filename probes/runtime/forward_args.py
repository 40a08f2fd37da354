"""Reading the arguments of a forward call as one batch, also where the model takes them as one dict.

sentence-transformers' models do that: `model(features)`.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..layout.modes import Batch
from ..layout.roles import has_tokens
from .call import Forward


def named_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    """Return the arguments of a call by name. Those that `*args` takes are numbered."""
    parameters = inspect.signature(module.forward).parameters.values() if args else []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [parameter.name for parameter in parameters if parameter.kind in positional]
    names += [f"args[{place}]" for place in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | kwargs


def is_forward_of_tokens(batch: Batch) -> bool:
    """Return whether this call runs the model on tokens.

    TRL also calls a model in order to run another function under its wrappers, and passes it the model.
    """
    return has_tokens(batch) and not any(isinstance(value, nn.Module) for value in batch.values())


def nested_key(arguments: Batch) -> str | None:
    """Return the argument that holds the batch, if the tokens are not an argument themselves."""
    if has_tokens(arguments):
        return None
    dicts = {key: dict(value) for key, value in arguments.items() if isinstance(value, Mapping)}
    named = [key for key, value in dicts.items() if all(isinstance(name, str) for name in value)]
    holders = [key for key in named if has_tokens(dicts[key])]
    return holders[0] if len(holders) == 1 else None


def spread(arguments: Batch) -> Batch:
    """Return the arguments of a call, with the entries of a nested batch in the place of that batch."""
    key = nested_key(arguments)
    if key is None:
        return arguments
    others = {name: value for name, value in arguments.items() if name != key}
    return others | dict(arguments[key])


def nesting_forward(module: nn.Module, arguments: Batch, places: int) -> Forward:
    """Return what calls `module` on a spread batch, as it was called. The first `places` arguments went by place."""
    key = str(nested_key(arguments))
    container: Any = type(arguments[key])
    others = {name: value for name, value in arguments.items() if name != key}
    names = list(arguments)

    def forward(_: nn.Module, batch: Batch) -> Any:
        nested = container({name: value for name, value in batch.items() if name not in others})
        given = {name: batch.get(name) for name in others} | {key: nested}
        args = [given[name] for name in names[:places]]
        kwargs = {name: given[name] for name in names[places:]}
        return module(*args, **kwargs)

    return forward

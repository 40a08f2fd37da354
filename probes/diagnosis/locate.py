"""Choosing the passes in which to trace a fault to its modules."""

from torch import nn

from .probing import Probed
from .tracing import by_gradient, by_solo, by_swap, makers_of_nan

#: In a large job, modules are traced in this many of the passes that leaked.
_FEW_PASSES = 3


def locate(found: Probed) -> list[nn.Module]:
    """The modules that make the call leak, differ or give NaN, in the order of `named_modules()`."""
    runner, blamed = found.runner, set[nn.Module]()
    if leaks := found.sightings("gradient", "crossed", "future"):
        blamed |= by_gradient(runner, leaks[-_FEW_PASSES:] if runner.call.is_large else leaks)
    if leaks := found.sightings("swap", "crossed", "future"):
        blamed |= by_swap(runner, max(leaks, key=lambda seen: float(seen.size.max())))
    if not found.leaks:
        if padding := found.sightings("gradient", "padding"):
            blamed = by_gradient(runner, padding[:1])
        if not blamed and (differs := found.sightings("solo", "differs")):
            blamed = by_solo(runner, differs[0])
        if not blamed and (outputs := found.sightings("outputs", "non-finite")):
            blamed = makers_of_nan(runner, outputs[0].conditions)
        if not blamed and (gradients := found.sightings("gradient", "non-finite")):
            blamed = by_gradient(runner, gradients[:1])
    if not blamed and runner.call.forward is None:  # Every module's tensors were right, and the outputs are not.
        blamed = {runner.call.model}
    return [module for module in runner.call.names if module in blamed]

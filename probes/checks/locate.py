"""Choosing the passes in which to trace a fault to its modules."""

from torch import nn

from .loop import Probed
from .media.mixing import by_mixing
from .tracing import by_gradient, by_solo, by_swap, makers_of_nan

#: In a large job, modules are traced in this many of the passes that leaked.
_FEW_PASSES = 3


def locate(found: Probed) -> list[nn.Module]:
    """The modules that make the call leak, differ or give NaN, in the order of `named_modules()`."""
    runner = found.runner.on(found.runner.call)
    blamed = set[nn.Module]()
    runner.follows_aux_inputs = False  # Their tensors are not laid out as the tokens are.
    leaks = found.violations("gradient", "crossed", "future")
    if leaks:
        blamed |= by_gradient(runner, leaks[-_FEW_PASSES:] if runner.call.is_large else leaks)
    leaks = found.violations("swap", "crossed", "future")
    if leaks:
        blamed |= by_swap(runner, max(leaks, key=lambda seen: float(seen.size.max())))
    if found.leaks and any(aux.is_content for aux in runner.call.layout.aux_inputs.values()):
        mixers = _mixers(found, in_the_text_too=not blamed or runner.call.has_source)
        found.mixers = [module for module in runner.call.names if module in mixers - blamed]
        blamed |= mixers
    if not found.leaks:
        padding = found.violations("gradient", "padding")
        if padding:
            blamed = by_gradient(runner, padding[:1])
        if not blamed and (differs := found.violations("solo", "differs")):
            blamed = by_solo(runner, differs[0])
        if not blamed and (outputs := found.violations("outputs", "non-finite")):
            blamed = makers_of_nan(runner, outputs[0].conditions)
        if not blamed and (gradients := found.violations("gradient", "non-finite")):
            blamed = by_gradient(runner, gradients[:1])
    if not blamed and runner.call.forward is None:  # Every module's tensors were right, and the outputs are not.
        blamed = {runner.call.model}
    return [module for module in runner.call.names if module in blamed]


def _mixers(found: Probed, *, in_the_text_too: bool) -> set[nn.Module]:
    """An image in the wrong place meets its neighbour in the text, through no fault of that module."""
    seen = [each for probe in ("gradient", "swap") for each in found.violations(probe, "crossed", "future")]
    is_in_order = not any(aux.is_misplaced for aux in found.runner.call.layout.aux_inputs.values())
    for each in seen[:_FEW_PASSES]:
        mixers = by_mixing(found.runner, each, in_the_text_too and is_in_order and each.fault == "crossed")
        if mixers:
            return mixers
    return set()

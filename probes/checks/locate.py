"""Finding the modules behind the probes' violations, each probe in its own way."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from ..evidence import Fault
from ..runtime.runner import Runner
from .media.mixing import by_mixing
from .probe import ProbeState
from .table import PROBES

_LEAKS: tuple[Fault, ...] = ("crossed", "future")
#: Without a leak, the first of these faults that can be traced is.
_OTHER_FAULTS: tuple[Fault, ...] = ("padding", "differs", "non-finite")
_MOST_PASSES_FOR_MIXING = 3


@dataclass(frozen=True)
class Location:
    """Both lists are in the order of `named_modules()`."""

    #: The modules that make the call leak, differ or give NaN.
    modules: list[nn.Module] = field(default_factory=list)
    #: Those of them that only mix the images, audio or sources of two examples.
    mixers: list[nn.Module] = field(default_factory=list)


def locate(state: ProbeState) -> Location:
    call = state.call
    runner = state.runner.on(call)
    runner.follows_aux_inputs = False  # Their tensors are not laid out as the tokens are.
    blamed = set[nn.Module]()
    if state.leaks:
        blamed = blamed.union(*_blamed_by_each_probe(state, runner, *_LEAKS))
    else:
        attempts = (modules for fault in _OTHER_FAULTS for modules in _blamed_by_each_probe(state, runner, fault))
        blamed = next(filter(None, attempts), blamed)
    mixers = set[nn.Module]()
    if state.leaks and any(aux.is_content for aux in call.layout.aux_inputs.values()):
        mixers = _mixers(state, in_the_text_too=not blamed or call.has_source) - blamed
        blamed |= mixers
    if not blamed and call.forward is None:  # Every module's tensors were right, and the outputs are not.
        blamed = {call.model}
    return Location(
        modules=[module for module in call.names if module in blamed],
        mixers=[module for module in call.names if module in mixers],
    )


def _blamed_by_each_probe(state: ProbeState, runner: Runner, *faults: Fault) -> Iterator[set[nn.Module]]:
    for probe in PROBES:
        violations = state.violations(probe.name, *faults)
        if probe.locate is not None and violations:
            yield probe.locate(runner, violations)


def _mixers(state: ProbeState, *, in_the_text_too: bool) -> set[nn.Module]:
    """Return the first module in which the images, audio or sources of two examples meet."""
    violations = [*state.violations("gradient", *_LEAKS), *state.violations("swap", *_LEAKS)]
    # An image in the wrong place meets its neighbour in the text, through no fault of that module.
    is_in_order = not any(aux.is_misplaced for aux in state.layout.aux_inputs.values())
    for violation in violations[:_MOST_PASSES_FOR_MIXING]:
        mixers = by_mixing(state.runner, violation, in_the_text_too and is_in_order and violation.fault == "crossed")
        if mixers:
            return mixers
    return set()

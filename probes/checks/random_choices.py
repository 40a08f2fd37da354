"""Probing for leaks again under other random draws.

One draw may drop the very layer that leaks, or miss a branch that is rarely taken.

A draw with at most one number per token may be such a choice. The gradient and swap probes then run twice more, with
those draws at each end of their range. The outcomes between are named as not covered.
"""

from collections.abc import Iterator

from ..evidence import Evidence
from ..measures import not_covered
from ..runtime.passes import Conditions
from ..runtime.rng import HIGH, LOW
from ..runtime.runner import Runner
from .gradient import probe_gradient
from .probe import ProbeState
from .swap import probe_swap

#: Every draw at the top of its range, and every draw at the bottom.
_EXTREMES = (Conditions(rng_level=HIGH, reseed=1), Conditions(rng_level=LOW, reseed=2))


def run(state: ProbeState) -> Iterator[Evidence]:
    if not _has_random_choices(state.runner):
        return
    if not state.options.quick:
        leak = _first_leak(state)
        if leak is not None:
            yield leak
    note = "The model drops or picks layers, rows or tokens at random, and only some outcomes could be probed."
    yield Evidence.from_findings("choices", coverage=[not_covered("the model's other random choices", note)])


def _has_random_choices(runner: Runner) -> bool:
    noise = runner.noise
    if noise.beyond_reach and (noise.drawn or runner.call.model.training):
        return True
    if not noise.chooses:
        return False
    try:  # LayerDrop draws even at a rate of 0.
        high, low = (runner.forward(conditions=conditions) for conditions in _EXTREMES)
        return bool(runner.output_diff(high, low).any())
    except Exception:  # The model cannot run at an extreme, so its draws do matter.
        return True


def _first_leak(state: ProbeState) -> Evidence | None:
    """Return any leak at the extremes. Nothing else counts there: with every layer dropped, the controls fail."""
    for conditions in _EXTREMES:
        for probe in (_gradient, _swap):
            try:
                evidence = probe(state, conditions)
            except Exception:  # So may the model itself. The gap is named in any case.
                continue
            if evidence.outcome == "leaks":
                return evidence
    return None


def _gradient(state: ProbeState, conditions: Conditions) -> Evidence:
    with_graph = state.runner.forward(conditions=conditions, graph=True)
    return probe_gradient(state.runner, with_graph, state.effort.gradient, state.cuts, stop_early=False)


def _swap(state: ProbeState, conditions: Conditions) -> Evidence:
    baseline = state.runner.forward(conditions=conditions)
    return probe_swap(state.runner, baseline, state.effort.swap, state.cuts[: state.effort.swap_cuts])

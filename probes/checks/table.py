"""The probes, in the order in which they run. A new probe is one file in this folder, and one row here."""

from . import gradient, inputs, outputs, parameters, random_choices, solo, swap
from .probe import Probe, ProbeState


def _always(state: ProbeState) -> bool:
    return True


def _has_outputs(state: ProbeState) -> bool:
    return state.packed is not None


def _has_finite_outputs(state: ProbeState) -> bool:
    return state.is_finite


def _nothing_leaks(state: ProbeState) -> bool:
    return state.is_finite and not state.leaks


def _inputs_are_divided(state: ProbeState) -> bool:
    """Return whether every input could be divided among the examples. Otherwise no solo run is a fair one."""
    evidence = state.last("inputs")
    return evidence is not None and evidence.outcome == "clean"


def _swap_may_explain_solo(state: ProbeState) -> bool:
    """Return whether solo's difference could be a leak between two examples that swap changed together."""
    evidence = state.last("solo")
    if evidence is None or evidence.outcome == "clean":
        return False
    return not state.options.quick and not state.effort.swap.is_complete


def _all_is_clean(state: ProbeState) -> bool:
    return state.is_finite and all(evidence.outcome in ("clean", "skipped") for evidence in state.evidence)


PROBES = (
    Probe("outputs", outputs.run, _always, "the first pass", 1, required=True, locate=outputs.locate),
    Probe(
        "gradient",
        gradient.run,
        _has_outputs,
        "tracing input gradients",
        7,
        required=True,
        retry_on_fewer=True,
        locate=gradient.locate,
    ),
    Probe("swap", swap.run, _has_finite_outputs, "swapping tokens", 3, required=True, locate=swap.locate),
    Probe("choices", random_choices.run, _nothing_leaks, "trying random choices", 0),
    Probe("inputs", inputs.run, _nothing_leaks, "assigning the other inputs to examples", 0, required=True),
    Probe("solo", solo.run, _inputs_are_divided, "running each example alone", 2, required=True, locate=solo.locate),
    Probe("swap", swap.run_on_every_pair, _swap_may_explain_solo, "swapping every pair", 0),
    Probe(
        "parameters",
        parameters.run,
        _all_is_clean,
        "comparing the weights' gradients",
        1,
        skipped_by_quick="parameter gradients",
        retry_on_fewer=True,
    ),
)

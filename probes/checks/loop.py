"""The one loop that runs the probes on a call, and owns every retry. A probe that fails does not stop the others."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ..evidence import Evidence
from ..measures import Measures
from ..progress import Agenda
from ..runtime.call import Call
from ..runtime.outputs import open_call
from ..runtime.runner import Runner
from ..runtime.skip_logits import LogitsNeeded, is_plain_linear
from . import solo
from .oom_fallback import is_oom, on_fewer_examples, with_fewer_noted
from .options import Options, effort_for
from .probe import Probe, ProbeState, failure
from .table import PROBES

T = TypeVar("T")


def run_probes(call: Call, options: Options, *, stop_early: bool = False) -> ProbeState:
    """Run every probe that applies. Call inside `call.run_preserving_state`.

    With `stop_early`, the first sign of a leak ends the work.
    """
    state = _run_table(call, options, stop_early=stop_early, graph_fits=True)
    if state.packed is None and any(map(is_oom, state.evidence)):
        state = _run_table(call, options, stop_early=stop_early, graph_fits=False)
    if any(map(is_oom, state.evidence)) and not state.leaks:
        state.evidence.append(_faults_of_fewer(call, options))
    return state


def run_solo_alone(call: Call) -> ProbeState:
    """Run only the solo probe, which needs no graph. Call inside `call.run_preserving_state`."""

    def compare(runner: Runner) -> ProbeState:
        state = ProbeState(runner, Options(), effort_for(call, Options()))
        try:
            packed, _ = open_call(runner, graph=False)
            state.evidence.append(solo.compare_with_solo(runner, packed.detached()))
        except Exception as error:
            state.evidence.append(failure("solo", error))
        return state

    return _skipping_logits_if_possible(call, 0, compare)


def differs_from_solo(call: Call) -> bool:
    """Return whether some example may compute otherwise than alone. This is the cheapest look, and no verdict."""

    def compare(runner: Runner) -> bool:
        packed, _ = open_call(runner, graph=False)
        return not packed.is_finite() or solo.exceeds_rounding(runner, packed.detached())

    return call.run_preserving_state(lambda: _skipping_logits_if_possible(call, 0, compare))


def sees_later_tokens(call: Call) -> bool:
    """Return whether a quick look finds a token that reads a later one of its example. This is no verdict."""
    as_causal = replace(call, causal=True)
    state = as_causal.run_preserving_state(lambda: run_probes(as_causal, Options(quick=True), stop_early=True))
    return any(item.code == "sees-future" for evidence in state.evidence for item in evidence.findings)


def _skipping_logits_if_possible(call: Call, seed: int, work: Callable[[Runner], T]) -> T:
    try:
        return work(Runner(call, seed, skips_head=is_plain_linear(call.head)))
    except LogitsNeeded:
        return work(Runner(call, seed))


def _run_table(call: Call, options: Options, *, stop_early: bool, graph_fits: bool) -> ProbeState:
    def run_all(runner: Runner) -> ProbeState:
        state = ProbeState(runner, options, effort_for(call, options), stop_early, graph_fits)
        probes = [probe for probe in PROBES if not (options.quick and probe.skipped_by_quick)]
        with Agenda({probe.stage: probe.share for probe in probes}) as agenda:
            for probe in probes:
                if stop_early and state.leaks:
                    break
                if not probe.applies(state):
                    continue
                agenda.begin(probe.stage)
                _attempt(probe, state)
                if probe.retry_on_fewer and is_oom(state.evidence[-1]):
                    state.out_of_memory.add(probe.name)
                    state.evidence[-1] = _retry_on_fewer(probe, state)
        return state

    return _skipping_logits_if_possible(call, int(options.seed), run_all)


def _attempt(probe: Probe, state: ProbeState) -> None:
    try:
        for evidence in probe.run(state):
            state.evidence.append(evidence)
    except Exception as error:  # The user's model may raise anything.
        state.evidence.append(failure(probe.name, error))


def _retry_on_fewer(probe: Probe, state: ProbeState) -> Evidence:
    """Run one probe on as many neighbours as fit in memory."""

    def attempt(call: Call) -> list[Evidence]:
        smaller = ProbeState(state.runner.on(call), state.options, effort_for(call, state.options))
        _attempt(probe, smaller)
        return smaller.evidence

    try:
        count, evidence = on_fewer_examples(state.call, attempt)
    except Exception as error:
        return failure(probe.name, error)
    if not evidence:
        return failure(probe.name, MemoryError())
    measures = Measures(gradient_pairs=count * (count - 1)) if probe.name == "gradient" else Measures()
    return replace(with_fewer_noted(evidence[0], count), measures=measures)


def _faults_of_fewer(call: Call, options: Options) -> Evidence:
    """Run every probe on a few examples. A fault among them is a fault; that they have none says too little."""

    def attempt(smaller: Call) -> list[Evidence]:
        return _run_table(smaller, options, stop_early=True, graph_fits=True).evidence

    try:
        count, evidence = on_fewer_examples(call, attempt)
    except Exception as error:
        return failure("smaller", error)
    faults = [item for item in evidence if item.outcome in ("leaks", "differs")]
    return with_fewer_noted(faults[0], count) if faults else Evidence("smaller", "skipped")

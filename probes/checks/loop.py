"""Running the probes on one call. A probe that fails is blind, and does not stop the others."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..codes import finding
from ..errors import CannotProbe, out_of_memory, quote
from ..evidence import Evidence, Fault, Violation
from ..layout.masks import SquareMask
from ..layout.pytrees import fingerprint
from ..layout.roles import with_role
from ..measures import Measures, not_covered, stand_in
from ..runtime import introspect
from ..runtime.call import Call
from ..runtime.distributed.lockstep import largest_on_any_rank
from ..runtime.kernels import is_compiled_kernel
from ..runtime.outputs import BatchRefused, open_call
from ..runtime.passes import Conditions, Pass
from ..runtime.rng import HIGH, LOW
from ..runtime.runner import Runner
from ..runtime.skip_logits import LogitsNeeded, is_plain_linear
from ..runtime.solo_runs import SoloRuns
from .attention_calls import FutureCells, WatchAttention
from .cuts import choose_cuts, prefixes_ending_at
from .float64_recheck import gradient_in_float64, swap_in_float64
from .gradient import probe_gradient
from .oom_fallback import is_oom, on_fewer_examples, told_as_smaller
from .options import Effort, Options, effort_for
from .parameters import probe_parameters
from .plans import Plan
from .sharing import Recall
from .solo import probe_solo
from .swap import probe_swap
from .tensors import account_for_inputs, account_for_outputs


@dataclass
class Probed:
    """The evidence on a call, and what the diagnosis needs to go on from it."""

    runner: Runner
    effort: Effort
    evidence: list[Evidence] = field(default_factory=list)
    #: The outputs of the call as it was made.
    packed: Pass | None = None
    #: The modules in which the side inputs of two examples meet, once `locate` has looked.
    mixers: list[nn.Module] = field(default_factory=list)
    recall: Recall = field(default_factory=Recall)

    def violations(self, probe: str, *faults: Fault) -> list[Violation]:
        """Those of the first evidence that has any, so that all were made under the same conditions."""
        found = ([s for s in each.violations if s.fault in faults] for each in self.evidence if each.probe == probe)
        return next(filter(None, found), [])

    @property
    def leaks(self) -> bool:
        return any(each.outcome == "leaks" for each in self.evidence)

    @property
    def measures(self) -> Measures:
        merged = Measures(passes=dict(self.runner.passes))
        for each in self.evidence:
            merged.update(each.measures)
        return merged

    def attempt(self, probe: str, run: Callable[[], Evidence]) -> Evidence:
        try:
            evidence = run()
        except Exception as error:
            evidence = _failure(probe, error)
        self.evidence.append(evidence)
        return evidence

    def attempt_once(self, probe: str, run: Callable[[], Evidence]) -> Evidence:
        """For a probe that sees nothing of the batch but what the model computes from it."""
        return self.attempt(probe, lambda: self.recall.answer(probe, run))


def probe(call: Call, options: Options, *, stop_early: bool = False, recall: Recall | None = None) -> Probed:
    """Call inside `call.run_preserving_state`. With `stop_early`, the first sign of a leak ends the work."""
    found = _with_or_without_head(call, options, stop_early, graph=True, recall=recall)
    if found.packed is None and any(map(is_oom, found.evidence)):
        found = _with_or_without_head(call, options, stop_early, graph=False)
    if any(map(is_oom, found.evidence)) and not found.leaks:
        found.attempt("smaller", lambda: _faults_of_fewer(call, options))
    return found


def probe_against_solo(call: Call) -> Probed:
    """The solo probe alone, which needs no graph. Call inside `call.run_preserving_state`."""

    def compare(runner: Runner) -> Probed:
        found = Probed(runner, effort_for(call, Options()))
        found.attempt("solo", lambda: probe_solo(runner, open_call(runner, graph=False)[0].detached()))
        return found

    try:
        return compare(Runner(call, 0, skips_head=is_plain_linear(call.head)))
    except LogitsNeeded:
        return compare(Runner(call, 0))


def _with_or_without_head(
    call: Call, options: Options, stop_early: bool, *, graph: bool, recall: Recall | None = None
) -> Probed:
    seed = int(options.seed)
    recall = recall or Recall()
    try:
        return _probe(Runner(call, seed, skips_head=is_plain_linear(call.head)), options, stop_early, graph, recall)
    except LogitsNeeded:
        return _probe(Runner(call, seed), options, stop_early, graph, recall)


def _faults_of_fewer(call: Call, options: Options) -> Evidence:
    """A fault among a few examples is a fault. That they have none says too little of the batch."""
    count, found = on_fewer_examples(call, lambda c: _with_or_without_head(c, options, True, graph=True).evidence)
    faults = [each for each in found if each.outcome in ("leaks", "differs")]
    return told_as_smaller(faults[0], count) if faults else Evidence("smaller", "skipped")


def _again_on_fewer(found: Probed, name: str, run: Callable[[Runner], Evidence]) -> None:
    """Make a probe that needs a graph on as many neighbours as fit."""

    def attempt(call: Call) -> list[Evidence]:
        few = Probed(found.runner.on(call), found.effort)
        return [few.attempt(name, lambda: run(few.runner))]

    def largest() -> Evidence:
        count, evidence = on_fewer_examples(found.runner.call, attempt)
        if not evidence:
            raise MemoryError
        pairs = Measures(gradient_pairs=count * (count - 1)) if name == "gradient" else Measures()
        return replace(told_as_smaller(evidence[0], count), measures=pairs)

    found.evidence = [each for each in found.evidence if not (is_oom(each) and each.probe == name)]
    found.attempt(name, largest)


def _gradient_afresh(runner: Runner, options: Options) -> Evidence:
    effort = effort_for(runner.call, options)
    cuts = _cuts(runner, effort, FutureCells(runner.call.layout))
    return _gradient(runner, runner.forward(graph=True), effort, cuts, stop_early=False)


def _gradient(runner: Runner, graph: Pass, effort: Effort, cuts: list[Tensor], *, stop_early: bool) -> Evidence:
    assert graph.graph is not None
    try:
        seen = probe_gradient(runner, graph, effort.gradient, cuts, stop_early=stop_early)
    finally:
        graph.graph.spend()  # It is most of the memory.
    return gradient_in_float64(runner, graph, seen, effort.gradient, cuts)


def _swap(runner: Runner, packed: Pass, plan: Plan, cuts: list[Tensor], *, settle: bool) -> Evidence:
    seen = probe_swap(runner, packed, plan, cuts, settle=settle)
    return swap_in_float64(runner, packed, seen, plan, cuts) if settle else seen


def _probe(runner: Runner, options: Options, stop_early: bool, with_graph: bool, recall: Recall) -> Probed:
    call = runner.call
    layout = runner.call.layout
    found = Probed(runner, effort_for(call, options), recall=recall)
    open_cells = FutureCells(layout)
    watchers: list[AbstractContextManager[Any]] = [WatchAttention(call, open_cells)] if call.causal else []
    transcript = recall.transcript_for(call)
    if transcript:
        watchers.append(transcript)
    try:
        graph, outputs = open_call(runner, watchers, graph=with_graph)
        found.evidence.append(account_for_outputs(runner, outputs, pooled_elsewhere=options.pooled_elsewhere))
        cuts = _cuts(runner, found.effort, open_cells)
    except Exception as error:
        found.evidence.append(_failure("outputs", error))
        return found
    if not runner.ports:
        return found
    if runner.noise.drawn and is_compiled_kernel(call.backend, call.tokens.device):
        note = f"a reference kernel in the passes that hold dropout still, which compiled {call.backend} refuses"
        found.evidence.append(Evidence.from_findings("set-up", coverage=[stand_in(f"the {call.backend} kernel", note)]))
    with suppress(Exception):  # The probes meet the same failure, and report it.
        recall.recognise(runner, transcript, graph, cuts)
    found.packed = packed = graph.detached()
    if not packed.is_finite():
        message = "The outputs hold NaN or infinity. Training on this batch would too."
        seen = Violation("non-finite", layout.real, torch.zeros(layout.shape), packed.conditions)
        found.evidence.append(Evidence.from_findings("outputs", [finding("non-finite", message)], violations=[seen]))

    if with_graph:
        found.attempt_once("gradient", lambda: _gradient(runner, graph, found.effort, cuts, stop_early=stop_early))
        graph = packed  # Frees the graph, also where an earlier batch had the answer.
    if not with_graph or is_oom(found.evidence[-1]):
        found.effort = replace(found.effort, swap=found.effort.gradient, swap_cuts=None)  # Swap has to make up for it.
        _again_on_fewer(found, "gradient", lambda few: _gradient_afresh(few, options))
    if not packed.is_finite() or (found.leaks and stop_early):
        return found
    if call.model.training and not call.state.grad:  # The real call may take another path than one with a graph.
        found.packed = packed = runner.forward()
    swap_cuts = [] if found.leaks else cuts[: found.effort.swap_cuts]
    settle = not found.leaks
    swap = found.attempt_once("swap", lambda: _swap(runner, packed, found.effort.swap, swap_cuts, settle=settle))
    if not found.leaks:
        _probe_other_choices(found, cuts, quick=options.quick)
    if found.leaks:
        return found

    inputs = found.attempt("inputs", lambda: account_for_inputs(runner, packed, swap.measures.get("swap_floor", 0)))
    if inputs.outcome != "clean":  # With an input that cannot be divided, no solo run is a fair one.
        found.evidence.append(Evidence("solo", "skipped"))
        return found
    solo = found.attempt("solo", lambda: _solo(runner, packed, recall))
    if solo.outcome == "clean" and (plain := _otherwise_without_graph(runner, packed)) is not None:
        solo = found.attempt("solo", lambda: _solo(runner, plain, recall))
    if solo.outcome != "clean" and not options.quick and not found.effort.swap.is_complete:
        # A difference may be a leak between two examples that swap took together.
        found.attempt("swap", lambda: _swap(runner, packed, found.effort.gradient, [], settle=True))
    if options.quick or any(each.outcome not in ("clean", "skipped") for each in found.evidence):
        return found
    if is_oom(found.attempt_once("parameters", lambda: probe_parameters(runner))):
        _again_on_fewer(found, "parameters", probe_parameters)
    return found


def _otherwise_without_graph(runner: Runner, packed: Pass) -> Pass | None:
    """Evaluation keeps no graph. Swap has made such a pass if it gives other bits, as a fast path may."""
    plain = runner.kept_baseline
    is_comparable = plain is not None and plain.conditions == packed.conditions and not runner.call.model.training
    return plain if plain is not None and is_comparable and runner.output_diff(plain, packed).any() else None


def _solo(runner: Runner, packed: Pass, recall: Recall) -> Evidence:
    """Batches that compute the same may still leave other arguments in an example's solo run."""
    if not recall.is_recognised:
        return probe_solo(runner, packed)
    solo = SoloRuns(runner, packed.conditions)
    batches = tuple(fingerprint(solo.batch(example)) for example in range(runner.call.layout.count))
    return recall.answer(("solo", batches, tuple(solo.undivided)), lambda: probe_solo(runner, packed))


def _cuts(runner: Runner, effort: Effort, open_cells: FutureCells) -> list[Tensor]:
    """The prefixes to test for future leaks, first of all at any cell that a mask leaves open."""
    call = runner.call
    layout = runner.call.layout
    if not call.causal:
        return []
    every_token = torch.arange(layout.size).view(layout.shape)
    for mask in with_role(call.batch, "square-mask", layout).values():
        open_cells.add(SquareMask(mask, layout).open_cells(), every_token)
    open_cells.queries = largest_on_any_rank(open_cells.queries)  # Each may hold other heads.
    aimed = [prefixes_ending_at(layout, open_cells.queries)] if open_cells.queries.any() else []
    sizes = introspect.thresholds(call.config).values()
    return aimed + choose_cuts(layout, effort.cuts, spare=effort.spare_cuts, sizes=sizes, seed=runner.seed)


def _probe_other_choices(found: Probed, cuts: list[Tensor], *, quick: bool) -> None:
    """One draw may drop the very layer that leaks, or miss a branch that is rarely taken."""
    runner = found.runner
    ends = (Conditions(rng_level=HIGH, reseed=1), Conditions(rng_level=LOW, reseed=2))
    beyond_reach = runner.noise.beyond_reach and (runner.noise.drawn or runner.call.model.training)
    if not beyond_reach and not (runner.noise.chooses and _choices_matter(runner, ends)):
        return
    for conditions in () if quick else ends:
        _probe_for_leaks_again(found, conditions, cuts)
    note = "The model drops or picks layers, rows or tokens at random, and only some outcomes could be probed."
    found.evidence.append(
        Evidence.from_findings("choices", coverage=[not_covered("the model's other random choices", note)])
    )


def _choices_matter(runner: Runner, ends: tuple[Conditions, Conditions]) -> bool:
    """LayerDrop draws even at a rate of 0."""
    try:
        return bool(runner.output_diff(*(runner.forward(conditions=end) for end in ends)).any())
    except Exception:
        return True


def _probe_for_leaks_again(found: Probed, conditions: Conditions, cuts: list[Tensor]) -> None:
    """Only a leak counts here: with every layer or token dropped, the controls are bound to fail."""
    runner = found.runner
    effort = found.effort

    def if_leaks(evidence: Evidence) -> Evidence:
        return evidence if evidence.outcome == "leaks" else Evidence(evidence.probe, "skipped")

    def gradient() -> Evidence:
        graph = runner.forward(conditions=conditions, graph=True)
        return _gradient(runner, graph, effort, cuts, stop_early=False)

    def swap() -> Evidence:
        return _swap(runner, runner.forward(conditions=conditions), effort.swap, cuts[: effort.swap_cuts], settle=True)

    for name, run in (("gradient", gradient), ("swap", swap)):
        if not found.leaks:
            found.attempt(name, run)
            found.evidence[-1] = if_leaks(found.evidence[-1])


def _failure(probe: str, error: Exception) -> Evidence:
    if isinstance(error, BatchRefused):
        reason = finding("model-refused", f"The model refused this batch. {error}")
    elif isinstance(error, CannotProbe):
        reason = finding("cannot-probe", str(error))
    elif out_of_memory(error):
        reason = finding("out-of-memory", "The probes ran out of memory. Use shorter rows, or fewer in the batch.")
    else:
        reason = finding("probe-failed", f"The {probe} probe could not finish. {quote(error)}")
    return Evidence.from_findings(probe, [reason])

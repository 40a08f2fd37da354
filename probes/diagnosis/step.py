"""A training step, and the one function that gives it a verdict.

`check`, `survey`, `capture` and the trainers each build a `Step`, and call `judge_step`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from torch import nn

from ..checks.decide import apply_strict
from ..checks.options import Options
from ..checks.outputs import LOSS_NOT_COVERED
from ..codes import finding
from ..errors import CannotProbe
from ..evidence import Evidence
from ..loss.gap import add_gap
from ..loss.objective import objective_of
from ..loss.probe import probe_loss
from ..loss.result import LossResult
from ..measures import stand_in
from ..progress import Agenda
from ..results import Result
from ..runtime.call import FEW, Call
from ..runtime.distributed.lockstep import current, from_every_rank, from_leader, in_step, is_following
from ..runtime.distributed.replicas import on_each_replica
from ..runtime.distributed.sharding import is_sharded
from ..runtime.last_hidden_state import up_to_last_hidden_state
from .examine import SurveyCache, examine
from .few_neighbours import faulty_neighbours
from .merge import CallResult, merge_results, worst_verdict
from .mistaken_tree import as_tree, is_cut_at_forks, told_of_lost_prefixes, told_of_the_tree


@dataclass(frozen=True)
class StepCall:
    """One model call of a step."""

    #: None if its examples could not be found.
    call: Call | None
    #: None where the call is all there is, as in `check`.
    name: str | None = None
    #: What is known of it before probing, such as the replay control. It counts towards the verdict.
    known: Sequence[Evidence] = ()
    #: Whether gradients were on.
    trained: bool = True
    #: Whether the step trains on the loss that the model returns, if it returns one.
    trains_returned_loss: bool = True
    #: Whether a gradient was seen to reach its last hidden state.
    got_gradient: bool = False
    #: False for a fused head, which returns only the loss.
    has_logits: bool = True
    #: Calls with equal keys are probed once.
    repeat_key: Hashable = None


@dataclass(frozen=True)
class Step:
    """The model calls of one training or evaluation step, and its loss."""

    name: str
    calls: Sequence[StepCall]
    #: What is known of the rest of the step, such as how sure its boundaries are. It counts towards the verdict.
    known: Sequence[Evidence] = ()
    #: What the step's own loss showed, where that is worked out outside the model.
    loss: LossResult | None = None
    #: Whether `loss` was run again on the examples unpacked. Otherwise its backward pass was only watched.
    loss_was_rerun: bool = False
    #: Whether the step trains, so that a loss which could not be probed is a gap.
    expects_loss: bool = False


def judge_step(step: Step, options: Options, cache: SurveyCache | None = None) -> Result:
    """Probe every call of the step and every loss that it trains on, and merge the results.

    Where flat lengths show a fault in a batch that looks like a tree, it is judged as that tree.
    """
    trees = [None if step_call.call is None else as_tree(step_call.call) for step_call in step.calls]
    tree = next((call for call in trees if call is not None), None)
    if tree is None or (current() is not None and not is_following()):
        return _judge_step(step, options, cache)
    flat = _judge_step(step, replace(options, diagnose=False, explain=False), None)
    pairs = zip(step.calls, trees, strict=True)
    if flat.status != 1 and any(old.call and new and is_cut_at_forks(old.call, new.layout) for old, new in pairs):
        return told_of_lost_prefixes(flat, tree.layout)
    if flat.status != 1:
        return flat
    calls = [replace(old, call=new or old.call) for old, new in zip(step.calls, trees, strict=True)]
    as_trees = replace(step, calls=calls, loss=None, expects_loss=step.expects_loss or step.loss is not None)
    return told_of_the_tree(_judge_step(as_trees, options, None), tree.layout)


def _judge_step(step: Step, options: Options, cache: SurveyCache | None) -> Result:
    step = _on_faulty_neighbours(step, options)
    returns_loss = step.loss is None and any(step_call.trains_returned_loss for step_call in step.calls)
    with Agenda({"": 1, "probing the loss": 0.3 if returns_loss else 0}) as agenda:
        agenda.begin("")
        results = _examine_calls(step, options, cache)
        if step.loss is not None and step.loss_was_rerun:
            add_gap(step.loss, worst_verdict(results))
        agenda.begin("probing the loss")
        losses = _losses(step, results, options)
    known = [*step.known, *(loss.evidence for loss in losses[1:])]
    if step.expects_loss and not losses:
        known.append(Evidence.from_findings("step", coverage=[LOSS_NOT_COVERED]))
    result = merge_results(
        step.name,
        results,
        losses[0] if losses else None,
        known,
        loss_covers_outputs=step.loss_was_rerun,
        quote_tokens=options.explain,
    )
    return apply_strict(result) if options.strict else result


def _on_faulty_neighbours(step: Step, options: Options) -> Step:
    """Return the step on a few of its examples, where it is one slow call and those show a leak."""
    step_call, *others = step.calls or [StepCall(None)]
    if others or step_call.call is None or step.loss is not None:
        return step
    shorter = faulty_neighbours(step_call.call, options)
    if shorter is None:
        return step
    call, note = shorter
    return replace(step, calls=[replace(step_call, call=call, known=[*step_call.known, note])])


def all_ranks_together(model: nn.Module, name: str, work: Callable[[], Result]) -> Result:
    """Run `work` in lockstep. Where a sharded model's ranks part ways in it, each gets the reason instead."""
    try:
        with in_step(model):
            return work()
    except CannotProbe as reason:
        return Result(name, "inconclusive", [finding(reason.code, str(reason))])


def _examine_calls(step: Step, options: Options, cache: SurveyCache | None) -> list[CallResult]:
    """Probe each distinct call. Figures are gathered for the first, and for any other that is at fault."""
    if len(step.calls) > 1:  # A call may well take the examples one at a time.
        options = replace(options, known_unpacked=True)
    by_key: dict[Hashable, Result] = {}
    for step_call in step.calls:
        if step_call.repeat_key in by_key:
            continue
        has_figures = any(result.evidence for result in by_key.values())
        explain = options.explain and not has_figures
        result = _examine_call(step, step_call, replace(options, explain=explain), cache)
        if options.explain and has_figures and result.status:
            result = _examine_call(step, step_call, options, cache)
        by_key[step_call.repeat_key] = result
    return [CallResult(call.name, by_key[call.repeat_key], call.trained) for call in step.calls]


def _examine_call(step: Step, step_call: StepCall, options: Options, cache: SurveyCache | None) -> Result:
    call = step_call.call
    if call is None:
        message = "Its tokens are not those of the known examples, and nothing shows where its own examples end."
        fix = "Check that call with probes.check, and give it the lengths."
        return Result(step.name, "inconclusive", [finding("boundaries-unknown", message, fix=fix)])
    known = list(step_call.known)
    options = replace(options, pooled_elsewhere=step.loss is not None and step.loss.pools_hidden_states(call))
    if not step_call.has_logits and _can_skip_fused_head(call, step.loss, options):
        call = up_to_last_hidden_state(call)
        used = f"the loss checked on the whole batch, and all else on {FEW} neighbouring examples"
        known.append(Evidence.from_findings("outputs", coverage=[stand_in("the fused head", used)]))
    return examine(call, step.name, options, known=known, cache=cache)


def _can_skip_fused_head(call: Call, loss: LossResult | None, options: Options) -> bool:
    """Return whether the probes may stop at the last hidden state. A fused head doubles a backward pass's cost."""
    if is_sharded(call.model):  # Its forward must not be broken off.
        return False
    if not call.is_large or options.strict:
        return False
    if loss is None or not loss.clears_head_of(call):
        return False
    try:
        return bool(examine(call.on_few_examples(), "", replace(options, quick=True, diagnose=False, explain=False)))
    except Exception:  # The model may refuse a batch that it did not collate.
        return False


def _losses(step: Step, results: list[CallResult], options: Options) -> list[LossResult]:
    """Return what is known of each loss that the step may train on, the faulty first."""
    losses = []
    all_are_returned = True
    for step_call, probed in zip(step.calls, results, strict=True):
        if step_call.call is not None and step_call.trains_returned_loss:
            loss = _probe_returned_loss(step_call.call, probed.result, options)
            if loss is not None:
                losses.append(loss)
        elif step_call.got_gradient:
            all_are_returned = False
    if step.loss is not None:
        codes = {code for loss in losses for code in loss.codes}
        if not losses or not all_are_returned or step.loss.codes - codes:
            losses.append(step.loss)
    return sorted(losses, key=lambda loss: not loss.has_error)


def _probe_returned_loss(call: Call, result: Result, options: Options) -> LossResult | None:
    """Run the loss probe on what the model itself returns. None if it returns no loss, or could not be called."""
    has_loss = bool(result.measures.get("returns_loss")) and "non-finite" not in result.codes
    any_rank_has_loss = any(from_every_rank(has_loss)) if current() else has_loss
    if not any_rank_has_loss:
        return None

    def probe(replica: Call) -> LossResult:
        loss = probe_loss(objective_of(replica), int(options.seed), quick=options.quick)
        add_gap(loss, from_leader(result.verdict, replica.tokens.device))
        return loss

    try:
        losses = on_each_replica(call, lambda replica: replica.run_preserving_state(lambda: probe(replica)))
    except CannotProbe:  # The call's own result says why.
        return None
    if not has_loss:
        return None
    return min(losses, key=lambda loss: (not loss.has_error, loss.run is not None))

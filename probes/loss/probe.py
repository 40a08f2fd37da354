"""The loss probe: is each example trained as it would be unpacked?"""

from collections.abc import Mapping

from ..codes import finding
from ..errors import CannotProbe, quote
from ..layout.align import Tokens
from ..measures import SOURCE_LABELS, THE_LOSS, UNPACKED_LOSS, Coverage, not_covered, percent, probed, stand_in
from ..runtime.rounding import COARSEST, too_coarse
from .against_unpacked import check_against_unpacked
from .example_weights import is_a_plain_sum
from .loss_mask import check_loss_mask, check_unpacked_mask
from .objective import ExpectedLossMask, Objective
from .reference import LossReference, UnpackedRuns
from .rerun import LossRunner
from .result import LossResult
from .target_swaps import shifted_targets_that_cross
from .token_grads import LossRun
from .token_weights import count_trained_padding, summed_with_a_neighbour, trained_on_next_example
from .tree_weights import check_tree, keep_weights_for_figure, report_shared_tokens


def probe_loss(objective: Objective, seed: int, *, quick: bool, past_detach: bool = False) -> LossResult:
    """Run the loss packed and, unless `quick`, unpacked, and compare each token's gradient.

    `past_detach` also follows heads that are trained on a detached copy of the last hidden state.
    """
    result = LossResult()
    runner = LossRunner(objective, seed, past_detach=past_detach)
    try:
        run = runner.packed
        if not run.is_finite:
            return LossResult(findings=[finding("non-finite", "The gradient of the loss holds NaN or infinity.")])
        if not run.roles_with_grad and run.is_packed:
            raise CannotProbe("It sends no gradient to any token of this batch.")
        result.run = run
        if run.has_a_tree and not objective.can_unpack_a_tree:
            return _read_trees(result, run, objective.temperature, objective.expected_masks)
        unpacked = UnpackedRuns(runner)
        result.unpacked = unpacked
        if run.is_packed and not quick:
            result.reference = unpacked.best
        if run.has_a_tree:
            _run_tree_checks(result, unpacked)
        else:
            _run_checks(result, unpacked)
        result.coverage += _coverage(result, unpacked, quick=quick)
    except Exception as error:  # The user's loss may raise anything.
        cause = str(error) if isinstance(error, CannotProbe) else quote(error)
        reason = f"The loss could not be probed. {cause}"
        findings = [finding("loss-not-probed", reason), *result.findings]
        return LossResult(findings=findings, coverage=[not_covered(THE_LOSS, reason)])
    return result


def read_loss(run: LossRun) -> LossResult:
    """Check a loss from the gradients of its one real run, where it cannot be run again."""
    result = LossResult(run)
    if run.has_a_tree:
        return _read_trees(result, run, 1.0, {})
    _check_targets(result, run, temperature=1.0)
    _check_offsets(result, run, temperature=1.0)
    note = "Its gradient was read as it ran. It cannot be run again on the examples unpacked."
    result.coverage += [probed("the loss at the boundaries", note), not_covered(UNPACKED_LOSS, note)]
    return result


def _read_trees(
    result: LossResult, run: LossRun, temperature: float, masks: Mapping[Tokens, ExpectedLossMask], clips: bool = False
) -> LossResult:
    for forward in run.forwards:
        if forward.hidden is None or forward.trained.any():
            result.coverage += check_tree(result, forward, temperature, masks, clips=clips)
    _check_padding(result, run, temperature)
    return result


def _run_tree_checks(result: LossResult, unpacked: UnpackedRuns) -> None:
    """Compare a tree with its examples unpacked. Where that does not clear it, read the targets at its forks."""
    objective = unpacked.objective
    run = unpacked.runner.packed
    reference = result.reference
    if reference is None or not reference.clears(run):
        _read_trees(result, run, objective.temperature, objective.expected_masks, objective.on_rollouts)
    else:
        for forward in (forward for forward in run.forwards if forward.role == run.forwards[0].role):
            keep_weights_for_figure(result, forward, objective.temperature)
    if reference is None:
        return
    if not reference.run.has_a_tree and not result.has_error:
        report_shared_tokens(result, run, reference.wrong)
    check_against_unpacked(result, unpacked, reference)
    if reference.run.is_packed or reference.kind == "stock":
        return
    if objective.on_rollouts:
        check_unpacked_mask(result, objective, reference.run)
    else:
        check_loss_mask(result, objective, reference.run)


def _run_checks(result: LossResult, unpacked: UnpackedRuns) -> None:
    runner = unpacked.runner
    objective = runner.objective
    run = runner.packed
    reference = result.reference
    is_cleared = reference is not None and reference.clears(run)
    # A reference whose labels were cut out of the pack inherits the pack's targets, so it cannot clear them.
    if not (is_cleared and objective.from_source):
        _check_targets(result, run, objective.temperature)
    if run.is_packed and not objective.from_source:
        result.report_crossing(shifted_targets_that_cross(runner))
    if reference is not None:
        check_against_unpacked(result, unpacked, reference)
    if not is_cleared and not objective.on_rollouts:
        _check_offsets(result, run, objective.temperature)
    if not objective.on_rollouts:
        check_loss_mask(result, objective, run)
    elif reference is not None:
        check_unpacked_mask(result, objective, reference.run)


def _check_targets(result: LossResult, run: LossRun, temperature: float) -> None:
    """Report tokens that are trained on the next example, or on padding."""
    result.report_crossing(key for forward in run.forwards for key in trained_on_next_example(forward, temperature))
    _check_padding(result, run, temperature)


def _check_padding(result: LossResult, run: LossRun, temperature: float) -> None:
    padding = sum(count_trained_padding(forward, temperature) for forward in run.forwards)
    if padding:
        message = f"The loss trains {padding} padding token(s)."
        result.findings.append(finding("loss-on-padding", message, fix="Set the labels of padding to -100."))


def _check_offsets(result: LossResult, run: LossRun, temperature: float) -> None:
    for forward in run.forwards:
        result.report_wrong_offsets(summed_with_a_neighbour(forward, temperature))


def _coverage(result: LossResult, unpacked: UnpackedRuns, *, quick: bool) -> list[Coverage]:
    if not unpacked.runner.packed.is_packed:
        return [probed(THE_LOSS, "Nothing is packed, and no token is trained across two rows.")]
    if quick:
        return [
            probed("the loss at the boundaries", "No example is trained on the next one."),
            not_covered(THE_LOSS, "The quick check does not compare it with the examples unpacked."),
        ]
    if result.reference is None:
        return _coverage_by_reordering(unpacked)
    return _coverage_by_reference(result, unpacked, result.reference)


def _coverage_by_reference(result: LossResult, unpacked: UnpackedRuns, reference: LossReference) -> list[Coverage]:
    resolution = unpacked.runner.resolution
    note = f"Each token's gradient was compared with the examples {reference.description}"
    coverage = [probed(THE_LOSS, f"{note}, to within {percent(resolution)}.")]
    if resolution > COARSEST:
        coverage.append(too_coarse("each token's gradient against unpacked", resolution))
    if not result.findings:
        if reference.kind == "alone" and is_a_plain_sum(unpacked, reference):
            note = (
                "It sums over the examples, where a mean is usual. That may be meant, or come from dividing by the "
                "number of rows."
            )
            coverage.append(not_covered("the scale of the loss", note))
        if unpacked.departs_from_stock:
            note = "Its gradient differs from that of the library's own trainer, packed or not."
            coverage.append(not_covered("whether the loss is meant to differ from the stock trainer's", note))
    if not unpacked.objective.from_source:
        coverage.append(stand_in(SOURCE_LABELS, "the batch's own labels for each example alone"))
    return coverage


def _coverage_by_reordering(unpacked: UnpackedRuns) -> list[Coverage]:
    """Show that a loss which cannot be run unpacked does not depend on the order of the pack, or else raise."""
    why = "It gives no gradient then" if unpacked.failure is None else f"It fails then ({quote(unpacked.failure)})"
    reordered = unpacked.reordered()
    if reordered is None or not unpacked.matches(reordered):
        raise CannotProbe(f"It has to be run on the examples unpacked. {why}.")
    return [
        probed(THE_LOSS, "Each token's gradient is the same with the examples in reverse order."),
        not_covered(UNPACKED_LOSS, f"{why}."),
    ]

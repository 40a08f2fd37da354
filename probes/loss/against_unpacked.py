"""Turning the differences between the packed run and its reference into findings.

What differs decides which:

- An example's last token is trained only in the pack: the loss crosses a boundary.
- Some tokens differ beyond one common factor: others are trained, or summed at the wrong offsets. If reversing and
  rotating the pack changes nothing, the loss only looks at the whole batch, which is a warning.
- Only that factor differs: other weights, a warning. If they change with the order or change sign, scores are mixed up.
"""

import torch

from ..codes import finding
from ..measures import probed
from ..runtime.labels import end_tokens
from .compare import compare
from .example_weights import check_weights
from .loss_mask import all_at_edges
from .reference import LossReference, UnpackedRuns
from .rerun import LossRunner
from .result import LossResult
from .target_swaps import misaligned_with_teacher
from .thresholds import PARALLEL_COSINE
from .token_grads import ExampleKey, LossRun, last_token_mask, to_host


def check_against_unpacked(result: LossResult, unpacked: UnpackedRuns, reference: LossReference) -> None:
    """Add a finding for each way in which the packed run departs from the reference.

    A token gets only its first finding, so the most specific checks come first.
    """
    runner = unpacked.runner
    _report_extra_last_tokens(result, runner.packed, reference.comparison.extra_last_tokens)
    if runner.packed.has_bypass_term:
        _check_bypass_term(result, unpacked)
    weights_finding = check_weights(result, unpacked, reference)
    if "loss-crosses-boundary" in result.codes:  # What is left of a head that looks further ahead is the same fault.
        for key, mask in reference.wrong.items():
            if key in result.marked:
                result.marked[key] = result.marked[key] | mask

    # A loss may look at the whole batch on purpose. If so, the order of the pack makes no difference to it.
    may_be_meant = reference.kind == "alone" if reference.wrong else weights_finding is not None
    reordered = unpacked.reordered(reference.groups) if may_be_meant else None
    if reference.wrong:
        same_in_any_order = reordered is not None and not reordered.wrong
        _report_wrong_tokens(result, runner, reference, same_in_any_order=same_in_any_order)
    _check_pairing(result, unpacked, reference)
    if reordered is not None and not result.has_error:
        _check_weights_keep_to_examples(result, runner, reordered)
    if weights_finding is not None and not result.has_error:
        result.findings.append(weights_finding)


def _report_extra_last_tokens(result: LossResult, packed: LossRun, keys: list[ExampleKey]) -> None:
    with_successor = {key for forward in packed.forwards for key in forward.keys_with_successor}
    result.report_crossing(key for key in keys if key in with_successor)


def _check_bypass_term(result: LossResult, unpacked: UnpackedRuns) -> None:
    """Check a term that goes round the last hidden state. One taken over the batch is no fault of the packing."""
    runner = unpacked.runner
    alone = unpacked.alone
    if alone is None:
        return
    comparison = compare(runner.packed, alone.run, bypass=True)
    _report_extra_last_tokens(result, runner.packed, comparison.extra_last_tokens)
    if not runner.wrong_tokens(comparison, bypass=True) or result.findings:
        return
    term = "A term of the loss that does not pass through the last hidden state, such as a router's balance loss,"
    if _couples_rows(unpacked, alone):
        note = f"{term} is taken over the whole batch. It couples the examples of an unpacked batch too."
        result.coverage.append(probed("the auxiliary loss", note))
    else:
        message = f"{term} is taken over the whole row, so each example's gradient depends on the others."
        result.findings.append(
            finding("loss-couples-examples", message, fix="Compute that term for each example separately.")
        )


def _couples_rows(unpacked: UnpackedRuns, alone: LossReference) -> bool:
    """Return whether an example that has a row to itself, with no padding, still gets another gradient than alone."""
    if unpacked.padded is None:
        return False
    run = unpacked.padded.run
    full_rows = {key for forward in run.forwards for key in forward.keys if len(key.example) == forward.ids.shape[1]}
    moved = unpacked.runner.wrong_tokens(compare(run, alone.run, bypass=True), bypass=True)
    return not full_rows.isdisjoint(moved)


def _report_wrong_tokens(
    result: LossResult, runner: LossRunner, reference: LossReference, *, same_in_any_order: bool
) -> None:
    """Report the tokens whose gradient differs from the reference's, beyond their example's weight."""
    wrong = reference.wrong
    if same_in_any_order and not _is_a_slip_of_the_mask(runner, reference):
        message = (
            "The gradient at {count} token(s) of {examples} depends on the rest of the batch, whatever its order. "
            "That may be meant, as when the loss picks the hardest tokens, or each of two terms takes its own mean."
        )
        result.report("loss-couples-examples", wrong, message)
        return

    cosines = []
    for key in wrong:
        packed_grad = runner.packed.grads[key].grad.double()
        unpacked_grad = reference.run.grads[key].grad.double()
        cosines.append(torch.cosine_similarity(packed_grad, unpacked_grad, eps=1e-300))
    reweighted = {}
    for key, cosine in zip(wrong, to_host(cosines), strict=True):
        reweighted[key] = wrong[key] & (cosine.abs() > PARALLEL_COSINE)
    if not (runner.packed.has_a_tree and result.has_error):  # A target that a fork lacks changes a shared weight too.
        result.report_wrong_offsets(reweighted)

    message = (
        "At {count} token(s) of {examples}, the loss gives a different gradient packed than unpacked. They should "
        "match."
    )
    fix = "Check that the labels, masks and offsets of each example move with it into the pack."
    result.report("loss-trains-other-tokens", wrong, message, fix=fix)


def _is_a_slip_of_the_mask(runner: LossRunner, reference: LossReference) -> bool:
    """Return whether the wrong tokens all lie at edges of the loss mask, and some are trained on one side only."""
    packed = runner.packed
    expected_masks = runner.objective.expected_masks
    expected = {}
    is_one_sided = False
    for key, mask in reference.wrong.items():
        trained_on_one_side = packed.grads[key].trained != reference.run.grads[key].trained
        is_one_sided |= bool((mask & trained_on_one_side).any())
        if key.example in expected_masks:
            expected[key] = expected_masks[key.example].trained
        else:
            expected[key] = ~last_token_mask(key)
    return is_one_sided and all_at_edges(reference.wrong, expected, end_tokens(packed.forwards[0].call))


def _check_pairing(result: LossResult, unpacked: UnpackedRuns, reference: LossReference) -> None:
    """Report mix-ups that any order of the pack shares, such as scores that were sorted and not sorted back."""
    runner = unpacked.runner
    keys = []
    if reference.run.is_packed:
        keys += reference.comparison.opposite_signs
    if unpacked.stock is not None and not unpacked.stock.wrong:
        keys += unpacked.stock.comparison.opposite_signs
    message = (
        "Packed, the gradient of {examples} has the opposite sign to unpacked, so the loss has mixed up their scores."
    )
    fix = "Put the scores back in the batch's order before pairing them."
    result.report("loss-wrong-offsets", runner.packed.trained_tokens(keys), message, fix=fix)

    if reference.kind == "alone" and not result.has_error:
        message = "The loss compares {count} token(s) of {examples} with the teacher's output for another token."
        fix = "Unpack the teacher's outputs at the same offsets as the student's."
        result.report("loss-wrong-offsets", misaligned_with_teacher(runner), message, fix=fix)


def _check_weights_keep_to_examples(result: LossResult, runner: LossRunner, reordered: LossReference) -> None:
    """Report the examples whose weight changes with their place in the row."""
    if _row_contents(runner.packed) != _row_contents(reordered.run):
        return
    if not runner.exceeds_rounding(reordered.comparison.spread):
        return
    moved = [key for key, ratio in reordered.comparison.ratios.items() if runner.exceeds_rounding(abs(ratio - 1))]
    message = (
        "The weight of {examples} in the loss changes with the order of the pack, "
        "so something is summed at the wrong offsets."
    )
    fix = "Check the offsets of every sum, the reference's too."
    result.report("loss-wrong-offsets", runner.packed.trained_tokens(moved), message, fix=fix)


def _row_contents(run: LossRun) -> set[frozenset[ExampleKey]]:
    return {frozenset(row) for forward in run.forwards for row in forward.rows}

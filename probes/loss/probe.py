"""The loss probe: is each example trained as it would be unpacked?"""

import torch
from torch import Tensor

from ..codes import finding
from ..errors import CannotProbe, quote
from ..measures import THE_LOSS, not_covered, probed, stand_in
from ..runtime.labels import end_tokens
from ..runtime.rounding import COARSEST, too_coarse
from .boundaries import summed_with_a_neighbour, trained_on_next_example, trained_on_padding
from .comparing import compare
from .fetching import fetched
from .floor import Floor
from .objective import Objective
from .result import REFERENCES, LossResult
from .running import LossRunner
from .shifted import shifted_targets_that_cross
from .source import against_source, at_edges
from .teachers import taught_from_elsewhere
from .token_grads import Key, LossRun
from .unpacked import Reference, Unpacked
from .weights import is_a_plain_sum, uneven_weights


def probe_loss(objective: Objective, seed: int, *, quick: bool, past_detach: bool = False) -> LossResult:
    """`past_detach` also follows heads that are trained on a detached copy of the last hidden state."""
    judged = LossResult()
    runner = LossRunner(objective, seed, past_detach=past_detach)
    try:
        run = runner.packed
        floor = Floor(runner)
        if not run.is_finite:
            judged.findings.append(finding("non-finite", "The gradient of the loss holds NaN or infinity."))
            return judged
        if not run.roles_with_grad and run.is_packed:
            raise CannotProbe("It sends no gradient to any token of this batch.")
        judged.run = run
        judged.unpacked = Unpacked(runner, floor)
        if run.is_packed and not quick:
            judged.reference = judged.unpacked.best
        _judge(judged, judged.unpacked, quick=quick)
    except Exception as error:
        reason = f"The loss could not be probed. {error if isinstance(error, CannotProbe) else quote(error)}"
        failed = [finding("loss-not-probed", reason), *judged.findings]
        return LossResult(findings=failed, coverage=[not_covered(THE_LOSS, reason)])
    return judged


def read_loss(run: LossRun) -> LossResult:
    """What can be told of a loss that ran once, and cannot be run again."""
    judged = LossResult(run)
    _at_boundaries(judged, 1.0)
    _at_offsets(judged, 1.0)
    note = "Its gradient was read as it ran. It cannot be run again on the examples unpacked."
    judged.coverage += [probed("the loss at the boundaries", note), not_covered("the loss against unpacked", note)]
    return judged


def _judge(judged: LossResult, unpacked: Unpacked, *, quick: bool) -> None:
    runner = unpacked.runner
    reference = judged.reference
    run = unpacked.runner.packed
    cleared = reference is not None and reference.clears(run)
    if not (cleared and runner.objective.from_source):
        _at_boundaries(judged, runner.objective.temperature)
    if run.is_packed and not runner.objective.from_source:
        _tell_crossing(judged, shifted_targets_that_cross(runner, unpacked.floor))
    if reference is not None:
        _against_unpacked(judged, unpacked, reference)
    if not cleared:
        _at_offsets(judged, runner.objective.temperature)
    against_source(judged, runner.objective)

    if not run.is_packed:
        judged.coverage.append(probed(THE_LOSS, "Nothing is packed, and no token is trained across two rows."))
    elif quick:
        judged.coverage.append(probed("the loss at the boundaries", "No example is trained on the next one."))
        judged.coverage.append(not_covered(THE_LOSS, "The quick check does not run it on the examples unpacked."))
    elif reference is None:
        _without_reference(judged, unpacked)
    else:
        note = f"Each token's gradient was compared with the examples {REFERENCES[reference.kind]}"
        resolution = unpacked.floor.resolution
        judged.coverage.append(probed(THE_LOSS, f"{note}, down to {resolution:.0e} of it."))
        if resolution > COARSEST:
            judged.coverage.append(too_coarse("each token's gradient against unpacked", resolution))
        if reference.kind == "alone" and not judged.findings and is_a_plain_sum(unpacked, reference):
            note = "It adds the examples up. That may be meant, or come of dividing by the number of rows."
            judged.coverage.append(not_covered("the scale of the loss", note))
        if unpacked.departs_from_stock and not judged.findings:
            note = "It teaches these examples otherwise than the library's own trainer does, packed or not."
            judged.coverage.append(not_covered("whether the loss is meant to differ from the stock trainer's", note))
        if not runner.objective.from_source:
            judged.coverage.append(stand_in("the source's labels", "the batch's own labels for each example alone"))


def _last_tokens(keys: list[Key]) -> dict[Key, Tensor]:
    return {key: torch.arange(len(key.example)) == len(key.example) - 1 for key in keys}


def _tell_crossing(judged: LossResult, keys: list[Key]) -> None:
    message = "The loss trains the end of {examples} on the example that follows."
    fix = "Leave out every target that lies in another example, in each head of the loss."
    judged.report("loss-crosses-boundary", _last_tokens(keys), message, fix=fix)


def _tell_offsets(judged: LossResult, tokens: dict[Key, Tensor]) -> None:
    message = "The loss sums at the wrong offsets: {count} token(s) of {examples} get another example's weight."
    judged.report("loss-wrong-offsets", tokens, message, fix="Split the sums where the shifted targets change example.")


def _at_boundaries(judged: LossResult, temperature: float) -> None:
    assert judged.run is not None
    forwards = judged.run.forwards
    _tell_crossing(judged, [key for forward in forwards for key in trained_on_next_example(forward, temperature)])
    padded = sum(trained_on_padding(forward, temperature) for forward in forwards)
    if padded:
        message = f"The loss trains {padded} padding token(s)."
        fix = "Set the labels of padding to -100."
        judged.findings.append(finding("loss-on-padding", message, fix=fix))


def _at_offsets(judged: LossResult, temperature: float) -> None:
    assert judged.run is not None
    for forward in judged.run.forwards:
        _tell_offsets(judged, summed_with_a_neighbour(forward, temperature))


def _against_unpacked(judged: LossResult, unpacked: Unpacked, reference: Reference) -> None:
    run = unpacked.runner.packed
    floor = unpacked.floor
    followed = {key for forward in run.forwards for row in forward.rows for key in row[:-1]}
    _tell_crossing(judged, [key for key in reference.comparison.ends if key in followed])
    if run.goes_below and (alone := unpacked.alone) is not None:
        below = compare(run, alone.run, below=True)
        _tell_crossing(judged, [key for key in below.ends if key in followed])
        if floor.wrong(below, below=True) and not judged.findings:
            _tell_coupling(judged, unpacked, alone)
    uneven = uneven_weights(judged, unpacked, reference)
    if "loss-crosses-boundary" in judged.codes:  # What is left of a head that looks further ahead is the same fault.
        crossing = {key: tokens for key, tokens in reference.wrong.items() if key in judged.marked}
        judged.marked |= {key: tokens | judged.marked[key] for key, tokens in crossing.items()}
    in_doubt = reference.kind == "alone" if reference.wrong else uneven
    turned = unpacked.reordered(reference.groups) if in_doubt else None
    if reference.wrong:
        _tell_wrong(judged, unpacked.objective, reference, by_place=turned is None or bool(turned.wrong))
    _against_its_partner(judged, unpacked, reference)
    if (
        not judged.has_error
        and turned is not None
        and _same_rows(run, turned.run)
        and floor.exceeds(turned.comparison.spread)
    ):
        message = (
            "The weight of {examples} in the loss changes with the order of the pack, "
            "so something is summed at the wrong offsets."
        )
        ratios = turned.comparison.ratios
        moved = {key: run.grads[key].trained for key in ratios if floor.exceeds(abs(ratios[key] - 1))}
        judged.report("loss-wrong-offsets", moved, message, fix="Check the offsets of every sum, the reference's too.")
    if uneven and not judged.has_error:
        judged.findings.append(uneven)


def _tell_coupling(judged: LossResult, unpacked: Unpacked, alone: Reference) -> None:
    """Warn of a term that is taken over the row. One that is taken over the batch is no fault of the packing."""
    term = "A term of the loss that does not pass through the last hidden state, such as a router's balance loss,"
    if _couples_rows(unpacked, alone):
        note = f"{term} is taken over the whole batch. It couples the examples of an unpacked batch too."
        judged.coverage.append(probed("the auxiliary loss", note))
    else:
        message = f"{term} is taken over the whole row: what it teaches an example depends on the others."
        judged.findings.append(finding("loss-couples-examples", message, fix="Take it for each example."))


def _couples_rows(unpacked: Unpacked, alone: Reference) -> bool:
    """Whether an example that has a row to itself, with no padding, still gets another gradient than alone."""
    if unpacked.in_rows is None:
        return False
    padded = unpacked.in_rows.run
    unpadded = {key for forward in padded.forwards for key in forward.keys if len(key.example) == forward.ids.shape[1]}
    moved = unpacked.floor.wrong(compare(padded, alone.run, below=True), below=True)
    return not unpadded.isdisjoint(moved)


def _against_its_partner(judged: LossResult, unpacked: Unpacked, reference: Reference) -> None:
    """Mix-ups that any order of the pack shares, such as scores that were sorted and not sorted back."""
    run = unpacked.runner.packed
    stock = unpacked.stock
    keys = reference.comparison.reversed if reference.run.is_packed else []
    keys += stock.comparison.reversed if stock is not None and not stock.wrong else []
    message = "The loss pushes {examples} the other way than it does unpacked, so it has mixed up their scores."
    fix = "Put the scores back in the batch's order before pairing them."
    judged.report("loss-wrong-offsets", {key: run.grads[key].trained for key in keys}, message, fix=fix)
    if reference.kind == "alone" and not judged.has_error:
        message = "The loss holds {count} token(s) of {examples} against a teacher's output for another token."
        fix = "Unpack the teacher's outputs at the same offsets as the student's."
        judged.report("loss-wrong-offsets", taught_from_elsewhere(unpacked.runner, unpacked.floor), message, fix=fix)


def _same_rows(first: LossRun, second: LossRun) -> bool:
    rows = [{frozenset(row) for forward in run.forwards for row in forward.rows} for run in (first, second)]
    return rows[0] == rows[1]


def _tell_wrong(judged: LossResult, objective: Objective, reference: Reference, *, by_place: bool) -> None:
    """`by_place` says that another order of the same examples is taught something else again."""
    assert judged.run is not None
    ours = judged.run.grads
    theirs = reference.run.grads
    wrong = reference.wrong
    ends = end_tokens(judged.run.forwards[0].call)
    wanted = objective.wanted
    usual = {key: ~last for key, last in _last_tokens(list(wrong)).items()}
    usual |= {key: wanted[key.example].trained for key in wrong if key.example in wanted}
    one_sided = {key: tokens & (ours[key].trained != theirs[key].trained) for key, tokens in wrong.items()}
    if not by_place and not (any(map(torch.any, one_sided.values())) and at_edges(wrong, usual, ends)):
        message = (
            "What the loss teaches {count} token(s) of {examples} depends on the rest of the batch, in any order. "
            "That may be meant, as when it picks the hardest tokens, or each of two terms takes its own mean."
        )
        judged.report("loss-couples-examples", wrong, message)
        return
    cosines = [torch.cosine_similarity(ours[key].sent.double(), theirs[key].sent.double(), eps=1e-300) for key in wrong]
    parallel = dict(zip(wrong, map(torch.abs, fetched(cosines)), strict=True))
    _tell_offsets(judged, {key: tokens & (parallel[key] > 0.999) for key, tokens in wrong.items()})
    message = "The loss trains {count} token(s) of {examples} otherwise than it does unpacked."
    fix = "Check that the labels, masks and offsets of each example move with it into the pack."
    judged.report("loss-trains-other-tokens", wrong, message, fix=fix)


def _without_reference(judged: LossResult, unpacked: Unpacked) -> None:
    why = "It teaches nothing then" if unpacked.failure is None else f"It fails then ({quote(unpacked.failure)})"
    turned = unpacked.reordered(None)
    if turned is None or turned.wrong or unpacked.floor.exceeds(turned.comparison.spread):
        raise CannotProbe(f"It has to be run on the examples unpacked. {why}.")
    judged.coverage.append(probed(THE_LOSS, "Each token's gradient is the same with the examples in reverse order."))
    judged.coverage.append(not_covered("the loss against unpacked", f"{why}."))

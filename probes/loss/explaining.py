"""Behaviour decides, and the label audit explains; and what the gap to unpacked comes of."""

import torch

from ..codes import finding
from ..errors import out_of_memory, quote
from ..measures import WEIGHT_GRADIENTS, Coverage, not_covered
from ..results import Finding, Verdict
from ..runtime.labels import end_tokens
from ..runtime.rounding import COARSEST, too_coarse
from .gap import Gap, measure_gap
from .probe import probe_loss
from .result import LossResult
from .running import LossRunner
from .token_grads import LossRun

_CAUSES = {
    "loss-crosses-boundary": "labels across boundaries",
    "loss-wrong-offsets": "sums at the wrong offsets",
    "loss-trains-other-tokens": "other tokens being trained",
    "loss-on-padding": "labels on padding",
    "loss-weights": "the other weights",
    "loss-couples-examples": "a term that is taken over several examples",
}
#: A gap of more than this share, with the loss and the outputs in agreement, is a fault of the backward pass.
_PLAINLY_WRONG = 1e-2


def is_borne_out(audited: Finding, judged: LossResult) -> bool:
    """Whether the loss does what this finding of the label audit expects of it. Other findings stand."""
    run = judged.run
    if run is None:
        return True
    if audited.code == "labels-cross-boundary":
        return "loss-crosses-boundary" in judged.codes or _trains_a_last_token(run, judged)
    if audited.code == "labels-on-padding":
        # A decoder's padding shows only in its labels, so labelled padding passes for part of the target.
        return _trains_towards_padding(run) or any(visit.call.has_source for visit in run.visits)
    if audited.code == "eos-labels-lost":
        return not _trains_towards_eos(run)
    return True


def _trains_a_last_token(run: LossRun, judged: LossResult) -> bool:
    """Where there was no unpacked run to go by."""
    lessons = [run.lessons.get(key) for visit in run.visits for row in visit.rows for key in row[:-1]]
    return judged.reference is None and any(lesson.trained[-1] for lesson in lessons if lesson is not None)


def _trains_towards_padding(run: LossRun) -> bool:
    return any((visit.trained & visit.padding.roll(-1)).any() for visit in run.visits)


def _trains_towards_eos(run: LossRun) -> bool:
    for visit in run.visits:
        eos = torch.isin(visit.ids.flatten(), torch.tensor(sorted(end_tokens(visit.call)), dtype=visit.ids.dtype))
        if visit.top is not None and (visit.trained & (eos & ~visit.padding).roll(-1)).any():
            return True
    return False


def add_gap(judged: LossResult, forward: Verdict) -> None:
    """Measure the loss and the gradients against unpacked. `forward` is the verdict on the model calls."""
    if judged.unpacked is None or judged.shown is None or forward in ("unsupported", "inconclusive"):
        return
    whole = not judged.unpacked.objective.calls[0].is_large
    try:
        gap = measure_gap(judged.unpacked, judged.shown, whole=whole, uneven="loss-weights" in judged.codes)
    except Exception as error:
        message = f"The parameter gradients could not be compared with unpacked. {quote(error)}"
        # The loss ran on these same batches with its graph cut, so what failed is the model's backward pass.
        judged.findings.append(finding("loss-gap" if out_of_memory(error) else "loss-not-probed", message))
        judged.coverage.append(not_covered(WEIGHT_GRADIENTS, message))
        return
    if gap is not None and not gap.is_rounding and not judged.has_error and forward == "isolated":
        _look_at_detached_heads(judged, judged.unpacked.runner)
    # A fault that an example has by itself too, or that only its weight shows, leaves no gap to tell of.
    if gap is not None and not (gap.is_rounding and (judged.has_error or forward != "isolated")):
        judged.measures.update({"packed_loss": gap.packed_loss, "unpacked_loss": gap.unpacked_loss})
        if gap.parameter:
            judged.measures.update({"gradient_gap": gap.size, "gradient_floor": gap.floor})
        judged.findings.append(_told(gap, judged, forward))
        judged.coverage += _left_open(gap, judged)


def _left_open(gap: Gap, judged: LossResult) -> list[Coverage]:
    """What a comparison with no clear outcome leaves uncovered."""
    if gap.resolution > COARSEST and not gap.is_real:
        return [too_coarse(WEIGHT_GRADIENTS if gap.parameter else "the loss's value against unpacked", gap.resolution)]
    is_explained = bool(_CAUSES.keys() & judged.codes) or (judged.run is not None and judged.run.goes_below)
    if gap.parameter and not (gap.is_rounding or gap.is_real or is_explained):
        note = f"They differ by {gap.size:.1e} of their size: too much for rounding, too little for proof."
        return [not_covered(WEIGHT_GRADIENTS, note)]
    return []


def _look_at_detached_heads(judged: LossResult, runner: LossRunner) -> None:
    """Such a head sends the hidden state nothing, so only the gap in its own parameters gives it away."""
    again = probe_loss(runner.objective, runner.seed, quick=False, past_detach=True)
    if again.has_error and again.run is not None:
        judged.findings = again.findings
        judged.marked = again.marked
        judged.run = again.run
        judged.reference = again.reference


def _told(gap: Gap, judged: LossResult, forward: Verdict) -> Finding:
    assert judged.run is not None
    message = f"The loss is {gap.packed_loss:.4f} packed and {gap.unpacked_loss:.4f} unpacked"
    if gap.examples:
        message += f" on the first {gap.examples} examples"
    what = "the parameter gradients" if gap.parameter else "the two"
    message += f", and {what} differ by {gap.size:.1e} of their size, beside a rounding floor of {gap.floor:.1e}"
    if gap.is_rounding and gap.resolution > COARSEST:
        return finding("loss-gap", f"{message}. Under so high a floor, the comparison shows nothing.")
    if gap.is_rounding:
        return finding("loss-gap", f"{message}: rounding.")
    causes = {"leaks": ["the leak"], "differs": ["examples that compute differently"]}.get(forward, [])
    causes += [cause for code, cause in _CAUSES.items() if code in judged.codes]
    most = f" It is largest at {gap.parameter}." if gap.parameter and judged.run.goes_below else ""
    if causes:
        return finding("loss-gap", f"{message}. That comes of {' and '.join(causes)}.{most}")
    if judged.run.goes_below:
        why = "One term does not pass through the last hidden state, and its weight beside the others is not judged."
        return finding("loss-gap", f"{message}. {why}{most}")
    if not gap.is_real:
        return finding("loss-gap", f"{message}. That is too much for rounding, too little for proof.")
    if gap.parameter and gap.size > _PLAINLY_WRONG and not gap.pieced and judged.shown and judged.shown.kind != "stock":
        several = judged.unpacked is not None and len(judged.unpacked.objective.batches) > 1
        where = "the backward pass, or the model's call on a later batch," if several else "the backward pass"
        why = f"The outputs and the loss agree, so {where} differs when packed, most at {gap.parameter}."
        return finding("gradients-differ", f"{message}. {why}")
    where = f", most at {gap.parameter}" if gap.parameter else ""
    return finding("loss-gap", f"{message}. That is more than rounding{where}.", severity="warning")

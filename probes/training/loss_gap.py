"""The packed batch's loss and parameter gradients, against those of the same examples unpacked."""

import torch
from torch import nn

from ..codes import finding
from ..evidence.labels import IGNORED, targets
from ..evidence.rounding import DIFFERENT
from ..measures import Measures
from ..models.call import Call
from ..models.noise import HeldDraws
from ..models.state import preserved
from ..packing.modes import SEPARATION_KEYS, Batch
from ..packing.unpacking import alone
from ..results import Finding, Result

#: Keeps float16 gradients from rounding to 0, as a loss scaler would.
_FLOAT16_SCALE = 2.0**8


def measure_gap(call: Call, dtype: torch.dtype, *, gradients: bool) -> Measures | None:
    """None where the model computes no next-token loss of its own."""
    labels, layout = targets(call), call.layout
    if labels is None or call.forward is not None or "shift_labels" in call.batch:
        return None
    counts = layout.per_example(((labels != IGNORED) & (layout.offset > 0)).long()).tolist()
    if not sum(counts):
        return None
    batch = {key: value for key, value in call.batch.items() if key != "num_items_in_batch"}
    scale = _FLOAT16_SCALE if dtype == torch.float16 else 1.0

    def loss_of(given: Batch, weight: float) -> float:
        with preserved(call.model), HeldDraws(), torch.set_grad_enabled(gradients or call.model.training):
            loss = call.invoke(given)["loss"] * weight
            if gradients:
                with torch.autocast(loss.device.type, enabled=False):
                    (loss * scale).backward()
        return float(loss.detach())

    def compare() -> Measures:
        packed, unpacked = loss_of(batch, 1.0), 0.0
        size = _gradient_norm(call.model)
        for tokens, count in zip(layout.tokens, counts, strict=True):
            if count:  # Going on with the opposite sign leaves the difference in `.grad`, with no second copy.
                unpacked -= loss_of(alone(batch, layout, tokens, without=SEPARATION_KEYS), -count / sum(counts))
        gap = Measures(packed_loss=packed, unpacked_loss=unpacked)
        if size:
            gap["gradient_gap"] = _gradient_norm(call.model) / size
        return gap

    return call.borrowing(compare, trainable=True)


def _gradient_norm(model: nn.Module) -> float:
    gradients = [p.grad for p in model.parameters() if p.requires_grad and p.grad is not None]
    return sum(float(gradient.float().norm()) ** 2 for gradient in gradients) ** 0.5


def explain_gap(gap: Measures, dtype: torch.dtype, result: Result) -> Finding:
    message = f"The loss is {gap['packed_loss']:.4f} packed and {gap['unpacked_loss']:.4f} unpacked"
    if "gradient_gap" in gap:
        message += f", and the parameter gradients differ by {gap['gradient_gap']:.1e} of their size"
    reasons = {
        "the leak": result.verdict == "leaks",
        "examples that compute differently": result.verdict == "differs",
        "labels across boundaries": "labels-cross-boundary" in result.codes,
        "labels on padding": "labels-on-padding" in result.codes,
        "the auxiliary routing loss": "auxiliary-loss" in result.codes,
    }
    if causes := [reason for reason, applies in reasons.items() if applies]:
        return finding("loss-gap", f"{message}. That comes of {' and '.join(causes)}.")
    step = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    rounding = max(step**0.5, DIFFERENT * result.measures.get("solo_floor", 0))
    if max(abs(gap["packed_loss"] - gap["unpacked_loss"]), gap.get("gradient_gap", 0)) <= rounding:
        return finding("loss-gap", f"{message}: rounding.")
    why = "The outputs agree, so look at how the loss weights its tokens."
    return finding("loss-gap", f"{message}, which is more than rounding. {why}", severity="warning")

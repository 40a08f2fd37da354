"""The packed batch's loss and parameter gradients, against those of the same examples unpacked."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ..evidence.labels import IGNORED, targets
from ..models.kernels import reference_kernels
from ..models.state import preserved, random_state_kept, without_dropout
from ..models.subject import Subject
from ..packing.roles import alone
from ..results import Finding, Result


@contextmanager
def _stand_in_parameters(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """New leaves over the same memory, so that no `.grad` is touched and no hook of DDP fires."""
    leaves = {p: nn.Parameter(p.detach()) for p in model.parameters() if p.requires_grad}
    with ExitStack() as stack:
        for module in model.modules():
            own = {name: leaves[p] for name, p in module._parameters.items() if p is not None and p in leaves}
            stack.enter_context(patch.dict(module._parameters, own))
        yield list(leaves.values())


def measure_gap(subject: Subject, *, gradients: bool) -> dict[str, float] | None:
    """None where the model computes no next-token loss of its own."""
    labels, layout = targets(subject), subject.layout
    if labels is None or subject.call is not None or "shift_labels" in subject.batch:
        return None
    counts = layout.per_example(((labels != IGNORED) & (layout.offset > 0)).long()).tolist()
    if not sum(counts):
        return None
    batch = {key: value for key, value in subject.batch.items() if key != "num_items_in_batch"}
    scale = 2.0**8 if torch.float16 in subject.dtypes else 1.0

    def loss_of(given: dict[str, Any], weight: float) -> float:
        with preserved(subject.model), torch.set_grad_enabled(gradients or subject.model.training):
            loss = subject.model(**given)["loss"] * weight
            if gradients:
                with torch.autocast(loss.device.type, enabled=False):
                    (loss * scale).backward()
        return float(loss.detach())

    with (
        torch.compiler.set_stance("force_eager"),
        random_state_kept(subject.devices),
        without_dropout(subject.model),
        reference_kernels(subject.backend, subject.tokens.device),
        _stand_in_parameters(subject.model) as leaves,
    ):
        gap = {"packed_loss": loss_of(batch, 1.0)}
        leaves = [leaf for leaf in leaves if leaf.grad is not None]
        size = _norm(leaves)
        # Going on with the opposite sign leaves the difference in `.grad`, with no second copy.
        singles = [(alone(batch, layout, e, drop=True), count) for e, count in enumerate(counts) if count]
        gap["unpacked_loss"] = -sum(loss_of(single, -count / sum(counts)) for single, count in singles)
        if size:
            gap["gradient_gap"] = _norm(leaves) / size
    return gap


def _norm(leaves: list[nn.Parameter]) -> float:
    return sum(float(leaf.grad.float().norm()) ** 2 for leaf in leaves if leaf.grad is not None) ** 0.5


def explain_gap(subject: Subject, gap: dict[str, float], result: Result) -> Finding:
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
        return Finding("loss-gap", "info", f"{message}. That comes of {' and '.join(causes)}.")
    rounding = max(subject.epsilon() ** 0.5, 32 * result.measures.get("solo_floor", 0))
    if max(abs(gap["packed_loss"] - gap["unpacked_loss"]), gap.get("gradient_gap", 0)) <= rounding:
        return Finding("loss-gap", "info", f"{message}: rounding.")
    why = "The outputs agree, so look at how the loss weights its tokens."
    return Finding("loss-gap", "warning", f"{message}, which is more than rounding. {why}")

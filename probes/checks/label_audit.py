"""The label audit: what the loss would teach, whether or not attention is isolated."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..codes import finding
from ..layout.layout import Layout
from ..layout.roles import IGNORED
from ..results import Finding
from ..runtime.call import Call
from ..runtime.labels import end_tokens, targets
from .media.decoder_labels import audit_targets


def _own_targets(call: Call) -> Tensor | None:
    """Return the labels, if they are such in transformers' sense: not yet shifted, and the batch's own ids."""
    labels = targets(call)
    if labels is None or call.tokens.is_floating_point():
        return None
    return None if (labels != call.tokens.cpu())[labels != IGNORED].float().mean() > 0.5 else labels


def audit_labels(call: Call) -> Iterator[Finding]:
    if call.has_source:
        yield from audit_targets(call, call.batch.get("labels"))
        return
    labels = _own_targets(call)
    layout = call.layout
    if labels is None:
        return
    counted = labels != IGNORED
    ids = call.tokens.cpu()
    after_example = layout.real.roll(1, 1)
    crossing = int((counted & layout.real & (layout.offset == 0) & after_example).sum())
    misplaced = _scored_from_a_neighbour(layout, labels, ids) if layout.is_tree else 0
    if misplaced:
        yield finding(
            "labels-cross-boundary",
            f"{misplaced} branch(es) have a label on their first token. A loss that shifts the row by one predicts it "
            "from the branch before, and not from its parent.",
            fix="Let each branch repeat the last shared token, with the label -100; or gather the scores by parent.",
        )
    elif crossing:
        yield finding(
            "labels-cross-boundary",
            f"In this batch, {crossing} example(s) have a label on their first token, so the model is trained to "
            "predict them from the example before.",
            fix="Set the label of each example's first token to -100.",
        )
    padded = int((counted & ~layout.real).sum())
    if padded:
        yield finding(
            "labels-on-padding",
            f"{padded} padding token(s) have a label.",
            fix="Set the labels of padding to -100.",
        )
    eos = torch.isin(ids, torch.tensor(sorted(end_tokens(call)), dtype=ids.dtype))
    ends = eos & (layout.offset > 0) & counted.roll(1, 1)
    if ends.any() and not (eos & counted & layout.real).any():
        yield finding(
            "eos-labels-lost",
            f"All {int(ends.sum())} EOS token(s) that end a trained span have the label -100, so the model never "
            "learns to stop. This happens when pad equals EOS and padding is masked by its id.",
            fix="Use a pad token other than EOS, or mask padding by its position in the row, not by its id.",
        )


def _scored_from_a_neighbour(layout: Layout, labels: Tensor, ids: Tensor) -> int:
    """Return how many branches have their own first token as the target of a column that is not their parent."""
    parents = layout.parent.flatten()
    count = 0
    for token in (layout.starts & (layout.parent >= 0) & (labels == ids)).flatten().nonzero()[:, 0].tolist():
        count += not (ids.flatten()[parents == token - 1] == ids.flatten()[token]).any()
    return count


def audit_token_count(call: Call, *, whole_step: bool) -> Iterator[Finding]:
    """Check `num_items_in_batch`. Without `whole_step`, other batches may share it, so a larger count is fine."""
    labels = _own_targets(call)
    claimed = call.batch.get("num_items_in_batch")
    if labels is not None and claimed is not None:
        number = float(torch.as_tensor(claimed).flatten()[0])
        count = int((labels != IGNORED).sum())
        within_examples = int((((labels != IGNORED) & (call.layout.offset > 0)) * call.layout.paths_through).sum())
        if number != within_examples and (whole_step or number < within_examples):
            yield from token_count(
                number, count, int((call.batch.get("labels", labels) != IGNORED).sum()), call.layout.count
            )


def token_count(claimed: float, counted: float, unshifted: float, examples: int) -> Iterator[Finding]:
    """Compare `num_items_in_batch` with the labels. A count of examples or of pairs is left to the loss probe."""
    if claimed == counted or claimed <= examples:
        return
    message = f"num_items_in_batch is {claimed:g}, but {counted:g} labels count, so the loss is scaled wrongly."
    if claimed == unshifted:
        reason = " It includes each row's first label, which is never predicted; unpacked runs do the same."
        yield finding("token-count", message + reason, severity="warning")
    else:
        yield finding("token-count", message, fix="Count the labels other than -100, after the shift.")

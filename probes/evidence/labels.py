"""The label audit: what the loss would teach, whether or not attention is isolated."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..models import anatomy
from ..models.subject import Subject
from ..results import Finding

IGNORED = -100


def targets(subject: Subject) -> Tensor | None:
    """The labels that count, each at the token it names. None if the batch has no next-token labels."""
    for key in ("shift_labels", "labels"):
        labels = subject.batch.get(key)
        if subject.causal and isinstance(labels, Tensor) and tuple(labels.shape) == subject.layout.shape:
            labels = labels.cpu().roll(int(key == "shift_labels"), 1)
            labels[:, 0] = IGNORED
            return labels
    return None


def end_tokens(subject: Subject) -> set[int]:
    own = getattr(subject.tokenizer, "eos_token_id", None)
    return anatomy.token_ids(subject.config, "^eos_token_id$") | ({own} if own is not None else set())


def audit_labels(subject: Subject, *, whole_step: bool = True) -> Iterator[Finding]:
    """Without `whole_step`, other batches may share `num_items_in_batch`, so a larger count is fine."""
    labels, layout = targets(subject), subject.layout
    if labels is None or subject.tokens.is_floating_point():
        return
    counted, ids = labels != IGNORED, subject.tokens.cpu()
    if (labels != ids)[counted].float().mean() > 0.5:
        return  # Not labels in transformers' sense: they are shifted already, or name something else.
    after_example = layout.real.roll(1, 1)
    if crossing := int((counted & layout.real & (layout.offset == 0) & after_example).sum()):
        yield Finding(
            "labels-cross-boundary",
            "error",
            f"{crossing} example(s) have a label on their first token, so the model is trained to predict "
            "them from the example before.",
            fix="Set the label of each example's first token to -100.",
        )
    if padded := int((counted & ~layout.real).sum()):
        yield Finding(
            "labels-on-padding",
            "error",
            f"{padded} padding token(s) have a label.",
            fix="Set the labels of padding to -100.",
        )
    eos = torch.isin(ids, torch.tensor(sorted(end_tokens(subject)), dtype=ids.dtype))
    ends = eos & (layout.offset > 0) & counted.roll(1, 1)
    if ends.any() and not (eos & counted & layout.real).any():
        yield Finding(
            "eos-labels-lost",
            "error",
            f"All {int(ends.sum())} EOS token(s) that end a trained stretch have the label -100, so the model "
            "never learns to stop. This happens when pad equals EOS and padding is masked by its id.",
            fix="Use a pad token other than EOS, or mask padding by its place.",
        )
    claimed = subject.batch.get("num_items_in_batch")
    if claimed is not None:
        number, count = float(torch.as_tensor(claimed).flatten()[0]), int(counted.sum())
        if whole_step or number < count:
            unshifted = int((subject.batch.get("labels", labels) != IGNORED).sum())
            yield from token_count(number, count, unshifted)


def token_count(claimed: float, counted: float, unshifted: float) -> Iterator[Finding]:
    if claimed == counted:
        return
    message = f"num_items_in_batch is {claimed:g}, but {counted:g} labels count, so the loss is scaled wrongly."
    if claimed == unshifted:
        reason = " It includes each row's first label, which is never predicted; unpacked runs do the same."
        yield Finding("token-count", "warning", message + reason)
    else:
        yield Finding("token-count", "error", message, fix="Count the labels other than -100, after the shift.")

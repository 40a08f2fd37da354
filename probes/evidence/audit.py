"""The batch audit: do positions, masks and offsets agree with the true boundaries?

It reads tensors and cannot know what the model does with them, so it gives no verdict.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..models import anatomy
from ..models.subject import Subject
from ..packing.layout import Layout
from ..packing.roles import with_role
from ..results import Finding

#: exp() of anything below this is 0 in every float type, whatever score it is added to.
BLOCKED = -1e3


def audit_batch(subject: Subject) -> list[Finding]:
    return [
        *_positions(subject),
        *_padding_masks(subject),
        *_square_masks(subject),
        *_offsets(subject),
        *_context(subject),
    ]


def given_positions(subject: Subject) -> Tensor | None:
    for value in with_role(subject.batch, "positions", subject.layout.shape).values():
        rows, width = subject.layout.shape
        if value.shape[-1] == width and (value.ndim == 1 or value.shape[-2] in (1, rows)):
            return (value[0] if value.ndim == 3 else value).cpu().expand(rows, width)
    return None


def positions_restart(subject: Subject) -> bool:
    """Whether every example counts up from the same number."""
    positions, layout = given_positions(subject), subject.layout
    return positions is not None and len((positions - layout.offset)[layout.real].unique()) == 1


def _positions(subject: Subject) -> Iterator[Finding]:
    positions, layout = given_positions(subject), subject.layout
    if positions is None or positions_restart(subject):
        return
    start = (positions - layout.offset).flatten()
    odd = int(((start != start[layout.tokens[0][0]]) & layout.real.flatten()).nonzero()[0])
    example, offset = int(layout.owner.flatten()[odd]), int(layout.offset.flatten()[odd])
    yield Finding(
        "positions-disagree",
        "warning",
        f"Token {offset + 1} of example {example + 1} has position {int(positions.flatten()[odd])}, "
        f"where example 1 would have {int(start[layout.tokens[0][0]]) + offset}.",
    )


def _padding_masks(subject: Subject) -> Iterator[Finding]:
    real = subject.layout.real
    for key, mask in with_role(subject.batch, "padding-mask", subject.layout.shape).items():
        kept = mask.cpu() != 0
        hidden = int((real & ~kept).sum())
        if hidden and not torch.equal(kept, ~real) and key == "attention_mask":
            yield Finding("mask-hides-tokens", "warning", f"{key} is 0 at {hidden} token(s) of real examples.")


def read_mask(mask: Tensor, layout: Layout) -> tuple[str, Tensor]:
    """A square mask's convention, and the cells that it means to open, as [rows, query, key].

    Every query may see itself, so the diagonal tells which value stands for "attend".
    """
    rows, width = layout.shape
    mask = mask.detach().cpu()
    mask = mask.reshape(rows if mask.ndim > 2 and len(mask) % rows == 0 else 1, -1, width, width)
    diagonal = mask[:, 0].diagonal(dim1=1, dim2=2).expand(rows, width)[layout.real].double()
    if not mask.is_floating_point() or (mask.min() >= 0 and mask.max() == 1):
        inverted = bool(diagonal.mean() < 0.5)
        kind = "boolean" if mask.dtype == torch.bool else "zero-one"
        cells = (mask == 0) if inverted else (mask != 0)
    else:
        inverted, kind = bool(diagonal.median() < BLOCKED), "additive"
        # A weak mask blocks with a single value, its minimum; a bias such as ALiBi has many.
        lowest = float(mask.min())
        weak = BLOCKED <= lowest < 0 and not ((mask != lowest) & (mask != 0)).any()
        cells = (mask < BLOCKED) if inverted else (mask == 0) if weak else (mask >= BLOCKED)
    return ("inverted " if inverted else "") + kind, cells.any(1).expand(rows, width, width)


def _square_masks(subject: Subject) -> Iterator[Finding]:
    layout = subject.layout
    for key, mask in with_role(subject.batch, "square-mask", layout.shape).items():
        convention, cells = read_mask(mask, layout)
        misread = {"boolean": subject.backend in ("eager", "flex_attention"), "additive": False}
        if key == "attention_mask" and subject.core is not None and misread.get(convention, True):
            yield Finding(
                "mask-convention",
                "warning",
                f"{key} is {convention}. Under {subject.backend}, transformers expects 0 to attend and the "
                "dtype's minimum to block" + (", or True to attend." if subject.backend == "sdpa" else "."),
            )
        forbidden = ~layout.allowed(causal=bool(subject.causal)) & layout.real[:, :, None]
        if (stray := cells & forbidden).any():
            row, query, column = (int(i) for i in torch.unravel_index(stray.byte().argmax(), stray.shape))
            yield Finding(
                "mask-open-cells",
                "warning",
                f"{key} leaves {int(stray.sum()):,} cell(s) open that should be blocked; in row {row}, "
                f"column {query} may see column {column}.",
            )
        if convention != "additive":
            continue
        values = mask.detach().cpu().reshape(len(cells) if len(mask) == len(cells) else 1, -1, *cells.shape[1:])
        highest = values[:, 0] if values.shape[1] == 1 else values.amax(1)
        weak = (highest >= BLOCKED) & (highest < 0) & forbidden
        if weak.any():
            yield Finding(
                "mask-too-weak",
                "error",
                f"{key} blocks with {float(highest.expand_as(weak)[weak].max()):g}, which only makes attention "
                "small. Whether it rounds to 0 depends on the scores and the dtype.",
                fix="Block with torch.finfo(dtype).min.",
            )
        if empty := int((highest.amax(-1) == -torch.inf).sum()):
            yield Finding(
                "mask-empty-rows",
                "warning",
                f"{key} is -inf across {empty} whole row(s); their softmax is NaN on eager attention.",
                fix="Let each padding token see itself, or block with torch.finfo(dtype).min.",
            )


def _offsets(subject: Subject) -> Iterator[Finding]:
    layout, batch = subject.layout, subject.batch
    real, starts = layout.real.flatten(), layout.starts.flatten()
    wanted = set((starts & real).nonzero()[:, 0].tolist()) | {int(real.nonzero()[-1]) + 1}
    unpadded = set(torch.tensor([0, *layout.lengths]).cumsum(0).tolist())
    inside = set((real & ~starts).nonzero()[:, 0].tolist())
    for key, value in with_role(batch, "offsets", layout.shape).items():
        given = set(value.flatten().tolist())
        closed = given | ({max(wanted)} if max(given, default=0) >= max(wanted) else set())
        if given != unpadded and (wanted - closed or given & inside or max(given) > len(real)):
            yield Finding(
                "offsets-disagree",
                "warning",
                f"{key} is {_short(sorted(given))}, but the examples start and end at {_short(sorted(wanted))}.",
            )
            break
    longest = batch.get("max_length_q")
    if longest is not None and int(longest) < max(layout.lengths):
        message = f"max_length_q is {int(longest)}, but the longest example has {max(layout.lengths)} tokens."
        yield Finding("offsets-disagree", "warning", message)
    for key, value in with_role(batch, "segments", layout.shape).items():
        if tuple(value.shape) == layout.shape:
            wrong = ((value.cpu().diff() != 0) != layout.starts[:, 1:]) & layout.real[:, 1:] & layout.real[:, :-1]
            if wrong.any():
                row, column = wrong.nonzero()[0].tolist()
                message = f"{key} disagrees with the true boundaries at row {row}, column {column + 1}."
                yield Finding("seq-idx-disagrees", "warning", message)


def _context(subject: Subject) -> Iterator[Finding]:
    limit, width = anatomy.context_length(subject.config), subject.layout.shape[1]
    if limit is not None and width > limit:
        positions = given_positions(subject)
        inside = positions is not None and int(positions.max()) < limit
        yield Finding(
            "row-past-context",
            "warning" if inside else "error",
            f"Rows have {width} tokens, and the model's context is {limit}."
            + (" The positions stay inside it." if inside else ""),
            fix=f"Pack to {limit} tokens or fewer.",
        )


def _short(numbers: list[int]) -> str:
    return str(numbers) if len(numbers) <= 8 else f"{str(numbers[:7])[:-1]}, …, {numbers[-1]}]"

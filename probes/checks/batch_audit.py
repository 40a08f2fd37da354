"""The batch audit: do positions, masks and offsets agree with the true boundaries?

It reads tensors and cannot know what the model does with them, so it gives no verdict.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..codes import finding
from ..layout.block_masks import BlockMaskReader, block_masks_in
from ..layout.masks import BLOCKED, SquareMask
from ..layout.pytrees import tensors_in
from ..layout.roles import role, with_role
from ..layout.tree_marks import AnyMask, counts_columns, hidden_ancestor
from ..layout.unpack import offsets_inside
from ..results import Finding
from ..runtime import introspect
from ..runtime.call import Call


def audit_batch(call: Call) -> list[Finding]:
    return [
        *_positions(call),
        *_padding_masks(call),
        *_square_masks(call),
        *_block_masks(call),
        *(_hidden_prefixes(call) if call.layout.is_tree else _offsets(call)),
        *_context(call),
    ]


def given_positions(call: Call) -> Tensor | None:
    for value in with_role(call.batch, "positions", call.layout).values():
        rows, width = call.layout.shape
        if value.shape[-1] == width and (value.ndim == 1 or value.shape[-2] in (1, rows)):
            return (value[0] if value.ndim == 3 else value).cpu().expand(rows, width)
    return None


def positions_restart(call: Call) -> bool:
    """Return whether every example counts up from the same number."""
    positions = given_positions(call)
    layout = call.layout
    if positions is not None and _follow_images(call):
        return len(positions.flatten()[layout.first_tokens].unique()) == 1
    return positions is not None and len((positions - layout.offset)[layout.real].unique()) == 1


def _follow_images(call: Call) -> bool:
    """Return whether the positions are M-RoPE's three rows alone, which stand still or jump at an image."""
    given = call.batch.get("position_ids")
    return isinstance(given, Tensor) and given.ndim == 3 and len(given) == 3 and bool(call.layout.modality.any())


def _positions(call: Call) -> Iterator[Finding]:
    positions = given_positions(call)
    layout = call.layout
    if positions is None or positions_restart(call) or _follow_images(call):
        return
    start = (positions - layout.offset).flatten()
    first = int(start[layout.tokens[0][0]])
    odd = int(((start != first) & layout.real.flatten()).nonzero()[0])
    example = layout.example_at(odd) + 1
    offset = int(layout.offset.flatten()[odd])
    given = int(positions.flatten()[odd])
    if layout.is_tree:
        column = layout.place(odd)[1]
        message = (
            f"position_ids are not depths in the tree: token {column} has position {given}. It should be {offset}, "
            f"its depth in example {example}."
        )
    elif not offset:
        message = f"position_ids do not restart at example {example}: it begins at {given}, and example 1 at {first}."
    elif given == first:
        message = (
            f"position_ids restart inside example {example}, after its first {offset} token(s). They should count on "
            "to its end."
        )
    else:
        message = (
            f"position_ids jump to {given} inside example {example}, after its first {offset} token(s). They should "
            "rise by 1."
        )
    yield finding("positions-disagree", message)


def _padding_masks(call: Call) -> Iterator[Finding]:
    real = call.layout.real
    for key, mask in with_role(call.batch, "padding-mask", call.layout).items():
        kept = mask.cpu() != 0
        hidden = int((real & ~kept).sum())
        if hidden and not torch.equal(kept, ~real) and key == "attention_mask":
            yield finding(
                "mask-hides-tokens",
                f"{key} is 0 at {hidden} token(s) of real examples. It should be 0 only at padding.",
            )


def _square_masks(call: Call) -> Iterator[Finding]:
    for key, tensor in with_role(call.batch, "square-mask", call.layout).items():
        mask = SquareMask(tensor, call.layout)
        understood = ["additive"] if call.backend in ("eager", "flex_attention") else ["additive", "boolean"]
        if (
            key in ("attention_mask", "decoder_attention_mask")
            and call.core is not None
            and mask.convention not in understood
        ):
            yield finding(
                "mask-convention",
                f"{key} is {mask.convention}. Under {call.backend}, transformers expects 0 to attend and the "
                "dtype's minimum to block" + (", or True to attend." if call.backend == "sdpa" else "."),
            )
        yield from _open_cells(call, key, mask)
        if mask.convention == "additive":
            yield from _blocking_values(call, key, mask)


def _block_masks(call: Call) -> Iterator[Finding]:
    for key, value in call.batch.items():
        for mask in block_masks_in(value, call.layout):
            yield from _open_cells(call, key, BlockMaskReader(mask, call.layout))


def _forbidden(call: Call, queries: slice) -> Tensor:
    allowed = call.layout.allowed(causal=bool(call.causal), two_way=True, queries=queries)
    return ~allowed & call.layout.real[:, queries, None]


def _open_cells(call: Call, key: str, mask: SquareMask | BlockMaskReader) -> Iterator[Finding]:
    count = 0
    firsts = []
    for queries, cells in mask.open_cells():
        stray = cells & _forbidden(call, queries)
        if stray.any():
            row, query, column = map(int, torch.unravel_index(stray.byte().argmax(), stray.shape))
            firsts.append((row, queries.start + query, column))
            count += int(stray.count_nonzero())
    if count:
        row, query, column = min(firsts)
        yield finding(
            "mask-open-cells",
            f"{key} leaves {count:,} cell(s) open that should be blocked: in row {row}, token {query} can see token "
            f"{column}.",
        )


def _blocking_values(call: Call, key: str, mask: SquareMask) -> Iterator[Finding]:
    weakest = []
    empty = 0
    for queries, values in mask.slices():
        highest = values.amax(1)
        weak = (highest >= BLOCKED) & (highest < 0) & _forbidden(call, queries)
        if weak.any():
            weakest.append(float(highest[weak].max()))
        empty += int((highest.amax(-1) == -torch.inf).sum())
    if weakest:
        yield finding(
            "mask-too-weak",
            f"{key} blocks with {max(weakest):g}, which only makes attention small. "
            "Whether it rounds to 0 depends on the scores and the dtype.",
            fix="Block with torch.finfo(dtype).min.",
        )
    if empty:
        yield finding(
            "mask-empty-rows",
            f"{key} is -inf across {empty} whole row(s); their softmax is NaN on eager attention.",
            fix="Let each padding token see itself, or block with torch.finfo(dtype).min.",
        )


def _hidden_prefixes(call: Call) -> Iterator[Finding]:
    """Report a mask of a tree that hides an ancestor, or weighs it by its distance in columns."""
    layout = call.layout
    for key, value in call.batch.items():
        tensors = [tensor for tensor in tensors_in(value).values() if role(key, tensor, layout) == "square-mask"]
        masks: list[AnyMask] = [SquareMask(tensor, layout) for tensor in tensors]
        masks += [BlockMaskReader(mask, layout) for mask in block_masks_in(value, layout)]
        for mask in masks:
            hidden = hidden_ancestor(mask, layout)
            if hidden is not None:
                query, ancestor = (layout.place(token)[1] for token in hidden)
                message = f"{key} hides a branch's own prefix: token {query} cannot see its ancestor, token {ancestor}."
                # An example alone gets that too, so no probe shows it.
                is_inherited = isinstance(mask, BlockMaskReader)
                yield finding("mask-hides-prefix", message, severity="error" if is_inherited else None)
                return
            if isinstance(mask, SquareMask) and counts_columns(mask, layout):
                yield finding(
                    "mask-hides-prefix",
                    f"{key} has a bias that measures distance along the row. In a tree it should measure along each "
                    "path.",
                )
                return


def _offsets(call: Call) -> Iterator[Finding]:
    layout = call.layout
    batch = call.batch
    real = layout.real.flatten()
    starts = layout.starts.flatten()
    wanted = set((starts & real).nonzero()[:, 0].tolist()) | {int(real.nonzero()[-1]) + 1}
    unpadded = set(torch.tensor([0, *layout.lengths]).cumsum(0).tolist())
    inside = set((real & ~starts).nonzero()[:, 0].tolist())
    for key, value in offsets_inside(batch, layout).items():
        if not isinstance(value, Tensor):
            continue
        given = set(value.flatten().tolist())
        closed = given | ({max(wanted)} if max(given, default=0) >= max(wanted) else set())
        if given != unpadded and (wanted - closed or given & inside or max(given) > len(real)):
            yield finding(
                "offsets-disagree",
                f"{key} is {_short(sorted(given))}, but the examples start and end at {_short(sorted(wanted))}.",
            )
            break
    longest = batch.get("max_length_q")
    if longest is not None and int(longest) < max(layout.lengths):
        message = f"max_length_q is {int(longest)}, but the longest example has {max(layout.lengths)} tokens."
        yield finding("offsets-disagree", message)
    for key, value in with_role(batch, "segments", layout).items():
        if tuple(value.shape) == layout.shape:
            wrong = ((value.cpu().diff() != 0) != layout.starts[:, 1:]) & layout.real[:, 1:] & layout.real[:, :-1]
            if wrong.any():
                row, column = wrong.nonzero()[0].tolist()
                message = f"{key} disagrees with the true boundaries in row {row}, at token {column + 1}."
                yield finding("seq-idx-disagrees", message)


def _context(call: Call) -> Iterator[Finding]:
    limit = introspect.context_length(call.config)
    width = call.layout.shape[1]
    if limit is not None and width > limit:
        positions = given_positions(call)
        inside = positions is not None and int(positions.max()) < limit
        yield finding(
            "row-past-context",
            f"Rows have {width} tokens, and the model's context is {limit}."
            + (" The positions stay inside it." if inside else ""),
            severity="warning" if inside else None,
            fix=f"Pack to {limit} tokens or fewer.",
        )


def _short(numbers: list[int]) -> str:
    return str(numbers) if len(numbers) <= 8 else f"{str(numbers[:7])[:-1]}, …, {numbers[-1]}]"

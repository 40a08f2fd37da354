"""A batch that was given flat lengths, and whose own marks describe a tree."""

from dataclasses import replace

from ..checks.batch_audit import given_positions
from ..codes import finding
from ..layout.block_masks import BlockMaskReader, block_masks_in
from ..layout.layout import Layout
from ..layout.masks import SquareMask
from ..layout.pytrees import tensors_in
from ..layout.roles import role
from ..layout.tree_marks import AnyMask, suggested_paths
from ..results import Result
from ..runtime.call import Call

_MOST_COLUMNS_SHOWN = 60


def as_tree(call: Call) -> Call | None:
    """Return the call with the paths that its positions and mask suggest. None if they suggest no tree."""
    layout = call.layout
    if layout.is_tree or call.causal is False or layout.aux_inputs or layout.modality.any() or call.replicas > 1:
        return None
    masks: list[AnyMask] = []
    for key, value in call.batch.items():
        masks += [BlockMaskReader(mask, layout) for mask in block_masks_in(value, layout)]
        tensors = tensors_in(value).values()
        masks += [SquareMask(tensor, layout) for tensor in tensors if role(key, tensor, layout) == "square-mask"]
    paths = suggested_paths(layout, given_positions(call), masks[0] if masks else None)
    return None if paths is None else replace(call, layout=Layout.parse(paths, layout.shape), causal=True)


def told_of_the_tree(result: Result, tree: Layout) -> Result:
    """Add to the result of the tree that its paths came from the batch. Those earn no pass."""
    message = (
        f"The batch looks like a prefix tree: {tree.count} examples share {int((tree.paths_through > 1).sum())} "
        "token(s), which flat lengths cannot say. It was probed as the tree that its own positions and mask describe"
    )
    shown = repr(tree.as_lengths) if sum(tree.lengths) <= _MOST_COLUMNS_SHOWN else "Paths([columns of each example])"
    fix = f"Pass probes.{shown} in place of the lengths, built from your own examples."
    if result.status:
        result.findings.append(finding("looks-like-a-tree", f"{message}.", fix=fix))
        return result
    doubt = finding("looks-like-a-tree", f"{message}, and as that it is isolated.", fix=fix)
    return replace(result, verdict="inconclusive", findings=[doubt, *result.findings])

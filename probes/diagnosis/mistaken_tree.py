"""A batch that was given flat lengths, and whose own marks describe a tree.

It is probed as that tree. A fault is reported, but a pass is `inconclusive`, since the paths then come from the batch
that is being tested.
"""

from dataclasses import replace

from ..checks.batch_audit import given_positions
from ..codes import finding
from ..layout.layout import Layout
from ..layout.tree_marks import first_mask_in, suggested_paths
from ..results import Result
from ..runtime.call import Call

_MOST_COLUMNS_SHOWN = 60


def as_tree(call: Call) -> Call | None:
    """Return the call with the paths that its positions and mask suggest. None if they suggest no tree."""
    layout = call.layout
    if layout.is_tree or call.causal is False or layout.aux_inputs or layout.modality.any() or call.replicas > 1:
        return None
    paths = suggested_paths(layout, given_positions(call), first_mask_in(call.batch, layout))
    return None if paths is None else replace(call, layout=Layout.parse(paths, layout.shape), causal=True)


def is_cut_at_forks(flat: Call, tree: Layout) -> bool:
    """Return whether each flat example begins at position 0 or at a branch of the tree, and some at a branch."""
    positions = given_positions(flat)
    firsts = flat.layout.first_tokens
    is_branch = tree.parent.flatten()[firsts] >= 0
    return positions is not None and bool(is_branch.any() and (is_branch | (positions.flatten()[firsts] == 0)).all())


def told_of_lost_prefixes(flat: Result, tree: Layout) -> Result:
    """Take the pass from flat examples that are kept apart, where the positions say that some go on from others."""
    message = (
        "The batch looks like a prefix tree: some examples' positions go on from a token of an earlier example. They "
        "cannot see it, so if it is their prompt, they are trained without it"
    )
    fix = f"{_pass_the_paths(tree)} If each example is whole, start its positions at 0."
    doubt = finding("looks-like-a-tree", f"{message}.", fix=fix)
    return replace(flat, verdict="inconclusive", findings=[doubt, *flat.findings])


def _pass_the_paths(tree: Layout) -> str:
    shown = (
        repr(tree.as_lengths)
        if sum(tree.lengths) <= _MOST_COLUMNS_SHOWN
        else ("Paths([token numbers of each example])")
    )
    return f"Pass probes.{shown} in place of the lengths, built from your own examples."


def told_of_the_tree(result: Result, tree: Layout) -> Result:
    """Add to the result of the tree that its paths came from the batch. Those earn no pass."""
    message = (
        f"The batch looks like a prefix tree: {tree.count} examples share {int((tree.paths_through > 1).sum())} "
        "token(s), which flat lengths cannot say. It was probed as the tree that its own positions and mask describe"
    )
    fix = _pass_the_paths(tree)
    if result.status:
        result.findings.append(finding("looks-like-a-tree", f"{message}.", fix=fix))
        return result
    doubt = finding("looks-like-a-tree", f"{message}, and as that it is isolated.", fix=fix)
    return replace(result, verdict="inconclusive", findings=[doubt, *result.findings])

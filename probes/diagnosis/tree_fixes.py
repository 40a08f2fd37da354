"""The fixes for a tree, and the causes that only a tree has. None parts an answer from its prompt."""

from dataclasses import replace

from ..checks.batch_audit import given_positions, positions_restart
from ..checks.probe import ProbeState
from ..evidence import numbered
from ..layout.masks import SquareMask
from ..layout.roles import with_role
from ..layout.tree_marks import by_depth
from ..layout.trl_tree import has_wrong_chains, true_chains
from ..runtime import introspect
from ..runtime.call import Call
from ..runtime.rounding import DIFFERENT
from . import changes
from .fixes import ERASES_WINDOW, Fix, Symptoms, audited, has_sliding_layers
from .model_causes import Cause

_TREE_MASK = "an additive 4D mask that lets each token see its ancestors and nothing else"
_DEPTHS = "A token's position is not its depth in the tree, so a branch does not go on from its prefix."
_MASK_CODES = ("mask-convention", "mask-too-weak", "mask-open-cells", "mask-empty-rows", "mask-hides-prefix")


def _with_window_by_depth(call: Call) -> Call:
    masks = changes.with_mask_for_each_kind_of_layer(call)
    if has_sliding_layers_in(call):
        return masks
    return changes.with_arguments(masks, attention_mask=masks.batch["attention_mask"]["sliding_attention"])


def has_sliding_layers_in(call: Call) -> bool:
    return has_sliding_layers(Symptoms(call, leaks=False, reads_padding=False, audit=frozenset()))


def _has_window(symptoms: Symptoms) -> bool:
    window = introspect.thresholds(symptoms.call.config).get("sliding_window")
    return window is not None and window < symptoms.call.layout.shape[1]


def _with_masks_by_depth(call: Call) -> Call:
    masks = with_role(call.batch, "square-mask", call.layout)
    evened = {key: by_depth(SquareMask(mask, call.layout), call.layout).view_as(mask) for key, mask in masks.items()}
    return changes.with_arguments(call, **evened)


_WINDOW = (
    "Count the window in positions, not along the row: allowed &= pos[:, None] - pos[None, :] < sliding_window. A "
    'model with two kinds of layer takes a dict of two masks, "full_attention" and "sliding_attention"'
)

_DEPTHS_AS_POSITIONS = Fix(
    "positions-not-depths",
    _DEPTHS,
    "Pass each token's depth as its position_ids",
    lambda s: not positions_restart(s.call),
    changes.restarted,
)

TREE_FIXES_FOR_TRANSFORMERS = [
    Fix(
        "mask-hides-prefix",
        "",
        _WINDOW,
        lambda s: "mask-hides-prefix" in s.audit and _has_window(s),
        _with_window_by_depth,
    ),
    *(Fix(code, "", f"Use {_TREE_MASK}", audited(code), changes.with_block_mask) for code in _MASK_CODES),
    _DEPTHS_AS_POSITIONS,
    Fix(
        "mask-erases-window", ERASES_WINDOW, _WINDOW, lambda s: s.lost_window and _has_window(s), _with_window_by_depth
    ),
]

#: TRL's attention reads no mask, so no other way of packing reaches it.
FIXES_FOR_CHAINS = [
    Fix(
        "tree-keys-wrong",
        "tree_kv_index gives a branch other keys than those on its path.",
        "For each chain, list its ancestors and then its own tokens, as TRL's TreeRow.pack does",
        lambda s: has_wrong_chains(s.call.batch, s.call.layout),
        lambda call: changes.with_arguments(call, **true_chains(call.batch, call.layout)),
    ),
    _DEPTHS_AS_POSITIONS,
]

TREE_FIXES_FOR_OTHER_MODELS = [
    *(
        Fix(code, "", "Let each token see its ancestors and nothing else", audited(code), changes.with_closed_masks)
        for code in ("mask-open-cells", "mask-too-weak")
    ),
    Fix(
        "mask-hides-prefix",
        "",
        "Let each token see its ancestors, and count any window or bias along the path, not along the row",
        audited("mask-hides-prefix"),
        _with_masks_by_depth,
    ),
    Fix(
        "positions-not-depths",
        _DEPTHS,
        "Pass each token's depth as its {positions}",
        lambda s: given_positions(s.call) is not None and not positions_restart(s.call),
        changes.with_own_positions_restarted,
    ),
]

_NO_TREE = (
    "Nothing that this attention backend reads says which prefix each branch continues. position_ids and cu_seq_lens "
    "can mark only a flat pack."
)
TREE_REPACKINGS = {
    "a tree mask": Fix(
        "no-tree-mask",
        _NO_TREE,
        f"Pass each token's depth as its position_ids, and {_TREE_MASK}",
        lambda s: True,
        lambda call: changes.repacked(call, "block-mask"),
    ),
    "a tree mask with the window": Fix(
        "no-tree-mask",
        _NO_TREE,
        f"Pass each token's depth as its position_ids, and {_TREE_MASK}. {_WINDOW}",
        _has_window,
        _with_window_by_depth,
    ),
}


def in_a_tree(cause: Cause, state: ProbeState, kinds: str) -> Cause:
    """Return the cause of a fault in the model, as it is in a tree."""
    if cause.code == "state-carried-over":
        why = f"{kinds} runs along the row, from the end of one branch into the next, and not along each path."
        return replace(cause, why=why, how="Give each branch the state that its parent left")
    if cause.code != "depends-on-row":
        return cause
    blind, seeing = _branches_by_sight(state)
    if blind and not seeing:
        why = (
            f"In {kinds}, the branch of {numbered(blind)} cannot see its prefix. Either it is taken for an example of "
            "its own, or a window counts along the row, not along the path."
        )
        return Cause("branch-loses-prefix", why, "Hand that module the tree, and let each branch read its ancestors")
    why = (
        f"{kinds} measures distance along the row, as a sliding window or ALiBi may. To it, a branch is far from its "
        "own prefix."
    )
    return Cause("counts-columns", why, "Make that module measure distance by the positions")


def _branches_by_sight(state: ProbeState) -> tuple[list[int], list[int]]:
    """Return the examples whose last branch is away from its parent in the row: those blind to it, and the rest."""
    runner = state.runner
    layout = state.layout
    violation = state.violations("solo", "differs")[0]
    firsts = (layout.starts & (layout.parent >= 0)).flatten().nonzero()[:, 0]
    firsts = firsts[~layout.context_of(layout.marked(layout.parent.flatten()[firsts]), causal=True).flatten()[firsts]]
    prefixes = layout.context_of(layout.marked(layout.parent.flatten()[firsts]), causal=True)
    swapped = runner.forward(runner.swaps.batch(prefixes), conditions=violation.conditions)
    moved = runner.output_diff(swapped, runner.baseline(violation.conditions)).flatten()[firsts]
    sees = moved > DIFFERENT * violation.floor
    examples = layout.example_numbers(firsts)
    return examples[~sees].tolist(), examples[sees].tolist()

"""The inputs probe: account for every tensor that goes into a call."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..codes import finding
from ..errors import out_of_memory, quote
from ..evidence import Evidence, numbered
from ..layout.block_masks import block_masks_in
from ..layout.media.aux_inputs import MEDIA
from ..layout.modes import Batch
from ..layout.pytrees import is_cache, tensors_in
from ..layout.roles import role
from ..layout.unpack import packing_arguments
from ..measures import Coverage, not_covered, probed
from ..runtime.rounding import DIFFERENT
from ..runtime.swaps import other_values
from .outputs import LOSS_NOT_COVERED
from .probe import ProbeState


def run(state: ProbeState) -> Iterator[Evidence]:
    call = state.call
    findings = []
    coverage = []
    marks = packing_arguments(call.batch, call.layout).marks
    for key, ports in call.inputs.items():
        name = f"input {key}"
        value = call.batch[key]
        kind = role(key, value, call.layout)
        if is_cache(value):
            coverage.append(not_covered(name, "Nothing says which example owns what the cache holds."))
        if not ports or all(tensor.numel() <= 1 for tensor in tensors_in(value).values()):
            continue  # A setting, which is the same for every example.
        if key in call.layout.aux_inputs:
            coverage.append(_aux_input_coverage(state, key))
        elif key in state.runner.swaps.others:
            coverage.append(probed(name, "It was changed for some examples, to see whether the others' outputs move."))
        elif kind == "labels":
            coverage.append(LOSS_NOT_COVERED)
        elif kind or key == "attention_mask" or key in marks or block_masks_in(value, call.layout):
            coverage.append(probed(name, "It marks the boundaries, and was passed as it is."))
        elif all(port.has_owners for port in ports):
            coverage.append(
                probed(name, "Each example's part was taken on trust, and was used when that example ran alone.")
            )
        else:
            reached, note = _reach(state, key)
            coverage.append(not_covered(name, note))
            if len(reached) > 1:
                owners = f"owners={{{key!r}: each entry's example number}}"
                fix = f"Give probes.check or probes.capture {owners}, or 'shared' there if all may read it."
                findings.append(finding("input-without-owner", note, fix=fix))
    yield Evidence.from_findings("inputs", findings, coverage=coverage)


def _aux_input_coverage(state: ProbeState, key: str) -> Coverage:
    """Run the control for an image or the like: changing it must move the examples that own it."""
    name = f"input {key}"
    aux = state.layout.aux_inputs[key]
    if aux.form == "shared":
        return probed(name, "Every example may read all of it, as owners= says, and got it when it ran alone.")
    if not aux.is_content:
        return probed(name, "It describes another input. Each example's part was used when that example ran alone.")
    moved = _examples_moved_by(state, state.runner.swaps.aux_inputs(state.layout.real, [key]))
    unmoved = sorted(set(aux.owner[aux.owner >= 0].tolist()) - set(moved))
    if unmoved:
        return not_covered(name, f"Changing it moves no output of {numbered(unmoved)}, so a mix-up might not show.")
    if aux.is_stated:
        how = "as stated"
    elif aux.medium in MEDIA:
        how = "by the placeholders"
    else:
        how = "by their place"
    return probed(name, f"Its entries were assigned to examples {how}, and were changed with their tokens.")


def _examples_moved_by(state: ProbeState, batch: Batch) -> list[int]:
    """Return the examples whose outputs change under this batch, by more than swap's noise."""
    runner = state.runner
    conditions = state.outputs.conditions
    before = runner.forward(conditions=conditions)
    after = runner.forward(batch, conditions=conditions)
    change = state.layout.per_example(runner.output_diff(after, before).nan_to_num(1), "amax")
    floor = state.measures.get("swap_floor", 0)
    return (change > DIFFERENT * floor).nonzero()[:, 0].tolist()


def _reach(state: ProbeState, key: str) -> tuple[list[int], str]:
    """Return the examples whose outputs move with an input that has no owner, and a sentence that says so."""
    batch = state.call.batch
    generator = torch.Generator().manual_seed(state.runner.seed)
    if not any(tensor.is_floating_point() for tensor in tensors_in(batch[key]).values()):
        return [], f"Nothing says which example owns {key}."

    def changed(tensor: Tensor) -> Tensor:
        return other_values(tensor, generator) if tensor.is_floating_point() else tensor

    batch = {**batch, key: tree_map_only(Tensor, changed, batch[key])}
    try:
        reached = _examples_moved_by(state, batch)
    except Exception as error:  # The model may refuse random values.
        if out_of_memory(error):
            raise
        return [], f"Nothing says which example owns {key}, and other values for it were refused. {quote(error)}"
    where = numbered(reached) if reached else "no output that was probed"
    return reached, f"{key} reaches {where}, and nothing says which example owns it."

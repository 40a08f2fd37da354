"""The parameter probe: an example's weight gradients must not depend on its neighbours.

Outputs and input gradients can be clean while this is not: a kernel may forget the boundaries in its weight
gradient alone, and a leak behind a weight of 0 opens with the first update.

Every second example sends a cotangent to the parameters, before and after the others' tokens are swapped. The two
gradients must agree to the bit, or within their own rounding. In a large job, three neighbours stand for the batch.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from ..codes import finding
from ..evidence import Evidence
from ..layout.modes import Batch
from ..measures import PARAMETER_GRADIENTS, Measures, not_covered, percent, probed
from ..runtime.call import FEW
from ..runtime.distributed.lockstep import gives_gradients
from ..runtime.param_grads import distances, sampled_gradients, whole_norm
from ..runtime.passes import Perturbation
from ..runtime.rounding import CLEAN, COARSEST, DIFFERENT, too_coarse
from ..runtime.runner import Runner
from ..runtime.state import with_own_leaves
from .probe import ProbeState


def run(state: ProbeState) -> Iterator[Evidence]:
    yield probe_parameters(state.runner)


def probe_parameters(runner: Runner) -> Evidence:
    call = runner.call
    if not call.state.grad or not call.layout.is_packed:
        return Evidence("parameters", "skipped")
    if not gives_gradients():
        note = "The library that shards the model keeps them in buffers that training uses."
        return Evidence.from_findings("parameters", coverage=[not_covered(PARAMETER_GRADIENTS, note)])
    if not call.trainable:
        return Evidence("parameters", "skipped")
    if any(parameter.is_meta for parameter in call.model.parameters()):
        return Evidence.from_findings(
            "parameters", coverage=[not_covered(PARAMETER_GRADIENTS, "Offloaded weights get no gradient.")]
        )
    if call.is_large:
        with suppress(Exception):  # The model may refuse a batch that it did not collate.
            return _probe(runner.on(call.on_few_examples()), f"for {FEW} neighbouring examples packed by themselves")
    return _probe(runner, "for every second example")


def _probe(runner: Runner, scope: str) -> Evidence:
    call = runner.call
    layout = runner.call.layout
    senders = layout.of(range(1, layout.count, 2))
    before = _gradients(runner, call.batch, senders)
    others = layout.real & ~layout.context_of(senders, causal=False)
    moved = distances(before, _gradients(runner, runner.swaps.batch(others), senders))
    if not math.isfinite(whole_norm(before)):
        return Evidence.from_findings(
            "parameters",
            coverage=[
                not_covered(PARAMETER_GRADIENTS, "They hold NaN or infinity when dropout and other noise are frozen.")
            ],
        )
    crossed: list[str] = []
    resolution = 0.0
    if any(moved.values()):
        floors = distances(before, _gradients(runner, call.batch, senders, perturbation=Perturbation(1)))
        allowed = CLEAN / 2 if runner.half else DIFFERENT  # A half-precision floor is high enough as it is.
        least = max(runner.epsilon(), float(torch.tensor(list(floors.values())).median()))
        crossed = [name for name, size in moved.items() if size > allowed * max(floors[name], least)]
        resolution = allowed * least
    measures = Measures(parameter_change=max(moved.values(), default=0.0))
    if not crossed and resolution > COARSEST:
        return Evidence.from_findings(
            "parameters", measures=measures, coverage=[too_coarse(PARAMETER_GRADIENTS, resolution)]
        )
    if not crossed:
        note = f"They do not change, {scope}, when the other examples' tokens are swapped."
        return Evidence.from_findings("parameters", measures=measures, coverage=[probed(PARAMETER_GRADIENTS, note)])
    owners = [call.model.get_submodule(name.rpartition(".")[0]) for name in crossed]
    measures["modules"] = list(dict.fromkeys(call.names[owner] for owner in owners))
    message = (
        f"The outputs are kept apart, but one example's gradient for {crossed[0]} changes by "
        f"{percent(moved[crossed[0]])} when its neighbours' tokens change. It should not change."
    )
    fix = "Apply the boundaries in that module's weight gradient too, and in any path behind a weight of 0."
    fault = finding("parameter-gradient-crosses", message, module=measures["modules"][0], fix=fix)
    return Evidence.from_findings("parameters", [fault], measures=measures)


def _gradients(
    runner: Runner, batch: Batch, senders: Tensor, perturbation: Perturbation | None = None
) -> dict[str, Tensor]:
    call = runner.call

    def work() -> dict[str, Tensor]:
        parameters = {name: value for name, value in call.model.named_parameters() if name in call.trainable}
        with sampled_gradients(parameters) as samples:
            graph = runner.forward(batch, conditions=runner.quiet, graph=True, perturbation=perturbation)
            runner.input_grad_norms(graph, senders, skip_zeros=False, also=list(parameters.values()))
        return samples

    return with_own_leaves(call.model, work, trainable=call.trainable)

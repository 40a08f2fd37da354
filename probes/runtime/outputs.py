"""The first pass of a call, which settles what its outputs are and which example owns each entry.

A shape can mislead, as when a width equals the row's length. So unless it is plainly [rows, tokens, width], one short
example is run too, and the axes that change with it count tokens or examples. If the model returns no vector per token,
the outputs of its backbone and of the modules above it are probed too.
"""

import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CannotProbe, out_of_memory, quote
from ..layout.layout import Layout
from ..layout.modes import Batch
from ..layout.ports import Port, inner_port, is_evident, output_port
from ..layout.unpack import alone
from . import kernels, reference_attention
from .call import Call
from .distributed.lockstep import together
from .passes import AS_CALLED, Pass, RawPass
from .port_shifts import with_measured_shifts
from .precision import AttentionDtypes
from .rng import WatchRNG, watching_generators
from .runner import Runner, fresh
from .state import preserved, with_own_leaves


class BatchRefused(Exception):
    """The model raises on this batch even with nothing of ours attached."""


@dataclass(frozen=True)
class Output:
    """One tensor that the model returned."""

    port: Port
    shape: torch.Size
    is_float: bool
    #: Whether it holds anything at the entries that score a token of the next example.
    scores_across: bool
    #: Whether it was taken to lack its first tokens, with nothing at the boundaries to prove that.
    may_see_ahead: bool
    #: Whether no token moves it, as none moves an image's features or an encoder's states.
    of_aux_inputs: bool = False


def open_call(
    runner: Runner, watchers: Sequence[AbstractContextManager[Any]] = (), *, graph: bool = True
) -> tuple[Pass, list[Output]]:
    """Make the first pass, and give the runner its ports. Return the pass, and what the model returned."""
    call = runner.call
    layout = call.layout
    runner.watched = _backbone_and_above(call)
    first = _first_pass(runner, watchers, graph)
    if not runner.watched and all(tensor.numel() <= 1 for tensor in first.returned.values()):
        runner.watched = _last_to_see_each_token(runner)
        first = _first_pass(runner, (), graph)

    floats = {path: tensor for path, tensor in first.tensors.items() if tensor.is_floating_point() and tensor.numel()}
    of_aux_inputs = _of_aux_inputs(runner, floats)
    floats = {path: tensor for path, tensor in floats.items() if path not in of_aux_inputs}
    returned = {path: tensor for path, tensor in floats.items() if path in first.returned}
    if any(is_evident(tensor.shape, layout) and tensor.shape[2] > 1 for tensor in returned.values()):
        floats = returned
    ports = _ports(runner, floats)
    ports |= {path: Port(path) for path, port in ports.items() if _has_slots(runner, port, first)}

    chosen = _choose_ports(runner, ports, first)
    runner.ports = [port for port in with_measured_shifts(runner, chosen, floats) if port.owned(layout).any()]
    runner.unbuilt = first.unbuilt

    ports |= {port.path: port for port in runner.ports}
    outputs = []
    for path, tensor in first.returned.items():
        outputs.append(_describe(ports.get(path, Port(path)), tensor.detach(), call, path in of_aux_inputs))
    return runner.laid_out(first, layout, AS_CALLED, partial(runner.forward, graph=True)), outputs


def _choose_ports(runner: Runner, ports: dict[str, Port], first: RawPass) -> list[Port]:
    """Return the ports to probe, the main one first. The runner stops watching inner modules if none is chosen."""
    tensors = first.tensors
    returned = [port for path, port in ports.items() if path in first.returned and port.has_owners]
    wide = [port for port in returned if port.by_token and port.width(tensors[port.path].shape) > 1]
    # A loss, a pooled vector or one number per token is too little to go on, so look further in as well.
    inner = [port for path, port in ports.items() if path in first.inner and port.by_token and port.extra >= 0]
    if wide or not inner:
        runner.watched = []
        inner = []
    chosen = dict.fromkeys([*wide, *inner, *returned])
    return sorted(chosen, key=lambda port: port.path not in first.unbuilt)


def _of_aux_inputs(runner: Runner, floats: dict[str, Tensor]) -> set[str]:
    """Return the outputs that are made before the tokens come in. Their shapes may match the tokens' by chance."""
    call = runner.call
    layout = call.layout
    doubtful = set()
    for path, tensor in floats.items():
        if tensor.ndim and (call.has_source or not is_evident(tensor.shape, layout)):
            doubtful.add(path)
    if not doubtful or not any(aux.is_content for aux in layout.aux_inputs.values()):
        return set()
    swapped = runner.swaps.batch(layout.real, aux_inputs=False)
    before = runner.raw_pass(call.batch, conditions=runner.quiet).tensors
    after = runner.raw_pass(swapped, conditions=runner.quiet).tensors
    unmoved = {path for path in doubtful & before.keys() & after.keys() if torch.equal(before[path], after[path])}
    return unmoved if len(unmoved) < len(floats) else set()


def _describe(port: Port, tensor: Tensor, call: Call, of_aux_inputs: bool) -> Output:
    layout = call.layout
    scores_across = False
    may_see_ahead = False
    if port.ahead:
        scores_across = bool(port.view(tensor)[port.tokens(layout) < 0].any())
    elif port.shift > 0 and call.causal:
        starts = layout.real & (layout.offset == 0)
        may_see_ahead = not port.lay_out(tensor, layout)[starts].any()
    return Output(port, tensor.shape, tensor.is_floating_point(), scores_across, may_see_ahead, of_aux_inputs)


def _has_slots(runner: Runner, port: Port, first: RawPass) -> bool:
    """Return whether [rows, n] is room for each example's result, and not one result of the row that is n wide."""
    layout = runner.call.layout
    if port.unit != "row" or port.path not in first.returned or port.width(first.returned[port.path].shape) < 2:
        return False
    fullest = layout.examples_by_row.index(max(layout.examples_by_row))
    in_row = layout.examples_in_row(fullest)
    first_swapped = runner.swaps.batch(layout.of([in_row[0]]))
    last_swapped = runner.swaps.batch(layout.of([in_row[-1]]))

    def result(batch: Batch) -> Tensor:
        return runner.raw_pass(batch, conditions=runner.quiet).returned[port.path]

    before = result(runner.call.batch)
    moves_with_first = result(first_swapped) != before
    moves_with_last = result(last_swapped) != before
    return bool(moves_with_first.any() and moves_with_last.any() and not (moves_with_first & moves_with_last).any())


def _backbone_and_above(call: Call) -> list[nn.Module]:
    """Return the backbone and every module outside it, whose outputs may have to be probed too."""
    backbone = getattr(call.core, "base_model", call.core)
    if backbone is None or backbone is call.model:
        return []
    below = {call.model, *backbone.modules()}
    return [backbone, *(module for module in call.model.modules() if module not in below)]


def _last_to_see_each_token(runner: Runner) -> list[nn.Module]:
    """Find the last module with one output per token, for a model of one's own that returns only its loss."""
    call = runner.call
    per_token: list[nn.Module] = []

    def note(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and inner_port(output.shape, call.layout):
            per_token.append(module)

    with preserved(call.model):
        for module in call.model.modules():
            module.register_forward_hook(note)
        runner.raw_pass(graph=True)
    return [module for module in per_token[-1:] if module is not call.embedding]


def _first_pass(runner: Runner, watchers: Sequence[AbstractContextManager[Any]], graph: bool) -> RawPass:
    """Make a pass that also records the dtypes in use and the random draws."""
    call = runner.call

    def note_dtype(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            runner.dtypes.add(output.dtype)

    all_watchers: list[AbstractContextManager[Any]] = [watching_generators(runner.noise, call.devices)]
    if not kernels.is_compiled_kernel(call.backend, call.tokens.device):  # It refuses to run under a mode.
        all_watchers += [WatchRNG(runner.noise, call.layout.size), AttentionDtypes(runner.dtypes), *watchers]
    try:
        with preserved(call.model):
            for module in call.model.modules():
                if module._parameters:
                    module.register_forward_hook(note_dtype)
            return runner.raw_pass(graph=graph, watchers=all_watchers)
    except Exception as error:
        if not out_of_memory(error) and not isinstance(error, CannotProbe):
            _raise_if_refused(call)
        raise


def _raise_if_refused(call: Call) -> None:
    """Call the model as its user would. If that works, the failure was ours."""
    try:
        with torch.set_grad_enabled(call.model.training), together("a plain call"):
            with_own_leaves(call.model, lambda: call.invoke(fresh(call.batch)), trainable=call.trainable)
    except Exception as error:
        if out_of_memory(error):
            raise
        if any(frame.filename == reference_attention.__file__ for frame in traceback.extract_tb(error.__traceback__)):
            kernel = call.backend if kernels.has_reference(call.backend) else "torch's own"
            reason = f"The reference kernel that runs in place of {kernel} cannot run this batch. {quote(error)}"
            raise CannotProbe(reason) from error
        raise BatchRefused(quote(error)) from error


def _ports(runner: Runner, tensors: dict[str, Tensor]) -> dict[str, Port]:
    layout = runner.call.layout
    doubtful = [path for path, tensor in tensors.items() if tensor.ndim and not is_evident(tensor.shape, layout)]
    shapes = _shapes_alone(runner) if doubtful else {}
    return {path: output_port(path, tensor.shape, layout, shapes.get(path)) for path, tensor in tensors.items()}


def _shapes_alone(runner: Runner) -> dict[str, tuple[torch.Size, Layout]]:
    """Return each output's shape for one short example, in a row of another length than the batch's."""
    call = runner.call
    layout = call.layout
    # The shortest of at least three tokens, or else the longest.
    tokens = min(layout.tokens, key=lambda example: (-min(len(example), 3), len(example)))
    tokens = tokens[: max(layout.shape[1] - 1, 1)]
    single = Layout.single(len(tokens))
    try:
        raw = runner.raw_pass(alone(call.batch, layout, tokens), single)
    except Exception:
        return {}  # The solo probe meets the same failure, and reports it.
    return {path: (tensor.shape, single) for path, tensor in raw.tensors.items()}

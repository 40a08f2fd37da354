"""The first pass of a call, which settles what its outputs are and which example owns each entry."""

import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CannotProbe, out_of_memory, quote
from ..packing.layout import Layout
from ..packing.ports import Port, inner_port, is_evident, output_port
from ..packing.unpacking import alone
from . import kernels
from .alignment import aligned
from .call import Call
from .lockstep import together
from .noise import WatchDraws, watching_generators
from .pass_data import AS_CALLED, Pass, Trace
from .runner import Runner, fresh
from .state import preserved, with_own_leaves


class Refused(Exception):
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
    of_side_inputs: bool = False


def open_call(
    runner: Runner, watchers: Sequence[AbstractContextManager[Any]] = (), *, graph: bool = True
) -> tuple[Pass, list[Output]]:
    """Make the first pass, and give the runner its ports."""
    call, layout = runner.call, runner.call.layout
    runner.watched = _backbone_and_above(call)
    first = _first_trace(runner, watchers, graph)
    if not runner.watched and all(tensor.numel() <= 1 for tensor in first.returned.values()):
        runner.watched = _last_to_see_each_token(runner)
        first = _first_trace(runner, (), graph)
    floats = {path: tensor for path, tensor in first.tensors.items() if tensor.is_floating_point() and tensor.numel()}
    aside = _of_side_inputs(runner, floats)
    floats = {path: tensor for path, tensor in floats.items() if path not in aside}
    if any(is_evident(t.shape, layout) and t.shape[2] > 1 for path, t in floats.items() if path in first.returned):
        floats = {path: tensor for path, tensor in floats.items() if path in first.returned}
    ports = _ports(runner, floats)
    ports |= {path: Port(path) for path, port in ports.items() if _has_slots(runner, port, first)}

    returned = [port for path, port in ports.items() if path in first.returned and port.has_owners]
    wide = [port for port in returned if port.by_token and port.width(floats[port.path].shape) > 1]
    # A loss, a pooled vector or one number a token is too little to go on, so look further in as well.
    inner = [port for path, port in ports.items() if path in first.inner and port.by_token and port.extra >= 0]
    if wide or not inner:
        runner.watched, inner = [], []
    chosen = sorted(dict.fromkeys([*wide, *inner, *returned]), key=lambda port: port.path not in first.unbuilt)
    runner.ports = [port for port in aligned(runner, chosen, floats) if port.owned(layout).any()]
    runner.unbuilt = first.unbuilt

    settled = ports | {port.path: port for port in runner.ports}
    outputs = [_output(settled.get(path, Port(path)), tensor.detach(), call) for path, tensor in first.returned.items()]
    outputs = [replace(output, of_side_inputs=output.port.path in aside) for output in outputs]
    return runner.laid_out(first, layout, AS_CALLED, partial(runner.forward, graph=True)), outputs


def _of_side_inputs(runner: Runner, floats: dict[str, Tensor]) -> set[str]:
    """The outputs that are made before the tokens come in. Their shapes may match the tokens' by chance."""
    call, layout = runner.call, runner.call.layout
    doubtful = {path for path, t in floats.items() if t.ndim and (call.has_source or not is_evident(t.shape, layout))}
    if not doubtful or not any(side.is_content for side in layout.sides.values()):
        return set()
    swapped = runner.swaps.batch(layout.real, sides=False)
    before, after = (runner.trace(batch, conditions=runner.quiet).tensors for batch in (call.batch, swapped))
    unmoved = {path for path in doubtful & before.keys() & after.keys() if torch.equal(before[path], after[path])}
    return unmoved if len(unmoved) < len(floats) else set()


def _output(port: Port, tensor: Tensor, call: Call) -> Output:
    layout, across, may_see_ahead = call.layout, False, False
    if port.ahead:
        across = bool(port.view(tensor)[port.tokens(layout) < 0].any())
    elif port.shift > 0 and call.causal:
        starts = layout.real & (layout.offset == 0)
        may_see_ahead = not port.lay_out(tensor, layout)[starts].any()
    return Output(port, tensor.shape, tensor.is_floating_point(), across, may_see_ahead)


def _has_slots(runner: Runner, port: Port, first: Trace) -> bool:
    """Whether [rows, n] is room for each example's result, and not one result of the row that is n wide."""
    layout = runner.call.layout
    if port.unit != "row" or port.path not in first.returned or port.width(first.returned[port.path].shape) < 2:
        return False
    fullest = layout.examples_by_row.index(max(layout.examples_by_row))
    examples = layout.owner[fullest][layout.real[fullest]][[0, -1]].tolist()
    batches = [runner.call.batch, *(runner.swaps.batch(layout.of([example])) for example in examples)]
    before, *after = (runner.trace(batch, conditions=runner.quiet).returned[port.path] for batch in batches)
    with_first, with_last = (each != before for each in after)
    return bool(with_first.any() and with_last.any() and not (with_first & with_last).any())


def _backbone_and_above(call: Call) -> list[nn.Module]:
    backbone = getattr(call.core, "base_model", call.core)
    if backbone is None or backbone is call.model:
        return []
    below = {call.model, *backbone.modules()}
    return [backbone, *(module for module in call.model.modules() if module not in below)]


def _last_to_see_each_token(runner: Runner) -> list[nn.Module]:
    """For a model of one's own that returns only its loss."""
    call, seen = runner.call, list[nn.Module]()

    def note(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and inner_port(output.shape, call.layout):
            seen.append(module)

    with preserved(call.model):
        for module in call.model.modules():
            module.register_forward_hook(note)
        runner.trace(graph=True)
    return [module for module in seen[-1:] if module is not call.embedding]


def _first_trace(runner: Runner, watchers: Sequence[AbstractContextManager[Any]], graph: bool) -> Trace:
    call = runner.call

    def note_dtype(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            runner.dtypes.add(output.dtype)

    every: list[AbstractContextManager[Any]] = [
        watching_generators(runner.noise, call.devices),
        WatchDraws(runner.noise, call.layout.owner.numel()),
        *watchers,
    ]
    usable = every[:1] if kernels.is_compiled_kernel(call.backend, call.tokens.device) else every
    try:
        with preserved(call.model):
            for module in call.model.modules():
                if module._parameters:
                    module.register_forward_hook(note_dtype)
            return runner.trace(graph=graph, watchers=usable)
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
        if any(frame.filename == kernels.__file__ for frame in traceback.extract_tb(error.__traceback__)):
            reason = f"The reference kernel that stands in for {call.backend} cannot run this batch. {quote(error)}"
            raise CannotProbe(reason) from error
        raise Refused(quote(error)) from error


def _ports(runner: Runner, tensors: dict[str, Tensor]) -> dict[str, Port]:
    layout = runner.call.layout
    doubtful = [path for path, tensor in tensors.items() if tensor.ndim and not is_evident(tensor.shape, layout)]
    shapes = _shapes_alone(runner) if doubtful else {}
    return {path: output_port(path, tensor.shape, layout, shapes.get(path)) for path, tensor in tensors.items()}


def _shapes_alone(runner: Runner) -> dict[str, tuple[torch.Size, Layout]]:
    """Each output's shape for one short example, in a row of another length than the batch's."""
    call, layout = runner.call, runner.call.layout
    tokens = min(layout.tokens, key=lambda tokens: (-min(len(tokens), 3), len(tokens)))[: max(layout.shape[1] - 1, 1)]
    single = Layout.single(len(tokens))
    try:
        trace = runner.trace(alone(call.batch, layout, tokens), single)
    except Exception:
        return {}  # The solo probe meets the same failure, and reports it.
    return {path: (tensor.shape, single) for path, tensor in trace.tensors.items()}

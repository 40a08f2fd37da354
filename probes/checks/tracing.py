"""Finding the modules that carry information across a boundary, by measurement alone.

Every module's inputs and outputs are compared with what they should be, and then put right. A fault
therefore shows once, in the innermost module whose own code made it, and never in those that follow.

A gradient's leak is traced in the backward pass, where the right value is 0. Other leaks are traced against the
unswapped run, and differences against the example alone. A module whose tensors cannot be matched with tokens counts as
part of its caller.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..evidence import Violation
from ..layout.layout import Layout
from ..layout.modes import Batch
from ..layout.ports import Port, inner_port
from ..runtime.passes import Conditions
from ..runtime.rounding import CLEAN
from ..runtime.runner import Runner
from ..runtime.skip_logits import Unbuilt
from ..runtime.solo_runs import SoloRuns
from ..runtime.state import preserved

#: Between two modules, a change of this many rounding steps is real. Half precision has none to spare.
_STEPS = 256
_HALF_STEPS = 4


@dataclass
class _Frame:
    """One call of one module."""

    module: nn.Module
    outer: "_Frame | None"
    number: int = 0
    #: Its tensors could not be matched with tokens, so it cannot be told apart from its caller.
    opaque: bool = False

    def blame(self) -> nn.Module:
        return self.outer.blame() if self.opaque and self.outer else self.module


@dataclass(frozen=True)
class _Crossing:
    """A tensor on its way into a module or out of it."""

    frame: _Frame
    is_output: bool
    #: Its place among that side's tensors.
    index: int
    port: Port
    #: The token of each entry, as an index into the flattened batch, or -1.
    tokens: Tensor

    @property
    def key(self) -> tuple[nn.Module, int, bool, int]:
        return self.frame.module, self.frame.number, self.is_output, self.index

    def entries(self, marks: Tensor) -> Tensor:
        """Return which entries stand at the tokens that the [rows, tokens] `marks` pick."""
        return marks.flatten()[self.tokens] & (self.tokens >= 0)

    def maker(self, *, backward: bool) -> nn.Module:
        """Return the module whose own code made this tensor, or its gradient."""
        by_caller = self.is_output == backward
        return (self.frame.outer if by_caller and self.frame.outer else self.frame).blame()


def _port(tensor: Tensor, layout: Layout, module: nn.Module, is_output: bool) -> Port | None:
    if isinstance(module, nn.Conv1d) and tensor.ndim == 3 and tensor.shape[2] >= layout.shape[1]:
        # A causal convolution pads its input at the start, or cuts its output at the end.
        extra = tensor.shape[2] - layout.shape[1]
        port = Port("", "token", (0, 2), extra, 0 if is_output else -extra)
        return port if port.fits(tensor.shape, layout) else None
    return inner_port(tensor.shape, layout)


def _tracing(
    model: nn.Module, layout: Layout, visit: Callable[[_Crossing, Tensor], Tensor], *, backward: bool, row: int = 0
) -> ExitStack:
    """Pass each tensor through `visit`. One that all rows share, as positions may be, is read as that of `row`."""
    stack = [_Frame(model, None)]
    calls = Counter[nn.Module]()
    one_row = Layout.single(layout.shape[1])

    def crossing(frame: _Frame, is_output: bool, index: int, tensor: Tensor) -> _Crossing | None:
        port = _port(tensor, layout, frame.module, is_output)
        if port:
            return _Crossing(frame, is_output, index, port, port.tokens(layout))
        if backward or tensor.shape[:1] != (1,):
            return None
        port = inner_port(tensor.shape, one_row)
        if port is None:
            return None
        return _Crossing(frame, is_output, index, port, port.tokens(one_row) + row * layout.shape[1])

    def through(frame: _Frame, values: Any, is_output: bool) -> Any:
        leaves = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not isinstance(leaf, Unbuilt)]
        tensors = {id(tensor): tensor for tensor in leaves if is_output or tensor.is_floating_point()}
        changed: dict[int, Tensor] = {}
        for key, tensor in tensors.items():
            matched = crossing(frame, is_output, len(changed), tensor)
            if matched:
                changed[key] = visit(matched, tensor)
        if is_output == backward:
            frame.opaque = bool(tensors) and not changed
        if all(tensor is tensors[key] for key, tensor in changed.items()):
            return values
        return tree_map_only(Tensor, lambda tensor: changed.get(id(tensor), tensor), values)

    def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
        calls[module] += 1
        stack.append(_Frame(module, stack[-1], calls[module]))
        return through(stack[-1], (args, kwargs), False)

    def leave(module: nn.Module, args: Any, output: Any) -> Any:
        return through(stack.pop(), output, True)

    unhook = preserved(model)
    for module in list(model.modules())[1:]:
        module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
        module.register_forward_hook(leave, always_call=True)
    return unhook


def _forbidden(runner: Runner, violation: Violation) -> Tensor:
    """Return the tokens that the gradient of this violation's pass should not have reached."""
    layout = runner.call.layout
    if violation.fault == "padding":
        return ~layout.real
    return layout.real & ~layout.context_of(violation.tokens, causal=bool(runner.call.causal))


def by_gradient(runner: Runner, violations: Sequence[Violation]) -> set[nn.Module]:
    layout = runner.call.layout
    blamed = set[nn.Module]()

    def visit(crossing: _Crossing, tensor: Tensor) -> Tensor:
        def clean(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            if violation.fault == "non-finite":
                cleaned = gradient.nan_to_num(0, 0, 0)
                faulty = not gradient.isfinite().all()
            else:
                forbidden = crossing.entries(_forbidden(runner, violation))
                faulty = bool(crossing.port.view(gradient)[forbidden].nan_to_num(0).any())
                cleaned = gradient.clone() if faulty else gradient
                if faulty:
                    crossing.port.view(cleaned)[forbidden] = 0
            if faulty:
                blamed.add(crossing.maker(backward=True))
            return cleaned

        if tensor.requires_grad:
            tensor = tensor.clone()  # Its own node, so that other users of the tensor are not mixed in.
            if tensor.requires_grad:
                tensor.register_hook(clean)
        return tensor

    with _tracing(runner.call.model, layout, visit, backward=True):
        graph = runner.forward(conditions=violations[0].conditions, graph=True)
        for violation in violations:
            runner.input_grad_norms(graph, violation.tokens)
    return blamed


def makers_of_nan(runner: Runner, conditions: Conditions) -> set[nn.Module]:
    blamed = set[nn.Module]()

    def visit(crossing: _Crossing, tensor: Tensor) -> Tensor:
        if not (tensor.isnan() | tensor.isposinf()).any():  # A mask may hold -inf.
            return tensor
        blamed.add(crossing.maker(backward=False))
        return tensor.nan_to_num(0, 0, 0)

    with _tracing(runner.call.model, runner.call.layout, visit, backward=False):
        runner.raw_pass(conditions=conditions)
    return blamed


def _by_comparison(
    runner: Runner,
    tokens: Tensor,
    reference: tuple[Batch, Layout],
    trial: Batch,
    conditions: Conditions,
    tolerance: float,
) -> set[nn.Module]:
    """Compare one example's `tokens` in the trial with their values in the reference, which may be a solo run."""
    layout = runner.call.layout
    row = int(tokens.any(1).nonzero())
    in_reference = tokens if reference[1] is layout else reference[1].real
    recorded: dict[tuple[nn.Module, int, bool, int], Tensor] = {}
    blamed: set[nn.Module] = set()

    def record(crossing: _Crossing, tensor: Tensor) -> Tensor:
        recorded[crossing.key] = crossing.port.view(tensor.detach())[crossing.entries(in_reference)]
        return tensor

    def compare(crossing: _Crossing, tensor: Tensor) -> Tensor:
        wanted = recorded.pop(crossing.key, None)
        place = crossing.entries(tokens)
        values = crossing.port.view(tensor.detach())[place]
        if wanted is None or wanted.shape != values.shape or torch.equal(wanted, values):
            return tensor
        if not tolerance or (values.float() - wanted.float()).abs().max() > tolerance * wanted.float().abs().max():
            blamed.add(crossing.maker(backward=False))
        tensor = tensor.detach().clone()
        crossing.port.view(tensor)[place] = wanted
        return tensor

    with _tracing(runner.call.model, reference[1], record, backward=False, row=row if reference[1] is layout else 0):
        runner.raw_pass(*reference, conditions=conditions)
    with _tracing(runner.call.model, layout, compare, backward=False, row=row):
        runner.raw_pass(trial, conditions=conditions)
    return blamed


def by_swap(runner: Runner, violation: Violation) -> set[nn.Module]:
    call = runner.call
    layout = runner.call.layout
    example = layout.of([layout.example_at(violation.size.argmax())])
    unswapped = example & ~layout.readers_of(violation.tokens, causal=bool(call.causal))
    steps = _HALF_STEPS if runner.half and not violation.conditions.dtype else _STEPS
    in_float64 = violation.conditions.dtype == torch.float64  # There the floor is that of rounding which crosses.
    for tolerance in (max(steps * runner.epsilon(violation.conditions), _STEPS * violation.floor * in_float64), 0.0):
        swapped = runner.swaps.batch(violation.tokens, aux_inputs=runner.follows_aux_inputs)
        blamed = _by_comparison(runner, unswapped, (call.batch, layout), swapped, violation.conditions, tolerance)
        if blamed:
            break
    return blamed


def by_solo(runner: Runner, violation: Violation) -> set[nn.Module]:
    example = runner.call.layout.examples_at(violation.tokens)[0]
    solo = SoloRuns(runner, violation.conditions)
    tolerance = max(CLEAN * violation.floor, _STEPS * runner.epsilon(Conditions(dtype=torch.float32)))
    reference = (solo.batch(example), solo.layout_of(example))
    return _by_comparison(runner, violation.tokens, reference, runner.call.batch, violation.conditions, tolerance)

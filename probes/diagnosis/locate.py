"""Finding the modules that carry information across a boundary, by measurement alone.

Every module's inputs and outputs are compared with what they should be, and then put right. A fault
therefore shows once, in the innermost module whose own code made it, and never in those that follow.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..evidence.gradient import Graph
from ..evidence.rounding import CLEAN
from ..evidence.solo import Solo
from ..evidence.swap import Swapper
from ..models.subject import Subject
from .verdict import Judgement


@dataclass
class _Call:
    module: nn.Module
    outer: "_Call | None"
    number: int = 0
    #: Its tensors could not be matched with tokens, so it cannot be told apart from its caller.
    opaque: bool = False

    def blame(self) -> nn.Module:
        return self.outer.blame() if self.opaque and self.outer else self.module


View = Callable[[Tensor], Tensor]
#: (call, is it an output, its place among that side's tensors, the tensor, its view by token) -> tensor
Visit = Callable[[_Call, bool, int, Tensor, View], Tensor]


def _by_token(size: torch.Size, shape: tuple[int, int], module: nn.Module, output: bool) -> View | None:
    """How to view a tensor as [rows, tokens, ...], if it has one entry a token."""
    rows, width = shape
    if isinstance(module, nn.Conv1d) and len(size) == 3 and size[0] == rows and size[2] >= width:
        return (lambda t: t.mT[:, :width]) if output else (lambda t: t.mT[:, -width:])
    if len(size) < 2 or (len(size) > 3 and size[-2:] == (width, width)):
        return None
    if size[0] in (rows, 1) and width in size[1:]:
        axis = list(size).index(width, 1)
        return lambda t: t.movedim(axis, 1)
    if size[0] == rows * width:
        return lambda t: t.unflatten(0, shape)
    if size[:2] == (width, rows):
        return lambda t: t.transpose(0, 1)
    return (lambda t: t.movedim(0, 2)) if size[1:3] == shape else None


@contextmanager
def _tracing(model: nn.Module, shape: tuple[int, int], visit: Visit, *, backward: bool) -> Iterator[None]:
    stack, calls = [_Call(model, None)], Counter[nn.Module]()

    def through(call: _Call, values: Any, output: bool) -> Any:
        tensors = [t for t in tree_leaves(values) if isinstance(t, Tensor) and (output or t.is_floating_point())]
        views = {id(t): (t, _by_token(t.shape, shape, call.module, output)) for t in tensors}
        matched = [(t, view) for t, view in views.values() if view]
        if output == backward:
            call.opaque = bool(tensors) and not matched
        changed = {id(t): visit(call, output, index, t, view) for index, (t, view) in enumerate(matched)}
        if all(changed[id(t)] is t for t, _ in matched):
            return values
        return tree_map_only(Tensor, lambda t: changed.get(id(t), t), values)

    def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
        calls[module] += 1
        stack.append(_Call(module, stack[-1], calls[module]))
        return through(stack[-1], (args, kwargs), False)

    def leave(module: nn.Module, args: Any, output: Any) -> Any:
        return through(stack.pop(), output, True)

    with ExitStack() as hooks:
        for module in list(model.modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def _by_gradient(subject: Subject, passes: list[tuple[Tensor, Tensor]]) -> set[nn.Module]:
    """Each pass is (tokens that send a cotangent, tokens that must get none)."""
    blamed: set[nn.Module] = set()
    forbidden = passes[0][1]

    def visit(call: _Call, output: bool, index: int, tensor: Tensor, view: View) -> Tensor:
        def clean(gradient: Tensor | None) -> Tensor | None:
            if gradient is None or view(gradient).shape[:2] != forbidden.shape:
                return None
            if not view(gradient)[forbidden].nan_to_num(0).any():
                return None
            blamed.add((call.outer if output and call.outer else call).blame())
            gradient = gradient.clone()
            view(gradient)[forbidden] = 0
            return gradient

        if tensor.requires_grad:
            tensor = tensor.clone()  # Its own node, so that other users of the tensor are not mixed in.
            if tensor.requires_grad:
                tensor.register_hook(clean)
        return tensor

    with _tracing(subject.model, subject.layout.shape, visit, backward=True):
        graph = Graph(subject, subject.run(leaf=True))
        for tokens, forbidden in passes:  # noqa: B007 (read by `clean`)
            graph.pull(tokens)
    return blamed


def _by_comparison(
    subject: Subject,
    tokens: Tensor,
    reference: Callable[[], Any],
    trial: Callable[[], Any],
    tolerance: float,
    *,
    alone: bool,
) -> set[nn.Module]:
    """Hold `tokens` of one row in the trial to their values in the reference, which may be a solo run."""
    width = subject.layout.shape[1]
    row, columns = int(tokens[0]) // width, tokens % width
    recorded: dict[tuple[nn.Module, int, bool, int], Tensor] = {}
    blamed: set[nn.Module] = set()

    def record(call: _Call, output: bool, index: int, tensor: Tensor, view: View) -> Tensor:
        values = view(tensor.detach())
        recorded[call.module, call.number, output, index] = (
            values[0].clone() if alone else values[row % len(values), columns]
        )
        return tensor

    def compare(call: _Call, output: bool, index: int, tensor: Tensor, view: View) -> Tensor:
        wanted = recorded.pop((call.module, call.number, output, index), None)
        place = (row % len(view(tensor)), columns)
        values = view(tensor.detach())[place]
        if wanted is None or wanted.shape != values.shape or torch.equal(wanted, values):
            return tensor
        if (values.float() - wanted.float()).abs().max() > tolerance * wanted.float().abs().max():
            blamed.add((call if output or not call.outer else call.outer).blame())
        tensor = tensor.detach().clone()
        view(tensor)[place] = wanted
        return tensor

    with _tracing(subject.model, (1, len(tokens)) if alone else subject.layout.shape, record, backward=False):
        reference()
    with _tracing(subject.model, subject.layout.shape, compare, backward=False):
        trial()
    return blamed


def locate(subject: Subject, found: Judgement) -> list[nn.Module]:
    """The modules that make the batch leak or differ, in the order of `named_modules()`."""
    layout, gradient, swap = subject.layout, found.gradient, found.swap
    crossed = gradient.crossed[-3:] if subject.is_large else gradient.crossed
    passes = [(tokens, layout.real & ~tokens) for tokens in crossed + gradient.future]
    if found.verdict == "differs":
        passes = [(tokens, ~layout.real) for tokens in gradient.padding[:1]]
    blamed = _by_gradient(subject, passes) if passes else set()

    if swap.leaks:
        swapped, moved = max(swap.crossed + swap.future, key=lambda entry: float(entry[1].max()))
        example = layout.of([int(layout.owner.flatten()[moved.argmax()])])
        batch, wide = Swapper(subject).batch(swapped), swap.wide
        rounding = subject.epsilon(wide=wide) * (4 if subject.half and not wide else 256)
        for tolerance in (rounding, 0.0):
            blamed |= _by_comparison(
                subject,
                (example & ~swapped).flatten().nonzero()[:, 0],
                lambda: subject.run(wide=wide),
                lambda: subject.run(batch, wide=wide),
                tolerance,
                alone=False,
            )
            if blamed:
                break
    elif found.verdict == "differs" and not blamed:
        solo = Solo(subject, wide=found.solo.wide)
        solo.run(found.solo.example)
        blamed = _by_comparison(
            subject,
            layout.tokens[found.solo.example],
            lambda: solo.run(found.solo.example),
            lambda: subject.run(wide=solo.wide),
            max(CLEAN * found.solo.floor, 256 * subject.epsilon(wide=True)),
            alone=True,
        )
    return [module for module in subject.names if module in blamed]

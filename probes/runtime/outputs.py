"""The first pass of a call, which settles what its outputs are and which example owns each entry."""

import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CannotProbe, out_of_memory, quote
from ..layout.layout import Layout
from ..layout.ports import Port, inner_port, is_evident, output_port
from ..layout.roles import with_role
from ..layout.unpack import alone
from . import kernels
from .call import Call
from .distributed.lockstep import together
from .passes import AS_CALLED, Pass, RawPass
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
    """Make the first pass, and give the runner its ports."""
    call = runner.call
    layout = runner.call.layout
    runner.watched = _backbone_and_above(call)
    first = _first_trace(runner, watchers, graph)
    if not runner.watched and all(tensor.numel() <= 1 for tensor in first.returned.values()):
        runner.watched = _last_to_see_each_token(runner)
        first = _first_trace(runner, (), graph)
    floats = {path: tensor for path, tensor in first.tensors.items() if tensor.is_floating_point() and tensor.numel()}
    aside = _of_aux_inputs(runner, floats)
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
        runner.watched = []
        inner = []
    chosen = sorted(dict.fromkeys([*wide, *inner, *returned]), key=lambda port: port.path not in first.unbuilt)
    runner.ports = [port for port in aligned(runner, chosen, floats) if port.owned(layout).any()]
    runner.unbuilt = first.unbuilt

    settled = ports | {port.path: port for port in runner.ports}
    outputs = [_output(settled.get(path, Port(path)), tensor.detach(), call) for path, tensor in first.returned.items()]
    outputs = [replace(output, of_aux_inputs=output.port.path in aside) for output in outputs]
    return runner.laid_out(first, layout, AS_CALLED, partial(runner.forward, graph=True)), outputs


def _of_aux_inputs(runner: Runner, floats: dict[str, Tensor]) -> set[str]:
    """The outputs that are made before the tokens come in. Their shapes may match the tokens' by chance."""
    call = runner.call
    layout = runner.call.layout
    doubtful = {path for path, t in floats.items() if t.ndim and (call.has_source or not is_evident(t.shape, layout))}
    if not doubtful or not any(aux.is_content for aux in layout.aux_inputs.values()):
        return set()
    swapped = runner.swaps.batch(layout.real, aux_inputs=False)
    before, after = (runner.trace(batch, conditions=runner.quiet).tensors for batch in (call.batch, swapped))
    unmoved = {path for path in doubtful & before.keys() & after.keys() if torch.equal(before[path], after[path])}
    return unmoved if len(unmoved) < len(floats) else set()


def _output(port: Port, tensor: Tensor, call: Call) -> Output:
    layout = call.layout
    across = False
    may_see_ahead = False
    if port.ahead:
        across = bool(port.view(tensor)[port.tokens(layout) < 0].any())
    elif port.shift > 0 and call.causal:
        starts = layout.real & (layout.offset == 0)
        may_see_ahead = not port.lay_out(tensor, layout)[starts].any()
    return Output(port, tensor.shape, tensor.is_floating_point(), across, may_see_ahead)


def _has_slots(runner: Runner, port: Port, first: RawPass) -> bool:
    """Whether [rows, n] is room for each example's result, and not one result of the row that is n wide."""
    layout = runner.call.layout
    if port.unit != "row" or port.path not in first.returned or port.width(first.returned[port.path].shape) < 2:
        return False
    fullest = layout.examples_by_row.index(max(layout.examples_by_row))
    in_row = layout.examples_in_row(fullest)
    examples = [in_row[0], in_row[-1]]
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
    call = runner.call
    seen = list[nn.Module]()

    def note(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and inner_port(output.shape, call.layout):
            seen.append(module)

    with preserved(call.model):
        for module in call.model.modules():
            module.register_forward_hook(note)
        runner.trace(graph=True)
    return [module for module in seen[-1:] if module is not call.embedding]


def _first_trace(runner: Runner, watchers: Sequence[AbstractContextManager[Any]], graph: bool) -> RawPass:
    call = runner.call

    def note_dtype(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            runner.dtypes.add(output.dtype)

    every: list[AbstractContextManager[Any]] = [
        watching_generators(runner.noise, call.devices),
        WatchRNG(runner.noise, call.layout.size),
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
        raise BatchRefused(quote(error)) from error


def _ports(runner: Runner, tensors: dict[str, Tensor]) -> dict[str, Port]:
    layout = runner.call.layout
    doubtful = [path for path, tensor in tensors.items() if tensor.ndim and not is_evident(tensor.shape, layout)]
    shapes = _shapes_alone(runner) if doubtful else {}
    return {path: output_port(path, tensor.shape, layout, shapes.get(path)) for path, tensor in tensors.items()}


def _shapes_alone(runner: Runner) -> dict[str, tuple[torch.Size, Layout]]:
    """Each output's shape for one short example, in a row of another length than the batch's."""
    call = runner.call
    layout = runner.call.layout
    tokens = min(layout.tokens, key=lambda tokens: (-min(len(tokens), 3), len(tokens)))[: max(layout.shape[1] - 1, 1)]
    single = Layout.single(len(tokens))
    try:
        trace = runner.trace(alone(call.batch, layout, tokens), single)
    except Exception:
        return {}  # The solo probe meets the same failure, and reports it.
    return {path: (tensor.shape, single) for path, tensor in trace.tensors.items()}


#: How far from an entry the token that it scores may be, the likeliest first. Multi-token prediction goes up to 4.
_DISTANCES = (1, 0, 2, 3, 4)
#: An entry has moved if it did so by this share of a typical entry's size. Less may be rounding.
_MOVED = 1e-3


def aligned(runner: Runner, ports: list[Port], tensors: dict[str, Tensor]) -> list[Port]:
    """The ports, with their `shift` and `ahead` measured."""
    passes = _Passes(runner)
    found = []
    for port in ports:
        tensor = tensors[port.path].detach()
        # Log-probabilities and losses have one sign. Any other full-length output that reads ahead is at fault.
        like_scores = port.width(tensor.shape) == 1 and not ((tensor > 0).any() and (tensor < 0).any())
        scored = _as_scores(passes, port) if port.by_token and (port.extra < 0 or like_scores) else None
        found.append(scored or (_shifted(passes, port) if port.by_token and port.extra else port))
    return found


class _Passes:
    """Says how far the entries of a port move when tokens change. Ports share the passes."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.layout = runner.call.layout
        self._traces: dict[tuple[str, int | None], RawPass] = {}

    @cached_property
    def before(self) -> RawPass:
        return self.runner.trace(conditions=self.runner.quiet)

    def entries(self, port: Port, trace: RawPass) -> Tensor:
        """[entries, width]"""
        tensor = trace.tensors[port.path].detach()
        return port.view(tensor).reshape(-1, port.width(tensor.shape)).float().nan_to_num(0, 0, 0)

    def sizes(self, port: Port) -> Tensor:
        return self.entries(port, self.before).norm(dim=-1).cpu()

    def by_id(self, port: Port, token: int | None = None) -> Tensor:
        """When the id of this token, or of all, changes everywhere but at the embedding."""
        call = self.runner.call
        if call.tokens.is_floating_point() or call.embedding is None:
            return torch.zeros_like(self.sizes(port))
        if ("id", token) not in self._traces:
            ids = self.runner.swaps.batch(self.layout.real if token is None else self.layout.marked(token))[call.key]
            batch = {**call.batch, call.key: ids}
            for key, labels in with_role(call.batch, "labels", self.layout).items():
                if labels.shape == ids.shape:
                    batch[key] = torch.where(labels == call.tokens, ids, labels)
            self._traces["id", token] = self.runner.trace(batch, embeds=call.tokens, conditions=self.runner.quiet)
        return self._moved(port, self._traces["id", token])

    def by_embedding(self, port: Port, token: int) -> Tensor:
        runner = self.runner
        call = self.runner.call
        if ("embedding", token) not in self._traces:
            if call.tokens.is_floating_point() or call.embedding is None:
                trace = runner.trace(runner.swaps.batch(self.layout.marked(token)), conditions=runner.quiet)
            else:
                others = runner.swaps.others[call.key].where(self.layout.marked(token), call.tokens.cpu())
                trace = runner.trace(embeds=others, conditions=runner.quiet)
            self._traces["embedding", token] = trace
        return self._moved(port, self._traces["embedding", token])

    def _moved(self, port: Port, after: RawPass) -> Tensor:
        """How far each entry moved, and 0 where that may be rounding."""
        gap = (self.entries(port, after) - self.entries(port, self.before)).norm(dim=-1).cpu()
        sizes = self.sizes(port)
        return gap * (gap > _MOVED * sizes[sizes > 0].median().nan_to_num(0))

    def tokens(self, port: Port, shift: int) -> Tensor:
        """For each entry, the token that it would stand at under this shift."""
        return replace(port, shift=shift).tokens(self.layout).flatten()

    def best_entry(self, port: Port, usable: Tensor, shifts: range) -> int:
        """A `usable` entry that stays inside one example under as many of the shifts as can be. Masks zero many."""
        owner = torch.cat([self.layout.owner.flatten(), torch.tensor([-1])])
        owners = torch.stack([owner[self.tokens(port, shift)] for shift in shifts])
        home = owner[self.tokens(port, min(-port.extra, 0))]
        return int(((1 + ((owners == home) & (home >= 0)).sum(0)) * usable).argmax())


def _as_scores(passes: _Passes, port: Port) -> Port | None:
    """The port of an output whose entries each score a token, if this is one."""
    reads_ids = passes.by_id(port) > 0
    first = min(-port.extra, 0)
    if not reads_ids.any():
        return None
    entry = passes.best_entry(port, reads_ids, range(first - 1, first + 3))

    def token(distance: int) -> int:
        return int(passes.tokens(port, first + distance)[entry])

    def embeds(distance: int) -> bool:
        return token(distance) >= 0 and bool(passes.by_embedding(port, token(distance))[entry])

    distance = next((d for d in _DISTANCES if token(d) >= 0 and passes.by_id(port, token(d))[entry]), None)
    if distance is None:
        return None
    if distance == 0:  # Scores with a zero put in front stand at the token that they score. So do values.
        padded = not port.extra and not passes.sizes(port)[passes.tokens(port, -1) < 0].any()
        return replace(port, shift=first - 1, ahead=1) if padded or not embeds(0) else None
    # Whatever else it reads, it must not see the embedding of the token that it scores.
    reads = next((d for d in range(min(distance - 1, -port.extra), 0, -1) if embeds(d)), 0)
    return replace(port, shift=first + reads, ahead=distance - reads)


def _shifted(passes: _Passes, port: Port) -> Port:
    """Of the shifts that its shape allows, the one under which no entry moves with a later token."""
    allowed = range(min(-port.extra, 0), max(-port.extra, 0) + 1)
    token = int(passes.tokens(port, allowed[-1])[passes.best_entry(port, passes.sizes(port) > 0, allowed)])
    if token < 0:
        return replace(port, shift=allowed[0])
    moved = passes.by_embedding(port, token)
    sizes = {shift: float(moved[passes.tokens(port, shift) == token].sum()) for shift in (*allowed, allowed[-1] + 1)}
    if sizes.pop(allowed[-1] + 1):  # It looks both ways, so take the entry that moved most.
        return replace(port, shift=max(sizes, key=sizes.__getitem__))
    return replace(port, shift=max((shift for shift, size in sizes.items() if size), default=allowed[0]))

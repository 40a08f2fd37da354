"""Finding where the images, clips or sources of two examples meet, in tensors whose layout is unknown.

These inputs are split in two, and each half is swapped in turn. While they are kept apart, no number moves both
times. The first that does shows the module.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...evidence import Violation
from ...layout.modes import Batch
from ...layout.pytrees import tensors_in
from ...runtime import introspect
from ...runtime.runner import Runner
from ...runtime.skip_logits import Unbuilt
from ...runtime.state import preserved

#: About this many values are kept of each tensor.
_SAMPLE = 1 << 14
#: A value has moved if it did so by this many rounding steps of the tensor's largest; failing that, if at all.
_STEPS = (4, 0)


@dataclass(frozen=True)
class _Sample:
    """A sample of a tensor that a module's own code made."""

    maker: nn.Module
    values: Tensor
    is_by_token: bool


def by_mixing(runner: Runner, violation: Violation, in_the_text_too: bool) -> set[nn.Module]:
    """Return the first such module. With `in_the_text_too`, tokens may pass through it, as in cross-attention."""
    blamed = _first_to_mix(runner, violation, in_the_text_too, None)
    encoder = introspect.part(runner.call.core, "get_encoder") if runner.call.source is not None else None
    if encoder is not None and blamed & set(encoder.modules()):
        blamed |= _first_to_mix(runner, violation, in_the_text_too, encoder)
    return blamed


def _first_to_mix(
    runner: Runner, violation: Violation, in_the_text_too: bool, mended: nn.Module | None
) -> set[nn.Module]:
    """Return the first module that mixes. The output of `mended` is put right, so that a fault behind it shows."""
    layout = runner.call.layout
    states = list[Tensor]()
    halves = (layout.real & violation.tokens, layout.real & ~violation.tokens)

    def put_right(swapped: Tensor) -> Callable[..., None]:
        def hook(module: nn.Module, args: Any, output: Any) -> None:
            aux = next(aux for aux in layout.aux_inputs.values() if aux.medium == "source")
            new = next(iter(tensors_in(output).values())).detach()
            states.append(new.clone())
            new.copy_(torch.where(aux.at(swapped, new), new, states[0]))

        return hook

    passes = []
    for swapped in (torch.zeros_like(layout.real), *halves):
        with preserved(runner.call.model):
            if mended is not None:
                mended.register_forward_hook(put_right(swapped))
            passes.append(
                _samples(runner, runner.swaps.aux_inputs(swapped), violation, set(mended.modules() if mended else ()))
            )
    for steps in _STEPS:
        blamed = _first_moved_twice(passes, steps * runner.epsilon(violation.conditions), in_the_text_too)
        if blamed:
            return blamed
    return set()


def _first_moved_twice(passes: list[dict[Any, _Sample]], step: float, in_the_text_too: bool) -> set[nn.Module]:
    for key, before in passes[0].items():
        others = [samples[key].values for samples in passes[1:] if key in samples]
        if [after.shape for after in others] != [before.values.shape] * 2:
            continue
        first, second = ((after - before.values).abs() > step * before.values.abs().max() for after in others)
        if before.is_by_token and not in_the_text_too and (first | second).any():
            break
        if (first & second).any():
            return {before.maker}
    return set()


def _samples(runner: Runner, batch: Batch, violation: Violation, skipped: set[nn.Module]) -> dict[Any, _Sample]:
    """Sample every tensor into and out of every module, in the order in which they are made."""
    call = runner.call
    samples = dict[Any, _Sample]()
    stack = [call.model]
    visits = Counter[nn.Module]()

    def keep(values: Any) -> None:
        maker = stack[-1]
        visits[maker] += 1
        if maker in skipped:
            return
        for path, tensor in tensors_in(values).items():
            if not isinstance(tensor, Unbuilt) and tensor.is_floating_point() and tensor.numel():
                sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLE | 1].nan_to_num(0, 0, 0)
                samples[maker, visits[maker], path] = _Sample(
                    maker, sample.cpu(), tensor.shape[:2] == call.layout.shape
                )

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        keep((args, kwargs))
        stack.append(module)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        keep(output)
        stack.pop()

    for module in list(call.model.modules())[1:]:
        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(leave, always_call=True)
    runner.raw_pass(batch, conditions=violation.conditions)
    return samples

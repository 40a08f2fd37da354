"""Repeating a pass in a finer float type, where rounding could hide a fault or pass for one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import nn

from ..errors import out_of_memory
from .int8 import int8_states
from .kernels import has_reference
from .passes import Conditions, Pass
from .precision import raising_module
from .runner import Runner

#: A finer pass that moves the typical token by this share has not computed the same thing.
_UNRELATED = 0.5


def finer_dtypes(runner: Runner) -> list[torch.dtype]:
    """Return the types that are finer than the model's, the best to try first.

    A finer pass has TF32 off, so float32 can be finer than a float32 model.
    """
    if runner.half:
        return [torch.float32, torch.float64]
    if runner.epsilon() > torch.finfo(torch.float32).eps:
        return [torch.float64, torch.float32]
    return [torch.float64]


def refine(
    runner: Runner, real: Pass, dtypes: Iterable[torch.dtype], *, graph: bool = False, mixed: bool = False
) -> Iterator[Pass]:
    """Yield the `real` pass in each of `dtypes` that the model can run in. Each is made only when it is asked for.

    With `mixed`, a module that refuses the type runs its own code in float32.
    """
    for dtype in dtypes:
        in_float32 = frozenset[type]()
        while True:
            conditions = replace(real.conditions, dtype=dtype, in_float32=in_float32)
            finer, refusing = _first_way_that_runs(runner, real, conditions, graph)
            if not mixed or refusing is None or type(refusing) in in_float32:
                break
            in_float32 |= {type(refusing)}
        if finer is not None:
            yield finer


def _first_way_that_runs(
    runner: Runner, real: Pass, wanted: Conditions, graph: bool
) -> tuple[Pass | None, nn.Module | None]:
    """Return the finer pass, on the real kernels if they allow it. If there is none, return the module that refused."""
    refusing = None
    for reference, hides_dtype in product((False, True), (True, False)):
        conditions = replace(wanted, hides_dtype=hides_dtype, reference=reference)
        try:
            finer = runner.forward(conditions=conditions, graph=graph)
        except Exception as error:  # A kernel may refuse a type with any exception.
            if out_of_memory(error):
                return None, None
            refusing = raising_module(error)
            continue
        change = runner.output_diff(finer, real)[runner.call.layout.real]
        if finer.is_finite() and change.median() < _UNRELATED:
            return finer, None
    return None, refusing


def finer_note(runner: Runner, conditions: Conditions) -> str:
    """Describe a finer pass, in words that complete "Probed with ..."."""
    used = f"{str(conditions.dtype).removeprefix('torch.')} arithmetic"
    if conditions.reference and int8_states(runner.call.model):
        used += ", with the inputs of int8 layers left unrounded,"
    if conditions.reference and has_reference(runner.call.backend):
        return f"{used} on the reference attention kernel, since your {runner.call.backend} kernel refuses it"
    return used.removesuffix(",")

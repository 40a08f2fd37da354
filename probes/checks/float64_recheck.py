"""Telling rounding that crosses a boundary from a faint leak. Rounding shrinks with the float type; a leak does not.

A scan that subtracts two cumulative sums over the row is exact in real numbers, and leaves such a trace. The gradient
and swap probes each repeat their passes in float64. This file holds what the two share.

The special cases:

- A trace that vanishes altogether came of a path that float64 does not take, and stays a leak.
- A trace in swap of over 0.1% and 32 floors is a leak without that pass.
- There is no answer if float64 cannot reach where the trace arises, or its weights need half of the free memory.
- A native kernel may work in float32 whatever it is given. If the gradient is clean and swap's trace arises only there,
  float32's floor applies. Faint leaks in that kernel, or one that had to be replaced, are not covered.
"""

from dataclasses import replace

import torch
from torch import nn

from ..codes import finding
from ..evidence import Evidence, probe_in_words
from ..measures import not_covered, stand_in
from ..runtime.distributed.lockstep import largest_on_any_rank
from ..runtime.kernels import has_reference
from ..runtime.memory import available_bytes
from ..runtime.passes import Pass
from ..runtime.refine import finer_note, refine
from ..runtime.runner import Runner

#: Rounding stays under this share of a value, even at the end of a cumulative sum over a long row.
FAINT = 1e-3
#: Float64 rounds 5e8 times finer than float32. A trace has to shrink by this factor, and to under this share.
SHRINKS_BY = 1e4
MOST_LEFT = 1e-11
NO_FLOAT64 = "the part of the model where it arises does not run in float64"


def in_float64(runner: Runner, real: Pass, *, graph: bool = False) -> Pass | None:
    """Repeat the pass in float64, but for the modules that refuse it. None if it cannot be made."""
    return next(refine(runner, real, [torch.float64], graph=graph, mixed=True), None)


def modules_in_float32(runner: Runner, finer: Pass) -> set[nn.Module]:
    return {module for module in runner.call.model.modules() if type(module) in finer.conditions.in_float32}


def float64_graph_fits(runner: Runner) -> bool:
    """Return whether there is room for a float64 copy of each weight. A CPU's process is killed, and not refused."""
    call = runner.call
    is_too_large = 8 * call.size > available_bytes(call.tokens.device) / 2
    return not largest_on_any_rank(torch.tensor([is_too_large])).any()


def as_unclear(evidence: Evidence, trace: float, reason: str) -> Evidence:
    """Report a faint trace that float64 could not judge."""
    message = (
        f"In {probe_in_words(evidence.probe)}, a relative change of {trace:.0e} crossed a boundary. That may be "
        f"rounding or a faint leak. Only float64 can tell, and {reason}."
    )
    fix = "Check the same batch on a small random copy of the architecture: pass --tiny, or use probes.tiny_twin."
    unclear = finding("crossing-unclear", message, fix=fix)
    return Evidence.from_findings(evidence.probe, [unclear], measures=evidence.measures)


def as_rounding(runner: Runner, evidence: Evidence, finer: Pass, trace: float, left: float) -> Evidence:
    """Add to the clean `evidence` of the `finer` pass that a trace of the real one shrank to `left`."""
    size = f"to {left:.0e}" if left else "until it no longer reaches the outputs"
    message = (
        f"In {probe_in_words(evidence.probe)}, a relative change of {trace:.0e} crossed a boundary. That is "
        f"rounding, and no leak: in float64 it shrinks {size}."
    )
    is_large = trace > FAINT and not runner.half
    findings = [earlier for earlier in evidence.findings if earlier.code != "swap-noise"]
    findings.append(finding("rounding-crosses", message, severity="warning" if is_large else None))

    precision = finer_note(runner, finer.conditions)
    refusing = sorted(kind.__name__ for kind in finer.conditions.in_float32)
    if refusing:
        precision += f", with {', '.join(refusing)} in float32"
    coverage = [*evidence.coverage, stand_in(f"the precision of {probe_in_words(evidence.probe)}", precision)]
    backend = runner.call.backend
    if finer.conditions.reference and has_reference(backend):
        note = (
            f"A relative change of {trace:.0e} went away in float64 on the reference kernel. A leak of that size in "
            "your own kernel would too."
        )
        coverage.append(not_covered(f"faint leaks made by the {backend} kernel itself", note))
    return replace(evidence, findings=findings, coverage=coverage)

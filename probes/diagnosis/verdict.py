"""Running the probes on a subject, and weighing what they found."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import out_of_memory, quote
from ..evidence.attention_calls import FutureCells, WatchAttention
from ..evidence.audit import read_mask
from ..evidence.gradient import GradientEvidence, Graph, probe_gradient
from ..evidence.passes import Plan, prefixes, prefixes_ending_at
from ..evidence.rounding import BLIND, CLEAN, DIFFERENT
from ..evidence.solo import SoloEvidence, probe_solo
from ..evidence.swap import SwapEvidence, probe_swap
from ..models.kernels import needs_reference
from ..models.outputs import NoTokenOutput
from ..models.subject import Subject
from ..packing.roles import with_role
from ..results import Finding, Severity, Verdict, worst

#: Swap covers every pair up to this many examples, or while tokens × parameters stays under CHEAP.
#: Past both, examples SWAP_COLOURS apart are swapped together, which takes four passes.
SWAP_ALL, CHEAP, SWAP_COLOURS = 20, 5e10, 6


@dataclass
class Judgement:
    verdicts: list[Verdict] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    measures: dict[str, Any] = field(default_factory=dict)
    gradient: GradientEvidence = field(default_factory=GradientEvidence)
    swap: SwapEvidence = field(default_factory=SwapEvidence)
    solo: SoloEvidence = field(default_factory=SoloEvidence)
    plan: Plan | None = None
    output: Tensor | None = None
    attention_modules: set[nn.Module] = field(default_factory=set)

    @property
    def verdict(self) -> Verdict:
        return worst(self.verdicts)

    def add(self, verdict: Verdict, code: str, message: str, severity: Severity = "warning") -> None:
        self.verdicts.append(verdict)
        self.findings.append(Finding(code, severity, message))


def judge(subject: Subject, *, quick: bool = False, stop_early: bool = False) -> Judgement:
    """Call inside `subject.probing()`. With `stop_early`, the first sign of a leak ends the work."""
    found = Judgement()
    try:
        _probe(subject, found, quick, stop_early)
    except NoTokenOutput:
        message = "The model returns nothing with one vector a token. Pass call= to return such a tensor."
        found.add("inconclusive", "no-token-output", message)
    except Exception as error:
        if out_of_memory(error):
            message = "The probes ran out of memory. Lower --length, or the rows in the batch."
            found.add("inconclusive", "out-of-memory", message)
        elif subject.passes["forward"] <= 1 and not subject.passes["backward"]:
            found.add("unsupported", "model-refused", f"The model refused this batch. {quote(error)}")
        else:
            found.add("inconclusive", "probe-failed", f"A probe could not finish. {quote(error)}")
    if found.gradient.leaks or found.swap.leaks:
        found.verdicts.append("leaks")
    found.measures["passes"] = dict(subject.passes)
    return found


def _probe(subject: Subject, found: Judgement, quick: bool, stop_early: bool) -> None:
    layout, suspects = subject.layout, FutureCells(subject)
    compiled = subject.backend == "flex_attention" and not needs_reference(subject.backend, subject.tokens.device)
    with nullcontext() if compiled else WatchAttention(subject, suspects):
        graph = Graph(subject, subject.run(leaf=True))
    found.attention_modules, packed = suspects.modules, graph.output.detach()
    found.output = packed
    found.plan = plan = Plan(layout, 2 if quick else None)
    cuts = _cuts(subject, suspects, 1 if quick else max(1, min(4, 8 - len(plan.sets))))
    found.gradient = probe_gradient(graph, plan, cuts, stop_early=stop_early)
    del graph
    found.measures |= {"pairs": layout.count * (layout.count - 1), "gradient_pairs": plan.pairs}
    found.measures["future_cuts"] = [_cut_places(subject, cut) for cut in cuts]
    if not (found.gradient.finite and packed.cpu()[layout.real].isfinite().all()):
        message = "The outputs or gradients hold NaN or infinity. Training on this batch would too."
        found.add("inconclusive", "non-finite", message, "error")
        return
    if found.gradient.leaks and stop_early:
        return

    work = subject.work
    swaps = (
        plan
        if quick or layout.count <= SWAP_ALL or (work < CHEAP and not subject.is_large)
        else Plan(layout, SWAP_COLOURS)
    )
    swap_cuts = [] if quick or found.gradient.leaks else cuts if work < CHEAP / 10 else cuts[:1]
    found.swap = probe_swap(subject, swaps, swap_cuts, packed, settle=not found.gradient.leaks)
    found.measures |= {"swap_pairs": swaps.pairs, "swap_change": found.swap.largest}
    if found.gradient.leaks or found.swap.leaks:
        return
    _weigh_controls(subject, found)
    if found.gradient.padding:
        found.add("differs", "reads-padding", "Some example's outputs depend on padding tokens.", "error")
    _weigh_solo(subject, found, packed)


def _cuts(subject: Subject, suspects: FutureCells, passes: int) -> list[Tensor]:
    """The prefixes to test for future leaks: first at any cell that a mask leaves open, then at random."""
    layout = subject.layout
    if not subject.causal:
        return []
    for mask in with_role(subject.batch, "square-mask", layout.shape).values():
        suspects.add(read_mask(mask, layout)[1], torch.arange(layout.owner.numel()).view(layout.shape))
    aimed = [prefixes_ending_at(layout, suspects.queries)] if suspects.queries.any() else []
    return aimed + prefixes(layout, passes, subject.seed)


def _cut_places(subject: Subject, prefix: Tensor) -> list[int]:
    return subject.layout.per_example(prefix.long()).tolist()


def _weigh_controls(subject: Subject, found: Judgement) -> None:
    layout, swap = subject.layout, found.swap
    if layout.count < 2 and not subject.known_unpacked:
        found.add("inconclusive", "one-example", "The batch holds one example, so nothing could have crossed.")
    if found.gradient.dead:
        hint = "" if len(found.gradient.dead) < layout.count else " If it is the wrong one, pass embedding=."
        message = f"No gradient reaches the embedding of {numbered(found.gradient.dead)} from its own outputs."
        found.add("inconclusive", "dead-gradient", message + hint)
    if swap.dead or len(swap.fixed) == layout.count:
        message = f"Swapping tokens does not move the outputs of {numbered(swap.dead or swap.fixed)}."
        found.add("inconclusive", "dead-swap", message)
    elif swap.fixed:
        message = f"Only special tokens make up {numbered(swap.fixed)}, so swap could not change them."
        found.add("isolated", "swap-skipped", message, "info")
    if swap.noise:
        found.measures["swap_floor"] = swap.floor
        message = (
            f"Swap is not bit-exact here, because {swap.noise}. Neighbours moved an output by {swap.largest:.1e}, "
            f"against a rounding floor of {swap.floor:.1e}; a leak with no gradient could hide under that."
        )
        blind = swap.unclear or swap.floor > BLIND
        found.add("inconclusive" if blind else "isolated", "swap-noise", message, "warning" if blind else "info")


def _weigh_solo(subject: Subject, found: Judgement, packed: Tensor) -> None:
    solo = probe_solo(subject, packed)
    coarse = subject.half and not solo.error and solo.ratio <= DIFFERENT
    if coarse:
        # Wrong positions can hide under a half-precision floor, so ask again in float32.
        try:
            wide = probe_solo(subject, subject.run(wide=True).output, wide=True)
        except Exception as error:
            wide = SoloEvidence(error=quote(error))
        if not wide.error and wide.floor:
            solo, coarse = wide, False
            subject.stand_ins.append("float32 arithmetic for a second, finer solo comparison")
    found.solo = solo
    found.measures |= {"solo_difference": solo.difference, "solo_floor": solo.floor, "solo_ratio": solo.ratio}
    size = (
        f"Packed and alone, the outputs of example {solo.example + 1} differ by {solo.difference:.1e} of their "
        f"size: {solo.ratio:,.1f} times the rounding floor."
    )
    if solo.error:
        found.add("inconclusive", "solo-failed", f"An example could not be run by itself. {solo.error}")
    elif not solo.floor:
        found.add("inconclusive", "no-floor", "Nudging the embeddings moved nothing, so there is no floor.")
    elif solo.ratio > DIFFERENT:
        found.add("differs", "differs-from-solo", size, "error")
    elif solo.ratio > (CLEAN / 4 if coarse else CLEAN):
        found.add("inconclusive", "solo-unclear", size + " That is too much for rounding, too little for proof.")
    elif coarse:
        message = f"The model cannot run in float32, so solo misses changes under {solo.floor * CLEAN / 4:.0%}."
        found.add("isolated", "solo-coarse", message)
    elif solo.floor > BLIND:
        message = f"Outputs move by {solo.floor:.0%} between equal runs, which would hide a real difference."
        found.add("inconclusive", "no-floor", message)


def numbered(examples: list[int]) -> str:
    """[0, 1, 4] as "examples 1, 2 and 5"."""
    names = [str(example + 1) for example in examples]
    if len(names) > 6:
        names = [*names[:5], f"{len(names) - 5} more"]
    return f"example {names[0]}" if len(names) == 1 else f"examples {', '.join(names[:-1])} and {names[-1]}"

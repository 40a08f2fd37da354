"""Naming the cause. A cause is shown, by a fix that was probed or by watching the module, or it is not given."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from ..codes import finding
from ..evidence.attention_calls import AttentionCall, WatchAttention
from ..evidence.audit import positions_restart
from ..evidence.rounding import DIFFERENT
from ..models.call import Call
from ..models.kernels import reference_kernels
from ..models.runner import Runner
from ..models.solo_runs import SoloRuns
from ..packing.modes import Batch
from ..packing.unpacking import alone
from ..results import Finding, Verdict
from .decide import decide
from .fixes import FOR_OTHER_MODELS, FOR_TRANSFORMERS, REPACKINGS, Fix, Symptoms, one_example_a_row
from .options import Options
from .probing import Probed, probe


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    #: Whether both probes for leaks passed. An `inconclusive` trial may still show that much.
    nothing_crosses: bool

    @classmethod
    def of(cls, found: Probed) -> "Trial":
        saw_nothing = {each.probe for each in found.evidence if each.outcome in ("clean", "differs")}
        return cls(decide(found.evidence), not found.leaks and {"gradient", "swap"} <= saw_nothing)


@dataclass(frozen=True)
class _Cause:
    code: str
    why: str
    how: str | None


def fingerprint(batch: Batch) -> str:
    leaves, structure = tree_flatten(dict(sorted(batch.items())))
    digest = hashlib.sha256(repr(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            digest.update(leaf.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            leaf = (leaf.shape, leaf.dtype)
        digest.update(repr(leaf).encode())
    return digest.hexdigest()


def find_causes(
    found: Probed, audit: Sequence[Finding], modules: list[nn.Module], trials: dict[str, Trial], options: Options
) -> list[Finding]:
    call = found.runner.call
    padding = bool(found.sightings("gradient", "padding"))
    symptoms = Symptoms(call, found.leaks, padding, frozenset(each.code for each in audit))

    def tried(changed: Call) -> Trial:
        key = fingerprint(changed.batch)
        if key not in trials:
            trials[key] = Trial.of(probe(changed, options, stop_early=True))
        return trials[key]

    def told(cause: Fix | _Cause, verdict: Verdict | None, more: str = "") -> Finding:
        why, how = cause.why, cause.how
        if isinstance(cause, Fix):
            why, how = cause.why.format(**symptoms.words), cause.how.format(**symptoms.words)
        fix = how and (f"{how}{more}.  Tried: {verdict}." if verdict else f"{how}.")
        return finding(cause.code, why, module=call.names[modules[0]] if modules else None, fix=fix, tried=verdict)

    table = FOR_TRANSFORMERS if call.core is not None else FOR_OTHER_MODELS
    by_how = {fix.how: fix for fix in reversed(table) if fix.applies(symptoms)}
    suspects = [fix for fix in table if fix in by_how.values()]
    outcomes: list[tuple[str, Fix, Trial]] = []
    for fix in suspects:
        outcomes.append((f"the fix for {fix.code}", fix, tried(fix.apply(call))))
        if outcomes[-1][2].verdict == "isolated":
            return [told(fix, "isolated")]
    if len(suspects) > 1 and tried(reduce(lambda c, fix: fix.apply(c), suspects, call)).verdict == "isolated":
        return [told(fix, "isolated", ", with the other fixes here") for fix in suspects]

    inside = _in_the_model(found, modules)
    for name, fix in REPACKINGS.items():
        if call.core is None or not fix.applies(symptoms):
            continue
        if suspects and not positions_restart(call):
            fix = replace(fix, code=suspects[0].code, why=suspects[0].why)
        elif inside.code == "boundaries-lost":
            fix = replace(fix, code=inside.code, why=inside.why)
        outcomes.append((name, fix, tried(fix.apply(call))))
        if outcomes[-1][2].verdict == "isolated":
            return [told(fix, "isolated")]
    for _, fix, trial in outcomes:
        if found.leaks and trial.nothing_crosses:
            return [told(fix, trial.verdict, ". That stops the leak, but is not shown to be enough")]
    cause, verdict = _after_trials(inside, {name: trial.verdict for name, _, trial in outcomes}, call, tried)
    return [told(cause, verdict)]


def _after_trials(
    cause: _Cause, verdicts: dict[str, Verdict], call: Call, tried: Callable[[Call], Trial]
) -> tuple[_Cause, Verdict | None]:
    """What is left to say when no other batch helped. A trial with no answer rules nothing out."""
    failed = [f"{name} gives {verdict}" for name, verdict in verdicts.items() if verdict != "inconclusive"]
    if unanswered := [name for name, verdict in verdicts.items() if verdict == "inconclusive"]:
        cause = _unknown(f"Another batch may fix it: there was no answer for {', '.join(unanswered)}.")
    if failed:
        cause = replace(cause, why=f"{cause.why} These did not fix it: {', '.join(failed)}.")
    if call.core is None or not call.layout.is_packed:
        return cause, None
    how = f"{cause.how}. Until then, put one example in each row" if cause.how else "Put one example in each row"
    return replace(cause, how=how), tried(one_example_a_row(call)).verdict


def _unknown(known: str, how: str | None = None) -> _Cause:
    return _Cause("cause-unknown", f"The cause was not found. {known}", how)


def _in_the_model(found: Probed, modules: list[nn.Module]) -> _Cause:
    """The cause of a fault that no batch removes, as far as the passes show it."""
    if not found.leaks:
        return _cause_of_difference(found, _kinds(modules))
    if not found.sightings("gradient", "crossed", "future"):
        why = f"{_kinds(modules)} mixes tokens by a path with no gradient: detached, routed, or read from the ids."
        return _Cause("leak-without-gradient", why, "Make that module stop at each boundary")

    seen = _Attention(found.runner)
    unread = [module for module in modules if module not in seen.open and seen.may_attend_unseen(module)]
    others = [module for module in modules if module not in seen.open and module not in unread]
    if others:
        why = f"{_kinds(others)} mixes tokens outside attention, where no mask reaches."
        return _Cause(
            "state-carried-over", why, "Reset its state at each boundary, with kernels that take seq_idx or offsets"
        )
    if unread:
        known = f"The leak is in {_kinds(unread)}, which may attend in a form that the probes cannot read."
        return _unknown(known, "Check which tokens that module lets each token see")
    if not modules:
        return _unknown("The leak is in none of the model's modules, so look at the code around them.")
    if len(modules) < len(seen.attending):
        why = f"The boundaries hold in all but {len(modules)} of {len(seen.attending)} attention modules."
        return _Cause(
            "boundaries-lost", why, "Look for a wrapper or hook that drops or replaces their mask or positions"
        )
    why = f"{_kinds(modules)} attends across the boundaries that it is given."
    return _Cause("attention-ignores-boundaries", why, "Check the mask that reaches it, or use another backend")


def _cause_of_difference(found: Probed, kinds: str) -> _Cause:
    """Run the example alone with the packing arguments and without: if those agree, the row is what matters."""
    runner, sightings = found.runner, found.sightings("solo", "differs")
    if found.sightings("gradient", "padding") or not sightings:
        return _unknown(f"{kinds} reads the padding.")
    seen, layout = sightings[0], runner.call.layout
    solo, example = SoloRuns(runner, seen.conditions), int(layout.owner[seen.tokens][0])
    with_arguments = alone(runner.call.batch, layout, layout.tokens[example])
    given = runner.forward(with_arguments, solo.layout_of(example), conditions=seen.conditions)
    if runner.change(given, solo.output(example)).max() > DIFFERENT * seen.floor:
        why = f"Given {', '.join(sorted(solo.left_out))}, {kinds} computes even a single example differently."
        return _Cause("packed-path-differs", why, "Make its packed path compute what its plain path does")
    why = f"{kinds} computes an example differently in a row: by its place, the row's length or special tokens."
    return _Cause("depends-on-row", why, "Make that module count from each example's start")


def _kinds(modules: list[nn.Module]) -> str:
    return ", ".join(dict.fromkeys(type(module).__name__ for module in modules)) or "The model"


class _Attention:
    """Which modules attend in one pass, and which of them leave a forbidden cell open."""

    def __init__(self, runner: Runner) -> None:
        self.call = call = runner.call
        self.attending, self.open = set[nn.Module](), set[nn.Module]()
        self._watcher = WatchAttention(call, self._note)
        # Fused kernels never show their mask, so the reference kernel takes their arguments.
        with reference_kernels(call.backend, call.tokens.device, force=True):
            runner.trace(conditions=runner.quiet, graph=True, watchers=[self._watcher])

    def _note(self, attention: AttentionCall) -> None:
        self.attending.add(attention.module)
        owner = self.call.layout.owner.flatten()[attention.tokens]
        for queries, cells in attention.open_cells():
            allowed = owner[:, queries, None] == owner[:, None]
            allowed = allowed.tril_(queries.start) if self.call.causal else allowed
            if (cells & ~allowed & (owner[:, queries, None] >= 0) & (owner[:, None] >= 0)).any():
                self.open.add(attention.module)
                return

    def may_attend_unseen(self, module: nn.Module) -> bool:
        """A kernel of its own shows no softmax at all, so a module named for attention keeps the doubt."""
        named = bool(re.search("attention|attn", type(module).__name__, re.IGNORECASE))
        return module in self._watcher.unread or (named and module not in self.attending)

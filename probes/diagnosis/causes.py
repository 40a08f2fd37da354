"""Naming the cause by trying the fixes. A cause is shown, or it is not given."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from ..checks.batch_audit import positions_restart
from ..checks.decide import decide
from ..checks.locate import Location
from ..checks.loop import run_probes
from ..checks.probe import ProbeState
from ..codes import finding
from ..layout.pytrees import fingerprint
from ..layout.trl_tree import has_chains
from ..results import Finding, Verdict
from ..runtime.call import Call
from .changes import one_example_a_row
from .fixes import FOR_OTHER_MODELS, FOR_TRANSFORMERS, REPACKINGS, Fix, Symptoms
from .media.fixes import FOR_ENCODER_DECODERS, FOR_MEDIA, FOR_STATED_OWNERS, MEDIA_REPACKINGS
from .model_causes import Cause, cause_in_model, kernel_packages, kinds_of, unknown
from .repair_offer import RepairFinder
from .tree_fixes import (
    FIXES_FOR_CHAINS,
    TREE_FIXES_FOR_OTHER_MODELS,
    TREE_FIXES_FOR_TRANSFORMERS,
    TREE_REPACKINGS,
    in_a_tree,
)

_IN_FOUR_ROWS = "On this model, follow the text's positions with the rows that get_rope_index gives for each example"
_BATCH_COUPLED = Cause(
    "batch-coupled",
    "Packing did not cause this: with one example in each row it leaks too. Each token depends on the whole "
    "batch, by a path with no gradient, as under one scale for a tensor or an expert's capacity.",
    "No other batch helps. Make that step depend on each token alone: use a scale per token, or experts that drop no "
    "tokens",
)


@dataclass(frozen=True)
class Trial:
    """What the probes made of a changed call."""

    verdict: Verdict
    #: Whether both probes for leaks passed. An `inconclusive` trial may still show that much.
    nothing_crosses: bool
    #: Whether only swap saw a leak.
    leaks_without_gradient: bool
    #: The error with which the model refused the batch.
    refusal: str

    @classmethod
    def of(cls, state: ProbeState) -> "Trial":
        saw_no_leak = {item.probe for item in state.evidence if item.outcome in ("clean", "differs")}
        findings = [reason for item in state.evidence for reason in item.findings]
        return cls(
            verdict=decide(state.evidence),
            nothing_crosses=not state.leaks and {"gradient", "swap"} <= saw_no_leak,
            leaks_without_gradient=state.leaks and "gradient" in saw_no_leak,
            refusal="".join(reason.message for reason in findings if reason.code == "model-refused"),
        )


@dataclass
class Trials:
    """What came of the batches already probed on one model, by fingerprint, and of repairing it."""

    by_batch: dict[str, Trial] = field(default_factory=dict)
    repair: RepairFinder = field(default_factory=RepairFinder)


def with_fix_for_refusal(refusal: Finding, state: ProbeState, trials: Trials) -> list[Finding]:
    """Offer the repair for a batch that the model refuses. It reads boundaries that the model has no kernel for."""
    offer = trials.repair.offer_for(state.call, state.options)
    if offer is None:
        return [refusal]
    mended = replace(refusal, fix=f"{offer.how}. Tried on this batch: isolated.", tried="isolated", fix_key=offer.key)
    return [mended, *_native_kernels([], [refusal.message])]


def find_causes(state: ProbeState, audit: Sequence[Finding], location: Location, trials: Trials) -> list[Finding]:
    """Try the fixes, the smallest first, and return the causes that they show."""
    search = _CauseSearch(state, audit, location, trials)
    return search.by_small_fixes() or search.by_mixed_inputs() or search.by_coupling() or search.by_repacking()


@dataclass(frozen=True)
class _TriedFix:
    name: str
    fix: Fix
    trial: Trial


class _CauseSearch:
    """Each `by_` method returns the causes that it has shown, or none."""

    def __init__(self, state: ProbeState, audit: Sequence[Finding], location: Location, trials: Trials) -> None:
        self.state = state
        self.call = state.call
        self.location = location
        self.trials = trials
        self.symptoms = Symptoms(
            self.call,
            leaks=state.leaks,
            reads_padding=bool(state.violations("gradient", "padding")),
            audit=frozenset(audited.code for audited in audit),
            crosses=any(fault.code == "crosses-boundary" for item in state.evidence for fault in item.findings),
        )
        small_fixes, self.repackings = _tables(self.call)
        #: The small fixes that apply. Of several that say the same, the first.
        self.suspects: list[Fix] = []
        for fix in small_fixes:
            if fix.applies(self.symptoms) and all(fix.how != suspect.how for suspect in self.suspects):
                self.suspects.append(fix)
        self.tried: list[_TriedFix] = []

    def by_small_fixes(self) -> list[Finding]:
        for fix in self.suspects:
            if self._try(f"the fix for {fix.code}", fix) == "isolated":
                return [self._finding_for_fix(fix, "isolated")]
        if len(self.suspects) < 2:
            return []
        with_all = self.call
        for fix in self.suspects:
            with_all = fix.apply(with_all)
        if self._trial(with_all).verdict != "isolated":
            return []
        return [self._finding_for_fix(fix, "isolated", ", with the other fixes here") for fix in self.suspects]

    def by_mixed_inputs(self) -> list[Finding]:
        """Name a module that mixes images or audio. No other way of marking the tokens reaches it."""
        if not self.location.mixers or self.call.has_source:
            return []
        return [self._finding(cause_in_model(self.state, self.location))]

    def by_coupling(self) -> list[Finding]:
        """Name a leak with no gradient that also joins examples in separate rows, so that packing is not to blame."""
        has_gradient = bool(self.state.violations("gradient", "crossed", "future"))
        partial_fixes = [tried.fix for tried in self.tried if tried.trial.leaks_without_gradient]
        if not self.state.leaks or self.call.core is None or (has_gradient and not partial_fixes):
            return []
        if self.call.layout.is_packed:
            joins_rows = self._trial(one_example_a_row(self.call)).leaks_without_gradient
        else:
            joins_rows = bool(self.state.violations("swap", "crossed"))
        if not joins_rows:
            return []
        if has_gradient:
            first = self._finding_for_fix(
                partial_fixes[0], "leaks", ". What remains is a leak that separate rows have too"
            )
        else:
            first = self._finding(replace(cause_in_model(self.state, self.location), how=None))
        return [first, self._finding(_BATCH_COUPLED)]

    def by_repacking(self) -> list[Finding]:
        """Try whole other ways to mark the boundaries. Failing those, the cause is in the model."""
        in_model = cause_in_model(self.state, self.location)
        if self.call.layout.is_tree:
            in_model = in_a_tree(in_model, self.state, kinds_of(self.location.modules))
        for name, fix in self.repackings.items():
            if not fix.applies(self.symptoms):
                continue
            if self.suspects and not positions_restart(self.call):
                fix = replace(fix, code=self.suspects[0].code, why=self.suspects[0].why)
            elif in_model.code == "boundaries-lost":
                fix = replace(fix, code=in_model.code, why=in_model.why)
            if self._try(name, fix) == "isolated":
                return [self._finding_for_fix(fix, "isolated")]
        return self._where_no_batch_helps(in_model)

    def _where_no_batch_helps(self, in_model: Cause) -> list[Finding]:
        call = self.call
        if has_chains(call.batch):
            how = "Train this model with GRPOTrainer, since AsyncGRPOTrainer always packs trees"
            return [self._finding(replace(in_model, how=how))]
        offer = self.trials.repair.offer_for(call, self.state.options)
        for tried in self.tried:
            if self.state.leaks and tried.trial.nothing_crosses and offer is None:
                caveat = ". That stops the leak, but is not shown to be enough"
                return [self._finding_for_fix(tried.fix, tried.trial.verdict, caveat)]

        cause = _with_trials(in_model, {tried.name: tried.trial.verdict for tried in self.tried})
        carries_state = cause.code == "state-carried-over"
        refusals = [tried.trial.refusal for tried in self.tried]
        has_kernels = carries_state and not call.layout.is_tree
        kernels = _native_kernels(self.location.modules, refusals) if has_kernels else []
        if offer is not None:
            how = offer.how if carries_state else _meanwhile(cause, offer.how)
            mended = self._finding(replace(cause, how=how), "isolated")
            return [replace(mended, fix_key=offer.key), *kernels]
        if call.core is None or not call.layout.is_packed:
            return [self._finding(cause), *kernels]
        whole = ", with its whole prefix" if call.layout.is_tree else ""
        unpacked = replace(cause, how=_meanwhile(cause, f"Put one example in each row{whole}"))
        advice = self._finding(unpacked, self._trial(one_example_a_row(call)).verdict)
        return [replace(advice, fix_key="unpack") if call.layout.is_tree else advice, *kernels]

    def _try(self, name: str, fix: Fix) -> Verdict:
        trial = self._trial(fix.apply(self.call))
        self.tried.append(_TriedFix(name, fix, trial))
        return trial.verdict

    def _trial(self, changed: Call) -> Trial:
        def probe() -> Trial:
            return Trial.of(run_probes(changed, self.state.options, stop_early=True))

        if changed.forward is not self.call.forward:  # The batch alone does not tell this trial from another.
            return probe()
        key = fingerprint(changed.batch)
        if key not in self.trials.by_batch:
            self.trials.by_batch[key] = probe()
        return self.trials.by_batch[key]

    def _finding_for_fix(self, fix: Fix, verdict: Verdict, caveat: str = "") -> Finding:
        words = self.symptoms.words
        changed = fix.apply(self.call)
        how = fix.how.format(**words) + fix.rest_of_the_change(self.call, changed)
        positions = changed.batch.get("position_ids")
        has_new_mrope = positions is not self.call.batch.get("position_ids") and getattr(positions, "ndim", 0) == 3
        if has_new_mrope and fix not in FOR_MEDIA:
            how += f". {_IN_FOUR_ROWS}"
        return self._finding(Cause(fix.code, fix.why.format(**words), how + caveat), verdict)

    def _finding(self, cause: Cause, verdict: Verdict | None = None) -> Finding:
        modules = self.location.modules
        if cause.code == "side-inputs-mixed" and self.location.mixers:
            modules = self.location.mixers
        fix = None
        if cause.how:
            fix = f"{cause.how}. Tried on this batch: {verdict}." if verdict else f"{cause.how}."
        module = self.call.names[modules[0]] if modules else None
        return finding(cause.code, cause.why, module=module, fix=fix, tried=verdict)


def _tables(call: Call) -> tuple[list[Fix], dict[str, Fix]]:
    """Return the small changes to try, and the whole other ways to mark the boundaries."""
    if call.has_source:
        return FOR_ENCODER_DECODERS, {}
    if has_chains(call.batch):
        return FIXES_FOR_CHAINS, {}
    if call.layout.is_tree:
        return (
            (TREE_FIXES_FOR_OTHER_MODELS, {}) if call.core is None else (TREE_FIXES_FOR_TRANSFORMERS, TREE_REPACKINGS)
        )
    if call.core is None:
        return [*FOR_STATED_OWNERS, *FOR_OTHER_MODELS], {}
    return [*FOR_MEDIA, *FOR_TRANSFORMERS], REPACKINGS | MEDIA_REPACKINGS


def _native_kernels(modules: list[nn.Module], refusals: list[str]) -> list[Finding]:
    packages = kernel_packages(modules, refusals)
    if not packages:
        return []
    fix = f"Install {packages}, and pass seq_idx, cu_seq_lens_q/k and max_length_q/k (not tried)."
    return [finding("native-kernel", "On a GPU, this model has kernels that can stop at a boundary.", fix=fix)]


def _meanwhile(cause: Cause, how: str) -> str:
    return f"{cause.how}. Until then, {how[0].lower()}{how[1:]}" if cause.how else how


def _with_trials(cause: Cause, verdicts: dict[str, Verdict]) -> Cause:
    """Add to the cause the batches that did not help. A trial with no answer rules nothing out."""
    failed = [f"{name} gives {verdict}" for name, verdict in verdicts.items() if verdict != "inconclusive"]
    unanswered = [name for name, verdict in verdicts.items() if verdict == "inconclusive"]
    if unanswered:
        cause = unknown(f"Another batch may fix it: there was no answer for {', '.join(unanswered)}.")
    if failed:
        cause = replace(cause, why=f"{cause.why} These ways of packing did not fix it: {', '.join(failed)}.")
    return cause

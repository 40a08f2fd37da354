"""The verdict from outside. Each probe runs only if those before it found no fault."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args

import torch
from torch import nn

from ... import progress
from ...checks.decide import apply_strict, verdict_shown
from ...checks.options import Options
from ...codes import CODES, finding
from ...errors import CannotProbe, InputError
from ...evidence import Evidence, numbered
from ...measures import THE_LOSS, Coverage, Measures, distinct, not_covered, probed, stand_in, stand_in_notes
from ...progress import Agenda
from ...results import Result, Severity
from ...runtime import introspect
from ...runtime.build_layout import placeholder_ids
from ...runtime.kernels import is_standing_in, reference_kernel_entry
from ..packing_setup import Setup
from .company import Company
from .comparing import Contrast, Contrasts
from .coupling import Coupling, explain_gradients
from .crossing import between_examples, crossing_evidence, run_swaps, settle_swaps, swap_remarks
from .examples import Groups, StepExamples, parse_groups
from .inner import NumberedCall, against_the_plain_model, outgrows_a_window, record_call, with_inner_diagnosis
from .lineup import Lineup, TaggedRun
from .pieces import ADDED_TOKENS, Pieces
from .settling import TokenChange
from .shortened import compare_shortened
from .stepper import Stepper, UserStep
from .subject import Subject, Takes
from .tables import BACKWARD
from .tap import FORWARD
from .targets import read_targets
from .trees.branches import feeds_prefixes_once, shared_lengths
from .trees.probing import TreeTrial
from .twins import compare_twins
from .windows import Windows, probe_windows

_STEP = "running the step"
_SWAPS = "swapping tokens"
_ALONE = "running the examples with other neighbours"
#: With about how many steps each takes.
_STAGES = {_STEP: 1, _SWAPS: 8, _ALONE: 3}


def judge_outside(
    model: nn.Module,
    step: UserStep,
    examples: Sequence[Any],
    options: Options,
    *,
    name: str = "step",
    groups: Groups | None = None,
    unpacked: UserStep | None = None,
    embedding: nn.Module | None = None,
    keep_tokens: Collection[int] = (),
    takes: Takes = "any",
    setup: Setup | None = None,
) -> Result:
    """Judge `step(examples)`. Every rank must call this with the same examples, and all get the same verdict.

    `setup` gives the fixes in a framework's own settings.
    """
    embedding = embedding or introspect.find_embedding(introspect.unwrap(model))
    config = getattr(introspect.find_core(model), "config", None)
    special = {*introspect.token_ids(config), *placeholder_ids(config), *keep_tokens}
    stepper = Stepper(model, embedding, int(options.seed))
    known = stepper.peers.gather((special, introspect.vocabulary_size(embedding, config)))
    special = set().union(*(ids for ids, _ in known))
    given = StepExamples(examples, special, min(filter(None, (size for _, size in known)), default=None))
    if len(set(stepper.peers.gather((given.ids.tobytes(), given.lengths.tobytes())))) > 1:
        raise InputError("Every rank must pass the same examples. The step may then share them out.")
    subject = Subject(
        stepper, step, given, options, parse_groups(groups, given.count), groups is not None, unpacked, takes
    )
    with Agenda(_STAGES) as agenda:
        trial = _Trial(subject, name, agenda)
        result, numbered_call = stepper.guarded(trial.run)
        if result.verdict in ("leaks", "differs") and options.diagnose and trial.packed is not None:
            progress.found(result, is_explained=False)
            agenda.begin("finding the cause and trying fixes", 10)
            result = with_inner_diagnosis(result, trial.packed, numbered_call, setup)
        elif trial.needs_the_plain_model(result) and trial.packed is not None:
            agenda.begin("comparing with the plain model", 2)
            is_tree = trial.tree is not None
            result = against_the_plain_model(result, trial.packed, numbered_call, setup, is_tree=is_tree)
    return apply_strict(result) if options.strict else result


class _Trial:
    def __init__(self, subject: Subject, name: str, agenda: Agenda) -> None:
        self._subject = subject
        self._agenda = agenda
        self._name = name
        self.packed: Lineup | None = None
        self.tree: TreeTrial | None = None
        self._pieces: Pieces | None = None
        self._causal = subject.options.causal

    def run(self) -> tuple[Result, NumberedCall | None]:
        """Return the result, and the model call for the inner probes if those are needed."""
        evidence: list[Evidence] = []
        try:
            for item in self._probes():
                evidence.append(item)
                if item.outcome in ("leaks", "differs") or any(found.severity == "error" for found in item.findings):
                    break
        except CannotProbe as reason:
            evidence.append(Evidence.from_findings("step", [finding("cannot-probe", str(reason))]))
        if self._pieces is not None and self.tree is None:
            evidence.insert(0, self._pieces.evidence)
        result = self._result(evidence)
        is_diagnosed = result.verdict in ("leaks", "differs") and self._subject.options.diagnose
        if not is_diagnosed and not self.needs_the_plain_model(result):
            return result, None
        assert self.packed is not None and self._pieces is not None
        fault = result.measures.get("fault", {})
        paths_in = None if self.tree is None else self.tree.paths_in
        return result, record_call(self.packed, self._pieces, fault, causal=self._causal, paths_in=paths_in)

    def needs_the_plain_model(self, result: Result) -> bool:
        if result.verdict != "isolated" or self._subject.unpacked is not None:
            return False
        return self.tree is not None or outgrows_a_window(self._subject)

    def _probes(self) -> Iterator[Evidence]:
        subject = self._subject
        self._agenda.begin(_STEP)
        first = Lineup(subject, subject.everyone, keeps_vectors=True)
        if first.first.failure:
            message = f"The step failed on the examples as they were given. {first.first.failure}"
            yield Evidence.from_findings("step", [finding("model-refused", message)])
            return
        if not subject.examples.changeable.any():
            raise CannotProbe("The examples hold only special tokens, so none can be changed.")
        self._agenda.begin(_SWAPS)
        changes = between_examples(subject)
        runs: list[TaggedRun] = []
        is_tree = feeds_prefixes_once(first)
        try:
            if not is_tree:
                self.packed, runs = run_swaps(first, changes)
                self._pieces = Pieces(self.packed)
        except CannotProbe:  # The step may look for shared prefixes, which the swap has changed.
            if not shared_lengths(subject.examples).any():
                raise
        if self.packed is None:
            self.tree = TreeTrial(subject)
            self.packed = self.tree.packed
            self._pieces = self.tree.pieces
        if not self.packed.tables.is_finite:
            yield self._non_finite()
        elif self.tree is not None:
            yield from self.tree.probes()
        else:
            yield from self._flat_probes(self.packed, changes, runs)

    def _flat_probes(self, packed: Lineup, changes: list[TokenChange], runs: list[TaggedRun]) -> Iterator[Evidence]:
        pieces = self._pieces
        assert pieces is not None
        targets = read_targets(packed, pieces)
        if targets.are_next_tokens and self._causal is None:
            self._causal = True
        swaps = settle_swaps(packed, changes, runs)
        runs.clear()
        leaking = next((channel for channel in FORWARD if channel in swaps.moved), None)
        if leaking is not None:
            yield crossing_evidence(swaps, leaking, pieces, "crosses-boundary")
        yield targets.evidence
        if pieces.evidence.outcome != "clean":
            return
        windows = probe_windows(packed, pieces, trains_next_tokens=targets.are_next_tokens)
        yield windows.evidence
        yield swap_remarks(swaps)

        self._agenda.begin(_ALONE)
        unpacked = self._unpacked(packed)
        coupling = Coupling(Evidence.from_findings("coupling"))
        if unpacked is None:
            coupling = explain_gradients(packed, pieces, swaps, hidden_has_context=windows.hidden_has_context)
        yield coupling.evidence
        yield from self._against_alone(packed, pieces, unpacked, coupling, windows, targets.are_next_tokens)
        yield self._reach(packed, pieces, windows, unpacked is not None, targets.are_next_tokens)

    def _non_finite(self) -> Evidence:
        message = "The hidden states or their gradients hold NaN or infinity."
        if self._subject.stepper.half == torch.float16:
            fix = "Leave the GradScaler out of the step: at first it overflows on purpose."
            return Evidence.from_findings("step", [finding("non-finite", message, severity="warning", fix=fix)])
        return Evidence.from_findings("step", [finding("non-finite", f"{message} Training on this step would too.")])

    def _unpacked(self, packed: Lineup) -> Contrast | None:
        """Compare with the caller's unpacked step, if there is one."""
        subject = self._subject
        if subject.unpacked is None:
            return None
        contrasts = Contrasts(packed, frozenset())
        contrast = contrasts.against(subject.everyone, subject.unpacked)
        if contrast is None or contrast.other.first.failure:
            reason = contrasts.failure or "The examples' tokens did not reach the embedding."
            raise CannotProbe(f"The step could not be compared with unpacked=. {reason}")
        if contrast.pieces[1].followers:
            raise CannotProbe("unpacked= puts several examples in one row. It must give each a row of its own.")
        return contrast

    def _against_alone(
        self,
        packed: Lineup,
        pieces: Pieces,
        unpacked: Contrast | None,
        coupling: Coupling,
        windows: Windows,
        reads_targets: bool,
    ) -> Iterator[Evidence]:
        subject = self._subject
        is_one_group = len(subject.groups) == 1 and unpacked is None
        contrasts = Contrasts(packed, frozenset(BACKWARD) if is_one_group else coupling.ignored, like=unpacked)
        if subject.takes == "as given" and unpacked is None:
            yield compare_twins(contrasts, pieces, is_causal=windows.is_causal)
            return
        company = Company(contrasts, pieces, unpacked)
        yield company.run()
        if company.is_always_placed_alike:
            yield compare_shortened(contrasts, pieces, windows.steady, reads_targets=reads_targets)

    def _reach(
        self, packed: Lineup, pieces: Pieces, windows: Windows, has_unpacked: bool, reads_targets: bool
    ) -> Evidence:
        """Say what the probes could not see, in a step in which they found nothing."""
        subject = self._subject
        examples = subject.examples
        findings = []
        coverage: list[Coverage] = []
        untrained = [example for example in subject.everyone if not packed.is_live[example]]
        if examples.count == 1:
            findings.append(finding("one-example", "There is only one example, so nothing can leak. Pass several."))
        elif len(untrained) == examples.count and subject.takes != "as given":
            message = "No gradient reaches the embedding. The step must call backward(), or return its loss."
            findings.append(finding("dead-gradient", message))
        elif len(untrained) == examples.count:
            coverage.append(not_covered(THE_LOSS, "Only the model's calls could be made again. Use probes.check_step."))
        elif untrained:
            findings.append(finding("examples-untrained", f"The step gives {numbered(untrained)} no gradient."))
        if not windows.hidden_has_context and len(subject.groups) < examples.count and not has_unpacked:
            message = "No module shows the model's hidden states, so a leak inside a group would go unseen."
            findings.append(finding("cannot-probe", message, fix="Pass unpacked=, the same step without packing."))
        if len(subject.groups) == 1 and not has_unpacked:
            coverage.append(not_covered(THE_LOSS, "It may couple all the examples. To compare it, pass unpacked=."))
        if pieces.split and not reads_targets and packed.is_live.any():
            note = "The loss is not seen to be a cross-entropy on the next token, so they cannot be read."
            coverage.append(not_covered("targets that are shifted inside each shard, and so also alone", note))
        fixed = [example for example in subject.everyone if not examples.changeable[examples.span(example)].any()]
        if fixed:
            coverage.append(not_covered(f"leaks from {numbered(fixed)}", "It holds only special tokens."))
        if _has_other_inputs(packed, pieces):
            note = "They get a gradient. If they are padding, mask them. Make a second text an example of its own."
            coverage.append(not_covered("tokens that are in no example's input_ids", note))
        if subject.options.quick:
            coverage.append(not_covered("leaks between examples that are not neighbours", "Leave out quick=True."))
        return Evidence.from_findings("reach", findings, coverage=coverage)

    def _result(self, evidence: list[Evidence]) -> Result:
        stepper = self._subject.stepper
        verdict = verdict_shown(evidence) or "isolated"
        findings = [found for item in evidence for found in item.findings]
        findings.sort(key=lambda found: CODES[found.code].shows != verdict)
        findings.sort(key=lambda found: get_args(Severity).index(found.severity))
        backend = introspect.backend(introspect.find_core(stepper.model))
        coverage = [entry for item in evidence for entry in item.coverage]
        coverage.append(probed("the step", f"It was run {stepper.runs} times, and watched from outside."))
        kernels = {str(backend)} if is_standing_in(backend, stepper.device) else stepper.kernels
        coverage += map(reference_kernel_entry, sorted(kernels))
        if any(map(introspect.is_compiled, stepper.model.modules())):
            coverage.append(stand_in("the compiled model", "the model's Python code, not its compiled form"))
        measures = Measures(examples=self._subject.examples.count, backend=backend, modules=[])
        for item in evidence:
            measures.update(item.measures)
        measures["passes"] = {"steps": stepper.runs}
        measures["training"] = stepper.model.training
        if stepper.autocast is not None:
            measures["autocast"] = str(stepper.autocast).removeprefix("torch.")
        measures["coverage"] = distinct(coverage)
        measures["stand_ins"] = stand_in_notes(measures["coverage"])
        return Result(self._name, verdict, findings, measures)


def _has_other_inputs(packed: Lineup, pieces: Pieces) -> bool:
    """Return whether many entries get a gradient that are no example's tokens, as a second text of each would."""
    with_gradient = zip(packed.placed, packed.entries_with_gradient(), strict=True)
    others = sum(int((is_live & (placed.tokens < 0)).sum()) for placed, is_live in with_gradient)
    own = sum(len(row) for row in pieces.rows if row[0].rank == packed.subject.stepper.peers.rank)
    return packed.subject.stepper.peers.any(others > ADDED_TOKENS * own + 1)

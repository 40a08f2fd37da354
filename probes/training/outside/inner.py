"""Handing a fault to the inner probes, with the layout that was found, for its module, cause, fix and figures."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...checks.options import Options
from ...codes import finding
from ...diagnosis.step import Step, StepCall, all_ranks_together, judge_step
from ...errors import InputError
from ...layout.layout import Lengths
from ...layout.roles import with_role
from ...measures import not_covered
from ...results import Result
from ...runtime import introspect
from ...runtime.call import Call
from ...runtime.distributed.collectives import by_itself
from ...runtime.distributed.sharding import is_sharded
from ..advice import with_advice
from ..packing_setup import Setup
from ..recording import RecordedCall, Recorder, running_here
from .lineup import Lineup
from .pieces import Pieces
from .placing import PlacedVisit
from .subject import Subject

#: The measures that speak of the step, where the others speak of the call that the figures show.
_OF_THE_WHOLE_STEP = ("coverage", "stand_ins", "passes", "examples")
#: A call, and the caller's number of each of its examples, in reading order.
NumberedCall = tuple[Call, list[int]]
#: Takes a visit's places, its ids and the entries that get a gradient. Returns its paths, and the example of each.
PathFinder = Callable[[PlacedVisit, np.ndarray, np.ndarray], tuple[Lengths, list[int]] | None]


def record_call(
    packed: Lineup, pieces: Pieces, fault: Mapping[str, Any], *, causal: bool | None, paths_in: PathFinder | None = None
) -> NumberedCall | None:
    """Run the step once more, and return this rank's packed call, by preference the one that showed the fault."""
    subject = packed.subject
    stepper = subject.stepper
    if pieces.split or stepper.is_pipeline:
        return None
    recorder = Recorder({"model": stepper.model})
    packed.observe(subject.examples.ids, watcher=recorder.listening())
    candidates: list[tuple[bool, bool, int, RecordedCall, Lengths, list[int]]] = []
    visits = zip(packed.visits_of(packed.first), packed.placed, packed.entries_with_gradient(), strict=True)
    for (visit, ids), placed, is_live in visits:
        recorded = next((call for call in recorder.calls if _has_ids(call, ids, trained=visit.trained)), None)
        if recorded is None or placed.grid.shape != tuple(recorded.tokens.shape):
            continue
        found = _examples_in(packed, placed, is_live) if paths_in is None else paths_in(placed, ids, is_live)
        if found is not None:
            is_elsewhere = fault.get("example", 0) - 1 not in found[1]
            is_other_kind = visit.trained != fault.get("trained", True)
            candidates.append((is_elsewhere, is_other_kind, len(candidates), recorded, *found))
    if not candidates:
        return None
    *_, recorded, lengths, numbers = min(candidates)
    examples = subject.examples
    options: dict[str, Any] = {"causal": causal}
    if recorded.model is stepper.model:
        options |= {"embedding": stepper.embedding, "keep_tokens": np.unique(examples.ids[~examples.changeable])}
    try:
        return recorded.as_call(lengths, **options), numbers
    except InputError:
        return None


def _examples_in(packed: Lineup, placed: PlacedVisit, is_live: np.ndarray) -> tuple[Tensor, list[int]]:
    owner = _owner(packed, placed, is_live)
    in_rows = [number for row in owner.tolist() for number in dict.fromkeys(row) if number >= 0]
    return torch.from_numpy(owner), in_rows


def _has_ids(recorded: RecordedCall, ids: np.ndarray, *, trained: bool) -> bool:
    tokens: Tensor = recorded.tokens
    is_alike = recorded.state.grad == trained and not tokens.is_floating_point()
    return is_alike and np.array_equal(tokens.cpu().numpy().ravel(), ids.ravel())


def _owner(packed: Lineup, placed: PlacedVisit, is_live: np.ndarray) -> np.ndarray:
    """Return each place's example. A BOS or an EOS that the packer added goes with its example; padding has none."""
    tokens = placed.tokens[placed.grid]
    owner = np.where(tokens >= 0, packed.subject.examples.owner[tokens], -1)
    for row, live in zip(owner, is_live[placed.grid], strict=True):
        own = row.copy()
        opens_with_added = own[0] < 0 and live[0]
        for column in np.flatnonzero(own < 0).tolist():
            after = own[column + 1] if column + 1 < len(own) else -1
            before = own[column - 1] if column else -1
            if after >= 0 and opens_with_added:
                row[column] = after
            elif before >= 0 and (after >= 0 or (live[column - 1] and not live[column + 1 :][:1].any())):
                row[column] = before
    return owner


def with_inner_diagnosis(
    outer: Result, packed: Lineup, numbered_call: NumberedCall | None, setup: Setup | None
) -> Result:
    """Add what the inner probes make of the call, if they find a fault too. Every rank must call this."""
    results = _inner_results(packed, numbered_call, outer.name, setup)
    faulty = [found for found in results if found[0].verdict in ("leaks", "differs")]
    if not faulty:
        return _with_last_remedy(outer, setup)
    named = outer.measures.get("fault", {}).get("example", 0) - 1
    inner, numbers = min(faulty, key=lambda found: named not in found[1])
    return _merged(outer, inner, numbers)


def outgrows_a_window(subject: Subject) -> bool:
    config = getattr(introspect.find_core(subject.stepper.model), "config", None)
    sizes = introspect.thresholds(config).values()
    return subject.stepper.peers.any(any(size < subject.examples.lengths.max() for size in sizes))


def against_the_plain_model(
    sound: Result, packed: Lineup, numbered_call: NumberedCall | None, setup: Setup | None, *, is_tree: bool
) -> Result:
    """Let the inner probes run each example with none of the step's marks, which it may have alone too.

    A mask of the step's own may replace the model's window, and a tree of one path may still be marked as a tree.
    """
    call = None if numbered_call is None else numbered_call[0]
    if call is not None and not is_tree and not with_role(call.batch, "square-mask", call.layout):
        numbered_call = None
    results = _inner_results(packed, numbered_call, sound.name, setup)
    for inner, numbers in results:
        if inner.verdict == "differs" and "reads-padding" not in inner.codes:  # That may be a token we missed.
            return _merged(replace(sound, verdict="differs", findings=inner.findings[:1]), inner, numbers)
    if is_tree and (not results or any(inner.verdict != "isolated" for inner, _ in results)):
        note = "The model could not be run on a path without the step's positions and mask. Pass unpacked=."
        gap = not_covered("faults that a tree of one path has too", note)
        sound.measures["coverage"] = [*sound.measures["coverage"], gap]
    return sound


def _inner_results(
    packed: Lineup, numbered_call: NumberedCall | None, name: str, setup: Setup | None
) -> list[tuple[Result, list[int]]]:
    subject = packed.subject
    stepper = subject.stepper
    have_one = stepper.peers.gather(numbered_call is not None)
    own = None
    if numbered_call is not None and (all(have_one) or not is_sharded(stepper.model)):
        options = replace(subject.options, strict=False)
        probe = partial(_probe, numbered_call[0], name, options, setup)
        own = (all_ranks_together(stepper.model, name, probe), numbered_call[1])
    return [found for found in stepper.peers.gather(own) if found]


def _probe(call: Call, name: str, options: Options, setup: Setup | None) -> Result:
    try:
        with by_itself(), running_here([call.model]):
            result = judge_step(Step(name, [StepCall(call)]), options)
            if setup is not None:
                result.findings = with_advice(result.findings, call, (), setup, options)
            return result
    except Exception:  # The verdict stands without its explanation, and the other ranks are waiting.
        return Result(name, "inconclusive")


def _with_last_remedy(outer: Result, setup: Setup | None) -> Result:
    lead = outer.findings[0]
    if setup is None or not setup.remedies:
        return outer
    fix = " ".join(filter(None, [lead.fix, f"To train without packing: {setup.remedies[-1].how}."]))
    return replace(outer, findings=[replace(lead, fix=fix), *outer.findings[1:]])


def _merged(outer: Result, inner: Result, numbers: list[int]) -> Result:
    """Keep the outer verdict and its first finding, and take the causes, the modules and the figures from inside."""
    lead, *others = outer.findings
    lead = replace(lead, module=next(iter(inner.measures.get("modules", [])), None))
    causes = [item for item in inner.findings if item.tried or (item.severity == "error" and item.fix)]
    causes = [item for item in causes if item.code not in outer.codes]
    measures: Any = {**outer.measures, **inner.measures}
    measures.update({name: value for name, value in outer.measures.items() if name in _OF_THE_WHOLE_STEP})
    evidence = dict(inner.evidence)
    notes = []
    if numbers != list(range(len(numbers))):
        shown = ", ".join(str(number + 1) for number in numbers[:12]) + (", …" if numbers[12:] else "")
        message = f"Causes and figures number the examples of one model call as they stand in it. Those are {shown}."
        notes.append(finding("which-batch", message))
        if "worst_pair" in measures:
            evidence["worst_pair"] = measures["worst_pair"]
            measures["worst_pair"] = [numbers[number - 1] + 1 for number in measures["worst_pair"]]
            pairs = measures["leaking_pairs"]
            measures["leaking_pairs"] = [[numbers[number - 1] + 1 for number in pair] for pair in pairs]
    return Result(outer.name, outer.verdict, [lead, *causes, *others, *notes], measures, evidence)

"""The swap from outside: give some examples other tokens, and the others must keep every bit."""

import numpy as np

from ...checks.plans import separating_codes
from ...codes import finding
from ...errors import CannotProbe
from ...evidence import Evidence, numbered
from ...measures import Measures, percent
from .lineup import Lineup, TaggedRun
from .pieces import Pieces
from .settling import ChangedRuns, Settled, TokenChange, settle
from .subject import Subject
from .tables import BACKWARD, Compared
from .tap import FORWARD


def between_examples(subject: Subject) -> list[TokenChange]:
    return [_change(subject, swapped, seed) for seed, swapped in enumerate(_swapped_sets(subject))]


def run_swaps(packed: Lineup, changes: list[TokenChange]) -> tuple[Lineup, list[TaggedRun]]:
    """Run the step with each change. That also places the tokens of the lineup that is returned."""
    runs = [(change.ids, packed.observe(change.ids)) for change in changes]
    if not packed.has_same_shapes([observation for _, observation in runs]):  # A first run may also set things up.
        packed = Lineup(packed.subject, packed.members, keeps_vectors=True)
    _choose_hidden_states(packed, runs)
    packed.place(runs)
    if not packed.stretches:
        raise CannotProbe(
            "The examples' tokens never reached the embedding. The step must pack the examples that it is given. "
            "If another module embeds them, pass that as embedding=."
        )
    return packed, runs


def settle_swaps(packed: Lineup, changes: list[TokenChange], runs: list[TaggedRun]) -> Settled:
    return settle(ChangedRuns.of(packed, changes, [observation for _, observation in runs]))


def swap_remarks(swaps: Settled) -> Evidence:
    sizes = swaps.runs.sizes
    change = max(sizes[channel] for channel in FORWARD)
    findings = []
    if swaps.unclear - set(BACKWARD):
        message = (
            f"Changing one example moves others by {percent(change)}, which cannot be told from the step's run-to-run "
            "noise."
        )
        findings.append(finding("swap-unclear", message))
    elif swaps.noise and not swaps.moved:
        message = (
            f"The runs do not agree to the last bit, because {swaps.noise}. Changing one example moved the others by "
            f"{percent(max(sizes.values()))}, which rounding explains. A leak could hide under that."
        )
        findings.append(finding("swap-noise", message))
    return Evidence.from_findings("swap", findings, measures=Measures(swap_change=change))


def _swapped_sets(subject: Subject) -> list[np.ndarray]:
    """Return sets of examples that separate every two groups, and every two examples of one group."""
    place_in_group = np.zeros(subject.examples.count, dtype=np.int64)
    for group in subject.groups:
        place_in_group[group] = np.arange(len(group))
    sets = []
    for colours in (subject.group_of, place_in_group):
        if subject.options.quick:
            colours = colours % 2
        if colours.any():
            codes = separating_codes(int(colours.max()) + 1).numpy()[colours]
            sets += [np.flatnonzero(column) for column in codes.T if column.any()]
    return sets or [np.arange(subject.examples.count)]


def _change(subject: Subject, swapped: np.ndarray, seed: int) -> TokenChange:
    examples = subject.examples
    tokens = examples.of(swapped.tolist())
    coupled = examples.of(subject.with_their_groups(swapped.tolist()))
    return TokenChange(examples.swapped(tokens, int(subject.options.seed) + seed), ~tokens, ~coupled)


def _choose_hidden_states(packed: Lineup, runs: list[TaggedRun]) -> None:
    """Trust this rank's hidden states only if each changes with its own id. A model may reorder its tokens."""
    subject = packed.subject
    subject.trusts_hidden = True
    is_later_stage = subject.stepper.last_stage is not None
    ranks = range(subject.stepper.peers.size) if is_later_stage else [None]
    for rank in ranks:
        subject.ids_from = rank
        if packed.visits_of(packed.first) and all(_follow_their_ids(packed, run) for run in runs):
            return
    subject.ids_from = None
    subject.trusts_hidden = False


def _follow_their_ids(packed: Lineup, run: TaggedRun) -> bool:
    for (old, old_ids), (new, new_ids) in zip(packed.visits_of(packed.first), packed.visits_of(run[1]), strict=False):
        for channel in FORWARD:
            before = old.values(channel)
            after = new.values(channel)
            if before is None or after is None or before.shape != after.shape:
                continue
            is_still = (before == after).all(1) & before.any(1)
            if (is_still & (old_ids != new_ids).ravel()).any():
                return False
    return True


def crossing_evidence(
    settled: Settled, reading: Compared, pieces: Pieces, code: str, fix: str | None = None
) -> Evidence:
    """Name the example that moved most, and one that it moves with. That takes a run for each halving."""
    lineup = settled.runs.lineup
    subject = lineup.subject
    examples = subject.examples
    threshold = settled.thresholds[reading]
    change, moved = settled.runs.worst(reading)
    reader = int(examples.owner[moved.argmax()])
    own = examples.of([reader])
    suspects = np.unique(examples.owner[change.ids != examples.ids]).tolist()
    suspects.sort(key=lambda example: (abs(example - reader), example))

    def moved_by(sources: list[int]) -> np.ndarray:
        ids = np.where(examples.of(sources), change.ids, examples.ids)
        return lineup.moved_in(lineup.observe(ids)).by_token[reading] * own

    while len(suspects) > 1:
        half = len(suspects) // 2
        by_first_half = moved_by(suspects[:half])
        suspects = suspects[:half] if by_first_half.max() > threshold else suspects[half:]
    by_one = moved_by(suspects)
    stage = _first_stage(lineup, np.where(examples.of(suspects), change.ids, examples.ids), reader)
    moved = by_one if by_one.max() > threshold else moved * own
    anywhere = np.max([differences.by_token[reading] for differences in settled.runs.differences], axis=0)
    readers = np.unique(examples.names[examples.owner[anywhere > threshold]]).tolist()
    if reading in BACKWARD:  # The factor that was fitted to the whole example has moved all its tokens a little.
        threshold = max(threshold, moved.max() / 2)
    source = pieces.number(suspects[0])
    tokens = moved > threshold
    what = "gradient moves" if reading in BACKWARD else "hidden states move"
    if reading == "scored":
        what = "hidden states in a pass without gradients move"
    message = (
        f"{pieces.named(reader, tokens)} depends on example {source}: when that one's "
        f"tokens change, its {what} by up to {percent(moved.max())}. It should be 0."
    )
    if readers[1:]:
        message += f" In all, {numbered(readers)} depend on others."
    if stage is not None:
        message += f" It first shows in the pipeline stage of rank {stage}."
    measures = pieces.fault(reader, tokens, source=source, trained=reading != "scored")
    measures["worst_pair"] = [pieces.number(reader), source]
    measures["leaking_pairs"] = [[pieces.number(reader), source]]
    measures["leaking_pairs_complete"] = False
    measures["swap_change"] = float(moved.max())
    return Evidence.from_findings("swap", [finding(code, message, fix=fix)], measures=measures)


def _first_stage(lineup: Lineup, ids: np.ndarray, reader: int) -> int | None:
    """In a pipeline, return the first rank on which these ids move the reader's hidden states."""
    subject = lineup.subject
    if not subject.stepper.is_pipeline:
        return None
    has_moved = False
    runs = [lineup.visits_of(observation) for observation in (lineup.first, lineup.observe(ids))]
    for (old, _), (new, _), placed in zip(*runs, lineup.placed, strict=True):
        before = old.values("hidden")
        after = new.values("hidden")
        if subject.trusts_hidden and before is not None and after is not None:
            own = (placed.tokens >= 0) & (subject.examples.owner[placed.tokens] == reader)
            has_moved |= bool((before != after)[own].any())
    return next((rank for rank, moved in enumerate(subject.stepper.peers.gather(has_moved)) if moved), None)

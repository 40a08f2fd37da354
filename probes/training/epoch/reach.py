"""How far a phase's verdict reaches: which batches were audited, which were probed, and what that leaves out."""

from collections.abc import Iterator

from ...codes import finding
from ...dataset.strategies import packs_little
from ...evidence import Evidence
from ...measures import Coverage, Measures, not_covered, probed
from ...results import Finding, Result
from ..provenance.facts import DatasetFacts
from .kinds import Probed, Trait
from .reading import UNMARKED, Reading
from .sweep import Totals

_UNAUDITED = "the batches that were not audited"


def reach_of(
    result: Result, totals: Totals, seen: Probed, probes: int, facts: DatasetFacts, is_watched: bool
) -> Evidence:
    """Return the counts of the batches, and the gaps. `probes` batches were probed, and showed the traits `seen`."""
    measures = Measures(batches={"audited": totals.audited, "probed": probes, "total": totals.total})
    findings = [] if totals.failure is None else [finding("cannot-probe", totals.failure)]
    if facts.packs and totals.rows:
        measures["examples_per_row"] = round(totals.examples / totals.rows, 2)
        findings += packs_little(totals.examples / totals.rows, "Packing is on, but")
    coverage: list[Coverage] = []
    if result.status != 1 and (not totals.is_whole_run or totals.drawn > probes):
        coverage += _gaps(totals, facts, packed=result.measures["packed"], is_watched=is_watched)
        coverage += _of_traits(totals, seen)
    return Evidence.from_findings("batches", findings, measures=measures, coverage=coverage)


def _gaps(totals: Totals, facts: DatasetFacts, *, packed: bool, is_watched: bool) -> Iterator[Coverage]:
    if totals.audited < totals.drawn:
        if packed or totals.audited:
            note = f"{totals.drawn - totals.audited:,} hold no input_ids that can be compared with their examples."
            yield not_covered(_UNAUDITED, note)
    elif not totals.is_whole_run and not is_watched:
        how = "The stream was read from its start" if totals.total is None else "They were sampled"
        fix = "Pass audit_all=True or --audit-all, or train with probes.PackingGuard(), which audits each step."
        yield not_covered(_UNAUDITED, f"{how}, to save time. {fix}")


def _of_traits(totals: Totals, seen: Probed) -> Iterator[Coverage]:
    unseen = sorted({trait.phrase for trait in totals.traits if not seen.counts[trait]})
    if unseen:
        yield not_covered("some kinds of batch", f"No batch was probed that has {'; or '.join(unseen)}.")
    else:
        note = (
            "One of each was probed. After the first, each got the quick check, unless its masks, positions or "
            "labels looked wrong."
        )
        yield probed("each kind of batch", note)
    for trait, count in totals.traits.items():
        others = count - seen.counts[trait]
        if others <= 0 or not seen.counts[trait]:
            continue
        if trait.phrase == UNMARKED:
            note = f"They have {UNMARKED}. To have them checked, put position_ids in the batch."
            yield not_covered("the boundaries in the batches that were not probed", note)
        elif trait.is_doubt:
            note = f"That did no harm in the {seen.counts[trait]} that were probed. {others:,} more have it."
            yield probed(f"batches with {trait.phrase}", note)


def which_batch(reading: Reading, totals: Totals, *, others_passed: bool) -> Iterator[Finding]:
    """Yield which batch this is, and in how many the audit saw what sets it apart."""
    number = reading.batch.number
    if number is None or totals.drawn < 2:
        return
    message = f"This is batch {number + 1:,} of the epoch."
    rare = [trait for trait in reading.traits if totals.traits[trait] < totals.audited]
    if not others_passed:  # Its shape need not be what is wrong with it.
        rare = [trait for trait in rare if trait == Trait.of_form(trait.form)]
    doubts = [trait for trait in reading.traits if trait.is_doubt]
    for trait in _telling(doubts or rare, totals):
        message += (
            f" {totals.traits[trait]:,} of the {totals.audited:,} batches audited, like this one, have {trait.phrase}."
        )
    yield finding("which-batch", message)


def _telling(traits: list[Trait], totals: Totals) -> list[Trait]:
    """Return the two rarest doubts among these traits, or else the rarest trait."""
    traits = sorted(traits, key=lambda trait: (totals.traits[trait], trait.phrase))
    return [trait for trait in traits if trait.is_doubt][:2] or traits[:1]

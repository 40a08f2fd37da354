"""What is not known of where a trainer's examples end, and which argument would settle it."""

from collections.abc import Iterator

from ...codes import finding
from ...results import Finding, Result
from .basis import ROWS, SOURCE, Basis
from .facts import DatasetFacts

COMPLETE_THE_SOURCE = (
    "The source must hold every example that the trainer is given, one per row. Give them as input_ids if they were "
    "not tokenized with the tokenizer's own template."
)
_AMBIGUOUS = (
    "A row may hold several examples, and nothing shows where they end: it has EOS or a similar token inside, the "
    "rows look like equal pieces of one stream, or the collator dropped or changed some."
)


def has_doubt_about_data(result: Result) -> bool:
    """Return whether there is no answer for want of something in the user's data, and not because a probe failed."""
    of_the_dataset = [item.code for item in result.findings if item.call is None]
    return "boundaries-unknown" in of_the_dataset or "placeholders-unfilled" in result.codes


def boundary_findings(basis: Basis, facts: DatasetFacts, *, packed: bool, known_unpacked: bool) -> Iterator[Finding]:
    """Yield what is in doubt about a step's boundaries, and what was trusted in place of a source."""
    fix = _how_to_settle(facts)
    if known_unpacked:
        if fix is not None:
            fix = f"Examples that were joined before the trainer got them look like one. {fix}"
        yield finding("not-packed", "Each row is taken as one example.", fix=fix)
    elif basis.is_ambiguous or (facts.source_failed and not packed):
        message = _AMBIGUOUS if basis.is_ambiguous else "The source does not show that each row holds one example."
        if not facts.source_given:
            fix = f"{fix} If each row of the dataset is one example, pass the dataset itself."
        yield finding("boundaries-unknown", message, fix=fix or COMPLETE_THE_SOURCE)
    elif not packed and facts.source is None:
        message = "The trainer packs, but nothing shows two examples in any row that was drawn."
        yield finding("boundaries-unknown", message, fix=fix)
    elif not packed:
        message = "The trainer packs, but each row that was drawn holds one example, so nothing could have leaked."
        yield finding("one-example", message, fix="Check the trainer on examples that are short enough to share a row.")

    fallbacks = sorted(basis.origins - {SOURCE})
    message = f"The boundaries come from {' and '.join(fallbacks)}, not from separate source examples."
    if fallbacks == [ROWS]:
        yield finding("boundaries-trusted", message, severity="info")
    elif fallbacks:
        yield finding("boundaries-trusted", message, fix=_how_to_settle(facts))


def _how_to_settle(facts: DatasetFacts) -> str | None:
    name = facts.phase.name
    if facts.source_given:
        return COMPLETE_THE_SOURCE if facts.source_failed else None
    if name == "train":
        return "Pass the examples before packing as source=, or on the command line as --source FILE."
    flag = ", or on the command line as --eval-source FILE" if name == "eval" else ""
    return f"Evaluation needs its own examples before packing: put them in the source's dict under {name!r}{flag}."

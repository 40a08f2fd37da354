"""The audit of one phase of a trainer, on one rank."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..diagnosis.check import examine
from ..errors import quote
from ..evidence.audit import positions_restart
from ..evidence.labels import token_count
from ..models import anatomy
from ..models.subject import Subject
from ..packing.roles import with_role
from ..results import Finding, Result, worst
from .loss_gap import explain_gap, measure_gap
from .steps import Drawn, draw, take_step
from .truth.boundaries import ROWS, SOURCE, Boundaries, unpadded_span
from .truth.chats import ChatShape
from .truth.overflow import count_overflow
from .truth.sources import Examples, find_examples, max_length, packs


def tokenizer_of(trainer: Any) -> Any:
    found = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    return getattr(found, "tokenizer", found)


def audit_phase(trainer: Any, dataset: Any, source: Any, *, training: bool, quick: bool, explain: bool) -> Result:
    """Every rank makes the same collective calls here, all of them before anything is probed."""
    drawn, tokenizer, notes = draw(trainer, dataset, training=training), tokenizer_of(trainer), []
    try:
        examples = find_examples(trainer, dataset, source, training=training)
    except Exception as error:
        examples = None
        notes.append(Finding("source-unusable", "warning", f"The source examples were not used. {quote(error)}"))
    boundaries = _boundaries(trainer, examples, drawn, training)
    order = sorted(range(len(drawn)), key=lambda index: not _masks_padding(drawn[index]))
    first = next((index for index in order if _is_packed(boundaries, drawn[index])), order[0])
    window = (drawn[first:] + drawn[:first])[: trainer.args.gradient_accumulation_steps]
    seen, counts = take_step(trainer, window, training=training)

    with seen.replaying():
        subject = seen.subject(boundaries.owner(seen.batch, window[0].features), tokenizer=tokenizer)
        packed = max(map(len, subject.layout.row_lengths)) > 1
        all_alone = examples is not None and examples.whole and len(examples.lengths) <= _size(dataset)
        subject.known_unpacked = not packed and (all_alone or not boundaries.packs) and not boundaries.ambiguous
        result = examine(subject, "train" if training else "eval", quick=quick, explain=explain, whole_step=False)
        result.findings = [finding for finding in result.findings if finding.code != "token-count"]
        result.findings += token_count(*counts) if counts else ()
        if packed and not quick and result.verdict in ("isolated", "leaks", "differs"):
            notes += _gap(subject, result, training)

    result.measures |= {
        "packed": packed,
        "separation": _separation(subject),
        "boundaries": sorted(boundaries.trusted),
    }
    notes.append(Finding("separation", "info", f"The model gets {result.measures['separation']}."))
    result.findings += [
        *_trust(boundaries, subject, result),
        *count_overflow(boundaries, dataset, result),
        *notes,
    ]
    result.findings = [_with_trainer_fix(trainer, finding, boundaries) for finding in result.findings]
    return result


def _size(dataset: Any) -> int:
    return len(dataset) if hasattr(dataset, "__len__") else 0


def _boundaries(trainer: Any, examples: Examples | None, drawn: list[Drawn], training: bool) -> Boundaries:
    tokenizer, config = tokenizer_of(trainer), getattr(anatomy.find_core(trainer.model), "config", None)

    def ids_of(kind: str) -> set[int]:
        own = getattr(tokenizer, f"{kind}_token_id", None)
        return anatomy.token_ids(config, f"^{kind}_token_id$") if own is None else {own}

    features = [f for entry in drawn for f in entry.features if hasattr(f, "keys") and "input_ids" in f]
    spans = [unpadded_span(feature, ids_of("pad")) for feature in features[:64]]
    sizes = [end - start for start, end in spans]
    return Boundaries(
        examples,
        packs(trainer, training=training),
        limit=max_length(trainer.args),
        eos=ids_of("eos"),
        pad=ids_of("pad"),
        chats=ChatShape(tokenizer),
        causal=bool(anatomy.declared_causal(anatomy.find_core(trainer.model))),
        # The last chunk of a stream may be short.
        chunked=len(sizes) > 1 and sizes.count(max(sizes)) >= max(2, len(sizes) - 1),
    )


def _masks_padding(entry: Drawn) -> bool:
    """Such a batch is the harder test: one masked token makes flash attention ignore the positions."""
    mask = entry.inputs.get("attention_mask")
    return getattr(mask, "ndim", 0) == 2 and not mask.all()


def _is_packed(boundaries: Boundaries, entry: Drawn) -> bool:
    try:
        return any(len(row[row >= 0].unique()) > 1 for row in boundaries.owner(entry.inputs, entry.features))
    except Exception:
        return False  # If the step's own batch fails in the same way, that is reported.


def _gap(subject: Subject, result: Result, training: bool) -> list[Finding]:
    try:
        gap = measure_gap(subject, gradients=training)
    except Exception as error:
        return [Finding("loss-gap", "info", f"The loss could not be compared with unpacked. {quote(error)}")]
    result.measures |= gap or {}
    return [explain_gap(subject, gap, result)] if gap else []


def _separation(subject: Subject) -> str:
    """How this batch tells the model of its boundaries, in plain words."""
    batch, shape = subject.batch, subject.layout.shape
    if max(map(len, subject.layout.row_lengths)) < 2:
        return "one example a row"
    marks = {
        "positions that restart at each example": positions_restart(subject),
        "offsets for varlen kernels": with_role(batch, "offsets", shape),
        "a 4D mask": with_role(batch, "square-mask", shape),
    }
    checkpointed = subject.model.training and getattr(subject.core, "is_gradient_checkpointing", False)
    parts = [" and ".join(name for name, present in marks.items() if present) or "no mark of the boundaries"]
    parts += ["a 2D mask"] * bool(with_role(batch, "padding-mask", shape))
    return ", ".join([*parts, f"cache {'on' if subject.asks_for_cache and not checkpointed else 'off'}"])


def _trust(boundaries: Boundaries, subject: Subject, result: Result) -> Iterator[Finding]:
    fix = "Pass the unpacked examples as source=."
    if guessed := sorted(boundaries.trusted - {SOURCE}):
        message = f"The boundaries come from {' and '.join(guessed)}, not from separate source examples."
        mild = guessed == [ROWS]
        yield Finding("boundaries-trusted", "info" if mild else "warning", message, fix=None if mild else fix)
    if subject.known_unpacked:
        yield Finding("not-packed", "info", "This phase is not packed: each row holds one example.")
    elif boundaries.ambiguous or not result.measures["packed"]:
        result.verdict = worst([result.verdict, "inconclusive"])
        message = "No row that was drawn holds two known examples, although the trainer packs."
        if boundaries.ambiguous:
            message = "A row may hold several examples (it has EOS inside), and nothing shows where they end."
        result.findings.insert(0, Finding("boundaries-unknown", "warning", message, fix=fix))


def _with_trainer_fix(trainer: Any, finding: Finding, boundaries: Boundaries) -> Finding:
    """Say where the tried change to the batch is made in a trainer."""
    hint = {"cache-hides-positions": "In a trainer, set model.config.use_cache = False."}.get(finding.code)
    if finding.code == "no-boundaries" and boundaries.packs:
        hint = "In TRL, that is packing_strategy='bfd' in a recent version; check again after changing it."
    return replace(finding, fix=f"{finding.fix} {hint}") if hint else finding

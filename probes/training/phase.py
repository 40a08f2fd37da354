"""The audit of one phase of a trainer, on one rank."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..codes import finding
from ..diagnosis.examine import examine
from ..diagnosis.options import Options
from ..errors import quote
from ..evidence.audit import positions_restart
from ..evidence.record import weighed
from ..evidence.tensors import LOSS
from ..measures import not_covered
from ..models import anatomy
from ..models.call import Call
from ..packing.roles import with_role
from ..results import Finding, Result
from .loss_gap import explain_gap, measure_gap
from .steps import Drawn, draw, take_step
from .truth.boundaries import ROWS, SOURCE, Boundaries, unpadded_span
from .truth.chats import ChatShape
from .truth.overflow import count_overflow
from .truth.sources import Examples, find_examples, max_length, packs

_OTHER_CALLS = not_covered(
    "any other model call of the step",
    "The step is stopped at its first trained call. A reference model, a teacher or a second pass is not probed.",
)


def tokenizer_of(trainer: Any) -> Any:
    found = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    return getattr(found, "tokenizer", found)


def audit_phase(trainer: Any, dataset: Any, source: Any, options: Options, *, training: bool) -> Result:
    """Every rank makes the same collective calls here, all of them before anything is probed."""
    drawn, tokenizer, notes = draw(trainer, dataset, training=training), tokenizer_of(trainer), []
    try:
        examples = find_examples(trainer, dataset, source, training=training)
    except Exception as error:
        examples = None
        notes.append(finding("source-unusable", f"The source examples were not used. {quote(error)}"))
    boundaries = _boundaries(trainer, examples, drawn, training)
    order = sorted(range(len(drawn)), key=lambda index: not _masks_padding(drawn[index]))
    first = next((index for index in order if _is_packed(boundaries, drawn[index])), order[0])
    window = (drawn[first:] + drawn[:first])[: trainer.args.gradient_accumulation_steps]
    step = take_step(trainer, window, training=training)

    call = step.seen.as_call(boundaries.owner(step.seen.batch, window[0].features), tokenizer=tokenizer)
    packed = call.layout.is_packed
    all_alone = examples is not None and examples.whole and len(examples.lengths) <= _size(dataset)
    unpacked = not packed and (all_alone or not boundaries.packs) and not boundaries.ambiguous
    known = [
        weighed("boundaries", _trust(boundaries, packed=packed, known_unpacked=unpacked)),
        weighed("step", step.findings, coverage=[LOSS, _OTHER_CALLS]),
    ]
    result = examine(call, "train" if training else "eval", replace(options, known_unpacked=unpacked), known=known)
    if packed and not options.quick and result.verdict in ("isolated", "leaks", "differs"):
        notes += _gap(call, result, training)

    with call.state.applied():
        separation = _separation(call)
    result.measures.update({"packed": packed, "separation": separation, "boundaries": sorted(boundaries.trusted)})
    result.findings += [*count_overflow(boundaries, dataset, result), *notes]
    result.findings.append(finding("separation", f"The model gets {separation}."))
    result.findings = [_with_trainer_fix(each, boundaries) for each in result.findings]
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


def _gap(call: Call, result: Result, training: bool) -> list[Finding]:
    dtype = getattr(torch, result.measures["dtype"])
    try:
        gap = measure_gap(call, dtype, gradients=training)
    except Exception as error:
        return [finding("loss-gap", f"The loss could not be compared with unpacked. {quote(error)}")]
    if gap is None:
        return []
    result.measures.update(gap)
    return [explain_gap(gap, dtype, result)]


def _separation(call: Call) -> str:
    """How this batch tells the model of its boundaries, in plain words."""
    if not call.layout.is_packed:
        return "one example a row"
    marks = {
        "positions that restart at each example": positions_restart(call),
        "offsets for varlen kernels": with_role(call.batch, "offsets", call.layout),
        "a 4D mask": with_role(call.batch, "square-mask", call.layout),
    }
    parts = [" and ".join(name for name, present in marks.items() if present) or "no mark of the boundaries"]
    if with_role(call.batch, "padding-mask", call.layout):
        parts.append("a 2D mask")
    checkpointed = call.model.training and anatomy.is_checkpointed(call.core)
    parts.append("cache on" if call.asks_for_cache and not checkpointed else "cache off")
    return ", ".join(parts)


def _trust(boundaries: Boundaries, *, packed: bool, known_unpacked: bool) -> Iterator[Finding]:
    fix = "Pass the unpacked examples as source=."
    if known_unpacked:
        yield finding("not-packed", "This phase is not packed: each row holds one example.")
    elif boundaries.ambiguous:
        message = "A row may hold several examples (it has EOS inside), and nothing shows where they end."
        yield finding("boundaries-unknown", message, fix=fix)
    elif not packed:
        message = "No row that was drawn holds two known examples, although the trainer packs."
        yield finding("boundaries-unknown", message, fix=fix)
    if guessed := sorted(boundaries.trusted - {SOURCE}):
        message = f"The boundaries come from {' and '.join(guessed)}, not from separate source examples."
        if guessed == [ROWS]:
            yield finding("boundaries-trusted", message, severity="info")
        else:
            yield finding("boundaries-trusted", message, fix=fix)


def _with_trainer_fix(cause: Finding, boundaries: Boundaries) -> Finding:
    """Say where the tried change to the batch is made in a trainer."""
    hints = {"cache-hides-positions": "In a trainer, set model.config.use_cache = False."}
    if boundaries.packs:
        hints["no-boundaries"] = (
            "In TRL, that is packing_strategy='bfd' in a recent version; check again after changing it."
        )
    return replace(cause, fix=f"{cause.fix} {hints[cause.code]}") if cause.code in hints else cause

"""The audit of one phase of a trainer, on one rank."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ...checks.batch_audit import positions_restart
from ...checks.options import Options
from ...checks.replay import check_replay
from ...codes import finding
from ...diagnosis.step import Step, StepCall, judge_step
from ...errors import CannotProbe
from ...evidence import Evidence
from ...layout.roles import with_role
from ...measures import not_covered, stand_in
from ...results import Finding, Result
from ...runtime import introspect
from ...runtime.call import Call
from ...runtime.distributed.collectives import by_itself
from ...runtime.distributed.lockstep import current, following
from ...runtime.state import accelerators, random_state_kept, with_own_leaves
from ..adapters import adapter_for
from ..adapters.answers import Setup
from ..calls import PlacedCall, left_out, place, step_calls, with_direction
from ..provenance.boundaries import Boundaries
from ..provenance.contents import contents_of
from ..provenance.doubts import boundary_findings
from ..provenance.gathering import gather, tokenizer_of
from ..provenance.overflow import count_overflow
from ..provenance.sources import generates
from ..recording import Recorded, running_here
from .advice import advised, backend_findings, not_in_this_run
from .callbacks import changes_still_to_come
from .images import with_source_media
from .label_counts import Counts, audit_step_labels, count_examples, layout_of, tally
from .losses import judge_loss
from .rank_turns import leaders, leaders_batches
from .sampling import SampledBatch
from .seq2seq import has_source_and_target, rest_of_step, source_and_target
from .steps import RecordedStep, take_step
from .trainer_state import models_of

#: The loss is probed on up to this many of the batches that an optimizer step accumulates.
_MOST_BATCHES = 4


def audit_phase(
    trainer: Any, name: str, dataset: Any, source: Any, options: Options, *, training: bool
) -> Result | None:
    """Every rank must call this. None where the model is sharded, and this rank's batches got no turn."""
    setup = adapter_for(trainer).setup(trainer, training=training)
    drawn, boundaries, notes = gather(trainer, dataset, source, setup, training=training, causal=options.causal)
    boundaries.name = name
    order = sorted(range(len(drawn)), key=lambda index: not _masks_padding(drawn[index]))
    seen_by = boundaries.aside() if generates(trainer) else boundaries
    first = next((index for index in order if _is_packed(seen_by, drawn[index])), order[0])
    window = (drawn[first:] + drawn[:first])[: trainer.args.gradient_accumulation_steps if training else 1]
    if current() is None:
        return _audit_window(trainer, dataset, window, boundaries, notes, setup, options, training)
    own = None
    chosen = leaders(window)
    for leader in chosen:
        with following(leader), random_state_kept(accelerators(trainer.model), seed=trainer.args.seed):
            theirs, known = leaders_batches(window, boundaries, trainer.args.device)
            result = _audit_window(trainer, dataset, theirs, known, notes, setup, options, training)
        own = result if leader == trainer.args.process_index else own
    if own is not None and len(chosen) < trainer.args.world_size:
        used = f"the batches of {len(chosen)} of {trainer.args.world_size} ranks, one at least of each form"
        own.measures["coverage"].append(stand_in("the other ranks' batches", used))
        own.measures["stand_ins"].append(used)
    return own


def _audit_window(
    trainer: Any,
    dataset: Any,
    window: list[SampledBatch],
    boundaries: Boundaries,
    notes: list[Finding],
    setup: Setup,
    options: Options,
    training: bool,
) -> Result:
    counts = tally(trainer, window, boundaries.aside())
    models = nn.ModuleList(models_of(trainer).values())

    def audit() -> Result:
        step = take_step(trainer, [entry.inputs for entry in window], training=training)
        with by_itself(), running_here(list(models)):
            return _audit_step(trainer, step, window, boundaries, counts, _size(dataset), setup, options, training)

    trainable = {name for name, parameter in models.named_parameters() if parameter.requires_grad}
    result = with_own_leaves(models, audit, trainable=trainable)
    result.findings += [*count_overflow(boundaries, dataset, result), *notes]
    result.findings.append(finding("separation", f"The model gets {result.measures['separation']}."))
    return result


def _audit_step(
    trainer: Any,
    step: RecordedStep,
    window: list[SampledBatch],
    boundaries: Boundaries,
    counts: Counts,
    dataset_size: int,
    setup: Setup,
    options: Options,
    training: bool,
) -> Result:
    own = [each for each in step.in_loss or step.recorder.calls if each.model is trainer.model] or step.recorder.calls
    main = next((each for each in own if each.state.grad), own[0])
    if has_source_and_target(main):
        return _audit_encoder_decoder(trainer, step, main, window[0], boundaries, setup, options, training)
    contents = contents_of(
        step, _most_telling(window, boundaries.aside()), main.batch, boundaries, generates=generates(trainer)
    )
    placed = place(step.recorder, contents.known(boundaries), tokenizer_of(trainer), {})
    placed = [with_direction(each, trainer.model, options.causal) for each in placed]
    of_media = list[Evidence]()
    if not contents.generated:
        placed, of_media = with_source_media(trainer, placed, window[0], boundaries)
    call = placed[step.recorder.calls.index(main)].call
    if call is None:
        raise CannotProbe("The model is not given the dataset's tokens. Use probes.capture, and pass the lengths.")

    packed = any(each.call is not None and each.call.layout.is_packed for each in placed)
    examples = boundaries.examples
    all_alone = examples is not None and examples.whole and len(examples.lengths) <= dataset_size
    doubted = boundaries.ambiguous or boundaries.source_failed
    unpacked = not packed and (all_alone or not boundaries.packs) and not doubted
    options = replace(options, known_unpacked=unpacked)
    judged = judge_loss(trainer, step, placed, call, contents, options, training=training) if step.has_loss else None
    known = [
        Evidence.from_findings("boundaries", boundary_findings(boundaries, packed=packed, known_unpacked=unpacked)),
        Evidence.from_findings("labels", audit_step_labels(step, call, window[0], counts)),
        not_in_this_run(trainer, setup),
        Evidence.from_findings("callbacks", coverage=changes_still_to_come(trainer)),
        *of_media,
        *left_out(step.recorder),
        *_accumulated(len(window), 1 if contents.generated else len(contents.window)),
        *_before_the_loss(step, placed, generated=contents.generated),
    ]
    name = "train" if training else "eval"
    result = judge_step(Step(name, step_calls(placed), known, loss=judged, loss_was_rerun=True), options)
    with call.state.applied():
        separation = _separation(call)
    result.measures.update({"packed": packed, "separation": separation, "boundaries": sorted(boundaries.trusted)})
    result.findings = [*advised(result.findings, call, setup, options), *backend_findings(call, setup)]
    return result


def _audit_encoder_decoder(
    trainer: Any,
    step: RecordedStep,
    main: Recorded,
    first: SampledBatch,
    boundaries: Boundaries,
    setup: Setup,
    options: Options,
    training: bool,
) -> Result:
    call = source_and_target(main, first, boundaries, tokenizer_of(trainer))
    packed = call.layout.is_packed
    unpacked = not (packed or boundaries.packs or boundaries.ambiguous or boundaries.source_failed)
    replay = [] if main.output is None else [check_replay(call, main.start, main.output)]
    rest = rest_of_step(call, main, first, len(step.recorder.calls) - 1)
    trust = Evidence.from_findings("boundaries", boundary_findings(boundaries, packed=packed, known_unpacked=unpacked))
    known = [
        trust,
        *rest,
        *left_out(step.recorder),
        Evidence.from_findings("callbacks", coverage=changes_still_to_come(trainer)),
    ]
    known.append(not_in_this_run(trainer, setup))
    calls = [StepCall(call, name="call 1 (model)", known=replay)]
    result = judge_step(Step("train" if training else "eval", calls, known), replace(options, known_unpacked=unpacked))
    result.measures.update(
        {"packed": packed, "separation": _separation(call), "boundaries": sorted(boundaries.trusted)}
    )
    return result


def _most_telling(window: list[SampledBatch], boundaries: Boundaries) -> list[SampledBatch]:
    """The first batch, and those whose number of examples is furthest from its own."""
    first, *others = (count_examples(boundaries, entry) for entry in window)
    order = sorted(range(len(others)), key=lambda index: -abs(others[index] - first))
    return [window[0], *(window[1 + index] for index in order[: _MOST_BATCHES - 1])]


def _accumulated(batches: int, in_loss: int) -> Iterator[Evidence]:
    if batches > 1:
        used = f"one of the {batches} batches of an update for the model calls, and {in_loss} for the loss"
        yield Evidence.from_findings("step", coverage=[stand_in("the accumulated batches", used)])


def _before_the_loss(step: RecordedStep, placed: list[PlacedCall], *, generated: bool) -> Iterator[Evidence]:
    earlier = [each.call for each in placed if each.recorded not in step.in_loss and each.call is not None]
    if generated and any(call.layout.is_packed for call in earlier):
        note = "Those calls are probed. The code that hands their results to the loss runs only once."
        yield Evidence.from_findings(
            "step", coverage=[not_covered("how packed rewards and reference scores are unpacked", note)]
        )


def _size(dataset: Any) -> int:
    return len(dataset) if hasattr(dataset, "__len__") else 0


def _masks_padding(entry: SampledBatch) -> bool:
    """Such a batch is the harder test: one masked token makes flash attention ignore the positions."""
    mask = entry.inputs.get("attention_mask") if isinstance(entry.inputs, Mapping) else None
    return isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all()


def _is_packed(boundaries: Boundaries, entry: SampledBatch) -> bool:
    layout = layout_of(boundaries, entry)
    return layout is not None and layout.is_packed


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
    checkpointed = call.model.training and introspect.is_checkpointed(call.core)
    parts.append("cache on" if call.asks_for_cache and not checkpointed else "cache off")
    return ", ".join(parts)

"""A step of a plain loop, known by its model calls, and how it is audited and judged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...checks.loop import differs_from_solo, sees_later_tokens
from ...checks.options import Options
from ...codes import finding
from ...diagnosis.step import all_ranks_together, judge_step
from ...evidence import Evidence
from ...layout.modes import Batch
from ...layout.roles import IGNORED, holds_targets
from ...loss.result import LossResult
from ...loss.tap import ids_of
from ...measures import Measures, not_covered, probed, stand_in
from ...results import Result
from ...runtime import introspect
from ...runtime.distributed.collectives import by_itself
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.distributed.sharding import is_sharded
from ..calls import PlacedCall, weights_past_embeddings
from ..capture import step_of, watched_forwards, watched_loss
from ..epoch.kinds import form_of
from ..epoch.labels import targets_in
from ..recording import Recorder
from .boundaries import CallBoundaries, FoundExamples, NoExamples, unjudged, weigh_boundaries
from .call_tap import FirstStepTap, TappedCall
from .split_rows import judge_split_rows, splits_rows
from .step import AuditedBatch, fewest_with_every_trait
from .targets import (
    Mismatch,
    compare_gradient,
    mismatch_findings,
    mostly_untrained,
    other_terms_reach_an_end,
    target_distance,
    total,
    uneven_weights,
    untrained_ends,
    wraps_round,
    wrong_shift,
)

_USE_CHECK_STEP = "Give probes.check_step the function that goes from examples to your loss."
_OTHER_TERMS = (
    "The loss is more than a next-token cross-entropy, and reaches the examples' last tokens. If it predicts several "
    f"tokens at once, it may be trained on the next example. {_USE_CHECK_STEP}"
)


@dataclass
class PlainModel:
    """What all the steps of a plain loop share."""

    model: nn.Module | None
    source: Any
    tokenizer: Any
    #: As the user or the model declares it, or as the first step's targets show it.
    causal: bool | None
    #: Whether each rank holds only a part of each row. None until the first step is judged.
    is_split: bool | None = None
    #: False once a gradient has shown that the loss leaves out tokens which have a label, as a loss mask does.
    trains_every_label: bool = True

    @cached_property
    def config(self) -> Any:
        return None if self.model is None else getattr(introspect.find_core(self.model), "config", None)

    @cached_property
    def thresholds(self) -> dict[str, int]:
        return introspect.thresholds(self.config)

    @cached_property
    def boundaries(self) -> CallBoundaries:
        return CallBoundaries(self.source, self.tokenizer, self.config)


class TappedStep:
    """The calls of one step, those that were trained first. `recorder` has seen them if this is the first step."""

    def __init__(self, plain: PlainModel, calls: list[TappedCall], recorder: FirstStepTap | None = None) -> None:
        self._plain = plain
        self._calls = calls
        self._recorder = recorder
        self._loss: LossResult | None = None
        #: By the call's number, how the tokens that got a gradient differ from those that the source trains.
        self._by_gradient: dict[int, Mismatch] = {}

    @cached_property
    def _found(self) -> list[FoundExamples | NoExamples]:
        return [self._plain.boundaries.find(call.on_host) for call in self._calls]

    @cached_property
    def _audited(self) -> list[AuditedBatch]:
        if self._plain.is_split:  # The examples of a part of a row are not looked for.
            shapes = [(ids_of(call.on_host).shape, form_of(call.on_host)) for call in self._calls]
            return [AuditedBatch.of_lengths([[width]] * rows, form) for (rows, width), form in shapes]
        return list(map(self._audit, self._calls, self._found))

    @property
    def batches(self) -> list[AuditedBatch]:
        try:
            audited = self._audited
        except Exception:  # Judging the step meets the same failure, and reports it.
            audited = [AuditedBatch(None)] * len(self._calls)
        return [batch for call, batch in zip(self._calls, audited, strict=True) if call.has_gradients]

    def _audit(self, call: TappedCall, found: FoundExamples | NoExamples) -> AuditedBatch:
        if isinstance(found, NoExamples):
            return AuditedBatch(None)
        plain = self._plain
        arguments = _with_labels(call) | {f"the model {call.name}": call.has_gradients}
        causal = plain.causal is not False
        mismatch = self._by_labels(call, found)
        doubts = ["labels that are not the source's"] if mismatch and (mismatch.extra or mismatch.missing) else []
        return AuditedBatch.of_arguments(
            arguments, found.spans, causal=causal, doubts=doubts, thresholds=plain.thresholds
        )

    def _by_labels(self, call: TappedCall, found: FoundExamples) -> Mismatch | None:
        """Compare the call's labels with the source's. None unless both have some."""
        plain = self._plain
        if found.labels is None or not call.has_gradients or plain.causal is False or not plain.trains_every_label:
            return None
        targets = targets_in(_with_labels(call), found.spans)
        return None if targets is None else found.labels.compare(np.roll(targets >= 0, -1), found.spans)

    def judge(self, options: Options) -> Result:
        plain = self._plain
        if not all(from_every_rank(bool(self._calls))) or plain.model is None:
            message = "On some rank no module with an embedding was called on tokens before the optimizer's step."
            fix = f"Call model(...), not model.forward(...), after the optimizer is made. Or: {_USE_CHECK_STEP}"
            return Result("train", "inconclusive", [finding("cannot-probe", message, fix=fix)])
        if plain.is_split is None:
            plain.is_split = splits_rows(self._calls[0])
            if plain.causal is None and _has_next_token_targets(self._calls[0].on_host):
                plain.causal = True
        if plain.is_split:
            trained = [call for call in self._calls if call.has_gradients]
            return judge_split_rows(plain.model, trained, plain.boundaries, replace(options, causal=plain.causal))
        if self._recorder is not None and not is_sharded(plain.model):
            self._settle_added_tokens()
            if any(from_every_rank(plain.causal is None and self._is_trained_as_causal())):
                plain.causal = True
        no_answer = unjudged(self._found, options)
        if no_answer is not None:
            return no_answer
        chosen = fewest_with_every_trait(self._audited, on_all_ranks=is_sharded(plain.model))
        rows_run_on = any(from_every_rank(any(map(self._ends_inside_an_example, self._examples))))
        return all_ranks_together(plain.model, "train", lambda: self._probe(chosen, rows_run_on, options))

    def _settle_added_tokens(self) -> None:
        """Ask the model whether an added id opens examples or ends them, where no mark says. It may do either."""
        added = self._plain.boundaries.added

        def matches_solo() -> bool:
            if not isinstance(self._found[0], FoundExamples):
                return False
            call = self._placed(0, rows_run_on=True).call
            try:
                with by_itself():
                    return call is not None and not differs_from_solo(call)
            except Exception:  # The probes meet the same failure, and report it.
                return False

        def reverse() -> None:
            added.reverse_doubts()
            vars(self).pop("_found", None)
            vars(self).pop("_audited", None)

        if self._found and added.in_doubt and not matches_solo():
            reverse()
            if not matches_solo():
                reverse()

    def _is_trained_as_causal(self) -> bool:
        """Return whether the gradient shows later tokens as targets. An encoder may be trained on its own tokens."""
        if self._calls[0].recorded is None or not isinstance(self._found[0], FoundExamples):
            return False
        placed = self._placed(0, rows_run_on=True)
        with by_itself():
            forwards = watched_forwards(self._calls[0].model, [placed])
            if not forwards:
                return False
            call = forwards[0].call
            distance = call.run_preserving_state(lambda: target_distance(forwards[0]))
            if distance == 0:
                return not sees_later_tokens(call)
            return distance is not None

    def _ends_inside_an_example(self, found: FoundExamples) -> bool:
        """Return whether some row may be cut where its example goes on."""
        spans = found.spans
        return not self._plain.boundaries.delimiters.issuperset(spans.ids[spans.owner[:, -1] >= 0, -1].tolist())

    def _probe(self, chosen: list[int], rows_run_on: bool, options: Options) -> Result:
        model = self._plain.model
        assert model is not None
        recorded = [number for number, call in enumerate(self._calls) if call.recorded is not None]
        placed = {number: self._placed(number, rows_run_on) for number in {*chosen, *recorded}}
        if recorded:
            self._loss = watched_loss(model, [placed[number] for number in recorded])
            self._read_targets({number: placed[number] for number in recorded})
        for call in self._calls:
            call.recorded = None  # After a repair, the model no longer gives the recorded outputs.
        recorder = Recorder({})
        recorder.calls = [placed[number].recorded for number in chosen]
        if self._recorder is not None:
            recorder.ran_outside = self._recorder.ran_outside
            recorder.generated = self._recorder.generated
        of_labels = self._against_the_source()
        known = [*weigh_boundaries(self._found), *self._left_out(len(chosen)), of_labels]
        step = step_of("train", model, recorder, [placed[number] for number in chosen], self._loss, known)
        step = replace(step, expects_loss=self._recorder is not None)
        result = judge_step(step, replace(options, known_unpacked=True))
        if of_labels.findings or (self._loss is not None and self._loss.findings):
            # That comparison gives each example the batch's own labels and weight, so it has these faults too.
            result.findings = [item for item in result.findings if item.code != "loss-gap"]
        return result

    def _read_targets(self, placed: dict[int, PlacedCall]) -> None:
        """Add to the watched loss what its gradients show of the targets, and of the micro-batches' weights."""
        loss = self._loss
        if loss is None or loss.run is None:
            return
        numbers = {id(placed_call.call): number for number, placed_call in placed.items()}
        forwards = [forward for forward in loss.run.forwards if forward.call.model is self._plain.model]

        def read() -> None:
            findings = list(mostly_untrained(forwards))
            if len(forwards) > 1:
                findings += uneven_weights(forwards)
            for forward in forwards:
                number = numbers[id(forward.call)]
                found = self._examples[number]
                findings += wrong_shift(forward)
                findings += wraps_round(forward, self._plain.boundaries.after_each_row(found.spans))
                if forward.call.causal and found.labels is None and not _has_targets(self._calls[number], found):
                    findings += untrained_ends(forward)
                if found.labels is not None and forward.call.causal is not False:
                    by_gradient = compare_gradient(forward, found.labels, found.spans)
                    by_labels = self._by_labels(self._calls[number], found) or by_gradient
                    self._by_gradient[number] = by_gradient
                    if by_labels.extra > by_gradient.extra or by_labels.missing > by_gradient.missing:
                        self._plain.trains_every_label = False
            if not loss.has_error and any(map(other_terms_reach_an_end, forwards)):
                loss.coverage.append(not_covered("the targets of the loss's other terms", _OTHER_TERMS))
            loss.findings += {item.message: item for item in findings}.values()

        if forwards:
            forwards[0].call.run_preserving_state(read)

    def _against_the_source(self) -> Evidence:
        """Compare the trained tokens with the source's labels: by a call's own labels, and by its gradient."""
        if all(found.labels is None for found in self._examples) or self._plain.causal is False:
            return Evidence.from_findings("labels")
        by_labels = total(map(self._by_labels, self._calls, self._examples))
        by_gradient = total(self._by_gradient.values())
        findings = [*mismatch_findings(by_labels, by_labels=True)] or mismatch_findings(by_gradient, by_labels=False)
        if by_labels.compared or by_gradient.compared:
            entry = probed("which tokens are trained", "Each whole example was compared with the source's labels.")
        else:
            note = "No whole example had labels in the model's call, or a gradient that could be read."
            entry = not_covered("which tokens are trained", f"{note} {_USE_CHECK_STEP}")
        return Evidence.from_findings("labels", findings, coverage=[entry] if self._recorder is not None else [])

    @property
    def _examples(self) -> list[FoundExamples]:
        return [found for found in self._found if isinstance(found, FoundExamples)]

    def _placed(self, number: int, rows_run_on: bool) -> PlacedCall:
        boundaries = self._plain.boundaries
        tapped = self._calls[number]
        recorded = tapped.recorded or tapped.record()
        found = self._found[number]
        assert isinstance(found, FoundExamples)
        owner = torch.from_numpy(found.spans.owner)
        call = recorded.as_call(owner, tokenizer=boundaries.tokenizer, keep_tokens=boundaries.delimiters)
        if self._plain.causal is not None and (tapped.model is self._plain.model or call.causal is None):
            call = replace(call, causal=self._plain.causal)
        return PlacedCall(recorded, replace(call, rows_run_on=rows_run_on))

    def _left_out(self, count: int) -> Iterator[Evidence]:
        counts: dict[str, int | None] = {"probed": sum(from_every_rank(count))}
        coverage = []
        if count < len(self._calls):
            used = f"{count} of the step's {len(self._calls)} model calls, one at least of each kind"
            coverage.append(stand_in("the accumulated batches", used))
        yield Evidence.from_findings("step", measures=Measures(batches=counts), coverage=coverage)
        if self._recorder is None:
            return
        if self._recorder.forgotten:
            message = (
                f"zero_grad() dropped the gradients of {self._recorder.forgotten} model call(s) before the update."
            )
            fix = "Unless that was a warm-up or an overflow, call zero_grad() once an update, not once a micro-batch."
            yield Evidence.from_findings("step", [finding("examples-untrained", message, fix=fix)])
        yield from _outside_the_models(self._recorder.ran_outside, [call.model for call in self._calls])


def _has_targets(call: TappedCall, found: FoundExamples) -> bool:
    return targets_in(_with_labels(call), found.spans) is not None


def _with_labels(call: TappedCall) -> Batch:
    """Return the call's batch, with its targets under the name `labels`."""
    return {("labels" if holds_targets(name) else name): value for name, value in call.on_host.items()}


def _has_next_token_targets(batch: Batch) -> bool:
    """Return whether some argument holds each token's successor, as only a causal model is trained on."""
    ids = ids_of(batch)
    for value in batch.values():
        if isinstance(value, Tensor) and value.shape == ids.shape and not value.is_floating_point():
            targets = value[:, :-1]
            is_next = (targets == ids[:, 1:])[targets != IGNORED]
            is_own = (targets == ids[:, :-1])[targets != IGNORED]
            if int(is_next.sum()) > max(len(is_next) // 2, int(is_own.sum())):
                return True
    return False


def _outside_the_models(ran: set[nn.Module], models: list[nn.Module]) -> Iterator[Evidence]:
    """Account for the weights that ran in no model's call. The model was found by its embedding, and may be a part."""
    inside = {module for model in models for module in model.modules()}
    vocabulary = getattr(introspect.find_embedding(models[0]), "num_embeddings", None)
    outside = [module for module in ran - inside if getattr(module, "out_features", 0) != vocabulary]
    if not outside:
        return
    kinds = ", ".join(sorted({type(module).__name__ for module in outside})[:3])
    message = f"{type(models[0]).__name__} was taken for the model, and other modules ran outside it ({kinds})."
    if weights_past_embeddings(outside) > weights_past_embeddings(inside):
        yield Evidence.from_findings("step", [finding("cannot-probe", message, fix=_USE_CHECK_STEP)])
    else:
        gap = not_covered("the modules outside the model's call", f"{message} {_USE_CHECK_STEP}")
        yield Evidence.from_findings("step", coverage=[gap])

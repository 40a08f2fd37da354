"""Probing the batches of one update, by running the loop's real step on them."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from ..checks.batch_audit import given_positions, positions_restart
from ..checks.loop import differs_from_solo
from ..checks.options import Options
from ..checks.replay import check_replay
from ..diagnosis.few_neighbours import faulty_neighbours
from ..diagnosis.merge import with_evidence
from ..diagnosis.mistaken_tree import as_tree
from ..diagnosis.speeding import sped_up
from ..diagnosis.step import Step, StepCall, judge_step
from ..errors import CannotProbe
from ..evidence import Evidence
from ..layout.pytrees import tensors_in
from ..layout.roles import with_role
from ..layout.trl_tree import has_chains
from ..measures import not_covered, stand_in
from ..progress import Agenda
from ..results import Result
from ..runtime import introspect
from ..runtime.call import Call
from ..runtime.distributed.collectives import SplitRow, by_itself
from ..runtime.distributed.lockstep import current, following, from_every_rank, running_freely
from ..runtime.distributed.sharding import has_ranks
from ..runtime.state import accelerators, random_state_kept, with_own_leaves
from .advice import backend_findings, with_advice
from .batches import SampledBatch
from .calls import PlacedCall, left_out, place, step_calls, with_direction
from .epoch.kinds import Trait
from .epoch.reading import call_traits
from .epoch.spans import spans_of
from .label_counts import LabelCounts, audit_step_labels, count_labels
from .loop import TrainingLoop
from .media.encoder_decoder import encoder_decoder_call, has_source_and_target, rest_of_step
from .media.true_owners import with_source_media
from .provenance.basis import Basis
from .provenance.batch_examples import batch_layout, count_examples
from .provenance.columns import ids_in
from .provenance.doubts import boundary_findings
from .provenance.facts import DatasetFacts
from .provenance.step_examples import step_provenance
from .rank_turns import leaders, leaders_batches, leaders_settings
from .recording import RecordedCall, RecordedStep, running_here

T = TypeVar("T")
#: The loss is probed on up to this many of the batches that an optimizer step accumulates.
_MOST_BATCHES = 4
_STEP = "running the step"
_LOSS = "probing the loss"


@dataclass(frozen=True)
class Window:
    """The batches of one update. The step runs on the first. Every rank must make the same calls."""

    loop: TrainingLoop
    batches: list[SampledBatch]
    facts: DatasetFacts
    #: What the boundaries rest on, in all the batches that were audited. None where that is weighed elsewhere.
    basis: Basis | None
    options: Options
    #: The traits of the trained model's calls, once the step has been judged.
    call_traits: set[Trait] = field(default_factory=set)
    agenda: Agenda = field(default_factory=lambda: Agenda({_STEP: 0.4, _LOSS: 2, "": 4}))

    def judge(self, leader: int | None = None) -> Result | None:
        """Return the verdict on this rank's batches. Where the model is sharded, see `_in_turns`."""
        phase = self.facts.phase
        models = list(self.loop.models().values())
        tokens = max((tensor.numel() for tensor in _token_ids_in(self.batches[0].inputs)), default=0)
        tokens = max(from_every_rank(tokens))  # All ranks must run the same model.
        judge = partial(self._judge_either_way, leader)
        return sped_up(judge, models, tokens, autocasts=phase.autocasts, narrows_twins=not phase.generates)

    def _judge_either_way(self, leader: int | None) -> Result | None:
        if not self.loop.is_judged_from_outside:
            own = None
            failure = None
            try:
                own = self._judge_calls(leader)
            except Exception as error:  # Every rank must arrive at the exchange below.
                failure = error
            is_split = isinstance(failure, SplitRow) or (own is not None and SplitRow.code in own.codes)
            self.loop.is_judged_from_outside = any(from_every_rank(is_split))
        if self.loop.is_judged_from_outside:
            return self._judge_from_outside(leader or 0)
        if failure is not None:
            raise failure
        return own

    def _judge_from_outside(self, leader: int) -> Result:
        with running_freely(self.loop.models()["model"]):
            result = self.loop.judge_from_outside(self.batches[:_MOST_BATCHES], self.facts, self.options, leader)
        if "packed" not in result.measures:  # The step could not be run.
            return result
        packed = result.measures["packed"]
        _, of_boundaries = self._weigh_boundaries(
            self.basis or Basis(), packed=packed, may_pack=packed or self.facts.packs
        )
        result.measures["boundaries"] = sorted((self.basis or Basis()).origins)
        return with_evidence(result, [of_boundaries, self.loop.gaps()])

    def _judge_calls(self, leader: int | None) -> Result | None:
        if current() is None:
            return self._judge_own()
        ranks = leaders(self.batches) if leader is None else [leader]
        own = self._in_turns(Window._judge_own, ranks)
        if own is not None and leader is None and len(ranks) < dist.get_world_size():
            used = f"the batches of {len(ranks)} of {dist.get_world_size()} ranks, one at least of each form"
            own.measures["coverage"].append(stand_in("the other ranks' batches", used))
            own.measures["stand_ins"].append(used)
        return own

    def differs_from_solo(self, leader: int) -> bool:
        """Return whether an example of the trained model's call may compute otherwise than alone."""
        if self.loop.is_judged_from_outside:
            options = replace(self.options, quick=True, strict=False, diagnose=False, explain=False)
            return bool(replace(self, options=options)._judge_from_outside(leader).status)
        if current() is None:
            return self._own_differs()
        return bool(self._in_turns(Window._own_differs, [leader]))

    def _in_turns(self, work: Callable[["Window"], T], ranks: list[int]) -> T | None:
        """Do the work on each of these ranks' batches with all ranks together. Return this rank's, if it had a turn."""
        model = self.loop.models()["model"]
        devices = accelerators(model)
        own = None
        for leader in ranks:
            with following(leader), random_state_kept(devices, seed=self.facts.phase.seed):
                batches, facts = leaders_batches(self.batches, self.facts)
                with leaders_settings(model, facts.phase.device):
                    outcome = work(replace(self, batches=batches, facts=facts))
            if leader == dist.get_rank():
                own = outcome
        return own

    def _on_recorded_step(self, work: Callable[[RecordedStep, RecordedCall], T]) -> T:
        """Run the step, and then `work` on it and on the call that it trains."""
        models = nn.ModuleList(self.loop.models().values())

        def record_and_work() -> T:
            self.agenda.begin(_STEP)
            step = self.loop.run_step([batch.inputs for batch in self.batches])
            main = _main_call(step, models[0])
            _require_whole_rows(main, self.batches[0])
            with by_itself(), running_here(list(models)):
                return work(step, main)

        trainable = {name for name, parameter in models.named_parameters() if parameter.requires_grad}
        with self.agenda:
            return with_own_leaves(models, record_and_work, trainable=trainable)

    def _judge_own(self) -> Result:
        counts = count_labels(self.batches, self.facts)

        def judge(step: RecordedStep, main: RecordedCall) -> Result:
            if has_source_and_target(main):
                return self._judge_encoder_decoder(step, main)
            return self._judge(step, main, counts)

        return self._on_recorded_step(judge)

    def _own_differs(self) -> bool:
        def compare(step: RecordedStep, main: RecordedCall) -> bool:
            if has_source_and_target(main):
                return differs_from_solo(encoder_decoder_call(main, self.batches[0], self.facts)[0])
            provenance = step_provenance(step, self.batches[:1], main.batch, self.facts)
            placed = place(step.recorder, provenance, self.facts.phase.tokenizer, {})
            call = placed[step.recorder.calls.index(main)].call
            return call is None or differs_from_solo(call)

        return self._on_recorded_step(compare)

    def _note_call_traits(self, placed: list[PlacedCall], model: nn.Module) -> None:
        for placed_call in placed:
            recorded = placed_call.recorded
            ids = ids_in(recorded.batch)
            if recorded.module is not introspect.unwrap(model):
                continue
            call = placed_call.call
            spans = None if call is None or ids is None else spans_of(ids.numpy(), call.layout.as_lengths)
            self.call_traits.update(call_traits(recorded.batch, spans, self.facts, self.batches[0].inputs))

    def _judge(self, step: RecordedStep, main: RecordedCall, counts: LabelCounts) -> Result:
        phase = self.facts.phase
        model = self.loop.models()["model"]
        provenance = step_provenance(step, self._batches_for_the_loss(), main.batch, self.facts)
        placed = place(step.recorder, provenance, phase.tokenizer, {})
        placed = [with_direction(placed_call, model, self.options.causal) for placed_call in placed]
        of_media: list[Evidence] = []
        if not provenance.generated:
            placed, of_media = with_source_media(placed, self.batches[0], self.loop, self.facts.source)
        call = placed[step.recorder.calls.index(main)].call
        if call is None:
            raise CannotProbe("The model is not given the dataset's tokens. Use probes.capture, and pass the lengths.")

        self._note_call_traits(placed, model)
        basis = provenance.basis | (self.basis or Basis())
        packed = any(other.call is not None and other.call.layout.is_packed for other in placed)
        may_pack = packed or (self.facts.packs and not _has_a_row_per_example(self.facts))
        options, of_boundaries = self._weigh_boundaries(basis, packed=packed, may_pack=may_pack)
        known = [
            of_boundaries,
            Evidence.from_findings("labels", audit_step_labels(step, call, self.batches[0], counts)),
            self.loop.gaps(),
            *of_media,
            *left_out(step.recorder),
            *_accumulated(len(self.batches), 1 if provenance.generated else len(provenance.window)),
            *_before_the_loss(step, placed, generated=provenance.generated),
        ]
        self.agenda.begin(_LOSS)
        shorter = faulty_neighbours(call, options) if len(placed) == 1 and as_tree(call) is None else None
        if shorter is None:
            loss = self.loop.judge_loss(step, placed, call, provenance, options) if step.has_loss else None
            calls = step_calls(placed)
        else:
            call, note = shorter
            loss = None
            calls = [StepCall(call, known=[note], trains_returned_loss=False)]
        self.agenda.begin("")
        result = judge_step(Step(self.name, calls, known, loss=loss, loss_was_rerun=True), options)

        with call.state.applied():
            separation = _separation(call)
        result.measures.update({"packed": packed, "separation": separation, "boundaries": sorted(basis.origins)})
        recorded = zip(calls, step.recorder.calls, strict=True)
        of_other_models = {named.name for named, other in recorded if named.name and other.model is not model}
        result.findings = with_advice(result.findings, call, of_other_models, phase.setup, options)
        result.findings += backend_findings(call, phase.setup)
        return result

    def _judge_encoder_decoder(self, step: RecordedStep, main: RecordedCall) -> Result:
        call, basis = encoder_decoder_call(main, self.batches[0], self.facts)
        self.call_traits.update(call_traits(main.batch, None, self.facts))
        basis |= self.basis or Basis()
        packed = call.layout.is_packed
        options, of_boundaries = self._weigh_boundaries(basis, packed=packed, may_pack=packed or self.facts.packs)
        replay = [] if main.output is None else [check_replay(call, main.start, main.output)]
        known = [
            of_boundaries,
            *rest_of_step(call, main, self.batches[0], len(step.recorder.calls) - 1),
            *left_out(step.recorder),
            self.loop.gaps(),
        ]
        result = judge_step(Step(self.name, [StepCall(call, name="call 1 (model)", known=replay)], known), options)
        result.measures.update({"packed": packed, "separation": _separation(call), "boundaries": sorted(basis.origins)})
        return result

    @property
    def name(self) -> str:
        return "train" if self.facts.phase.training else "eval"

    def _weigh_boundaries(self, basis: Basis, *, packed: bool, may_pack: bool) -> tuple[Options, Evidence]:
        """Decide whether the phase is known to be unpacked. Return the options that say so, and the doubts."""
        if self.basis is None:
            return replace(self.options, known_unpacked=not packed), Evidence.from_findings("boundaries")
        known_unpacked = not (may_pack or basis.is_ambiguous or self.facts.source_failed)
        findings = boundary_findings(basis, self.facts, packed=packed, known_unpacked=known_unpacked)
        return replace(self.options, known_unpacked=known_unpacked), Evidence.from_findings("boundaries", findings)

    def _batches_for_the_loss(self) -> list[SampledBatch]:
        """Return the first batch, and those whose number of examples is furthest from its own."""
        first, *others = self.batches
        if not others:
            return [first]
        counts = {batch: count_examples(batch, batch_layout(batch, self.facts)[0]) for batch in self.batches}
        others.sort(key=lambda batch: -abs(counts[batch] - counts[first]))
        return [first, *others[: _MOST_BATCHES - 1]]


def _token_ids_in(inputs: object) -> list[Tensor]:
    return [tensor for tensor in tensors_in(inputs).values() if tensor.ndim == 2 and not tensor.is_floating_point()]


def _main_call(step: RecordedStep, model: nn.Module) -> RecordedCall:
    """Return the call that the step trains: the trained model's first in the loss, with gradients on if any has."""
    calls = step.recorder.calls
    candidates = [call for call in step.in_loss or calls if call.model is model] or calls
    return next((call for call in candidates if call.state.grad), candidates[0])


def _require_whole_rows(main: RecordedCall, batch: SampledBatch) -> None:
    """Raise if the model got each of the batch's rows at a half of its width, or another rank's share."""
    ids = ids_in(batch.inputs)
    if ids is None or not has_ranks() or len(main.tokens) != len(ids):
        return
    shares = [count for count in range(2, dist.get_world_size() + 1) if dist.get_world_size() % count == 0]
    if any(main.tokens.shape[1] == ceil(ids.shape[1] / count) < ids.shape[1] for count in shares):
        raise SplitRow("the model gets only a share of each")


def _has_a_row_per_example(facts: DatasetFacts) -> bool:
    """Return whether the dataset has as many rows as the whole source has examples, so that none were joined."""
    dataset = facts.phase.dataset
    rows = len(dataset) if isinstance(dataset, Sized) else 0
    return facts.source is not None and facts.source.whole and len(facts.source.index) <= rows


def _accumulated(batches: int, in_loss: int) -> Iterator[Evidence]:
    if batches > 1:
        used = f"one of the {batches} batches of an update for the model calls, and {in_loss} for the loss"
        yield Evidence.from_findings("step", coverage=[stand_in("the accumulated batches", used)])


def _before_the_loss(step: RecordedStep, placed: list[PlacedCall], *, generated: bool) -> Iterator[Evidence]:
    """Name the gap that packed calls leave where they score generated tokens before the loss."""
    earlier = [other.call for other in placed if other.recorded not in step.in_loss and other.call is not None]
    if generated and any(call.layout.is_packed for call in earlier):
        note = "Those calls are probed. The code that hands their results to the loss runs only once."
        gap = not_covered("how packed rewards and reference scores are unpacked", note)
        yield Evidence.from_findings("step", coverage=[gap])


def _separation(call: Call) -> str:
    """Say in plain words how this batch tells the model of its boundaries."""
    if not call.layout.is_packed:
        return "one example a row"
    positions = "depths as positions" if call.layout.is_tree else "positions that restart at each example"
    marks = {
        positions: positions_restart(call),
        "the keys of each branch": has_chains(call.batch),
        "offsets for varlen kernels": with_role(call.batch, "offsets", call.layout),
        "a 4D mask": with_role(call.batch, "square-mask", call.layout),
    }
    has_positions = given_positions(call) is not None
    unmarked = "positions that do not follow the examples" if has_positions else "no mark of the boundaries"
    parts = [" and ".join(name for name, present in marks.items() if present) or unmarked]
    if with_role(call.batch, "padding-mask", call.layout):
        parts.append("a 2D mask")
    checkpointed = call.model.training and introspect.is_checkpointed(call.core)
    parts.append("cache on" if call.asks_for_cache and not checkpointed else "cache off")
    return ", ".join(parts)

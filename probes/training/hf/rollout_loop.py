"""TRL's `AsyncGRPOTrainer`, as a `TrainingLoop`. Its batches are trees of rollouts, which a server generates.

No server is asked here. The rollouts are the caller's, or those that a running trainer has fetched.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from ...checks.options import Options
from ...errors import CannotProbe
from ...evidence import Evidence
from ...loss.objective import ExpectedLossMask, Objective
from ...loss.probe import probe_loss
from ...loss.result import LossResult
from ...measures import Coverage, not_covered, stand_in
from ...runtime import introspect
from ...runtime.call import Call
from ...runtime.tree_attention import MODULE
from ..batches import Epoch, SampledBatch
from ..calls import PlacedCall
from ..packing_setup import FoundSource, Setup
from ..phase import Phase
from ..provenance.columns import LabelledExample
from ..provenance.provenance import Provenance
from ..recording import RecordedStep
from .given_rollouts import FORMS, IS_GIVEN, Sample, given_samples
from .loop import TrainerLoop
from .losses import merge_masks, whole_steps
from .rollout_packing import planned_rows, term_doubts
from .sampling import LOOK_AHEAD

#: The tokens of a row, where the trainer would ask its server how many that takes.
_BUDGET = 2048


def trains_on_rollouts(trainer: object) -> bool:
    """Return whether it is an `AsyncGRPOTrainer` that packs trees."""
    return any((cls.__module__, cls.__name__) == (MODULE, "AsyncGRPOTrainer") for cls in type(trainer).__mro__)


class RolloutLoop(TrainerLoop):
    """`source` holds the caller's rollouts. Without one, the batches are those that the trainer has `fetched`."""

    def __init__(self, trainer: Any, source: object, fetched: Sequence[SampledBatch]) -> None:
        super().__init__(trainer, "train", None, training=True)
        self._fetched = list(fetched)
        self._samples: list[Sample] = []
        if source is not None:
            vocabulary = introspect.vocabulary_size(introspect.find_embedding(trainer.model), trainer.model.config)
            centers_scores = trainer.args.score_centering
            self._samples = given_samples(source, trainer.processing_class, vocabulary, centers_scores=centers_scores)
        self._budget = trainer.args.token_budget or max([_BUDGET, *map(_length, self._samples)])

    def describe(self) -> Phase:
        phase = replace(super().describe(), setup=Setup(packs=True), other_datasets=(), generates=False)
        return replace(phase, packs_trees=True, own_doubts=term_doubts)

    def find_source(self) -> FoundSource:
        return FoundSource("examples")

    @contextmanager
    def open_epoch(self, source: FoundSource | None) -> Iterator[Epoch]:
        if self._fetched:
            if not all(batch.given for batch in self._fetched):
                raise CannotProbe("The rollouts of the trainer's batches could not be followed. Pass some as source=.")
            yield Epoch(self._fetched)
            return
        if not self._samples:
            raise CannotProbe(f"The step needs rollouts. Pass some as source=, or as --source FILE. {FORMS}")
        fitting = [sample for sample in self._samples if _length(sample) <= self._budget]
        if not fitting:
            raise CannotProbe(f"Every rollout is longer than token_budget={self._budget}, so the trainer drops it.")
        rows, packer = planned_rows(self.trainer, fitting, self._budget)
        batches = (SampledBatch(packer(samples), samples, packer, number) for number, samples in enumerate(rows))
        yield Epoch(list(islice(batches, LOOK_AHEAD)), batches, total=len(rows))

    def judge_loss(
        self, step: RecordedStep, calls: list[PlacedCall], main: Call, provenance: Provenance, options: Options
    ) -> LossResult:
        """Compare each token's gradient with the same step on rows of one rollout each."""
        window = provenance.window
        packer = window[0].collator
        units = [batch.features for batch in window]
        batches = [batch.inputs for batch in window]
        are_given = IS_GIVEN in units[0][0]
        if are_given:
            units = main.run_preserving_state(lambda: [[_on_policy(main, sample) for sample in row] for row in units])
        if are_given or self.trainer.args.world_size > 1:  # A rank's row comes with the count of all ranks' tokens.
            batches = [packer(samples) for samples in units]
        labelled = [_labelled(sample) for samples in units for sample in samples]
        objective = Objective(
            [main, *(placed.call for placed in calls if placed.call is not None and placed.call is not main)],
            partial(whole_steps, self.trainer, step, True),
            batches,
            units,
            packer,
            group="example",
            from_source=True,
            examples=[example for example, _ in labelled],
            expected_masks=merge_masks(labelled),
            temperature=self.trainer.temperature,
            on_rollouts=True,
        )
        return probe_loss(objective, int(options.seed), quick=options.quick)

    def gaps(self) -> Evidence:
        gaps = super().gaps()
        return replace(gaps, coverage=[*gaps.coverage, *self._gaps_of_given_rollouts()])

    def _gaps_of_given_rollouts(self) -> Iterator[Coverage]:
        if not self._samples:
            return
        used = "the given rollouts, with the model's own log-probabilities, and made-up advantages where they have none"
        yield stand_in("the server's rollouts", used)
        if not self.trainer.args.token_budget:
            yield stand_in("the server's max_model_len", f"a token_budget of {self._budget:,}")
        too_long = sum(_length(sample) > self._budget for sample in self._samples)
        if too_long:
            yield not_covered("some rollouts", f"{too_long:,} are longer than token_budget, so the trainer drops them.")


def _length(sample: Sample) -> int:
    return len(sample["input_ids"])


def _labelled(sample: Sample) -> LabelledExample:
    trained = torch.from_numpy(np.append(sample["completion_mask"][1:], 0) != 0)
    return tuple(sample["input_ids"].tolist()), ExpectedLossMask(trained, "labels")


def _on_policy(call: Call, sample: Sample) -> Sample:
    """Return the rollout as if this model had sampled it. The loss gives no gradient to a token that is far off."""
    ids = torch.from_numpy(sample["input_ids"])[None].to(call.tokens.device)
    call.model.eval()
    with torch.no_grad():
        output = call.invoke({"input_ids": ids, "shift_labels": ids.roll(-1, 1), "fused_lm_head": True})
    log_probs = output.log_probs[0].roll(1).float().cpu().numpy()
    scored = sample["sampler_ids"].shape[1]
    return sample | {"old_log_probs": log_probs, "sampler_log_probs": log_probs[:, None][:, :scored]}

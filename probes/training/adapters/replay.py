"""Judging a step from outside, for stacks that hold each example apart until their forward pass packs it.

The adapter describes the step's micro-batches. A sample of their examples goes to every rank, and the adapter's
`Replay` runs the stack's own forward and backward passes on any of them.

A policy's loss gets advantages near 1, since the real ones may all be 0; the model's own log-probabilities as old and
reference ones, so that no token is clipped; and fixed counts of tokens and examples to divide by.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist
from torch import nn

from ...checks.options import Options
from ...codes import finding
from ...diagnosis.merge import with_evidence
from ...evidence import Evidence
from ...measures import Coverage, Measures, stand_in
from ...results import Result
from ...runtime import introspect
from ...runtime.distributed.lockstep import from_every_rank
from ...runtime.distributed.sharding import has_ranks
from ..epoch.kinds import Trait
from ..loops.step import AuditedBatch
from ..outside.judge import judge_outside

MOST_EXAMPLES = 64
#: A made-up reference policy is this far below the model, where every estimate of the KL has a smooth gradient.
REFERENCE_GAP = 0.1
#: One term of a policy's loss may be divided by the tokens and another by the examples. Fixed counts keep their mix.
POLICY_COUNTS = {"batch_num_tokens": 1024, "global_batch_size": 16}
POLICY_STAND_INS = {
    "the step's counts of tokens and examples": "fixed ones, so that the loss's terms keep their proportions",
    "the advantages": "made-up ones near 1, since an advantage of 0 gives no gradient",
    "the old and the reference log-probabilities": "ones made from the model's own, so that no token is clipped",
}
POLICY_GAPS = {
    "rollouts": "Generation is not watched, and nor are the passes for the old and the reference log-probabilities.",
    "a critic or a reward model": "Only the actor's update is judged.",
}
_COUPLED = ("loss-couples-examples", "loss-crosses-boundary")

#: `input_ids`; `row`, the stack's other fields; `micro_batch`, a number; and `advantage`, for a policy's loss.
ReplayedExample = dict[str, Any]
Replay = Callable[[list[ReplayedExample]], None]


@dataclass(frozen=True, eq=False)
class MicroBatch:
    lengths: Sequence[int]
    #: Whether its examples share a row. False too where the settings allow it only one.
    is_packed: bool
    #: Whatever else decides the step's path.
    form: Hashable
    #: Returns `input_ids` and `row` for each example, on the host.
    read: Callable[[], list[ReplayedExample]]
    #: What looks like a mistake, and the first example that has it.
    doubts: Mapping[str, int] = field(default_factory=dict)

    def sample(self, most: int) -> list[ReplayedExample]:
        """Return so many examples in their order, with the doubtful ones, the longest and the shortest among them."""
        by_length = sorted(range(len(self.lengths)), key=self.lengths.__getitem__)
        wanted = dict.fromkeys([*self.doubts.values(), by_length[-1], by_length[0], *range(len(by_length))])
        examples = self.read()
        return [examples[number] for number in sorted(list(wanted)[:most])]


class ReplayedStep:
    """A `LoopStep`.

    Args:
        is_policy: whether the loss is a policy's, which may couple examples on purpose.
        unpacked: `replay` with packing switched off, to compare such a loss with. Without it, that loss is not covered.
    """

    def __init__(
        self,
        model: nn.Module,
        micro_batches: Sequence[MicroBatch],
        replay: Replay,
        *,
        is_policy: bool = False,
        unpacked: Replay | None = None,
    ) -> None:
        self._model = model
        self._micro_batches = micro_batches
        self._replay = replay
        self._is_policy = is_policy
        self._unpacked = unpacked
        thresholds = introspect.thresholds(getattr(introspect.find_core(model), "config", None))
        self.batches = [_audited(batch, thresholds) for batch in micro_batches]

    def judge(self, options: Options) -> Result:
        offers = self._offers()
        examples, coverage = self._shared_examples(offers)
        options = replace(options, causal=options.causal is not False)
        result = judge_outside(self._model, self._replay, examples, options)
        if self._is_policy and any(code in result.codes for code in _COUPLED):
            groups = len(examples) if self._unpacked is None else None
            result = judge_outside(self._model, self._replay, examples, options, unpacked=self._unpacked, groups=groups)
        if self._is_policy:
            coverage += [stand_in(part, used) for part, used in POLICY_STAND_INS.items()]
        if result.verdict == "isolated" and not options.known_unpacked and _has_yet_to_pack(offers):
            message = (
                "Each micro-batch of this step holds one example, so nothing could cross. Later ones may hold more."
            )
            return Result(result.name, "inconclusive", [finding("one-example", message)])
        measures = Measures(batches={"probed": examples[-1]["micro_batch"] + 1})
        return with_evidence(result, [Evidence.from_findings("sample", measures=measures, coverage=coverage)])

    def _offers(self) -> list["_Offer"]:
        own = [
            (audited.traits, len(batch.lengths), batch.is_packed)
            for audited, batch in zip(self.batches, self._micro_batches, strict=True)
        ]
        by_rank = enumerate(from_every_rank(own))
        return [_Offer(rank, number, *batch) for rank, batches in by_rank for number, batch in enumerate(batches)]

    def _shared_examples(self, offers: list["_Offer"]) -> tuple[list[ReplayedExample], list[Coverage]]:
        """Return the same examples on every rank, and what they stand in for."""
        own_rank = dist.get_rank() if has_ranks() else 0
        chosen = _choose(offers)
        most = MOST_EXAMPLES
        if sum(offer.size for offer in chosen) > MOST_EXAMPLES:
            most = max(2, MOST_EXAMPLES // len(chosen))
        sent = [self._micro_batches[offer.number].sample(most) for offer in chosen if offer.rank == own_rank]
        samples = [sample for of_rank in from_every_rank(sent) for sample in of_rank]
        if sum(map(len, samples)) == 1:  # Nothing can be compared with a single example.
            samples *= 2
        examples = [example | {"micro_batch": number} for number, sample in enumerate(samples) for example in sample]
        for number, example in enumerate(examples):
            example["advantage"] = 0.9 + 0.05 * (number % 5)
        return examples, _sample_coverage(offers, chosen, most)


@dataclass(frozen=True)
class _Offer:
    """A micro-batch of some rank."""

    rank: int
    number: int
    traits: frozenset[Trait]
    size: int
    is_packed: bool


def _audited(batch: MicroBatch, thresholds: Mapping[str, int]) -> AuditedBatch:
    rows = [batch.lengths] if batch.is_packed else [[length] for length in batch.lengths]
    return AuditedBatch.of_lengths(rows, batch.form, doubts=batch.doubts, thresholds=thresholds)


def _choose(offers: list[_Offer]) -> list[_Offer]:
    """Return a few micro-batches that have every trait between them, and as many more of the first rank's as fit."""
    chosen = []
    lacking = {trait for offer in offers for trait in offer.traits}
    while lacking:
        best = max(offers, key=lambda offer: len(offer.traits & lacking))
        chosen.append(best)
        lacking -= best.traits
    for offer in offers:
        fits = offer.size + sum(one.size for one in chosen) <= MOST_EXAMPLES
        if offer.rank == 0 and fits and offer not in chosen:
            chosen.append(offer)
    return [offer for offer in offers if offer in chosen]


def _sample_coverage(offers: list[_Offer], chosen: list[_Offer], most: int) -> list[Coverage]:
    coverage = []
    count = sum(min(offer.size, most) for offer in chosen)
    used = f"{count} of them, from a micro-batch of each kind"
    if offers[-1].rank > 0:
        coverage.append(stand_in("the examples of each rank", f"{used}, and the same ones on every replica"))
    elif count < sum(offer.size for offer in offers):
        coverage.append(stand_in("the step's examples", used))
    return coverage


def _has_yet_to_pack(offers: list[_Offer]) -> bool:
    sizes = {offer.size for offer in offers if offer.is_packed}
    return sizes == {1}

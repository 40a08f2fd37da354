"""Probing once for the batches that make a model compute the same thing, as several modes of a survey do."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from ..layout.pytrees import fingerprint
from ..runtime.backward import has_custom_code
from ..runtime.call import Call
from ..runtime.distributed.lockstep import current
from ..runtime.passes import Pass
from ..runtime.runner import Runner
from ..runtime.transcript import Transcript

T = TypeVar("T")


@dataclass
class Computation:
    """What has been found out about one function of the tokens."""

    #: The first batch that computed it.
    name: str
    answers: dict[Hashable, Any] = field(default_factory=dict)


@dataclass
class Recall:
    """One batch's access to the answers of earlier ones. Until `recognise` finds a match, it has none."""

    name: str = ""
    known: dict[str, Computation] | None = None
    _computation: Computation | None = None
    _asked: Counter[Hashable] = field(default_factory=Counter)
    #: The earlier batch from which some answer was taken.
    source: str | None = None

    def transcript_for(self, call: Call) -> Transcript | None:
        """An accelerator's native kernels and other ranks work out of a transcript's sight, and training draws."""
        is_in_sight = call.tokens.device.type == "cpu" and not call.model.training and current() is None
        if self.known is None or not is_in_sight or call.layout.aux_inputs or call.forward is not None:
            return None
        return Transcript(call.model, call.key)

    def recognise(self, runner: Runner, transcript: Transcript | None, first: Pass, cuts: list[Tensor]) -> None:
        self._computation = None
        self._asked = Counter()
        self.source = None
        if self.known is None or transcript is None or first.graph is None or (digest := transcript.digest()) is None:
            return
        if runner.noise.drawn or runner.noise.beyond_reach or has_custom_code(first.graph.outputs):
            return
        call = runner.call
        second = Transcript(runner.call.model, runner.call.key)
        plain = runner.baseline(first.conditions, [second])  # Swap makes no graph, and the model may go another way.
        plain_digest = second.digest()
        if plain_digest is not None:
            seen = {"digests": (digest, plain_digest), "outputs": first.values + plain.values, "ports": runner.ports}
            key = fingerprint({**seen, "cuts": cuts, "owner": call.layout.owner, "tokens": call.tokens})
            self._computation = self.known.setdefault(key, Computation(self.name))

    @property
    def is_recognised(self) -> bool:
        return self._computation is not None

    def answer(self, question: Hashable, work: Callable[[], T]) -> T:
        """What `work` gives, or gave for an earlier batch the same time that it was asked this question."""
        if self._computation is None:
            return work()
        self._asked[question] += 1
        key = (question, self._asked[question])
        answers = self._computation.answers
        if key in answers:
            self.source = self._computation.name
        else:
            answers[key] = work()
        return answers[key]

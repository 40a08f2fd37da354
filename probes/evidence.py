"""What one probe saw. Every probe answers in this shape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from torch import Tensor

from .codes import CODES, Outcome
from .measures import Coverage, Measures
from .results import Finding
from .runtime.passes import Conditions

Fault = Literal["crossed", "future", "padding", "non-finite", "differs"]
_PROBES_IN_WORDS = {
    "gradient": "the input-gradient test",
    "swap": "the token-swapping test",
    "solo": "the comparison with each example alone",
}


@dataclass(frozen=True)
class Violation:
    """A pass that showed a fault, kept so that the diagnosis can make it again."""

    fault: Fault
    #: [rows, tokens] Booleans: the tokens that sent a cotangent, were swapped, or ran alone.
    tokens: Tensor
    #: [rows, tokens]: the gradient or change that arrived where none should.
    size: Tensor
    conditions: Conditions
    #: A change of up to this much is rounding.
    floor: float = 0.0


@dataclass(frozen=True)
class Evidence:
    probe: str
    outcome: Outcome
    findings: Sequence[Finding] = ()
    measures: Measures = field(default_factory=Measures)
    coverage: Sequence[Coverage] = ()
    violations: Sequence[Violation] = ()

    @classmethod
    def from_findings(
        cls,
        probe: str,
        findings: Iterable[Finding] = (),
        *,
        measures: Measures | None = None,
        coverage: Iterable[Coverage] = (),
        violations: Iterable[Violation] = (),
    ) -> "Evidence":
        """Build the evidence of a probe that ran. Its outcome is the gravest that its findings show."""
        findings = list(findings)
        shown = [CODES[finding.code].shows for finding in findings]
        outcome: Outcome = min(shown, key=get_args(Outcome).index, default="clean")
        return cls(probe, outcome, findings, measures or {}, list(coverage), list(violations))


def numbered(examples: Sequence[int]) -> str:
    """Write [0, 1, 4] as "examples 1, 2 and 5"."""
    names = [str(example + 1) for example in examples]
    if len(names) > 6:
        return f"{len(names):,} examples ({', '.join(names[:5])}, ...)"
    return f"example {names[0]}" if len(names) == 1 else f"examples {', '.join(names[:-1])} and {names[-1]}"


def probe_in_words(probe: str) -> str:
    """Return what a message calls a probe."""
    return _PROBES_IN_WORDS.get(probe, f"the {probe} test")

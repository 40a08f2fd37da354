"""What a probe is, and the state that the probes of one call share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from ..codes import finding
from ..errors import CannotProbe, out_of_memory, quote
from ..evidence import Evidence, Fault, Violation, probe_in_words
from ..layout.layout import Layout
from ..measures import Measures
from ..runtime.call import Call
from ..runtime.outputs import BatchRefused
from ..runtime.passes import Pass
from ..runtime.runner import Runner
from .options import Effort, Options


@dataclass
class ProbeState:
    """The probing of one call: what each probe starts from, and the evidence so far."""

    runner: Runner
    options: Options
    effort: Effort
    #: Whether the first sign of a leak ends the work.
    stop_early: bool = False
    #: False once a pass that keeps its graph has run out of memory.
    graph_fits: bool = True
    evidence: list[Evidence] = field(default_factory=list)
    #: The outputs of the call as it was made. None until it has been made.
    packed: Pass | None = None
    #: Whether those hold no NaN or infinity.
    is_finite: bool = False
    #: The same pass with its graph, until the gradient probe has used that.
    with_graph: Pass | None = None
    #: For each pass that looks for leaks of the future, the tokens of every example up to its cut.
    cuts: list[Tensor] = field(default_factory=list)
    #: The probes that ran out of memory on the whole batch.
    out_of_memory: set[str] = field(default_factory=set)

    @property
    def call(self) -> Call:
        return self.runner.call

    @property
    def layout(self) -> Layout:
        return self.runner.call.layout

    @property
    def outputs(self) -> Pass:
        """`packed`, for the probes that run only after the call has been made."""
        assert self.packed is not None
        return self.packed

    @property
    def leaks(self) -> bool:
        return any(evidence.outcome == "leaks" for evidence in self.evidence)

    @property
    def measures(self) -> Measures:
        measures = Measures(passes=dict(self.runner.passes))
        for evidence in self.evidence:
            measures.update(evidence.measures)
        return measures

    def last(self, probe: str) -> Evidence | None:
        """Return the latest evidence of this probe, or None if it has not run."""
        return next((evidence for evidence in reversed(self.evidence) if evidence.probe == probe), None)

    def violations(self, probe: str, *faults: Fault) -> list[Violation]:
        """Return those of the first evidence that has any, so that all were seen under the same conditions."""
        for evidence in self.evidence:
            matching = [violation for violation in evidence.violations if violation.fault in faults]
            if evidence.probe == probe and matching:
                return matching
        return []


@dataclass(frozen=True)
class Probe:
    """One row of the table of probes."""

    name: str
    #: Yields its evidence. The loop adds each to the state at once, and turns an exception into `blind` evidence.
    run: Callable[[ProbeState], Iterator[Evidence]]
    #: Whether it has anything to add, given the evidence so far.
    applies: Callable[[ProbeState], bool]
    #: What a command says while it runs, and about how many forward passes' time it takes.
    stage: str
    share: float
    #: Whether `isolated` needs its evidence to be clean.
    required: bool = False
    #: What the quick check says it has skipped. None if the probe is part of the quick check.
    skipped_by_quick: str | None = None
    #: Whether it is run again on fewer examples, if it runs out of memory.
    retry_on_fewer: bool = False
    #: Finds the modules that made violations of one kind.
    locate: Callable[[Runner, Sequence[Violation]], set[nn.Module]] | None = None


def failure(probe: str, error: Exception) -> Evidence:
    """Return the evidence of a probe that raised."""
    if isinstance(error, BatchRefused):
        reason = finding("model-refused", f"The model refused this batch. {error}")
    elif isinstance(error, CannotProbe):
        reason = finding("cannot-probe", str(error))
    elif out_of_memory(error):
        reason = finding("out-of-memory", "The probes ran out of memory. Use shorter rows, or fewer in the batch.")
    else:
        reason = finding("probe-failed", f"Could not finish {probe_in_words(probe)}. {quote(error)}")
    return Evidence.from_findings(probe, [reason])

"""What is known of a phase's dataset as a whole."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..packing_setup import FoundSource
from ..phase import Phase
from .basis import Basis
from .hints import BoundaryHints, ChatShape
from .source import SourceExamples


@dataclass(frozen=True)
class DatasetFacts:
    """All that the examples of a row or a batch are worked out from, apart from that row or batch."""

    phase: Phase
    hints: BoundaryHints
    chats: ChatShape
    #: False only for a model that is known to look both ways.
    causal: bool
    #: Whether the collator may set a blank example apart. Otherwise it makes no difference whose its tokens are.
    batches_are_marked: bool
    source: SourceExamples | None = None
    #: Whether the caller gave a source, and whether some rows are not made of it.
    source_given: bool = False
    source_failed: bool = False
    #: The framework's own source, where the caller's stands in its place.
    unused_source: FoundSource | None = None
    #: By setting, the lengths past which the model behaves otherwise.
    thresholds: Mapping[str, int] = field(default_factory=dict)

    @property
    def packs(self) -> bool:
        """Whether the settings say that this phase is packed."""
        return self.phase.setup.packs

    def weighed(self, basis: Basis) -> Basis:
        """Return what counts of a batch's basis. Where the source is only a start, later batches need a fallback."""
        if self.source is None or self.source.whole:
            return basis
        return Basis(is_ambiguous=basis.is_ambiguous and self.source.kind != "examples")

"""What is known of a phase's dataset as a whole."""

from dataclasses import dataclass

from ..phase import Phase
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

    @property
    def packs(self) -> bool:
        """Whether the settings say that this phase is packed."""
        return self.phase.setup.packs

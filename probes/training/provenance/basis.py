"""How the boundaries of some examples are known."""

from dataclasses import dataclass
from functools import cache

# Where boundaries may come from, the surest first. Records hold these very words.
SOURCE = "the source examples"
PACKER = "the lengths that the packer wrote into the dataset"
EOS = "the EOS tokens"
ROWS = "the dataset's rows, each taken as one example"
TURNS = "the dataset's rows, each taken as one chat since its first turn has no label"
CLAIMS = "the batch's own positions and mask"


@dataclass(frozen=True)
class Basis:
    """What some boundaries rest on. `a | b` is the basis of both together."""

    origins: frozenset[str] = frozenset()
    #: Whether a row may hold several examples, and nothing tells where they end.
    is_ambiguous: bool = False

    @classmethod
    @cache
    def of(cls, *origins: str, is_ambiguous: bool = False) -> "Basis":
        return cls(frozenset(origins), is_ambiguous)

    def __or__(self, other: "Basis") -> "Basis":
        return Basis(self.origins | other.origins, self.is_ambiguous or other.is_ambiguous)

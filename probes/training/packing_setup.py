"""What a framework's settings say of its packing, and where it keeps its examples. It imports nothing heavy."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

#: The examples that are read from a stream, and the largest dataset that is read whole without need.
STREAMED = 5000
LARGEST_READ = 200_000
#: `examples` are one each, whatever they hold. A text may be several, with a mark between. Tokens may be anything.
DatasetKind = Literal["examples", "texts", "tokens"]


@dataclass(frozen=True)
class SettingAdvice:
    """A change of settings, and the mode that the model then gets. With no mode, each row holds one example."""

    how: str
    mode: str | None = None
    #: For a loop with no Trainer: makes the change for a block, in which the step is judged again.
    applied: Callable[[], AbstractContextManager[Any]] | None = None


@dataclass(frozen=True)
class Setup:
    """What the settings say of one phase."""

    #: Whether the framework joins examples before the collator sees them, or by its sampler.
    packs: bool
    #: The settings that go into the record. Others may hold credentials.
    settings: dict[str, Any] = field(default_factory=dict)
    #: The length at which examples are cut or split after they are tokenized.
    limit: int | None = None
    #: The share of an epoch's batches that its sampler leaves out by design.
    unsampled_share: float = 0.0
    #: The backend that was asked for, and what the framework takes if that is not installed.
    backend: str | None = None
    fallback: str | None = None
    #: What to try on a fault, the mildest first.
    remedies: list[SettingAdvice] = field(default_factory=list)
    #: What was used in place of each part that a real run may have.
    stand_ins: dict[str, str] = field(default_factory=dict)
    #: Sentences to add to a fix, by the finding's code; and those to use instead for any model but the trained one.
    hints: dict[str, str] = field(default_factory=dict)
    hints_for_other_models: dict[str, str] = field(default_factory=dict)
    #: By the finding's code, a change of the user's settings that is advised before any change to the batch.
    cures: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class FoundSource:
    """The tokenized examples that a framework holds. With no `rows`, they are whatever the collator is given."""

    kind: DatasetKind
    rows: Iterable[Mapping[str, Any]] | None = None
    #: Whether the dataset was packed from all of these rows and no others.
    whole: bool = False
    #: A dataset to draw from in place of the trainer's. `rows` may fill up as it is read.
    watched: Any = None

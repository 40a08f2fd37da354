"""What an adapter answers with, and the ways of looking that adapters share."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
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


@dataclass(frozen=True)
class Setup:
    #: Whether the framework joins examples before the model sees them.
    packs: bool
    #: The settings that go into the record. Others may hold credentials.
    settings: dict[str, Any] = field(default_factory=dict)
    #: The length at which examples are cut or split after they are tokenized.
    limit: int | None = None
    #: The backend that was asked for, and what the framework takes if that is not installed.
    backend: str | None = None
    fallback: str | None = None
    #: What to try on a fault, the mildest first.
    remedies: list[SettingAdvice] = field(default_factory=list)
    #: What was used in place of each part that a real run may have.
    stand_ins: dict[str, str] = field(default_factory=dict)
    #: Sentences to add to a fix, by the finding's code.
    hints: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Found:
    """Tokenized examples. With no `rows`, they are whatever the collator is given."""

    kind: DatasetKind
    rows: Iterable[Mapping[str, Any]] | None = None
    #: Whether the dataset was packed from all of these rows and no others.
    whole: bool = False
    #: A dataset to draw from in place of the trainer's. `rows` may fill up as it is read.
    watched: Any = None


def named(owner: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def on_the_stack() -> Iterator[Mapping[str, Any]]:
    """The variables of each function that we were called through, the nearest first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_locals
        frame = frame.f_back


def lineage(stream: Any) -> Iterator[Any]:
    """A `datasets` stream is a chain of lazy steps. These are its steps, the last first."""
    step = getattr(stream, "_ex_iterable", None)
    while step is not None:
        yield step
        step = getattr(step, "ex_iterable", None)

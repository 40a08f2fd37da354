"""What is particular to each framework, one a file. Importing them imports nothing heavy."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from ..packing_setup import FoundSource, Setup
from . import axolotl, llamafactory, sentence_transformers, swift, trl


class Adapter(Protocol):
    """The names that each adapter's module has."""

    NAME: str
    #: The package that its trainers are defined in, and the name that pip knows it by.
    PACKAGE: str
    DISTRIBUTION: str

    def dry_run_hooks(self, output: Path, *, tiny: bool) -> dict[str, Callable[..., Any]]:
        """Return wrappers for its functions, by "module:name", that let it start here and write only to `output`."""

    def setup(self, trainer: Any, *, training: bool) -> Setup:
        """Return what the settings say of this phase."""

    def find_source(self, trainer: Any, dataset: Any, *, training: bool) -> FoundSource | None:
        """Return the examples that this phase's dataset was made of, if they can be had."""


class Framework(Adapter, Protocol):
    """An adapter whose framework has a config file and a command."""

    def recognises(self, config: Mapping[str, Any]) -> bool:
        """Return whether this YAML file is the framework's."""

    def command(self, config: str) -> list[str]:
        """Return the command that runs the framework on such a file."""


#: The frameworks that are run from a config file; and all that are built on `Trainer`.
FRAMEWORKS: tuple[Framework, ...] = (llamafactory, swift, axolotl, trl)
ADAPTERS: tuple[Adapter, ...] = (sentence_transformers, *FRAMEWORKS)


def adapter_for(trainer: Any) -> Adapter:
    """Return the adapter of the trainer's framework. TRL's also serves a plain Trainer."""
    packages = {cls.__module__.partition(".")[0] for cls in type(trainer).__mro__}
    return next((adapter for adapter in ADAPTERS if adapter.PACKAGE in packages), trl)

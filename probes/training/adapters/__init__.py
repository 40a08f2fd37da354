"""What is particular to each framework, one a file. Importing them imports nothing heavy."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from . import axolotl, llamafactory, swift, trl
from .answers import Found, Setup


class Adapter(Protocol):
    """The names that each adapter's module has."""

    NAME: str
    #: The package that its trainers are defined in, and the name that pip knows it by.
    PACKAGE: str
    DISTRIBUTION: str

    def recognises(self, config: Mapping[str, Any]) -> bool:
        """Whether this YAML file is the framework's."""

    def command(self, config: str) -> list[str]:
        """How the framework is run on such a file."""

    def dry_run_hooks(self, output: Path, *, tiny: bool) -> dict[str, Callable[..., Any]]:
        """Wrappers for its functions, by "module:name", that let it start here and write only to `output`."""

    def setup(self, trainer: Any, *, training: bool) -> Setup:
        """What the settings say of this phase."""

    def find_source(self, trainer: Any, dataset: Any, *, training: bool) -> Found | None:
        """The true examples behind this phase's dataset."""


ADAPTERS: tuple[Adapter, ...] = (llamafactory, swift, axolotl, trl)


def adapter_for(trainer: Any) -> Adapter:
    """TRL's adapter also serves a plain Trainer."""
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    return next((adapter for adapter in ADAPTERS if adapter.PACKAGE in packages), trl)

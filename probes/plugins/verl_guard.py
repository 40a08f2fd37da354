"""The guard for verl: `VERL_USE_EXTERNAL_MODULES=probes.plugins.verl_guard`."""

from typing import Any

from ..training.adapters import verl
from ..training.loops.guard import GuardSettings
from ..training.loops.session import SESSION


def configure(**settings: Any) -> None:
    """Set the options of `probes.PackingGuard`, such as `warn=True`. Call it in a module that verl loads instead."""
    GuardSettings(**settings)  # Bad input is refused now, and not at the first step.
    SESSION.plug_in(verl, **settings)


configure()

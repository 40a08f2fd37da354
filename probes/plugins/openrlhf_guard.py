"""The guard for OpenRLHF. In each process that trains: `import probes.plugins.openrlhf_guard`."""

from typing import Any

from ..training.adapters import openrlhf
from ..training.loops.guard import GuardSettings
from ..training.loops.session import SESSION


def configure(**settings: Any) -> None:
    """Set the options of `probes.PackingGuard`, such as `warn=True`, before training begins."""
    GuardSettings(**settings)  # Bad input is refused now, and not at the first step.
    SESSION.plug_in(openrlhf, **settings)


configure()

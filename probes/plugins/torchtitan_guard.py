"""The guard for torchtitan. In the module that makes your config: `import probes.plugins.torchtitan_guard`."""

from typing import Any

from ..training.adapters import torchtitan
from ..training.loops.guard import GuardSettings
from ..training.loops.session import SESSION


def configure(**settings: Any) -> None:
    """Set the options of `probes.PackingGuard`, such as `warn=True`, before training begins."""
    GuardSettings(**settings)  # Bad input is refused now, and not at the first step.
    SESSION.plug_in(torchtitan, **settings)


configure()

"""The guard for Lightning: `Trainer(callbacks=[PackingGuardCallback(source=examples)])`."""

from ..training.adapters.lightning_callback import PackingGuardCallback

__all__ = ["PackingGuardCallback"]

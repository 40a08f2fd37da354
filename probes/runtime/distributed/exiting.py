"""Keeping a rank from aborting when it exits just after a collective.

A gloo thread frees a collective's tensors after `wait` has returned, and needs the GIL to do so. If it is still waiting
for the GIL when Python shuts down, the process aborts with "terminate called without an active exception".
`destroy_process_group` joins those threads only if nothing else refers to the group, and a device mesh does. Torch has
no call that waits for them, so the main thread gives up the GIL for a moment before it exits.
"""

import atexit
import time
from functools import cache

_SECONDS = 0.25


@cache
def wait_for_gloo_at_exit() -> None:
    """Make this process pause as it exits. Call it before any exchange with other ranks, as that may be the last."""
    atexit.register(time.sleep, _SECONDS)

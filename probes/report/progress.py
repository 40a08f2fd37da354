"""A sign of life on standard error: the stage and the time left, as a bar on a terminal and as plain lines in a log."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ..progress import SoFar
from .text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

#: A log gets a line after this many seconds of silence, or after a tenth of the time so far if that is longer.
_SILENCE = 10.0
_TICK = 0.5
#: Stages that are nested deeper are not named.
_DEPTH = 3


class Display:
    """A `Listener`, used as a context manager. It speaks from a thread of its own, so also during one long pass.

    The bar appears with the first estimate. Until then, downloads and the user's script draw bars of their own.
    """

    def __init__(self, *, prefix: str = "", started: float | None = None) -> None:
        #: What to report if the work is interrupted.
        self.so_far: SoFar = lambda: None
        self._prefix = prefix
        self._started = time.monotonic() if started is None else started
        self._stages: list[str] = []
        #: When the work is expected to end.
        self._end: float | None = None
        self._last_line = time.monotonic()
        self._bar: Progress | None = None
        self._lock = threading.RLock()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> "Display":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over.set()
        self._thread.join()
        self.stop_bar()

    def stop_bar(self) -> None:
        with self._lock:
            self._end = None
            if self._bar is not None:
                self._bar.stop()
            self._bar = None

    def keep(self, so_far: SoFar) -> None:
        self.so_far = so_far

    def show(self, stages: Sequence[str], seconds_left: float | None) -> None:
        with self._lock:
            is_first_estimate = self._end is None and seconds_left is not None
            is_new_stage = stages[:1] != self._stages[:1]
            self._stages = list(stages[:_DEPTH])
            if seconds_left is not None:
                self._end = time.monotonic() + seconds_left
            if is_first_estimate and _is_terminal():
                self._start_bar()
            if self._bar is None and stages and (is_new_stage or is_first_estimate):
                self.say(self._status())

    def say(self, message: str) -> None:
        """Print a line behind the seconds since the start, above the bar if there is one."""
        with self._lock, suppress(OSError):  # The terminal may have been closed.
            self._last_line = time.monotonic()
            line = f"{self._prefix}[{self._last_line - self._started:4.0f} s] {printable(message)}"
            if self._bar is None:
                print(line, file=sys.stderr, flush=True)
            else:
                self._bar.console.print(line, markup=False, emoji=False, soft_wrap=True)

    def _status(self) -> str:
        stage = ": ".join(self._stages)
        return stage if self._end is None else f"{stage} ({time_left(self._end - time.monotonic())})"

    def _start_bar(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        words = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
        self._bar = Progress(
            BarColumn(bar_width=16),
            TextColumn("{task.fields[left]}"),
            words,
            console=Console(stderr=True, highlight=False, force_jupyter=False),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            expand=True,
        )
        self._bar.add_task("", left="")
        self._bar.start()
        self._draw()

    def _draw(self) -> None:
        assert self._bar is not None and self._end is not None
        now = time.monotonic()
        self._bar.update(
            self._bar.task_ids[0],
            description=printable(": ".join(self._stages)),
            left=time_left(self._end - now),
            completed=now - self._started,
            total=max(self._end, now + _TICK) - self._started,
            refresh=True,
        )

    def _tick(self) -> None:
        while not self._is_over.wait(_TICK):
            with self._lock, suppress(OSError):
                now = time.monotonic()
                if self._bar is not None:
                    self._draw()
                elif self._stages and now - self._last_line > max(_SILENCE, (now - self._started) / 10):
                    self.say(self._status())


def time_left(seconds: float) -> str:
    """Put an estimate in words, no more exactly than it deserves."""
    if seconds < -_SILENCE / 2:
        return "taking longer than expected"
    if seconds < 5:
        return "under 5 s left"
    if seconds < 90:
        return f"about {5 * round(seconds / 5)} s left"
    return f"about {round(seconds / 60)} min left"


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

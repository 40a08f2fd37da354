"""Waiting for a guarded run as its parent, and learning where its guard saved the record."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

#: Names the file into which a guard writes the path of its record's folder.
_VARIABLE = "PROBES_RECORD_NOTE"


def run_to_its_end(argv: Sequence[str], environment: dict[str, str]) -> tuple[int, Path | None]:
    """Return the run's exit status, and the folder of its last record. A scheduler's signals are passed on to it."""
    with tempfile.TemporaryDirectory(prefix="probes-guard-") as scratch, ExitStack() as stack:
        note = Path(scratch, "folder")
        run = subprocess.Popen(argv, env=environment | {_VARIABLE: str(note)})

        def pass_on(number: int, _: object) -> None:
            is_from_keyboard = number == signal.SIGINT and sys.stderr.isatty()  # The run has had that one too.
            if not is_from_keyboard:
                run.send_signal(number)

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        code = run.wait()
        status = code if code >= 0 else 128 - code  # As a shell reports a signal.
        return status, Path(os.fsdecode(note.read_bytes())) if note.exists() else None


def note_record(folder: Path) -> None:
    """Tell the command that waits for this run, if one does, where the record is."""
    note = os.environ.get(_VARIABLE)
    if note:
        with suppress(OSError):  # The command is gone, or is on another machine.
            Path(note).write_bytes(os.fsencode(folder.absolute()))

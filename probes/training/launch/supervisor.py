"""The process that starts a dry run, waits for its answer, and clears up after it.

It has a session of its own, so no Ctrl-C or closed terminal reaches it. It ends the run once the command's end of a
pipe is closed, which the system does however the command dies.

If it is killed with -9 itself, the run's new files stay.
"""

import fcntl
import json
import os
import select
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil

from ...errors import quote
from . import seccomp
from .commands import environment_for
from .config import LaunchConfig
from .overlay import FileOverlay
from .publishing import offline_settings
from .syscalls import SyscallListener, hold_calls

_MESSAGES = ("outcomes", "failures", "refusals")
_FOLDERS = ("output", "temp", "made", "replaced", "copies", "caches", "processes", "news", *_MESSAGES)
#: A process that was started in the background has this many seconds to make itself known.
_GRACE = 1.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_NOT_ENFORCED = (
    "probes: this system does not let the kernel guard your files. They are safe from Python, PyTorch, Arrow, "
    "Polars, tokenizers, SQLite and h5py; other native code can change them."
)


class Lifeline:
    """The pipe from the command. A request to end this process counts as its closing."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._pipe = select.poll()
        self._pipe.register(descriptor, select.POLLIN)
        self._is_signalled = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self._is_signalled = True

    def holds(self) -> bool:
        """Wait for a moment, and return whether the run is still wanted."""
        return not self._pipe.poll(100) and not self._is_signalled


def main() -> None:
    """Take the lifeline, the config and the command line from the arguments, and print the run's news and its end."""
    descriptor, encoded, *argv = sys.argv[1:]
    lifeline = Lifeline(int(descriptor))
    if not _lock_working_folder(lifeline):
        return
    with tempfile.TemporaryDirectory(prefix="probes-", ignore_cleanup_errors=True) as scratch:
        config = replace(LaunchConfig(**json.loads(encoded)), scratch=os.path.realpath(scratch))
        for folder in _FOLDERS:
            config.path(folder).mkdir()
        config.path("supervisor").write_text(str(os.getpid()))
        ending = _run(argv, config, lifeline)
        ending |= {kind: config.messages(kind) for kind in _MESSAGES}
    _tell_command(json.dumps({"ending": ending}))


def _tell_command(line: str) -> None:
    with suppress(BrokenPipeError):
        print(line, flush=True)


def _say(message: str) -> None:
    with suppress(BrokenPipeError):
        print(message, file=sys.stderr, flush=True)


def _lock_working_folder(lifeline: Lifeline) -> bool:
    """Lock the working folder until this process ends. A second run would use files that the first then removes."""
    has_waited = False
    with suppress(OSError):  # Some file systems have no locks.
        folder = os.open(os.curdir, os.O_RDONLY)
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if not has_waited:
                _say("probes: waiting for another check in this folder to end")
            has_waited = True
            if not lifeline.holds():
                return False
    return True


def _run(argv: list[str], config: LaunchConfig, lifeline: Lifeline) -> dict[str, Any]:
    """Run `argv` until it ends or answers, clear up, and return its exit status and the files that it deleted."""
    files = FileOverlay(config)
    try:
        process, descriptor = _start(argv, config)
    except OSError as error:
        config.answer(error=f"Cannot start {argv[0]}. {quote(error)}")
        return {}
    started = {process}
    listener = None if descriptor is None else SyscallListener(descriptor, process.pid, files)
    try:
        if listener is not None and listener.enforces:
            config.path("enforced").touch()  # The run's first call waits, so it cannot look before this.
        else:
            _say(_NOT_ENFORCED)
        if listener is not None:
            listener.start()
        _wait(process, started, config, lifeline)
    finally:
        _kill(started)
        if listener is not None:
            listener.busy.acquire()
        files.remove_new_files()
    return {"status": int(process.wait()), "deleted": list(files.deleted())}


def _start(argv: list[str], config: LaunchConfig) -> tuple[psutil.Popen, int | None]:
    """Start `argv`. Return the process, and the descriptor that receives its system calls if there is one."""
    environment = environment_for(config) | offline_settings(config)
    environment |= {"TMPDIR": str(config.path("temp")), "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
    ours, theirs = socket.socketpair()

    def before_exec() -> None:
        if sys.platform == "linux":
            seccomp.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        descriptor = hold_calls()
        socket.send_fds(theirs, [b"."], [] if descriptor is None else [descriptor])

    if sys.platform == "linux":
        seccomp.prctl(_PR_SET_CHILD_SUBREAPER, 1)  # A process whose parent has ended becomes our child.
    with ours, theirs:
        # Closing descriptors may open /proc, and nobody would answer that call yet. None of ours is inherited anyway.
        process = psutil.Popen(argv, env=environment, stdout=sys.stderr, close_fds=False, preexec_fn=before_exec)
        descriptors = socket.recv_fds(ours, 1, 1)[1]
    return process, next(iter(descriptors), None)


def _wait(process: psutil.Popen, started: set[psutil.Process], config: LaunchConfig, lifeline: Lifeline) -> None:
    """Wait until there is an outcome, or every process has ended. `started` gains those that the run starts."""
    known_pids = set[str]()
    last_alive = time.monotonic()
    while True:
        is_over = not lifeline.holds() or any(config.path("outcomes").iterdir())
        for news in config.messages("news", remove=True):
            _tell_command(news)
        for pid in set(config.messages("processes")) - known_pids:
            known_pids.add(pid)
            with suppress(psutil.Error):
                started.add(psutil.Process(int(pid)))
        status = process.poll()
        goes_on_in_background = status == 0 and any(map(_is_alive, started))
        if status is None or goes_on_in_background:
            last_alive = time.monotonic()
        elif sys.platform == "linux" and not any(map(_is_alive, psutil.Process().children())):
            return
        if is_over or time.monotonic() - last_alive > _GRACE:
            return


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _kill(started: set[psutil.Process]) -> None:
    """Kill every process of the run. All are halted first: one that saw its child die would go on to what is next."""
    halted = set[psutil.Process]()
    family = started | set(psutil.Process().children(recursive=True))
    while family - halted:
        for process in family - halted:
            halted.add(process)
            with suppress(psutil.Error):
                process.suspend()
                family.update(process.children(recursive=True))
        family.update(psutil.Process().children(recursive=True))
    for process in halted:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 10
    while any(map(_is_alive, halted)) and time.monotonic() < deadline:
        time.sleep(0.02)

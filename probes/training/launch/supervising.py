"""Starting the user's command, waiting for its answer, and clearing up after it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

import psutil

from ...errors import InputError
from ...results import Report
from .commands import environment_for
from .files import remove_new_files
from .orders import Orders
from .publishing import offline_settings

_FOLDERS = ("output", "temp", "made", "copies", "processes", "refusals", "failures", "outcomes")
#: A process that was started in the background has this many seconds to make itself known.
_GRACE = 1.0


def rehearse(argv: Sequence[str], name: str, orders: Orders) -> Report:
    """Run `argv` until a Trainer in any of its processes is about to take its first step, and check that."""
    with _ended_gently(), tempfile.TemporaryDirectory(prefix="probes-", ignore_cleanup_errors=True) as scratch:
        orders = replace(orders, scratch=os.path.realpath(scratch))
        for folder in _FOLDERS:
            orders.path(folder).mkdir()
        orders.path("command").write_text(str(os.getpid()))
        environment = environment_for(orders) | offline_settings(orders)
        environment |= {"TMPDIR": str(orders.path("temp")), "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1"}
        process = psutil.Popen(argv, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        relay = threading.Thread(target=_relay, args=(process.stdout,), daemon=True)
        seen = {process}
        try:
            relay.start()
            _wait(process, seen, orders)
        finally:
            _kill(seen)
            process.wait()
            relay.join(_GRACE)
            remove_new_files(orders)
        return _answer(name, process.returncode, orders)


@contextmanager
def _ended_gently() -> Iterator[None]:
    """Treat a request to end as Ctrl-C, so that the run ends too and is cleared up after."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


def _relay(output: IO[bytes]) -> None:
    """Standard output is for the verdict alone."""
    with output:
        while chunk := os.read(output.fileno(), 1 << 16):
            print(chunk.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def _wait(process: Any, seen: set[Any], orders: Orders) -> None:
    """Until there is an outcome, or every process has ended. `seen` gains those that the run starts."""
    known, last_alive = set[str](), time.monotonic()
    while True:
        answered = any(orders.path("outcomes").iterdir())
        for pid in set(orders.notes("processes")) - known:
            known.add(pid)
            with suppress(psutil.Error):
                seen.add(psutil.Process(int(pid)))
        if answered or time.monotonic() - last_alive > _GRACE:
            return
        if process.poll() is None or (not process.returncode and any(map(_is_alive, seen))):
            last_alive = time.monotonic()
        time.sleep(0.1)


def _is_alive(process: Any) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _kill(seen: set[Any]) -> None:
    """All are halted first. One that saw its child die would go on to whatever comes next."""
    everyone = set(seen)
    for process in seen:
        with suppress(psutil.Error):
            process.suspend()
            everyone.update(process.children(recursive=True))
    for process in everyone:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 10
    while any(map(_is_alive, everyone)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _answer(name: str, status: int | None, orders: Orders) -> Report:
    for outcome in map(json.loads, orders.notes("outcomes")):
        if "record" in outcome:
            return Report.from_dict(outcome["record"])
        raise (RuntimeError if outcome.get("crashed") else InputError)(outcome["error"])
    refused = orders.notes("refusals")[-1:]
    if not status:
        advice = refused[0] if refused else "For a loop of your own, use probes.capture."
        raise InputError(f"{name} ended without calling Trainer.train(). {advice}")
    killed = "It was killed, perhaps for want of memory. Try --tiny." if status < 0 else None
    reason = next(iter(orders.notes("failures") or refused), killed or f"Its exit status was {status}.")
    raise InputError(f"{name} stopped before its first step. {reason}")

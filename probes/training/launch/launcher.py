"""The command's side of a dry run: starting the supervisor, and reading its answer."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import IO, Any

from ...errors import InputError
from ...progress import show_stages
from ...results import Report
from .config import LaunchConfig


def dry_run(argv: Sequence[str], name: str, config: LaunchConfig, keep: Callable[[Report], None]) -> Report:
    """Run `argv` until any of its processes is about to make its first update, and check that.

    `keep` gets the report as it stands, each time that something is found.
    """
    theirs, ours = os.pipe()
    start = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {__package__}.supervisor import main; main()"
    with open(theirs, "rb"), open(ours, "wb") as lifeline, _interrupted_later(lifeline.close):
        supervisor: Any = subprocess.Popen(
            [sys.executable, "-c", start, str(theirs), json.dumps(asdict(config)), *argv],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[theirs],
            start_new_session=True,
        )
        relay = threading.Thread(target=_relay, args=(supervisor.stderr,), daemon=True)
        relay.start()
        with supervisor.stdout:
            ending = _follow(supervisor.stdout, keep)
        supervisor.wait()
        if not ending:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(supervisor.pid, signal.SIGKILL)
        relay.join(1)
    if not ending:
        raise RuntimeError(f"The process that watches {name} ended with status {supervisor.returncode}, and no answer.")
    return _answer(name, ending)


def _follow(lines: IO[bytes], keep: Callable[[Report], None]) -> dict[str, Any] | None:
    """Pass on the news that the supervisor prints, and return how the run ended."""
    for line in lines:
        if not line.endswith(b"\n"):  # It was killed as it wrote.
            break
        news = json.loads(line)
        if "ending" in news:
            return news["ending"]
        if "so_far" in news:
            keep(Report.from_dict(news["so_far"]))
        else:
            show_stages(news["stages"], news["seconds_left"])
    return None


@contextmanager
def _interrupted_later(stop: Callable[[], None]) -> Iterator[None]:
    """Have each request to end call `stop`, and raise KeyboardInterrupt only when the block is over."""
    received = []

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            stop()

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            is_ignored = signal.getsignal(number) == signal.SIG_IGN  # As under nohup.
            if threading.current_thread() is threading.main_thread() and not is_ignored:
                stack.callback(signal.signal, number, signal.signal(number, on_signal))
        yield
    if received:
        raise KeyboardInterrupt


def _relay(output: IO[bytes]) -> None:
    """Copy the run's output to standard error. Standard output is for the verdict alone."""
    with output:
        for chunk in iter(lambda: os.read(output.fileno(), 1 << 16), b""):
            with suppress(OSError):  # The terminal has been closed.
                print(chunk.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def _answer(name: str, ending: dict[str, Any]) -> Report:
    """Return the report in what the supervisor printed, or raise with why there is none."""
    if ending["outcomes"]:
        outcome = json.loads(ending["outcomes"][0])
        if "record" in outcome:
            return Report.from_dict(outcome["record"])
        if outcome.get("crashed"):
            raise RuntimeError(outcome["error"])
        raise InputError(outcome["error"])
    status = ending["status"]
    refusals = ending["refusals"]
    if not status:
        advice = refusals[-1] if refusals else "Give it the command that trains."
        raise InputError(f"{name} ended without calling Trainer.train() or an optimizer's step(). {advice}")
    if ending["failures"]:
        reason = ending["failures"][0]
    elif refusals:
        reason = refusals[-1]
    elif status < 0:
        reason = "It was killed, perhaps because it ran out of memory. Try --tiny."
    else:
        reason = f"Its exit status was {status}."
    missed = [path for path in ending["deleted"] if os.path.basename(path) in reason]
    if missed:  # Native code still lists a file that is only hidden.
        reason += f" The run had deleted {missed[-1]}, which probes only hides. Delete it yourself, and check again."
    raise InputError(f"{name} stopped before its first step. {reason}")

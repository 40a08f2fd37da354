"""Running a command that writes a report: its progress, its files, and what it had found if it is interrupted."""

import argparse
import os
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from ..progress import current_listener, listening, show_stages
from ..report.files import check_writable, write_report
from ..report.progress import Display
from ..results import Record
from .credentials import without_credentials
from .parser import CommandParser
from .replying import INTERRUPTED, Reply, answer

_STARTED = time.monotonic()
#: The keys of a record that only the figures need.
_FIGURE_DATA = ("evidence", "head_maps")
_Work = Callable[[argparse.Namespace], tuple[Record, int]]


def run(
    parser: CommandParser,
    work: _Work,
    argv: Sequence[str] | None,
    read: Callable[[CommandParser, list[str]], argparse.Namespace] = CommandParser.read,
) -> int:
    """Read the arguments, do the work, then write and show its record."""
    words = sys.argv[1:] if argv is None else list(argv)

    def work_and_report(args: argparse.Namespace) -> Reply:
        return _work_and_report(work, args, f"{parser.prog} {shlex.join(without_credentials(words))}")

    return answer(parser, work_and_report, words, read)


def _work_and_report(work: _Work, args: argparse.Namespace, command: str) -> Reply:
    args.out = args.out.absolute()  # A user's script may change directory.
    check_writable(args.out)
    with Display(started=_STARTED) as display, listening(display):
        try:
            record, status = work(args)
        except KeyboardInterrupt:
            so_far = display.so_far()
            if so_far is None:
                raise
            record = so_far
            status = INTERRUPTED
        if int(os.environ.get("RANK", 0)) != 0:
            return Reply(status, "The first rank writes the report.")
        display.stop_bar()
        begin("interrupted; writing what was found" if status == INTERRUPTED else "writing the report")
        record["environment"]["command"] = command
        write_report(record, args.out)
    return record_reply(record, status, args.out)


def record_reply(record: Record, status: int, folder: Path) -> Reply:
    """Return the reply for a record that is saved in `folder`."""
    from ..report.summary import summarize
    from ..report.terminal import show

    summary = summarize(record)
    headline = f"{summary.finding} {summary.conclusion}".strip()
    details = {key: value for key, value in record.items() if key not in _FIGURE_DATA}
    return Reply(status, headline, {"report": str(folder / "report.json"), **details}, lambda: show(record, folder))


def progress(message: str) -> None:
    """Print a line on standard error, behind the seconds since the start."""
    display = current_listener()
    (display if isinstance(display, Display) else Display(started=_STARTED)).say(message)


def begin(stage: str) -> None:
    """Show a stage that has no agenda, such as loading."""
    show_stages([stage], None)


def quiet_libraries() -> None:
    """Silence warnings and transformers' log. Those about packing mislead either way, and bury the answer."""
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()

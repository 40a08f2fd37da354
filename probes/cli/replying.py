"""Running a command to its one reply, in words or as JSON, however the work ends."""

import argparse
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError, out_of_memory, quote
from ..report.files import to_json
from ..report.text import printable
from .commands import AS_MODULE
from .parser import CommandParser, UsageError

#: The exit status after Ctrl-C.
INTERRUPTED = 130


@dataclass(frozen=True)
class Reply:
    """How a command ended."""

    status: int
    headline: str
    #: What --json prints beside those two.
    details: dict[str, Any] = field(default_factory=dict)
    #: Prints the reply for a person.
    show: Callable[[], None] = lambda: None

    def as_json(self) -> str:
        top = {"status": self.status, "headline": self.headline}
        return to_json(top | self.details | top)  # They come first, and no detail replaces them.


def answer(
    parser: CommandParser,
    work: Callable[[argparse.Namespace], Reply],
    argv: Sequence[str] | None,
    read: Callable[[CommandParser, list[str]], argparse.Namespace] = CommandParser.read,
) -> int:
    """Read the arguments, do the work, print its reply, and return the exit status.

    Bad usage raises `SystemExit`, as argparse does.
    """
    argv = sys.argv[1:] if argv is None else list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    wants_json = _seems_to_want_json(argv)
    args = None
    try:
        with _interrupted_by_kill():
            if is_nothing(argv):
                parser.error(f"Nothing was given to work on. Try: {parser.example}")
            args = read(parser, argv)
            wants_json = args.json
            with _only_standard_error(also_of_children=wants_json):
                reply = work(args)
            if wants_json:
                text = reply.as_json()
            else:
                reply.show()
    except UsageError as error:
        _show_usage(parser, argv, error)
        if wants_json:
            print(Reply(2, str(error)).as_json())
        raise SystemExit(2) from None
    except BaseException as error:
        if isinstance(error, SystemExit) and args is None:  # The help has been printed.
            raise
        reply = _failure(error, parser.prefix)
        print(f"error: {printable(reply.headline)}", file=sys.stderr)
        text = reply.as_json()
    is_first_rank = os.environ.get("RANK", "0") in ("", "0")
    if wants_json and is_first_rank:
        print(text, flush=True)
    return reply.status


def is_nothing(argv: Sequence[str]) -> bool:
    return set(argv) <= {"--json"}


def _seems_to_want_json(argv: list[str]) -> bool:
    """Return whether --json is ours, in words that may not parse. After a script or a module, it is the user's."""
    for word in argv:
        if word == "--json":
            return True
        if word == "-m" or (word.endswith(".py") and os.path.isfile(word)):
            break
    return False


def _show_usage(parser: CommandParser, argv: list[str], error: UsageError) -> None:
    if is_nothing(argv):
        purpose = (parser.description or "").partition("\n")[0]
        lines = [purpose, "", "For example:", f"  {parser.example}", "", "--help lists the flags."]
    else:
        lines = [f"{parser.format_usage().strip()}  (--help lists the flags)", f"{parser.prog}: error: {error}"]
    print("\n".join(map(printable, lines)), file=sys.stderr)


def _failure(error: BaseException, prefix: str) -> Reply:
    """Turn an exception into a reply. A crash must not exit with 1, which would read as a leak."""
    if isinstance(error, KeyboardInterrupt):
        return Reply(INTERRUPTED, "The command was interrupted, and gave no result.")
    if isinstance(error, InputError):
        return Reply(2, str(error).replace(AS_MODULE, prefix))
    is_debugging = os.environ.get("PROBES_DEBUG")
    if is_debugging:
        traceback.print_exception(error)
    if out_of_memory(error):
        return Reply(2, "Ran out of memory. Lower --length or --examples, or use --tiny.")
    hint = "" if is_debugging else " (set PROBES_DEBUG=1 for a traceback)"
    return Reply(3, f"The check crashed, so there is no answer. {quote(error)}{hint}")


@contextmanager
def _only_standard_error(*, also_of_children: bool) -> Iterator[None]:
    """Send what is printed to standard error: by Python code, and if asked by native code and child processes."""
    with ExitStack() as stack:
        if also_of_children:
            with suppress(OSError):  # One of the two is closed.
                sys.stdout.flush()
                original = os.dup(1)
                stack.callback(os.close, original)
                stack.callback(os.dup2, original, 1)
                stack.callback(sys.stdout.flush)
                os.dup2(2, 1)
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


@contextmanager
def _interrupted_by_kill() -> Iterator[None]:
    """Take a plain `kill`, which is how a scheduler or CI ends a job, as Ctrl-C."""
    own = os.getpid()

    def interrupt(number: int, _: object) -> None:
        if os.getpid() == own:
            raise KeyboardInterrupt
        os._exit(128 + number)  # A forked worker.

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
        yield

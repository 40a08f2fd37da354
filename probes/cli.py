"""What the commands share: their common flags, their output, and their exit status."""

import argparse
import glob
import io
import os
import re
import shlex
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import InputError, out_of_memory, quote
from .progress import current_listener, listening, show_stages
from .report.progress import Display
from .report.text import printable
from .results import Record

if TYPE_CHECKING:
    from .dataset.source import Source

#: For each flag `--NAME-column`, what that column holds.
_COLUMNS = {
    "text": "text",
    "prompt": "prompt",
    "completion": "completion",
    "messages": "messages",
    "ids": "token ids",
    "chosen": "preferred answer",
    "rejected": "other answer",
}
#: The exit status after Ctrl-C.
INTERRUPTED = 130
_STARTED = time.monotonic()
_BACKENDS = ("sdpa", "eager", "flash_attention_2", "flex_attention")


def backend_name(name: str) -> str:
    is_hub_kernel = re.fullmatch(r"[\w.-]+/[\w.@:-]+", name)
    if name not in _BACKENDS and not is_hub_kernel:
        raise argparse.ArgumentTypeError(f"invalid choice: {name!r} (choose from {', '.join(_BACKENDS)})")
    return name


def at_least(lowest: int) -> Callable[[str], int]:
    """Return an argparse type for whole numbers from `lowest` up."""

    def whole_number(text: str) -> int:
        number = int(text)
        if not lowest <= number < 2**31:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {2**31 - 1}, not {text}")
        return number

    return whole_number


def new_parser(command: str, description: str | None, *, writes: bool = True) -> argparse.ArgumentParser:
    """Return a command's parser. One that `writes` a report gets --out and --json."""
    parser = argparse.ArgumentParser(
        prog=f"python -m probes.{command}",
        description=description,
        epilog="Exit status: 0 fine; 1 a leak, a difference or another error; 2 bad input; 3 no answer.",
        allow_abbrev=False,
    )
    if writes:
        default = Path("probes-report", command)
        parser.add_argument("--out", type=Path, default=default, metavar="DIR", help=f"default: {default}")
        parser.add_argument("--json", action="store_true", help="print the record alone on standard output")
    return parser


def add_model(parser: argparse.ArgumentParser, *, weights: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
    if weights:
        attn_help = f"{', '.join(_BACKENDS)}, or a kernel on the Hub (default: the model's own)"
        parser.add_argument("--attn", type=backend_name, help=attn_help)
        parser.add_argument(
            "--dtype",
            choices=["float32", "bfloat16", "float16", "float64"],
            help="default: float32 on a CPU, the checkpoint's own on a GPU",
        )
        parser.add_argument("--device", help="cpu, cuda, cuda:1, or auto to spread and offload (default: a GPU if any)")


def add_effort(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="test neighbours only")
    parser.add_argument("--strict", action="store_true", help="exit with 3 if any part of the step is not covered")


def add_data(parser: argparse.ArgumentParser, *, required: bool) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        required=required,
        metavar="FILE",
        help="JSONL, JSON, CSV, TSV, text, Parquet or Arrow; a folder or a quoted pattern of them; or a Hub name",
    )
    group.add_argument("--split", help="default: train")
    group.add_argument("--dataset-config", metavar="NAME", help="the config of a Hub dataset")
    for name, content in _COLUMNS.items():
        group.add_argument(f"--{name}-column", metavar="NAME", help=f"the column that holds the {content}")
    group.add_argument("--skip-bad-rows", action="store_true", help="skip and count the rows that cannot be used")


def add_loss(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what is trained on, as in TRL's SFTConfig")
    group.add_argument("--assistant-only-loss", action="store_true", help="only the assistant's turns of a chat")
    group.add_argument(
        "--completion-only-loss",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="only the answer, where a row has a prompt (the default)",
    )


def add_training_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source", metavar="FILE", help="the training examples before packing, in any data format")
    parser.add_argument("--eval-source", metavar="FILE", help="the same for evaluation")
    parser.add_argument("--split", help="the split of --source (default: train)")
    parser.add_argument("--eval-split", metavar="SPLIT", help="that of --eval-source (default: validation, or test)")
    parser.add_argument("--dataset-config", metavar="NAME", help="the config, where the sources are a Hub dataset")
    tokenizer_help = "that of a --source of text, for a plain loop (default: the last that the script loads)"
    parser.add_argument("--tokenizer", metavar="NAME", help=tokenizer_help)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="train.py ARGS, llamafactory-cli train ..., swift sft ..., axolotl train ...; our flags go before it",
    )


def training_command(args: argparse.Namespace) -> list[str]:
    """Return the words of the user's own command, which follow our flags."""
    if args.module is not None:
        return ["-m", *args.module, *args.script]
    if args.script[:1] == ["--"]:
        return args.script[1:]
    return args.script


def source_files(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return the arguments of each phase's `Source`. Each is opened now, so that a wrong name costs no model."""
    from .dataset.source import Source

    if args.split and not args.source:
        raise InputError("--split is the split of --source. Pass both, or neither.")
    if args.eval_split and not args.eval_source:
        raise InputError("--eval-split is the split of --eval-source. Pass both, or neither.")
    if args.dataset_config and not (args.source or args.eval_source):
        raise InputError("--dataset-config is the config of --source. Pass both, or neither.")
    sources = {}
    for phase, name, split in (("train", args.source, args.split), ("eval", args.eval_source, args.eval_split)):
        if not name:
            continue
        options = {"split": split, "config": args.dataset_config, "evaluation": phase == "eval"}
        Source(name, **options).first_row()
        if os.path.exists(name) or glob.glob(name, recursive=True):
            name = os.path.abspath(name)  # The script may change directory.
        sources[phase] = {"name": name, **options}
    return sources


def source_tokenizer(args: argparse.Namespace) -> str | None:
    """Return the name of the source's tokenizer, in a form that holds wherever the script moves to."""
    if args.tokenizer and not args.source:
        raise InputError("--tokenizer is the tokenizer of --source. Pass both, or neither.")
    return os.path.abspath(args.tokenizer) if args.tokenizer and os.path.exists(args.tokenizer) else args.tokenizer


def data_source(args: argparse.Namespace) -> "Source":
    """Return the `Source` that --data and its flags describe."""
    from .dataset.source import Source

    names = [f"{name}_column" for name in _COLUMNS]
    names += ["skip_bad_rows", "assistant_only_loss", "completion_only_loss"]
    options = {name: getattr(args, name) for name in names if name in args}
    return Source(args.data, args.split, config=args.dataset_config, **options)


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


def guarded(work: Callable[[], int]) -> int:
    """Run a command, and turn an exception into a message and a status.

    A crash must not exit with 1, which would read as a leak.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return work()
    except KeyboardInterrupt:
        message = "interrupted"
        status = INTERRUPTED
    except InputError as error:
        message = str(error)
        status = 2
    except Exception as error:
        if os.environ.get("PROBES_DEBUG"):
            raise
        if out_of_memory(error):
            message = "out of memory. Lower --length or --examples, or use --tiny."
            status = 2
        else:
            message = f"{quote(error)} (set PROBES_DEBUG=1 for a traceback)"
            status = 3
    print(f"error: {printable(message)}", file=sys.stderr)
    return status


def run(
    parser: argparse.ArgumentParser,
    work: Callable[[argparse.Namespace], tuple[Record, int]],
    argv: Sequence[str] | None,
) -> int:
    """Parse, do the work, then write and show its record."""
    argv = sys.argv[1:] if argv is None else list(argv)
    args = parser.parse_args(argv)

    return guarded(lambda: _work_and_report(work, args, f"{parser.prog} {shlex.join(argv)}"))


def _work_and_report(
    work: Callable[[argparse.Namespace], tuple[Record, int]], args: argparse.Namespace, command: str
) -> int:
    from .report.files import check_writable, write_report
    from .report.terminal import show

    args.out = args.out.absolute()  # A user's script may change directory.
    check_writable(args.out)
    with redirect_stdout(sys.stderr), _interrupted_by_kill(), Display(started=_STARTED) as display, listening(display):
        try:
            record, status = work(args)
        except KeyboardInterrupt:
            so_far = display.so_far()
            if so_far is None:
                raise
            record = so_far
            status = INTERRUPTED
        if int(os.environ.get("RANK", 0)) != 0:
            return status
        display.stop_bar()
        begin("interrupted; writing what was found" if status == INTERRUPTED else "writing the report")
        record["environment"].setdefault("command", command)
        write_report(record, args.out)
    if args.json:
        print((args.out / "report.json").read_text(encoding="utf-8"))
    else:
        show(record, args.out)
    return status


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

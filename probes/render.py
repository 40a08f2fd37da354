"""Draw the page, the figures and the summary again from a saved report.json. It needs no model."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from . import cli
from .errors import InputError, quote
from .report.files import write_report
from .results import read_record


def main(argv: Sequence[str] | None = None, prefix: str = cli.AS_MODULE) -> int:
    parser = cli.new_parser("render", __doc__, prefix, writes=False)
    parser.epilog = "Exit status: 0 drawn, whatever the verdict; 2 bad input."
    parser.add_argument("record", type=Path, metavar="report.json", help="the file, or its folder")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the folder to draw into (default: the file's own)")
    return cli.answer(parser, _work, argv)


def _work(args: argparse.Namespace) -> cli.Reply:
    from .report.terminal import show

    record = read_record(args.record)
    record_folder = args.record if args.record.is_dir() else args.record.parent
    folder = args.out or record_folder
    try:
        files = write_report(record, folder, with_json=False)
    except InputError:
        raise
    except Exception as error:  # A damaged record can fail anywhere in matplotlib or a template.
        raise InputError(f"{args.record} is damaged, and cannot be drawn. {quote(error)}") from error
    details = {"files": [str(file.absolute()) for file in files]}
    return cli.Reply(0, f"Wrote {folder / 'report.html'}.", details, lambda: show(record, folder))


if __name__ == "__main__":
    sys.exit(main())

"""Probe a tiny twin of every causal-LM and image-text type in the installed transformers."""

import argparse
import difflib
import os
import sys
from collections.abc import Sequence

from . import cli
from .errors import InputError
from .layout.mode_names import ALL_MODES
from .results import Record


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.new_parser("census", __doc__)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="default: all of them")
    parser.add_argument("--mode", action="append", choices=ALL_MODES, metavar="M", help="repeatable (default: all)")
    parser.add_argument("--jobs", type=cli.at_least(1), default=min(os.cpu_count() or 1, 8), help="types at a time")
    parser.add_argument("--timeout", type=cli.at_least(1), default=400, metavar="SECONDS", help="for each type")
    return cli.run(parser, _work, argv)


def _work(args: argparse.Namespace) -> tuple[Record, int]:
    from .models.model_files import is_model_type
    from .studies.census import every_model_type, take_census

    known = every_model_type()
    for name in args.types:
        if name not in known and not is_model_type(name):
            close = difflib.get_close_matches(name.lower(), known)
            hint = f" Close: {', '.join(close)}." if close else ""
            raise InputError(f"transformers has no model type {name!r}.{hint}")
    modes = args.mode or list(ALL_MODES)
    report = take_census(args.types, modes, jobs=args.jobs, timeout=args.timeout, progress=cli.progress)
    return report.to_dict(), 0


if __name__ == "__main__":
    sys.exit(main())

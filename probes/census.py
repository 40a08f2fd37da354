"""Check a small random copy of each architecture that you name, or with --all of every one in transformers."""

import argparse
import os
import sys
from collections.abc import Sequence

from . import cli
from .cli.replying import is_nothing
from .errors import InputError, did_you_mean
from .layout.mode_names import ALL_MODES
from .results import Record


def main(argv: Sequence[str] | None = None, prefix: str = cli.AS_MODULE) -> int:
    parser = cli.new_parser("census", __doc__, prefix)
    parser.epilog = "Exit status: 0 done, whatever the verdicts; 2 bad input; 3 no answer."
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="the model_type of a config.json, as llama")
    parser.add_argument("--all", action="store_true", help="every causal and image-text type, which takes long")
    mode_help = f"a way of packing to check; may be repeated (default: all): {', '.join(ALL_MODES)}"
    parser.add_argument("--mode", action="append", type=cli.mode_name, help=mode_help)
    jobs = min(os.cpu_count() or 1, 8)
    parser.add_argument("--jobs", type=cli.at_least(1), default=jobs, metavar="N", help="types to check at a time")
    timeout_help = "when to give up on a type (default: 400)"
    parser.add_argument("--timeout", type=cli.at_least(1), default=400, metavar="SECONDS", help=timeout_help)
    argv = sys.argv[1:] if argv is None else list(argv)
    if is_nothing(argv) and prefix == cli.AS_MODULE:  # Scripts rely on this form to run the whole census.
        cli.progress(f"checking every model type, which takes long. For a few, run: {parser.example}")
        argv.append("--all")
    return cli.run(parser, _work, argv)


def _work(args: argparse.Namespace) -> tuple[Record, int]:
    if args.all and args.types:
        raise InputError("Name some model types, or pass --all, but not both.")
    from .models.model_files import is_model_type
    from .studies.census import every_model_type, take_census

    known = every_model_type()
    for name in args.types:
        if name not in known and not is_model_type(name):
            hint = did_you_mean(name, known) or "Give the model_type from the model's config.json."
            raise InputError(f"The installed transformers has no model type {name!r}. {hint}")
    modes = args.mode or list(ALL_MODES)
    report = take_census(args.types, modes, jobs=args.jobs, timeout=args.timeout, progress=cli.progress)
    return report.to_dict(), 0


if __name__ == "__main__":
    sys.exit(main())

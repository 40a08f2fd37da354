"""Audit a real trainer: run a TRL config or a training script to its first step, probe it, and stop."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from . import cli
from .errors import InputError
from .results import Record, Report


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.new_parser("trainer", __doc__)
    parser.add_argument("--config", metavar="YAML", help="a config for `trl sft`")
    parser.add_argument("--tiny", action="store_true", help="put a small random twin in place of the model")
    cli.add_effort(parser)
    parser.add_argument("--no-figures", action="store_true", help="skip the figures, so that no example is quoted")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="train.py ARGS", help="our flags go before it")
    return cli.run(parser, _work, argv)


def _work(args: argparse.Namespace) -> tuple[Record, int]:
    if bool(args.config) == bool(args.script):
        raise InputError("Pass either --config sft.yaml, or a training script with its arguments.")
    cli.progress(f"starting {args.config or args.script[0]}")
    from .training.launch import run_config, run_script
    from .training.trainer_check import check_trainer

    def audit(trainer: Any) -> Report:
        cli.progress("probing the first step")
        cli.quiet_libraries()
        report = check_trainer(trainer, quick=args.quick, strict=args.strict, explain=not args.no_figures)
        for result in report if args.no_figures else ():
            result.evidence.clear()
        return report

    if args.config:
        report = run_config(args.config, audit, tiny=args.tiny)
    else:
        report = run_script(args.script[0], args.script[1:], audit, tiny=args.tiny)
        # A script's arguments may hold credentials, so the record leaves them out.
        ours = [f"--{flag}" for flag in ("tiny", "quick", "strict") if getattr(args, flag)] + args.script[:1]
        if args.script[1:]:
            ours.append("ARGS...")
        report.environment["command"] = f"python -m probes.trainer {shlex.join(ours)}"
    return report.to_dict(), report.status


if __name__ == "__main__":
    sys.exit(main())

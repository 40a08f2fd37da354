"""Audit a real trainer: run a config, a script or a framework's command to its first step, probe it, and stop."""

import argparse
import shlex
import sys
from collections.abc import Sequence

from . import cli
from .errors import InputError
from .report.quoting import without_text
from .results import Record
from .training.launch.commands import command_line, config_command
from .training.launch.config import LaunchConfig
from .training.launch.programs import refusal


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.new_parser("trainer", __doc__)
    parser.add_argument("--config", metavar="YAML", help="a config for TRL, LLaMA-Factory, ms-swift or Axolotl")
    parser.add_argument("--tiny", action="store_true", help="put a small random twin in place of the model")
    cli.add_effort(parser)
    parser.add_argument("--no-figures", action="store_true", help="skip attention maps and influence")
    parser.add_argument("--quote", action="store_true", help="show the examples' text in the figures and the record")
    cli.add_training_command(parser)
    return cli.run(parser, _work, argv)


def _work(args: argparse.Namespace) -> tuple[Record, int]:
    from .training.launch.launcher import dry_run

    words = cli.training_command(args)
    if bool(args.config) == bool(words):
        raise InputError("Pass either --config sft.yaml, or a training script or command with its arguments.")
    argv = config_command(args.config) if args.config else command_line(words)
    reason = refusal(argv)
    if reason:
        raise InputError(reason)
    options = {"quick": args.quick, "strict": args.strict, "explain": not args.no_figures}
    config = LaunchConfig(tiny=args.tiny, options=options, sources=cli.source_files(args))
    program = words[:2] if args.module else words[:1]
    name = args.config or program[-1]
    cli.progress(f"starting {name}")
    report = dry_run(argv, name, config)
    if args.no_figures:
        for result in report:
            result.evidence.clear()
    if not args.quote:
        report = without_text(report)
    if words:
        report.environment["command"] = _command_for_record(args, program, has_arguments=words != program)
    return report.to_dict(), report.status


def _command_for_record(args: argparse.Namespace, program: list[str], *, has_arguments: bool) -> str:
    """Return the command without the script's arguments, which may hold credentials."""
    words = [f"--{flag}" for flag in ("tiny", "quick", "strict") if getattr(args, flag)]
    words += program
    if has_arguments:
        words.append("ARGS...")
    return f"python -m probes.trainer {shlex.join(words)}"


if __name__ == "__main__":
    sys.exit(main())

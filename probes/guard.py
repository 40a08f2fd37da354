"""Run your training command for real, and stop it before an update in which packed examples leak."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

from . import cli
from .errors import InputError, require_share
from .results import read_record
from .training.launch.commands import command_line, environment_for
from .training.launch.config import LaunchConfig
from .training.launch.real_run import run_to_its_end


def main(argv: Sequence[str] | None = None, prefix: str = cli.AS_MODULE) -> int:
    parser = cli.new_parser("guard", __doc__, prefix, writes=False)
    parser.epilog = "The exit status is that of the training command."
    parser.add_argument("--warn", action="store_true", help="only warn of a fault, and train on")
    cli.add_effort(parser, if_strict="also stop")
    parser.add_argument("--repair", action="store_true", help="if the model leaks, repair it and check again")
    budget_help = "the share of the run's time to spend on checking later steps; 0 for none (default: 0.02)"
    parser.add_argument("--budget", type=float, default=0.02, metavar="SHARE", help=budget_help)
    parser.add_argument("--audit-all", action="store_true", help="read every batch of an epoch before the first step")
    cli.add_training_command(parser)
    return cli.answer(parser, _work, argv)


def _work(args: argparse.Namespace) -> cli.Reply:
    words = cli.training_command(args)
    if not words:
        raise InputError("Add the command that trains, such as train.py or llamafactory-cli train sft.yaml.")
    options = {"warn": args.warn, "quick": args.quick, "strict": args.strict, "repair": args.repair}
    options |= {"budget": require_share("--budget", args.budget), "audit_all": args.audit_all}
    line = command_line(words)
    config = LaunchConfig(options=options, sources=cli.source_files(args), tokenizer=cli.source_tokenizer(args))
    if not args.json:  # Nothing is left to print, so the training takes this process's place.
        os.execvpe(line[0], line, environment_for(config))

    status, folder = run_to_its_end(line, environment_for(config))
    ending = f"The training command ended with status {status}."
    if folder is None or not (folder / "report.json").is_file():
        return cli.Reply(status, f"{ending} The guard saved no verdict, so nothing is shown to be isolated.")
    reply = cli.record_reply(read_record(folder), status, folder)
    return replace(reply, headline=f"{ending} {reply.headline}")


if __name__ == "__main__":
    sys.exit(main())

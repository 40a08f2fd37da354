"""Run a training command for real, with the guard in whichever of its processes trains."""

import os
import sys
from collections.abc import Sequence

from . import cli
from .errors import InputError, require_share
from .training.launch.commands import command_line, environment_for
from .training.launch.config import LaunchConfig


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.new_parser("guard", __doc__, writes=False)
    parser.epilog = "The exit status is that of the training command."
    parser.add_argument("--warn", action="store_true", help="warn, and train on")
    parser.add_argument("--quick", action="store_true", help="test neighbours only")
    parser.add_argument("--strict", action="store_true", help="also stop if any part of the step is not covered")
    parser.add_argument("--repair", action="store_true", help="if the model leaks, repair it and check again")
    budget_help = "the share of the run's time for spot checks; 0 for none (default: 0.02)"
    parser.add_argument("--budget", type=float, default=0.02, metavar="SHARE", help=budget_help)
    parser.add_argument("--audit-all", action="store_true", help="audit a whole epoch before the first step")
    cli.add_training_command(parser)
    args = parser.parse_args(argv)

    def exec_training() -> int:
        words = cli.training_command(args)
        if not words:
            raise InputError("Pass the command that trains, such as: llamafactory-cli train sft.yaml")
        options = {"warn": args.warn, "quick": args.quick, "strict": args.strict, "repair": args.repair}
        options |= {"budget": require_share("--budget", args.budget), "audit_all": args.audit_all}
        line = command_line(words)
        config = LaunchConfig(options=options, sources=cli.source_files(args), tokenizer=cli.source_tokenizer(args))
        os.execvpe(line[0], line, environment_for(config))

    return cli.guarded(exec_training)


if __name__ == "__main__":
    sys.exit(main())

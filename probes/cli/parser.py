"""A command's argument parser, whose errors are raised so that they can also be printed as JSON."""

import argparse
from pathlib import Path
from typing import NoReturn

from ..errors import InputError, did_you_mean
from .commands import AS_MODULE, COMMANDS

_STATUSES = "Exit status: 0 fine; 1 a leak, a difference or another error; 2 bad input; 3 no answer."


class UsageError(InputError):
    """The words of the command line do not fit its flags."""


class CommandParser(argparse.ArgumentParser):
    """`prefix` is what the user typed before the command's name."""

    def __init__(self, command: str, description: str | None, prefix: str) -> None:
        self.prefix = prefix
        self.example = f"{prefix}{command} {COMMANDS[command].example}"
        super().__init__(
            prog=f"{prefix}{command}",
            usage=f"%(prog)s {COMMANDS[command].usage}",
            description=description,
            epilog=_STATUSES,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def format_help(self) -> str:
        return f"{super().format_help()}\nExample:\n  {self.example}\n"

    def read(self, argv: list[str]) -> argparse.Namespace:
        """Parse the words. The error for an unknown flag does not repeat its value, which may be a credential."""
        args, unknown = self.parse_known_args(argv)
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        if flags:
            hint = did_you_mean(flags[0], self._option_string_actions, count=1)
            self.error(f"There is no flag {flags[0]}. {hint}".strip())
        if unknown:
            self.error(f"{unknown[0]} is one argument too many.")
        return args


def new_parser(command: str, description: str | None, prefix: str = AS_MODULE, *, writes: bool = True) -> CommandParser:
    """Return a command's parser, with --json. One that `writes` a report also gets --out."""
    parser = CommandParser(command, description, prefix)
    json_help = "print one JSON object, with status and headline, and nothing else on standard output"
    parser.add_argument("--json", action="store_true", help=json_help)
    if writes:
        default = Path("probes-report", command)
        out_help = f"the folder for the report (default: {default})"
        parser.add_argument("--out", type=Path, default=default, metavar="DIR", help=out_help)
    return parser

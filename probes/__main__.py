"""`probes` and `python -m probes`: list the commands, or run one."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from . import __version__
from .cli import Reply
from .cli.commands import AS_PACKAGE, AS_PROGRAM, COMMANDS
from .errors import did_you_mean
from .report.text import printable

_PURPOSE = "Measures whether packed training examples are really kept apart."
#: Words that people try, with the command that does that.
_GUESSES = {
    "check": "trainer",
    "audit": "trainer",
    "test": "trainer",
    "run": "trainer",
    "survey": "leak",
    "model": "leak",
    "probe": "leak",
    "watch": "guard",
    "repair": "guard",
    "diff": "compare",
    "report": "render",
    "show": "render",
}


def main(argv: Sequence[str] | None = None, prefix: str = AS_PROGRAM) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    if words[:1] == ["--json"]:
        words = [*words[1:2], "--json", *words[2:]]
    if words[:1] == ["help"] and words[1:2] != ["--json"]:
        words = [*words[1:2], "--help"]
    name = words[0] if words else "--help"
    if name in COMMANDS:
        return import_module(f"{__package__}.{name}").main(words[1:], prefix)

    if name in ("--help", "-h", "--json", "help", "list"):
        reply = Reply(0, _PURPOSE, {"commands": {key: command.purpose for key, command in COMMANDS.items()}})
        text = _listing(prefix)
    elif name in ("--version", "-V", "version"):
        reply = Reply(0, f"probes {__version__}")
        text = reply.headline
    else:
        reply = Reply(2, _no_such_command(name, prefix))
        text = ""
        print(f"error: {printable(reply.headline)}\n\n{_listing(prefix)}", file=sys.stderr)
    if "--json" in words:
        print(reply.as_json())
    elif text:
        print(text)
    return reply.status


def _listing(prefix: str) -> str:
    lines = [f"usage: {prefix}COMMAND ...", "", _PURPOSE, ""]
    lines += [f"  {name:<9}{command.purpose}" for name, command in COMMANDS.items()]
    lines += ["", "Start with your own training script:", f"  {prefix}trainer {COMMANDS['trainer'].example}"]
    lines += ["", "A command by itself prints an example, and with --help its flags."]
    return "\n".join(lines)


def _no_such_command(name: str, prefix: str) -> str:
    if name.startswith("-"):
        return f"The command goes before its flags, as in `{prefix}leak {COMMANDS['leak'].example}`."
    if name.lower() in _GUESSES:
        hint = f"Did you mean `{_GUESSES[name.lower()]}`?"
    elif name.endswith((".yaml", ".yml")):
        hint = f"Did you mean `{prefix}trainer --config {name}`?"
    elif name.endswith(".py") or os.path.isfile(os.path.join(name, "training_args.bin")):
        hint = f"Did you mean `{prefix}trainer {name}`?"
    elif "/" in name:
        hint = f"Did you mean `{prefix}leak {name}`?"
    else:
        hint = did_you_mean(name, COMMANDS, count=1)
    return f"There is no command `{name}`. {hint}".strip()


if __name__ == "__main__":
    sys.exit(main(prefix=AS_PACKAGE))

"""Name what changed between two saved reports. Fails if a verdict got worse, or a new error appeared."""

import argparse
import sys
from collections.abc import Sequence

from . import cli
from .errors import InputError, quote
from .report.comparison import compare_records, lasting_faults, newly_lost_tokens
from .report.text import printable
from .results import read_record

_ENDINGS = {0: "Nothing got worse.", 1: "A result got worse.", 3: "A result no longer has an answer."}


def main(argv: Sequence[str] | None = None, prefix: str = cli.AS_MODULE) -> int:
    parser = cli.new_parser("compare", __doc__, prefix, writes=False)
    parser.epilog = "Exit status: 0 nothing got worse; 1 something did; 2 bad input; 3 a result lost its answer."
    parser.add_argument("old", metavar="OLD", help="the earlier report.json, its folder, or what --json printed")
    parser.add_argument("new", metavar="NEW", help="the later one")
    return cli.answer(parser, _work, argv)


def _work(args: argparse.Namespace) -> cli.Reply:
    old = read_record(args.old)
    new = read_record(args.new)
    try:
        changes, status = compare_records(old, new)
        remarks = [*lasting_faults(old, new), *newly_lost_tokens(old, new)]
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{args.old} or {args.new} is damaged, and cannot be compared. {quote(error)}") from error
    ending = _ENDINGS[status] if changes else "Nothing changed."
    headline = " ".join([ending, *remarks])

    def show() -> None:
        for line in (*changes, headline):
            print(printable(line))

    return cli.Reply(status, headline, {"changes": changes}, show)


if __name__ == "__main__":
    sys.exit(main())
